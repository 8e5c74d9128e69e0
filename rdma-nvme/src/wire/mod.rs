//! The formats of NVMe over Fabrics and its RDMA binding. Numbers are little-endian.

mod capsule;
mod connect;
mod discovery;
mod identify;
mod nqn;
mod status;

pub(crate) use capsule::{Command, Direction, Response, Sgl};
pub(crate) use connect::{ConnectData, QueueRequest, Rejection};
pub use discovery::DiscoveryEntry;
pub(crate) use discovery::DiscoveryHeader;
pub use identify::{ControllerInfo, NamespaceInfo};
pub use nqn::Nqn;
pub use status::Status;

/// The size of every Identify structure, and the unit of the transfer limit.
pub(crate) const PAGE: usize = 4096;
/// NVMe 1.3.
pub(crate) const VERSION: u32 = 0x0001_0300;
pub(crate) const ALL_NAMESPACES: u32 = u32::MAX;
pub(crate) const ADMIN_QUEUE_SIZE: u16 = 32;

pub(crate) mod admin {
    pub const GET_LOG_PAGE: u8 = 0x02;
    pub const IDENTIFY: u8 = 0x06;
    pub const ABORT: u8 = 0x08;
    pub const SET_FEATURES: u8 = 0x09;
    pub const GET_FEATURES: u8 = 0x0A;
    pub const ASYNC_EVENT: u8 = 0x0C;
    pub const KEEP_ALIVE: u8 = 0x18;
}

pub(crate) mod nvm {
    pub const FLUSH: u8 = 0x00;
    pub const WRITE: u8 = 0x01;
    pub const READ: u8 = 0x02;
    pub const WRITE_ZEROES: u8 = 0x08;
    pub const DATASET_MANAGEMENT: u8 = 0x09;

    /// Force unit access, in dword 12.
    pub const FUA: u32 = 1 << 30;
    /// In dword 12 of Write Zeroes.
    pub const MAY_DEALLOCATE: u32 = 1 << 25;
    /// In dword 11 of Dataset Management.
    pub const DEALLOCATE: u32 = 1 << 2;
    /// A range of Dataset Management: attributes, a 32-bit count and a 64-bit first block.
    pub const RANGE_LEN: usize = 16;
}

/// The opcode that all queues share, and its command types.
pub(crate) mod fabrics {
    pub const OPCODE: u8 = 0x7F;
    pub const PROPERTY_SET: u8 = 0x00;
    pub const CONNECT: u8 = 0x01;
    pub const PROPERTY_GET: u8 = 0x04;
}

/// What a PCIe controller would have as registers, and their bits.
pub(crate) mod property {
    pub const CAPABILITIES: u32 = 0x00;
    pub const VERSION: u32 = 0x08;
    pub const CONFIGURATION: u32 = 0x14;
    pub const STATUS: u32 = 0x1C;

    pub const ENABLE: u32 = 1;
    pub const SHUT_DOWN: u32 = 1 << 14;
    pub const SHUT_DOWN_ABRUPTLY: u32 = 2 << 14;
    /// Commands of 64 bytes and responses of 16.
    pub const ENTRY_SIZES: u32 = 6 << 16 | 4 << 20;

    pub const READY: u32 = 1;
    pub const FATAL: u32 = 2;
    pub const SHUTDOWN_DONE: u32 = 2 << 2;
}

/// What Identify can be asked for.
pub(crate) mod structure {
    pub const NAMESPACE: u8 = 0;
    pub const CONTROLLER: u8 = 1;
    pub const NAMESPACE_LIST: u8 = 2;
    pub const DESCRIPTORS: u8 = 3;
}

pub(crate) mod feature {
    pub const WRITE_CACHE: u8 = 0x06;
    pub const QUEUE_COUNT: u8 = 0x07;
    pub const ASYNC_EVENTS: u8 = 0x0B;
    pub const KEEP_ALIVE: u8 = 0x0F;
}

pub(crate) mod log_page {
    pub const ERRORS: u8 = 0x01;
    pub const HEALTH: u8 = 0x02;
    pub const FIRMWARE: u8 = 0x03;
    pub const DISCOVERY: u8 = 0x70;
}

/// Fields at fixed offsets. Callers have checked the length.
pub(crate) trait Fields {
    fn array_at<const N: usize>(&self, at: usize) -> [u8; N];
    fn put(&mut self, at: usize, bytes: impl AsRef<[u8]>);

    fn u16_at(&self, at: usize) -> u16 {
        u16::from_le_bytes(self.array_at(at))
    }

    fn u32_at(&self, at: usize) -> u32 {
        u32::from_le_bytes(self.array_at(at))
    }

    fn u64_at(&self, at: usize) -> u64 {
        u64::from_le_bytes(self.array_at(at))
    }
}

impl Fields for [u8] {
    fn array_at<const N: usize>(&self, at: usize) -> [u8; N] {
        let mut field = [0; N];
        field.copy_from_slice(&self[at..at + N]);
        field
    }

    fn put(&mut self, at: usize, bytes: impl AsRef<[u8]>) {
        self[at..at + bytes.as_ref().len()].copy_from_slice(bytes.as_ref());
    }
}

/// Reads padded ASCII. Anything unprintable becomes `?`.
fn text(field: &[u8]) -> String {
    let bytes = field.iter().take_while(|&&byte| byte != 0);
    let text: String =
        bytes.map(|&byte| if matches!(byte, b' '..=b'~') { byte as char } else { '?' }).collect();
    text.trim().to_owned()
}

/// Writes as much as fits, and pads it with spaces.
fn put_text(field: &mut [u8], text: &str) {
    field.fill(b' ');
    field.put(0, &text.as_bytes()[..text.len().min(field.len())]);
}
