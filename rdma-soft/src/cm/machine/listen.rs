//! Listeners, and the requests that arrive for them.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};

use rdma_wire::cm::{
    IpHeader, Message, Receipt, Reject, Request, ResolveReply, ResolveRequest, ServiceId, subject,
};

use super::connection::{Connection, State};
use super::timers::{BACKLOG_TIMEOUT, SERVICE_TIMEOUT};
use super::{
    ConnectionId, Endpoints, Event, ListenerId, Machine, Offer, Path, Route, Service, Transport,
    rejection_cause,
};

#[derive(Debug)]
pub(super) struct Listener {
    service: Service,
    waiting: usize,
}

pub(super) type Listeners = BTreeMap<ListenerId, Listener>;

impl Service {
    fn serves(&self, service: ServiceId, address: IpAddr) -> bool {
        let own = self.address.ip();
        let same_family = own.is_ipv4() == address.is_ipv4();
        let in_wildcard = own.is_unspecified() && (same_family || own.is_ipv6() && !self.only_v6);
        (self.space, self.address.port()) == (service.space, service.port)
            && (own == address || in_wildcard)
    }
}

/// A request that has found its listener.
struct Match<'a> {
    listener: ListenerId,
    transport: Transport,
    endpoints: Endpoints,
    private_data: &'a [u8],
}

impl Machine {
    /// Starts to take requests, or changes the backlog.
    pub fn listen(&mut self, listener: ListenerId, service: Service) {
        let entry = self.listeners.entry(listener).or_insert(Listener { service, waiting: 0 });
        entry.service = service;
    }

    /// Stops taking requests. Those already reported stay the caller's to release.
    pub fn unlisten(&mut self, listener: ListenerId) {
        self.listeners.remove(&listener);
    }

    /// Frees a request's place in its listener's backlog, once the application has it.
    pub fn take_from_backlog(&mut self, id: ConnectionId) {
        let listener = self.connections.get_mut(&id).and_then(|request| request.backlog.take());
        if let Some(listener) = listener.and_then(|listener| self.listeners.get_mut(&listener)) {
            listener.waiting = listener.waiting.saturating_sub(1);
        }
    }

    pub(super) fn on_request(&mut self, route: Route, mtu: u8, transaction: u64, req: &Request) {
        if self.answer_duplicate(route, req.local_id) {
            return;
        }
        let transport = match (req.transport, req.extended_transport) {
            (Request::RELIABLE, 0) => Some(Transport::Reliable),
            (Request::UNRELIABLE, 0) => Some(Transport::Unreliable),
            _ => None,
        };
        let mut reject =
            Reject { remote_id: req.local_id, subject: subject::REQUEST, ..Default::default() };
        reject.reason = match self.find_listener(route, req.service, &req.private_data) {
            None => Reject::INVALID_SERVICE,
            Some(found) if Some(found.transport) != transport => Reject::INVALID_TRANSPORT,
            Some(_) if !(1..=mtu).contains(&req.mtu) => {
                (reject.info_length, reject.info[0]) = (1, mtu << 4);
                Reject::INVALID_MTU
            }
            Some(found) => return self.admit_request(route, transaction, req, &found),
        };
        trace!(
            INFO,
            "request refused",
            peer = route.remote,
            cause = rejection_cause(reject.reason)
        );
        self.send_once(route, transaction, &Message::Reject(reject));
    }

    fn admit_request(&mut self, route: Route, transaction: u64, req: &Request, found: &Match) {
        let path = Path {
            mtu: req.mtu,
            traffic_class: req.primary.traffic_class,
            flow_label: req.primary.flow_label,
            hop_limit: req.primary.hop_limit,
            ack_timeout: req.primary.ack_timeout,
        };
        let offer = Offer {
            qp_number: req.qp_number,
            responder_resources: req.initiator_depth,
            initiator_depth: req.responder_resources,
            flow_control: req.flow_control,
            retry_count: req.retry_count,
            rnr_retry_count: req.rnr_retry_count,
            srq: req.srq,
            private_data: found.private_data.to_vec(),
        };
        let mut connection = self.incoming(route, path, found);
        (connection.remote_id, connection.transaction) = (req.local_id, transaction);
        connection.requested_service = Some(req.service);
        connection.agreement.retry_count = req.retry_count;
        connection.agreement.adopt(&offer, req.starting_psn);
        self.admit(connection, found, offer);
    }

