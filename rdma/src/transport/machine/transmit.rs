//! Frames and receives, on their way to the carrier.

use super::lanes::Due;
use super::life::{Close, State};
use super::{Carrier, Event, MIN_CREDITS, Machine, Probe, Receive};
use crate::Result;
use crate::transport::message::Buf;
use crate::transport::wire::{HEADER_LEN, Record};

/// The longest frame that is built on the stack.
const INLINE_LEN: usize = 64;
/// So many records go out one by one before a sender can count as ahead.
const BURST: u8 = 2;
/// The most unsignalled frames in a row, and the most of them that may hold a buffer meanwhile.
const SIGNAL_INTERVAL: usize = 32;
const UNSIGNALLED_BUFFERS: usize = 4;
/// While records are being batched, the adapter is asked after so many bytes whether it has caught
/// up. Each record counts for some, however short.
const BYTES_PER_POLL: usize = 56 << 10;
const RECORD_WEIGHT: usize = BYTES_PER_POLL / 32;

/// What decides when frames leave, and which are signalled.
pub struct Pacing {
    /// Records sent since the program last let the endpoint make progress, up to 255.
    burst: u8,
    /// The bytes admitted since a sender last asked for a poll.
    unpolled: usize,
    /// Signalled frames in flight, and unsignalled ones since the last.
    pub unconfirmed: u32,
    unsignalled: usize,
    signal_interval: usize,
    /// Whether to use up the peer's surplus credits.
    pub shedding: bool,
}

impl Pacing {
    pub fn new(depth: usize) -> Self {
        let signal_interval = SIGNAL_INTERVAL.min(depth / 4);
        Self {
            burst: 0,
            unpolled: 0,
            unconfirmed: 0,
            unsignalled: 0,
            signal_interval,
            shedding: false,
        }
    }
}

/// Where a frame of at most one record is built.
pub enum Room {
    Inline,
    In(Buf),
}

impl<R> Machine<R> {
    /// Whether the program sends faster than the adapter confirms, so that batching costs no time.
    #[inline]
    pub(super) fn is_ahead(&self) -> bool {
        self.is_in_burst() && self.pacing.unconfirmed > 0
    }

    #[inline]
    pub(super) fn is_in_burst(&self) -> bool {
        self.pacing.burst >= BURST
    }

    /// Whether a program that only sends should look for completions now, so that records wait only
    /// while it is ahead.
    #[inline(always)]
    pub fn should_poll(&mut self) -> bool {
        if self.pacing.unpolled < BYTES_PER_POLL {
            return false;
        }
        self.pacing.unpolled = 0;
        self.pacing.unconfirmed > 0 || !self.outbox.is_empty() || self.rendezvous.unsent() > 0
    }

    #[inline(always)]
    pub(super) fn note_admitted(&mut self, len: usize) {
        self.totals.bytes_sent += len as u64;
        self.pacing.unpolled = self.pacing.unpolled.saturating_add(len.max(RECORD_WEIGHT));
    }

    /// Whether a frame could be posted now, with nothing to overtake.
    #[inline(always)]
    pub(super) fn is_clear(&self, carrier: &impl Carrier) -> bool {
        self.outbox.is_empty()
            && !self.lanes.due.intersects(Due::ENTER | Due::LEAVE)
            && self.rendezvous.next_cleared().is_none()
            && self.credit.can_send()
            && carrier.send_room() > 0
    }

    #[inline(always)]
    pub(super) fn has_unsent(&self) -> bool {
        !self.outbox.is_empty() || self.rendezvous.unsent() > 0 || self.lanes.is_unannounced()
    }

    /// How many queued frames and how many payloads have been posted, and then how many will have been
    /// once all that is admitted now has gone.
    #[cfg(feature = "tokio")]
    pub fn posted_and_admitted(&self) -> [[u64; 2]; 2] {
        let (frames, payloads) = (self.outbox.sent, self.rendezvous.sent);
        let unsent = (self.outbox.frames() as u64, self.rendezvous.unsent() as u64);
        [[frames, payloads], [frames + unsent.0, payloads + unsent.1]]
    }

