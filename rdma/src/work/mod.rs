//! Work requests, from the caller's hands into the provider's.

mod error;
mod extended;
mod id;
mod list;
pub mod op;
mod producer;
mod receiver;
mod request;
mod ring;
mod sender;
mod single;
mod staging;

pub use error::PostError;
pub(crate) use id::WorkId;
pub use list::PreparedList;
pub(crate) use producer::Producer;
pub(crate) use receiver::{DATAGRAM_HEADER_LEN, ReceiveTarget, Receiver};
pub use request::{Payload, Request};
pub(crate) use ring::{Entry, Held, Order, Ring, Run, Slot};
pub(crate) use sender::{SendLimits, Sender};

/// Names a posted request, so that [`wait_for`](crate::CompletionQueue::wait_for) can find its
/// completion. It owns nothing, and may be thrown away.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Ticket {
    /// The completion queue that the request reports to.
    pub(crate) queue: u64,
    pub(crate) id: WorkId,
}
