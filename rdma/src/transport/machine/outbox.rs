//! Records that have been admitted and are not yet with the adapter.

use std::collections::VecDeque;

use super::Carrier;
use crate::transport::message::Buf;
use crate::transport::wire::{FRAME_LEN, HEADER_LEN, Record};

#[derive(Default)]
pub struct Outbox {
    /// Frames that take no more records. Headers are written as they leave.
    sealed: VecDeque<Buf>,
    /// The frame being filled, all in view, and how far it is.
    open: Option<Buf>,
    filled: usize,
    /// How many records were queued since the last frame left.
    pub batched: u32,
    /// How many frames have left.
    pub sent: u64,
}

impl Outbox {
    #[inline]
    pub fn frames(&self) -> usize {
        self.sealed.len() + usize::from(self.open.is_some())
    }

    /// The bytes in those frames.
    pub fn len(&self) -> usize {
        self.filled + self.sealed.iter().map(|frame| frame.len()).sum::<usize>()
    }

    /// Whether a frame is too full to be worth holding for more.
    #[inline]
    pub fn has_ripe_frame(&self) -> bool {
        !self.sealed.is_empty() || self.filled > FRAME_LEN / 2
    }

    #[inline(always)]
    pub fn push(&mut self, record: Record<'_>, carrier: &mut impl Carrier) {
        let len = record.len();
        let frame = match &mut self.open {
            Some(frame) if self.filled + len <= FRAME_LEN => frame,
            _ => {
                self.seal();
                self.filled = HEADER_LEN;
                self.open.insert(Buf::new(FRAME_LEN, carrier))
            }
        };
        record.emit(&mut frame[self.filled..self.filled + len]);
        self.filled += len;
        self.batched = self.batched.wrapping_add(1);
    }

    fn seal(&mut self) {
        if let Some(mut frame) = self.open.take() {
            frame.truncate(std::mem::take(&mut self.filled));
            self.sealed.push_back(frame);
        }
    }

    pub fn pop_frame(&mut self) -> Option<Buf> {
        if self.sealed.is_empty() {
            self.seal();
        }
        self.batched = 0;
        self.sealed.pop_front()
    }

    /// Undoes [`pop_frame`](Self::pop_frame).
    pub fn put_back(&mut self, frame: Buf) {
        self.sealed.push_front(frame);
    }
}
