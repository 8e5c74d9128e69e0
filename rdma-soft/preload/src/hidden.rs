//! Reaching the functions of the C library that ours hide.

use std::ffi::{CStr, c_void};
use std::ptr::{NonNull, null_mut};
use std::sync::atomic::{AtomicPtr, Ordering::Relaxed};

use crate::elf::Object;

pub struct Hidden {
    name: &'static CStr,
    address: AtomicPtr<c_void>,
}

impl Hidden {
    pub const fn new(name: &'static CStr) -> Self {
        Self { name, address: AtomicPtr::new(null_mut()) }
    }

    /// Threads that race here find the same one.
    pub fn address(&self) -> Option<NonNull<c_void>> {
        if self.address.load(Relaxed).is_null() {
            self.address.store(find(self.name)?.cast_mut(), Relaxed);
        }
        NonNull::new(self.address.load(Relaxed))
    }
}

/// An old glibc lacks some: before 2.33, even `stat`.
pub fn find(name: &CStr) -> Option<*const c_void> {
    // Before glibc 2.34 these are in libdl, which may come after it.
    let last = if name == c"dlsym" || name == c"dlvsym" { name } else { c"gnu_get_libc_version" };
    // SAFETY: a dependency of this library defines `last`.
    for object in unsafe { Object::from_own() }.skip(1) {
        let found = object.find(name);
        if found.is_some() || object.find(last).is_some() {
            return found;
        }
    }
    None
}
