//! The messages that the program has yet to take, still in the form that they arrived in.

use std::collections::VecDeque;

use super::buffers::Buffers;
use super::errors::violation;
use super::message::{Message, SHORT_LEN};
use super::wire::{Content, FRAME_LEN, HEADER_LEN, Record};
use crate::{Buffer, Result};

/// A shorter frame is copied behind the one before, or tiny messages would each pin a buffer.
const KEEP_FROM: usize = FRAME_LEN / 4;

#[derive(Default)]
pub(super) struct Inbox {
    /// Behind its header, each holds message records and nothing else.
    frames: VecDeque<Buffer>,
    /// How many bytes of the first frame's records have been taken.
    taken: usize,
    /// The payloads of the first so many announcements in `frames`.
    landed: VecDeque<Buffer>,
}

impl Inbox {
    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.frames.is_empty()
    }

    /// Takes in a frame of only messages.
    #[inline]
    pub(super) fn push_frame(&mut self, frame: Buffer, buffers: &mut Buffers) {
        if frame.len() < KEEP_FROM && self.append(&frame[HEADER_LEN..]) {
            buffers.recycle(frame);
        } else {
            self.frames.push_back(frame);
        }
    }

    /// Takes in message records from a frame that holds others too.
    pub(super) fn push_records(&mut self, records: &[u8], buffers: &mut Buffers) -> Result<()> {
        if !records.is_empty() && !self.append(records) {
            let mut frame = buffers.take(HEADER_LEN + records.len())?;
            frame[HEADER_LEN..].copy_from_slice(records);
            self.frames.push_back(frame);
        }
        Ok(())
    }

    #[inline]
    fn append(&mut self, records: &[u8]) -> bool {
        self.frames.back_mut().is_some_and(|last| {
            last.len() + records.len() <= FRAME_LEN && last.extend_from_slice(records).is_ok()
        })
    }

    pub(super) fn push_payload(&mut self, payload: Buffer) {
        self.landed.push_back(payload);
    }

    /// The next message and its cost, unless it has not arrived.
    #[inline(always)]
    pub(super) fn pop(&mut self, buffers: &mut Buffers) -> Result<Option<(Message, u32)>> {
        let Some(frame) = self.frames.front() else { return Ok(None) };
        let Ok((Record::Data(_, content), rest)) = Record::parse(&frame[HEADER_LEN + self.taken..])
        else {
            return Err(violation("left something else among its messages"));
        };
        let (cost, left) = (content.cost(), rest.len());
        let message = match content {
            Content::Here(bytes) if left == 0 && bytes.len() > SHORT_LEN => {
                let len = bytes.len();
                return Ok(self.hand_over(len)?.map(|message| (message, cost)));
            }
            Content::Here(bytes) => {
                let start = frame.len() - left - bytes.len();
                Message::copy_from_front(&frame[start..], bytes.len(), buffers)?
            }
            Content::Announced(_) => match self.landed.pop_front() {
                Some(payload) => Message::in_buffer(payload),
                None => return Ok(None),
            },
        };
        self.taken = frame.len() - HEADER_LEN - left;
        if left == 0
            && let Some(frame) = self.frames.pop_front()
        {
            self.taken = 0;
            buffers.recycle(frame);
        }
        Ok(Some((message, cost)))
    }

    /// Makes a message of the first frame itself, which ends in its `len` bytes.
    fn hand_over(&mut self, len: usize) -> Result<Option<Message>> {
        let Some(mut frame) = self.frames.pop_front() else { return Ok(None) };
        self.taken = 0;
        frame.set_view(frame.len() - len..frame.len())?;
        Ok(Some(Message::in_buffer(frame)))
    }
}
