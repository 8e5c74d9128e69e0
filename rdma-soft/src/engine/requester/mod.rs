//! The send queue: requests become packets, and leave as completions.
//!
//! Packets are counted in 64 bits from the first PSN, so that only the wire ever wraps around.

mod direct;
mod recovery;
mod slots;

use std::collections::VecDeque;

use rdma_wire::{Extra, Operation, Psn, Reth, Transport};

use self::recovery::Recovery;
use super::{
    Action, Common, Completion, Data, Denied, MAX_MESSAGE_LEN, Qp, QpEvent, Refusal, SendRequest,
    State, Time,
};
use crate::Status;

/// With this many packets unacknowledged, every request asks for an ACK.
const MAX_UNASKED: u64 = 16;

/// A posted request, which takes the packets `start..end`.
#[derive(Debug)]
struct Entry {
    request: SendRequest,
    len: u32,
    start: u64,
    end: u64,
    /// Whether its first packet has gone, or, if it is local, whether it has been carried out.
    begun: bool,
    /// A local failure, to be reported once all earlier requests have completed.
    fault: Option<Status>,
}

#[derive(Debug)]
pub struct Requester {
    queue: VecDeque<Entry>,
    /// The entry that `next` belongs to.
    cursor: usize,
    /// The oldest packet not yet acknowledged.
    acked: u64,
    /// The packet to send next, which goes back after a loss.
    next: u64,
    /// The first packet that was never sent.
    sent: u64,
    /// The first packet that no request has taken.
    posted: u64,
    /// Where the response to each outstanding READ or atomic packet ends.
    fetches: VecDeque<u64>,
    /// Whether only a response can let the next packet go.
    stalled: bool,
    recovery: Recovery,
}

impl Requester {
    pub fn new(first: Psn, window: u64) -> Self {
        let first = first.get().into();
        Self {
            queue: VecDeque::new(),
            cursor: 0,
            acked: first,
            next: first,
            sent: first,
            posted: first,
            fetches: VecDeque::new(),
            stalled: false,
            recovery: Recovery::new(window),
        }
    }

    pub fn next_psn(&self) -> Psn {
        Psn::new(self.sent as u32)
    }

    /// The oldest packet that the peer has not acknowledged. It moves only if the peer answers.
    pub fn unacknowledged_psn(&self) -> Psn {
        Psn::new(self.acked as u32)
    }

    #[inline]
    pub fn acked(&self) -> u64 {
        self.acked
    }

    pub fn has_begun(&self) -> bool {
        self.queue.front().is_some_and(|entry| entry.begun)
    }

    /// The packets that may be filling the peer's socket. A peer that has gone silent counts for
    /// none, so that it cannot hold up other queue pairs.
    #[inline]
    pub fn in_flight(&self) -> u64 {
        if self.recovery.is_probing() { 0 } else { self.next - self.acked }
    }

    #[inline]
    pub fn deadline(&self) -> Time {
        self.recovery.deadline()
    }

    #[inline]
    pub fn wants_to_send(&self) -> bool {
        self.cursor < self.queue.len() && !self.stalled && !self.recovery.is_probing()
    }
}

impl Qp {
    /// Whether a request would be taken, after `ahead` others.
    #[inline]
    pub fn admits(&self, request: &SendRequest, ahead: usize) -> Result<(), Refusal> {
        let transport = self.config.transport;
        let allowed = match request.action {
            Action::Datagram { .. } => transport == Transport::Ud,
            Action::Send(Extra::Invalidate(_)) | Action::Read { .. } => transport == Transport::Rc,
            Action::Atomic { .. } => transport == Transport::Rc && request.data.len() >= 8,
            Action::AtomicWrite { .. } => transport == Transport::Rc,
            _ => transport != Transport::Ud,
        };
        let into_inline = request.action.fetches() && matches!(request.data, Data::Inline(_));
        let ready = !matches!(self.state, State::Reset | State::Init | State::ReadyToReceive);
        if !allowed || into_inline || !ready {
            return Err(Refusal::Invalid);
        }
        if self.requester.queue.len() + ahead >= self.config.send_depth {
            return Err(Refusal::Full);
        }
        Ok(())
    }

    #[inline]
    pub(super) fn post_send(
        &mut self,
        common: &mut Common,
        request: SendRequest,
    ) -> Result<(), Refusal> {
        self.admits(&request, 0)?;
        let (requester, len) = (&mut self.requester, request.data.len());
        let (transport, mtu) = (self.config.transport, self.attributes.mtu);
        let max_len = if transport == Transport::Ud { mtu.bytes() as u32 } else { MAX_MESSAGE_LEN };
        let (len, fault) = match request.action {
            Action::Atomic { .. } | Action::AtomicWrite { .. } => (8, None),
            _ if request.action.is_local() => (0, None),
            _ if len > max_len.into() => (0, Some(Status::LocalLength)),
            _ => (len as u32, None),
        };
        let fault = common.failing_send.next().or(fault);
        let start = requester.posted;
        requester.posted += if request.action.is_local() { 0 } else { mtu.packets(len).into() };
        let end = requester.posted;
        requester.queue.push_back(Entry { request, len, start, end, begun: false, fault });
        if self.state == State::Error {
            self.flush_sends(common);
        }
        Ok(())
    }

