//! Responses on the shared-memory link, where one slot stands for a run of packets.

use rdma_wire::{Aeth, Operation, Psn};

use super::TURN_BYTES;
use crate::engine::responder::{Answer, Rejection, Reply, Responder};
use crate::engine::{Access, Common, Qp, Segment};
use crate::shm::{Outgoing, PeerId, Slot, Unsent};

impl Responder {
    /// What a request can acknowledge in passing, if no reply must go first.
    #[inline]
    pub fn ack_to_carry(&self) -> Option<Psn> {
        self.replies.is_empty().then(|| Psn::new((self.expected - 1) as u32))
    }
}

impl Qp {
    /// Sends replies and then the verdict, as far as the ring and one turn allow.
    pub(in crate::engine) fn transmit_response_slots(&mut self, common: &mut Common, peer: PeerId) {
        let mut effort = 0;
        while effort < TURN_BYTES
            && let Some(mut reply) = self.responder.replies.pop_front()
        {
            match self.emit_reply(common, peer, &mut reply) {
                Ok(len) => effort += len,
                Err(Unsent::Full) => effort = TURN_BYTES,
                Err(Unsent::Denied) if reply.repeated => continue,
                Err(Unsent::Denied) => {
                    self.responder.forget_replies();
                    self.reject(common, reply.next, Rejection::Access);
                    break;
                }
            }
            if reply.next < reply.end {
                self.responder.replies.push_front(reply);
            }
        }
        if self.responder.replies.is_empty()
            && let Some((sequence, syndrome)) = self.responder.verdict
            && let Some(ring) = common.peers.outgoing(peer)
        {
            let aeth = Aeth { syndrome, msn: self.responder.msn };
            let header = self.header(Operation::Acknowledge(aeth), sequence);
            if ring.send_urgently(&Slot::new(&header, self.attributes.mtu, 0)).is_ok() {
                self.responder.verdict = None;
                common.counters.sent_pkts += 1;
            }
        }
        if self.responder.wants_to_send(false) {
            self.wait_for_turn(common, peer);
        }
    }

    /// Sends as much of a reply as one slot takes, and returns how many bytes that was.
    fn emit_reply(
        &self,
        common: &mut Common,
        peer: PeerId,
        reply: &mut Reply,
    ) -> Result<usize, Unsent> {
        let (aeth, mtu, domain) = (Aeth::ack(reply.msn), self.attributes.mtu, self.config.domain);
        let ring = common.peers.outgoing(peer).ok_or(Unsent::Full)?;
        let slot = |operation, len| Slot::new(&self.header(operation, reply.next), mtu, len);
        let (rest, first) = match reply.answer {
            Answer::Read { rest, first } => (rest, first),
            Answer::Atomic { original } => {
                ring.send(&slot(Operation::AtomicAcknowledge { aeth, original }, 0))?;
                common.counters.sent_pkts += 1;
                reply.next += 1;
                return Ok(0);
            }
        };
        let part = |most: usize| {
            let len = rest.len.min(most as u32);
            let operation = Operation::ReadResponse { first, last: len == rest.len, aeth };
            (slot(operation, len), Segment { address: rest.address, len, key: rest.key })
        };
        // A window has no ticket, so only a region's own key lets its data be pulled.
        let (pulled, at) = part(Outgoing::MAX_PULL);
        let piece = (at.len as usize >= Outgoing::MIN_PULL && !common.polled && ring.peer_pulls())
            .then(|| common.keys.local(domain, Access::REMOTE_READ, at).ok())
            .and_then(|place| place?.piece(at.len as usize, &ring.board));
        let len = if let Some(piece) = piece {
            ring.send_pull(pulled, &[piece], 0)?;
            common.counters.shm_pulls += 1;
            at.len
        } else {
            let (copied, at) = part(Outgoing::MAX_COPY);
            ring.send_with(copied, |bytes| match at.len {
                0 => Ok(()),
                _ => {
                    common.keys.remote(domain, self.number, Access::REMOTE_READ, at)?.copy_to(bytes)
                }
            })?;
            at.len
        };
        common.counters.sent_pkts += u64::from(mtu.packets(len));
        common.counters.sent_bytes += u64::from(len);
        let address = rest.address.wrapping_add(len.into());
        let rest = rdma_wire::Reth { address, len: rest.len - len, ..rest };
        reply.answer = Answer::Read { rest, first: false };
        reply.next += u64::from(mtu.packets(len));
        Ok(len as usize)
    }
}
