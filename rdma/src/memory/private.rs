use std::ops::{Deref, DerefMut};
use std::slice;
use std::sync::Arc;

use super::MAX_MESSAGE_LEN;
use super::region::{Region, region_methods};
use crate::{Buffer, Error, ErrorKind, Refused, Result};

/// Registered memory that no peer can write, whole and in one hand. It derefs to `[u8]`.
///
/// To be posted it becomes one or many [`Buffer`]s, which keep it alive.
pub struct MemoryRegion(pub(super) Arc<Region>);

impl MemoryRegion {
    region_methods!();

    /// Turns the whole region into one buffer.
    ///
    /// # Errors
    ///
    /// Fails for more than 2 GiB, which no message can carry.
    pub fn into_buffer(self) -> Result<Buffer, Refused<Self>> {
        match check_buffer_len(self.len()) {
            // SAFETY: `self` was the only way to the region, and is consumed.
            Ok(()) => Ok(unsafe { Buffer::new(&self.0, 0..self.len()) }),
            Err(error) => Err(Refused::new(error, self)),
        }
    }

    /// Cuts the region into buffers of `len` bytes, in order. The last may be shorter.
    ///
    /// # Errors
    ///
    /// Fails if `len` is zero or more than 2 GiB.
    pub fn into_buffers(self, len: usize) -> Result<Vec<Buffer>, Refused<Self>> {
        let zero = || Error::invalid("cannot cut a region into buffers of no bytes");
        if let Err(error) = if len == 0 { Err(zero()) } else { check_buffer_len(len) } {
            return Err(Refused::new(error, self));
        }
        let ranges = (0..self.len()).step_by(len).map(|start| start..self.len().min(start + len));
        // SAFETY: `self` was the only way to the region, and the ranges do not overlap.
        Ok(ranges.map(|range| unsafe { Buffer::new(&self.0, range) }).collect())
    }

    /// Deregisters the memory and returns it. Only memory that was
    /// [adopted](crate::RegionBuilder::adopt) comes back without a copy.
    pub fn into_vec(self) -> Vec<u8> {
        let mut backing = self.0.backing.clone();
        drop(self);
        // A registration that could not be ended still holds the backing.
        Arc::get_mut(&mut backing).and_then(|backing| backing.take_vec()).unwrap_or_else(|| {
            // SAFETY: the memory is private, and nothing else leads to it.
            unsafe { slice::from_raw_parts(backing.start(), backing.len) }.to_vec()
        })
    }
}

#[inline]
pub(super) fn check_buffer_len(len: usize) -> Result<()> {
    require!(
        len <= MAX_MESSAGE_LEN,
        "{len} bytes are more than the 2 GiB that a message can carry"
    );
    Ok(())
}

impl TryFrom<Buffer> for MemoryRegion {
    type Error = Refused<Buffer>;

    /// Gets the whole region back from its last buffer.
    fn try_from(mut buffer: Buffer) -> Result<Self, Self::Error> {
        if Arc::get_mut(&mut buffer.0.region).is_some() {
            return Ok(Self(buffer.0.region.clone()));
        }
        let message = "other buffers of the region, or its pool, are still alive";
        Err(Refused::new(Error::new(ErrorKind::InUse, message), buffer))
    }
}

impl Deref for MemoryRegion {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: the memory is initialized and private, and no buffer of it exists.
        unsafe { slice::from_raw_parts(self.0.backing.start(), self.0.backing.len) }
    }
}

impl DerefMut for MemoryRegion {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `deref`, and `self` is the only way to it.
        unsafe { slice::from_raw_parts_mut(self.0.backing.start(), self.0.backing.len) }
    }
}

debug_as!(MemoryRegion, this { len: this.len() });
