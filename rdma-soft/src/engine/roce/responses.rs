//! Responses as packets.

use rdma_wire::{Aeth, Operation};

use super::PACKET_OVERHEAD;
use crate::engine::responder::{Answer, Rejection};
use crate::engine::{Access, Common, Qp, Segment};

impl Qp {
    /// Sends replies and then the verdict, as far as the outbox and the pacer allow.
    pub(in crate::engine) fn transmit_response_packets(&mut self, common: &mut Common) {
        while common.outbox.has_room_for_response() {
            if self.responder.replies.is_empty() {
                if let Some((sequence, syndrome)) = self.responder.verdict.take() {
                    let aeth = Aeth { syndrome, msn: self.responder.msn };
                    let header = self.header(Operation::Acknowledge(aeth), sequence);
                    common.outbox.push(&self.attributes.path, &header, &[]);
                }
                return;
            }
            if self.is_paced(common.now) {
                return;
            }
            self.transmit_reply(common);
        }
    }

    /// Sends one packet of the oldest reply.
    #[inline]
    fn transmit_reply(&mut self, common: &mut Common) {
        let Some(mut reply) = self.responder.replies.pop_front() else { return };
        let (aeth, path) = (Aeth::ack(reply.msn), &self.attributes.path);
        let last = reply.next + 1 == reply.end;
        let (rest, first) = match &mut reply.answer {
            Answer::Read { rest, first } => (rest, std::mem::take(first)),
            &mut Answer::Atomic { original } => {
                let operation = Operation::AtomicAcknowledge { aeth, original };
                return common.outbox.push(path, &self.header(operation, reply.next), &[]);
            }
        };
        let len = rest.len.min(self.attributes.mtu.bytes() as u32);
        let header = self.header(Operation::ReadResponse { first, last, aeth }, reply.next);
        let at = Segment { address: rest.address, len, key: rest.key };
        // The key is checked anew for each packet: the region may be gone by now.
        let sent = common.outbox.push_with(path, &header, len as usize, |bytes| {
            if bytes.is_empty() {
                return Ok(());
            }
            let from =
                common.keys.remote(self.config.domain, self.number, Access::REMOTE_READ, at)?;
            from.memory.read(from.offset, bytes)
        });
        self.pacer.on_send(common.now, len as usize + PACKET_OVERHEAD);
        if sent.is_err() && !reply.repeated {
            self.responder.forget_replies();
            self.reject(common, reply.next, Rejection::Access);
        } else if sent.is_ok() && !last {
            (rest.address, rest.len) = (rest.address.wrapping_add(len.into()), rest.len - len);
            reply.next += 1;
            self.responder.replies.push_front(reply);
        }
    }
}
