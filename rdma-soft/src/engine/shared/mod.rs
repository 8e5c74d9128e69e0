//! The engine on the [shared-memory link](crate::shm), whose rings it reads and writes itself.
//!
//! A ring loses nothing and has its own back-pressure, so no window or pacer applies to it. All
//! else is the protocol of the wire. An ACK waits a little for a request to travel with.

mod copy;

use rdma_wire::{Aeth, Header, Operation, Transport};

use self::copy::Delivery;
use super::{
    Access, Common, Engine, MAX_MESSAGE_LEN, MICROSECOND, NEVER, Qp, Refusal, Segment, SendRequest,
    State, Time,
};
use crate::shm::{Outgoing, PeerId, Permit, SLOTS, Slot, Ticket};

/// How much one queue pair copies, and one ring delivers, before others have their turn.
pub(super) const TURN_BYTES: usize = 1 << 20;
const BATCH_BYTES: usize = 128 << 10;
const BATCH_SLOTS: usize = 64;
/// The ACK of this much data frees buffers that its sender is likely to be waiting for.
const PROMPT_ACK_LEN: usize = 16 << 10;
/// How many polls an ACK waits for a request to travel with.
const ACK_PATIENCE: u32 = 4;
/// How often a sleeping device looks at a full ring.
const FULL_RING_PAUSE: Time = 50 * MICROSECOND;

/// What a queue pair has to do with the link.
#[derive(Debug, Default)]
pub struct Sharing {
    /// Whose ring it sends through. Without one it sends by UDP.
    pub(super) peer: Option<PeerId>,
    /// Whether it is in that peer's queue, and sends no data until its turn.
    pub(super) waiting: bool,
    /// The bytes that it has copied in this turn.
    pub(super) effort: usize,
    pub(super) owes_ack: bool,
    listed_as_debtor: bool,
    /// While this stands, the peer may pull its requests' data and use the permit that it was sent.
    ticket: Option<Ticket>,
    permit_sent: bool,
    /// What the peer's queue pair has allowed this one.
    pub(super) permit: Option<Permit>,
    /// How much of the oldest request it has carried out by itself.
    pub(super) copied: u32,
    /// Where the response to its latest large READ ends.
    pub(super) bulk_read_end: u64,
    /// The ring's position after its latest request.
    pub(super) position: u64,
}

impl Sharing {
    /// Stops the peer from doing anything by itself in this queue pair's name.
    pub(super) fn void_ticket(&mut self) {
        (self.ticket, self.permit_sent) = (None, false);
    }

    pub(super) fn ticket(&mut self, ring: &Outgoing) -> Option<u64> {
        self.ticket = self.ticket.take().or_else(|| ring.board.issue());
        self.ticket.as_ref().map(Ticket::number)
    }
}

/// What has been put off.
#[derive(Debug)]
pub struct Chores {
    /// The queue pairs that may owe an ACK, and for how many polls there have been any.
    debtors: Vec<u32>,
    debt_age: u32,
    /// When to look at the queue pairs that wait for a ring.
    resume_at: Time,
}

impl Default for Chores {
    fn default() -> Self {
        Self { debtors: Vec::new(), debt_age: 0, resume_at: NEVER }
    }
}

impl Chores {
    #[inline]
    pub(super) fn deadline(&self) -> Time {
        if self.debtors.is_empty() { self.resume_at } else { 0 }
    }
}

impl Qp {
    /// Whether it sends through shared memory.
    pub fn is_shared(&self) -> bool {
        self.sharing.peer.is_some()
    }

    /// Joins the queue for a ring that is full, or after a long turn at it.
    #[cold]
    pub(super) fn wait_for_turn(&mut self, common: &mut Common, peer: PeerId) {
        if let Some(peer) = common.peers.get_mut(peer)
            && !std::mem::replace(&mut self.sharing.waiting, true)
        {
            peer.waiting.push_back(self.number);
            common.chores.resume_at = 0;
        }
    }

    /// Wakes the peer if it sleeps on what has been sent.
    #[inline]
    pub(super) fn announce(&self, common: &mut Common) {
        if let Some(ring) = self.sharing.peer.and_then(|peer| common.peers.outgoing(peer)) {
            ring.announce();
        }
    }

    pub(super) fn leave_ring(&mut self, common: &mut Common) {
        if let Some(peer) = self.sharing.peer.and_then(|peer| common.peers.get_mut(peer)) {
            peer.members.remove(&self.number);
        }
        if std::mem::take(&mut self.sharing).owes_ack {
            self.responder.acknowledge();
        }
    }

