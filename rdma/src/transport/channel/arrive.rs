//! Everything that a connection's completions bring. Nothing that the peer says is trusted.

use super::super::Message;
use super::super::errors::{closed, lost, violation};
use super::super::wire::{Content, EAGER_LIMIT, HEADER_LEN, Header, Purpose, Record};
use super::{Channel, Closing, Common, Link, tag};
use crate::{Buffer, Completion, ErrorKind, Operation, Result, Status};

impl Channel {
    #[inline(always)]
    pub(in super::super) fn complete(&mut self, mut completion: Completion, common: &mut Common) {
        self.outstanding -= 1;
        if !completion.is_ok() {
            return self.complete_in_error(completion, common);
        }
        match completion.tag() {
            tag::QUIET_FRAME => return,
            tag::SLOT if completion.operation() == Operation::Receive => {
                if let Some(frame) = completion.take_memory().pop_buffer()
                    && let Err(error) = self.take_frame(frame, common)
                {
                    self.reject(error, common);
                }
            }
            tag::SIGNALLED_FRAME => {
                self.unconfirmed -= 1;
                if let Some(frame) = completion.take_memory().pop_buffer() {
                    common.adapters[self.adapter].buffers.recycle(frame);
                }
            }
            _ => self.complete_other(completion, common),
        }
        self.heard = true;
        if self.has_pressing_work() { self.mark_urgent(common) } else { self.defer(common) }
    }

    #[inline(never)]
    fn complete_other(&mut self, mut completion: Completion, common: &mut Common) {
        match completion.tag() % (1 << tag::BITS) {
            _ if completion.operation() == Operation::WriteNotice => {
                self.reject(violation("used up a receive with a WRITE"), common);
            }
            tag::LANDING => {
                if let Some(payload) = completion.take_memory().pop_buffer()
                    && let Err(error) = self.take_payload(payload, common)
                {
                    self.reject(error, common);
                }
            }
            tag::PROBE => (self.probing, self.proven) = (false, true),
            tag::FAREWELL => {
                self.closing = Closing::Confirmed;
                self.fail(closed("this end has closed the connection"), common);
            }
            tag::TRANSFER => {
                let finished = self.transfers.complete(completion);
                if finished {
                    self.mark_ready(common);
                }
            }
            _ => {}
        }
    }

    #[cold]
    fn complete_in_error(&mut self, completion: Completion, common: &mut Common) {
        let vague = matches!(completion.status(), Status::Flushed | Status::Cancelled);
        // When iWARP is turned down it flushes first, and the manager's reason comes after.
        if vague && matches!(self.link, Link::Shaking(_)) {
            return;
        }
        if self.failure.is_some() && (vague || !self.failure_is_vague) {
            return;
        }
        let Err(cause) = completion.result() else { return };
        let error = match completion.status() {
            _ if vague => lost("the peer went away, or the device ended the connection"),
            Status::LocalLength => violation("sent more than the receive posted for it holds"),
            Status::ReceiverNotReady => violation("gave a credit for a receive that it lacked"),
            _ => lost(cause),
        };
        self.fail(error.clone(), common);
        (self.failure, self.failure_is_vague) = (Some(error), vague);
    }

    /// Fails the connection over something that arrived. Whatever follows it is ignored.
    #[cold]
    fn reject(&mut self, error: crate::Error, common: &mut Common) {
        let error = if error.kind() == ErrorKind::Protocol { error } else { lost(error) };
        if !self.deaf {
            self.fail(error.clone(), common);
            (self.failure, self.failure_is_vague, self.deaf) = (Some(error), false, true);
        }
    }

    #[inline(always)]
    fn take_frame(&mut self, frame: Buffer, common: &mut Common) -> Result<()> {
        if self.deaf {
            return Ok(());
        }
        let (header, all) = Header::parse(&frame).map_err(violation)?;
        self.credit.take_header(header).map_err(violation)?;
        self.mark_ready(common);
        if header.filler {
            self.shrink(common);
        } else if self.credit.peer_is_short_of_slots() && self.expected.is_empty() {
            self.grow(common);
        }
        // Messages stay in the frame, unless other records come between them.
        let (mut records, mut messages) = (all, all);
        while !records.is_empty() {
            let (record, rest) = Record::parse(records).map_err(violation)?;
            if let Record::Data(Purpose::Message, content) = record {
                self.check_message(content, common)?;
            } else {
                let before = &messages[..messages.len() - records.len()];
                self.inbox.push_records(before, &mut common.adapters[self.adapter].buffers)?;
                self.take_record(record, common)?;
                messages = rest;
            }
            records = rest;
        }
        if !messages.is_empty() && messages.len() == frame.len() - HEADER_LEN {
            self.inbox.push_frame(frame, &mut common.adapters[self.adapter].buffers);
        } else {
            self.inbox.push_records(messages, &mut common.adapters[self.adapter].buffers)?;
            common.adapters[self.adapter].buffers.recycle(frame);
        }
        Ok(())
    }

