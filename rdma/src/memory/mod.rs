//! Registered memory.
//!
//! *Private* memory is written only by its owner, or by the adapter while a queue owns it, so it
//! can be a slice. *Opaque* memory may be written by something else at any time, so it never is.

mod backing;
mod bindings;
mod buffer;
mod builder;
#[cfg(any(feature = "cuda", feature = "rocm"))]
mod gpu;
mod opaque;
mod pool;
mod private;
mod region;
mod remote;
mod segment;
mod shared;
mod slice;
#[cfg(feature = "zerocopy")]
mod typed;
mod window;

use std::ops::{Bound, Range, RangeBounds};

pub use buffer::Buffer;
pub use builder::RegionBuilder;
pub use opaque::{Export, OpaqueRegion};
pub use pool::BufferPool;
pub use private::MemoryRegion;
pub(crate) use region::Registration;
pub use remote::{Access, RemoteRegion};
pub(crate) use segment::{MAX_MESSAGE_LEN, PLAIN_MESSAGE_LEN};
pub use segment::{Memory, Target};
pub use shared::SharedBuffer;
pub use slice::OpaqueSlice;
pub use window::MemoryWindow;
pub(crate) use window::{QueuedBind, Window};

use crate::{Error, Result};

/// Resolves a range, which must lie within `len` bytes.
#[inline]
fn within(range: impl RangeBounds<usize>, len: usize) -> Result<Range<usize>> {
    let start = match range.start_bound() {
        Bound::Included(&start) => Some(start),
        Bound::Excluded(start) => start.checked_add(1),
        Bound::Unbounded => Some(0),
    };
    let end = match range.end_bound() {
        Bound::Included(end) => end.checked_add(1),
        Bound::Excluded(&end) => Some(end),
        Bound::Unbounded => Some(len),
    };
    match (start, end) {
        (Some(start), Some(end)) if start <= end && end <= len => Ok(start..end),
        _ => Err(out_of_range(start.unwrap_or(usize::MAX), end.unwrap_or(usize::MAX), len)),
    }
}

#[cold]
fn out_of_range(start: usize, end: usize, len: usize) -> Error {
    Error::invalid(format!("the range {start}..{end} does not lie within {len} bytes"))
}
