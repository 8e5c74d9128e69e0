//! A queue pair, and its states.

use std::net::Ipv4Addr;

use rdma_wire::{Header, Mtu, Operation, Psn, Transport};

use super::payload::Payload;
use super::requester::Requester;
use super::responder::Responder;
use super::ring::Sharing;
use super::roce::Pacer;
use super::schedule::Ticket;
use super::{
    Access, Common, Completion, CqId, DomainId, Event, Kind, NEVER, Path, QpEvent, ReceiveQueue,
    ReceiveRequest, Refusal, SrqId, Time,
};
use crate::Status;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    Reset,
    Init,
    ReadyToReceive,
    ReadyToSend,
    /// Finishes the sends that have begun, and begins no more.
    Draining,
    Error,
}

/// What is fixed when a queue pair is made.
#[derive(Clone, Copy, Debug)]
pub struct QpConfig {
    pub transport: Transport,
    pub domain: DomainId,
    pub send_cq: CqId,
    pub receive_cq: CqId,
    pub srq: Option<SrqId>,
    pub send_depth: usize,
    pub receive_depth: usize,
}

/// What state changes set. Timers and counts have the verbs' encodings.
#[derive(Clone, Copy, Debug)]
pub struct Attributes {
    pub access: Access,
    pub qkey: u32,
    pub path: Path,
    pub mtu: Mtu,
    pub peer_qp: u32,
    pub receive_psn: Psn,
    pub send_psn: Psn,
    pub timeout: u8,
    pub retries: u8,
    pub rnr_retries: u8,
    pub rnr_timer: u8,
    /// How many READs and atomics this end keeps outstanding.
    pub initiator_depth: u8,
    /// How many the peer may.
    pub responder_depth: u8,
    pub notify_drained: bool,
}

impl Default for Attributes {
    fn default() -> Self {
        Self {
            access: Access::empty(),
            qkey: 0,
            path: Path::new(Ipv4Addr::UNSPECIFIED.into(), Ipv4Addr::UNSPECIFIED.into()),
            mtu: Mtu::MAX,
            peer_qp: 0,
            receive_psn: Psn::new(0),
            send_psn: Psn::new(0),
            timeout: 0,
            retries: 0,
            rnr_retries: 0,
            rnr_timer: 0,
            initiator_depth: 0,
            responder_depth: 0,
            notify_drained: false,
        }
    }
}

#[derive(Debug)]
pub struct Qp {
    pub(super) number: u32,
    pub(super) config: QpConfig,
    pub(super) state: State,
    pub(super) attributes: Attributes,
    pub(super) requester: Requester,
    pub(super) responder: Responder,
    pub(super) receives: ReceiveQueue,
    pub(super) pacer: Pacer,
    /// When the pacer will let a waiting packet go.
    pub(super) paced_until: Time,
    pub(super) ticket: Ticket,
    pub(super) sharing: Sharing,
    pub(super) next_notification: Time,
    established: bool,
}

impl Qp {
    pub(super) fn new(number: u32, config: QpConfig) -> Self {
        Self {
            number,
            config,
            state: State::Reset,
            attributes: Attributes::default(),
            requester: Requester::new(Psn::new(0), 0),
            responder: Responder::new(Psn::new(0)),
            receives: ReceiveQueue::new(config.domain, config.receive_depth),
            pacer: Pacer::default(),
            paced_until: NEVER,
            ticket: Ticket::default(),
            sharing: Sharing::default(),
            next_notification: 0,
            established: false,
        }
    }

    pub fn state(&self) -> State {
        self.state
    }

    /// The PSNs that the peer is to acknowledge and to send next. Each moves as the peer is heard.
    pub fn psns(&self) -> (Psn, Psn) {
        (self.requester.unacknowledged_psn(), self.responder.expected_psn())
    }

    pub fn is_draining(&self) -> bool {
        self.state == State::Draining && self.requester.has_begun()
    }

    pub(super) fn is_reliable(&self) -> bool {
        self.config.transport == Transport::Rc
    }

    pub(super) fn raise(&self, common: &mut Common, event: QpEvent) {
        common.events.push_back(Event::Qp(self.number, event));
    }

