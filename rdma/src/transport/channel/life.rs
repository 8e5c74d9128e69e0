//! A connection's handshake, timers, close and failure.

use std::collections::VecDeque;
use std::mem;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Instant;

use rustix::event::epoll;

use super::super::PeerId;
use super::super::calls::{Callee, Caller};
use super::super::credit::{Credit, MIN_SLOTS};
use super::super::errors::{closed, invalid, lost, timed_out, violation};
use super::super::inbox::Inbox;
use super::super::outbox::Outbox;
use super::super::transfer::{Transfers, domain_name};
use super::super::wire::{Hello, Record, Refusal};
use super::{Channel, Closing, Common, Session, tag};
use crate::{
    Address, Deadline, Error, ErrorKind, Init, QueuePair, Rc, RemoteRegion, Request, Result, cm,
};

/// After so many keep-alive times with no sign of life, the peer is taken for dead.
const MAX_SILENT_CHECKS: u8 = 6;

/// What connects the queue pair.
#[derive(Default)]
pub(in super::super) enum Link {
    /// Nothing, or nothing any more.
    #[default]
    Direct,
    /// It waits for the answer to an offer.
    Offered(QueuePair<Rc, Init>),
    Shaking(cm::Handshake),
    Managed(cm::Connection),
}

impl Link {
    fn fd(&self) -> Option<BorrowedFd<'_>> {
        match self {
            Self::Shaking(handshake) => Some(handshake.as_fd()),
            Self::Managed(connection) => Some(connection.as_fd()),
            Self::Direct | Self::Offered(_) => None,
        }
    }
}

impl Channel {
    pub(in super::super) fn new(
        id: PeerId,
        adapter: usize,
        session: Session,
        give_up: Deadline,
    ) -> Self {
        Self {
            id,
            adapter,
            pair: None,
            has_stood: false,
            link: Link::Direct,
            addresses: None,
            undelivered: session.sent..session.sent,
            session,
            theirs: Hello::default(),
            max_calls: 0,
            outstanding: 0,
            credit: Credit::new(MIN_SLOTS),
            outbox: Outbox::default(),
            burst: 0,
            unconfirmed: 0,
            unsignalled: 0,
            shedding: false,
            inbox: Inbox::default(),
            expected: VecDeque::new(),
            granted: 0,
            granted_len: 0,
            caller: Caller::default(),
            callee: Callee::default(),
            transfers: Transfers::default(),
            finished: false,
            peer_finished: false,
            closing: Closing::No,
            peer_closed: None,
            failure: None,
            failure_is_vague: false,
            deaf: false,
            dropped_some: false,
            ended: false,
            released: false,
            give_up,
            next_check: Deadline::NEVER,
            heard: false,
            silent_checks: 0,
            probing: false,
            proven: false,
            frames_at_check: 0,
            is_ready: false,
            is_urgent: false,
            is_deferred: false,
        }
    }

    /// Posts the first receives, about `slots` of them, and gives what to tell the peer.
    ///
    /// Only the end that answers tells of them here. The other does so in its first frame, which
    /// the first must therefore wait for, as iWARP demands; it also proves that the peer is connected.
    pub(in super::super) fn prepare(
        &mut self,
        pair: &mut QueuePair<Rc, Init>,
        slots: u16,
        common: &mut Common,
    ) -> Result<Hello> {
        for _ in 0..(slots / MIN_SLOTS).ilog2() {
            self.grow(common);
        }
        for _ in 0..self.credit.shortfall() {
            let frame = common.adapters[self.adapter].buffers.frame()?;
            self.outstanding += 1;
            pair.post_receive(frame, tag::SLOT).map_err(|error| self.take_back(error))?;
            self.credit.note_posted();
        }
        let (settings, probe) = (
            &common.settings,
            common.adapters[self.adapter].probe.as_ref().map(|probe| probe.remote()),
        );
        Ok(Hello {
            max_message: settings.max_message as u32,
            window: settings.window as u32,
            max_calls: settings.max_calls,
            slots: if self.has_met() { self.credit.tell() as u8 } else { 0 },
            resumes: self.session.resumes,
            session: self.session.id,
            taken: self.session.taken,
            domain: domain_name(&common.adapters[self.adapter].buffers.domain),
            probe: probe.map_or((0, 0), |probe| (probe.address(), probe.key())),
        })
    }

    /// Takes over the name of a connection that has ended, and the outcomes that were not collected.
    pub(in super::super) fn succeed(&mut self, old: &mut Self, common: &mut Common) {
        self.id = old.id;
        self.caller.outcomes = mem::take(&mut old.caller.outcomes);
        self.transfers = mem::take(&mut old.transfers);
        self.is_ready = false;
        self.mark_ready(common);
    }

    fn has_met(&self) -> bool {
        self.max_calls > 0
    }

