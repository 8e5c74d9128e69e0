//! The engine's rounds of its rings: posting to them, reading them, and what is put off meanwhile.

use rdma_wire::Extra;

use super::{PROMPT_ACK_LEN, Plain};
use crate::engine::{Action, Engine, Keys, MICROSECOND, NEVER, Refusal, SendRequest, Time};
use crate::shm::{PeerId, SLOTS, Slot, Span};

/// How much one ring delivers before others have their turn.
const BATCH_BYTES: usize = 128 << 10;
const BATCH_SLOTS: usize = 64;
/// How many polls an ACK waits for a request to travel with.
const ACK_PATIENCE: u32 = 4;
/// How often a sleeping device looks at a full ring.
const FULL_RING_PAUSE: Time = 50 * MICROSECOND;

impl Engine {
    /// Has a queue pair that has just been connected send through a peer's ring.
    pub fn join_ring(&mut self, number: u32, id: PeerId) {
        if let (Some(qp), Some(peer)) = (self.qps.get_mut(&number), self.common.peers.get_mut(id)) {
            peer.members.insert(number);
            qp.sharing.peer = Some(id);
        }
    }

    /// Ends the ring to a peer. Its queue pairs carry on over UDP, and resend what it has lost.
    pub fn leave_ring(&mut self, id: PeerId) {
        self.common.peers.end_outgoing(id);
        let Some(peer) = self.common.peers.get_mut(id) else { return };
        peer.waiting = Default::default();
        if !peer.members.is_empty() {
            trace!(
                INFO,
                "link changed to UDP",
                peer = peer.addresses.1,
                queue_pairs = peer.members.len(),
                cause = "the ring was closed"
            );
        }
        for number in std::mem::take(&mut peer.members) {
            if let Some(qp) = self.qps.get_mut(&number) {
                qp.leave_ring(&mut self.common);
                qp.unstall();
                self.schedule.update(qp);
            }
        }
    }

    /// As [`post_send`](Self::post_send), but sends at once, and returns `None` for a queue pair
    /// that is not on this link. `clock` tells the time if it is needed and may have moved.
    #[inline]
    pub fn post_shared(
        &mut self,
        number: u32,
        requests: &mut impl Iterator<Item = Result<SendRequest, Refusal>>,
        clock: impl Fn() -> Option<Time>,
    ) -> Option<Result<(), Refusal>> {
        let (common, qp) = (&mut self.common, self.qps.get_mut(&number)?);
        let (peer, mut queued) = (qp.sharing.peer?, false);
        let result = requests.try_for_each(|request| {
            let request = request?;
            if qp.post_directly(common, peer, &request) {
                return Ok(());
            }
            let SendRequest { action, ref data, solicited, .. } = request;
            let fill = |keys: &Keys, domain, to: Span<'_>| keys.gather_span(domain, data, 0, to);
            let sent = matches!(action, Action::Send(extra)
                if qp.send_at_once(common, peer, (extra, solicited, data.len()), fill));
            if !std::mem::replace(&mut queued, true) {
                common.now = common.now.max(clock().unwrap_or(0));
            }
            if sent {
                qp.queue_sent(common, request);
                return Ok(());
            }
            qp.post_send(common, request)
        });
        if queued {
            qp.take_turn(common);
            self.schedule.update(qp);
        }
        Some(result)
    }