    #[inline(always)]
    fn check_message(&mut self, content: Content<'_>, common: &Common) -> Result<()> {
        if self.peer_finished {
            return Err(violation("sent a message after its last"));
        }
        check_len(content, common)?;
        self.credit.arrive(content.cost()).map_err(violation)?;
        if let Content::Announced(len) = content {
            self.expected.push_back((Purpose::Message, len));
        }
        Ok(())
    }

    #[inline(never)]
    fn take_record(&mut self, record: Record<'_>, common: &mut Common) -> Result<()> {
        match record {
            Record::Data(purpose, content) => self.take_call(purpose, content, common)?,
            Record::Cancel(place) => {
                if self.callee.cancel(place) {
                    self.queue(Record::Cancelled(place), common)?;
                }
            }
            Record::Cancelled(place) => {
                if self.caller.is_wanted(place) {
                    return Err(violation("confirmed a cancellation that was never made"));
                }
                self.caller.begin_answer(place).map_err(violation)?;
                self.caller.end_answer(place, None);
            }
            Record::Grant { after, count } => self.take_grant(after, count)?,
            Record::Finish => self.peer_finished = true,
            Record::Close { taken } => {
                if !self.expected.is_empty() {
                    return Err(violation("closed without sending all that it had announced"));
                }
                (self.peer_finished, self.peer_closed) = (true, Some(taken));
                self.caller.fail_all(&closed("the peer closed the connection before it replied"));
            }
        }
        Ok(())
    }

    fn take_call(
        &mut self,
        purpose: Purpose,
        content: Content<'_>,
        common: &mut Common,
    ) -> Result<()> {
        check_len(content, common)?;
        if self.peer_closed.is_some() {
            return Err(violation("went on after it had closed"));
        }
        match purpose {
            Purpose::Request(place) => {
                // A peer that calls again without taking its answers would pile them up here.
                let most =
                    self.credit.window as usize / EAGER_LIMIT + 4 * usize::from(self.max_calls);
                if self.outbox.frames() + self.outbox.payloads.len() > most + 16 {
                    return Err(violation("made calls without taking their answers"));
                }
                let (call, limits) =
                    ((common.next_serial(), content.cost()), (self.max_calls, self.credit.window));
                self.callee.begin_request(place, call, limits).map_err(violation)?;
            }
            Purpose::Reply(place) => self.caller.begin_answer(place).map_err(violation)?,
            Purpose::Message => {}
        }
        match content {
            Content::Here(bytes) => self.deliver_call(
                purpose,
                Message::copy_of(bytes, &mut common.adapters[self.adapter].buffers)?,
                common,
            ),
            Content::Announced(len) => {
                self.expected.push_back((purpose, len));
                Ok(())
            }
        }
    }

    fn deliver_call(&mut self, purpose: Purpose, body: Message, common: &mut Common) -> Result<()> {
        match purpose {
            Purpose::Request(place) => {
                if self.callee.end_request(place, body) {
                    self.queue(Record::Cancelled(place), common)?;
                }
            }
            Purpose::Reply(place) => self.caller.end_answer(place, Some(body)),
            Purpose::Message => {}
        }
        Ok(())
    }

    fn take_grant(&mut self, after: u16, count: u16) -> Result<()> {
        let (grants, used) = (&mut self.outbox.grants, self.credit.used());
        let earliest = grants.back().map_or(0, |last| last.wrapping_sub(used));
        if self.failure.is_some() {
            return Ok(());
        }
        if !(earliest..self.credit.available()).contains(&after.wrapping_sub(used))
            || grants.len() + usize::from(count) > self.outbox.payloads.len()
        {
            return Err(violation("granted a receive that makes no sense"));
        }
        grants.extend(std::iter::repeat_n(after, count.into()));
        Ok(())
    }

    fn take_payload(&mut self, payload: Buffer, common: &mut Common) -> Result<()> {
        let Some((purpose, len)) = self.expected.pop_front().filter(|_| !self.deaf) else {
            return Ok(());
        };
        self.granted -= 1;
        self.granted_len -= len as usize;
        if payload.len() != len as usize {
            return Err(violation(format_args!(
                "announced {len} bytes and sent {}",
                payload.len()
            )));
        }
        self.mark_ready(common);
        if purpose == Purpose::Message {
            self.inbox.push_payload(payload);
            return Ok(());
        }
        self.deliver_call(purpose, Message::in_buffer(payload), common)
    }

    /// Queues a record of the protocol's own, unless nobody is left to read it.
    pub(super) fn queue(&mut self, record: Record<'_>, common: &mut Common) -> Result<()> {
        if self.failure.is_some() || self.closing >= Closing::Said {
            return Ok(());
        }
        self.outbox.push(record, &mut common.adapters[self.adapter].buffers)
    }
}

#[inline(always)]
fn check_len(content: Content<'_>, common: &Common) -> Result<()> {
    let (len, limit) = (content.len(), common.settings.max_message);
    if len <= limit { Ok(()) } else { Err(too_long(len, limit)) }
}

#[cold]
fn too_long(len: usize, limit: usize) -> crate::Error {
    violation(format_args!("sent {len} bytes where `max_message` is {limit}"))
}
