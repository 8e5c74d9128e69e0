//! The send queue: requests go to a link in order, and leave as completions.
//!
//! Packets are counted in 64 bits from the first PSN, so that only the wire ever wraps around.

mod recovery;
mod window;

use std::collections::VecDeque;

use rdma_wire::{Extra, Psn, Transport};

use self::recovery::Recovery;
use super::{
    Action, Common, Completion, Data, MAX_MESSAGE_LEN, Qp, QpEvent, Refusal, SendRequest, State,
    Time,
};
use crate::Status;

/// A posted request, which takes the packets `start..end`.
#[derive(Debug)]
pub(super) struct Entry {
    pub(super) request: SendRequest,
    pub(super) len: u32,
    pub(super) start: u64,
    pub(super) end: u64,
    /// Whether its first packet has gone, or, if it is local, whether it has been carried out.
    pub(super) begun: bool,
    /// A local failure, to be reported once all earlier requests have completed.
    pub(super) fault: Option<Status>,
}

#[derive(Debug)]
pub struct Requester {
    pub(super) queue: VecDeque<Entry>,
    /// The entry that `next` belongs to.
    pub(super) cursor: usize,
    /// The oldest packet not yet acknowledged.
    pub(super) acked: u64,
    /// The packet to send next, which goes back after a loss.
    pub(super) next: u64,
    /// The first packet that was never sent.
    pub(super) sent: u64,
    /// The first packet that no request has taken.
    pub(super) posted: u64,
    /// Where the response to each outstanding READ or atomic packet ends.
    pub(super) fetches: VecDeque<u64>,
    /// Whether only a response can let the next packet go.
    pub(super) stalled: bool,
    pub(super) recovery: Recovery,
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
                None => self.transmit_packets(common, limit),
            } {
                break;
            }
        }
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