    /// Takes a slot that names this queue pair, and tells whether it was meant for it.
    #[inline]
    fn receive_slot(&mut self, common: &mut Common, from: PeerId, slot: &Slot) -> bool {
        let (shared, path) = (self.sharing.peer == Some(from), &self.attributes.path);
        let on_path = |addresses| addresses == (path.source, path.destination);
        if matches!(self.state, State::Reset | State::Init | State::Error)
            || !shared && !common.peers.get(from).is_some_and(|peer| on_path(peer.addresses))
        {
            return false;
        }
        let Some(header) = slot.header() else {
            let permit = slot.permit().filter(|it| shared && it.qp == self.attributes.peer_qp);
            self.sharing.permit = permit;
            return permit.is_some();
        };
        if header.transport != self.config.transport || slot.len() > MAX_MESSAGE_LEN as usize {
            return false;
        }
        if let Some(psn) = slot.acknowledged().filter(|_| self.is_reliable()) {
            let ack = self.header(Operation::Acknowledge(Aeth::ack(0)), psn.get().into());
            self.receive_response(common, &ack, &[][..]);
            if self.state == State::Error {
                return true;
            }
        }
        let header = Header { ack_request: !shared || slot.len() >= PROMPT_ACK_LEN, ..header };
        let expected = self.responder.expected_psn();
        self.receive_connected(common, &header, &Delivery { slot, from });
        if self.sharing.waiting {
            self.transmit_responses(common);
        }
        if shared && self.responder.expected_psn() != expected {
            self.follow_up(common, from, &header);
        }
        true
    }

    /// After a request has been carried out: owes its ACK, and offers to let the peer do the like.
    #[inline]
    fn follow_up(&mut self, common: &mut Common, peer: PeerId, header: &Header) {
        let (answered, target) = match header.operation {
            Operation::Write { target, .. } => (false, target.map(|it| (it.address, it.key))),
            Operation::Read(it) | Operation::AtomicWrite(it) => (true, Some((it.address, it.key))),
            Operation::Atomic { address, key, .. } => (true, Some((address, key))),
            _ => (false, None),
        };
        if !answered && !header.ack_request && header.transport == Transport::Rc {
            self.sharing.owes_ack = true;
            if !std::mem::replace(&mut self.sharing.listed_as_debtor, true) {
                common.chores.debtors.push(self.number);
            }
        }
        if let Some((address, key)) = target {
            self.offer(common, peer, Segment { address, len: 0, key });
        }
    }

    /// Sends the peer the region at `target`, if it is one to share, and the permit to use it.
    fn offer(&mut self, common: &mut Common, peer: PeerId, target: Segment) -> Option<()> {
        let domain = self.config.domain;
        let lease = common.keys.local(domain, Access::empty(), target).ok()?.memory.lease()?;
        let ring = common.peers.outgoing(peer)?;
        if self.state != State::Error && ring.offer(target.key, lease) && !self.sharing.permit_sent
        {
            let mut access = self.attributes.access;
            if self.attributes.responder_depth == 0 {
                access -= Access::REMOTE_READ | Access::REMOTE_ATOMIC;
            }
            let ticket = self.sharing.ticket(ring)?;
            let permit = Permit { qp: self.number, ticket, domain, access };
            ring.send(&Slot::with_permit(self.attributes.peer_qp, permit)).ok()?;
            ring.announce();
            self.sharing.permit_sent = true;
        }
        Some(())
    }
}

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
        let Some(peer) = self.common.peers.get_mut(id) else { return };
        (peer.outgoing, peer.waiting) = Default::default();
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
        clock: impl FnOnce() -> Option<Time>,
    ) -> Option<Result<(), Refusal>> {
        let (common, qp) = (&mut self.common, self.qps.get_mut(&number)?);
        let (peer, mut queued) = (qp.sharing.peer?, false);
        let result = requests.try_for_each(|request| {
            let request = request?;
            if qp.post_directly(common, peer, &request) {
                return Ok(());
            }
            queued = true;
            qp.post_send(common, request)
        });
        if queued {
            common.now = common.now.max(clock().unwrap_or(0));
            qp.take_turn(common);
            self.schedule.update(qp);
        }
        Some(result)
    }

    /// Takes a batch from each ring, and lets those who waited for one go on. Returns whether
    /// anything was done.
    #[inline]
    pub fn receive_rings(&mut self) -> bool {
        let mut any = false;
        for index in 0..self.common.peers.ids().len() {
            any |= self.receive_ring(self.common.peers.ids()[index], BATCH_SLOTS, BATCH_BYTES);
        }
        if self.common.chores.resume_at != NEVER {
            any |= self.resume();
        }
        any
    }

    /// Takes all that a ring holds.
    pub fn drain_ring(&mut self, id: PeerId) {
        self.receive_ring(id, SLOTS, usize::MAX);
    }

    #[inline]
    fn receive_ring(&mut self, id: PeerId, max_slots: usize, max_bytes: usize) -> bool {
        let (mut slots, mut bytes) = (0, 0);
        while slots < max_slots
            && bytes < max_bytes
            && let Some(slot) = self.common.peers.incoming(id).and_then(|ring| ring.peek())
        {
            self.receive_slot(id, &slot);
            (slots, bytes) = (slots + 1, bytes + slot.len());
        }
        slots > 0
    }

    fn receive_slot(&mut self, id: PeerId, slot: &Slot) {
        let common = &mut self.common;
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
