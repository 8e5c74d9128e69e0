//! What a reliable requester does with responses, and with silence.
//!
//! A NAK, or a response out of order, sends it back to the oldest unacknowledged packet at once.
//! Silence for a few round trips makes it resend that one packet as a probe. Probes cost no
//! retries: only the queue pair's own time-out does, so a dead peer takes the configured time.

use rdma_wire::{Header, Nak, Operation, Syndrome, ack_timeout, rnr_delay};

use super::window::{RoundTrip, Window};
use crate::Status;
use crate::engine::payload::{Payload, Undelivered};
use crate::engine::{Action, Attributes, Common, Data, MILLISECOND, NEVER, Qp, Time};

/// A shorter time-out would fail healthy peers whenever the scheduler ran something else.
const MIN_TIMEOUT: Time = 4 * MILLISECOND;
const RNR_FOR_EVER: u8 = 7;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Mode {
    Flowing,
    /// Waiting out an RNR NAK. A probe follows.
    NotReady,
    /// Waiting for the answer to the probe that ends before packet `end`.
    Probing {
        end: u64,
        since: Time,
    },
}

#[derive(Debug)]
pub struct Recovery {
    mode: Mode,
    window: Window,
    round_trip: RoundTrip,
    /// A packet whose acknowledgement will measure the round trip, and when it left.
    timed: Option<(u64, Time)>,
    probe_at: Time,
    timeout_at: Time,
    /// These three count since the last progress.
    probes: u32,
    timeouts: u8,
    rnr_naks: u8,
    /// The latest response that came ahead of its turn.
    early: Option<u64>,
}

impl Recovery {
    pub fn new(window: u64) -> Self {
        Self {
            mode: Mode::Flowing,
            window: Window::new(window),
            round_trip: RoundTrip::default(),
            timed: None,
            probe_at: NEVER,
            timeout_at: NEVER,
            probes: 0,
            timeouts: 0,
            rnr_naks: 0,
            early: None,
        }
    }

    #[inline]
    pub fn window(&self) -> u64 {
        self.window.size()
    }

    #[inline]
    pub fn is_probing(&self) -> bool {
        self.mode != Mode::Flowing
    }

    #[inline]
    pub fn deadline(&self) -> Time {
        self.probe_at.min(self.timeout_at)
    }

    /// Notes a packet sent for the first time, with its number if it asks for an answer.
    #[inline]
    pub fn on_send(&mut self, now: Time, awaited: Option<u64>, attributes: &Attributes) {
        self.timed = self.timed.or(awaited.map(|sequence| (sequence, now)));
        if self.probe_at == NEVER {
            self.start_timers(now, attributes);
        }
    }

    #[inline]
    fn start_timers(&mut self, now: Time, attributes: &Attributes) {
        self.probe_at = now + self.round_trip.patience(self.probes);
        self.timeout_at = ack_timeout(attributes.timeout)
            .map_or(NEVER, |timeout| now + MIN_TIMEOUT.max(timeout.as_nanos() as Time));
    }
}

impl Qp {
    pub(in crate::engine) fn receive_response(
        &mut self,
        common: &mut Common,
        header: &Header,
        payload: &(impl Payload + ?Sized),
    ) {
        let acked = self.requester.acked;
        let ahead = header.psn.since(rdma_wire::Psn::new(acked as u32));
        let Ok(sequence) = u64::try_from(ahead).map(|ahead| acked + ahead) else { return };
        if sequence >= self.requester.sent {
            return;
        }
        let syndrome = match header.operation {
            Operation::Acknowledge(aeth) => aeth.syndrome,
            _ if self.acknowledge(common, sequence, sequence) => {
                return self.receive_data(common, header.operation, payload);
            }
            _ => return,
        };
        let covered = match syndrome {
            Syndrome::Ack(_) => sequence + 1,
            Syndrome::Reserved(_) => return,
            _ => sequence,
        };
        if !self.acknowledge(common, covered, sequence) {
            return;
        }
        match syndrome {
            Syndrome::Ack(_) | Syndrome::Reserved(_) => {}
            Syndrome::NotReady(timer) => self.wait_for_receiver(common, timer),
            Syndrome::Nak(Nak::Sequence) => {
                common.counters.rcvd_seq_err += 1;
                self.recover(common);
            }
            Syndrome::Nak(Nak::InvalidRequest) => {
                self.fail_send(common, Status::RemoteInvalidRequest);
            }
            Syndrome::Nak(Nak::Access) => self.fail_send(common, Status::RemoteAccess),
            Syndrome::Nak(_) => self.fail_send(common, Status::RemoteOperation),
        }
    }

