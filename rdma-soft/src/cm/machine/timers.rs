//! Repeating messages, and giving up.

use std::net::IpAddr;
use std::time::Duration;

use rdma_wire::cm::Reject;

use super::connection::{Connection, State};
use super::{ConnectionId, Event, Machine, Transport};

/// The time-out and the retries that a request advertises, as Linux's do.
pub(super) const RESPONSE_TIMEOUT: u8 = 20;
pub(super) const MAX_RETRIES: u8 = 15;
/// The delay that our MRAs ask for, and the most that we grant one of the peer's.
pub(super) const SERVICE_TIMEOUT: u8 = 24;
/// The delay that a full backlog asks for. It is shorter, as Linux repeats a request only after it.
pub(super) const BACKLOG_TIMEOUT: u8 = 22;

/// The first repeat comes sooner than Linux's 4.3 s, so that one loss costs little.
const FIRST_INTERVAL: Duration = timeout(17);
const PATIENCE: Duration = timeout(RESPONSE_TIMEOUT).saturating_mul(MAX_RETRIES as u32 + 1);
/// No number of MRAs stretches a wait beyond this.
const LONGEST_WAIT: Duration = timeout(SERVICE_TIMEOUT).saturating_mul(MAX_RETRIES as u32 + 1);
const TIME_WAIT: Duration = timeout(18);
/// Lets a closed device's last messages arrive before we draw conclusions.
const LAST_WORDS: Duration = Duration::from_millis(250);

const fn timeout(code: u8) -> Duration {
    Duration::from_nanos(4096 << code)
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Timer {
    started: Duration,
    expiry: Duration,
    /// When to repeat the last message, and the interval that led there.
    repeat: Option<(Duration, Duration)>,
}

impl Timer {
    /// Repeats the last message until the peer answers.
    pub(super) fn repeating(now: Duration) -> Option<Self> {
        let repeat = Some((now + FIRST_INTERVAL, FIRST_INTERVAL));
        Some(Self { started: now, expiry: now + PATIENCE, repeat })
    }

    /// Lasts as long as the peer may repeat itself.
    pub(super) fn duplicates(now: Duration) -> Option<Self> {
        Some(Self { started: now, expiry: now + PATIENCE, repeat: None })
    }

    pub(super) fn time_wait(now: Duration) -> Option<Self> {
        Some(Self { started: now, expiry: now + TIME_WAIT, repeat: None })
    }

    pub(super) fn deadline(self) -> Duration {
        self.repeat.map_or(self.expiry, |(at, _)| at.min(self.expiry))
    }

    /// Grants the delay that an MRA asks for.
    pub(super) fn extend(&mut self, now: Duration, code: u8) {
        let asked = now + timeout(code.min(SERVICE_TIMEOUT));
        self.expiry = asked.clamp(self.expiry, self.started + LONGEST_WAIT);
    }
}

impl Machine {
    /// When [`Self::advance`] next has work.
    pub fn deadline(&self) -> Option<Duration> {
        self.deadlines.first().map(|&(deadline, _)| deadline)
    }

    /// Sets the time, which never goes back. Call it before anything that may start a wait.
    pub fn advance(&mut self, now: Duration) {
        self.now = self.now.max(now);
        while let Some(&(deadline, id)) = self.deadlines.first()
            && deadline <= self.now
        {
            self.update(id, Self::on_deadline);
        }
    }

    /// Notes that the device at `address` has closed. Its connections end as they would if a
    /// kernel had cleaned up after its process.
    pub fn peer_gone(&mut self, address: IpAddr) {
        let all = (address, ConnectionId(0))..=(address, ConnectionId(u32::MAX));
        for id in self.by_peer.range(all).map(|&(_, id)| id).collect::<Vec<_>>() {
            self.update(id, |machine, connection| {
                connection.peer_gone.get_or_insert(machine.now + LAST_WORDS);
            });
        }
    }

    fn on_deadline(&mut self, connection: &mut Connection) {
        let now = self.now;
        if connection.peer_gone.take_if(|at| *at <= now).is_some() {
            return self.on_peer_gone(connection);
        }
        match &mut connection.timer {
            Some(Timer { expiry, repeat: Some((at, interval)), .. }) if *expiry > now => {
                *interval = (*interval * 2).min(timeout(RESPONSE_TIMEOUT));
                // Messages that were lost in one burst must not be repeated in one for ever.
                *at = now + interval.mul_f32(1.0 - self.random.f32() / 2.0);
                self.resend(connection);
            }
            _ => self.on_expiry(connection),
        }
    }

    fn on_expiry(&mut self, connection: &mut Connection) {
        match connection.state {
            State::RequestSent | State::ReplySent => {
                self.abandon(connection);
                self.report(connection, Event::Unreachable);
            }
            State::DisconnectSent => self.end(connection, true),
            State::TimeWait => {
                connection.enter(State::Closed, None);
                self.report(connection, Event::TimeWaitOver);
            }
            _ => connection.enter(State::Closed, None),
        }
    }

    fn on_peer_gone(&mut self, connection: &mut Connection) {
        use State::*;
        if connection.state == Established {
            trace!(
                WARN,
                "disconnected",
                peer = connection.peer(),
                id = connection.id.0,
                cause = "the peer's device has closed"
            );
        }
        let event = match (connection.state, connection.transport) {
            (Established | DisconnectSent, _) => return self.end(connection, false),
            (RequestSent, Transport::Datagram) => Event::Unreachable,
            (RequestSent | RequestReceived | ReplySent | ReplyReceived, _) => {
                Event::Rejected { reason: Reject::TIMEOUT, private_data: Vec::new() }
            }
            _ => return,
        };
        connection.enter(Closed, None);
        self.report(connection, event);
    }

    /// Ends a connection that was established.
    pub(super) fn end(&mut self, connection: &mut Connection, timed_out: bool) {
        connection.enter(State::TimeWait, Timer::time_wait(self.now));
        self.report(connection, Event::Disconnected { timed_out });
    }
}
