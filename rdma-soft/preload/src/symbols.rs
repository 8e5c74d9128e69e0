//! `dlsym` and `dlvsym`. On a library's handle they would bypass `LD_PRELOAD`, so a verb that they
//! find is swapped for ours.

use std::arch::naked_asm;
use std::ffi::{CStr, c_char, c_void};
use std::mem::transmute;
use std::ptr::null_mut;
use std::sync::atomic::{AtomicPtr, Ordering::Relaxed};

use crate::elf::Object;

/// The type of `dlvsym`. `dlsym` ignores the version.
type Lookup = unsafe extern "C" fn(Handle, *const c_char, *const c_char) -> *mut c_void;
type Handle = *mut c_void;

/// Defines a function that asks `$choose` where to go, and jumps there. The C library must see the
/// program's return address, by which it resolves `RTLD_NEXT` and `RTLD_DEFAULT`.
macro_rules! trampoline {
    ($name:ident, $choose:expr) => {
        #[unsafe(no_mangle)]
        #[unsafe(naked)]
        unsafe extern "C" fn $name() {
            #[cfg(target_arch = "x86_64")]
            naked_asm!(
                "push rdi", "push rsi", "push rdx",
                "call {}",
                "pop rdx", "pop rsi", "pop rdi",
                "jmp rax",
                sym $choose,
            );
            #[cfg(target_arch = "aarch64")]
            naked_asm!(
                "stp x0, x1, [sp, #-32]!", "stp x2, x30, [sp, #16]",
                "bl {}",
                "mov x16, x0",
                "ldp x2, x30, [sp, #16]", "ldp x0, x1, [sp], #32",
                "br x16",
                sym $choose,
            );
        }
    };
}

trampoline!(dlsym, choose::<false>);
trampoline!(dlvsym, choose::<true>);

/// # Safety
///
/// `name` must be a C string.
unsafe extern "C" fn choose<const VERSIONED: bool>(handle: Handle, name: *const c_char) -> Lookup {
    // A search of all objects finds ours by itself, unless it wants a version: ours have none.
    let finds_ours = !VERSIONED && (handle == libc::RTLD_DEFAULT || handle == libc::RTLD_NEXT);
    // SAFETY: the caller's contract.
    if finds_ours || verb(unsafe { CStr::from_ptr(name) }).is_none() {
        hidden::<VERSIONED>()
    } else {
        swap::<VERSIONED>
    }
}

/// # Safety
///
/// As for the function that it stands in for.
unsafe extern "C" fn swap<const VERSIONED: bool>(
    handle: Handle,
    name: *const c_char,
    version: *const c_char,
) -> *mut c_void {
    // SAFETY: the same contract.
    let (found, name) =
        unsafe { (hidden::<VERSIONED>()(handle, name, version), CStr::from_ptr(name)) };
    verb(name).filter(|_| !found.is_null()).map_or(found, <*const _>::cast_mut)
}

/// Our function of this name, unless it hides one of the C library's.
fn verb(name: &CStr) -> Option<*const c_void> {
    let ours = Object::own().find(name)?;
    // SAFETY: the C library defines it, and nobody else has reason to.
    let c_library = unsafe { Object::own().next_with(c"gnu_get_libc_version") }?;
    // Before glibc 2.34 these two are in libdl.
    (c_library.find(name).is_none() && name != c"dlsym" && name != c"dlvsym").then_some(ours)
}

fn hidden<const VERSIONED: bool>() -> Lookup {
    static FOUND: [AtomicPtr<c_void>; 2] = [const { AtomicPtr::new(null_mut()) }; 2];
    let name = if VERSIONED { c"dlvsym" } else { c"dlsym" };
    // SAFETY: the C library defines both, with that type.
    unsafe {
        let find = || Object::own().next_with(name)?.find(name);
        transmute::<*mut c_void, Lookup>(remember(&FOUND[usize::from(VERSIONED)], find))
    }
}

/// A function of the C library that one of ours hides.
pub struct Hidden {
    name: &'static CStr,
    address: AtomicPtr<c_void>,
}

impl Hidden {
    /// # Safety
    ///
    /// The C library must define the name, if a program calls it.
    pub const unsafe fn new(name: &'static CStr) -> Self {
        Self { name, address: AtomicPtr::new(null_mut()) }
    }

    pub fn address(&self) -> *mut c_void {
        // SAFETY: the name is a C string, and `new`'s contract holds.
        remember(&self.address, || unsafe {
            let newest = hidden::<false>()(libc::RTLD_NEXT, self.name.as_ptr(), null_mut());
            if !newest.is_null() {
                return Some(newest.cast_const());
            }
            // `dlsym` passes over what is kept only for old programs, such as `__xstat`.
            libc::dlerror();
            Object::own().next_with(self.name)?.find(self.name)
        })
    }
}

/// Threads that race here find the same address.
fn remember(
    place: &AtomicPtr<c_void>,
    find: impl FnOnce() -> Option<*const c_void>,
) -> *mut c_void {
    if place.load(Relaxed).is_null() {
        place.store(find().unwrap_or_else(|| std::process::abort()).cast_mut(), Relaxed);
    }
    place.load(Relaxed)
}
