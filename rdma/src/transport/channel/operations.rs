//! What the program asks of a connection.

use super::super::errors::{closed, invalid, lost};
use super::super::message::{Owned, Source};
use super::super::transfer::Step;
use super::super::wire::{Content, EAGER_LIMIT, HEADER_LEN, Purpose, Record, WORD};
use super::super::{Body, CallId, Message, Request, Transfer, TransferId};
use super::{Channel, Closing, Common, tag};
use crate::{Deadline, Error, ErrorKind, Memory, Refused, Result};

/// Messages and calls are held back while so many frames wait for slots.
const BACKLOG: usize = 8;
/// A stream's bytes go in messages that make frames of 8 KiB, which is a whole number of packets.
const CHUNK_LEN: usize = EAGER_LIMIT - HEADER_LEN - WORD;

impl Channel {
    /// Whether the connection stands. It is an error if it never will again.
    #[inline]
    pub(in super::super) fn is_open(&self) -> Result<bool> {
        if self.pair.is_some() && self.closing == Closing::No && self.peer_closed.is_none() {
            return Ok(true);
        }
        self.why_not_open().map_or(Ok(false), Err)
    }

    /// A peer that was quick to leave has still been connected to, and may have left messages.
    pub(in super::super) fn is_connected(&self) -> Result<bool> {
        match &self.failure {
            Some(error) if self.ended && !self.has_stood => Err(error.clone()),
            _ => Ok(self.has_stood),
        }
    }

    #[cold]
    fn why_not_open(&self) -> Option<Error> {
        if self.closing != Closing::No {
            return Some(closed("this end has closed the connection"));
        }
        self.departure()
    }

    /// Why nothing more will arrive, if that is so.
    #[cold]
    pub(in super::super) fn departure(&self) -> Option<Error> {
        match &self.failure {
            Some(error) if error.kind() == ErrorKind::Protocol => self.ended.then(|| error.clone()),
            _ if self.peer_closed.is_some() => Some(closed("the peer has closed the connection")),
            failure => failure.clone().filter(|_| self.ended),
        }
    }

    #[inline]
    pub(in super::super) fn can_send(&self) -> Result<bool> {
        let open = self.is_open()?;
        if self.finished {
            return Err(closed("this end has finished sending"));
        }
        Ok(open && self.credit.window_is_open() && self.outbox.frames() < BACKLOG)
    }

    #[inline]
    pub(in super::super) fn can_call(&self) -> Result<bool> {
        Ok(self.is_open()?
            && self.caller.has_room(self.max_calls, self.credit.window)
            && self.outbox.frames() < BACKLOG)
    }

    /// Whether all that was admitted is with the adapter.
    #[inline]
    pub(in super::super) fn is_flushed(&self) -> Result<bool> {
        if self.failure.is_none() {
            return Ok(self.outbox.is_empty());
        }
        match self.departure() {
            Some(error) if error.kind() == ErrorKind::Closed && !self.dropped_some => Ok(true),
            departure => departure.map_or(Ok(false), Err),
        }
    }

    /// Takes in a body that has been admitted, and returns its cost.
    #[inline(always)]
    fn put_body(
        &mut self,
        purpose: Purpose,
        body: Body<'_>,
        common: &mut Common,
    ) -> Result<u32, Refused<Memory>> {
        match body.0 {
            Source::Borrowed(bytes) => self
                .put_bytes(purpose, bytes, common)
                .map_err(|error| refuse(error, Memory::default())),
            Source::Owned(owned) => self.put_owned(purpose, owned, common),
        }
    }

    #[inline(always)]
    fn put_bytes(&mut self, purpose: Purpose, bytes: &[u8], common: &mut Common) -> Result<u32> {
        self.check_len(bytes.len())?;
        if bytes.len() > EAGER_LIMIT {
            return Ok(self.announce(
                purpose,
                common.adapters[self.adapter].buffers.copy_of(bytes)?.into(),
                common,
            )?);
        }
        self.put(Record::Data(purpose, Content::Here(bytes)), common)?;
        Ok(Content::Here(bytes).cost())
    }

    #[inline(never)]
    fn put_owned(
        &mut self,
        purpose: Purpose,
        owned: Owned,
        common: &mut Common,
    ) -> Result<u32, Refused<Memory>> {
        match owned.bytes().filter(|bytes| bytes.len() <= EAGER_LIMIT) {
            Some(bytes) => self
                .put_bytes(purpose, bytes, common)
                .map_err(|error| refuse(error, owned.into_memory())),
            None if common.adapters.len() > 1 => {
                self.put_across(purpose, owned.into_memory(), common)
            }
            None => self.announce(purpose, owned.into_memory(), common),
        }
    }

