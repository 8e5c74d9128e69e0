use std::sync::{Arc, Mutex};

use super::Buffer;
use super::private::check_buffer_len;
use super::region::Region;
use super::segment::{Handle, Kind, Segment};
use crate::os::lock;
use crate::{Error, ProtectionDomain, RegionBuilder, Result};

/// Buffers of one size, in one region. A buffer that is dropped, on any thread, comes back.
///
/// Made by [`RegionBuilder::pool`]. Clones share the pool. Taking and dropping lock briefly and
/// allocate nothing; a hot loop can avoid even that by posting the buffers that it gets back.
#[derive(Clone)]
pub struct BufferPool(Arc<Shelf>);

pub(super) struct Shelf {
    #[expect(clippy::vec_box, reason = "a buffer is its box, and keeps it")]
    free: Mutex<Vec<Box<Segment>>>,
    region: Arc<Region>,
    buffer_len: usize,
}

impl Shelf {
    pub(super) fn put(&self, segment: Box<Segment>) {
        match self.free.try_lock() {
            Ok(mut free) => free.push(segment),
            Err(_) => self.put_contended(segment),
        }
    }

    /// In a forked child, the thread that holds the lock may not exist.
    #[cold]
    fn put_contended(&self, segment: Box<Segment>) {
        if !self.region.first.domain.context().is_inherited() {
            lock(&self.free).push(segment);
        }
    }
}

impl BufferPool {
    pub(super) fn new(
        builder: &RegionBuilder,
        count: usize,
        len: usize,
        alignment: usize,
    ) -> Result<Self> {
        require!(alignment.is_power_of_two(), "the alignment {alignment} is not a power of two");
        require!(len > 0, "a pool's buffers need at least one byte");
        check_buffer_len(len)?;
        let stride = len.next_multiple_of(alignment);
        let slack = alignment.saturating_sub(rustix::param::page_size());
        let total = stride.checked_mul(count).and_then(|total| total.checked_add(slack));
        let total = total
            .ok_or_else(|| Error::invalid(format!("{count} buffers of {stride} bytes overflow")))?;
        let region = builder.allocate(total)?.0;

        let first = region.backing.start().addr().wrapping_neg() % alignment;
        let free = Mutex::new(Vec::with_capacity(count));
        let pool = Self(Arc::new(Shelf { free, region, buffer_len: len }));
        for start in (0..count).rev().map(|index| first + index * stride) {
            // SAFETY: the region is new and private, and the ranges lie apart within it.
            drop(pool.claim(unsafe { Buffer::new(&pool.0.region, start..start + len) }.0));
        }
        Ok(pool)
    }

    /// Takes a buffer, with all of it in view, unless all are in use. It holds what its last user
    /// left in it.
    #[inline]
    pub fn take(&self) -> Option<Buffer> {
        let segment = lock(&self.0.free).pop()?;
        Some(self.claim(Handle::new(segment)))
    }

    /// Only a buffer that is out holds the shelf, or the two would keep each other alive.
    #[inline]
    fn claim(&self, mut handle: Handle) -> Buffer {
        handle.view = handle.room();
        if let Kind::Unique { home, .. } = &mut handle.kind {
            *home = Some(self.0.clone());
        }
        Buffer(handle)
    }

    getters! { this:
        /// How many buffers can be taken now.
        available: usize = lock(&this.0.free).len();
        /// The capacity of each buffer.
        buffer_len: usize = this.0.buffer_len;
    }

    /// Registers the pool in another domain, on any device.
    ///
    /// # Errors
    ///
    /// Fails if that device cannot register it.
    pub fn register_in(&self, domain: &ProtectionDomain) -> Result<()> {
        self.0.region.register_in(domain)
    }
}

debug_as!(BufferPool, this { available: this.available(), buffer_len: this.buffer_len() });
