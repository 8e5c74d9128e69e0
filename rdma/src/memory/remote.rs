use std::ops::RangeBounds;

use rdma_sys::{IBV_ACCESS_REMOTE_ATOMIC, IBV_ACCESS_REMOTE_READ, IBV_ACCESS_REMOTE_WRITE};

use super::within;
use crate::Result;
use crate::format::{text_form, unpadded};

bitflags::bitflags! {
    /// What a peer may do through an [`Export`](crate::Export) or a
    /// [`MemoryWindow`](crate::MemoryWindow).
    #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
    pub struct Access: u32 {
        /// READ.
        const READ = IBV_ACCESS_REMOTE_READ;
        /// WRITE.
        const WRITE = IBV_ACCESS_REMOTE_WRITE;
        /// Fetch-and-add and compare-and-swap.
        const ATOMIC = IBV_ACCESS_REMOTE_ATOMIC;
    }
}

impl Access {
    /// Bits that a caller smuggled in could change what an address means.
    pub(super) fn flags(self) -> u32 {
        (self & Self::all()).bits()
    }
}

/// A range of a peer's memory, with the key to it.
///
/// It is plain data, and the peer's adapter checks it. Send it as [bytes](Self::to_bytes), as text
/// (`Display` and `FromStr`) or through serde.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RemoteRegion {
    address: u64,
    len: usize,
    key: u32,
}

impl RemoteRegion {
    /// The length of the serialized form.
    pub const LEN: usize = 24;
    const MAGIC: [u8; 3] = *b"RDR";
    const VERSION: u8 = 1;

    /// The range that a peer described in its own way.
    #[inline]
    pub const fn new(address: u64, len: usize, key: u32) -> Self {
        Self { address, len, key }
    }

    getters! { this:
        /// Where the range starts, as the peer's adapter sees it.
        address: u64 = this.address;
        /// The number of bytes.
        len: usize = this.len;
        /// Whether there are no bytes.
        is_empty: bool = this.len == 0;
        /// The remote key.
        key: u32 = this.key;
    }

    /// A part of the range.
    ///
    /// # Errors
    ///
    /// Fails if `range` does not lie within it.
    #[inline]
    pub fn slice(self, range: impl RangeBounds<usize>) -> Result<Self> {
        let range = within(range, self.len)?;
        Ok(Self {
            address: self.address.wrapping_add(range.start as u64),
            len: range.len(),
            ..self
        })
    }

    /// `RDR`, a version byte, then key, address and length, big-endian.
    pub fn to_bytes(&self) -> [u8; Self::LEN] {
        let mut bytes = [Self::VERSION; Self::LEN];
        bytes[..3].copy_from_slice(&Self::MAGIC);
        bytes[4..8].copy_from_slice(&self.key.to_be_bytes());
        bytes[8..16].copy_from_slice(&self.address.to_be_bytes());
        bytes[16..].copy_from_slice(&self.len.to_be_bytes());
        bytes
    }

    /// Reads what [`to_bytes`](Self::to_bytes) wrote. Zeros may follow, as they do in the connection
    /// manager's private data.
    ///
    /// # Errors
    ///
    /// Fails on anything else, and on a later version of the format.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let bytes: &[u8; Self::LEN] =
            unpadded(bytes, Self::MAGIC, Self::VERSION, "a remote region")?;
        let number =
            |field: &[u8]| field.iter().fold(0, |value, &byte| value << 8 | u64::from(byte));
        Ok(Self::new(
            number(&bytes[8..16]),
            number(&bytes[16..]) as usize,
            number(&bytes[4..8]) as u32,
        ))
    }
}

text_form!(RemoteRegion, "a remote region");