    /// Copies a buffer that belongs to another of the endpoint's devices, such as a message that one
    /// client sent and that goes on to the next.
    #[cold]
    fn put_across(
        &mut self,
        purpose: Purpose,
        mut payload: Memory,
        common: &mut Common,
    ) -> Result<u32, Refused<Memory>> {
        let is_on =
            |index: usize| payload.check_domain(&common.adapters[index].buffers.domain).is_ok();
        if !is_on(self.adapter) && (0..common.adapters.len()).any(is_on) {
            if let Some(buffer) = payload.pop_buffer() {
                let put = self.put_bytes(purpose, &buffer, common);
                return put.map_err(|error| refuse(error, buffer.into()));
            }
            if let Some(buffer) = payload.pop_shared() {
                let put = self.put_bytes(purpose, &buffer, common);
                return put.map_err(|error| refuse(error, buffer.into()));
            }
        }
        self.announce(purpose, payload, common)
    }

    #[inline(never)]
    fn announce(
        &mut self,
        purpose: Purpose,
        payload: Memory,
        common: &mut Common,
    ) -> Result<u32, Refused<Memory>> {
        let content = Content::Announced(payload.len() as u32);
        let announced = self
            .check_len(payload.len())
            .and_then(|()| payload.check_domain(&common.adapters[self.adapter].buffers.domain))
            .and_then(|()| self.put(Record::Data(purpose, content), common));
        match announced {
            Err(error) => return Err(refuse(error, payload)),
            Ok(()) if self.failure.is_none() => self.outbox.payloads.push_back(payload),
            Ok(()) => self.dropped_some = true,
        }
        Ok(content.cost())
    }

    #[inline(always)]
    fn check_len(&self, len: usize) -> Result<()> {
        let limit = self.theirs.max_message;
        if len <= limit as usize { Ok(()) } else { Err(too_long(len, limit)) }
    }

    /// [`can_send`](Self::can_send) must have said yes.
    #[inline(always)]
    pub(in super::super) fn send(
        &mut self,
        body: Body<'_>,
        common: &mut Common,
    ) -> Result<(), Refused<Memory>> {
        let cost = self.put_body(Purpose::Message, body, common)?;
        self.note_sent(cost);
        Ok(())
    }

    #[inline(always)]
    fn note_sent(&mut self, cost: u32) {
        self.credit.admit(cost);
        self.session.sent += 1;
    }

    /// Sends as much of a stream's bytes as there is room for, with one doorbell.
    pub(in super::super) fn send_chunks(
        &mut self,
        bytes: &[u8],
        common: &mut Common,
    ) -> Result<usize> {
        let mut chunks = bytes.chunks(CHUNK_LEN.min(self.theirs.max_message as usize).max(1));
        let mut sent = 0;
        while self.can_send()?
            && let Some(chunk) = chunks.next()
        {
            let record = Record::Data(Purpose::Message, Content::Here(chunk));
            let is_last = chunks.len() == 0;
            let taken = match is_last {
                true => self.put(record, common),
                false => self.outbox.push(record, &mut common.adapters[self.adapter].buffers),
            };
            match taken {
                Ok(()) => self.note_sent(Content::Here(chunk).cost()),
                Err(error) if sent == 0 => return Err(error),
                Err(_) => break,
            }
            sent += chunk.len();
            if is_last {
                return Ok(sent);
            }
        }
        self.defer(common);
        self.transmit(common);
        Ok(sent)
    }

    #[inline(always)]
    pub(in super::super) fn receive(&mut self, common: &mut Common) -> Result<Option<Message>> {
        let Some((message, cost)) = self.inbox.pop(&mut common.adapters[self.adapter].buffers)?
        else {
            return match self.peer_finished || self.ended {
                true => self.end_of_messages().map_or(Ok(None), Err),
                false => Ok(None),
            };
        };
        self.session.taken += 1;
        self.credit.consume(cost);
        if self.credit.window_update_is_due() {
            self.transmit(common);
        }
        Ok(Some(message))
    }

    #[cold]
    fn end_of_messages(&self) -> Option<Error> {
        match self.departure() {
            _ if self.peer_finished && self.inbox.is_empty() && !self.deaf => {
                Some(closed("the peer has sent its last message"))
            }
            // Our own close must not pass for the end of the peer's messages.
            Some(error) if error.kind() == ErrorKind::Closed => {
                Some(lost("this end closed it before the peer had finished"))
            }
            departure => departure,
        }
    }

