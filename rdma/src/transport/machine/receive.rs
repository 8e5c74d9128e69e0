//! Everything that completions bring. Nothing that the peer says is trusted.

use super::life::{Close, PeerClose};
use super::{Carrier, Certainty, Event, Machine, Probe};
use crate::transport::errors::{closed, violation};
use crate::transport::message::{Buf, Message};
use crate::transport::wire::{
    Content, EAGER_LIMIT, HEADER_LEN, Header, Purpose, Record, SPLIT_LIMIT,
};
use crate::{Error, Result};

/// What is wrong with a message, a request or a reply.
#[derive(Clone, Copy)]
enum Fault {
    AfterLast,
    Interrupts,
    TooLong,
    BeyondWindow,
}

/// Keeps a branch from counting as likely. After a few that do, the compiler stops inlining.
#[cold]
fn rarely<T>(value: T) -> T {
    value
}

impl<R> Machine<R> {
    /// A frame's receive has completed.
    #[inline(always)]
    pub fn on_frame(&mut self, frame: Buf, carrier: &mut impl Carrier) {
        if !self.is_discarding()
            && let Err(error) = self.take_frame(frame, carrier)
        {
            self.reject(error, carrier);
        }
        self.after_completion(true, carrier);
    }

    /// For a program that waits: if the frame is just the next message, and changes nothing else,
    /// accounts for it as arrived and taken. Any other is for [`on_other_frame`](Self::on_other_frame).
    #[inline(always)]
    pub fn take_lone_message(
        &mut self,
        frame: &[u8],
        carrier: &mut impl Carrier<Regions = R>,
    ) -> bool {
        let Some((header, records)) = frame.split_first_chunk() else { return rarely(false) };
        let Some((lead, bytes)) = records.split_first_chunk() else { return rarely(false) };
        if !(*lead == Record::message_lead(bytes.len())
            && self.inbox.is_empty()
            && !self.has_failed()
            && self.is_in_order(bytes.len())
            && self.credit.is_ample()
            && Header::plain(header).is_some_and(|it| self.credit.take_header(it).is_ok()))
        {
            return rarely(false);
        }
        self.keep_alive.heard = true;
        self.count_message(Content::Here(bytes));
        self.note_frame(carrier);
        if self.credit.peer_is_short() || self.credit.wants_refill() {
            self.replenish(carrier);
        }
        self.note_taken(Content::Here(bytes).cost(), carrier);
        true
    }

    #[inline(never)]
    fn replenish(&mut self, carrier: &mut impl Carrier) {
        self.grow_credits_if_short(carrier);
        self.after_completion(true, carrier);
    }

    #[inline(never)]
    pub fn on_other_frame(&mut self, frame: Buf, carrier: &mut impl Carrier) {
        self.on_frame(frame, carrier);
    }

    /// Whether a whole message of `len` bytes would break no rule by coming now.
    #[inline(always)]
    pub(super) fn is_in_order(&self, len: usize) -> bool {
        len <= EAGER_LIMIT && self.check_message(len).is_ok()
    }

    /// A frame that was signalled has completed.
    #[inline(always)]
    pub fn on_frame_sent(&mut self, carrier: &mut impl Carrier) {
        self.pacing.unconfirmed -= 1;
        self.after_completion(self.config.is_acknowledged, carrier);
    }

    pub fn on_probe(&mut self, probe: Probe, carrier: &mut impl Carrier) {
        self.keep_alive.note_answer(probe);
        match probe {
            Probe::KeepAlive => {}
            Probe::Close => {
                self.shutdown.ours = Close::Confirmed;
                self.fail(closed("this end has closed the connection"), Certainty::Cause, carrier);
            }
            Probe::Transfer(index) => {
                if self.transfers.complete(index, 0) {
                    carrier.report(Event::Ready);
                }
            }
        }
        self.after_completion(true, carrier);
    }

    /// Pieces of the transfer with this index, of `len` bytes in all, have completed.
    pub fn on_pieces(
        &mut self,
        index: u32,
        len: usize,
        is_write: bool,
        carrier: &mut impl Carrier,
    ) {
        if is_write {
            self.totals.bytes_written += len as u64;
            self.keep_alive.note_sent(len);
        } else {
            self.totals.bytes_read += len as u64;
        }
        if self.transfers.complete(index, len) {
            carrier.report(Event::Ready);
        }
        self.after_completion(self.config.is_acknowledged || !is_write, carrier);
    }

