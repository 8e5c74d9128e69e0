//! The state of one connection.

use std::net::IpAddr;
use std::time::Duration;

use rdma_wire::cm::{Confirmation, Message, Reject};

use super::timers::Timer;
use super::{Agreement, ConnectionId, ListenerId, Path, Route, Transport};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum State {
    RequestSent,
    RequestReceived,
    ReplySent,
    ReplyReceived,
    Established,
    DisconnectSent,
    DisconnectReceived,
    /// Disconnected, but packets may still be under way.
    TimeWait,
    /// We refused, or answered a datagram request. A duplicate gets the same answer.
    Answered,
    Closed,
}

#[derive(Debug)]
pub(super) struct Connection {
    pub(super) id: ConnectionId,
    /// The peer's name for the connection; 0 until it is known.
    pub(super) remote_id: u32,
    pub(super) state: State,
    pub(super) transport: Transport,
    /// The service that the peer asked for, if it was the peer who asked.
    pub(super) requested_service: Option<u64>,
    /// The listener in whose backlog the request still waits.
    pub(super) backlog: Option<ListenerId>,
    pub(super) transaction: u64,
    pub(super) qp_number: u32,
    pub(super) agreement: Agreement,
    pub(super) last_sent: Option<Box<Message>>,
    pub(super) timer: Option<Timer>,
    /// When to conclude that the peer's device has closed.
    pub(super) peer_gone: Option<Duration>,
    /// When the owner let go.
    pub(super) released: Option<Duration>,
}

impl Connection {
    pub(super) fn new(
        id: ConnectionId,
        state: State,
        transport: Transport,
        route: Route,
        path: Path,
        random: &mut fastrand::Rng,
    ) -> Self {
        Self {
            id,
            remote_id: 0,
            state,
            transport,
            requested_service: None,
            backlog: None,
            transaction: random.u64(..),
            qp_number: 0,
            agreement: Agreement {
                route,
                path,
                remote_qp_number: 0,
                send_psn: 0,
                receive_psn: random.u32(..1 << 24),
                responder_resources: 0,
                initiator_depth: 0,
                retry_count: 0,
                rnr_retry_count: 0,
            },
            last_sent: None,
            timer: None,
            peer_gone: None,
            released: None,
        }
    }

    pub(super) fn enter(&mut self, state: State, timer: Option<Timer>) {
        self.state = state;
        self.timer = timer;
    }

    pub(super) fn deadline(&self) -> Option<Duration> {
        self.timer.map(Timer::deadline).into_iter().chain(self.peer_gone).min()
    }

    /// The address of the peer's device.
    pub(super) fn peer(&self) -> IpAddr {
        self.agreement.route.remote
    }

    pub(super) fn trace_established(&self) {
        let (qp, peer_qp) = (self.qp_number, self.agreement.remote_qp_number);
        trace!(INFO, "connected", peer = self.peer(), id = self.id.0, qp = qp, peer_qp = peer_qp);
    }

    /// What a duplicate of the peer's request would be known by.
    pub(super) fn request_key(&self) -> Option<(IpAddr, u32)> {
        self.requested_service.map(|_| (self.agreement.route.remote, self.remote_id))
    }

    pub(super) fn confirmation(&self) -> Confirmation {
        Confirmation { local_id: self.id.0, remote_id: self.remote_id, ..Default::default() }
    }

    pub(super) fn rejection(&self, subject: u8, reason: u16) -> Reject {
        let (local_id, remote_id) = (self.id.0, self.remote_id);
        Reject { local_id, remote_id, subject, reason, ..Default::default() }
    }
}
