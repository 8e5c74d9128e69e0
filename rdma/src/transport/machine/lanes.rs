//! Lanes: rings in shared memory that carry a busy connection's records past the verbs.
//!
//! The receiver offers one. The sender enters it and leaves it by a record on the queue pair, which
//! keeps the order between the two. The queue pair goes on carrying payloads, transfers and probes,
//! and a frame there wakes an end that has stopped looking at the lane.

use std::mem;

use super::life::Close;
use super::{Carrier, Event, Machine};
use crate::Result;
use crate::transport::errors::violation;
use crate::transport::lane::{Incoming, Item, Outgoing, kind};
use crate::transport::message::{Buf, Message, SHORT_LEN};
use crate::transport::wire::{Content, FRAME_LEN, HEADER_LEN, Purpose, Record};

/// So many frames between two keep-alive checks make a connection busy.
const BUSY_FRAMES: u32 = 64;

bitflags::bitflags! {
    /// What the peer has yet to be told.
    #[derive(Clone, Copy, Default)]
    pub struct Due: u8 {
        /// Items are published, and nobody has made sure that the peer is awake.
        const ANNOUNCEMENT = 1;
        /// Any frame.
        const WAKE = 2;
        const ENTER = 4;
        const LEAVE = 8;
    }
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Room {
    #[default]
    Free,
    /// It is full, and short messages wait in the outbox, where they are packed.
    Packs,
    /// It is full, and messages are held back, since the outbox would only cost them a copy.
    HoldsBack,
}

#[derive(Default)]
pub struct Lanes {
    pub due: Due,
    pub outgoing: Option<Outgoing>,
    pub incoming: Option<Incoming>,
    room: Room,
    /// Lanes that the sender has yet to enter.
    joined: Option<Outgoing>,
    offered: Option<Incoming>,
    /// How many more frames earn the peer an offer, or 0 for none.
    until_offer: u32,
    /// The position of a message that was left in the lane for the program, plus 1.
    sighted: u64,
    /// How far the program may take messages before the next poll. A writer that stays ahead would
    /// otherwise keep it from ever running dry.
    allowed: u64,
    /// The positions at the last keep-alive check, and at the last tick.
    sent_at_check: Option<u64>,
    taken_at_tick: u64,
}

impl Lanes {
    #[inline]
    pub fn holds_back(&self) -> bool {
        self.room == Room::HoldsBack
    }

    #[inline]
    pub fn is_full(&self) -> bool {
        self.room != Room::Free
    }

    /// Whether the peer could still be asleep on something that was sent.
    #[inline]
    pub fn is_unannounced(&self) -> bool {
        self.due.intersects(Due::ANNOUNCEMENT | Due::WAKE)
    }

    #[cfg(feature = "tokio")]
    pub fn has_message(&self) -> bool {
        self.incoming.as_ref().and_then(Incoming::peek).is_some_and(|it| it.kind == kind::MESSAGE)
    }

    /// Stops sending through the lane, or turns its offer down.
    pub fn leave(&mut self) {
        if self.outgoing.take().is_some() | self.joined.take().is_some() {
            (self.due, self.room) = ((self.due - Due::ENTER) | Due::LEAVE, Room::Free);
        }
    }

    pub fn stop_sending(&mut self) {
        self.leave();
        self.due = Due::empty();
    }
}

impl<R> Machine<R> {
    /// Publishes an item, if there is a lane and it has room.
    #[inline(always)]
    fn publish(&mut self, kind: u8, head: &[u8], body: &[u8], carrier: &mut impl Carrier) -> bool {
        let Some(lane) = &mut self.lanes.outgoing else { return false };
        if !lane.is_withdrawn() && lane.put(kind, head, body) {
            self.lanes.due |= Due::ANNOUNCEMENT;
            return true;
        }
        self.note_refused(head.len() + body.len(), carrier);
        false
    }

    #[cold]
    fn note_refused(&mut self, len: usize, carrier: &mut impl Carrier) {
        if self.lanes.outgoing.as_ref().is_some_and(Outgoing::is_withdrawn) {
            self.leave_lane();
            return carrier.report(Event::Urgent);
        }
        self.lanes.room = if len > SHORT_LEN { Room::HoldsBack } else { Room::Packs };
        carrier.report(Event::Lane);
    }

    pub(super) fn leave_lane(&mut self) {
        if let Some(lane) = &self.lanes.outgoing {
            self.credit.take_note(lane.ring.note());
        }
        self.lanes.leave();
    }

    /// Puts a record in the lane, unless there is none, it is full, or others wait before it.
    #[inline(always)]
    pub(super) fn put_in_lane(&mut self, record: Record<'_>, carrier: &mut impl Carrier) -> bool {
        if self.lanes.outgoing.is_none() || !self.outbox.is_empty() {
            return false;
        }
        match record {
            Record::Data(Purpose::Message, Content::Here(bytes)) => {
                self.publish(kind::MESSAGE, &[], bytes, carrier)
            }
            Record::More(bytes) => self.publish(kind::MORE, &[], bytes, carrier),
            _ => {
                let (head, len, body) = record.split();
                self.publish(kind::RECORDS, &head[..len], body, carrier)
            }
        }
    }

    /// Makes sure that the peer sees what is published, which takes a fence.
    #[inline(always)]
    pub(super) fn announce(&mut self) {
        let Lanes { due, outgoing, .. } = &mut self.lanes;
        if due.contains(Due::ANNOUNCEMENT) {
            due.remove(Due::ANNOUNCEMENT);
            if outgoing.as_ref().is_some_and(|lane| lane.ring.must_wake()) {
                due.insert(Due::WAKE);
            }
        }
    }

    /// Moves the outbox's frames into the lane, as far as there is room.
    pub(super) fn fill_lane(&mut self, carrier: &mut impl Carrier) {
        while self.lanes.outgoing.is_some()
            && !self.lanes.is_full()
            && let Some(frame) = self.outbox.pop_frame()
        {
            if self.publish(kind::RECORDS, &[], &frame[HEADER_LEN..], carrier) {
                self.outbox.sent += 1;
                carrier.recycle(frame);
            } else {
                self.outbox.put_back(frame);
            }
        }
        self.announce();
    }

    /// The record that must go on the queue pair before any other.
    #[inline]
    pub(super) fn lane_switch(&self) -> Option<Record<'static>> {
        match self.lanes.due {
            due if due.contains(Due::LEAVE) => Some(Record::LeaveLane),
            due => due.contains(Due::ENTER).then_some(Record::EnterLane),
        }
    }

    /// That record is staged.
    pub(super) fn switch_lane(&mut self, carrier: &mut impl Carrier) {
        let lanes = &mut self.lanes;
        lanes.due -= Due::ENTER | Due::LEAVE;
        (lanes.outgoing, lanes.sent_at_check) = (lanes.joined.take(), None);
        if !self.credit.window_is_open() {
            carrier.report(Event::Lane);
        }
        self.fill_lane(carrier);
    }

    /// A frame has come, perhaps to wake this end.
    #[inline(always)]
    pub(super) fn note_frame(&mut self, carrier: &mut impl Carrier) {
        if self.lanes.until_offer != 0 {
            self.lanes.until_offer -= 1;
            if self.lanes.until_offer == 0 {
                self.offer_lane(carrier);
            }
        }
        if self.lanes.incoming.is_some() || self.lanes.outgoing.is_some() {
            self.watch_lanes(carrier);
        }
    }

    #[inline(never)]
    fn watch_lanes(&mut self, carrier: &mut impl Carrier) {
        self.lanes.incoming.iter().for_each(|lane| lane.ring.wake());
        carrier.report(Event::Lane);
    }

    #[cold]
    fn offer_lane(&mut self, carrier: &mut impl Carrier) {
        if self.is_open_now() {
            self.lanes.offered = carrier.offer_lane().map(Incoming::new);
        }
        if self.lanes.offered.is_some() {
            self.queue_control(Record::OfferLane, carrier);
            carrier.report(Event::Urgent);
        }
    }

    /// Starts to count the peer's frames anew, and leaves a lane that has carried nothing since the
    /// last call.
    pub(super) fn review_lanes(&mut self) {
        let lanes = &mut self.lanes;
        let are_lent = self.config.has_lanes && self.peer.is_some_and(|peer| peer.has_lanes);
        if are_lent && lanes.offered.is_none() && lanes.incoming.is_none() {
            lanes.until_offer = BUSY_FRAMES;
        }
        let sent = lanes.outgoing.as_ref().map(|lane| lane.ring.position());
        if sent.is_some() && mem::replace(&mut lanes.sent_at_check, sent) == sent {
            self.leave_lane();
        }
    }

    pub(super) fn on_lane_offer(&mut self, carrier: &mut impl Carrier) -> Result<()> {
        let lanes = &mut self.lanes;
        if lanes.outgoing.is_some() || lanes.due.intersects(Due::ENTER | Due::LEAVE) {
            return Err(violation("offered a second lane"));
        }
        if self.shutdown.ours < Close::Queued && !self.has_failed() {
            self.lanes.joined = carrier.take_lane().map(Outgoing::new);
            self.lanes.due |= if self.lanes.joined.is_some() { Due::ENTER } else { Due::LEAVE };
        }
        Ok(())
    }

    pub(super) fn on_lane_entered(&mut self, carrier: &mut impl Carrier) -> Result<()> {
        let lane = self.lanes.offered.take();
        let lane = lane.ok_or_else(|| violation("entered a lane that it was not offered"))?;
        (self.lanes.incoming, self.lanes.sighted, self.lanes.allowed) = (Some(lane), 0, 0);
        self.write_note();
        self.watch_lanes(carrier);
        Ok(())
    }

    pub(super) fn on_lane_left(&mut self, carrier: &mut impl Carrier) -> Result<()> {
        self.drain_lane(Incoming::SLOTS, carrier)?;
        if self.lanes.incoming.take().is_some() {
            // It may have missed the last note.
            self.lanes.due |= Due::WAKE;
        }
        self.lanes.offered = None;
        Ok(())
    }

    /// Reports by the lane, if there is one, what the program has taken.
    pub(super) fn write_note(&mut self) {
        let Some(lane) = &self.lanes.incoming else { return };
        lane.ring.set_note(self.credit.make_note());
        if lane.ring.must_wake() {
            self.lanes.due |= Due::WAKE;
        }
    }

    /// Takes a message straight from the lane, if one is next and nothing is wrong with it. Anything
    /// else is left to [`poll_lanes`](Self::poll_lanes).
    #[inline(always)]
    pub(super) fn receive_from_lane(&mut self, carrier: &mut impl Carrier) -> Option<Message> {
        let item = self.lanes.incoming.as_ref()?.peek()?;
        if item.kind != kind::MESSAGE || !self.is_in_order(item.len) {
            return None;
        }
        let lane = self.lanes.incoming.as_mut()?;
        if lane.ring.position() >= self.lanes.allowed {
            carrier.report(Event::Lane);
            return None;
        }
        let message = if item.len <= SHORT_LEN {
            Message::short(lane.short(), item.len)
        } else {
            let mut buffer = Buf::new(item.len, carrier);
            lane.read(item, &mut buffer).then(|| Message::in_buffer(buffer))?
        };
        if lane.release(item) {
            self.lanes.due |= Due::WAKE;
        }
        self.keep_alive.heard = true;
        self.count_message(Content::Here(&message));
        Some(message)
    }

    /// Takes in what has come by the lane, and uses the room that the peer has made. Returns whether
    /// there was any of either.
    ///
    /// Once the program has a message to take, the rest is left until a call finds it still there. A
    /// message that is taken straight from the lane costs one copy.
    pub fn poll_lanes(&mut self, carrier: &mut impl Carrier<Regions = R>) -> bool {
        let mut any = self.take_room();
        for _ in 0..Incoming::SLOTS {
            let Some(lane) = &self.lanes.incoming else { break };
            let Some(item) = lane.peek() else { break };
            any = true;
            let (position, mut count) = (lane.ring.position() + 1, 1);
            if item.kind == kind::MESSAGE || self.inbox.has_next() {
                if mem::replace(&mut self.lanes.sighted, position) != position {
                    break;
                }
                count = Incoming::SLOTS;
            }
            if let Err(error) = self.drain_lane(count, carrier) {
                self.reject(error, carrier);
            }
            if count > 1 {
                break;
            }
        }
        if let Some(lane) = &self.lanes.incoming {
            self.lanes.allowed = lane.ring.position() + Incoming::SLOTS as u64;
        }
        if any {
            carrier.report(Event::Ready);
            self.check_credit_stall(carrier);
            self.after_completion(true, carrier);
        }
        any
    }

    /// Returns whether the peer has made room that this end was waiting for.
    fn take_room(&mut self) -> bool {
        let Some(lane) = &mut self.lanes.outgoing else { return false };
        let has_reopened = self.lanes.room != Room::Free && lane.has_reopened();
        if has_reopened {
            self.lanes.room = Room::Free;
        }
        let is_stalled = !self.credit.window_is_open();
        if is_stalled {
            self.credit.take_note(lane.ring.note());
        }
        if lane.is_withdrawn() {
            self.leave_lane();
            return true;
        }
        has_reopened || (is_stalled && self.credit.window_is_open())
    }

    /// Takes in up to `most` items.
    pub(super) fn drain_lane(&mut self, most: usize, carrier: &mut impl Carrier) -> Result<()> {
        // It is out of its place meanwhile, so a record in it cannot have it drained again.
        let Some(mut lane) = self.lanes.incoming.take() else { return Ok(()) };
        for _ in 0..most {
            let Some(item) = lane.peek() else { break };
            self.take_item(&lane, item, carrier)?;
            if lane.release(item) {
                self.lanes.due |= Due::WAKE;
            }
        }
        self.lanes.incoming = Some(lane);
        Ok(())
    }

    fn take_item(&mut self, lane: &Incoming, item: Item, carrier: &mut impl Carrier) -> Result<()> {
        let read = |into: &mut [u8]| match lane.read(item, into) {
            true => Ok(()),
            false => Err(violation("put an item outside its lane")),
        };
        let lead = match item.kind {
            kind::MORE => return self.take_more(item.len, read, carrier),
            kind::MESSAGE => &Record::message_lead(item.len)[..],
            kind::RECORDS => &[],
            _ => return Err(violation("put an item of an unknown kind in its lane")),
        };
        let start = HEADER_LEN + lead.len();
        if start + item.len > FRAME_LEN {
            return Err(violation("put too long an item in its lane"));
        }
        let mut frame = Buf::new(start + item.len, carrier);
        frame[HEADER_LEN..start].copy_from_slice(lead);
        read(&mut frame[start..])?;
        self.take_records(frame, carrier)
    }

    /// Whether anything has come by the lane since the last call.
    pub fn has_used_lane(&mut self) -> bool {
        let taken = self.lanes.incoming.as_ref().map_or(0, |lane| lane.ring.position());
        mem::replace(&mut self.lanes.taken_at_tick, taken) != taken
    }

    /// Asks the peer for a frame at the next change. Returns false if there already is one, and the
    /// lanes must be polled on.
    pub fn park_lanes(&mut self, carrier: &mut impl Carrier<Regions = R>) -> bool {
        if let Some(lane) = &self.lanes.outgoing
            && (self.lanes.is_full() || !self.credit.window_is_open())
        {
            lane.ring.doze();
            if self.take_room() {
                carrier.report(Event::Ready);
                carrier.report(Event::Urgent);
                return false;
            }
        }
        self.lanes.incoming.as_ref().is_none_or(|lane| lane.ring.doze())
    }

    /// Looks at the lane up to so many times, until it holds something. It does not if the next
    /// message may need a poll.
    #[inline(always)]
    pub fn watch_lane(&mut self, looks: u32, carrier: &mut impl Carrier) {
        if let Some(lane) = &self.lanes.incoming
            && lane.ring.is_empty()
            && self.inbox.is_empty()
            && !self.rendezvous.expects_any()
            && !self.has_backlog()
        {
            // The buffer for a longer message leaves its pool now, while there is nothing else to do.
            if let Ok(frame) = carrier.allocate_frame() {
                carrier.recycle(frame);
            }
            let mut outgoing = self.lanes.outgoing.as_mut();
            outgoing.take_if(|lane| !lane.prepare());
            // An end that waits for an answer is likely to follow it up.
            if lane.watch(looks)
                && let Some(lane) = outgoing
            {
                lane.prefetch_slot();
            }
        }
    }
}
