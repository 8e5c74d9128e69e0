//! A connection's handshake, timers, close and failure.

use std::mem;
use std::time::{Duration, Instant};

use super::{Carrier, Event, MIN_CREDITS, Machine, Probe};
use crate::transport::errors::{closed, invalid, lost, timed_out, violation};
use crate::transport::trace;
use crate::transport::wire::{Hello, Record};
use crate::{Deadline, Error, ErrorKind, Loss, Result};

/// With no connection manager, nothing tells the end that closes second whether the first is still
/// there. It waits so long for its probe, which is less than any usual time to retry, and leaves.
const TIME_WAIT: Duration = Duration::from_millis(50);

pub enum State {
    Connecting {
        deadline: Deadline,
    },
    Established,
    /// It is over, but the adapter still has some of its memory. The program is not told yet.
    Failed(Failure),
    /// This is also where a good close leads.
    Ended(Failure),
}

pub struct Failure {
    error: Error,
    certainty: Certainty,
    was_established: bool,
    /// Whether something had been admitted and was never posted.
    dropped_data: bool,
}

/// How well an error explains a failure. A better explanation replaces a worse one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd)]
pub enum Certainty {
    /// A flush or a disconnect, which a later completion may explain.
    Symptom,
    Cause,
    /// The peer broke the protocol, and all that follows from it is discarded.
    Violation,
}

/// How far each end has got with leaving.
pub struct Shutdown {
    pub ours: Close,
    /// When our close gives up.
    deadline: Deadline,
    /// Whether this end has sent its last message.
    pub finished: bool,
    pub theirs: PeerClose,
}

impl Default for Shutdown {
    fn default() -> Self {
        let (ours, theirs) = (Close::Open, PeerClose::Open);
        Self { ours, deadline: Deadline::NEVER, finished: false, theirs }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd)]
pub enum Close {
    Open,
    /// Sending what was admitted.
    Draining,
    /// The close record is queued.
    Queued,
    /// A probe has followed it.
    Probing,
    Confirmed,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PeerClose {
    Open,
    /// It has sent its last message.
    Finished,
    /// Its program had taken so many of our messages.
    Closed {
        taken: u64,
    },
}

impl Shutdown {
    #[inline]
    pub fn peer_has_closed(&self) -> bool {
        matches!(self.theirs, PeerClose::Closed { .. })
    }
}

impl<R> Machine<R> {
    /// Counts about `wanted` receives as posted for frames, and returns how many the caller must
    /// post before the handshake.
    pub fn first_credits(&mut self, wanted: u16, carrier: &mut impl Carrier) -> u16 {
        for _ in 0..(wanted / MIN_CREDITS).ilog2() {
            self.grow_credits(carrier);
        }
        if let State::Connecting { deadline } = self.state {
            deadline.instant().inspect(|&at| carrier.report(Event::Timer(at)));
        }
        let count = self.credit.shortfall();
        (0..count).for_each(|_| self.credit.note_posted());
        count
    }

    /// What to tell the peer.
    ///
    /// Only the end that answers gives credits here. The other does so in its first frame, which the
    /// first must therefore wait for, as iWARP demands; it also proves that the peer is connected.
    pub fn hello(&mut self, domain: u64, probe: (u64, u32)) -> Hello {
        Hello {
            max_message: self.config.max_message,
            window: self.config.window,
            max_calls: self.config.max_calls,
            credits: if self.peer.is_some() { self.credit.tell() as u8 } else { 0 },
            resumes: self.session.resumes,
            session: self.session.id,
            taken: self.session.taken,
            domain,
            probe,
            latest: self.config.latest,
            has_lanes: self.config.has_lanes,
        }
    }

    pub fn on_hello(&mut self, peer: Hello) -> Result<()> {
        if (peer.session, peer.resumes) != (self.session.id, self.session.resumes) {
            return Err(invalid("the answer is for another connection"));
        }
        if peer.taken > self.session.sent {
            return Err(violation("claimed to have taken messages that were never sent"));
        }
        let window = peer.window.min(self.config.window);
        let max_calls = peer.max_calls.min(self.config.max_calls);
        self.credit.open(peer.credits, window);
        let latest = peer.latest.min(self.config.latest);
        self.peer = Some(Hello { window, max_calls, latest, ..peer });
        Ok(())
    }

    /// The carrier can send from now on.
    pub fn on_established(&mut self, carrier: &mut impl Carrier<Regions = R>) {
        let (State::Connecting { .. }, Some(peer)) = (&self.state, self.peer) else { return };
        self.state = State::Established;
        self.session.undelivered = peer.taken..self.session.sent;
        (self.session.sent, self.session.resumes) = (peer.taken, true);
        self.schedule_keep_alive(carrier.now(), carrier);
        self.review_lanes();
        carrier.report(Event::Ready);
        self.transmit(carrier);
    }

