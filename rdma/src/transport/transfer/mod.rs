//! Bulk transfers: one-sided READs and WRITEs of lists of blocks.

mod export;
mod plan;
mod shares;
mod stripe;

use std::ops::Range;

pub(super) use self::export::domain_name;
pub use self::export::{Descriptor, Export};
pub use self::plan::{Block, Plan};
#[cfg(feature = "tokio")]
pub(super) use self::shares::{
    SHARES_PER_RAIL, Share, Shares, flow_label, is_fault_of_transfer, no_rail_left,
};
pub use self::stripe::Stripe;
use super::channel::Regions;
use super::errors::invalid;
use super::machine::{Job, Leg};
use super::wire::EAGER_LIMIT;
use crate::{Access, Error, ErrorKind, Memory, OpaqueRegion, ProtectionDomain, Result};

/// The most pairs of regions in a transfer.
const MAX_PARTS: usize = 1 << 16;

/// A [`Plan`] to run between a local region and a peer's, or [several](Self::and). Blocks land in any order.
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
    parts: Vec<Part>,
    notice: Option<Vec<u8>>,
    is_ordered: bool,
}

#[derive(Clone, Debug)]
struct Part {
    /// `READ` or `WRITE`.
    access: Access,
    local: OpaqueRegion,
    remote: Descriptor,
    plan: Plan,
    /// Which of the plan's pieces to move: all, but on one rail of a stripe.
    pieces: Range<usize>,
}

impl Transfer {
    /// Copies each block from the peer's memory into `local`. For iWARP, that must be a
    /// [`read_target`](crate::RegionBuilder::read_target).
    pub fn read(local: &OpaqueRegion, remote: &Descriptor, plan: &Plan) -> Self {
        Self::new(Access::READ, local, remote, plan)
    }

    /// Copies each block from `local` into the peer's memory.
    pub fn write(local: &OpaqueRegion, remote: &Descriptor, plan: &Plan) -> Self {
        Self::new(Access::WRITE, local, remote, plan)
    }

    fn new(access: Access, local: &OpaqueRegion, remote: &Descriptor, plan: &Plan) -> Self {
        let (local, remote, plan) = (local.clone(), remote.clone(), plan.clone());
        let part = Part { access, local, remote, pieces: 0..plan.pieces().len(), plan };
        Self { parts: vec![part], ..Self::probe() }
    }

    /// Moves nothing, and finishes once the peer's adapter has all that was posted before it.
    pub(super) fn probe() -> Self {
        Self { parts: Vec::new(), notice: None, is_ordered: true }
    }

    /// Makes one transfer of the two, such as for the layers of a cache that lie in regions of their
    /// own; up to 65,536 in all. It has one progress, one cancel and one notice: the later that is set.
    pub fn and(mut self, other: Self) -> Self {
        self.parts.extend(other.parts);
        let is_ordered = self.is_ordered && other.is_ordered;
        Self { notice: other.notice.or(self.notice), is_ordered, ..self }
    }

    /// Lets it take turns with the connection's other transfers, where it would start and finish
    /// behind them. In tokio every transfer does.
    pub fn unordered(self) -> Self {
        Self { is_ordered: false, ..self }
    }

    /// Sends the peer this message, of up to 8 KiB, once every block has landed.
    pub fn notify(self, message: impl AsRef<[u8]>) -> Self {
        Self { notice: Some(message.as_ref().to_vec()), ..self }
    }

    #[cfg(feature = "tokio")]
    pub(super) fn writes(&self) -> bool {
        self.parts.iter().any(|part| part.access == Access::WRITE)
    }

    pub(super) fn has_notice(&self) -> bool {
        self.notice.is_some()
    }

    /// Refuses what any adapter would answer by ending the connection.
    fn check(&self) -> Result<()> {
        if self.parts.len() > MAX_PARTS {
            return Err(invalid(format!("a transfer joins at most {MAX_PARTS} others")));
        }
        if self.notice.as_ref().is_some_and(|notice| notice.len() > EAGER_LIMIT) {
            return Err(invalid(format!("a notice is at most {EAGER_LIMIT} bytes")));
        }
        self.parts.iter().try_for_each(Part::check)
    }

    /// Binds it to a connection's two domains: this end's, and the peer's by its name.
    pub(super) fn into_job(
        self,
        domain: &ProtectionDomain,
        theirs: u64,
        is_watched: bool,
    ) -> Result<Job<Regions>> {
        self.check()?;
        let legs = self.parts.into_iter().map(|part| part.into_leg(domain, theirs));
        let legs = legs.collect::<Result<_>>()?;
        Ok(Job { legs, notice: self.notice, is_ordered: self.is_ordered, is_watched })
    }
}

impl Part {
    fn check(&self) -> Result<()> {
        if !self.remote.access().contains(self.access) {
            let verb = if self.access == Access::READ { "reading" } else { "writing" };
            let message = format!("the peer did not export this memory for {verb}");
            return Err(Error::new(ErrorKind::PermissionDenied, message));
        }
        let (local_end, remote_end) = self.plan.ends();
        for (end, len, side) in
            [(local_end, self.local.len(), "local"), (remote_end, self.remote.len(), "exported")]
        {
            if end > len {
                let message =
                    format!("a block ends at {end}, but the {side} memory has {len} bytes");
                return Err(invalid(message));
            }
        }
        Ok(())
    }

    fn into_leg(self, domain: &ProtectionDomain, theirs: u64) -> Result<Leg<Regions>> {
        let Self { access, local, remote, plan, pieces } = self;
        let remote = remote.in_domain(theirs).ok_or_else(|| {
            let message = "the peer did not export this memory to the domain of this connection";
            Error::new(ErrorKind::PermissionDenied, message)
        })?;
        let (memory, is_write) = (Memory::from(local.slice(..0)?), access == Access::WRITE);
        if is_write { memory.check_domain(domain) } else { memory.check_read_target(domain) }?;
        Ok(Leg { regions: Regions { local, remote }, is_write, plan, pieces })
    }
}
