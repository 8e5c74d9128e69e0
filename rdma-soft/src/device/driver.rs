//! Who drives the engine: the program while it polls, and the device's thread otherwise.
//!
//! While the thread is *watching*, it sleeps on the sockets and the next deadline, and every call
//! sends what it can at once. A program that keeps polling puts the thread on *standby*, where it
//! only checks now and then that the polls go on. Packets then wake nobody, and since another poll
//! or the thread is sure to come soon, ACKs and small posts can wait to share a system call.
//!
//! While all traffic goes through shared memory, the polls read only the rings and seldom the clock,
//! and the thread on standby watches the sockets for them.

use std::io;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::sync::{Mutex, MutexGuard, TryLockError, Weak};
use std::time::Instant;

use super::Agent;
use super::state::State;
use crate::engine::{MICROSECOND, MILLISECOND, Time};
use crate::lock;
use crate::signal::Signal;

/// How many polls show that a program is busy-polling.
const POLLS_FOR_STANDBY: u32 = 16;
/// After this many fruitless polls the peer may well be waiting for our processor.
const POLLS_BEFORE_YIELD: u32 = 128;
/// A poll of the rings is this much cheaper than one of the sockets.
const RING_POLLS_PER_POLL: u32 = 32;
/// How much may be posted before it is sent without waiting for a poll.
const BATCH_REQUESTS: usize = 64;
const BATCH_BYTES: u64 = 48 << 10;
/// A standby in which the polls went on for less than this was a mistake, and the next must wait
/// longer. It is below a time slice, so that being preempted does not count against a program.
const WORTHWHILE_STANDBY: Time = 250 * MICROSECOND;
const MAX_DISTRUST: Time = 256 * MILLISECOND;
/// How long a program may only post before a post also does the work of a poll.
const POSTS_POLL_AFTER: Time = 30 * MICROSECOND;

/// The part of the bookkeeping that the lock guards.
#[derive(Debug, Default)]
pub struct Duty {
    /// When the watching thread will wake by itself, or 0 if it is awake or has been woken.
    pub asleep_until: Time,
    /// When the program last posted or polled.
    pub last_call: Time,
    pub stopping: bool,
    last_poll: Time,
    standby_since: Time,
    no_standby_before: Time,
    distrust: Time,
    /// Polls since the thread last took over.
    polls: u32,
    idle_polls: u32,
    /// The thread's count of ticks when a poll of the rings last read the clock.
    ticks: u32,
    /// What has been posted and not yet sent, and whether anything was since the last poll.
    batch: (usize, u64),
    posted: bool,
}

#[derive(Debug)]
pub struct Driver {
    state: Mutex<State>,
    /// Threads that need the lock. Those that would only drive the engine let them go first.
    waiters: AtomicU32,
    /// These two change under the lock, and the thread reads them without it.
    pub(super) standby: AtomicBool,
    pub(super) polls: AtomicU32,
    /// Whether the polls leave the sockets to the thread.
    pub(super) rings_only: AtomicBool,
    /// Counts the thread's checks on standby, and so tells that time has passed.
    pub(super) ticks: AtomicU32,
    pub(super) wake: Signal,
    pub(super) agent: Mutex<Option<Weak<dyn Agent>>>,
    epoch: Instant,
}

/// The locked state. Unlocking wakes peers and delivers events, and wakes the thread if it now has
/// work sooner.
pub struct Locked<'a> {
    driver: &'a Driver,
    state: MutexGuard<'a, State>,
}

impl Driver {
    pub(super) fn new(state: State) -> io::Result<Self> {
        Ok(Self {
            state: Mutex::new(state),
            waiters: AtomicU32::new(0),
            standby: AtomicBool::new(false),
            polls: AtomicU32::new(0),
            rings_only: AtomicBool::new(false),
            ticks: AtomicU32::new(0),
            wake: Signal::new()?,
            agent: Mutex::new(None),
            epoch: Instant::now(),
        })
    }

    /// The device's clock, in nanoseconds.
    #[inline]
    pub fn now(&self) -> Time {
        let elapsed = self.epoch.elapsed();
        elapsed.as_secs() * 1_000_000_000 + Time::from(elapsed.subsec_nanos())
    }

