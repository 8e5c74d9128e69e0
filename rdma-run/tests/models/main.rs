//! `rdma-run` itself, and the library on the hosts that its options make.

mod hosts;
mod launcher;
mod providers;
mod rig;
mod strictness;
mod unplugging;
