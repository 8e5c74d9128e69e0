//! Records that have been admitted and are not yet with the adapter.

use std::collections::VecDeque;

use super::Carrier;
use crate::transport::message::Buf;
use crate::transport::wire::{FRAME_LEN, HEADER_LEN, PACKED_LEN, Record};

#[derive(Default)]
pub struct Outbox {
    /// Frames that take no more records. Headers are written as they leave.
    sealed: VecDeque<Buf>,
    /// The frame being filled, all in view, and how far it is.
    open: Option<Buf>,
    filled: usize,
    /// How many frames have left.
    pub sent: u64,
}

impl Outbox {
    #[inline]
    pub fn frames(&self) -> usize {
        self.sealed.len() + usize::from(self.open.is_some())
    }

    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.open.is_none() && self.sealed.is_empty()
    }

    /// The bytes in those frames.
    pub fn len(&self) -> usize {
        self.filled + self.sealed.iter().map(|frame| frame.len()).sum::<usize>()
    }

    /// Whether a frame takes no more.
    #[inline]
    pub fn has_ripe_frame(&self) -> bool {
        !self.sealed.is_empty()
    }

    /// How many bytes the `empty` record could take on, to fill the frame that it then goes in.
    #[inline]
    pub fn room_beside(&self, empty: Record<'_>) -> usize {
        match PACKED_LEN.saturating_sub(self.filled.max(HEADER_LEN) + empty.len()) {
            0 => PACKED_LEN - HEADER_LEN - empty.len(),
            room => room,
        }
    }

    /// Whether the record would make no frame end short, or longer than it is filled.
    #[inline(always)]
    pub fn fits(&self, record: Record<'_>) -> bool {
        self.filled.max(HEADER_LEN) + record.len() <= PACKED_LEN
    }

    #[inline(always)]
    pub fn push(&mut self, record: Record<'_>, carrier: &mut impl Carrier) {
        let len = record.len();
        let frame = match &mut self.open {
            Some(frame) if self.filled + len <= PACKED_LEN => frame,
            _ => {
                self.seal();
                self.filled = HEADER_LEN;
                self.open.insert(Buf::new(FRAME_LEN, carrier))
            }
        };
        record.emit(&mut frame[self.filled..self.filled + len]);
        self.filled += len;
        if self.filled >= PACKED_LEN {
            self.seal();
        }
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
        self.sealed.pop_front()
    }

    /// Undoes [`pop_frame`](Self::pop_frame).
    pub fn put_back(&mut self, frame: Buf) {
        self.sealed.push_front(frame);
    }
}
