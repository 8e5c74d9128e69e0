//! The embedded device's connection manager, in three layers:
//!
//! - [`machine`] speaks the protocol of queue pair 1, with no I/O;
//! - `manager` gives it what the kernel's `rdma_cm` adds: identifiers, ports and event queues;
//! - `entries` is librdmacm: the C objects, and the queue pairs that hang on them.

mod directory;
mod entries;
pub mod machine;
mod manager;

pub(crate) use entries::{Slot, fill};

use crate::verbs::failure::Failure;

impl From<rustix::io::Errno> for Failure {
    fn from(errno: rustix::io::Errno) -> Self {
        std::io::Error::from(errno).into()
    }
}

impl From<machine::Error> for Failure {
    fn from(error: machine::Error) -> Self {
        Self::invalid(error.to_string())
    }
}
