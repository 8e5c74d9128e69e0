//! How much a requester keeps in flight, and how long it waits before it suspects a loss.

use crate::engine::{MILLISECOND, Time};

const MIN_WINDOW: u64 = 4;
/// Longer than a peer whose program has just stopped polling takes to answer.
const MIN_PATIENCE: Time = 9 * MILLISECOND / 2;
const FIRST_PATIENCE: Time = 20 * MILLISECOND;
const MAX_PATIENCE: Time = 1000 * MILLISECOND;

/// A window of packets that halves on loss, and grows by one for each window acknowledged.
#[derive(Debug, Default)]
pub struct Window {
    size: u64,
    max: u64,
    credit: u64,
    /// Losses before this packet belong to the last halving.
    recovery_end: u64,
}

impl Window {
    pub fn new(max: u64) -> Self {
        Self { size: max, max, credit: 0, recovery_end: 0 }
    }

    #[inline]
    pub fn size(&self) -> u64 {
        self.size
    }

    #[inline]
    pub fn on_progress(&mut self, packets: u64) {
        if self.size < self.max {
            self.credit += packets;
            if self.credit >= self.size {
                (self.size, self.credit) = (self.size + 1, 0);
            }
        }
    }

    pub fn on_loss(&mut self, lost: u64, sent: u64) {
        if lost >= self.recovery_end {
            self.size = (self.size / 2).max(MIN_WINDOW).min(self.max);
            (self.credit, self.recovery_end) = (0, sent);
        }
    }
}

/// A smoothed round-trip time and its mean deviation, as in RFC 6298.
#[derive(Debug, Default)]
pub struct RoundTrip(Option<(Time, Time)>);

impl RoundTrip {
    #[inline]
    pub fn sample(&mut self, time: Time) {
        self.0 = Some(match self.0 {
            None => (time, time / 2),
            Some((mean, spread)) => ((7 * mean + time) / 8, (3 * spread + mean.abs_diff(time)) / 4),
        });
    }

    /// How long to wait for an answer, when `probes` have already gone unanswered.
    #[inline]
    pub fn patience(&self, probes: u32) -> Time {
        let base = self.0.map_or(FIRST_PATIENCE, |(mean, spread)| 2 * mean + 4 * spread);
        (base.clamp(MIN_PATIENCE, MAX_PATIENCE) << probes.min(10)).min(MAX_PATIENCE)
    }
}