    #[inline]
    pub(super) fn header(&self, operation: Operation, sequence: u64) -> Header {
        let psn = Psn::new(sequence as u32);
        Header::new(self.config.transport, operation, self.attributes.peer_qp, psn)
    }

    /// Makes a state change that the caller has found legal.
    pub(super) fn modify(&mut self, common: &mut Common, state: State, attributes: Attributes) {
        let rights = |it: &Attributes| (it.access, it.responder_depth);
        if rights(&self.attributes) != rights(&attributes) {
            self.sharing.void_ticket();
        }
        self.attributes = attributes;
        match (self.state, state) {
            (_, State::Reset) => {
                self.return_claimed_receive(common);
                *self = Self::new(self.number, self.config);
            }
            (_, State::Error) => {
                self.responder.forget_replies();
                self.fail(common);
            }
            (State::Init, State::ReadyToReceive) => {
                self.responder = Responder::new(attributes.receive_psn);
            }
            (State::ReadyToReceive, State::ReadyToSend) => {
                self.requester = Requester::new(attributes.send_psn, common.tuning.window);
            }
            _ => {}
        }
        self.state = state;
        self.retire(common);
    }

    /// Reports why it is about to [`fail`](Self::fail).
    #[cold]
    pub(super) fn trace_failure(&self, status: Status, cause: &'static str) {
        let Attributes { path, peer_qp, .. } = self.attributes;
        trace!(
            WARN,
            "queue pair failed",
            qp = self.number,
            peer = path.destination,
            peer_qp = peer_qp,
            status = status.name(),
            cause = cause
        );
    }

    /// Enters the error state, and flushes both queues.
    pub(super) fn fail(&mut self, common: &mut Common) {
        if std::mem::replace(&mut self.state, State::Error) == State::Error {
            return;
        }
        self.sharing.void_ticket();
        self.sharing.lanes = Default::default();
        self.flush_sends(common);
        let claimed = self.responder.claimed.take().map(|claimed| claimed.request);
        for request in claimed.into_iter().chain(std::mem::take(&mut self.receives.requests)) {
            self.fail_receive(common, request.id, Status::Flushed);
        }
        if self.config.srq.is_some() {
            self.raise(common, QpEvent::LastReceive);
        }
    }

    pub(super) fn fail_receive(&self, common: &mut Common, id: u64, status: Status) {
        let completion = Completion::new(id, self.number, Kind::Receive, Err(status));
        common.complete(self.config.receive_cq, completion);
    }

    #[inline]
    pub(super) fn post_receive(
        &mut self,
        common: &mut Common,
        request: ReceiveRequest,
    ) -> Result<(), Refusal> {
        match self.state {
            _ if self.config.srq.is_some() => return Err(Refusal::Invalid),
            State::Reset => return Err(Refusal::Invalid),
            State::Error => self.fail_receive(common, request.id, Status::Flushed),
            _ => self.receives.post(request)?,
        }
        Ok(())
    }

    /// Takes what has come from its peer, by either link.
    #[inline]
    pub(super) fn receive_connected(
        &mut self,
        common: &mut Common,
        header: &Header,
        payload: &(impl Payload + ?Sized),
    ) {
        if self.state == State::ReadyToReceive && !std::mem::replace(&mut self.established, true) {
            self.raise(common, QpEvent::Established);
        }
        match header.operation {
            Operation::Acknowledge(_)
            | Operation::AtomicAcknowledge { .. }
            | Operation::ReadResponse { .. } => self.receive_response(common, header, payload),
            _ if self.is_reliable() => self.receive_reliably(common, header, payload),
            _ => self.receive_unreliably(common, header, payload),
        }
    }

    #[inline]
    pub(super) fn deadline(&self) -> Time {
        self.paced_until.min(self.requester.deadline()).min(self.responder.deadline())
    }

    pub(super) fn expire(&mut self, common: &mut Common, is_queued: bool) {
        if self.paced_until <= common.now {
            self.paced_until = NEVER;
        }
        self.responder.settle(common.now);
        self.expire_requester(common, is_queued);
    }
}