    /// Takes over what the program has yet to collect from the session's last connection.
    pub fn succeed(&mut self, old: &mut Self) {
        self.caller.take_outcomes_of(&mut old.caller);
        self.transfers = mem::take(&mut old.transfers);
        (self.totals, self.stalls) = (mem::take(&mut old.totals), mem::take(&mut old.stalls));
    }

    /// Counts the undelivered messages as sent again, unless others have taken their numbers.
    #[cfg(feature = "tokio")]
    pub fn restore_undelivered(&mut self) {
        if self.session.sent == self.session.undelivered.start {
            self.session.sent = self.session.undelivered.end;
        }
    }

    /// Acts on the timers that are due, and asks for the next.
    pub fn on_timeout(&mut self, now: Instant, carrier: &mut impl Carrier<Regions = R>) {
        while let Some(index) = self.caller.expire_next(now) {
            carrier.report(Event::Ready);
            self.send_cancel(index, carrier);
        }
        let mut next = self.shutdown.deadline;
        match self.state {
            State::Connecting { deadline } => next = next.earliest(deadline),
            State::Established => {}
            State::Failed(_) | State::Ended(_) => return,
        }
        if next.instant().is_some_and(|at| at <= now) {
            let waiting_for = match self.shutdown.ours {
                Close::Open => "the connection to be made",
                _ => "the peer to take the last of the data",
            };
            return self.fail(timed_out(waiting_for), Certainty::Cause, carrier);
        }
        next = next.earliest(self.check_peer(now, carrier));
        next = next.earliest(self.retry_memory(now, carrier)).earliest(self.caller.next_deadline());
        next.instant()
            .filter(|_| !self.has_failed())
            .inspect(|&at| carrier.report(Event::Timer(at)));
    }

    pub fn start_close(&mut self, deadline: Deadline, carrier: &mut impl Carrier<Regions = R>) {
        if self.has_failed() {
            return;
        }
        if self.shutdown.ours == Close::Open {
            self.shutdown.ours = Close::Draining;
            carrier.report(Event::Ready);
        }
        self.limit_close(deadline, carrier);
        self.check_time_wait(carrier);
        self.catch_up(carrier);
    }

    fn limit_close(&mut self, deadline: Deadline, carrier: &mut impl Carrier) {
        self.shutdown.deadline = self.shutdown.deadline.earliest(deadline);
        deadline.instant().inspect(|&at| carrier.report(Event::Timer(at)));
    }

    pub(super) fn check_time_wait(&mut self, carrier: &mut impl Carrier) {
        if self.shutdown.ours != Close::Open
            && self.shutdown.peer_has_closed()
            && !self.config.is_managed
        {
            self.limit_close((carrier.now() + TIME_WAIT).into(), carrier);
        }
    }

    pub(super) fn advance_close(&mut self, carrier: &mut impl Carrier) -> Result<()> {
        // The record must come after every payload, or the peer could not take it for the end.
        if self.shutdown.ours == Close::Draining
            && self.rendezvous.unsent() == 0
            && self.transfers.running() == 0
        {
            self.leave_lane();
            self.queue_control(Record::Close { taken: self.session.taken }, carrier);
            self.shutdown.ours = Close::Queued;
            self.stage_frames(carrier)?;
        }
        if self.shutdown.ours == Close::Queued && !self.has_unsent() && carrier.send_room() > 0 {
            self.shutdown.ours = Close::Probing;
            self.stage_probe(Probe::Close, carrier)?;
        }
        Ok(())
    }

    /// Stops the connection, or if it has stopped, keeps the better of the two reasons.
    #[cold]
    pub fn fail(&mut self, error: Error, certainty: Certainty, carrier: &mut impl Carrier) {
        let was_established = match &mut self.state {
            State::Connecting { .. } => false,
            State::Established => true,
            State::Failed(failure) if certainty > failure.certainty => {
                (failure.error, failure.certainty) = (carrier.explain(error), certainty);
                return;
            }
            State::Failed(_) | State::Ended(_) => return,
        };
        self.lanes.stop_sending();
        let (error, dropped_data) = (carrier.explain(error), self.has_unsent());
        self.state = State::Failed(Failure { error, certainty, was_established, dropped_data });
        self.outbox = Default::default();
        self.rendezvous.drop_unsent();
        self.stalls.end(carrier.now(), self.session.id);
        carrier.report(Event::Failed);
    }

