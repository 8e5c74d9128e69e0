//! The engine's rounds of its rings: reading them, and what is put off meanwhile.

use std::sync::Arc;

use super::PROMPT_ACK_LEN;
use crate::engine::{Engine, MICROSECOND, NEVER, State, Time};
use crate::shm::{Lanes, Mapping, PeerId, SLOTS, Slot};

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

    /// The lanes of a working queue pair that is on a ring, with that ring's peer.
    pub fn lanes(&mut self, number: u32) -> Option<(&mut Lanes, PeerId)> {
        let qp = self.qps.get_mut(&number).filter(|qp| qp.state != State::Error)?;
        Some((&mut qp.sharing.lanes, qp.sharing.peer?))
    }

    /// Makes a lane of so many words, and sends it to a queue pair's peer.
    pub fn offer_lane(&mut self, number: u32, words: usize) -> Option<Arc<Mapping>> {
        let qp = self.qps.get_mut(&number).filter(|qp| qp.state != State::Error)?;
        let ring = self.common.peers.outgoing(qp.sharing.peer?)?;
        qp.sharing.lanes.offer(ring, qp.attributes.peer_qp, words)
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

    /// Takes a batch from each ring, and lets those who waited for one go on. Returns whether
    /// anything was done.
    ///
    /// After a `lull` a small SEND ends the batch, since looking further would delay it. An ACK does
    /// not: a WRITE may be right behind it, and a program that awaits that does not poll again.
    #[inline]
    pub fn receive_rings(&mut self, lull: bool) -> bool {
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

    /// Returns whether it was a small SEND.
    #[inline]
    fn receive_slot(&mut self, id: PeerId, slot: &Slot) -> bool {
        let (receives, common) = (self.common.counters.rdma_recvs, &mut self.common);
        let taken = self.qps.get_mut(&slot.qp()).is_some_and(|qp| {
            let taken = qp.receive_slot(common, id, slot);
            self.schedule.update(qp);
            taken
        });
        if let Some(ring) = common.peers.get_mut(id).and_then(|peer| peer.incoming.as_mut()) {
            ring.release();
        }
        let counters = &mut common.counters;
        counters.rcvd_pkts += slot.packets();
        counters.rcvd_bytes = counters.rcvd_bytes.wrapping_add(slot.len() as u64);
        counters.rx_discards += if taken { 0 } else { slot.packets() };
        counters.rdma_recvs != receives && slot.len() < PROMPT_ACK_LEN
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