    /// Sends up to `allowance` packets.
    pub(super) fn transmit_requests(&mut self, common: &mut Common, allowance: u64) {
        let limit = self.requester.next + allowance;
        while self.requester.wants_to_send() && self.requester.next < limit {
            let requester = &mut self.requester;
            let entry = &mut requester.queue[requester.cursor];
            if !entry.begun {
                // A request that was carried out in shared memory has left its packets unused.
                (entry.start, entry.end) =
                    (requester.next, entry.end - entry.start + requester.next);
            }
            let fenced = entry.request.fenced && !requester.fetches.is_empty();
            let held = self.state == State::Draining && !entry.begun;
            if entry.fault.is_some() || held || fenced && requester.next == entry.start {
                requester.stalled = true;
            } else if entry.request.action.is_local() {
                self.execute_locally(common);
            } else if !match self.sharing.peer {
                Some(peer) => self.transmit_slot(common, peer),
                None => self.transmit_entry(common, limit),
            } {
                break;
            }
        }
        self.announce(common);
        if !self.is_reliable() {
            self.requester.acked = self.requester.next;
        }
        self.retire(common);
    }

    fn execute_locally(&mut self, common: &mut Common) {
        let entry = &mut self.requester.queue[self.requester.cursor];
        let domain = self.config.domain;
        entry.fault = match entry.request.action {
            _ if std::mem::replace(&mut entry.begun, true) => None,
            Action::Bind(bind) => {
                common.keys.bind(domain, self.number, &bind).err().map(|_| Status::WindowBind)
            }
            Action::Invalidate(key) => {
                common.keys.invalidate(domain, None, key).err().map(|_| Status::LocalOperation)
            }
            _ => None,
        };
        self.requester.cursor += usize::from(entry.fault.is_none());
    }

    /// Sends what it can of the entry at the cursor. Returns false if the pacer stopped it.
    #[inline]
    fn transmit_entry(&mut self, common: &mut Common, mut limit: u64) -> bool {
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
    fn packet_end(&self, common: &Common, index: usize, sequence: u64) -> u64 {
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
    fn emit(&mut self, common: &mut Common, index: usize, sequence: u64, ack: bool) -> bool {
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
        self.pacer.on_send(common.now, payload_len + super::PACKET_OVERHEAD);

        let mut header = self.header(operation, sequence);
        header.dest_qp = dest_qp;
        header.solicited = last && consumes_receive && entry.request.solicited;
        // Whatever comes before a pause must be acknowledged, or the pause would look like a loss.
        header.ack_request =
            ack || self.is_reliable() && self.pacer.blocked_until(common.now).is_some();
        let Common { outbox, keys, .. } = common;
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

    /// Completes the requests at the head of the queue that are done, or have failed locally.
    #[inline]
    pub(super) fn retire(&mut self, common: &mut Common) {
        while let Some(entry) = self.requester.queue.front() {
            if let Some(status) = entry.fault {
                return self.fail_send(common, status);
            }
            if !entry.begun || entry.end > self.requester.acked {
                break;
            }
            if matches!(entry.request.action, Action::Send(_) | Action::Datagram { .. }) {
                common.counters.rdma_sends += 1;
            }
            if !entry.request.action.is_local() {
                common.counters.add_messages(1, entry.len.into(), self.is_shared());
            }
            self.complete_send(common, Ok(()));
        }
        if self.state == State::Draining
            && !self.requester.has_begun()
            && std::mem::take(&mut self.attributes.notify_drained)
        {
            self.raise(common, QpEvent::Drained);
        }
    }

    #[inline]
    fn complete_send(&mut self, common: &mut Common, result: Result<(), Status>) {
        let Some(Entry { request, len, .. }) = self.requester.queue.front() else { return };
        if request.signalled || result.is_err() {
            let completion =
                Completion::new(request.id, self.number, request.action.kind(), result);
            common.complete(self.config.send_cq, Completion { len: *len, ..completion });
        }
        self.requester.queue.pop_front();
        self.requester.cursor = self.requester.cursor.saturating_sub(1);
    }

    /// Fails the oldest request, and with it the queue pair.
    fn fail_send(&mut self, common: &mut Common, status: Status) {
        let cause = match status {
            Status::RetryExceeded => "the peer answered none of the retries",
            Status::ReceiverNotReady => "the peer posted no receive for any of the retries",
            Status::RemoteAccess => "the peer's key does not grant the access",
            _ => "a send request failed",
        };
        self.trace_failure(status, cause);
        common.counters.failed_requests += 1;
        self.complete_send(common, Err(status));
        self.responder.forget_replies();
        self.fail(common);
    }

    pub(super) fn flush_sends(&mut self, common: &mut Common) {
        while !self.requester.queue.is_empty() {
            self.complete_send(common, Err(Status::Flushed));
        }
        self.requester = Requester::new(self.requester.next_psn(), 0);
    }

    /// Lets a send queue that was held look at its next request again.
    pub(super) fn unstall(&mut self) {
        self.requester.stalled = false;
    }
}
