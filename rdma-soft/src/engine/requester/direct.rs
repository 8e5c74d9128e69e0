//! One-sided requests that the requester carries out by itself, in a region that its peer shares.
//!
//! They send nothing and take no PSN. Whatever fails a check here goes through the ring instead, so
//! every error is the responder's own.

use super::Entry;
use crate::engine::shared::TURN_BYTES;
use crate::engine::{
    Access, Action, Common, Completion, Data, Denied, Engine, Kind, Place, Plain, Qp, Segment,
    SendRequest, Source, State,
};
use crate::shm::{Outgoing, Peer, PeerId, Peers, Reach, Span, Tally};

impl Engine {
    /// Carries out the WRITEs to one region that a list starts with, for one look at the queue pair
    /// and the region. Returns the rest of the list, if any were done.
    #[inline(never)]
    pub fn write_directly<'a, T: Copy>(
        &mut self,
        number: u32,
        mut list: T,
        first_of: impl Fn(T) -> Option<Plain<'a, T>>,
    ) -> Option<T> {
        let key = first_of(list)?.key;
        let qp = self.qps.get(&number).filter(|qp| {
            let idle = qp.state == State::ReadyToSend && qp.requester.queue.is_empty();
            idle && qp.is_reliable() && qp.config.send_depth > 0
        })?;
        let Common { peers, keys, cqs, events, counters, now, .. } = &mut self.common;
        let Peer { incoming: Some(incoming), outgoing: Some(outgoing), .. } =
            peers.get_mut(qp.sharing.peer?)?
        else {
            return None;
        };
        let permit = qp.sharing.permit.as_ref()?;
        let (start, region) = incoming.region(permit, Access::REMOTE_WRITE, key)?;
        let mut local = None;
        let mut copy = |write: &Plain<'_, T>| {
            let from = match write.source {
                Source::Inline(bytes) => bytes,
                Source::Registered(at) => {
                    if local.is_none_or(|(key, _)| key != at.key) {
                        local = Some((at.key, keys.readable(qp.config.domain, at.key)?));
                    }
                    let (_, (start, whole)) = local?;
                    whole.part(at.address.checked_sub(start)?, at.len as usize).ok()?
                }
            };
            let to = region.span.part(write.address.checked_sub(start)?, from.len()).ok()?;
            (from.len() <= TURN_BYTES && to.land(from).is_ok()).then_some(from.len() as u32)
        };
        // A WRITE counts only once the region is seen to have outlasted it.
        let (mut confirmed, mut count, mut tally) = (None, 0, Tally::default());
        while let Some(write) = first_of(list)
            && write.key == key
            && let Some(len) = copy(&write)
        {
            (list, count) = (write.rest, count + 1);
            tally.add(Tally::write(qp.attributes.mtu, len));
            if write.signalled {
                if !region.held() {
                    return confirmed;
                }
                confirmed = Some(list);
                counters.add_direct_requests(std::mem::take(&mut count), tally.sent_bytes);
                outgoing.count(std::mem::take(&mut tally));
                let completion = Completion::new(write.id, number, Kind::Write, Ok(()));
                let cq = qp.config.send_cq;
                cqs[cq].push(cq, Completion { len, time: *now, ..completion }, events);
            }
        }
        if count > 0 && region.held() {
            counters.add_direct_requests(count, tally.sent_bytes);
            outgoing.count(tally);
            return Some(list);
        }
        confirmed
    }
}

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
        if let Some(ring) = peers.outgoing(peer) {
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
