//! Everything that a connection posts.

use super::super::credit::MIN_SLOTS;
use super::super::errors::lost;
use super::super::wire::{HEADER_LEN, Record};
use super::{Channel, Closing, Common, tag};
use crate::{Buffer, Payload, PostError, QueuePair, Request, Result};

/// The longest frame that is built on the stack.
const INLINE_LEN: usize = 64;
/// So many records go out one by one before a sender can count as ahead.
const BURST: u8 = 2;
/// The most unsignalled frames in a row.
const SIGNAL_INTERVAL: u32 = 16;
/// Receives for payloads are posted up to this many bytes ahead, but for four at least.
const GRANT_LEN: usize = 1 << 20;

impl Channel {
    /// Whether the program sends faster than the adapter confirms, so that batching costs no time.
    #[inline]
    pub(in super::super) fn is_ahead(&self) -> bool {
        self.burst >= BURST && self.unconfirmed > 0
    }

    /// Whether a frame could be posted now, with nothing to overtake.
    #[inline]
    pub(in super::super) fn is_clear(&self) -> bool {
        self.outbox.frames() == 0
            && self.outbox.grants.is_empty()
            && self.credit.can_send()
            && self.pair.as_ref().is_some_and(|pair| pair.send_room() > 0)
    }

    /// Sends a record, or queues it. If this fails, nothing has changed.
    #[inline(always)]
    pub(super) fn put(&mut self, record: Record<'_>, common: &mut Common) -> Result<()> {
        self.defer(common);
        let ahead = self.is_ahead();
        if !ahead && HEADER_LEN + record.len() <= INLINE_LEN && self.is_clear() {
            let posted =
                self.short_frame(Some(record), false, common, |pair, frame| pair.post(frame));
            if let Err(error) = posted {
                self.fail(lost(error), common);
            }
        } else {
            self.outbox.push(record, &mut common.adapters[self.adapter].buffers)?;
            if !ahead || self.outbox.has_ripe_frame() {
                self.transmit(common);
            }
        }
        self.burst = self.burst.saturating_add(1);
        Ok(())
    }

    /// Lets the next record go at once.
    #[inline]
    pub(in super::super) fn end_burst(&mut self) {
        self.burst = 0;
    }

    /// Ends the program's burst, and sends what it left behind.
    #[inline]
    pub(in super::super) fn catch_up(&mut self, common: &mut Common) {
        self.end_burst();
        self.transmit(common);
    }

    /// Whether something should be posted before the program's next turn.
    #[inline]
    pub(super) fn has_pressing_work(&self) -> bool {
        self.credit.peer_is_short_of_slots() || self.has_backlog()
    }

    #[inline]
    fn has_backlog(&self) -> bool {
        !self.outbox.is_empty()
            || self.expected.len() > self.granted
            || self.credit.update_is_due()
            || self.transfers.is_busy()
            || self.closing != Closing::No
            || self.shedding
    }

    /// Posts all that can be posted.
    pub(in super::super) fn transmit(&mut self, common: &mut Common) {
        if self.pair.is_none() {
            return;
        }
        let mut posted = self.post_slots(self.credit.shortfall(), common);
        if posted.is_ok() && self.has_backlog() {
            posted = self.post_backlog(common);
        }
        if let Err(error) = posted {
            self.fail(lost(error), common);
        }
    }

    #[inline(never)]
    fn post_backlog(&mut self, common: &mut Common) -> Result<()> {
        let waiting = (self.outbox.frames(), self.outbox.payloads.len());
        self.stage_frames(common)?;
        if self.transfers.is_busy() {
            self.advance_transfers(common)?;
        }
        self.advance_close(common)?;
        if waiting != (self.outbox.frames(), self.outbox.payloads.len()) {
            self.mark_ready(common);
        }
        self.on_pair(0, QueuePair::submit)
    }

    /// Makes `count` requests, and keeps count of those that the adapter has.
    #[inline(always)]
    pub(super) fn on_pair<T>(
        &mut self,
        count: usize,
        post: impl FnOnce(&mut QueuePair) -> Result<T, PostError>,
    ) -> Result<()> {
        let Some(pair) = &mut self.pair else { return Ok(()) };
        self.outstanding += count;
        post(pair).map(drop).map_err(|error| self.take_back(error))
    }

    #[cold]
    pub(super) fn take_back(&mut self, refusal: PostError) -> crate::Error {
        let error = refusal.error().clone();
        self.outstanding -= refusal.into_refused().len();
        error
    }

    #[inline]
    pub(super) fn send_room(&self) -> usize {
        self.pair.as_ref().map_or(0, QueuePair::send_room)
    }

    #[inline]
    fn receive_room(&self) -> usize {
        self.pair.as_ref().map_or(0, QueuePair::receive_room)
    }

    #[inline]
    fn post_slots(&mut self, count: u16, common: &mut Common) -> Result<()> {
        for _ in 0..usize::from(count).min(self.receive_room()) {
            let frame = common.adapters[self.adapter].buffers.frame()?;
            self.on_pair(1, |pair| pair.post_receive(frame, tag::SLOT))?;
            self.credit.note_posted();
        }
        Ok(())
    }

