//! When the next sweep starts: at the interval, or sooner after a trap or unfinished work.

use std::time::Duration;

use super::Time;

/// The least time between sweeps. It gathers a burst of traps into one sweep, and keeps a flapping
/// link from taking all of the manager's time.
const REST: Duration = Duration::from_millis(100);
/// How often a port without a link looks for one. No trap tells an adapter of its own link.
const LINK_CHECK: Duration = Duration::from_secs(1);

/// How often a standby sweeps, to know the subnet that it may have to take over.
const STANDBY_INTERVAL: Duration = Duration::from_secs(30);

/// How a sweep ended.
#[derive(Clone, Copy)]
pub enum Outcome {
    /// The subnet is as it should be.
    Settled,
    /// Something was written and should be checked, or something failed and should be tried again.
    Unsettled,
    /// The local port has no link.
    NoLink,
    /// Another manager leads.
    StandingBy,
}

pub struct Schedule {
    interval: Duration,
    due: Option<Time>,
    last_end: Time,
    /// The wait after an unsettled sweep. It doubles up to the interval while they go on.
    backoff: Duration,
}

impl Schedule {
    pub fn new(interval: Duration) -> Self {
        let interval = interval.max(REST);
        Self { interval, due: Some(Time::ZERO), last_end: Time::ZERO, backoff: REST }
    }

    pub fn due(&self) -> Option<Time> {
        self.due.map(|due| if due.is_zero() { due } else { due.max(self.last_end + REST) })
    }

    /// Whether a sweep should start now. The caller then starts one.
    pub fn take_due(&mut self, now: Time) -> bool {
        self.due().is_some_and(|due| due <= now) && self.due.take().is_some()
    }

    /// Asks for a sweep as soon as may be, which is after the one that is running.
    pub fn hurry(&mut self, now: Time) {
        self.backoff = REST;
        self.within(now, Duration::ZERO);
    }

    /// Asks for a sweep to repair something that has failed.
    pub fn retry(&mut self, now: Time) {
        self.within(now, self.backoff);
    }

    pub fn sweep_ended(&mut self, now: Time, outcome: Outcome) {
        self.last_end = now;
        self.backoff = match outcome {
            Outcome::Unsettled => self.backoff.saturating_mul(2).min(self.interval),
            _ => REST,
        };
        match outcome {
            Outcome::Settled => self.within(now, self.interval),
            Outcome::Unsettled => self.retry(now),
            Outcome::NoLink => self.within(now, LINK_CHECK.min(self.interval)),
            Outcome::StandingBy => self.within(now, STANDBY_INTERVAL),
        }
    }

    fn within(&mut self, now: Time, wait: Duration) {
        let latest = now.saturating_add(wait);
        self.due = Some(self.due.map_or(latest, |due| due.min(latest)));
    }
}