    /// Takes the response numbered `sequence` to cover all packets before `end`. Returns false if
    /// it cannot, because the data that one of them asked for has not come, or if that failed the
    /// queue pair.
    #[inline]
    fn acknowledge(&mut self, common: &mut Common, end: u64, sequence: u64) -> bool {
        let requester = &self.requester;
        let mut covered = requester.queue.iter().take_while(|entry| entry.start < end);
        let unanswered = covered.find(|entry| entry.request.action.fetches());
        let reached = unanswered.map_or(end, |entry| entry.start.max(requester.acked));
        self.advance(common, reached);
        if self.requester.queue.is_empty() {
            return false;
        }
        if reached < end {
            // The rest of that pass is still on its way. Only a new pass shows a new loss.
            let previous = self.requester.recovery.early.replace(sequence);
            if previous.is_none_or(|previous| sequence < previous) {
                self.recover(common);
            }
        }
        reached == end
    }

    /// Stores the READ or atomic response that the oldest unacknowledged packet asked for.
    fn receive_data(
        &mut self,
        common: &mut Common,
        operation: Operation,
        payload: &(impl Payload + ?Sized),
    ) {
        let acked = self.requester.acked;
        let Some(entry) = self.requester.queue.front() else { return };
        let (mtu, domain) = (self.attributes.mtu, self.config.domain);
        let offset = ((acked - entry.start) * mtu.bytes() as u64) as u32;
        let (len, rest) = (payload.len() as u32, entry.len - offset);
        let end = acked + u64::from(mtu.packets(len));
        let fits = len <= rest && payload.fits(mtu, len == rest) && end <= self.requester.sent;
        let stored = match (operation, entry.request.action, &entry.request.data) {
            (Operation::ReadResponse { .. }, Action::Read { .. }, Data::Registered(list))
                if fits =>
            {
                payload.scatter(common, domain, list, offset)
            }
            (Operation::ReadResponse { .. }, Action::AtomicWrite { .. }, _) => Ok(()),
            (
                Operation::AtomicAcknowledge { original, .. },
                Action::Atomic { .. },
                Data::Registered(list),
            ) => original.to_ne_bytes()[..].scatter(common, domain, list, offset),
            _ => return self.fail_send(common, Status::BadResponse),
        };
        match stored {
            Ok(()) => self.advance(common, end.min(entry.end)),
            Err(Undelivered::Denied) => self.fail_send(common, Status::LocalProtection),
            Err(Undelivered::Lost) => {}
        }
    }

    /// Records that every packet before `acked` has arrived.
    #[inline]
    fn advance(&mut self, common: &mut Common, acked: u64) {
        let requester = &mut self.requester;
        if acked <= requester.acked {
            return;
        }
        let recovery = &mut requester.recovery;
        recovery.window.on_progress(acked - requester.acked);
        (recovery.probes, recovery.timeouts, recovery.rnr_naks, recovery.early) = (0, 0, 0, None);
        (requester.acked, requester.stalled) = (acked, false);
        if requester.next < acked {
            (requester.next, requester.cursor) = (acked, 0);
        }
        while requester.fetches.front().is_some_and(|&end| end <= acked) {
            requester.fetches.pop_front();
        }

        let mut sent_at = recovery.timed.take_if(|timed| timed.0 < acked).map(|timed| timed.1);
        let mut rest_is_lost = false;
        match recovery.mode {
            // The rest of a READ's response is on its way.
            Mode::Probing { end, .. } if acked < end => sent_at = None,
            Mode::Probing { end, since } => {
                // An answer that reaches beyond the probe shows that later packets did arrive.
                rest_is_lost = acked == end && acked < requester.next;
                // Timing the first sending would count the wait for a lost one as a round trip.
                (recovery.mode, recovery.timed, sent_at) = (Mode::Flowing, None, Some(since));
            }
            _ => recovery.mode = Mode::Flowing,
        }
        // A ring loses a packet only by rare mishap, so a short silence there is a peer at other work.
        if let Some(sent_at) = sent_at.filter(|_| self.sharing.peer.is_none()) {
            recovery.round_trip.sample(common.now - sent_at);
        }
        if acked < requester.sent {
            recovery.start_timers(common.now, &self.attributes);
        } else {
            (recovery.probe_at, recovery.timeout_at) = (NEVER, NEVER);
        }
        self.retire(common);
        if rest_is_lost {
            self.recover(common);
        }
    }

