//! Management datagrams (MADs): the 256-byte messages of queue pairs 0 and 1.
//!
//! This file has the common header, which is `struct umad_hdr` in rdma-core's `umad_types.h`. Each
//! management class has a module of attributes, whose wire forms are declared with `layout`.

#[macro_use]
mod attribute;
pub(crate) mod layout;
pub mod performance;
pub mod sa;
pub mod smp;

pub use attribute::Attribute;
use layout::{Field, bytes, record};

/// The length of every MAD.
pub const SIZE: usize = 256;
/// The length of the [`Header`].
pub const HEADER_SIZE: usize = 24;
/// The only version of the common header.
pub const BASE_VERSION: u8 = 1;
/// The Q_Key of queue pair 1.
pub const GSI_QKEY: u32 = 0x8001_0000;

/// The values of [`Header::method`].
pub mod method {
    /// Reads an attribute.
    pub const GET: u8 = 0x01;
    /// Writes an attribute.
    pub const SET: u8 = 0x02;
    /// Tells the subnet manager of an event.
    pub const TRAP: u8 = 0x05;
    /// The response to a trap, although it lacks the [`RESPONSE`] bit.
    pub const TRAP_REPRESS: u8 = 0x07;
    /// Reads all matching records of the subnet administrator.
    pub const GET_TABLE: u8 = 0x12;
    /// Traces a path at the subnet administrator.
    pub const GET_TRACE_TABLE: u8 = 0x13;
    /// Reads several paths of the subnet administrator.
    pub const GET_MULTI: u8 = 0x14;
    /// Removes a record of the subnet administrator.
    pub const DELETE: u8 = 0x15;
    /// The bit that marks a response.
    pub const RESPONSE: u8 = 0x80;

    /// Whether a datagram with this method expects a response, and is not one itself.
    pub fn is_request(method: u8) -> bool {
        method & RESPONSE == 0 && method != TRAP_REPRESS
    }

    /// The method of the response to a request.
    pub fn response_to(request: u8) -> u8 {
        match request {
            SET => GET | RESPONSE,
            TRAP => TRAP_REPRESS,
            other => other | RESPONSE,
        }
    }
}

/// The values of [`Header::status`] that all classes share.
pub mod status {
    /// The request should be sent again later.
    pub const BUSY: u16 = 1;
    /// The base version or the class version is not supported.
    pub const BAD_VERSION: u16 = 1 << 2;
    /// The method is not supported.
    pub const UNSUPPORTED_METHOD: u16 = 2 << 2;
    /// The attribute is not supported with this method.
    pub const UNSUPPORTED_ATTRIBUTE: u16 = 3 << 2;
    /// A field of the attribute, or the modifier, has a value that is not allowed.
    pub const INVALID_VALUE: u16 = 7 << 2;
}

/// One datagram.
pub type Mad = [u8; SIZE];

/// Why bytes are not the datagram that was expected.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The length is wrong.
    #[error("a management datagram has {SIZE} bytes, not {0}")]
    Length(usize),
    /// The common header has another version.
    #[error("management base version {0} is unknown")]
    BaseVersion(u8),
    /// The datagram is for another service.
    #[error("management class {0:#04x} is not the expected one")]
    Class(u8),
    /// The service has another version.
    #[error("class version {0} is unknown")]
    ClassVersion(u8),
    /// The service has no such method.
    #[error("method {0:#04x} is unknown")]
    Method(u8),
    /// The service has no such message.
    #[error("attribute {0:#06x} is unknown")]
    Attribute(u16),
    /// The request was refused.
    #[error("the request was refused with status {0:#06x}")]
    Status(u16),
}

record! {
    /// The header that all management classes share.
    pub struct Header {
        /// Always [`BASE_VERSION`].
        base_version: u8 = bytes(0, 1),
        /// The service that the datagram is for.
        class: u8 = bytes(1, 1),
        /// The version of that service.
        class_version: u8 = bytes(2, 1),
        /// Get, set, send and so on. The top bit marks a response.
        method: u8 = bytes(3, 1),
        /// The outcome, in a response.
        status: u16 = bytes(4, 2),
        /// Defined by the class.
        class_specific: u16 = bytes(6, 2),
        /// Ties a reply to what it answers.
        transaction: u64 = bytes(8, 8),
        /// What the body holds.
        attribute: u16 = bytes(16, 2),
        /// Defined by the attribute.
        modifier: u32 = bytes(20, 4),
    }
}

impl Header {
    /// Reads the header of a whole datagram.
    ///
    /// # Errors
    ///
    /// If the length or the base version is wrong.
    pub fn parse(mad: &[u8]) -> Result<Self, Error> {
        if mad.len() != SIZE {
            return Err(Error::Length(mad.len()));
        }
        let header = Self::read(mad, bytes(0, HEADER_SIZE));
        match header.base_version {
            BASE_VERSION => Ok(header),
            other => Err(Error::BaseVersion(other)),
        }
    }

    /// The header of a datagram, whatever its version.
    pub fn of(mad: &Mad) -> Self {
        Self::read(mad, bytes(0, HEADER_SIZE))
    }

    /// A datagram with this header and a zeroed body.
    pub fn emit(&self) -> Mad {
        let mut mad = [0; SIZE];
        self.write(&mut mad, bytes(0, HEADER_SIZE));
        mad
    }
}
