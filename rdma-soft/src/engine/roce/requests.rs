//! Requests as packets, within a window and at the pacer's rate.

use rdma_wire::{Operation, Reth};

use super::PACKET_OVERHEAD;
use crate::Status;
use crate::engine::requester::{Entry, Requester};
use crate::engine::{Action, Common, Data, Denied, Qp, Segment};

/// With this many packets unacknowledged, every request asks for an ACK.
const MAX_UNASKED: u64 = 16;
/// A shorter message is copied, which costs less than describing its parts to the kernel.
const SHORTEST_GATHER: u32 = 6 << 10;

impl Qp {
    /// Sends what it can of the entry at the cursor. Returns false if the pacer stopped it.
    #[inline]
    pub(in crate::engine) fn transmit_packets(
        &mut self,
        common: &mut Common,
        mut limit: u64,
    ) -> bool {
        let reliable = self.is_reliable();
        let Requester { cursor, acked, next, .. } = self.requester;
        let entry = &self.requester.queue[cursor];
        let (end, fetches) = (entry.end, entry.request.action.fetches());
        if reliable {
            // Filling each sliver of window as it opens would break the trains into small pieces.
            let window = self.requester.recovery.window();
            let worthwhile = match fetches {
                true => self.packet_end(common, cursor, next) - next,
                false => (end - next).min(window.div_ceil(4)),
            };
            let depth = self.attributes.initiator_depth.max(1).into();
            let too_deep = fetches && self.requester.fetches.len() >= depth;
            if too_deep || next > acked && next + worthwhile > acked + window {
                self.requester.stalled = true;
                return true;
            }
            limit = if fetches { next + 1 } else { limit.min(acked + window) };
        }
        while self.requester.next < limit.min(end) {
            if self.is_paced(common.now) {
                return false;
            }
            let sequence = self.requester.next;
            let packet_end = self.packet_end(common, cursor, sequence);
            let ack_request = reliable
                && packet_end >= limit.min(end)
                && (packet_end == limit || !self.can_wait_for_ack(common));
            if !self.emit(common, cursor, sequence, ack_request) {
                return true;
            }
            let requester = &mut self.requester;
            requester.next = packet_end;
            if fetches {
                requester.fetches.push_back(packet_end);
            }
            if packet_end > requester.sent {
                requester.sent = packet_end;
                if reliable {
                    let awaited = ack_request.then_some(sequence);
                    requester.recovery.on_send(common.now, awaited, &self.attributes);
                }
            } else {
                common.counters.retransmissions += 1;
            }
        }
        self.requester.cursor += usize::from(self.requester.next == end);
        true
    }

    /// Whether the entry at the cursor need not ask for an ACK, which would double the packets of a
    /// ping-pong. On loopback the peer is a device like this one, and sends one soon anyway.
    #[inline]
    fn can_wait_for_ack(&self, common: &Common) -> bool {
        let Requester { ref queue, cursor, acked, next, sent, ref recovery, .. } = self.requester;
        let Entry { ref request, end, .. } = queue[cursor];
        common.polled
            && !request.signalled
            && !request.action.fetches()
            && next == sent
            && end - acked < MAX_UNASKED.min(recovery.window() / 4)
            && queue.len() < self.config.send_depth / 2
            && self.attributes.path.destination.is_loopback()
    }

    /// Where the packet that starts at `sequence` ends. A READ asks for its data a piece at a time,
    /// as nothing else would keep the responses from overflowing the socket. The pieces have fixed
    /// bounds, because a responder may answer a repeated request only within one that it has seen.
    #[inline]
    pub(in crate::engine) fn packet_end(
        &self,
        common: &Common,
        index: usize,
        sequence: u64,
    ) -> u64 {
        let entry = &self.requester.queue[index];
        match entry.request.action {
            Action::Read { .. } => {
                let piece = common.tuning.read_piece();
                entry.end.min(entry.start + (sequence + 1 - entry.start).next_multiple_of(piece))
            }
            _ => sequence + 1,
        }
    }

