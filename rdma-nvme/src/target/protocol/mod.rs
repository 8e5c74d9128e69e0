//! The target's side of NVMe, with no I/O and no clock: capsules and time go in, and plans, jobs for
//! the stores and responses come out.

mod admin;
mod controller;
mod job;
mod registry;
mod session;
#[cfg(test)]
mod tests;

pub(super) use job::Job;
pub(super) use registry::Registry;
pub(super) use session::{Action, Data, Plan, Session};

/// The most bytes that one command moves.
pub(super) const MAX_TRANSFER: usize = 128 << 10;
/// The most bytes that follow a command in its capsule.
pub(super) const MAX_IN_CAPSULE: usize = 4096;
/// The most entries in a queue.
pub(super) const MAX_QUEUE_SIZE: u16 = 128;
/// The most I/O queues of a controller.
pub(super) const MAX_IO_QUEUES: u16 = 32;
