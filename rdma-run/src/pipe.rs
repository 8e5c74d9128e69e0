//! The pipes that programs read their events from.

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::OpenOptionsExt;

use rustix::fs::{OFlags, fcntl_setfl, fstat};
use rustix::pipe::{PipeFlags, pipe_with};

/// The model's end. It keeps no reading end, so it polls as an error once the program has closed its.
#[derive(Debug)]
pub struct EventPipe {
    writer: OwnedFd,
    pub inode: u64,
}

impl EventPipe {
    /// Also gives the program's end.
    pub fn new() -> io::Result<(Self, OwnedFd)> {
        let (reader, writer) = pipe_with(PipeFlags::CLOEXEC)?;
        fcntl_setfl(&writer, OFlags::NONBLOCK)?;
        Ok((Self { inode: fstat(&writer)?.st_ino, writer }, reader))
    }

    /// False if the pipe is closed, or full of events that nobody has read.
    pub fn push(&self, event: &[u8]) -> bool {
        rustix::io::write(&self.writer, event).is_ok()
    }

    /// Takes out all that has not been read.
    pub fn drain(&self) -> Vec<u8> {
        let path = format!("/proc/self/fd/{}", self.writer.as_raw_fd());
        let mut unread = Vec::new();
        if let Ok(mut reader) = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path)
        {
            // It ends with "would block".
            _ = reader.read_to_end(&mut unread);
        }
        unread
    }

    /// Takes out the unread events, each `size` bytes long, that begin with `object`, and counts them.
    pub fn withdraw(&self, object: u64, size: usize) -> u32 {
        let unread = self.drain();
        let (withdrawn, kept): (Vec<_>, Vec<_>) =
            unread.chunks(size).partition(|event| event.starts_with(&object.to_ne_bytes()));
        self.push(&kept.concat());
        withdrawn.len() as u32
    }
}

impl AsFd for EventPipe {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.writer.as_fd()
    }
}