    /// Builds one packet of an entry. Returns false, and marks the entry, if its memory is denied.
    #[inline]
    pub(in crate::engine) fn emit(
        &mut self,
        common: &mut Common,
        index: usize,
        sequence: u64,
        ack: bool,
    ) -> bool {
        let end = self.packet_end(common, index, sequence);
        let entry = &self.requester.queue[index];
        let offset_of = |sequence: u64| {
            ((sequence - entry.start) * self.attributes.mtu.bytes() as u64).min(entry.len.into())
        };
        let (offset, len) = (offset_of(sequence), (offset_of(end) - offset_of(sequence)) as u32);
        let (first, last) = (sequence == entry.start, end == entry.end);
        let (mut path, mut dest_qp) = (&self.attributes.path, self.attributes.peer_qp);
        let (operation, consumes_receive) = match entry.request.action {
            Action::Send(extra) => (Operation::Send { first, last, extra }, true),
            Action::Write { address, key, immediate } => {
                let target = first.then_some(Reth { address, key, len: entry.len });
                (Operation::Write { target, last, immediate }, immediate.is_some())
            }
            Action::Read { address, key } => {
                (Operation::Read(Reth { address: address.wrapping_add(offset), key, len }), false)
            }
            Action::Atomic { address, key, atomic } => {
                (Operation::Atomic { address, key, atomic }, false)
            }
            Action::AtomicWrite { address, key, word } => {
                let operation = Operation::AtomicWrite(Reth { address, key, len });
                common.outbox.push(path, &self.header(operation, sequence), &word);
                self.requester.queue[index].begun = true;
                return true;
            }
            Action::Datagram { path: ref to, qp, qkey, immediate } => {
                (path, dest_qp) = (to, qp);
                // A key with its top bit set stands for the queue pair's own.
                let qkey = if qkey >> 31 == 1 { self.attributes.qkey } else { qkey };
                (Operation::Datagram { qkey, source_qp: self.number, immediate }, true)
            }
            Action::Bind(_) | Action::Invalidate(_) => return true,
        };
        let payload_len = if entry.request.action.fetches() { 0 } else { len as usize };
        self.pacer.on_send(common.now, payload_len + PACKET_OVERHEAD);

        let mut header = self.header(operation, sequence);
        header.dest_qp = dest_qp;
        header.solicited = last && consumes_receive && entry.request.solicited;
        // Whatever comes before a pause must be acknowledged, or the pause would look like a loss.
        header.ack_request =
            ack || self.is_reliable() && self.pacer.blocked_until(common.now).is_some();
        let Common { outbox, keys, .. } = common;
        // A resend can outlast the call that made it, and with that the memory's registration.
        if let Data::Registered(list) = &entry.request.data
            && let [whole] = list[..]
            && entry.len >= SHORTEST_GATHER
            && payload_len > 0
            && sequence >= self.requester.sent
            && let Some(address) = whole.address.checked_add(offset)
            && offset + u64::from(len) <= whole.len.into()
            && let source = (self.config.domain, Segment { address, len, ..whole })
            && keys.private(source).is_some()
        {
            outbox.push_gathered(path, &header, source);
            self.requester.queue[index].begun = true;
            return true;
        }
        let result =
            outbox.push_with(path, &header, payload_len, |bytes| match &entry.request.data {
                Data::Inline(data) => {
                    bytes.copy_from_slice(&data[offset as usize..][..payload_len]);
                    Ok(())
                }
                Data::Registered(list) => {
                    keys.gather(self.config.domain, list, offset as u32, bytes)
                }
            });
        let entry = &mut self.requester.queue[index];
        match result {
            Ok(()) => entry.begun = true,
            Err(Denied) => entry.fault = Some(Status::LocalProtection),
        }
        result.is_ok()
    }
}