    pub(in super::super) fn finish(&mut self, common: &mut Common) -> Result<()> {
        if !self.finished && self.closing == Closing::No && self.peer_closed.is_none() {
            self.departure().map_or(Ok(()), Err)?;
            self.queue(Record::Finish, common)?;
            self.catch_up(common);
        }
        self.finished = true;
        Ok(())
    }

    /// [`can_call`](Self::can_call) must have said yes.
    #[inline]
    pub(in super::super) fn call(
        &mut self,
        body: Body<'_>,
        deadline: Deadline,
        common: &mut Common,
    ) -> Result<CallId, Refused<Memory>> {
        let cost = self.put_body(Purpose::Request(self.caller.next_place()), body, common)?;
        common.wake_at(deadline);
        Ok(self.caller.open(common.next_serial(), cost, deadline))
    }

    pub(in super::super) fn cancel(&mut self, call: CallId, common: &mut Common) {
        if let Some(place) = self.caller.abandon(call) {
            self.send_cancel(place, common);
        }
    }

    pub(super) fn send_cancel(&mut self, place: u32, common: &mut Common) {
        match self.queue(Record::Cancel(place), common) {
            Ok(()) => self.catch_up(common),
            Err(error) => self.fail(lost(error), common),
        }
    }

    /// A request can arrive before word that the handshake is done, and is owed its reply even so.
    #[inline]
    pub(in super::super) fn awaited_place(&self, request: &Request) -> Option<u32> {
        self.callee.place_of(request).filter(|_| self.failure.is_none() && self.is_open().is_ok())
    }

    #[inline]
    pub(in super::super) fn reply(
        &mut self,
        request: &Request,
        body: Body<'_>,
        common: &mut Common,
    ) -> Result<(), Refused<Memory>> {
        match (self.is_open(), self.awaited_place(request)) {
            (_, Some(place)) => {
                self.put_body(Purpose::Reply(place), body, common)?;
                self.callee.vacate(place);
                Ok(())
            }
            // A caller that has closed wants its reply no more than one that has cancelled.
            (Err(error), _) if self.peer_closed.is_none() => Err(refuse(error, body.into_memory())),
            _ => Ok(()),
        }
    }

    pub(in super::super) fn start_transfer(
        &mut self,
        transfer: Transfer,
        common: &mut Common,
    ) -> Result<TransferId> {
        if !self.is_open()? {
            return Err(lost("it does not stand; wait until it is connected"));
        }
        if let Some(notice) = transfer.notice() {
            self.can_send()?;
            self.check_len(notice.len())?;
        }
        let id = TransferId(common.next_serial() % (u64::MAX >> tag::BITS));
        self.transfers.start(
            id,
            transfer,
            &common.adapters[self.adapter].buffers.domain,
            self.theirs.domain,
        )?;
        self.transmit(common);
        Ok(id)
    }

    pub(super) fn advance_transfers(&mut self, common: &mut Common) -> Result<()> {
        // Frames keep a share of the queue, so that credits and replies get through.
        let reserve = common.adapters[self.adapter].depth as usize / 8;
        while let Some(room @ 1..) = self.send_room().checked_sub(reserve)
            && let Some((id, step)) = self.transfers.next_step(room)?
        {
            let tag = tag::TRANSFER | id.0 << tag::BITS;
            let staged = match step {
                Step::Write(request) => self.on_pair(1, |pair| pair.stage(request.tag(tag))),
                Step::Read(request) => self.on_pair(1, |pair| pair.stage(request.tag(tag))),
                Step::Confirm => self.stage_probe(tag, common),
            };
            staged?;
        }
        while let Some(notice) = self.transfers.due_notice() {
            let sent = match (self.finished, self.credit.window_is_open()) {
                (true, _) => Err(closed("this end finished sending before the notice could go")),
                (false, true) => {
                    let content = Content::Here(notice);
                    let cost = content.cost();
                    let record = Record::Data(Purpose::Message, content);
                    self.outbox
                        .push(record, &mut common.adapters[self.adapter].buffers)
                        .map(|()| self.note_sent(cost))
                }
                (false, false) => break,
            };
            self.transfers.settle_notice(sent);
            self.mark_ready(common);
            self.stage_frames(common)?;
        }
        Ok(())
    }
}

#[cold]
fn refuse(error: Error, memory: Memory) -> Refused<Memory> {
    Refused::new(error, memory)
}

#[cold]
fn too_long(len: usize, limit: u32) -> Error {
    invalid(format!("{len} bytes are more than the peer's `max_message` of {limit}"))
}
