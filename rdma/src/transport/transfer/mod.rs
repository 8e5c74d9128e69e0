//! Bulk transfers: one-sided READs and WRITEs of lists of blocks.

mod engine;
mod export;
mod plan;
mod stripe;

use std::ops::Range;

pub(super) use self::engine::{Step, Transfers};
pub(super) use self::export::domain_name;
pub use self::export::{Descriptor, Export};
pub use self::plan::{Block, Plan};
pub use self::stripe::Stripe;
use crate::{Access, OpaqueRegion};

/// Names a transfer that has been started.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct TransferId(pub(super) u64);

/// A [`Plan`] to run between a local region and a peer's. Blocks land in any order.
///
/// ```no_run
/// # use rdma::{Deadline, transport::*};
/// # fn demo(mut connection: Connection, theirs: Descriptor) -> rdma::Result<()> {
/// let cache = connection.domain().region().relaxed_ordering().read_target().allocate(1 << 30)?;
/// let pages = [7, 8, 9, 42].map(|page| Block::new(page << 15, page << 15, 1 << 15));
/// let transfer = Transfer::write(&cache, &theirs, &Plan::new(pages)?).notify(b"layer 3");
/// connection.transfer(transfer, Deadline::NEVER)
/// # }
/// ```
#[derive(Clone, Debug)]
#[must_use = "a transfer does nothing until it is started"]
pub struct Transfer {
    /// `READ` or `WRITE`.
    access: Access,
    local: OpaqueRegion,
    remote: Descriptor,
    plan: Plan,
    /// Which of the plan's pieces to move: all, but on one rail of a stripe.
    pieces: Range<usize>,
    notice: Option<Vec<u8>>,
}

impl Transfer {
    /// Copies each block from the peer's memory into `local`. For iWARP, that must be a
    /// [`read_target`](crate::RegionBuilder::read_target).
    pub fn read(local: &OpaqueRegion, remote: &Descriptor, plan: &Plan) -> Self {
        Self { access: Access::READ, ..Self::write(local, remote, plan) }
    }

    /// Copies each block from `local` into the peer's memory.
    pub fn write(local: &OpaqueRegion, remote: &Descriptor, plan: &Plan) -> Self {
        Self {
            access: Access::WRITE,
            local: local.clone(),
            remote: remote.clone(),
            plan: plan.clone(),
            pieces: 0..plan.pieces().len(),
            notice: None,
        }
    }

    /// Sends the peer this message, of up to 8 KiB, once every block has landed.
    pub fn notify(self, message: impl AsRef<[u8]>) -> Self {
        Self { notice: Some(message.as_ref().to_vec()), ..self }
    }

    pub(super) fn notice(&self) -> Option<&[u8]> {
        self.notice.as_deref()
    }
}
