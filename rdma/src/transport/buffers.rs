//! The registered memory that an endpoint's connections share.

use std::mem;
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use super::errors::invalid;
use super::lock;
use super::machine::{MEMORY_RETRY, Shortage};
use super::wire::{FRAME_LEN, MAX_LEN};
use crate::{Buffer, BufferPool, ErrorKind, ProtectionDomain, Result};

/// A class doubles as it grows, by registrations of about these sizes.
const SMALLEST_GROWTH: usize = 384 << 10;
const LARGEST_GROWTH: usize = 1 << 20;
/// A pool that nobody has drawn on for this long is freed.
pub const TRIM_INTERVAL: Duration = Duration::from_secs(5);

/// Every endpoint's long buffers. The locked-memory limit is the process's, so what one endpoint
/// leaves idle may be what another lacks.
static ALL: Mutex<Vec<Weak<Mutex<LongClasses>>>> = Mutex::new(Vec::new());

/// When they were last swept, and the bytes that were found in use.
static LAST_SWEEP: Mutex<Option<(Instant, usize)>> = Mutex::new(None);
/// With more endpoints than this, those that are short of memory share one sweep for each retry.
const FEW_ENDPOINTS: usize = 16;

/// By the logarithm of their size. The first has those of odd sizes, which are never taken again.
type LongClasses = [Class; MAX_LEN.ilog2() as usize + 1];

/// A buffer that is dropped, on any thread, returns to its pool.
struct Pool {
    buffers: BufferPool,
    count: usize,
    /// Whether a buffer was taken since the last trim.
    is_wanted: bool,
}

impl Pool {
    #[inline]
    fn take(&mut self) -> Option<Buffer> {
        self.buffers.take().inspect(|_| self.is_wanted = true)
    }

    fn is_idle(&self) -> bool {
        self.buffers.available() == self.count
    }
}

/// Buffers of one size.
#[derive(Default)]
struct Class {
    pools: Vec<Pool>,
    /// The pool that last had a buffer. Light traffic stays with it, and lets the others go.
    cursor: usize,
}

impl Class {
    fn len(&self) -> usize {
        self.pools.iter().map(|pool| pool.count * pool.buffers.buffer_len()).sum()
    }

    #[inline]
    fn take(&mut self) -> Option<Buffer> {
        self.pools.get_mut(self.cursor)?.take().or_else(|| self.seek())
    }

    #[inline(never)]
    fn seek(&mut self) -> Option<Buffer> {
        (self.cursor + 1..self.pools.len())
            .chain(0..self.cursor)
            .find_map(|index| self.pools[index].take().inspect(|_| self.cursor = index))
    }

    /// Adds a pool of `len`-byte buffers, and takes one.
    fn grow(&mut self, domain: &ProtectionDomain, len: usize, most: usize) -> Result<Buffer> {
        let count = (self.len().clamp(SMALLEST_GROWTH, LARGEST_GROWTH) / len).clamp(1, most);
        let buffers = domain.region().relaxed_ordering().pool(count, len, 64)?;
        let buffer = buffers.take().expect("a new pool is full");
        self.cursor = self.pools.len();
        self.pools.push(Pool { buffers, count, is_wanted: true });
        Ok(buffer)
    }

    fn free(&mut self, mut is_spared: impl FnMut(&mut Pool) -> bool) {
        self.pools.retain_mut(|pool| is_spared(pool) || !pool.is_idle());
        self.cursor = 0;
    }
}

/// Frees the idle ones, and returns the bytes of the rest.
fn sweep(classes: &Mutex<LongClasses>) -> usize {
    let in_use = |class: &mut Class| {
        class.free(|_| false);
        class.len()
    };
    lock(classes).iter_mut().map(in_use).sum()
}

/// Sweeps every endpoint's long buffers.
fn reclaim() -> usize {
    let (mut last, now) = (lock(&LAST_SWEEP), Instant::now());
    if let Some((_, in_use)) = last.filter(|&(at, _)| now - at < MEMORY_RETRY) {
        return in_use;
    }
    let all: Vec<_> = lock(&ALL).iter().filter_map(Weak::upgrade).collect();
    let in_use = all.iter().map(|classes| sweep(classes)).sum();
    *last = (all.len() > FEW_ENDPOINTS).then_some((now, in_use));
    in_use
}

/// Tries something that pins memory, and if there is too little, once more with idle pools freed.
pub fn with_reclaim<T>(mut pin: impl FnMut() -> Result<T>) -> Result<T> {
    pin().or_else(|error| match error.kind() {
        ErrorKind::LockedMemoryLimit | ErrorKind::OutOfResources => {
            reclaim();
            pin()
        }
        _ => Err(error),
    })
}

pub struct Buffers {
    pub domain: ProtectionDomain,
    /// Frames that go round without touching their pool's lock.
    spare: Vec<Buffer>,
    frames: Class,
    /// Made when the first is wanted.
    long: Option<Arc<Mutex<LongClasses>>>,
    /// When to look for idle pools, if there is more than one pool of frames to look at.
    pub next_trim: Option<Instant>,
}