    #[inline]
    pub(super) fn try_lock(&self) -> Option<Locked<'_>> {
        let state = match self.state.try_lock() {
            Ok(state) => state,
            Err(TryLockError::Poisoned(poisoned)) => poisoned.into_inner(),
            Err(TryLockError::WouldBlock) => return None,
        };
        Some(Locked { driver: self, state })
    }

    /// Takes the lock unless another thread holds it or needs it.
    #[inline]
    pub(super) fn lock_if_free(&self) -> Option<Locked<'_>> {
        if self.waiters.load(Relaxed) == 0 { self.try_lock() } else { None }
    }

    #[inline]
    pub fn lock(&self) -> Locked<'_> {
        self.try_lock().unwrap_or_else(|| self.wait_for_lock())
    }

    #[cold]
    fn wait_for_lock(&self) -> Locked<'_> {
        self.waiters.fetch_add(1, Relaxed);
        // The holder is usually inside one short system call, which is cheaper to outwait than a sleep.
        let spun = (0..256).find_map(|_| {
            std::hint::spin_loop();
            self.try_lock()
        });
        let locked = spun.unwrap_or_else(|| Locked { driver: self, state: lock(&self.state) });
        self.waiters.fetch_sub(1, Relaxed);
        locked
    }

    /// Drives the engine unless a completion queue is `ready`, and returns the lock if it then is.
    #[inline]
    pub fn poll(&self, ready: &AtomicBool) -> Option<Locked<'_>> {
        if ready.load(Relaxed) {
            return Some(self.lock());
        }
        if let Some(mut locked) = self.lock_if_free() {
            let (busy, weight) = match locked.has_only_rings() {
                true => (locked.drive_rings_for(ready), 1),
                false => (locked.drive_for(ready), RING_POLLS_PER_POLL),
            };
            let idle_polls = if busy { 0 } else { locked.duty.idle_polls.wrapping_add(weight) };
            locked.duty.idle_polls = idle_polls;
            if ready.load(Relaxed) {
                return Some(locked);
            }
            if idle_polls < POLLS_BEFORE_YIELD * RING_POLLS_PER_POLL
                || idle_polls % (16 * RING_POLLS_PER_POLL) >= weight
            {
                return None;
            }
        }
        std::thread::yield_now();
        None
    }
}

impl<'a> Locked<'a> {
    #[inline]
    pub fn read_clock(&mut self) {
        self.state.set_time(self.driver.now());
    }

    /// Sends all that is waiting, batched or not.
    #[inline]
    pub fn send_now(&mut self) -> bool {
        self.read_clock();
        self.duty.batch = (0, 0);
        self.flush()
    }

    /// Sends the ACKs that were put off too, as there may be no later chance.
    pub fn send_last(&mut self) {
        self.engine.settle_acks();
        self.send_now();
    }

    /// Returns whether anything was sent or received.
    #[inline]
    fn drive_for(&mut self, ready: &AtomicBool) -> bool {
        let lull = self.duty.idle_polls > 0;
        let busy = self.send_now() | self.receive(lull);
        let (driver, now) = (self.driver, self.now);
        driver.polls.store(driver.polls.load(Relaxed).wrapping_add(1), Relaxed);
        let duty = &mut self.duty;
        (duty.last_call, duty.posted, duty.polls) = (now, false, duty.polls.saturating_add(1));
        duty.last_poll = now;
        let standby = driver.standby.load(Relaxed);
        if !standby && duty.polls >= POLLS_FOR_STANDBY && now >= duty.no_standby_before {
            duty.standby_since = now;
            driver.standby.store(true, Relaxed);
            self.engine.common.polled = true;
            driver.wake.raise();
        }
        // A completion goes to the program first. Its ACK can then travel with the reply.
        if standby && ready.load(Relaxed) { busy } else { self.flush() | busy }
    }

    #[inline]
    fn has_only_rings(&self) -> bool {
        let only = !self.engine.common.peers.is_empty()
            && self.now >= self.udp_until
            && self.driver.standby.load(Relaxed);
        self.driver.rings_only.store(only, Relaxed);
        only
    }

    /// Whether the time last read is too old to start a timer from.
    #[inline]
    fn clock_is_stale(&self) -> bool {
        self.timestamps
            || !self.driver.standby.load(Relaxed)
            || self.driver.ticks.load(Relaxed) != self.duty.ticks
    }

