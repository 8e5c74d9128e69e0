use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use crate::os::sleep_on;
use crate::{Completion, CompletionQueue, Deadline, Error, Result, Ticket};

/// Reading the clock costs as much as a poll.
const POLLS_PER_CLOCK_READING: u32 = 16;

/// How a wait passes the time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum WaitMode {
    /// Poll without pause: the lowest latency, at the cost of a core.
    Spin,
    /// Sleep until the device interrupts.
    Sleep,
    /// Spin for this long, then sleep. The default, with 50 µs.
    SpinThenSleep(Duration),
}

impl Default for WaitMode {
    fn default() -> Self {
        Self::SpinThenSleep(Duration::from_micros(50))
    }
}

impl WaitMode {
    /// How long a wait spins before it sleeps.
    pub fn spin_time(self) -> Duration {
        match self {
            Self::Spin => Duration::MAX,
            Self::Sleep => Duration::ZERO,
            Self::SpinThenSleep(time) => time,
        }
    }
}

impl CompletionQueue {
    /// Changes how this queue's waits pass the time.
    pub fn set_wait_mode(&mut self, mode: WaitMode) {
        self.wait_mode = mode;
    }

    /// Waits for the next completion.
    ///
    /// # Errors
    ///
    /// Fails at the deadline, or if the device does. A failed request is a completion, not an error.
    #[inline]
    pub fn wait(&mut self, deadline: impl Into<Deadline>) -> Result<Completion> {
        self.wait_until(deadline.into(), |queue| queue.router.next())
    }

    /// Waits for one request's completion, and keeps the others for later.
    ///
    /// An unsignalled request completes only with a later one, and a staged one once submitted.
    ///
    /// # Errors
    ///
    /// Fails as [`wait`](Self::wait) does, and if the request reports to another queue.
    pub fn wait_for(
        &mut self,
        ticket: Ticket,
        deadline: impl Into<Deadline>,
    ) -> Result<Completion> {
        self.check_ticket(ticket)?;
        self.wait_until(deadline.into(), |queue| queue.take_from_backlog(ticket))
    }

    #[inline]
    fn wait_until(
        &mut self,
        deadline: Deadline,
        mut take: impl FnMut(&mut Self) -> Option<Completion>,
    ) -> Result<Completion> {
        let (spin_time, mut spinning_since) = (self.wait_mode.spin_time(), None);
        let mut polls = 0u32;
        loop {
            if let Some(completion) = take(self) {
                return Ok(completion);
            }
            if polls % POLLS_PER_CLOCK_READING == 1 || (polls > 0 && spin_time.is_zero()) {
                let now = Instant::now();
                if deadline.instant().is_some_and(|at| at <= now) {
                    return Err(Error::timed_out("a completion"));
                }
                if now - *spinning_since.get_or_insert(now) >= spin_time {
                    if self.arm_for_new()? {
                        sleep_on(self.as_fd(), deadline)?;
                        self.router.refill()?;
                    }
                    continue;
                }
            }
            self.router.refill()?;
            polls = polls.wrapping_add(1);
        }
    }
}