    pub(super) fn stage_frames(&mut self, common: &mut Common) -> Result<()> {
        while self.send_room() > 0 {
            // The peer's receives are filled in the order that they were posted, so a payload must
            // follow exactly the frame that its grant names, with fillers if need be.
            let next_grant = self.outbox.grants.front().copied();
            if next_grant == Some(self.credit.used()) {
                self.outbox.grants.pop_front();
                let payload = self.outbox.payloads.pop_front().unwrap_or_default();
                self.on_pair(1, |pair| pair.stage(Request::send(payload).tag(tag::PAYLOAD)))?;
                continue;
            }
            if self.credit.available() > 0 && self.should_grant(common) {
                self.grant(common)?;
                continue;
            }
            self.shedding &= self.credit.available() > MIN_SLOTS;
            let filler = next_grant.is_some() || self.shedding;
            let needed = filler || self.credit.update_is_due();
            let holding = self.is_ahead() && !self.outbox.has_ripe_frame();
            if !self.credit.can_send() || (holding && !needed) {
                break;
            }
            match self.outbox.pop_frame() {
                Some(frame) => self.stage_queued(frame, common)?,
                None if needed => self.stage_short(None, filler, common)?,
                None => break,
            }
        }
        Ok(())
    }

    /// A grant costs a frame and some fillers, so it waits until it can cover several payloads.
    fn should_grant(&self, common: &Common) -> bool {
        self.expected.len() > self.granted
            && self.receive_room() > 2
            && (self.granted <= 2
                || (self.granted_len <= GRANT_LEN / 2
                    && self.granted <= common.adapters[self.adapter].depth as usize / 8))
    }

    fn grant(&mut self, common: &mut Common) -> Result<()> {
        let (after, before) = (self.credit.posted(), self.granted);
        while let Some(&(_, len)) = self.expected.get(self.granted)
            && self.receive_room() > 2
            && self.granted < common.adapters[self.adapter].depth as usize / 4
            && (self.granted < 4 || self.granted_len < GRANT_LEN)
        {
            let buffer = common.adapters[self.adapter].buffers.take(len as usize)?;
            self.on_pair(1, |pair| pair.post_receive(buffer, tag::LANDING))?;
            self.granted += 1;
            self.granted_len += len as usize;
        }
        // The peer must use up every slot before the payloads, so it needs some behind them.
        self.post_slots(2, common)?;
        self.shrink(common);
        let count = (self.granted - before) as u16;
        self.stage_short(Some(Record::Grant { after, count }), false, common)
    }

    fn stage_queued(&mut self, mut frame: Buffer, common: &mut Common) -> Result<()> {
        frame[..HEADER_LEN].copy_from_slice(&self.credit.stamp(false).to_bytes());
        if frame.len() > self.max_inline() {
            let request = self.frame_request(frame, true, common);
            return self.on_pair(1, |pair| pair.stage(request));
        }
        let request = self.frame_request(&frame[..], self.burst > 0, common);
        self.on_pair(1, |pair| pair.stage(request))?;
        common.adapters[self.adapter].buffers.recycle(frame);
        Ok(())
    }

    fn stage_short(
        &mut self,
        record: Option<Record<'_>>,
        filler: bool,
        common: &mut Common,
    ) -> Result<()> {
        self.short_frame(record, filler, common, |pair, request| pair.stage(request))
    }

    #[inline(always)]
    fn short_frame<T>(
        &mut self,
        record: Option<Record<'_>>,
        filler: bool,
        common: &mut Common,
        post: impl FnOnce(&mut QueuePair, Request<'_, crate::op::Send>) -> Result<T, PostError>,
    ) -> Result<()> {
        let (mut bytes, len) = ([0; INLINE_LEN], HEADER_LEN + record.map_or(0, Record::len));
        bytes[..HEADER_LEN].copy_from_slice(&self.credit.stamp(filler).to_bytes());
        if let Some(record) = record {
            record.emit(&mut bytes[HEADER_LEN..len]);
        }
        if len > self.max_inline() {
            let request = self.frame_request(
                common.adapters[self.adapter].buffers.copy_of(&bytes[..len])?,
                true,
                common,
            );
            return self.on_pair(1, |pair| pair.stage(request).and_then(|_| pair.submit()));
        }
        // The second of a burst is signalled: its completion tells when the sender has caught up.
        let request = self.frame_request(&bytes[..len], self.burst > 0 && !filler, common);
        self.on_pair(1, |pair| post(pair, request))
    }

    #[inline]
    fn max_inline(&self) -> usize {
        self.pair.as_ref().map_or(0, QueuePair::max_inline)
    }

    #[inline(always)]
    fn frame_request<'a>(
        &mut self,
        frame: impl Into<Payload<'a>>,
        signalled: bool,
        common: &Common,
    ) -> Request<'a, crate::op::Send> {
        self.unsignalled += 1;
        if signalled
            || self.unsignalled >= SIGNAL_INTERVAL.min(common.adapters[self.adapter].depth / 4)
        {
            (self.unsignalled, self.unconfirmed) = (0, self.unconfirmed + 1);
            Request::send(frame).tag(tag::SIGNALLED_FRAME)
        } else {
            Request::send(frame).tag(tag::QUIET_FRAME).unsignaled()
        }
    }

    /// Borrows more slots from the endpoint, for a peer that keeps running short.
    #[cold]
    pub(super) fn grow(&mut self, common: &mut Common) {
        let target = usize::from(self.credit.target);
        let more =
            target.min((common.adapters[self.adapter].depth as usize / 2).saturating_sub(target));
        let lent = more.min(common.lendable);
        common.lendable -= lent;
        self.credit.target += lent as u16;
    }

    pub(super) fn shrink(&mut self, common: &mut Common) {
        common.lendable += usize::from(self.credit.target - MIN_SLOTS);
        self.credit.target = MIN_SLOTS;
    }
}
