//! DCQCN's sender: a rate that congestion notifications cut and quiet periods restore.
//!
//! The algorithm is that of Zhu et al., SIGCOMM 2015. Its periods are longer here, as software
//! answers in tens of microseconds. They have no timers: each use catches up on those that passed.

use crate::engine::{MICROSECOND, Time};

/// In bytes a nanosecond: 40 Gb/s, the speed that the port reports.
const LINE_RATE: f64 = 5.0;
const MIN_RATE: f64 = LINE_RATE / 4000.0;
const ADDITIVE_STEP: f64 = LINE_RATE / 1000.0;
const HYPER_STEP: f64 = LINE_RATE / 100.0;
/// The weight of one period in the estimate of congestion.
const GAIN: f64 = 1.0 / 16.0;
const PERIOD: Time = 200 * MICROSECOND;
/// Periods of fast recovery. As many again of additive increase come before hyper increase.
const RECOVERY_PERIODS: u32 = 5;
const ADDITIVE_PERIODS: u32 = 50;
/// How much unused time a sender may make up for, which forgives a late wake-up.
const SLACK: Time = 50 * MICROSECOND;

/// The least time between two notifications to one sender, and between two cuts.
pub const NOTIFICATION_GAP: Time = 100 * MICROSECOND;

#[derive(Debug)]
struct Limit {
    rate: f64,
    target: f64,
    alpha: f64,
    quiet_periods: u32,
    period_end: Time,
    last_cut: Time,
    next_send: Time,
}

impl Limit {
    fn catch_up(&mut self, now: Time) {
        // Hyper increase reaches the line rate within a few hundred periods, which ends the loop.
        while self.period_end <= now && !self.has_recovered() {
            self.period_end += PERIOD;
            self.quiet_periods += 1;
            self.alpha *= 1.0 - GAIN;
            let step = match self.quiet_periods.saturating_sub(RECOVERY_PERIODS) {
                0 => 0.0,
                1..=ADDITIVE_PERIODS => ADDITIVE_STEP,
                _ => HYPER_STEP,
            };
            self.target = LINE_RATE.min(self.target + step);
            self.rate = self.rate.midpoint(self.target);
        }
    }

    fn has_recovered(&self) -> bool {
        self.quiet_periods > RECOVERY_PERIODS + ADDITIVE_PERIODS && self.rate > 0.99 * LINE_RATE
    }
}

/// Paces one queue pair. It costs nothing until the first notification, or after recovery.
#[derive(Debug, Default)]
pub struct Pacer(Option<Box<Limit>>);

impl Pacer {
    pub fn on_notification(&mut self, now: Time) {
        self.catch_up(now);
        if self.0.as_ref().is_some_and(|limit| now < limit.last_cut + NOTIFICATION_GAP / 2) {
            return;
        }
        let (rate, alpha, next_send) =
            self.0.as_ref().map_or((LINE_RATE, 1.0, now), |it| (it.rate, it.alpha, it.next_send));
        self.0 = Some(Box::new(Limit {
            rate: MIN_RATE.max(rate * (1.0 - alpha / 2.0)),
            target: rate,
            alpha: (1.0 - GAIN) * alpha + GAIN,
            quiet_periods: 0,
            period_end: now + PERIOD,
            last_cut: now,
            next_send,
        }));
    }

    fn catch_up(&mut self, now: Time) {
        self.0.take_if(|limit| {
            limit.catch_up(now);
            limit.has_recovered()
        });
    }

    /// When the next packet may go, if that is later than `now`.
    #[inline]
    pub fn blocked_until(&self, now: Time) -> Option<Time> {
        self.0.as_ref().map(|limit| limit.next_send).filter(|&time| time > now)
    }

    #[inline]
    pub fn on_send(&mut self, now: Time, bytes: usize) {
        if let Some(limit) = &mut self.0 {
            let start = limit.next_send.max(now.saturating_sub(SLACK));
            limit.next_send = start + (bytes as f64 / limit.rate) as Time;
            self.catch_up(now);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_notification_halves_the_rate_and_quiet_restores_it() {
        let mut pacer = Pacer::default();
        pacer.on_send(0, 5000);
        assert_eq!(pacer.blocked_until(0), None);

        pacer.on_notification(0);
        pacer.on_notification(1);
        pacer.on_send(1, 5000);
        assert_eq!(pacer.blocked_until(1), Some(2000), "one cut, to 2.5 bytes a nanosecond");

        pacer.on_send(1000 * PERIOD, 5000);
        assert!(pacer.0.is_none());
    }
}
