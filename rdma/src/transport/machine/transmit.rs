//! Frames and receives, on their way to the carrier.

use super::life::{Close, State};
use super::{Carrier, Event, MIN_CREDITS, Machine, Probe, Receive};
use crate::Result;
use crate::transport::message::Buf;
use crate::transport::wire::{HEADER_LEN, Record};

/// The longest frame that is built on the stack.
const INLINE_LEN: usize = 64;
/// So many records go out one by one before a sender can count as ahead.
const BURST: u8 = 2;
/// The most unsignalled frames in a row.
const SIGNAL_INTERVAL: usize = 16;
/// While records are being batched, the adapter is asked after so many whether it has caught up.
const RECORDS_PER_POLL: u32 = 32;

/// What decides when frames leave, and which are signalled.
#[derive(Default)]
pub struct Pacing {
    /// Records sent since the program last let the endpoint make progress, up to 255.
    burst: u8,
    /// Signalled frames in flight, and unsignalled ones since the last.
    pub unconfirmed: u32,
    unsignalled: usize,
    /// Whether to use up the peer's surplus credits.
    pub shedding: bool,
}

/// Where a frame of at most one record is built.
pub enum Room {
    Inline,
    In(Buf),
}

impl<R> Machine<R> {
    /// Whether the program sends faster than the adapter confirms, so that batching costs no time.
    #[inline]
    fn is_ahead(&self) -> bool {
        self.pacing.burst >= BURST && self.pacing.unconfirmed > 0
    }

    /// Whether a program that only sends should look for completions now, so that records wait only
    /// while it is ahead.
    #[inline(always)]
    pub fn should_poll(&self) -> bool {
        let queues = self.is_ahead() || self.outbox.frames() > 0;
        (queues && self.outbox.batched.is_multiple_of(RECORDS_PER_POLL))
            || self.rendezvous.unsent() > 0
    }

    /// Whether a frame could be posted now, with nothing to overtake.
    #[inline]
    pub(super) fn is_clear(&self, carrier: &impl Carrier) -> bool {
        self.outbox.frames() == 0
            && self.rendezvous.next_cleared().is_none()
            && self.credit.can_send()
            && carrier.send_room() > 0
    }

    #[inline]
    pub(super) fn has_unsent(&self) -> bool {
        self.outbox.frames() > 0 || self.rendezvous.unsent() > 0
    }

    /// How many queued frames and how many payloads have been posted, and then how many will have been
    /// once all that is admitted now has gone.
    #[cfg(feature = "tokio")]
    pub fn posted_and_admitted(&self) -> [[u64; 2]; 2] {
        let (frames, payloads) = (self.outbox.sent, self.rendezvous.sent);
        let unsent = (self.outbox.frames() as u64, self.rendezvous.unsent() as u64);
        [[frames, payloads], [frames + unsent.0, payloads + unsent.1]]
    }

    #[inline]
    pub(super) fn has_backlog(&self) -> bool {
        self.has_unsent()
            || self.rendezvous.needs_receives()
            || self.credit.update_is_due()
            || self.transfers.running() > 0
            || self.shutdown.ours != Close::Open
            || self.pacing.shedding
    }

    /// Sends a record of the program's, or queues it.
    #[inline(always)]
    pub(super) fn put(&mut self, record: Record<'_>, carrier: &mut impl Carrier<Regions = R>) {
        carrier.report(Event::Deferred);
        let ahead = self.is_ahead();
        if !ahead && fits_inline(Some(record), carrier) && self.is_clear(carrier) {
            let (mut bytes, len) = ([0; INLINE_LEN], frame_len(Some(record)));
            self.fill_frame(&mut bytes[..len], Some(record), false);
            let posted = carrier.post_inline(&bytes[..len], self.signal(self.pacing.burst > 0));
            self.check_post(posted, carrier);
        } else {
            self.outbox.push(record, carrier);
            if !ahead || self.outbox.has_ripe_frame() {
                self.transmit(carrier);
            }
        }
        self.pacing.burst = self.pacing.burst.saturating_add(1);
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
        let mut posted = self.post_credits(carrier);
        if posted.is_ok() && self.has_backlog() {
            posted = self.post_backlog(carrier);
        }
        self.check_post(posted, carrier);
    }