    /// Whether the peer could sleep through what has been posted to a lane.
    #[cfg(feature = "tokio")]
    pub fn owes_wake(&self) -> bool {
        self.lanes.is_unannounced()
    }

    #[inline(always)]
    pub(super) fn has_backlog(&self) -> bool {
        !self.lanes.due.is_empty()
            || !self.outbox.is_empty()
            || self.rendezvous.unsent() > 0
            || self.rendezvous.needs_receives()
            || self.credit.update_is_due()
            || self.transfers.running() > 0
            || self.shutdown.ours != Close::Open
            || self.pacing.shedding
    }

    /// Sends a record of the program's, or queues it.
    #[inline(always)]
    pub(super) fn put(&mut self, record: Record<'_>, carrier: &mut impl Carrier<Regions = R>) {
        if self.put_in_lane(record, carrier) {
            // Within a burst the fence can wait, as a queued frame would.
            if !self.is_in_burst() {
                self.transmit(carrier);
            }
        } else if self.is_ahead() || !self.post_inline(record, self.pacing.burst > 0, carrier) {
            self.outbox.push(record, carrier);
            self.transmit_if_due(carrier);
        }
        self.extend_burst(carrier);
    }

    #[inline(always)]
    pub(super) fn extend_burst(&mut self, carrier: &mut impl Carrier) {
        carrier.report(Event::Deferred);
        self.pacing.burst = self.pacing.burst.saturating_add(1);
    }

    /// Transmits what was just queued, unless it is better held for more.
    #[inline(always)]
    pub(super) fn transmit_if_due(&mut self, carrier: &mut impl Carrier<Regions = R>) {
        if !self.lanes.is_full() && (!self.is_ahead() || self.outbox.has_ripe_frame()) {
            self.transmit(carrier);
        }
    }

    /// Posts a record as a frame of its own, if it is short enough and would overtake nothing.
    #[inline(always)]
    pub(super) fn post_inline(
        &mut self,
        record: Record<'_>,
        wants_signal: bool,
        carrier: &mut impl Carrier,
    ) -> bool {
        let len = HEADER_LEN + record.len();
        if !fits_inline(len, carrier) || self.lanes.outgoing.is_some() || !self.is_clear(carrier) {
            return false;
        }
        let mut bytes = [0; INLINE_LEN];
        self.fill_frame(&mut bytes[..len], Some(record), false);
        let posted = carrier.post_inline(&bytes[..len], self.signal(wants_signal, 1));
        self.check_post(posted, carrier);
        true
    }

    /// Queues a record of the protocol's own, unless nobody is left to read it.
    pub(super) fn queue_control(&mut self, record: Record<'_>, carrier: &mut impl Carrier) {
        if !self.has_failed() && self.shutdown.ours < Close::Queued {
            self.outbox.push(record, carrier);
        }
    }

    /// Lets the next record go at once.
    #[inline]
    pub fn end_burst(&mut self) {
        self.pacing.burst = 0;
    }

    /// Ends the program's burst, and sends what it left behind.
    #[inline]
    pub fn catch_up(&mut self, carrier: &mut impl Carrier<Regions = R>) {
        self.end_burst();
        self.transmit(carrier);
    }

    /// Posts all that can be posted.
    pub fn transmit(&mut self, carrier: &mut impl Carrier<Regions = R>) {
        if !matches!(self.state, State::Established) {
            return;
        }
        self.announce();
        let refills = self.credit.wants_refill() || self.credit.peer_is_short();
        let mut posted = if refills { self.post_credits(carrier) } else { Ok(()) };
        if posted.is_ok() && self.has_backlog() {
            posted = self.post_backlog(carrier);
        }
        self.check_post(posted, carrier);
    }

