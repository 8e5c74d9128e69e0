//! Connects a channel's queue pair, by the connection manager or by an offer.

use std::mem;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use rustix::event::epoll;

use super::carrier::tag;
use super::{Channel, Common};
use crate::transport::errors::{invalid, lost};
use crate::transport::machine::{Carrier, Certainty, Event};
use crate::transport::transfer::domain_name;
use crate::transport::wire::{Hello, Refusal};
use crate::transport::{random, trace};
use crate::{Address, Deadline, Error, ErrorKind, Init, Loss, QueuePair, Rc, Result, cm};

/// A client that a busy server turns away waits about so long, and twice as long each further time.
const FIRST_BACKOFF: Duration = Duration::from_millis(20);
const LONGEST_BACKOFF: Duration = Duration::from_secs(1);
/// How often it dials again if the server says that it is busy, and if it says nothing.
const BUSY_REDIALS: u32 = 60;
const BLIND_REDIALS: u32 = 12;

/// What connects the queue pair.
#[derive(Default)]
pub enum Manager {
    /// Nothing, or nothing any more.
    #[default]
    Absent,
    /// It waits for the answer to an offer.
    Offered(QueuePair<Rc, Init>),
    Shaking(cm::Handshake),
    Connected(cm::Connection),
}

impl Manager {
    pub(super) fn fd(&self) -> Option<BorrowedFd<'_>> {
        match self {
            Self::Shaking(handshake) => Some(handshake.as_fd()),
            Self::Connected(connection) => Some(connection.as_fd()),
            Self::Absent | Self::Offered(_) => None,
        }
    }
}

/// Whom this end dialled, and how that is going.
#[derive(Clone)]
pub struct Dial {
    pub server: Vec<SocketAddr>,
    /// In place of the settings'.
    pub flow_label: Option<u32>,
    pub deadline: Deadline,
    pub redials: u32,
    /// Set while the server's refusal is kept from the program, since it may not be the last word.
    pub redial_at: Option<Instant>,
}

impl Dial {
    pub fn new(server: Vec<SocketAddr>, flow_label: Option<u32>, deadline: Deadline) -> Self {
        Self { server, flow_label, deadline, redials: 0, redial_at: None }
    }

    /// Plans another attempt after a rejection, if one may succeed, and says what the rejection means.
    fn after_rejection(&mut self, error: Error) -> Error {
        let refusal = Refusal::parse(error.private_data());
        let (most, reason) = match refusal {
            Some(busy @ Refusal::Busy) => (BUSY_REDIALS, busy.reason()),
            Some(refusal) => (0, refusal.reason()),
            // Linux rejects so when a listener's backlog is full.
            None if error.private_data().iter().all(|&byte| byte == 0) => (
                BLIND_REDIALS,
                "it gave no reason, as happens when more clients come at once than a server's \
                 backlog holds",
            ),
            None => return error,
        };
        // Clients that were turned away together must not come back together.
        let backoff = (FIRST_BACKOFF * (1 << self.redials.min(8))).min(LONGEST_BACKOFF);
        let at = Instant::now() + backoff * (128 + u32::from(random() as u8)) / 256;
        let is_in_time = self.deadline.instant().is_none_or(|deadline| at + backoff < deadline);
        self.redial_at = (self.redials < most && is_in_time).then_some(at);
        Error::new(error.kind(), format!("{error}: {reason}"))
    }
}

impl Channel {
    /// Posts the first receives, about `credits` of them, and gives what to tell the peer.
    pub fn prepare(
        &mut self,
        pair: &mut QueuePair<Rc, Init>,
        credits: u16,
        common: &mut Common,
    ) -> Result<Hello> {
        let (machine, mut verbs) = self.parts(common);
        for _ in 0..machine.first_credits(credits, &mut verbs) {
            let frame = verbs.buffers().frame().map_err(|shortage| shortage.cause)?;
            verbs.link.outstanding += 1;
            let posted = pair.post_receive(frame, tag::FRAME_RECEIVE.into());
            posted.map_err(|error| verbs.take_back(error))?;
        }
        let adapter = &common.adapters[self.link.adapter];
        let probe = adapter.probe.as_ref().map(|probe| probe.remote());
        let probe = probe.map_or((0, 0), |probe| (probe.address(), probe.key()));
        Ok(self.machine.hello(domain_name(&adapter.buffers.domain), probe))
    }

