//! The engine on the [shared-memory link](crate::shm), whose rings it reads and writes itself.
//!
//! A ring loses nothing and has its own back-pressure, so no window or pacer applies to it. All
//! else is the protocol of the wire. An ACK waits a little for a request to travel with.

mod copy;
mod plain;
mod rings;

use rdma_wire::{Aeth, Header, Operation, Psn, Transport};

use self::copy::Delivery;
pub use self::plain::{Plain, Source};
use super::{Access, Common, MAX_MESSAGE_LEN, NEVER, Qp, Segment, State, Time};
use crate::shm::{Outgoing, PeerId, Permit, Slot, Ticket};

/// How much one queue pair copies before others have their turn.
pub(super) const TURN_BYTES: usize = 1 << 20;
/// The ACK of this much data frees buffers that its sender is likely to be waiting for.
const PROMPT_ACK_LEN: usize = 16 << 10;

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
    /// ACKs that came with a SEND. They are taken once the program has had the chance to reply.
    carried_acks: Vec<(u32, Psn)>,
    /// When to look at the queue pairs that wait for a ring.
    resume_at: Time,
}

impl Default for Chores {
    fn default() -> Self {
        Self { debtors: Vec::new(), debt_age: 0, carried_acks: Vec::new(), resume_at: NEVER }
    }
}

impl Chores {
    #[inline]
    pub(super) fn deadline(&self) -> Time {
        if self.debtors.is_empty() && self.carried_acks.is_empty() { self.resume_at } else { 0 }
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
    #[inline(never)]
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
            self.receive_ack(common, psn);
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

    #[inline]
    fn receive_ack(&mut self, common: &mut Common, psn: Psn) {
        let ack = self.header(Operation::Acknowledge(Aeth::ack(0)), psn.get().into());
        self.receive_response(common, &ack, &[][..]);
    }

    #[inline]
    fn owe_ack(&mut self, common: &mut Common) {
        self.sharing.owes_ack = true;
        if !std::mem::replace(&mut self.sharing.listed_as_debtor, true) {
            common.chores.debtors.push(self.number);
        }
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
            self.owe_ack(common);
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