    #[inline(never)]
    fn post_backlog(&mut self, carrier: &mut impl Carrier<Regions = R>) -> Result<()> {
        let sent = (self.outbox.sent, self.rendezvous.sent);
        self.stage_frames(carrier)?;
        if self.transfers.running() > 0 {
            self.advance_transfers(carrier)?;
        }
        self.advance_close(carrier)?;
        if sent != (self.outbox.sent, self.rendezvous.sent) {
            carrier.report(Event::Ready);
        }
        carrier.submit()
    }

    #[inline]
    fn post_credits(&mut self, carrier: &mut impl Carrier) -> Result<()> {
        for _ in 0..usize::from(self.credit.shortfall()).min(carrier.receive_room()) {
            match carrier.allocate_frame() {
                Ok(frame) => self.post_credit(frame, carrier)?,
                Err(shortage) => {
                    // More than the fewest credits only add speed, and are not worth a wait.
                    self.release_credits(carrier);
                    if self.credit.shortfall() > 0 {
                        self.stall_for_memory(shortage, carrier);
                    }
                    break;
                }
            }
        }
        Ok(())
    }

    #[inline]
    pub(super) fn post_credit(&mut self, frame: Buf, carrier: &mut impl Carrier) -> Result<()> {
        carrier.post_receive(frame, Receive::Frame).map(|()| self.credit.note_posted())
    }

    pub(super) fn stage_frames(&mut self, carrier: &mut impl Carrier) -> Result<()> {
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
            let needed =
                filler || (self.credit.update_is_due() && !self.shutdown.peer_has_closed());
            if !self.credit.can_send() {
                if self.outbox.frames() > 0 {
                    self.stall_for_credit("the peer has no receive posted", carrier);
                }
                break;
            }
            let holding = self.is_ahead() && !self.outbox.has_ripe_frame();
            if self.outbox.frames() > 0 && (needed || !holding) {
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
            carrier.stage_inline(&frame, self.signal(self.pacing.burst > 0))?;
            carrier.recycle(frame);
        } else {
            self.signal(true);
            carrier.stage_frame(frame)?;
        }
        Ok(true)
    }

    /// Finds room for a frame, unless it must wait for memory.
    pub(super) fn room_for(
        &mut self,
        record: Option<Record<'_>>,
        carrier: &mut impl Carrier,
    ) -> Option<Room> {
        match fits_inline(record, carrier) {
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
            self.signal(true);
            return carrier.stage_frame(frame);
        }
        let (mut bytes, len) = ([0; INLINE_LEN], frame_len(record));
        self.fill_frame(&mut bytes[..len], record, filler);
        carrier.stage_inline(&bytes[..len], self.signal(self.pacing.burst > 0 && !filler))
    }

    /// Spends a credit on the frame, and writes its header, and the record if there is one.
    #[inline(always)]
    fn fill_frame(&mut self, frame: &mut [u8], record: Option<Record<'_>>, filler: bool) {
        frame[..HEADER_LEN].copy_from_slice(&self.credit.stamp(filler).to_bytes());
        if let Some(record) = record {
            record.emit(&mut frame[HEADER_LEN..]);
        }
    }

    /// Decides whether a frame is signalled. From the second of a burst on they are `wanted` so: the
    /// completion tells when the adapter has caught up.
    #[inline(always)]
    fn signal(&mut self, wanted: bool) -> bool {
        let pacing = &mut self.pacing;
        pacing.unsignalled += 1;
        let signalled = wanted || pacing.unsignalled >= SIGNAL_INTERVAL.min(self.config.depth / 4);
        if signalled {
            (pacing.unsignalled, pacing.unconfirmed) = (0, pacing.unconfirmed + 1);
        }
        signalled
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
fn fits_inline(record: Option<Record<'_>>, carrier: &impl Carrier) -> bool {
    frame_len(record) <= INLINE_LEN && frame_len(record) <= carrier.max_inline()
}
