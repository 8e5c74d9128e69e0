//! The transport's source, built as if it were another crate's: it can use only the public API.
//! Its unit tests come along.

use rdma::*;

#[path = "../src/transport/mod.rs"]
pub mod transport;