    pub fn set_manager(&mut self, manager: Manager, common: &Common) -> Result<()> {
        self.link.manager = manager;
        let Some(fd) = self.link.manager.fd() else { return Ok(()) };
        let data = epoll::EventData::new_u64(self.link.id.index as u64);
        epoll::add(&common.epoll, fd, data, epoll::EventFlags::IN)
            .map_err(|errno| Error::os("watch a connection", errno))
    }

    pub fn take_answer(
        &mut self,
        peer: Hello,
        address: &Address,
        common: &mut Common,
    ) -> Result<()> {
        if !matches!(self.link.manager, Manager::Offered(_)) {
            let departure = self.machine.departure();
            return Err(departure.unwrap_or_else(|| invalid("no offer awaits an answer")));
        }
        self.machine.on_hello(peer)?;
        if let Manager::Offered(pair) = mem::take(&mut self.link.manager) {
            match pair.connect(address) {
                Ok(pair) => self.establish(pair, common),
                Err(refused) => self.fail(refused.into(), Certainty::Cause, common),
            }
        }
        Ok(())
    }

    pub fn establish(&mut self, pair: QueuePair, common: &mut Common) {
        let device = common.adapters[self.link.adapter].device_name();
        trace::connected(self.machine.session.id, device, self.link.addresses.map(|it| it.1));
        self.link.pair = Some(pair);
        let (machine, verbs) = &mut self.parts(common);
        machine.on_established(verbs);
    }

    pub fn fail(&mut self, error: Error, certainty: Certainty, common: &mut Common) {
        let (machine, verbs) = &mut self.parts(common);
        machine.fail(error, certainty, verbs);
    }

    /// Acts on the connection manager's events.
    pub fn poll_manager(&mut self, common: &mut Common) {
        if let Err(mut error) = self.shake_hands(common) {
            if let (ErrorKind::Rejected, Some(dial)) = (error.kind(), &mut self.link.dial) {
                error = dial.after_rejection(error);
                dial.redial_at.inspect(|_| trace::redialling(self.machine.session.id, &error));
            }
            return self.fail(error, Certainty::Cause, common);
        }
        if let Manager::Connected(connection) = &mut self.link.manager
            && connection.is_closed().unwrap_or(true)
        {
            let error = lost(Loss::Peer, "the peer went away without closing it");
            self.fail(error, Certainty::Symptom, common);
        }
    }

    fn shake_hands(&mut self, common: &mut Common) -> Result<()> {
        let Manager::Shaking(handshake) = &mut self.link.manager else { return Ok(()) };
        let Some((pair, connection)) = handshake.progress()? else { return Ok(()) };
        let peer = Hello::parse(connection.private_data());
        self.link.addresses = Some((connection.local_addr(), connection.peer_addr()));
        self.link.manager = Manager::Connected(connection);
        if self.machine.peer().is_none() {
            let peer = peer.map_err(|why| Error::new(ErrorKind::Protocol, why.reason()))?;
            self.machine.on_hello(peer)?;
        }
        self.establish(pair, common);
        Ok(())
    }

    /// When a failed handshake is to be tried again, if it is.
    pub fn redial_at(&self) -> Option<Instant> {
        self.link.dial.as_ref()?.redial_at
    }

    /// Makes the last refusal final. The endpoint must then release the connection.
    pub fn stop_redialling(&mut self, common: &mut Common) {
        if self.link.dial.as_mut().and_then(|dial| dial.redial_at.take()).is_some() {
            self.parts(common).1.report(Event::Failed);
        }
    }
}
