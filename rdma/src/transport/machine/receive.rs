//! Everything that completions bring. Nothing that the peer says is trusted.

use super::life::{Close, PeerClose};
use super::{Carrier, Certainty, Event, Machine, Probe};
use crate::transport::errors::{closed, violation};
use crate::transport::message::{Buf, Message};
use crate::transport::wire::{Content, EAGER_LIMIT, Header, Purpose, Record};
use crate::{Error, Result};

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
    pub fn on_pieces(&mut self, index: u32, len: usize, is_write: bool, carrier: &mut impl Carrier) {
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
        let is_urgent = self.credit.peer_is_short() || self.has_backlog();
        carrier.report(if is_urgent { Event::Urgent } else { Event::Deferred });
    }

    /// Fails the connection over something that arrived, and discards whatever follows it.
    #[cold]
    pub fn reject(&mut self, error: Error, carrier: &mut impl Carrier) {
        self.fail(error, Certainty::Violation, carrier);
    }

    #[inline(always)]
    fn take_frame(&mut self, frame: Buf, carrier: &mut impl Carrier) -> Result<()> {
        let (header, all) = Header::parse(&frame).map_err(violation)?;
        self.credit.take_header(header).map_err(violation)?;
        self.check_credit_stall(carrier);
        carrier.report(Event::Ready);
        if header.filler {
            self.release_credits(carrier);
        } else if self.credit.peer_is_short() && !self.rendezvous.expects_any() {
            self.grow_credits(carrier);
        }
        // Messages stay in the frame, unless other records come between them.
        let (mut records, mut messages) = (all, all);
        while !records.is_empty() {
            let (record, rest) = Record::parse(records).map_err(violation)?;
            if let Record::Data(Purpose::Message, content) = record {
                self.take_message(content)?;
            } else {
                self.inbox.push_records(&messages[..messages.len() - records.len()], carrier);
                self.take_record(record, carrier)?;
                messages = rest;
            }
            records = rest;
        }
        if !messages.is_empty() && messages.len() == all.len() {
            self.inbox.push_frame(frame, carrier);
        } else {
            self.inbox.push_records(messages, carrier);
            carrier.recycle(frame);
        }
        Ok(())
    }

    #[inline(always)]
    fn take_message(&mut self, content: Content<'_>) -> Result<()> {
        if self.shutdown.theirs != PeerClose::Open {
            return Err(violation("sent a message after its last"));
        }
        self.check_arrival(content)?;
        self.credit.arrive(content.cost()).map_err(violation)?;
        self.inbox.messages += 1;
        self.totals.messages_received += 1;
        match content {
            Content::Here(bytes) => self.totals.bytes_received += bytes.len() as u64,
            Content::Rendezvous(len) => self.rendezvous.expect(Purpose::Message, len),
        }
        Ok(())
    }

    #[inline(always)]
    fn check_arrival(&self, content: Content<'_>) -> Result<()> {
        let (len, limit) = (content.len(), self.config.max_message);
        if len <= limit as usize { Ok(()) } else { Err(too_long(len, limit)) }
    }

    #[inline(never)]
    fn take_record(&mut self, record: Record<'_>, carrier: &mut impl Carrier) -> Result<()> {
        match record {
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
        self.check_arrival(content)?;
        if self.shutdown.peer_has_closed() {
            return Err(violation("went on after it had closed"));
        }
        match purpose {
            Purpose::Request(index) => {
                let limits @ (max_calls, window) = (self.max_calls(), self.credit.window);
                // A peer that calls again without taking its answers would pile them up here.
                let most = window as usize / EAGER_LIMIT + 4 * usize::from(max_calls) + 16;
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

#[cold]
fn too_long(len: usize, limit: u32) -> Error {
    violation(format_args!("sent {len} bytes where `max_message` is {limit}"))
}
