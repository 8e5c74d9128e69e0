//! The data of an arriving packet, whichever link it came by.

use rdma_wire::Mtu;

use super::{Common, Denied, DomainId, Place, Segment};

/// Why a payload did not reach its place.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Undelivered {
    Denied,
    /// It could not be fetched, so the packet is as good as lost.
    Lost,
}

impl From<Denied> for Undelivered {
    fn from(_: Denied) -> Self {
        Self::Denied
    }
}

/// The payload of one packet, or of a run of packets of one message.
pub trait Payload {
    fn len(&self) -> usize;

    /// Whether its packets are as long as they must be, if they do or do not end the message.
    fn fits(&self, mtu: Mtu, last: bool) -> bool;

    /// Stores it at the target of a WRITE.
    fn write(&self, common: &Common, target: Place<'_>) -> Result<(), Undelivered>;

    /// Stores it in a list of local segments, from `offset` bytes into them.
    fn scatter(
        &self,
        common: &Common,
        domain: DomainId,
        segments: &[Segment],
        offset: u32,
    ) -> Result<(), Undelivered>;
}

impl Payload for [u8] {
    #[inline]
    fn len(&self) -> usize {
        self.len()
    }

    #[inline]
    fn fits(&self, mtu: Mtu, last: bool) -> bool {
        if last { self.len() <= mtu.bytes() } else { self.len() == mtu.bytes() }
    }

    #[inline]
    fn write(&self, _: &Common, target: Place<'_>) -> Result<(), Undelivered> {
        Ok(target.memory.write(target.offset, self)?)
    }

    #[inline]
    fn scatter(
        &self,
        common: &Common,
        domain: DomainId,
        segments: &[Segment],
        offset: u32,
    ) -> Result<(), Undelivered> {
        Ok(common.keys.scatter(domain, segments, offset, self)?)
    }
}