    /// `shows_life` is whether the peer had a part in it.
    #[inline(always)]
    pub(super) fn after_completion(&mut self, shows_life: bool, carrier: &mut impl Carrier) {
        self.keep_alive.heard |= shows_life;
        if self.credit.peer_is_short() || self.has_backlog() {
            carrier.report(Event::Urgent);
        } else if self.credit.wants_refill() {
            carrier.report(Event::Deferred);
        }
    }

    /// Fails the connection over something that arrived, and discards whatever follows it.
    #[cold]
    pub fn reject(&mut self, error: Error, carrier: &mut impl Carrier) {
        self.fail(error, Certainty::Violation, carrier);
    }

    #[inline(always)]
    fn take_frame(&mut self, frame: Buf, carrier: &mut impl Carrier) -> Result<()> {
        self.take_header(&frame, carrier)?;
        self.take_records(frame, carrier)
    }

    #[inline(always)]
    fn take_header(&mut self, frame: &[u8], carrier: &mut impl Carrier) -> Result<()> {
        let header = Header::parse(frame).map_err(violation)?.0;
        self.credit.take_header(header).map_err(violation)?;
        self.check_credit_stall(carrier);
        carrier.report(Event::Ready);
        if header.filler {
            self.release_credits(carrier);
        } else {
            self.grow_credits_if_short(carrier);
        }
        self.note_frame(carrier);
        Ok(())
    }

    #[inline(always)]
    fn grow_credits_if_short(&mut self, carrier: &mut impl Carrier) {
        if self.credit.peer_is_short() && !self.rendezvous.expects_any() {
            self.grow_credits(carrier);
        }
    }

    /// Takes what follows a frame's header. The messages that it ends in stay in it.
    #[inline(always)]
    pub(super) fn take_records(&mut self, frame: Buf, carrier: &mut impl Carrier) -> Result<()> {
        let mut records = &frame[HEADER_LEN..];
        let mut messages = records;
        while !records.is_empty() {
            let (record, rest) = Record::parse(records).map_err(violation)?;
            if let Record::Data(Purpose::Message, content) = record {
                self.take_message(content, carrier)?;
            } else {
                self.inbox.push_records(&messages[..messages.len() - records.len()], carrier);
                self.take_record(records, carrier)?;
                messages = rest;
            }
            records = rest;
        }
        match messages.len() {
            0 => carrier.recycle(frame),
            len => {
                let start = frame.len() - len;
                self.inbox.push_frame(frame, start, carrier);
            }
        }
        Ok(())
    }

    #[inline(always)]
    fn take_message(&mut self, content: Content<'_>, carrier: &mut impl Carrier) -> Result<()> {
        self.check_message(content.len()).map_err(|fault| self.explain(fault, content.len()))?;
        self.inbox.messages += 1;
        self.count_message(content);
        match content {
            Content::Here(_) => {}
            Content::Rendezvous(len) => self.rendezvous.expect(Purpose::Message, len),
            Content::Begun { len, first } => {
                self.begin_assembly(Some(Purpose::Message), (len, first), carrier)?;
            }
        }
        Ok(())
    }

    #[inline(always)]
    pub(super) fn count_message(&mut self, content: Content<'_>) {
        self.credit.arrive(content.cost());
        self.totals.messages_received += 1;
        if let Content::Here(bytes) = content {
            self.totals.bytes_received += bytes.len() as u64;
        }
    }

    #[inline(always)]
    fn check_message(&self, len: usize) -> Result<(), Fault> {
        if self.shutdown.theirs != PeerClose::Open {
            return Err(Fault::AfterLast);
        }
        self.check_data(len)?;
        if self.credit.may_arrive() { Ok(()) } else { Err(Fault::BeyondWindow) }
    }

    #[inline(always)]
    fn check_data(&self, len: usize) -> Result<(), Fault> {
        match self.assembly {
            Some(_) => Err(Fault::Interrupts),
            None if len > self.config.max_message as usize => Err(Fault::TooLong),
            None => Ok(()),
        }
    }