    /// Sends the SENDs that a list starts with straight from the program's bytes, and only then
    /// makes requests of them. Returns the rest of the list, if any were sent.
    #[inline(never)]
    pub fn send_directly<'a, T: Copy>(
        &mut self,
        number: u32,
        list: T,
        first_of: impl Fn(T) -> Option<Plain<'a, T>>,
        clock: impl Fn() -> Option<Time>,
    ) -> Option<T> {
        let (common, qp) = (&mut self.common, self.qps.get_mut(&number)?);
        let (peer, mut rest) = (qp.sharing.peer?, None);
        while let Some(Plain { id, signalled, solicited, source, rest: after, .. }) =
            first_of(rest.unwrap_or(list))
        {
            let fill = |keys: &Keys, domain, to: Span<'_>| source.copy_to(keys, domain, to);
            if !qp.send_at_once(common, peer, (Extra::None, solicited, source.len()), fill) {
                break;
            }
            if rest.replace(after).is_none() {
                common.now = common.now.max(clock().unwrap_or(0));
            }
            let (action, data) = (Action::Send(Extra::None), source.into());
            qp.queue_sent(
                common,
                SendRequest { id, action, data, signalled, solicited, fenced: false },
            );
        }
        self.schedule.note_deadline(qp);
        qp.announce(common);
        rest
    }

    /// Takes a batch from each ring, and lets those who waited for one go on. Returns whether
    /// anything was done.
    ///
    /// After a `lull` a small SEND ends the batch, since looking further would delay it. An ACK does
    /// not: a WRITE may be right behind it, and a program that awaits that does not poll again.
    #[inline]
    pub fn receive_rings(&mut self, lull: bool) -> bool {
        self.take_carried_acks();
        let mut any = false;
        for index in 0..self.common.peers.ids().len() {
            any |=
                self.receive_ring(self.common.peers.ids()[index], BATCH_SLOTS, BATCH_BYTES, lull);
        }
        if self.common.chores.resume_at != NEVER {
            any |= self.resume();
        }
        any
    }

    /// Takes all that a ring holds.
    pub fn drain_ring(&mut self, id: PeerId) {
        self.receive_ring(id, SLOTS, usize::MAX, false);
    }

    #[inline]
    fn receive_ring(&mut self, id: PeerId, max_slots: usize, max_bytes: usize, lull: bool) -> bool {
        let (mut slots, mut bytes) = (0, 0);
        while slots < max_slots
            && bytes < max_bytes
            && let Some(slot) = self.common.peers.incoming(id).and_then(|ring| ring.peek())
        {
            let small_send = self.receive_slot(id, &slot);
            (slots, bytes) = (slots + 1, bytes + slot.len());
            if lull && small_send {
                break;
            }
        }
        slots > 0
    }

    /// The short way for a small SEND, which leaves the ACKs in both directions for later.
    #[inline(always)]
    fn receive_small_send(&mut self, id: PeerId, slot: &Slot) -> Option<()> {
        let common = &mut self.common;
        let qp = self.qps.get_mut(&slot.qp()).filter(|qp| qp.sharing.peer == Some(id))?;
        qp.receive_at_once(common, id, slot)?;
        qp.owe_ack(common);
        if let Some(psn) = slot.acknowledged() {
            common.chores.carried_acks.push((qp.number, psn));
        }
        Some(())
    }

    #[inline(never)]
    fn receive_any(&mut self, id: PeerId, slot: &Slot) -> bool {
        // An earlier ACK counts even if this slot fails its queue pair.
        self.take_carried_acks();
        self.qps.get_mut(&slot.qp()).is_some_and(|qp| {
            let taken = qp.receive_slot(&mut self.common, id, slot);
            self.schedule.update(qp);
            taken
        })
    }

    /// Returns whether it was a small SEND.
    #[inline]
    fn receive_slot(&mut self, id: PeerId, slot: &Slot) -> bool {
        let small_send = slot.len() < PROMPT_ACK_LEN && self.receive_small_send(id, slot).is_some();
        let taken = small_send || self.receive_any(id, slot);
        let common = &mut self.common;
        if let Some(ring) = common.peers.get_mut(id).and_then(|peer| peer.incoming.as_mut()) {
            ring.release();
        }
        let counters = &mut common.counters;
        counters.rcvd_pkts += slot.packets();
        counters.rcvd_bytes = counters.rcvd_bytes.wrapping_add(slot.len() as u64);
        counters.rx_discards += if taken { 0 } else { slot.packets() };
        small_send
    }

    /// Gives the first queue pair that waits for each ring its turn, if the ring has room again.
    #[cold]
    fn resume(&mut self) -> bool {
        let Self { common, qps, schedule, .. } = self;
        let (mut any, mut resume_at) = (false, NEVER);
        for index in 0..common.peers.ids().len() {
            let id = common.peers.ids()[index];
            let Some(peer) = common.peers.get_mut(id).filter(|it| !it.waiting.is_empty()) else {
                continue;
            };
            if !peer.outgoing.as_mut().is_some_and(|ring| ring.has_reopened(common.now)) {
                resume_at = resume_at.min(common.now + FULL_RING_PAUSE);
                continue;
            }
            (any, resume_at) = (true, 0);
            if let Some(qp) = peer.waiting.pop_front().and_then(|number| qps.get_mut(&number))
                && qp.sharing.peer == Some(id)
            {
                qp.sharing.waiting = false;
                qp.transmit_responses(common);
                qp.take_turn(common);
                schedule.update(qp);
            }
        }
        common.chores.resume_at = resume_at;
        any
    }

    #[inline]
    pub(in crate::engine) fn take_carried_acks(&mut self) {
        while let Some((number, psn)) = self.common.chores.carried_acks.pop() {
            if let Some(qp) = self.qps.get_mut(&number) {
                qp.receive_ack(&mut self.common, psn);
                self.schedule.update(qp);
            }
        }
    }

    /// Counts a poll, and tells whether the ACKs that are owed have waited long enough.
    #[inline]
    pub fn acks_are_due(&mut self) -> bool {
        let chores = &mut self.common.chores;
        chores.debt_age += u32::from(!chores.debtors.is_empty());
        chores.debt_age >= ACK_PATIENCE
    }

    /// Sends the ACKs that no request has carried.
    #[inline]
    pub fn pay_acks(&mut self) {
        self.take_carried_acks();
        let Self { common, qps, schedule, .. } = self;
        common.chores.debt_age = 0;
        while let Some(number) = common.chores.debtors.pop() {
            let Some(qp) = qps.get_mut(&number) else { continue };
            qp.sharing.listed_as_debtor = false;
            if std::mem::take(&mut qp.sharing.owes_ack) {
                qp.responder.acknowledge();
                qp.transmit_responses(common);
                schedule.update(qp);
            }
        }
    }
}
