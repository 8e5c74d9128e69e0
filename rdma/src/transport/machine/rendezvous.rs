//! Long payloads: a request to send, a receive posted for it, a clear to send, and a plain SEND.
//!
//! While a lone one waits for its clear to send, its tail goes ahead in frames.

use std::collections::VecDeque;

use super::transmit::Room;
use super::{Carrier, Event, Machine, Payload, Receive};
use crate::Result;
use crate::transport::errors::violation;
use crate::transport::message::{Buf, Message};
use crate::transport::wire::{HEADER_LEN, PACKED_LEN, Purpose, Record, WORD};

/// Receives for payloads are posted up to this many bytes ahead, but for four at least.
const POSTED_LEN: usize = 1 << 20;
/// The peer must use up every credit before it sends the payloads, so it needs some behind them.
const CREDITS_BEHIND: usize = 2;
/// About what a link carries in a round trip.
const TAIL_FRAMES: usize = 3;

#[derive(Default)]
pub struct Rendezvous {
    /// Ours that are not yet posted, in order.
    outgoing: VecDeque<Payload>,
    /// For the first so many of those, the number of the frame that each must follow.
    cleared: VecDeque<u16>,
    /// How many of ours have been posted.
    pub sent: u64,
    /// The bytes of ours that the adapter has.
    sending_len: usize,
    /// The peer's, with their lengths and tails. The first `posted` have receives.
    incoming: VecDeque<(Purpose, u32, Option<Buf>)>,
    posted: usize,
    posted_len: usize,
}

impl Rendezvous {
    pub fn push(&mut self, payload: Payload) {
        self.outgoing.push_back(payload);
    }

    pub fn expect(&mut self, purpose: Purpose, len: u32) {
        self.incoming.push_back((purpose, len, None));
    }

    pub fn take_tail(&mut self, tail: Buf) -> Result<()> {
        match self.incoming.back_mut() {
            Some((_, len, place @ None)) if tail.len() < *len as usize => *place = Some(tail),
            _ => return Err(violation("sent a tail that belongs to no payload")),
        }
        Ok(())
    }

    /// Moves the copies that are not yet cleared to the heap. Returns whether there were any.
    fn unregister(&mut self) -> bool {
        let mut any = false;
        for payload in self.outgoing.iter_mut().skip(self.cleared.len()) {
            if let Payload::Copied(buffer @ Buf::Registered(_)) = payload {
                (*buffer, any) = (Buf::heap(buffer.to_vec()), true);
            }
        }
        any
    }

    pub fn last_is_on_heap(&self) -> bool {
        matches!(self.outgoing.back(), Some(Payload::Copied(Buf::Heap(_))))
    }

    pub fn drop_unsent(&mut self) {
        (self.outgoing, self.cleared) = Default::default();
    }

    #[inline]
    pub fn unsent(&self) -> usize {
        self.outgoing.len()
    }

    pub fn unsent_len(&self) -> usize {
        self.outgoing.iter().map(Payload::len).sum()
    }

    pub fn sending_len(&self) -> usize {
        self.sending_len
    }

    pub fn posted_len(&self) -> usize {
        self.posted_len
    }

    /// The number of the frame that the next payload must follow, if it is cleared.
    #[inline]
    pub fn next_cleared(&self) -> Option<u16> {
        self.cleared.front().copied()
    }

    #[inline]
    pub fn expects_any(&self) -> bool {
        !self.incoming.is_empty()
    }

    #[inline]
    pub fn needs_receives(&self) -> bool {
        self.incoming.len() > self.posted
    }
}

impl<R> Machine<R> {
    /// Posts the tail of the one payload that waits, straight after its request to send. That takes
    /// credits which would otherwise be used up by fillers.
    pub(super) fn post_tail(&mut self, carrier: &mut impl Carrier) -> Result<()> {
        let spare = usize::from(self.credit.available()).min(carrier.send_room()).saturating_sub(1);
        let frames = (0..spare.min(TAIL_FRAMES)).map_while(|_| carrier.allocate(PACKED_LEN).ok());
        let frames = Vec::from_iter(frames);
        let Some(mut payload) = self.rendezvous.outgoing.pop_back() else { return Ok(()) };
        let each = PACKED_LEN - HEADER_LEN - Record::Tail { len: 0, first: &[] }.len();
        // Only the first record states the length.
        let len = (frames.len() * (each + WORD)).saturating_sub(WORD);
        let mut staged = Ok(());
        payload.cut_tail(len, |tail| {
            let Some((first, rest)) = tail.split_at_checked(each) else { return };
            let first = Record::Tail { len: len as u32, first };
            let records = [first].into_iter().chain(rest.chunks(each + WORD).map(Record::More));
            staged = frames.into_iter().zip(records).try_for_each(|(frame, record)| {
                self.stage_record(Room::In(frame), Some(record), false, carrier)
            });
        });
        self.rendezvous.outgoing.push_back(payload);
        staged.and_then(|()| carrier.submit())
    }