    #[cold]
    fn explain(&self, fault: Fault, len: usize) -> Error {
        let limit = self.config.max_message;
        match fault {
            Fault::AfterLast => violation("sent a message after its last"),
            Fault::Interrupts => violation("went on before a message was whole"),
            Fault::TooLong => violation(format!("sent {len} bytes where `max_message` is {limit}")),
            Fault::BeyondWindow => violation("sent more than the window allows"),
        }
    }

    /// Takes the first of these records. Parsing it again keeps the loop over messages in registers.
    #[inline(never)]
    fn take_record(&mut self, records: &[u8], carrier: &mut impl Carrier) -> Result<()> {
        let record = Record::parse(records).map_err(violation)?.0;
        match record {
            Record::Finish | Record::Close { .. } | Record::Tail { .. } => {
                self.check_data(0).map_err(|fault| self.explain(fault, 0))?;
            }
            Record::OfferLane | Record::EnterLane | Record::LeaveLane => {
                self.require_version_2()?
            }
            _ => {}
        }
        match record {
            Record::More(bytes) => self.take_more_bytes(bytes, carrier)?,
            Record::Tail { len, first } => self.begin_assembly(None, (len, first), carrier)?,
            Record::OfferLane => self.on_lane_offer(carrier)?,
            Record::EnterLane => self.on_lane_entered(carrier)?,
            Record::LeaveLane => self.on_lane_left(carrier)?,
            Record::Data(purpose, content) => self.take_call(purpose, content, carrier)?,
            Record::Cancel(index) => {
                if self.callee.cancel(index) {
                    self.queue_control(Record::Cancelled(index), carrier);
                }
            }
            Record::Cancelled(index) => {
                if self.caller.is_wanted(index) {
                    return Err(violation("confirmed a cancellation that was never made"));
                }
                self.caller.begin_answer(index).map_err(violation)?;
                self.caller.end_answer(index, None);
            }
            Record::ClearToSend { after, count } => self.on_clear_to_send(after, count)?,
            Record::Finish if self.shutdown.peer_has_closed() => {}
            Record::Finish => self.shutdown.theirs = PeerClose::Finished,
            Record::Close { taken } => {
                if self.rendezvous.expects_any() {
                    return Err(violation("closed without sending all that it had announced"));
                }
                self.shutdown.theirs = PeerClose::Closed { taken };
                self.caller.fail_all(&closed("the peer closed the connection before it replied"));
                self.check_time_wait(carrier);
            }
        }
        Ok(())
    }

    fn take_call(
        &mut self,
        purpose: Purpose,
        content: Content<'_>,
        carrier: &mut impl Carrier,
    ) -> Result<()> {
        self.check_data(content.len()).map_err(|fault| self.explain(fault, content.len()))?;
        if self.shutdown.peer_has_closed() {
            return Err(violation("went on after it had closed"));
        }
        match purpose {
            Purpose::Request(index) => {
                let limits @ (max_calls, window) = (self.max_calls(), self.credit.window);
                // A peer that calls again without taking its answers would pile them up here.
                let each = SPLIT_LIMIT / EAGER_LIMIT + 4;
                let most = window as usize / EAGER_LIMIT + each * usize::from(max_calls) + 32;
                if self.outbox.frames() + self.rendezvous.unsent() > most {
                    return Err(violation("made calls without taking their answers"));
                }
                let call = (self.next_serial(), content.cost());
                self.callee.begin_request(index, call, limits).map_err(violation)?;
                self.totals.calls_received += 1;
            }
            Purpose::Reply(index) => self.caller.begin_answer(index).map_err(violation)?,
            Purpose::Message => {}
        }
        match content {
            Content::Here(bytes) => {
                self.totals.bytes_received += bytes.len() as u64;
                self.deliver_call(purpose, Message::copy_of(bytes, carrier), carrier);
            }
            Content::Rendezvous(len) => self.rendezvous.expect(purpose, len),
            Content::Begun { len, first } => {
                self.begin_assembly(Some(purpose), (len, first), carrier)?;
            }
        }
        Ok(())
    }

    pub(super) fn deliver_call(
        &mut self,
        purpose: Purpose,
        body: Message,
        carrier: &mut impl Carrier,
    ) {
        match purpose {
            Purpose::Request(index) => {
                if self.callee.end_request(index, body) {
                    self.queue_control(Record::Cancelled(index), carrier);
                }
            }
            Purpose::Reply(index) => self.caller.end_answer(index, Some(body)),
            Purpose::Message => {}
        }
    }
}
