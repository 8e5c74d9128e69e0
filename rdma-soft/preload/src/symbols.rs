//! `dlsym` and `dlvsym`. On a library's handle they would bypass `LD_PRELOAD`, so a verb that they
//! find is swapped for ours.

use std::arch::naked_asm;
use std::ffi::{CStr, c_char, c_void};
use std::mem::transmute;
use std::ptr::{NonNull, null_mut};

use crate::elf::Object;
use crate::files;
use crate::hidden::{self, Hidden};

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
    // SAFETY: the caller's contract.
    let name = unsafe { CStr::from_ptr(name) };
    // A search of all objects finds ours by itself, unless it wants a version: ours have none.
    let finds_ours = !VERSIONED && (handle == libc::RTLD_DEFAULT || handle == libc::RTLD_NEXT);
    match finds_ours {
        // A program that asks whether the C library has a function must hear the truth.
        true if files::replaces(name) && hidden::find(name).is_none() => nothing,
        false if own(name).is_some() && !is_c_librarys(name) => swap::<VERSIONED>,
        _ => real::<VERSIONED>(),
    }
}

fn is_c_librarys(name: &CStr) -> bool {
    files::replaces(name) || [c"dlsym", c"dlvsym", c"getifaddrs"].contains(&name)
}

extern "C" fn nothing(_: Handle, _: *const c_char, _: *const c_char) -> *mut c_void {
    null_mut()
}

/// # Safety
///
/// As for the function that it stands in for.
unsafe extern "C" fn swap<const VERSIONED: bool>(
    handle: Handle,
    name: *const c_char,
    version: *const c_char,
) -> *mut c_void {
    // SAFETY: the same contract, by which the handle keeps its objects loaded.
    let (found, owner, name) = unsafe {
        let found = real::<VERSIONED>()(handle, name, version);
        (found, Object::at(found), CStr::from_ptr(name))
    };
    // Any library may have an `rread`. The providers' functions all start like `mlx5dv_`.
    let is_rdma_cores = owner.is_some_and(|owner| {
        name.to_bytes().windows(3).any(|part| part == b"dv_")
            || owner.find(c"ibv_open_device").or_else(|| owner.find(c"rdma_connect")).is_some()
    });
    own(name).filter(|_| is_rdma_cores).map_or(found, <*const _>::cast_mut)
}

fn own(name: &CStr) -> Option<*const c_void> {
    // SAFETY: it stops at this library.
    unsafe { Object::from_own() }.next()?.find(name)
}

fn real<const VERSIONED: bool>() -> Lookup {
    static BOTH: [Hidden; 2] = [Hidden::new(c"dlsym"), Hidden::new(c"dlvsym")];
    // SAFETY: both have that type.
    BOTH[usize::from(VERSIONED)]
        .address()
        .map_or(nothing, |it| unsafe { transmute::<NonNull<c_void>, Lookup>(it) })
}
