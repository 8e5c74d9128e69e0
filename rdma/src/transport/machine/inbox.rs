//! The messages that the program has yet to take, still in the form that they arrived in.

use std::collections::VecDeque;

use super::Carrier;
use crate::transport::message::{Buf, Message, SHORT_LEN};
use crate::transport::wire::{Content, FRAME_LEN, HEADER_LEN, Record};

/// A shorter frame is copied behind the one before, or tiny messages would each pin a buffer.
const KEEP_FROM: usize = FRAME_LEN / 4;

#[derive(Default)]
pub struct Inbox {
    /// Behind its header, each holds message records that have been checked, and nothing else.
    frames: VecDeque<Buf>,
    /// How many bytes of the first frame's records have been taken.
    taken: usize,
    /// The payloads of the first so many requests to send in `frames`.
    payloads: VecDeque<Buf>,
    /// How many records there are.
    pub messages: usize,
}

impl Inbox {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.frames.is_empty()
    }

    pub fn memory(&self) -> usize {
        self.frames.iter().chain(&self.payloads).map(Buf::capacity).sum()
    }

    /// Takes in a frame of only messages.
    #[inline]
    pub fn push_frame(&mut self, frame: Buf, carrier: &mut impl Carrier) {
        if frame.len() < KEEP_FROM && self.append(&frame[HEADER_LEN..]) {
            carrier.recycle(frame);
        } else {
            self.frames.push_back(frame);
        }
    }

    /// Takes in message records from a frame that holds others too.
    pub fn push_records(&mut self, records: &[u8], carrier: &mut impl Carrier) {
        if !records.is_empty() && !self.append(records) {
            let mut frame = Buf::new(HEADER_LEN + records.len(), carrier);
            frame[HEADER_LEN..].copy_from_slice(records);
            self.frames.push_back(frame);
        }
    }

    #[inline]
    fn append(&mut self, records: &[u8]) -> bool {
        let has_room = |last: &&mut Buf| last.len() + records.len() <= FRAME_LEN;
        self.frames.back_mut().filter(has_room).is_some_and(|last| last.extend(records))
    }

    pub fn push_payload(&mut self, payload: Buf) {
        self.payloads.push_back(payload);
    }

    /// The first record's content, and the bytes of the frame from its end on.
    #[inline(always)]
    fn first(&self) -> Option<(Content<'_>, &[u8])> {
        match Record::parse(&self.frames.front()?[HEADER_LEN + self.taken..]) {
            Ok((Record::Data(_, content), rest)) => Some((content, rest)),
            _ => None,
        }
    }

    #[cfg(feature = "tokio")]
    pub fn has_next(&self) -> bool {
        !self.payloads.is_empty() || matches!(self.first(), Some((Content::Here(_), _)))
    }

    /// The next message and its cost, unless it has not arrived.
    #[inline(always)]
    pub fn pop(&mut self, carrier: &mut impl Carrier) -> Option<(Message, u32)> {
        let (content, rest) = self.first()?;
        let (frame, cost, left) = (self.frames.front()?, content.cost(), rest.len());
        let end = frame.len() - left;
        let message = match content {
            // The frame itself becomes the message that it ends in.
            Content::Here(bytes) if left == 0 && bytes.len() > SHORT_LEN => {
                let start = end - bytes.len();
                let mut frame = self.frames.pop_front()?;
                frame.set_view(start..end);
                (self.taken, self.messages) = (0, self.messages - 1);
                return Some((Message::in_buffer(frame), cost));
            }
            Content::Here(bytes) => {
                Message::copy_from_front(&frame[end - bytes.len()..], bytes.len(), carrier)
            }
            Content::Rendezvous(_) => Message::in_buffer(self.payloads.pop_front()?),
        };
        (self.taken, self.messages) = (end - HEADER_LEN, self.messages - 1);
        if left == 0
            && let Some(frame) = self.frames.pop_front()
        {
            self.taken = 0;
            carrier.recycle(frame);
        }
        Some((message, cost))
    }
}
