//! The messages that the program has yet to take, still in the form that they arrived in.

use std::collections::VecDeque;
use std::io::Read;

use super::Carrier;
use crate::transport::message::{Buf, Message, SHORT_LEN};
use crate::transport::wire::{Content, FRAME_LEN, Record};

/// A shorter frame is copied behind the one before, or tiny messages would each pin a buffer.
const KEEP_FROM: usize = FRAME_LEN / 4;

#[derive(Default)]
pub struct Inbox {
    /// From the offset beside it, each holds message records that have been checked, and nothing else.
    frames: VecDeque<(Buf, usize)>,
    /// The payloads of the first so many requests to send in `frames`.
    payloads: VecDeque<Buf>,
    /// Likewise for the messages that are only begun there.
    assembled: VecDeque<Buf>,
    /// The bytes of those among them that are too short to keep a buffer.
    short: VecDeque<u8>,
    /// How many records there are.
    pub messages: usize,
}

impl Inbox {
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.frames.is_empty()
    }

    pub fn buffers(&self) -> impl Iterator<Item = &Buf> {
        self.frames.iter().map(|(frame, _)| frame).chain(&self.payloads).chain(&self.assembled)
    }

    pub fn memory(&self) -> usize {
        self.buffers().map(Buf::capacity).sum::<usize>() + self.short.capacity()
    }

    /// Takes in a frame that has only messages from `start` on.
    #[inline(always)]
    pub fn push_frame(&mut self, frame: Buf, start: usize, carrier: &mut impl Carrier) {
        if self.is_empty() || frame.len() - start >= KEEP_FROM {
            return self.frames.push_back((frame, start));
        }
        if !self.append(&frame[start..]) {
            // A frame is worth keeping for the room that it has left.
            if start < KEEP_FROM {
                return self.frames.push_back((frame, start));
            }
            self.push_records(&frame[start..], carrier);
        }
        carrier.recycle(frame);
    }

    /// Takes in message records that others follow in their frame.
    pub fn push_records(&mut self, records: &[u8], carrier: &mut impl Carrier) {
        if !records.is_empty() && !self.append(records) {
            let mut frame = Buf::new(records.len(), carrier);
            frame.copy_from_slice(records);
            self.frames.push_back((frame, 0));
        }
    }

    fn append(&mut self, records: &[u8]) -> bool {
        let Some((last, _)) = self.frames.back_mut() else { return false };
        last.len() + records.len() <= FRAME_LEN && last.extend(records)
    }

    pub fn push_payload(&mut self, payload: Buf) {
        self.payloads.push_back(payload);
    }

    pub fn push_assembled(&mut self, message: Buf, carrier: &mut impl Carrier) {
        if message.len() >= KEEP_FROM {
            return self.assembled.push_back(message);
        }
        self.short.extend(&message[..]);
        carrier.recycle(message);
    }

    #[inline(never)]
    fn pop_assembled(&mut self, len: usize, carrier: &mut impl Carrier) -> Option<Buf> {
        if len >= KEEP_FROM {
            return self.assembled.pop_front();
        }
        let mut message = (!self.short.is_empty()).then(|| Buf::new(len, carrier))?;
        self.short.read_exact(&mut message).ok()?;
        if self.short.is_empty() {
            self.short.shrink_to(FRAME_LEN);
        }
        Some(message)
    }

    /// Whether [`pop`](Self::pop) would give a message.
    #[inline]
    pub fn has_next(&self) -> bool {
        let Some((frame, start)) = self.frames.front() else { return false };
        match Record::parse(&frame[*start..]) {
            Ok((Record::Data(_, Content::Rendezvous(_)), _)) => !self.payloads.is_empty(),
            Ok((Record::Data(_, Content::Begun { .. }), _)) => {
                !(self.assembled.is_empty() && self.short.is_empty())
            }
            _ => true,
        }
    }

    /// The next message and its cost, unless it has not arrived.
    #[inline(always)]
    pub fn pop(&mut self, carrier: &mut impl Carrier) -> Option<(Message, u32)> {
        let (frame, start) = self.frames.front_mut()?;
        let Ok((Record::Data(_, content), rest)) = Record::parse(&frame[*start..]) else {
            return None;
        };
        let (cost, is_last, end) = (content.cost(), rest.is_empty(), frame.len() - rest.len());
        let message = match content {
            // The frame itself becomes the message that it ends in.
            Content::Here(bytes) if is_last && bytes.len() > SHORT_LEN => {
                let view = end - bytes.len()..end;
                let (mut frame, _) = self.frames.pop_front()?;
                frame.set_view(view);
                self.messages -= 1;
                return Some((Message::in_buffer(frame), cost));
            }
            Content::Here(bytes) => {
                Message::copy_from_front(&frame[end - bytes.len()..], bytes.len(), carrier)
            }
            Content::Rendezvous(_) => Message::in_buffer(self.payloads.pop_front()?),
            Content::Begun { len, .. } => {
                Message::in_buffer(self.pop_assembled(len as usize, carrier)?)
            }
        };
        self.messages -= 1;
        self.frames.front_mut()?.1 = end;
        if is_last && let Some((frame, _)) = self.frames.pop_front() {
            carrier.recycle(frame);
        }
        Some((message, cost))
    }
}
