//! The system calls on `/dev/infiniband`, and on the descriptors that come from it.
//!
//! Those descriptors are pipes, so the model sees them close. A real `write` or `mmap` fails on
//! them, and only then does the shim look closer: other files pay nothing.

use std::ffi::{CStr, CString, c_char, c_int, c_uint, c_ulong, c_void};
use std::os::fd::{AsRawFd, IntoRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::ptr;

use crate::client::{call, folder};
use crate::protocol::{Reply, Syscall};
use crate::sys::*;
use crate::{doorbell, interfaces};

const NODES: &[u8] = b"/dev/infiniband";
/// Stands in for every node's status. The model's sysfs gives each node its numbers.
const CHARACTER_DEVICE: *const c_char = c"/dev/null".as_ptr();
const RDMA_VERBS_IOCTL: u32 = 0xc018_1b01;
const MAP_FAILED: *mut c_void = ptr::without_provenance_mut(usize::MAX);

type Path = *const c_char;
type Out = *mut c_void;

interpose! {
    fn stat(path: Path, out: Out) -> c_int = |next| moved(path, |path| next(path, out));
    fn stat64(path: Path, out: Out) -> c_int = |next| moved(path, |path| next(path, out));
    fn statx(at: c_int, path: Path, flags: c_int, mask: c_uint, out: Out) -> c_int =
        |next| moved(path, |path| next(at, path, flags, mask, out));
    fn access(path: Path, mode: c_int) -> c_int = |next| moved(path, |path| next(path, mode));
    fn opendir(path: Path) -> Out = |next| moved(path, |path| next(path));
    fn fstat(fd: c_int, out: Out) -> c_int =
        |next| if Mark::Device.is_on(fd) { stat(CHARACTER_DEVICE, out) } else { next(fd, out) };
    fn fstat64(fd: c_int, out: Out) -> c_int =
        |next| if Mark::Device.is_on(fd) { stat64(CHARACTER_DEVICE, out) } else { next(fd, out) };

    fn open(path: Path, flags: c_int, mode: c_uint) -> c_int =
        |next| open_node(path).unwrap_or_else(|| next(path, flags, mode));
    fn open64(path: Path, flags: c_int, mode: c_uint) -> c_int =
        |next| open_node(path).unwrap_or_else(|| next(path, flags, mode));

    fn ioctl(fd: c_int, request: c_ulong, argument: Out) -> c_int = |next| {
        if request as u32 == RDMA_VERBS_IOCTL && Mark::Device.is_on(fd) {
            verbs_command(fd, argument).map_or_else(fail, |()| 0)
        } else if interfaces::answer(request as u32, argument.cast()) {
            0
        } else {
            next(fd, request, argument)
        }
    };

    fn write(fd: c_int, bytes: *const c_void, length: usize) -> isize = |next| {
        match next(fd, bytes, length) {
            -1 if errno() == EBADF && Mark::Device.is_on(fd) => {
                manager_command(fd, bytes, length).map_or_else(fail, |()| length as isize)
            }
            written => written,
        }
    };

    // The model closes an event pipe when its device is unplugged.
    fn read(fd: c_int, bytes: Out, length: usize) -> isize = |next| {
        match next(fd, bytes, length) {
            0 if Mark::Events.is_on(fd) => fail(EIO),
            read => read,
        }
    };

    fn mmap(at: Out, length: usize, rights: c_int, flags: c_int, fd: c_int, offset: u64) -> Out =
        |next| map(fd, offset, length, |fd, offset| next(at, length, rights, flags, fd, offset));
    fn mmap64(at: Out, length: usize, rights: c_int, flags: c_int, fd: c_int, offset: u64) -> Out =
        |next| map(fd, offset, length, |fd, offset| next(at, length, rights, flags, fd, offset));
    fn munmap(at: Out, length: usize) -> c_int = |next| {
        doorbell::forget(at.addr());
        next(at, length)
    };

    // libibverbs reads `SYSFS_PATH` only if it cannot ask the real kernel over netlink.
    fn socket(family: c_int, kind: c_int, protocol: c_int) -> c_int = |next| {
        const NETLINK_RDMA: (c_int, c_int) = (16, 20);
        if (family, protocol) == NETLINK_RDMA { fail(EPROTONOSUPPORT) } else { next(family, kind, protocol) }
    };
}

// What a library calls if it was built for a glibc before 2.33, as conda-forge's are.
#[unsafe(no_mangle)]
unsafe extern "C" fn __xstat(_version: c_int, path: Path, out: Out) -> c_int {
    // SAFETY: the two calls have one contract.
    unsafe { stat(path, out) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn __fxstat(_version: c_int, fd: c_int, out: Out) -> c_int {
    // SAFETY: the two calls have one contract.
    unsafe { fstat(fd, out) }
}

/// What follows `/dev/infiniband` in a path.
///
/// # Safety
///
/// `path` must be null or a C string.
unsafe fn below_nodes<'a>(path: Path) -> Option<&'a [u8]> {
    // SAFETY: the caller's promise.
    let path = (!path.is_null()).then(|| unsafe { CStr::from_ptr(path) })?;
    path.to_bytes().strip_prefix(NODES)
}

/// Calls `with` on the path, or on its twin in the run's folder if it is in `/dev/infiniband`.
///
/// # Safety
///
/// `path` must be null or a C string.
unsafe fn moved<T>(path: Path, with: impl FnOnce(Path) -> T) -> T {
    // SAFETY: the caller's promise.
    let twin = unsafe { below_nodes(path) }.and_then(|rest| {
        CString::new([folder()?.as_os_str().as_bytes(), NODES, rest].concat()).ok()
    });
    with(twin.as_ref().map_or(path, |twin| twin.as_ptr()))
}

/// # Safety
///
/// `path` must be null or a C string.
unsafe fn open_node(path: Path) -> Option<c_int> {
    // SAFETY: the caller's promise.
    let syscall = match str::from_utf8(unsafe { below_nodes(path) }?).ok()? {
        "/rdma_cm" => Syscall::OpenManager,
        node => Syscall::OpenVerbs { device: node.strip_prefix("/uverbs")?.parse().ok()? },
    };
    Some(call(syscall).and_then(|(_, fd)| keep(fd, Mark::Device)).unwrap_or_else(fail))
}

fn keep(fd: Option<OwnedFd>, mark: Mark) -> Result<c_int, c_int> {
    let fd = fd.ok_or(EIO)?.into_raw_fd();
    mark.put_on(fd);
    Ok(fd)
}

/// # Safety
///
/// `header` must be a command whose buffers are the caller's to write.
unsafe fn verbs_command(fd: c_int, header: Out) -> Result<(), c_int> {
    const MADV_POPULATE_READ: c_int = 22;
    const MADV_POPULATE_WRITE: c_int = 23;
    let mut pinned = None;
    loop {
        match call(Syscall::Ioctl { fd, header: header.expose_provenance() as u64, pinned })? {
            (Reply::Pin { address, length, writable }, _) => {
                let advice = if writable { MADV_POPULATE_WRITE } else { MADV_POPULATE_READ };
                // SAFETY: populating pages leaves their contents alone.
                pinned = Some(unsafe { madvise(address as Out, length as usize, advice) } == 0);
            }
            (Reply::Install { address }, passed) => {
                let number = keep(passed, Mark::Events)?;
                // SAFETY: the address is in one of the command's outputs.
                unsafe { (address as *mut c_int).write_unaligned(number) };
                return Ok(());
            }
            _ => return Ok(()),
        }
    }
}

/// The model never blocks, so the wait for an event is here.
fn manager_command(fd: c_int, bytes: *const c_void, length: usize) -> Result<(), c_int> {
    const F_GETFL: c_int = 3;
    const O_NONBLOCK: c_int = 0o4000;
    const POLLIN: i16 = 1;
    let (address, length) = (bytes.expose_provenance() as u64, length as u64);
    loop {
        match call(Syscall::Write { fd, address, length }).map(drop) {
            // SAFETY: the command takes nothing.
            Err(EAGAIN) if unsafe { fcntl(fd, F_GETFL) } & O_NONBLOCK == 0 => {}
            result => return result,
        }
        // SAFETY: the pointer is to one entry.
        unsafe { poll(&mut PollFd { fd, events: POLLIN, revents: 0 }, 1, -1) };
    }
}

/// `mmap` maps a descriptor at an offset, with the rest of the caller's arguments.
fn map(fd: c_int, offset: u64, length: usize, mmap: impl Fn(c_int, u64) -> Out) -> Out {
    let mapped = mmap(fd, offset);
    if mapped != MAP_FAILED || !Mark::Device.is_on(fd) {
        return mapped;
    }
    let mapped = call(Syscall::Mmap { fd, offset, length: length as u64 }).and_then(|reply| {
        let (reply, Some(pages)) = reply else { return Err(EIO) };
        match mmap(pages.as_raw_fd(), 0) {
            failed if failed == MAP_FAILED => Err(errno()),
            page if matches!(reply, Reply::Trap) => doorbell::trap(page, fd, offset).map(|()| page),
            pages => Ok(pages),
        }
    });
    mapped.unwrap_or_else(|errno| {
        fail::<c_int>(errno);
        MAP_FAILED
    })
}