impl Buffers {
    pub fn new(domain: ProtectionDomain) -> Self {
        Self { domain, spare: Vec::new(), frames: Class::default(), long: None, next_trim: None }
    }

    /// The bytes that are registered.
    pub fn len(&self) -> usize {
        let long = self.long.iter().map(|long| lock(long).iter().map(Class::len).sum::<usize>());
        self.frames.len() + long.sum::<usize>()
    }

    /// A buffer for a frame, with any view.
    #[inline]
    pub fn frame(&mut self) -> Result<Buffer, Shortage> {
        match self.spare.pop().or_else(|| self.frames.take()) {
            Some(frame) => Ok(frame),
            None => self.grow_frames(),
        }
    }

    /// Up to `most` buffers for frames, of those that are at hand.
    #[inline]
    pub fn spare_frames(&mut self, most: usize) -> impl Iterator<Item = Buffer> {
        self.spare.drain(self.spare.len().saturating_sub(most)..)
    }

    #[cold]
    fn grow_frames(&mut self) -> Result<Buffer, Shortage> {
        let frame = self.frames.grow(&self.domain, FRAME_LEN, usize::MAX).or_else(|_| {
            reclaim();
            let grown = self.frames.grow(&self.domain, FRAME_LEN, 4);
            grown.map_err(|cause| Shortage { cause, may_pass: true })
        });
        self.schedule_trim(Instant::now());
        frame
    }

    /// Takes back what [`frame`](Self::frame) gave.
    #[inline(always)]
    pub fn recycle(&mut self, frame: Buffer) {
        self.spare.push(frame);
    }

    /// A buffer with `len` bytes in view.
    #[inline]
    pub fn take(&mut self, len: usize) -> Result<Buffer, Shortage> {
        let mut buffer = if len <= FRAME_LEN { self.frame() } else { self.long(len) }?;
        buffer.set_view(..len).expect("its class holds the length");
        Ok(buffer)
    }

    fn long(&mut self, len: usize) -> Result<Buffer, Shortage> {
        if len > MAX_LEN {
            let cause = invalid(format!("{len} bytes are more than a message's 1 GiB"));
            return Err(Shortage { cause, may_pass: false });
        }
        let (capacity, long) = (len.next_power_of_two(), &*self.long.get_or_insert_with(enlist));
        let (domain, index) = (&self.domain, capacity.ilog2() as usize);
        if let Some(buffer) = lock(long)[index].take() {
            return Ok(buffer);
        }
        let grow = |index: usize, len, most| lock(long)[index].grow(domain, len, most);
        let buffer = grow(index, capacity, usize::MAX).or_else(|_| {
            self.spare.clear();
            self.frames.free(|_| false);
            let may_pass = sweep(long).max(reclaim()) >= len;
            let grown = grow(index, capacity, 1).or_else(|_| grow(0, len, 1));
            grown.map_err(|cause| Shortage { cause, may_pass })
        });
        self.schedule_trim(Instant::now());
        buffer
    }

    fn schedule_trim(&mut self, now: Instant) {
        let has_long = |long: &Arc<Mutex<LongClasses>>| lock(long).iter().any(|it| it.len() > 0);
        if self.frames.pools.len() > 1 || self.long.as_ref().is_some_and(has_long) {
            self.next_trim.get_or_insert(now + TRIM_INTERVAL);
        }
    }

    /// Frees the pools that nobody has drawn on since the last time, if it is time.
    pub fn trim(&mut self, now: Instant) {
        if self.next_trim.take_if(|at| *at <= now).is_none() {
            return;
        }
        let was_wanted = |pool: &mut Pool| mem::take(&mut pool.is_wanted);
        if self.frames.pools.len() > 1 {
            self.spare.clear();
            self.frames.free(was_wanted);
        }
        if let Some(long) = &self.long {
            lock(long).iter_mut().for_each(|class| class.free(was_wanted));
        }
        self.schedule_trim(now);
    }
}

fn enlist() -> Arc<Mutex<LongClasses>> {
    let (classes, mut all) = (Arc::default(), lock(&ALL));
    if all.len() == all.capacity() {
        all.retain(|other| other.strong_count() > 0);
        let live = all.len();
        all.reserve(live);
    }
    all.push(Arc::downgrade(&classes));
    classes
}

#[cfg(all(test, feature = "soft"))]
mod tests {
    use super::*;
    use crate::Context;

    #[test]
    fn the_peak_is_freed_while_light_traffic_goes_on_and_the_rest_when_it_stops() {
        let domain = Context::open("soft").unwrap().protection_domain().unwrap();
        let mut buffers = Buffers::new(domain);
        let burst = [1 << 20, 100].map(|len| Vec::from_iter((0..100).map(|_| buffers.take(len))));
        assert!(buffers.len() > 100 << 20);
        drop(burst);

        for _ in 0..2 {
            drop(buffers.take(1 << 20).unwrap());
            buffers.trim(buffers.next_trim.unwrap());
        }
        assert!(buffers.len() <= 2 << 20, "{} bytes are kept", buffers.len());
        buffers.next_trim.inspect(|&at| buffers.trim(at));
        assert_eq!((buffers.len(), buffers.next_trim), (0, None));
    }
}