    #[inline(always)]
    pub(super) fn check_post(&mut self, posted: Result<()>, carrier: &mut impl Carrier) {
        match posted {
            Ok(()) => {}
            Err(error) => self.fail_post(error, carrier),
        }
    }

    #[cold]
    fn fail_post(&mut self, error: Error, carrier: &mut impl Carrier) {
        match error.kind() {
            ErrorKind::QueuePairFailed => {
                self.fail(lost(Loss::Peer, error), Certainty::Symptom, carrier);
            }
            _ => self.fail(lost(Loss::Other, error), Certainty::Cause, carrier),
        }
    }

    /// Tells the program of a failure, now that all its requests have come back.
    pub fn end(&mut self, carrier: &mut impl Carrier) {
        // What is in the lane has arrived.
        if !self.is_discarding()
            && let Err(error) = self.on_lane_left(carrier)
        {
            self.reject(error, carrier);
        }
        self.lanes = Default::default();
        self.state = match mem::replace(&mut self.state, State::Established) {
            State::Failed(failure) => State::Ended(failure),
            other => return self.state = other,
        };
        self.release_credits(carrier);
        if let Some(error) = self.departure() {
            self.caller.fail_all(&error);
            self.transfers.fail_all(&error);
        }
        trace::ended(self.session.id, self.close_outcome().as_ref().copied());
        carrier.report(Event::Ready);
    }

    #[inline]
    fn failure(&self) -> Option<&Failure> {
        match &self.state {
            State::Failed(failure) | State::Ended(failure) => Some(failure),
            State::Connecting { .. } | State::Established => None,
        }
    }

    #[inline]
    pub fn has_failed(&self) -> bool {
        self.failure().is_some()
    }

    #[inline]
    pub fn has_ended(&self) -> bool {
        matches!(self.state, State::Ended(_))
    }

    #[inline]
    pub(super) fn is_discarding(&self) -> bool {
        self.failure().is_some_and(|failure| failure.certainty == Certainty::Violation)
    }

    /// Whether it is established, and neither end has closed. Fails if that will never be so again.
    #[inline]
    pub fn is_open(&self) -> Result<bool> {
        if self.is_open_now() { Ok(true) } else { self.why_not_open().map_or(Ok(false), Err) }
    }

    #[inline(always)]
    pub(super) fn is_open_now(&self) -> bool {
        matches!(self.state, State::Established)
            && self.shutdown.ours == Close::Open
            && !self.shutdown.peer_has_closed()
    }

    #[cold]
    fn why_not_open(&self) -> Option<Error> {
        match self.shutdown.ours {
            Close::Open => self.departure(),
            _ => Some(closed("this end has closed the connection")),
        }
    }

    /// Whether the handshake is done. A peer that was quick to leave may still have left messages.
    pub fn is_connected(&self) -> Result<bool> {
        match &self.state {
            State::Connecting { .. } => Ok(false),
            State::Established => Ok(true),
            State::Ended(failure) if !failure.was_established => Err(failure.error.clone()),
            State::Failed(failure) | State::Ended(failure) => Ok(failure.was_established),
        }
    }

    /// Why nothing more will arrive, if that is so.
    #[cold]
    pub fn departure(&self) -> Option<Error> {
        match &self.state {
            _ if self.shutdown.peer_has_closed() && !self.is_discarding() => {
                Some(closed("the peer has closed the connection"))
            }
            State::Ended(failure) => Some(failure.error.clone()),
            _ => None,
        }
    }

    /// Whether all that was admitted is with the adapter.
    #[inline]
    pub fn is_flushed(&self) -> Result<bool> {
        let Some(failure) = self.failure() else { return Ok(!self.has_unsent()) };
        match self.departure() {
            Some(error) if error.kind() == ErrorKind::Closed && !failure.dropped_data => Ok(true),
            departure => departure.map_or(Ok(false), Err),
        }
    }

    /// How a connection that has ended closed: well, if no message of ours is known to be lost.
    pub fn close_outcome(&self) -> Result<()> {
        match (self.shutdown.theirs, self.session.sent) {
            (PeerClose::Closed { taken }, sent) if taken < sent => Err(closed(format!(
                "the peer closed the connection when it had taken {taken} of {sent} messages"
            ))),
            (PeerClose::Closed { .. }, _) => Ok(()),
            _ if self.shutdown.ours == Close::Confirmed => Ok(()),
            _ => self.failure().map_or(Ok(()), |failure| Err(failure.error.clone())),
        }
    }
}
