//! Copies between registered memory and what a peer shares.

use std::sync::Arc;

use rdma_wire::Mtu;
use smallvec::SmallVec;

use crate::engine::payload::{Payload, Undelivered};
use crate::engine::{Access, Common, Data, Denied, DomainId, Keys, Place, Segment};
use crate::shm::{Board, Carrier, Incoming, MAX_PIECES, Outgoing, PeerId, Piece, Slot, Span};

pub type Pieces = SmallVec<[Piece; 2]>;

impl<'a> Place<'a> {
    /// The `len` bytes here, unless only the kernel may touch them.
    #[inline]
    fn span(&self, len: usize) -> Option<Span<'a>> {
        self.memory.span()?.part(self.offset, len).ok()
    }

    #[inline]
    pub(super) fn copy_to(&self, to: Span<'_>) -> Result<(), Denied> {
        match self.span(to.len()) {
            Some(from) => to.land(from),
            None => self.copy_guarded_to(to),
        }
    }

    #[inline]
    pub(super) fn copy_from(&self, from: Span<'_>) -> Result<(), Denied> {
        match self.span(from.len()) {
            Some(to) => to.land(from),
            None => self.copy_guarded_from(from),
        }
    }

    #[cold]
    fn copy_guarded_to(&self, to: Span<'_>) -> Result<(), Denied> {
        let mut bytes = vec![0_u8; to.len()];
        self.memory.read(self.offset, &mut bytes)?;
        to.land(Span::of(&bytes))
    }

    #[cold]
    fn copy_guarded_from(&self, from: Span<'_>) -> Result<(), Denied> {
        let mut bytes = vec![0_u8; from.len()];
        Span::of_mut(&mut bytes).copy_from(from)?;
        self.memory.write(self.offset, &bytes)
    }

    /// Describes `len` bytes for a peer to pull, if it can.
    pub(super) fn piece(&self, len: usize, board: &Arc<Board>) -> Option<Piece> {
        let (address, ticket) = (self.span(len)?.address(), self.memory.lease()?.ticket(board)?);
        Some(Piece { address, len: len as u64, ticket })
    }
}

impl Keys {
    /// Fills a span with a request's data, from `offset` bytes into it.
    #[inline(always)]
    pub(super) fn gather_span(
        &self,
        domain: DomainId,
        data: &Data,
        offset: u32,
        to: Span<'_>,
    ) -> Result<(), Denied> {
        match data {
            Data::Inline(bytes) => to.land(Span::of(bytes).part(offset.into(), to.len())?),
            Data::Registered(list) => {
                self.walk((domain, Access::empty()), list, (offset, to.len()), |place, range| {
                    place.copy_to(to.part(range.start as u64, range.len())?)
                })
            }
        }
    }

    #[inline]
    pub(super) fn scatter_span(
        &self,
        domain: DomainId,
        list: &[Segment],
        offset: u32,
        from: Span<'_>,
    ) -> Result<(), Denied> {
        self.walk((domain, Access::LOCAL_WRITE), list, (offset, from.len()), |place, range| {
            place.copy_from(from.part(range.start as u64, range.len())?)
        })
    }

    /// Describes part of a request's data for a peer to pull, if it can.
    pub(super) fn pieces(
        &self,
        domain: DomainId,
        data: &Data,
        part: (u32, usize),
        board: &Arc<Board>,
    ) -> Option<Pieces> {
        let (Data::Registered(list), mut pieces) = (data, Pieces::new()) else { return None };
        let walked = self.walk((domain, Access::empty()), list, part, |place, range| {
            pieces.push(place.piece(range.len(), board).ok_or(Denied)?);
            Ok(())
        });
        (walked.is_ok() && pieces.len() <= MAX_PIECES).then_some(pieces)
    }
}

/// The payload of a slot that has arrived.
pub struct Delivery<'a> {
    pub slot: &'a Slot,
    pub from: PeerId,
}

impl Delivery<'_> {
    #[inline]
    fn incoming<'a>(&self, common: &'a Common) -> Result<&'a Incoming, Undelivered> {
        common.peers.incoming(self.from).ok_or(Undelivered::Lost)
    }

    fn pull(&self, common: &Common, into: &[Span<'_>]) -> Result<(), Undelivered> {
        let pulled = self.slot.carrier() == Carrier::Pull
            && self.len() <= Outgoing::MAX_PULL
            && self.incoming(common)?.pull(self.slot, into);
        if pulled { Ok(()) } else { Err(Undelivered::Lost) }
    }

    /// For a destination that the kernel cannot be trusted to fill, as its pages may be missing.
    #[cold]
    fn pull_bytes(&self, common: &Common) -> Result<Vec<u8>, Undelivered> {
        let mut bytes = vec![0; self.len().min(Outgoing::MAX_PULL)];
        self.pull(common, &[Span::of_mut(&mut bytes)]).map(|()| bytes)
    }

    /// The kernel copies in any order, so the end of a WRITE lands by way of a word of ours.
    fn pull_to(&self, common: &Common, target: Place<'_>) -> Result<(), Undelivered> {
        let Some(to) = target.span(self.len()).filter(|_| target.memory.lease().is_some()) else {
            return self.pull_bytes(common)?[..].write(common, target);
        };
        let (mut word, body) = ([0_u64], to.len() - to.tail_len());
        let tail = Span::of_mut(&mut word).part(0, to.tail_len())?;
        self.pull(common, &[to.part(0, body)?, tail])?;
        Ok(to.part(body as u64, tail.len())?.land(tail)?)
    }

    fn pull_to_list(
        &self,
        common: &Common,
        domain: DomainId,
        list: &[Segment],
        offset: u32,
    ) -> Result<(), Undelivered> {
        let mut spans = SmallVec::<[_; 4]>::new();
        let access = (domain, Access::LOCAL_WRITE);
        let walked = common.keys.walk(access, list, (offset, self.len()), |place, range| {
            spans.push(place.memory.lease().and(place.span(range.len())).ok_or(Denied)?);
            Ok(())
        });
        match walked {
            Ok(()) => self.pull(common, &spans),
            Err(Denied) => self.pull_bytes(common)?[..].scatter(common, domain, list, offset),
        }
    }
}

impl Payload for Delivery<'_> {
    #[inline]
    fn len(&self) -> usize {
        self.slot.len()
    }

    #[inline]
    fn fits(&self, mtu: Mtu, last: bool) -> bool {
        let len = self.len();
        if self.slot.mtu() == mtu {
            last || len > 0 && len.is_multiple_of(mtu.bytes())
        } else {
            last && len <= mtu.min(self.slot.mtu()).bytes()
        }
    }

    #[inline]
    fn write(&self, common: &Common, target: Place<'_>) -> Result<(), Undelivered> {
        match self.incoming(common)?.payload(self.slot) {
            Some(bytes) => Ok(target.copy_from(bytes)?),
            None if self.slot.carrier() == Carrier::Placed => Ok(()),
            None => self.pull_to(common, target),
        }
    }

    #[inline]
    fn scatter(
        &self,
        common: &Common,
        domain: DomainId,
        segments: &[Segment],
        offset: u32,
    ) -> Result<(), Undelivered> {
        match self.incoming(common)?.payload(self.slot) {
            Some(bytes) => Ok(common.keys.scatter_span(domain, segments, offset, bytes)?),
            None => self.pull_to_list(common, domain, segments, offset),
        }
    }
}
