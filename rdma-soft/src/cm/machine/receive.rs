//! What the peer sends about a connection that exists.

use rdma_wire::cm::{
    Confirmation, DisconnectRequest, Message, Receipt, Reject, Reply, ResolveReply, subject,
};

use super::connection::{Connection, State};
use super::timers::Timer;
use super::{Agreement, ConnectionId, Event, Machine, Offer, Route, Transport};

impl Agreement {
    /// Takes over the peer's terms.
    pub(super) fn adopt(&mut self, offer: &Offer, starting_psn: u32) {
        self.remote_qp_number = offer.qp_number;
        self.send_psn = starting_psn;
        self.responder_resources = offer.responder_resources;
        self.initiator_depth = offer.initiator_depth;
        self.rnr_retry_count = offer.rnr_retry_count;
    }
}

impl Machine {
    /// Handles a datagram that came to queue pair 1 over `route`, whose largest MTU has the code
    /// `mtu`. Whatever makes no sense is dropped.
    pub fn receive(&mut self, route: Route, mtu: u8, mad: &[u8]) {
        let Ok((transaction, message)) = Message::parse(mad) else { return };
        match message {
            Message::Request(request) => self.on_request(route, mtu, transaction, &request),
            Message::ResolveRequest(request) => {
                self.on_resolve_request(route, mtu, transaction, &request);
            }
            Message::ResolveReply(reply) => self.on_resolve_reply(route, &reply),
            Message::Receipt(receipt) => self.on_receipt(route, &receipt),
            Message::Reject(reject) => self.on_reject(route, &reject),
            Message::Reply(reply) => self.on_reply(route, transaction, &reply),
            Message::ReadyToUse(Confirmation { local_id, remote_id, .. }) => {
                if let Some(id) = self.find(route, remote_id, local_id) {
                    // A duplicate is refused, and changes nothing.
                    _ = self.data_arrived(id);
                }
            }
            Message::DisconnectRequest(request) => self.on_disconnect(route, transaction, &request),
            Message::DisconnectReply(Confirmation { local_id, remote_id, .. }) => {
                self.with(route, remote_id, local_id, |machine, connection| {
                    if connection.state == State::DisconnectSent {
                        machine.end(connection, false);
                    }
                });
            }
            _ => {}
        }
    }

    /// The connection that a message names, if its sender is that connection's peer.
    fn find(&self, route: Route, our_id: u32, their_id: u32) -> Option<ConnectionId> {
        let connection = self.connections.get(&ConnectionId(our_id))?;
        let named = connection.state == State::RequestSent || connection.remote_id == their_id;
        let connected = connection.transport != Transport::Datagram;
        (named && connected && connection.agreement.route.remote == route.remote)
            .then_some(connection.id)
    }

    fn with<T>(
        &mut self,
        route: Route,
        our_id: u32,
        their_id: u32,
        step: impl FnOnce(&mut Self, &mut Connection) -> T,
    ) -> Option<T> {
        self.update(self.find(route, our_id, their_id)?, step)
    }

    fn on_reply(&mut self, route: Route, transaction: u64, reply: &Reply) {
        let &Reply { local_id: their_id, remote_id: our_id, .. } = reply;
        let known = self.with(route, our_id, their_id, |machine, connection| {
            match connection.state {
                _ if connection.requested_service.is_some() => return false,
                State::RequestSent => machine.take_reply(connection, reply),
                State::ReplyReceived => machine.ask_for_patience(connection, subject::REPLY),
                State::Established | State::Answered => machine.resend(connection),
                State::Closed => return false,
                _ => {}
            }
            true
        });
        if known != Some(true) {
            let reject = Reject {
                local_id: our_id,
                remote_id: their_id,
                subject: subject::REPLY,
                reason: Reject::INVALID_ID,
                ..Default::default()
            };
            self.send_once(route, transaction, &Message::Reject(reject));
        }
    }

    fn take_reply(&mut self, connection: &mut Connection, reply: &Reply) {
        let offer = Offer {
            qp_number: reply.qp_number,
            responder_resources: reply.initiator_depth,
            initiator_depth: reply.responder_resources,
            flow_control: reply.flow_control,
            retry_count: 0,
            rnr_retry_count: reply.rnr_retry_count,
            srq: reply.srq,
            private_data: reply.private_data.to_vec(),
        };
        connection.remote_id = reply.local_id;
        connection.agreement.adopt(&offer, reply.starting_psn);
        connection.enter(State::ReplyReceived, None);
        self.report(connection, Event::Accepted(offer));
    }

