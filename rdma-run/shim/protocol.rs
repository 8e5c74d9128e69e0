//! What the shim and the model say to each other. Both are built from this file.

// Each side uses one half.
#![allow(dead_code)]

/// The variable that names the run's folder, which holds the socket and the device nodes.
pub const FOLDER: &str = "RDMA_RUN_FOLDER";
/// The variable that lists the model's interfaces: `NAME,INDEX,ADDRESS,PREFIX`, with spaces between.
pub const INTERFACES: &str = "RDMA_RUN_INTERFACES";
/// That of every interface: room for RDMA's largest packets.
pub const MTU: u32 = 9000;
pub const SOCKET: &str = "socket";

/// A system call on a device node.
#[derive(Clone, Copy, Debug)]
pub enum Syscall {
    OpenVerbs {
        device: u64,
    },
    OpenManager,
    /// `pinned` is set when the call is made again after [`Reply::Pin`]: whether that worked.
    Ioctl {
        fd: i32,
        header: u64,
        pinned: Option<bool>,
    },
    Write {
        fd: i32,
        address: u64,
        length: u64,
    },
    Mmap {
        fd: i32,
        offset: u64,
        length: u64,
    },
}

#[derive(Clone, Copy, Debug)]
pub enum Reply {
    /// Success. An open or an mmap comes with its descriptor.
    Done,
    Failed {
        errno: i32,
    },
    /// Success, with a descriptor whose number belongs in the `int` at this address.
    Install {
        address: u64,
    },
    /// Fault these pages in, as pinning them would, and call again.
    Pin {
        address: u64,
        length: u64,
        writable: bool,
    },
    /// The page is a doorbell whose every store must be reported.
    Trap,
}

pub type Message = [u64; 4];

/// A trapped store, as it is written to the device's descriptor: its mmap offset and its value.
pub type Store = [u64; 2];

impl Syscall {
    pub fn encode(self) -> Message {
        match self {
            Self::OpenVerbs { device } => [0, device, 0, 0],
            Self::OpenManager => [1, 0, 0, 0],
            Self::Ioctl { fd, header, pinned } => {
                [2, fd as u64, header, pinned.map_or(2, u64::from)]
            }
            Self::Write { fd, address, length } => [3, fd as u64, address, length],
            Self::Mmap { fd, offset, length } => [4, fd as u64, offset, length],
        }
    }

    pub fn decode([kind, a, b, c]: Message) -> Option<Self> {
        Some(match kind {
            0 => Self::OpenVerbs { device: a },
            1 => Self::OpenManager,
            2 => Self::Ioctl { fd: a as i32, header: b, pinned: (c < 2).then_some(c == 1) },
            3 => Self::Write { fd: a as i32, address: b, length: c },
            4 => Self::Mmap { fd: a as i32, offset: b, length: c },
            _ => return None,
        })
    }
}

impl Reply {
    pub fn encode(self) -> Message {
        match self {
            Self::Done => [0; 4],
            Self::Failed { errno } => [1, errno as u64, 0, 0],
            Self::Install { address } => [2, address, 0, 0],
            Self::Pin { address, length, writable } => [3, address, length, writable.into()],
            Self::Trap => [4, 0, 0, 0],
        }
    }

    pub fn decode([kind, a, b, c]: Message) -> Self {
        match kind {
            0 => Self::Done,
            2 => Self::Install { address: a },
            3 => Self::Pin { address: a, length: b, writable: c != 0 },
            4 => Self::Trap,
            _ => Self::Failed { errno: a as i32 },
        }
    }
}
