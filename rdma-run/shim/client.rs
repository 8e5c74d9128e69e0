//! The process's one connection to the model.

use std::ffi::{c_int, c_void};
use std::os::fd::{FromRawFd, IntoRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicI32, AtomicU32, Ordering};
use std::time::Duration;
use std::{env, process, ptr, thread};

use crate::protocol::{FOLDER, Message, Reply, SOCKET, Syscall};
use crate::sys::{EINTR, EIO, EMFILE, Mark, errno};

/// The process whose thread is in a call, or 0. A forked child finds its parent here and takes over.
static CALLER: AtomicU32 = AtomicU32::new(0);
static CONNECTION: AtomicI32 = AtomicI32::new(-1);
/// The process that made the connection. The model knows a caller by its connection.
static OWNER: AtomicU32 = AtomicU32::new(0);

#[repr(C)]
struct MessageHeader {
    name: *mut c_void,
    name_length: u32,
    vectors: *mut Vector,
    vector_count: usize,
    control: *mut Rights,
    control_length: usize,
    flags: c_int,
}

#[repr(C)]
struct Vector(*mut Message, usize);

/// A `cmsghdr` with one descriptor.
#[repr(C)]
#[derive(Default)]
struct Rights {
    length: usize,
    level: c_int,
    kind: c_int,
    fd: c_int,
}

unsafe extern "C" {
    fn send(fd: c_int, bytes: *const Message, length: usize, flags: c_int) -> isize;
    fn recvmsg(fd: c_int, header: *mut MessageHeader, flags: c_int) -> isize;
    fn pthread_setcancelstate(state: c_int, old: *mut c_int) -> c_int;
}

/// The run's folder, or `None` in a program whose environment has lost it.
pub fn folder() -> Option<&'static PathBuf> {
    static PATH: OnceLock<Option<PathBuf>> = OnceLock::new();
    PATH.get_or_init(|| env::var_os(FOLDER).map(PathBuf::from)).as_ref()
}

/// Has the model carry out a system call. The error is an `errno`.
pub fn call(syscall: Syscall) -> Result<(Reply, Option<OwnedFd>), c_int> {
    const PTHREAD_CANCEL_DISABLE: c_int = 1;
    let (pid, mut cancel_state) = (process::id(), 0);
    // SAFETY: the pointer is to a local.
    unsafe { pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &mut cancel_state) };
    while CALLER.swap(pid, Ordering::Acquire) == pid {
        thread::sleep(Duration::from_micros(20));
    }
    let result = connection(pid).and_then(|fd| exchange(fd, syscall.encode()));
    CALLER.store(0, Ordering::Release);
    // SAFETY: as above.
    unsafe { pthread_setcancelstate(cancel_state, &mut cancel_state) };
    match result? {
        (Reply::Failed { errno }, _) => Err(errno),
        other => Ok(other),
    }
}

fn connection(pid: u32) -> Result<c_int, c_int> {
    let fd = CONNECTION.load(Ordering::Relaxed);
    // The program may have closed it, along with every descriptor that it does not know.
    if OWNER.load(Ordering::Relaxed) == pid && Mark::Socket.is_on(fd) {
        return Ok(fd);
    }
    let stream = UnixStream::connect(folder().ok_or(EIO)?.join(SOCKET));
    let fd = stream.map_err(|error| error.raw_os_error().unwrap_or(EIO))?.into_raw_fd();
    Mark::Socket.put_on(fd);
    CONNECTION.store(fd, Ordering::Relaxed);
    OWNER.store(pid, Ordering::Relaxed);
    Ok(fd)
}

fn exchange(fd: c_int, mut message: Message) -> Result<(Reply, Option<OwnedFd>), c_int> {
    const MSG_CTRUNC: c_int = 0x8;
    const MSG_NOSIGNAL: c_int = 0x4000;
    const MSG_CMSG_CLOEXEC: c_int = 0x4000_0000;
    // SAFETY: the length is the message's.
    whole_message(|| unsafe { send(fd, &message, size_of::<Message>(), MSG_NOSIGNAL) })?;
    let (mut vector, mut rights) =
        (Vector(&raw mut message, size_of::<Message>()), Rights::default());
    let mut header = MessageHeader {
        name: ptr::null_mut(),
        name_length: 0,
        vectors: &mut vector,
        vector_count: 1,
        control: &mut rights,
        control_length: size_of::<Rights>(),
        flags: 0,
    };
    // SAFETY: the header points to locals, with their lengths.
    whole_message(|| unsafe { recvmsg(fd, &mut header, MSG_CMSG_CLOEXEC) })?;
    if header.flags & MSG_CTRUNC != 0 {
        return Err(EMFILE);
    }
    // SAFETY: the kernel has just given this descriptor to the process.
    let passed = (header.control_length > 0).then(|| unsafe { OwnedFd::from_raw_fd(rights.fd) });
    Ok((Reply::decode(message), passed))
}

/// A model that has gone looks like an adapter that has.
fn whole_message(mut transfer: impl FnMut() -> isize) -> Result<(), c_int> {
    loop {
        match transfer() {
            -1 if errno() == EINTR => {}
            length if length == size_of::<Message>() as isize => return Ok(()),
            _ => return Err(EIO),
        }
    }
}
