//! Copies to and from memory that an adapter, a peer or another thread may be writing.

use core::arch::asm;
use core::ffi::c_void;

type Memmove = unsafe extern "C" fn(*mut c_void, *const c_void, usize) -> *mut c_void;

/// Copies `len` bytes as an adapter would: a concurrent writer can tear the data, but nothing worse.
///
/// This is the C library's `memmove`, reached through a pointer that the compiler cannot trace, so
/// that it can assume nothing about the accesses, their order or their number.
///
/// # Safety
///
/// Both ranges must stay mapped during the call, the destination writably. No `&mut` may cover
/// either range, and no reference at all the destination, unless the pointer derives from it.
#[inline]
pub unsafe fn copy(source: *const u8, destination: *mut u8, len: usize) {
    let mut memmove: Memmove = libc::memmove;
    // SAFETY: the assembly is a comment, so the pointer is still `memmove`; the caller vouches for
    // the ranges.
    unsafe {
        asm!("/* {0} */", inout(reg) memmove, options(nostack, preserves_flags));
        memmove(destination.cast(), source.cast(), len);
    }
}
