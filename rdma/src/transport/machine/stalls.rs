//! The times when a connection has work and cannot do it.

use std::time::{Duration, Instant};

use super::{Carrier, Certainty, Event, Machine, Shortage};
use crate::Loss;
use crate::transport::errors::lost;
use crate::transport::message::Buf;
use crate::transport::trace;

/// Nothing tells when memory has come free, so a connection that lacks some tries again this often.
pub const MEMORY_RETRY: Duration = Duration::from_millis(20);
/// One that gets none for this long has been asked for more than the limit will ever allow.
const MEMORY_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Default)]
struct Stall {
    since: Option<Instant>,
    total: Duration,
}

impl Stall {
    fn until(&self, now: Instant) -> Duration {
        self.total + self.since.map_or(Duration::ZERO, |since| now - since)
    }

    fn end(&mut self, now: Instant, session: u64) {
        if let Some(since) = self.since.take() {
            self.total += now - since;
            trace::resumed(session, now - since);
        }
    }
}

#[derive(Default)]
pub struct Stalls {
    credit: Stall,
    memory: Stall,
    /// When to try for memory again.
    retry: Option<Instant>,
}

impl Stalls {
    /// The totals for credit and for memory.
    pub fn until(&self, now: Instant) -> (Duration, Duration) {
        (self.credit.until(now), self.memory.until(now))
    }

    pub fn end(&mut self, now: Instant, session: u64) {
        self.credit.end(now, session);
        self.memory.end(now, session);
        self.retry = None;
    }

    #[inline]
    pub fn waits_for_memory(&self) -> bool {
        self.retry.is_some()
    }
}

impl<R> Machine<R> {
    #[cold]
    pub(super) fn stall_for_credit(&mut self, cause: &str, carrier: &impl Carrier) {
        if self.stalls.credit.since.is_none() {
            self.stalls.credit.since = Some(carrier.now());
            trace::stalled_for_credit(self.session.id, cause);
        }
    }

    #[inline]
    pub(super) fn check_credit_stall(&mut self, carrier: &impl Carrier) {
        if self.stalls.credit.since.is_some()
            && self.credit.can_send()
            && self.credit.window_is_open()
        {
            self.stalls.credit.end(carrier.now(), self.session.id);
        }
    }

    /// Gives what was allocated, or else sees to it that `transmit` is called again later.
    #[inline]
    pub(super) fn or_stall<T>(
        &mut self,
        allocated: Result<T, Shortage>,
        carrier: &mut impl Carrier,
    ) -> Option<T> {
        allocated.map_err(|shortage| self.stall_for_memory(shortage, carrier)).ok()
    }

    /// Whether the latest payload waits on the heap.
    pub fn has_unregistered(&self) -> bool {
        self.rendezvous.last_is_on_heap()
    }

    #[inline]
    pub(super) fn frame_or_stall(&mut self, carrier: &mut impl Carrier) -> Option<Buf> {
        self.or_stall(carrier.allocate_frame(), carrier)
    }

    /// A payload has got its memory, so whatever waits behind it starts a new wait.
    pub(super) fn end_memory_stall(&mut self, carrier: &impl Carrier) {
        if self.stalls.memory.since.is_some() {
            self.stalls.memory.end(carrier.now(), self.session.id);
        }
    }

    #[cold]
    pub(super) fn stall_for_memory(
        &mut self,
        Shortage { cause, .. }: Shortage,
        carrier: &mut impl Carrier,
    ) {
        let (now, session) = (carrier.now(), self.session.id);
        let since = *self.stalls.memory.since.get_or_insert_with(|| {
            trace::stalled_for_memory(session, &cause);
            now
        });
        if now - since >= MEMORY_TIMEOUT {
            let cause = format!("it waited {MEMORY_TIMEOUT:?} for memory: {cause}");
            return self.fail(lost(Loss::Other, cause), Certainty::Cause, carrier);
        }
        carrier.report(Event::Timer(*self.stalls.retry.get_or_insert(now + MEMORY_RETRY)));
    }

    /// Returns when it is next due.
    pub(super) fn retry_memory(
        &mut self,
        now: Instant,
        carrier: &mut impl Carrier<Regions = R>,
    ) -> Option<Instant> {
        if self.stalls.retry.take_if(|at| *at <= now).is_some() {
            self.transmit(carrier);
            carrier.report(Event::Ready);
            if self.stalls.retry.is_none() {
                self.end_memory_stall(carrier);
            }
        }
        self.stalls.retry
    }
}
