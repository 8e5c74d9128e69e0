//! The engine on the [shared-memory link](crate::shm), whose rings it reads and writes itself.
//!
//! A ring loses nothing and has its own back-pressure, so no window, pacer or round-trip estimate
//! applies to it. A request is carried out [directly](direct) or else goes in slots, which bear the
//! wire's sequence numbers so that a connection can move to UDP at any moment. An ACK waits a little
//! for a request to travel with.

mod copy;
mod direct;
mod requests;
mod responses;
mod rounds;

use rdma_wire::{Aeth, Header, Operation, Transport};

use self::copy::Delivery;
use super::{Access, Common, MAX_MESSAGE_LEN, NEVER, Qp, Segment, State, Time};
use crate::shm::{Lanes, Outgoing, PeerId, Permit, Slot, Ticket};

/// How much one queue pair copies before others have their turn.
const TURN_BYTES: usize = 1 << 20;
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
    effort: usize,
    owes_ack: bool,
    listed_as_debtor: bool,
    /// While this stands, the peer may pull its requests' data and use the permit that it was sent.
    ticket: Option<Ticket>,
    permit_sent: bool,
    /// What the peer's queue pair has allowed this one.
    permit: Option<Permit>,
    /// How much of the oldest request it has carried out by itself.
    copied: u32,
    /// Where the response to its latest large READ ends.
    bulk_read_end: u64,
    /// The ring's position after its latest request.
    position: u64,
    pub(super) lanes: Lanes,
}

impl Sharing {
    /// Stops the peer from doing anything by itself in this queue pair's name.
    pub(super) fn void_ticket(&mut self) {
        (self.ticket, self.permit_sent) = (None, false);
    }

    fn ticket(&mut self, ring: &Outgoing) -> Option<u64> {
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
    fn wait_for_turn(&mut self, common: &mut Common, peer: PeerId) {
        if let Some(peer) = common.peers.get_mut(peer)
            && !std::mem::replace(&mut self.sharing.waiting, true)
        {
            peer.waiting.push_back(self.number);
            common.chores.resume_at = 0;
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
            self.sharing.permit_sent = true;
        }
        Some(())
    }
}