    pub(super) fn on_clear_to_send(&mut self, after: u16, count: u16) -> Result<()> {
        if self.has_failed() {
            return Ok(());
        }
        let (Rendezvous { cleared, outgoing, .. }, used) =
            (&mut self.rendezvous, self.credit.used());
        let earliest = cleared.back().map_or(0, |last| last.wrapping_sub(used));
        if !(earliest..self.credit.available()).contains(&after.wrapping_sub(used))
            || cleared.len() + usize::from(count) > outgoing.len()
        {
            return Err(violation("sent a clear to send that makes no sense"));
        }
        cleared.extend(std::iter::repeat_n(after, count.into()));
        Ok(())
    }

    /// Stages the payload whose turn it is. Returns false if it must wait for memory.
    pub(super) fn stage_payload(&mut self, carrier: &mut impl Carrier) -> Result<bool> {
        if let Some(Payload::Copied(buffer @ Buf::Heap(_))) = self.rendezvous.outgoing.front_mut() {
            if self.stalls.waits_for_memory() {
                return Ok(false);
            }
            let registered = carrier.register(buffer);
            if self.or_stall(registered, carrier).is_none() {
                return Ok(false);
            }
            self.end_memory_stall(carrier);
        }
        self.rendezvous.cleared.pop_front();
        let Some(payload) = self.rendezvous.outgoing.pop_front() else { return Ok(false) };
        self.rendezvous.sent += 1;
        self.rendezvous.sending_len += payload.len();
        carrier.stage_payload(payload).map(|()| true)
    }

    pub fn on_payload_sent(&mut self, len: usize, carrier: &mut impl Carrier) {
        self.rendezvous.sending_len -= len;
        self.keep_alive.note_sent(len);
        self.after_completion(self.config.is_acknowledged, carrier);
    }

    /// A clear to send costs a frame and some fillers, so it waits until it can cover several payloads.
    pub(super) fn should_clear(&self, carrier: &impl Carrier) -> bool {
        let Rendezvous { posted, posted_len, .. } = self.rendezvous;
        self.rendezvous.needs_receives()
            && self.credit.available() > 0
            && !self.stalls.waits_for_memory()
            && carrier.receive_room() > CREDITS_BEHIND
            && (posted <= 2 || (posted_len <= POSTED_LEN / 2 && posted <= self.config.depth / 8))
    }

    /// Posts receives for the next payloads and tells the peer, as far as there is memory.
    pub(super) fn clear_to_send(&mut self, carrier: &mut impl Carrier) -> Result<()> {
        // Once a payload's receive is posted, nothing may keep these from following it.
        let behind = [(); CREDITS_BEHIND].map(|()| self.frame_or_stall(carrier));
        let mut record = Record::ClearToSend { after: self.credit.posted(), count: 0 };
        let room = self.room_for(Some(record), carrier);
        let ([Some(first), Some(second)], Some(room)) = (behind, room) else { return Ok(()) };

        let before = self.rendezvous.posted;
        while let Rendezvous { ref incoming, posted, posted_len, .. } = self.rendezvous
            && let Some(&(_, len, _)) = incoming.get(posted)
            && carrier.receive_room() > CREDITS_BEHIND
            && posted < self.config.depth / 4
            && (posted < 4 || posted_len < POSTED_LEN)
            && let Some(buffer) = self.allocate_payload(len as usize, carrier)
        {
            self.end_memory_stall(carrier);
            carrier.post_receive(buffer, Receive::Payload)?;
            self.rendezvous.posted += 1;
            self.rendezvous.posted_len += len as usize;
        }
        match &mut record {
            Record::ClearToSend { count, .. } if self.rendezvous.posted > before => {
                *count = (self.rendezvous.posted - before) as u16;
            }
            _ => return Ok(()),
        }
        self.post_credit(first, carrier)?;
        self.post_credit(second, carrier)?;
        self.release_credits(carrier);
        self.stage_record(room, Some(record), false, carrier)
    }

    fn allocate_payload(&mut self, len: usize, carrier: &mut impl Carrier) -> Option<Buf> {
        let allocated = carrier.allocate(len).or_else(|shortage| {
            // Each end's payloads may hold the memory that it needs to receive the other's. The end
            // that dialled gives way; if both did, neither could register its own again.
            let dialled = self.peer.is_some_and(|peer| peer.credits > 0);
            if dialled && self.rendezvous.unregister() {
                carrier.allocate(len)
            } else {
                Err(shortage)
            }
        });
        self.or_stall(allocated, carrier)
    }

    /// A payload's receive has completed.
    pub fn on_payload(&mut self, mut payload: Buf, carrier: &mut impl Carrier) {
        if !self.is_discarding()
            && let Some((purpose, len, tail)) = self.rendezvous.incoming.pop_front()
        {
            self.rendezvous.posted -= 1;
            self.rendezvous.posted_len -= len as usize;
            let sent = payload.len() + tail.as_ref().map_or(0, |tail| tail.len());
            if sent != len as usize || tail.is_some_and(|tail| !payload.extend(&tail)) {
                let deed = format!("announced {len} bytes and sent {sent}");
                return self.reject(violation(deed), carrier);
            }
            self.totals.bytes_received += u64::from(len);
            carrier.report(Event::Ready);
            match purpose {
                Purpose::Message => self.inbox.push_payload(payload),
                _ => self.deliver_call(purpose, Message::in_buffer(payload), carrier),
            }
        }
        self.after_completion(true, carrier);
    }
}
