//! What has been admitted and is not yet with the adapter.

use std::collections::VecDeque;

use super::buffers::Buffers;
use super::wire::{FRAME_LEN, HEADER_LEN, Record};
use crate::{Buffer, Memory, Result};

#[derive(Default)]
pub(super) struct Outbox {
    /// Frames that take no more records. Headers are written as they leave.
    sealed: VecDeque<Buffer>,
    /// The frame being filled, all in view, and how far it is.
    open: Option<Buffer>,
    filled: usize,
    /// How many records were queued since the last frame left.
    pub(super) batched: u32,
    /// Announced payloads, in order.
    pub(super) payloads: VecDeque<Memory>,
    /// For the first so many of those, the number of the frame that each must follow.
    pub(super) grants: VecDeque<u16>,
}

impl Outbox {
    #[inline]
    pub(super) fn frames(&self) -> usize {
        self.sealed.len() + usize::from(self.open.is_some())
    }

    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.frames() == 0 && self.payloads.is_empty()
    }

    /// Whether a frame is too full to be worth holding for more.
    #[inline]
    pub(super) fn has_ripe_frame(&self) -> bool {
        !self.sealed.is_empty() || self.filled > FRAME_LEN / 2
    }

    #[inline(always)]
    pub(super) fn push(&mut self, record: Record<'_>, buffers: &mut Buffers) -> Result<()> {
        let len = record.len();
        let frame = match &mut self.open {
            Some(frame) if self.filled + len <= FRAME_LEN => frame,
            _ => {
                let frame = buffers.take(FRAME_LEN)?;
                self.seal();
                self.filled = HEADER_LEN;
                self.open.insert(frame)
            }
        };
        record.emit(&mut frame[self.filled..self.filled + len]);
        self.filled += len;
        self.batched = self.batched.wrapping_add(1);
        Ok(())
    }

    fn seal(&mut self) {
        if let Some(mut frame) = self.open.take() {
            frame.truncate(std::mem::take(&mut self.filled));
            self.sealed.push_back(frame);
        }
    }

    pub(super) fn pop_frame(&mut self) -> Option<Buffer> {
        if self.sealed.is_empty() {
            self.seal();
        }
        self.batched = 0;
        self.sealed.pop_front()
    }
}