    fn on_receipt(&mut self, route: Route, receipt: &Receipt) {
        self.with(route, receipt.remote_id, receipt.local_id, |machine, connection| {
            if let (State::RequestSent, subject::REQUEST) | (State::ReplySent, subject::REPLY) =
                (connection.state, receipt.subject)
                && let Some(timer) = &mut connection.timer
            {
                timer.extend(machine.now, receipt.service_timeout);
            }
        });
    }

    fn on_reject(&mut self, route: Route, reject: &Reject) {
        use State::*;
        // A peer that gives up on its request has not learnt our name for it.
        let our_id = match reject.remote_id {
            0 => self.requests.get(&(route.remote, reject.local_id)).map_or(0, |id| id.0),
            id => id,
        };
        // A refusal of the MTU alone names one that would do.
        let mtu = reject.info[0] >> 4;
        let only_mtu = reject.reason == Reject::INVALID_MTU && reject.info_length > 0 && mtu > 0;
        self.with(route, our_id, reject.local_id, |machine, connection| match connection.state {
            RequestSent if only_mtu => machine.lower_mtu(connection, mtu),
            RequestSent | RequestReceived | ReplySent | ReplyReceived | Established => {
                // Waiting keeps a late duplicate of the request from counting as a new one.
                connection.enter(Answered, Timer::time_wait(machine.now));
                connection.last_sent = None;
                let private_data = reject.private_data.to_vec();
                machine.report(connection, Event::Rejected { reason: reject.reason, private_data });
            }
            DisconnectSent => machine.end(connection, false),
            _ => {}
        });
    }

    fn lower_mtu(&mut self, connection: &mut Connection, mtu: u8) {
        // An MTU that is no lower answers a copy of the earlier request.
        if let Some(Message::Request(request)) = connection.last_sent.as_deref_mut()
            && mtu < request.mtu
        {
            (request.mtu, connection.agreement.path.mtu) = (mtu, mtu);
            self.resend(connection);
        }
    }

    fn on_disconnect(&mut self, route: Route, transaction: u64, request: &DisconnectRequest) {
        use State::*;
        let &DisconnectRequest { local_id: their_id, remote_id: our_id, .. } = request;
        let confirm = self.with(route, our_id, their_id, |machine, connection| {
            match connection.state {
                _ if connection.qp_number != request.remote_qp_number => false,
                // As on Linux, the confirmation waits until the application has stopped its side.
                ReplySent | Established => {
                    // Only a peer that saw the connection established disconnects: its RTU was lost.
                    if connection.state == ReplySent {
                        machine.report(connection, Event::Established);
                    }
                    trace!(
                        INFO,
                        "disconnected",
                        peer = route.remote,
                        id = our_id,
                        cause = "the peer asked"
                    );
                    connection.transaction = transaction;
                    connection.enter(DisconnectReceived, None);
                    machine.report(connection, Event::Disconnected { timed_out: false });
                    false
                }
                DisconnectSent => {
                    machine.end(connection, false);
                    true
                }
                TimeWait | Answered | Closed => true,
                RequestSent | RequestReceived | ReplyReceived | DisconnectReceived => false,
            }
        });
        // A connection that we have forgotten is certainly over.
        if confirm.unwrap_or(true) {
            let reply =
                Confirmation { local_id: our_id, remote_id: their_id, ..Default::default() };
            self.send_once(route, transaction, &Message::DisconnectReply(reply));
        }
    }

    fn on_resolve_reply(&mut self, route: Route, reply: &ResolveReply) {
        self.update(ConnectionId(reply.request_id), |machine, connection| {
            if (connection.state, connection.transport) != (State::RequestSent, Transport::Datagram)
                || connection.agreement.route.remote != route.remote
            {
                return;
            }
            let private_data = reply.private_data.to_vec();
            let event = match reply.status {
                ResolveReply::SUCCESS => Event::Resolved {
                    offer: Offer { qp_number: reply.qp_number, private_data, ..Default::default() },
                    qkey: reply.qkey,
                },
                status => Event::Unresolved { status, private_data },
            };
            connection.enter(State::Closed, None);
            machine.report(connection, event);
        });
    }
}