    /// Takes in the peer's hello.
    pub(in super::super) fn meet(&mut self, theirs: Hello, common: &Common) -> Result<()> {
        if (theirs.session, theirs.resumes) != (self.session.id, self.session.resumes) {
            return Err(invalid("the answer is for another connection"));
        }
        if theirs.taken > self.session.sent {
            return Err(violation("claimed to have taken messages that were never sent"));
        }
        self.credit.open(theirs.slots, theirs.window.min(common.settings.window as u32));
        self.max_calls = theirs.max_calls.min(common.settings.max_calls);
        self.theirs = theirs;
        Ok(())
    }

    pub(in super::super) fn set_link(&mut self, link: Link, common: &mut Common) -> Result<()> {
        self.link = link;
        common.wake_at(self.give_up);
        let Some(fd) = self.link.fd() else { return Ok(()) };
        let data = epoll::EventData::new_u64(self.id.index as u64);
        epoll::add(&common.epoll, fd, data, epoll::EventFlags::IN)
            .map_err(|errno| Error::os("watch a connection", errno))
    }

    pub(in super::super) fn take_answer(
        &mut self,
        theirs: Hello,
        address: &Address,
        common: &mut Common,
    ) -> Result<()> {
        if !matches!(self.link, Link::Offered(_)) {
            return Err(self.departure().unwrap_or_else(|| invalid("no offer awaits an answer")));
        }
        self.meet(theirs, common)?;
        if let Link::Offered(pair) = mem::take(&mut self.link) {
            match pair.connect(address) {
                Ok(pair) => self.establish(pair, common),
                Err(refused) => self.fail(refused.into(), common),
            }
        }
        Ok(())
    }

    pub(in super::super) fn establish(&mut self, pair: QueuePair, common: &mut Common) {
        (self.pair, self.has_stood) = (Some(pair), true);
        self.undelivered = self.theirs.taken..self.session.sent;
        (self.session.sent, self.session.resumes) = (self.theirs.taken, true);
        if self.closing == Closing::No {
            self.give_up = Deadline::NEVER;
        }
        self.next_check = common.settings.keep_alive.into();
        common.wake_at(self.next_check);
        self.mark_ready(common);
        self.transmit(common);
    }

    /// Counts the undelivered messages as sent again, unless others have taken their numbers.
    #[cfg(feature = "tokio")]
    pub(in super::super) fn restore_undelivered(&mut self) {
        if self.session.sent == self.undelivered.start {
            self.session.sent = self.undelivered.end;
        }
    }

    /// Acts on what the connection manager has to say.
    pub(in super::super) fn hear_manager(&mut self, common: &mut Common) {
        if let Err(error) = self.shake_hands(common) {
            return self.fail(error, common);
        }
        if let Link::Managed(connection) = &mut self.link
            && connection.is_closed().unwrap_or(true)
        {
            self.fail(lost("the peer went away without closing it"), common);
            self.failure_is_vague = true;
        }
    }

    fn shake_hands(&mut self, common: &mut Common) -> Result<()> {
        let Link::Shaking(handshake) = &mut self.link else { return Ok(()) };
        let Some((pair, connection)) = handshake.progress().map_err(explain_refusal)? else {
            return Ok(());
        };
        let theirs = Hello::parse(connection.private_data());
        self.addresses = Some((connection.local_addr(), connection.peer_addr()));
        self.link = Link::Managed(connection);
        if !self.has_met() {
            self.meet(
                theirs.map_err(|why| Error::new(ErrorKind::Protocol, why.reason()))?,
                common,
            )?;
        }
        self.establish(pair, common);
        Ok(())
    }

    /// Acts on the timers that are due, and returns when the next is.
    pub(in super::super) fn check_timers(&mut self, now: Instant, common: &mut Common) -> Deadline {
        let is_due = |deadline: Deadline| deadline.instant().is_some_and(|at| at <= now);
        let (expired, next_call) = self.caller.expire(now);
        for place in expired {
            self.mark_ready(common);
            self.send_cancel(place, common);
        }
        if is_due(self.give_up) {
            let what = match self.closing {
                Closing::No => "the connection to be made",
                _ => "the peer to take the last of the data",
            };
            self.fail(timed_out(what), common);
        }
        if is_due(self.next_check) {
            self.next_check = common.settings.keep_alive.into();
            if let Err(error) = self.keep_alive(common) {
                self.fail(error, common);
            }
        }
        next_call.earliest(self.give_up).earliest(self.next_check)
    }