    #[inline(never)]
    fn post_backlog(&mut self, carrier: &mut impl Carrier<Regions = R>) -> Result<()> {
        let progress = |it: &Self| (it.outbox.sent, it.rendezvous.sent, it.lanes.is_unannounced());
        let before = progress(self);
        self.stage_frames(carrier)?;
        if self.transfers.running() > 0 {
            self.advance_transfers(carrier)?;
        }
        self.advance_close(carrier)?;
        if progress(self) != before {
            carrier.report(Event::Ready);
        }
        carrier.submit()
    }

    #[inline(never)]
    fn post_credits(&mut self, carrier: &mut impl Carrier) -> Result<()> {
        let wanted = usize::from(self.credit.shortfall()).min(carrier.receive_room());
        let (posted, shortage) = carrier.post_credits(wanted as u16)?;
        (0..posted).for_each(|_| self.credit.note_posted());
        if let Some(shortage) = shortage {
            // More than the fewest credits only add speed, and are not worth a wait.
            self.release_credits(carrier);
            if self.credit.shortfall() > 0 {
                self.stall_for_memory(shortage, carrier);
            }
        }
        Ok(())
    }

    #[inline]
    pub(super) fn post_credit(&mut self, frame: Buf, carrier: &mut impl Carrier) -> Result<()> {
        carrier.post_receive(frame, Receive::Frame).map(|()| self.credit.note_posted())
    }

    pub(super) fn stage_frames(&mut self, carrier: &mut impl Carrier) -> Result<()> {
        self.fill_lane(carrier);
        if self.shutdown.peer_has_closed() {
            self.lanes.due -= Due::WAKE;
        }
        while carrier.send_room() > 0 {
            // The peer's receives are filled in the order that they were posted, so a payload must
            // follow exactly the frame that its clear to send names, with fillers if need be.
            let cleared = self.rendezvous.next_cleared();
            if cleared == Some(self.credit.used()) {
                match self.stage_payload(carrier)? {
                    true => continue,
                    false => break,
                }
            }
            if self.should_clear(carrier) {
                self.clear_to_send(carrier)?;
                continue;
            }
            self.pacing.shedding &= self.credit.available() > MIN_CREDITS;
            let filler = cleared.is_some() || self.pacing.shedding;
            // A peer that has closed may be gone, and has no use for credit.
            let needed = filler
                || self.lanes.due.contains(Due::WAKE)
                || (self.credit.update_is_due() && !self.shutdown.peer_has_closed());
            let has_queued = !self.outbox.is_empty() && self.lanes.outgoing.is_none();
            if !self.credit.can_send() {
                if has_queued {
                    self.stall_for_credit("the peer has no receive posted", carrier);
                }
                break;
            }
            let holding = self.is_ahead() && !self.outbox.has_ripe_frame();
            if let switch @ Some(_) = self.lane_switch() {
                let Some(room) = self.room_for(switch, carrier) else { break };
                self.stage_record(room, switch, false, carrier)?;
                self.switch_lane(carrier);
            } else if has_queued && (needed || !holding) {
                if !self.stage_queued(carrier)? {
                    break;
                }
            } else if needed && let Some(room) = self.room_for(None, carrier) {
                self.stage_record(room, None, filler, carrier)?;
            } else {
                break;
            }
        }
        Ok(())
    }

    /// Stages the first frame of the outbox. Returns false if it must wait for memory.
    fn stage_queued(&mut self, carrier: &mut impl Carrier) -> Result<bool> {
        let Some(mut frame) = self.outbox.pop_frame() else { return Ok(false) };
        let is_inline = frame.len() <= carrier.max_inline();
        if !is_inline && let Err(shortage) = carrier.register(&mut frame) {
            self.outbox.put_back(frame);
            self.stall_for_memory(shortage, carrier);
            return Ok(false);
        }
        self.outbox.sent += 1;
        self.fill_frame(&mut frame, None, false);
        if is_inline {
            carrier.stage_inline(&frame, self.signal(self.pacing.burst > 0, 1))?;
            carrier.recycle(frame);
        } else {
            carrier.stage_frame(frame, self.signal_buffer(self.pacing.burst > 0))?;
        }
        Ok(true)
    }

