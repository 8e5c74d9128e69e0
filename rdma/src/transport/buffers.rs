//! The registered memory that an endpoint's connections share.

use super::errors::invalid;
use super::wire::{FRAME_LEN, MAX_LEN};
use crate::{Buffer, BufferPool, ProtectionDomain, Result};

/// A class doubles as it grows, by registrations of about these sizes.
const SMALLEST_GROWTH: usize = 384 << 10;
const LARGEST_GROWTH: usize = 1 << 20;

/// Buffers of one size. One that is dropped, on any thread, returns to its pool.
#[derive(Default)]
struct Class {
    /// Each with its number of buffers.
    pools: Vec<(BufferPool, usize)>,
    /// The pool that last had a buffer.
    cursor: usize,
    /// Whether a buffer was taken since the last trim.
    wanted: bool,
}

impl Class {
    fn take(&mut self, domain: &ProtectionDomain, len: usize) -> Result<Buffer> {
        self.wanted = true;
        loop {
            for index in (self.cursor..self.pools.len()).chain(0..self.cursor) {
                if let Some(buffer) = self.pools[index].0.take() {
                    self.cursor = index;
                    return Ok(buffer);
                }
            }
            let held: usize = self.pools.iter().map(|(_, count)| count * len).sum();
            let count = (held.clamp(SMALLEST_GROWTH, LARGEST_GROWTH) / len).max(1);
            self.pools.push((domain.region().relaxed_ordering().pool(count, len, 64)?, count));
        }
    }

    fn trim(&mut self) {
        if !std::mem::take(&mut self.wanted) {
            self.pools.retain(|(pool, count)| pool.available() < *count);
            self.cursor = 0;
        }
    }
}

pub(super) struct Buffers {
    pub(super) domain: ProtectionDomain,
    /// Frames that go round without touching their pool's lock.
    spare: Vec<Buffer>,
    frames: Class,
    /// By the logarithm of their size.
    large: [Class; MAX_LEN.ilog2() as usize + 1],
}

impl Buffers {
    pub(super) fn new(domain: ProtectionDomain) -> Self {
        Self { domain, spare: Vec::new(), frames: Class::default(), large: Default::default() }
    }

    /// A buffer for a frame, with any view.
    #[inline]
    pub(super) fn frame(&mut self) -> Result<Buffer> {
        match self.spare.pop() {
            Some(frame) => Ok(frame),
            None => self.frames.take(&self.domain, FRAME_LEN),
        }
    }

    /// Takes back what [`frame`](Self::frame) gave.
    #[inline]
    pub(super) fn recycle(&mut self, frame: Buffer) {
        self.spare.push(frame);
    }

    /// A buffer with `len` bytes in view.
    pub(super) fn take(&mut self, len: usize) -> Result<Buffer> {
        let mut buffer = if len <= FRAME_LEN {
            self.frame()?
        } else if len <= MAX_LEN {
            let capacity = len.next_power_of_two();
            self.large[capacity.ilog2() as usize].take(&self.domain, capacity)?
        } else {
            return Err(invalid(format!("{len} bytes are more than a message's 1 GiB")));
        };
        buffer.set_view(..len)?;
        Ok(buffer)
    }

    pub(super) fn copy_of(&mut self, bytes: &[u8]) -> Result<Buffer> {
        let mut buffer = self.take(bytes.len())?;
        buffer.copy_from_slice(bytes);
        Ok(buffer)
    }

    /// Frees the sizes that nobody has asked for since the last call.
    pub(super) fn trim(&mut self) {
        if !self.frames.wanted && self.frames.pools.len() > 1 {
            self.spare.clear();
        }
        self.large.iter_mut().chain([&mut self.frames]).for_each(Class::trim);
    }
}