    /// Counts checks rather than time, or a program that was itself away would blame its peer.
    fn keep_alive(&mut self, common: &mut Common) -> Result<()> {
        self.silent_checks = if mem::take(&mut self.heard) { 0 } else { self.silent_checks + 1 };
        if self.silent_checks >= MAX_SILENT_CHECKS {
            return Err(lost("the peer has shown no sign of life for six `keep_alive` times"));
        }
        let peer_has_spoken = self.credit.used() != 0 || self.credit.available() != 0;
        if self.silent_checks > 0 && peer_has_spoken {
            self.probe(common);
        }
        let idle =
            mem::replace(&mut self.frames_at_check, self.credit.used()) == self.credit.used();
        self.shedding = idle && self.theirs.slots <= MIN_SLOTS as u8 && self.peer_closed.is_none();
        self.transmit(common);
        Ok(())
    }

    fn probe(&mut self, common: &mut Common) {
        if !self.probing && self.send_room() > 0 {
            self.probing = true;
            let staged = self.stage_probe(tag::PROBE, common);
            if let Err(error) = staged.and_then(|()| self.on_pair(0, QueuePair::submit)) {
                self.fail(lost(error), common);
            }
        }
    }

    /// Whether a probe has ever been answered. If not, it sees to it that one is on its way.
    pub(in super::super) fn prove(&mut self, common: &mut Common) -> Result<bool> {
        if self.is_open()? && !self.proven {
            self.probe(common);
        }
        Ok(self.proven)
    }

    /// Stages a request that the peer's adapter answers by itself, once it has all that went before.
    /// On iWARP a WRITE completes as it leaves, so only a READ will do.
    pub(super) fn stage_probe(&mut self, tag: u64, common: &Common) -> Result<()> {
        let (address, key) = self.theirs.probe;
        match &common.adapters[self.adapter].probe {
            Some(probe) => {
                let request = Request::read(probe.slice(1..2)?, RemoteRegion::new(address, 1, key));
                self.on_pair(1, |pair| pair.stage(request.tag(tag)))
            }
            None => {
                let request = Request::write(&[], RemoteRegion::new(0, 0, 0));
                self.on_pair(1, |pair| pair.stage(request.tag(tag)))
            }
        }
    }

    pub(in super::super) fn begin_close(&mut self, deadline: Deadline, common: &mut Common) {
        if self.failure.is_some() {
            return;
        }
        if self.closing == Closing::No {
            self.closing = Closing::Draining;
        }
        self.give_up = self.give_up.earliest(deadline);
        common.wake_at(deadline);
        self.catch_up(common);
    }

    pub(super) fn advance_close(&mut self, common: &mut Common) -> Result<()> {
        // The record must come after every payload, or the peer could not take it for the end.
        if self.closing == Closing::Draining
            && self.outbox.payloads.is_empty()
            && !self.transfers.is_busy()
        {
            self.queue(Record::Close { taken: self.session.taken }, common)?;
            self.closing = Closing::Said;
            self.stage_frames(common)?;
        }
        if self.closing == Closing::Said && self.outbox.is_empty() && self.send_room() > 0 {
            self.closing = Closing::Confirming;
            self.stage_probe(tag::FAREWELL, common)?;
        }
        Ok(())
    }

    /// How a connection that has ended closed: well, if no message of ours is known to be lost.
    pub(in super::super) fn verdict(&self) -> Result<()> {
        match (self.peer_closed, self.session.sent) {
            (Some(taken), sent) if taken < sent => Err(closed(format!(
                "the peer closed the connection when it had taken {taken} of {sent} messages"
            ))),
            (None, _) if self.closing != Closing::Confirmed => {
                self.failure.clone().map_or(Ok(()), Err)
            }
            _ => Ok(()),
        }
    }

    /// Stops the connection. The first reason is the one that counts.
    #[cold]
    pub(in super::super) fn fail(&mut self, error: Error, common: &mut Common) {
        if self.failure.is_some() {
            return;
        }
        self.failure = Some(error);
        (self.give_up, self.next_check) = (Deadline::NEVER, Deadline::NEVER);
        self.dropped_some = !mem::take(&mut self.outbox).is_empty();
        if let Some(fd) = self.link.fd() {
            let _never_added = epoll::delete(&common.epoll, fd);
        }
        common.doomed.push((self.id.index, self.pair.take(), mem::take(&mut self.link)));
    }

    pub(in super::super) fn holds_requests(&self) -> bool {
        self.outstanding > 0
    }

    /// Fails all that was pending on a failed connection whose requests have come back.
    pub(in super::super) fn end(&mut self, common: &mut Common) {
        self.ended = true;
        self.shrink(common);
        if let Some(error) = self.departure() {
            self.caller.fail_all(&error);
            self.transfers.fail_all(&error);
        }
        self.mark_ready(common);
    }
}

fn explain_refusal(error: Error) -> Error {
    match Refusal::parse(error.private_data()) {
        Some(refusal) => Error::new(error.kind(), format!("{error}: {}", refusal.reason())),
        None => error,
    }
}