    /// As [`drive_for`](Self::drive_for), with no system call.
    #[inline]
    fn drive_rings_for(&mut self, ready: &AtomicBool) -> bool {
        let driver = self.driver;
        let polls = driver.polls.load(Relaxed).wrapping_add(1);
        driver.polls.store(polls, Relaxed);
        let timely = self.clock_is_stale() || polls.is_multiple_of(4 * RING_POLLS_PER_POLL);
        if timely {
            self.duty.ticks = driver.ticks.load(Relaxed);
            self.read_clock();
            (self.duty.last_call, self.duty.posted, self.duty.batch) = (self.now, false, (0, 0));
        }
        let mut busy = (self.engine.acks_are_due() || self.engine.has_work()) && self.flush();
        let lull = self.duty.idle_polls > 0;
        busy |= self.engine.receive_rings(lull);
        if timely {
            self.engine.expire();
        }
        if self.engine.has_work() && !ready.load(Relaxed) { self.flush() } else { busy }
    }

    /// Tells the time, if that last read will not do. A completion's timestamp cannot wait for that.
    #[inline]
    pub fn lazy_clock(&mut self) -> impl Fn() -> Option<Time> + use<'a> {
        if self.timestamps {
            self.read_clock();
        }
        let (driver, stale) = (self.driver, self.clock_is_stale());
        move || stale.then(|| driver.now())
    }

    /// Sends what was just posted, or lets it wait for company. A request that follows a poll, to a
    /// peer that has nothing of ours to acknowledge, never waits.
    #[inline]
    pub fn ring_doorbell(&mut self, requests: usize, bytes: u64, peer_is_busy: bool) {
        let standby = self.driver.standby.load(Relaxed);
        let duty = &mut self.duty;
        duty.batch = (duty.batch.0 + requests, duty.batch.1.saturating_add(bytes));
        let in_a_run = std::mem::replace(&mut duty.posted, true) || peer_is_busy;
        if !(standby && in_a_run && duty.batch.0 < BATCH_REQUESTS && duty.batch.1 < BATCH_BYTES) {
            self.send_now();
            self.duty.last_call = self.now;
            // A long run of posts needs its ACKs read, and should not lose the engine to the thread.
            if in_a_run && self.now > self.duty.last_poll + POSTS_POLL_AFTER {
                self.drive_for(&AtomicBool::new(false));
                self.duty.posted = true;
            }
        }
    }

    /// Hands the engine back to the thread, because the program is about to sleep.
    pub fn expect_sleep(&mut self) {
        (self.duty.polls, self.state.engine.common.polled) = (0, false);
        if self.driver.standby.swap(false, Relaxed) {
            self.send_now();
            self.wake_thread();
        }
    }

    /// Ends a standby in which the polls stopped. A program that polls only in snatches, such as
    /// one that waits for WRITEs by watching memory, is soon left with the thread for good.
    pub(super) fn end_lapsed_standby(&mut self) {
        self.driver.standby.store(false, Relaxed);
        self.engine.common.polled = false;
        let now = self.driver.now();
        let duty = &mut self.duty;
        duty.distrust = match duty.last_call - duty.standby_since < WORTHWHILE_STANDBY {
            true => (2 * duty.distrust).clamp(MILLISECOND, MAX_DISTRUST),
            false => 0,
        };
        (duty.polls, duty.no_standby_before) = (0, now + duty.distrust);
    }

    pub fn wake_thread(&mut self) {
        self.duty.asleep_until = 0;
        self.driver.wake.raise();
    }

    #[inline(never)]
    fn hand_over(&mut self) {
        if !self.engine.common.events.is_empty() {
            let mads = self.mads.len();
            self.dispatch();
            if mads == 0 && !self.mads.is_empty() {
                self.wake_thread();
            }
        }
        if !self.driver.standby.load(Relaxed) && self.deadline() < self.duty.asleep_until {
            self.wake_thread();
        }
    }
}

impl Drop for Locked<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        self.engine.common.peers.announce();
        if !self.engine.common.events.is_empty() || !self.driver.standby.load(Relaxed) {
            self.hand_over();
        }
    }
}

impl Deref for Locked<'_> {
    type Target = State;

    #[inline]
    fn deref(&self) -> &State {
        &self.state
    }
}

impl DerefMut for Locked<'_> {
    #[inline]
    fn deref_mut(&mut self) -> &mut State {
        &mut self.state
    }
}
