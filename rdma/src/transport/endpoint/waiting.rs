//! Blocking, as a loop over progress.

use std::os::fd::{AsFd, BorrowedFd};
use std::time::Instant;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;

use super::{Endpoint, Event};
use crate::transport::errors::timed_out;
use crate::{Deadline, Error, Result, WaitMode};

/// Reading the clock costs as much as a poll.
const POLLS_PER_CLOCK_READING: u32 = 32;

/// Sleeps until a descriptor is readable, a signal arrives or the deadline passes.
pub fn sleep_on(fds: &mut [PollFd<'_>], deadline: Deadline) -> Result<()> {
    let timeout = deadline.remaining().and_then(|left| Timespec::try_from(left).ok());
    match poll(fds, timeout.as_ref()) {
        Ok(_) | Err(Errno::INTR) => Ok(()),
        Err(errno) => Err(Error::os("wait for an event", errno)),
    }
}

pub fn readable(fd: BorrowedFd<'_>) -> PollFd<'_> {
    PollFd::from_borrowed_fd(fd, PollFlags::IN)
}

/// Decides between polling on, sleeping and giving up. A short wait never reads the clock.
pub struct Pacer<D> {
    /// Until the first reading, when it becomes the deadline.
    timeout: Option<D>,
    pub deadline: Deadline,
    mode: WaitMode,
    polls: u32,
    idle_since: Option<Instant>,
}

impl<D: Into<Deadline>> Pacer<D> {
    #[inline]
    pub fn new(timeout: D, mode: WaitMode) -> Self {
        let timeout = Some(timeout);
        Self { timeout, deadline: Deadline::NEVER, mode, polls: 0, idle_since: None }
    }

    /// Whether the clock was read so few polls ago that no timer can have fallen due.
    #[inline]
    fn is_spinning(&self) -> bool {
        self.polls != 0 && self.mode != WaitMode::Sleep
    }

    /// Whether to sleep, after a poll that did not end the wait.
    #[inline]
    pub fn should_sleep(&mut self, busy: bool, waiting_for: &str) -> Result<bool> {
        self.polls = self.polls.wrapping_add(1);
        if busy {
            self.idle_since = None;
        }
        if !self.polls.is_multiple_of(POLLS_PER_CLOCK_READING) && self.mode != WaitMode::Sleep {
            return Ok(false);
        }
        if let Some(timeout) = self.timeout.take() {
            self.deadline = timeout.into();
        }
        let now = Instant::now();
        if self.deadline.instant().is_some_and(|at| at <= now) {
            return Err(timed_out(waiting_for));
        }
        let sleeps = !busy && now - *self.idle_since.get_or_insert(now) >= self.mode.spin_time();
        // After a sleep, one poll decides.
        self.polls = if sleeps { POLLS_PER_CLOCK_READING - 1 } else { 0 };
        Ok(sleeps)
    }
}

impl Endpoint {
    /// Prepares to sleep on the descriptor. Returns `false` if there is work or news already: make
    /// progress, take the news, and arm again. No wake-up is lost.
    ///
    /// # Errors
    ///
    /// Fails if the device does.
    pub fn arm(&mut self) -> Result<bool> {
        self.catch_up();
        Ok(self.common.ready.is_empty() && self.incoming.is_empty() && self.arm_device()?)
    }

    /// Like `arm`, straight after a progress, for a caller that does not go by the news.
    pub(in crate::transport) fn arm_device(&mut self) -> Result<bool> {
        self.tick = None;
        self.park_lanes(|_| true);
        let is_idle = !self.has_work();
        self.completions.iter_mut().try_fold(is_idle, |is_idle, queue| Ok(is_idle && queue.arm()?))
    }

    /// Whether something is left for the next progress, of which no descriptor will tell.
    pub(in crate::transport) fn has_work(&self) -> bool {
        let common = &self.common;
        common.deferred.len() + common.urgent.len() + common.lanes.len() + common.failed.len() > 0
    }

    /// Makes progress until there is news.
    ///
    /// # Errors
    ///
    /// Fails as [`progress`](Self::progress) does, and at the deadline.
    #[inline]
    pub fn wait(&mut self, deadline: impl Into<Deadline>) -> Result<Event> {
        let mut pacer = self.pacer(deadline);
        self.wait_until(&mut pacer, "news", |this| Ok(this.try_next()))
    }

    #[inline]
    pub(in crate::transport) fn pacer<D: Into<Deadline>>(&self, timeout: D) -> Pacer<D> {
        Pacer::new(timeout, self.common.settings.wait_mode)
    }

    #[inline(always)]
    pub(in crate::transport) fn wait_until<T>(
        &mut self,
        pacer: &mut Pacer<impl Into<Deadline>>,
        waiting_for: &str,
        mut attempt: impl FnMut(&mut Self) -> Result<Option<T>>,
    ) -> Result<T> {
        let mut polled = None;
        loop {
            if let Some(value) = attempt(self)? {
                return Ok(value);
            }
            if let Some(busy) = polled
                && pacer.should_sleep(busy, waiting_for)?
            {
                self.sleep(pacer.deadline)?;
            }
            polled = Some(if pacer.is_spinning() && self.tick.is_some() {
                self.catch_up();
                self.poll()?
            } else {
                self.progress()?
            });
        }
    }

    #[cold]
    pub(super) fn sleep(&mut self, deadline: Deadline) -> Result<()> {
        if self.arm_device()? {
            sleep_on(&mut [readable(self.as_fd())], deadline.earliest(self.next_deadline()))?;
        }
        Ok(())
    }
}