    pub(super) fn on_resolve_request(
        &mut self,
        route: Route,
        mtu: u8,
        transaction: u64,
        req: &ResolveRequest,
    ) {
        if self.answer_duplicate(route, req.request_id) {
            return;
        }
        let found = self.find_listener(route, req.service, &req.private_data);
        let Some(found) = found.filter(|found| found.transport == Transport::Datagram) else {
            trace!(
                INFO,
                "request refused",
                peer = route.remote,
                cause = rejection_cause(Reject::INVALID_SERVICE)
            );
            let reply = ResolveReply {
                request_id: req.request_id,
                status: ResolveReply::UNSUPPORTED,
                service: req.service,
                ..Default::default()
            };
            return self.send_once(route, transaction, &Message::ResolveReply(reply));
        };
        let mut connection = self.incoming(route, Path::with_mtu(mtu), &found);
        (connection.remote_id, connection.transaction) = (req.request_id, transaction);
        connection.requested_service = Some(req.service);
        let offer = Offer { private_data: found.private_data.to_vec(), ..Default::default() };
        self.admit(connection, &found, offer);
    }

    fn incoming(&mut self, route: Route, path: Path, found: &Match) -> Connection {
        let id = self.unused_id();
        Connection::new(id, State::RequestReceived, found.transport, route, path, &mut self.random)
    }

    /// A full backlog drops the request, and answers with an MRA so that the peer goes on trying.
    fn admit(&mut self, mut connection: Connection, found: &Match, offer: Offer) {
        let &Match { listener, endpoints, .. } = found;
        if let Some(Listener { service, waiting }) = self.listeners.get_mut(&listener)
            && *waiting < service.backlog
        {
            *waiting += 1;
            connection.backlog = Some(listener);
            self.report(&connection, Event::Requested { listener, endpoints, offer });
            return self.store(connection);
        }
        let route = connection.agreement.route;
        trace!(
            DEBUG,
            "request deferred",
            peer = route.remote,
            cause = "the listener's backlog is full"
        );
        if connection.transport != Transport::Datagram {
            let receipt = Receipt {
                remote_id: connection.remote_id,
                subject: subject::REQUEST,
                service_timeout: BACKLOG_TIMEOUT,
                ..Default::default()
            };
            self.send_once(route, connection.transaction, &Message::Receipt(receipt));
        }
    }

    fn find_listener<'a>(&self, route: Route, service: u64, data: &'a [u8]) -> Option<Match<'a>> {
        let service = ServiceId::parse(service)?;
        let (IpHeader { source, destination }, private_data) = IpHeader::parse(data)?;
        let destination = destination.to_canonical();
        let mut remote = SocketAddr::new(source.ip().to_canonical(), source.port());
        // Another host gets only what listens on the address that it sent to, under its true name.
        if !route.remote.is_loopback() {
            remote.set_ip(route.remote);
            if destination != route.local {
                return None;
            }
        }
        let (&listener, found) = (self.listeners.iter())
            .filter(|(_, listener)| listener.service.serves(service, destination))
            .min_by_key(|(_, listener)| listener.service.address.ip().is_unspecified())?;
        let endpoints = Endpoints { local: SocketAddr::new(destination, service.port), remote };
        Some(Match { listener, transport: found.service.transport, endpoints, private_data })
    }

    /// Whether the request has been seen before.
    fn answer_duplicate(&mut self, route: Route, remote_id: u32) -> bool {
        let Some(&id) = self.requests.get(&(route.remote, remote_id)) else { return false };
        self.update(id, |machine, connection| match (connection.state, connection.transport) {
            (State::RequestReceived, Transport::Datagram) => {}
            (State::RequestReceived, _) => machine.ask_for_patience(connection, subject::REQUEST),
            (State::ReplySent | State::Answered, _) => machine.resend(connection),
            _ => {}
        });
        true
    }

    /// Answers a repeated message that the application has not dealt with yet.
    pub(super) fn ask_for_patience(&mut self, connection: &Connection, subject: u8) {
        let receipt = Receipt {
            local_id: connection.id.0,
            remote_id: connection.remote_id,
            subject,
            service_timeout: SERVICE_TIMEOUT,
            ..Default::default()
        };
        let route = connection.agreement.route;
        self.send_once(route, connection.transaction, &Message::Receipt(receipt));
    }
}