    /// Finds room for a frame, unless it must wait for memory.
    pub(super) fn room_for(
        &mut self,
        record: Option<Record<'_>>,
        carrier: &mut impl Carrier,
    ) -> Option<Room> {
        match fits_inline(frame_len(record), carrier) {
            true => Some(Room::Inline),
            false => self.or_stall(carrier.allocate(frame_len(record)), carrier).map(Room::In),
        }
    }

    /// Stages a frame past the outbox. There must be a credit for it, and room in the send queue.
    pub(super) fn stage_record(
        &mut self,
        room: Room,
        record: Option<Record<'_>>,
        filler: bool,
        carrier: &mut impl Carrier,
    ) -> Result<()> {
        if let Room::In(mut frame) = room {
            self.fill_frame(&mut frame, record, filler);
            return carrier.stage_frame(frame, self.signal_buffer(false));
        }
        let (mut bytes, len) = ([0; INLINE_LEN], frame_len(record));
        self.fill_frame(&mut bytes[..len], record, filler);
        carrier.stage_inline(&bytes[..len], self.signal(self.pacing.burst > 0 && !filler, 1))
    }

    /// Spends a credit on the frame, and writes its header, and the record if there is one.
    #[inline(always)]
    fn fill_frame(&mut self, frame: &mut [u8], record: Option<Record<'_>>, filler: bool) {
        self.lanes.due.remove(Due::WAKE);
        if let Some(lane) = &self.lanes.incoming {
            // One that fell 4 GiB behind would pass for new.
            lane.ring.set_note(self.credit.make_note());
        }
        frame[..HEADER_LEN].copy_from_slice(&self.credit.stamp(filler).to_bytes());
        if let Some(record) = record {
            record.emit(&mut frame[HEADER_LEN..]);
        }
    }

    /// Decides whether a frame is signalled. From the second of a burst on they are `wanted` so: the
    /// completion tells when the adapter has caught up.
    #[inline(always)]
    fn signal(&mut self, wanted: bool, weight: usize) -> bool {
        let pacing = &mut self.pacing;
        pacing.unsignalled += weight;
        let signalled = wanted || pacing.unsignalled >= pacing.signal_interval;
        if signalled {
            (pacing.unsignalled, pacing.unconfirmed) = (0, pacing.unconfirmed + 1);
        }
        signalled
    }

    /// Likewise for a frame in a buffer, which only a connection that borrows memory may hold on to.
    #[inline]
    fn signal_buffer(&mut self, wanted: bool) -> bool {
        let weight = self.pacing.signal_interval.div_ceil(UNSIGNALLED_BUFFERS);
        self.signal(wanted || self.credit.target == MIN_CREDITS, weight)
    }

    pub(super) fn stage_probe(&mut self, probe: Probe, carrier: &mut impl Carrier) -> Result<()> {
        carrier.stage_probe(probe, self.peer.map(|peer| peer.probe).unwrap_or_default())
    }

    /// Borrows more receives, for a peer that keeps running short of credits.
    #[cold]
    pub(super) fn grow_credits(&mut self, carrier: &mut impl Carrier) {
        let target = self.credit.target;
        let most = (self.config.depth as u16 / 2).saturating_sub(target);
        self.credit.target += carrier.borrow_credits(target.min(most));
    }

    /// Gives back what [`grow_credits`](Self::grow_credits) borrowed.
    pub(super) fn release_credits(&mut self, carrier: &mut impl Carrier) {
        carrier.return_credits(self.credit.target - MIN_CREDITS);
        self.credit.target = MIN_CREDITS;
    }
}

#[inline(always)]
fn frame_len(record: Option<Record<'_>>) -> usize {
    HEADER_LEN + record.map_or(0, Record::len)
}

#[inline(always)]
fn fits_inline(len: usize, carrier: &impl Carrier) -> bool {
    len <= INLINE_LEN && len <= carrier.max_inline()
}
