//! One-sided requests that the requester carries out by itself, in a region that its peer shares.
//!
//! They send nothing and take no PSN. Whatever fails a check here goes through the ring instead, so
//! every error is the responder's own.

use super::TURN_BYTES;
use crate::engine::requester::Entry;
use crate::engine::{
    Access, Action, Common, Completion, Data, Denied, Place, Qp, Segment, SendRequest, State,
};
use crate::shm::{Outgoing, PeerId, Peers, Reach, Span, Tally};

impl Qp {
    /// The peer's memory that a request of `len` bytes names, if this end may touch it.
    #[inline(always)]
    fn reach<'a>(
        &self,
        common: &'a Common,
        peer: PeerId,
        action: &Action,
        len: u32,
    ) -> Option<Reach<'a>> {
        let (access, address, key) = match *action {
            // The peer must hear of immediate data, and a little more can travel with it.
            Action::Write { immediate: Some(_), .. } if (len as usize) < Outgoing::MIN_PULL => {
                return None;
            }
            Action::Write { address, key, .. } => (Access::REMOTE_WRITE, address, key),
            Action::Read { address, key } => (Access::REMOTE_READ, address, key),
            Action::Atomic { address, key, .. } if address.is_multiple_of(8) => {
                (Access::REMOTE_ATOMIC, address, key)
            }
            Action::AtomicWrite { address, key, .. } if address.is_multiple_of(8) => {
                (Access::REMOTE_WRITE, address, key)
            }
            _ => return None,
        };
        let permit = self.sharing.permit.as_ref()?;
        common.peers.incoming(peer)?.reach(permit, access, Segment { address, len, key })
    }

    /// Carries out the part of a request that starts at `offset`, and whose far side is `far`.
    #[inline(always)]
    fn copy(
        &self,
        common: &Common,
        request: &SendRequest,
        offset: u32,
        far: Span<'_>,
    ) -> Result<(), Denied> {
        let (keys, domain) = (&common.keys, self.config.domain);
        match (&request.action, &request.data) {
            (Action::Write { .. }, data) => keys.gather_span(domain, data, offset, far),
            (Action::Read { .. }, Data::Registered(list)) => {
                keys.scatter_span(domain, list, offset, far)
            }
            (Action::AtomicWrite { word, .. }, _) => far.land(Span::of(word)),
            (Action::Atomic { atomic, .. }, Data::Registered(list)) => {
                // An atomic cannot be run again, so its result must be sure of a place.
                let sure = |place: Place<'_>, _| place.memory.span().map(drop).ok_or(Denied);
                keys.walk((domain, Access::LOCAL_WRITE), list, (0, 8), sure)?;
                keys.scatter_span(domain, list, 0, Span::of(&[far.update(*atomic)?]))
            }
            _ => Err(Denied),
        }
    }

    /// Adds `len` bytes of a request to the traffic of both ports.
    #[inline(always)]
    fn count(&self, peers: &mut Peers, peer: PeerId, action: &Action, len: u32) {
        let tally = match action {
            // The slot that brings the immediate data counts for the whole.
            Action::Write { immediate: Some(_), .. } => return,
            Action::Read { .. } => Tally::fetch(self.attributes.mtu, len),
            Action::Atomic { .. } => Tally::fetch(self.attributes.mtu, 0),
            _ => Tally::write(self.attributes.mtu, len),
        };
        if let Some(ring) = peers.get_mut(peer).and_then(|peer| peer.outgoing.as_mut()) {
            ring.count(tally);
        }
    }

    /// Whether the peer has carried out all that this end has sent.
    #[inline]
    fn is_caught_up(&self, common: &mut Common) -> bool {
        self.is_reliable() || !self.is_unread(common)
    }

    /// Carries out and completes a request that has none ahead of it, if it can.
    #[inline(always)]
    pub(in crate::engine) fn post_directly(
        &mut self,
        common: &mut Common,
        peer: PeerId,
        request: &SendRequest,
    ) -> bool {
        let len = match request.action {
            Action::Write { immediate: None, .. } | Action::Read { .. } => request.data.len(),
            Action::Atomic { .. } | Action::AtomicWrite { .. } => 8,
            _ => return false,
        };
        let done = self.state == State::ReadyToSend
            && self.requester.queue.is_empty()
            && len <= TURN_BYTES as u64
            && self.admits(request, 0).is_ok()
            && self.is_caught_up(common)
            && self.reach(common, peer, &request.action, len as u32).is_some_and(|reach| {
                self.copy(common, request, 0, reach.span).is_ok() && reach.held()
            });
        if done {
            common.counters.add_direct_requests(1, len);
            self.count(&mut common.peers, peer, &request.action, len as u32);
            if request.signalled {
                let completion =
                    Completion::new(request.id, self.number, request.action.kind(), Ok(()));
                common.complete(self.config.send_cq, Completion { len: len as u32, ..completion });
            }
        }
        done
    }

    /// Takes one step with the entry at the cursor, unless it is for the ring to take.
    pub(super) fn transmit_directly(&mut self, common: &mut Common, peer: PeerId) -> bool {
        let cursor = self.requester.cursor;
        let Entry { ref request, len, begun, .. } = self.requester.queue[cursor];
        if begun || self.reach(common, peer, &request.action, len).is_none() {
            return false;
        }
        if cursor > 0 {
            if !self.is_reliable() {
                return false;
            }
            // It may not overtake earlier requests. Following them would keep all later ones waiting.
            self.retire(common);
            self.requester.stalled = self.requester.cursor > 0;
            return true;
        }
        let offset = self.sharing.copied;
        let step = (len - offset).min(TURN_BYTES as u32);
        let copied = self.is_caught_up(common)
            && self.reach(common, peer, &request.action, len).is_some_and(|reach| {
                let far = reach.span.part(offset.into(), step as usize);
                far.and_then(|far| self.copy(common, request, offset, far)).is_ok() && reach.held()
            });
        if copied && (offset < len || len == 0) {
            self.count(&mut common.peers, peer, &request.action, step);
        }
        self.sharing.effort += step as usize;
        self.sharing.copied = if copied { offset + step } else { 0 };
        if !copied || offset + step < len {
            return copied;
        }
        common.counters.shm_direct_requests += u64::from(offset < len || len == 0);
        if matches!(request.action, Action::Write { immediate: Some(_), .. }) {
            return false;
        }
        let entry = &mut self.requester.queue[0];
        (entry.end, entry.begun) = (entry.start, true);
        (self.requester.cursor, self.sharing.copied) = (1, 0);
        self.retire(common);
        true
    }
}
