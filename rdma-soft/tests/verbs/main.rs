//! The device as a C program sees it: through the table, over real sockets.

#![allow(clippy::undocumented_unsafe_blocks, reason = "each call is C's, on objects of the rig")]

mod rig;
mod traffic;