    fn rewind(&mut self) {
        let requester = &mut self.requester;
        (requester.next, requester.cursor, requester.stalled) = (requester.acked, 0, false);
        requester.fetches.clear();
        requester.recovery.timed = None;
    }

    /// Goes back to the oldest unacknowledged packet, with a smaller window.
    fn recover(&mut self, common: &mut Common) {
        let requester = &mut self.requester;
        if requester.recovery.mode != Mode::NotReady {
            common.counters.completer_retry_err += 1;
            if common.tuning.congestion_control {
                requester.recovery.window.on_loss(requester.acked, requester.sent);
            }
            requester.recovery.mode = Mode::Flowing;
            self.rewind();
        }
    }

    fn wait_for_receiver(&mut self, common: &mut Common, timer: u8) {
        let recovery = &mut self.requester.recovery;
        common.counters.rcvd_rnr_err += 1;
        if recovery.mode == Mode::NotReady {
            return;
        }
        let allowed = self.attributes.rnr_retries;
        if allowed != RNR_FOR_EVER && recovery.rnr_naks >= allowed {
            common.counters.retry_rnr_exceeded_err += 1;
            return self.fail_send(common, Status::ReceiverNotReady);
        }
        recovery.rnr_naks = recovery.rnr_naks.saturating_add(1);
        (recovery.mode, recovery.probes, recovery.timeouts) = (Mode::NotReady, 0, 0);
        recovery.probe_at = common.now + rnr_delay(timer).as_nanos() as Time;
        recovery.timeout_at = NEVER;
        self.rewind();
    }

    pub(in crate::engine) fn expire_requester(&mut self, common: &mut Common, is_queued: bool) {
        if common.now < self.requester.deadline() {
            return;
        }
        let unread = self.is_unread(common);
        // A READ's probe brings a whole piece again, which would only lengthen a slow link's queue.
        let oldest = self.requester.queue.front().map(|entry| entry.request.action);
        let waits = is_queued
            && matches!(oldest, Some(Action::Read { .. }))
            && !self.requester.recovery.is_probing();
        let (now, recovery) = (common.now, &mut self.requester.recovery);
        if recovery.mode == Mode::NotReady {
            recovery.start_timers(now, &self.attributes);
        } else if now < recovery.timeout_at {
            recovery.probes += u32::from(!waits);
            recovery.probe_at = now + recovery.round_trip.patience(recovery.probes);
            if unread || waits {
                return;
            }
            common.counters.completer_retry_err += 1;
        } else if recovery.timeouts < self.attributes.retries {
            common.counters.completer_retry_err += 1;
            recovery.timeouts += 1;
            recovery.start_timers(now, &self.attributes);
        } else {
            common.counters.retry_exceeded_err += 1;
            return self.fail_send(common, Status::RetryExceeded);
        }
        let acked = self.requester.acked;
        let end = self.packet_end(common, 0, acked);
        let mode = &mut self.requester.recovery.mode;
        let since = if let Mode::Probing { since, .. } = *mode { since } else { now };
        *mode = Mode::Probing { end, since };
        common.counters.retransmissions += 1;
        match self.sharing.peer {
            Some(peer) => _ = self.emit_slot(common, peer, 0, acked..end),
            None => _ = self.emit(common, 0, acked, true),
        }
        self.retire(common);
    }
}
