//! The little of the C library that the shim needs. It is the same on x86-64 and aarch64.

use std::ffi::{c_char, c_int, c_void};
use std::sync::atomic::{AtomicPtr, Ordering};
use std::{mem, ptr};

pub const EINTR: c_int = 4;
pub const EIO: c_int = 5;
pub const EBADF: c_int = 9;
pub const EAGAIN: c_int = 11;
pub const ENOMEM: c_int = 12;
pub const EMFILE: c_int = 24;
pub const EPROTONOSUPPORT: c_int = 93;

pub const AF_INET: u16 = 2;
pub const AF_INET6: u16 = 10;

#[repr(C)]
pub struct PollFd {
    pub fd: c_int,
    pub events: i16,
    pub revents: i16,
}

unsafe extern "C" {
    fn dlsym(handle: *mut c_void, name: *const c_char) -> *mut c_void;
    safe fn __errno_location() -> *mut c_int;
    pub fn fcntl(fd: c_int, command: c_int, ...) -> c_int;
    pub fn poll(fds: *mut PollFd, count: u64, timeout: c_int) -> c_int;
    pub fn madvise(address: *mut c_void, length: usize, advice: c_int) -> c_int;
}

pub fn errno() -> c_int {
    // SAFETY: this is the calling thread's variable.
    unsafe { *__errno_location() }
}

/// Fails as a system call does.
pub fn fail<T: From<i8>>(errno: c_int) -> T {
    // SAFETY: this is the calling thread's variable.
    unsafe { *__errno_location() = errno };
    T::from(-1)
}

/// What a descriptor is to the shim. The mark is its `F_SETSIG` signal, which follows `dup` and
/// `fork` and ends with `close`, and does nothing without `O_ASYNC`.
#[derive(Clone, Copy)]
pub enum Mark {
    Device = 61,
    Events = 62,
    Socket = 63,
}

impl Mark {
    pub fn put_on(self, fd: c_int) {
        const F_SETSIG: c_int = 10;
        // SAFETY: the command takes a number.
        unsafe { fcntl(fd, F_SETSIG, self as c_int) };
    }

    /// Leaves `errno` alone.
    pub fn is_on(self, fd: c_int) -> bool {
        const F_GETSIG: c_int = 11;
        let before = errno();
        // SAFETY: the command takes nothing.
        let signal = unsafe { fcntl(fd, F_GETSIG) };
        fail::<c_int>(before);
        signal == self as c_int
    }
}

/// The definition of a symbol that comes after the shim's.
pub struct Next {
    name: &'static str,
    address: AtomicPtr<c_void>,
}

impl Next {
    /// `name` ends with a NUL.
    pub const fn new(name: &'static str) -> Self {
        Self { name, address: AtomicPtr::new(ptr::null_mut()) }
    }

    /// # Safety
    ///
    /// The symbol must exist, and `F` be a pointer to its function.
    pub unsafe fn get<F>(&self) -> F {
        let rtld_next = ptr::without_provenance_mut(usize::MAX);
        let mut address = self.address.load(Ordering::Relaxed);
        // SAFETY: the name is a C string, and the caller vouches for the type.
        unsafe {
            if address.is_null() {
                address = dlsym(rtld_next, self.name.as_ptr().cast());
                self.address.store(address, Ordering::Relaxed);
            }
            mem::transmute_copy(&address)
        }
    }
}
