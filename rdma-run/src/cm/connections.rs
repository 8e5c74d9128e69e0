//! Connecting and disconnecting, and looking up a datagram service.

use std::fs;
use std::rc::Rc;

use rdma_sys::*;
use zerocopy::IntoBytes;

use super::abi::{Accept, Connect, DatagramParameters, Event, Parameters, Reject};
use super::addresses::{QUEUE_KEY, is_any};
use super::{Id, Manager, Request, State};
use crate::call::{Result, padded};

/// The room for private data in each message, which always arrives at its full length.
const REQUEST_DATA: u8 = 56;
const REPLY_DATA: u8 = 196;
const REJECTION_DATA: u8 = 148;
const LOOKUP_DATA: u8 = 180;
const LOOKUP_REPLY_DATA: u8 = 136;

/// Reasons for a rejection.
const TIMED_OUT: i32 = 4;
const NO_SERVICE: i32 = 8;
const BY_CONSUMER: i32 = 28;

impl Manager {
    pub(super) fn connect(&mut self, request: &Request) -> Result<()> {
        let offer: Connect = request.parse();
        let (number, id) = (offer.id, self.owned(request, offer.id)?);
        require!(id.state == State::RouteResolved, INVAL, "the id is {:?}", id.state);
        let room = if id.is_datagram { LOOKUP_DATA } else { REQUEST_DATA };
        check_data(offer.parameters.data_length, room)?;
        (id.offer, id.state, id.retry_count) =
            (offer, State::RequestSent, offer.parameters.retry_count.min(7));
        id.psns[0] = psn_of(number);
        let client = id.clone();
        if client.far.is_none() {
            self.id(number).state = State::Closed;
            self.notify(
                number,
                Event {
                    kind: RDMA_CM_EVENT_UNREACHABLE,
                    status: -libc::ETIMEDOUT,
                    ..Event::default()
                },
            );
            return Ok(());
        }
        let Some(&listener) = self.numbers_where(|id| id.listens_for(&client)).first() else {
            self.turn_down(number, NO_SERVICE, &[]);
            return Ok(());
        };
        let State::Listening { backlog: backlog @ 1.. } = &mut self.id(listener).state else {
            self.turn_down(number, BY_CONSUMER, &[]);
            return Ok(());
        };
        *backlog -= 1;
        let Id { channel, user_id, type_of_service, ack_timeout, .. } = *self.id(listener);
        let child = self.add(Id {
            channel,
            port_space: client.port_space,
            is_datagram: client.is_datagram,
            state: State::RequestReceived,
            source: client.destination,
            destination: client.source,
            near: client.far,
            far: client.near,
            peer: Some(number),
            offer: Connect { parameters: as_received(&offer.parameters, room), ..offer },
            peers_offer: offer,
            psns: [psn_of(!number), client.psns[0]],
            retry_count: client.retry_count,
            type_of_service: if type_of_service == 0 {
                client.type_of_service
            } else {
                type_of_service
            },
            ack_timeout: ack_timeout.or(client.ack_timeout),
            ..Id::default()
        });
        self.id(number).peer = Some(child);
        let event = if client.is_datagram {
            datagram_event(
                RDMA_CM_EVENT_CONNECT_REQUEST,
                DatagramParameters::default(),
                &offer.parameters,
                room,
            )
        } else {
            connection_event(RDMA_CM_EVENT_CONNECT_REQUEST, &offer, room)
        };
        self.enqueue(listener, Event { user_id, id: child, ..event });
        Ok(())
    }

    /// With parameters this is the server's reply, and without them the client's ready-to-use.
    pub(super) fn accept(&mut self, request: &Request) -> Result<()> {
        let Accept { user_id, connect: offer } = request.parse();
        let (number, id) = (offer.id, self.owned(request, offer.id)?);
        let peer = match (id.state, offer.parameters.valid, id.peer) {
            (State::ReplyReceived, 0, Some(server)) => {
                id.state = State::Established;
                self.establish(server);
                return Ok(());
            }
            (State::RequestReceived, 1.., Some(client)) => client,
            (state, ..) => return Err(refusal!(INVAL, "the id is {state:?}")),
        };
        let room = if id.is_datagram { LOOKUP_REPLY_DATA } else { REPLY_DATA };
        check_data(offer.parameters.data_length, room)?;
        (id.user_id, id.offer, id.state) = (user_id, offer, State::ReplySent);
        let (psn, client) = (id.psns[0], self.id(peer));
        let event = if client.is_datagram {
            let queue_key = if offer.parameters.queue_key == 0 {
                QUEUE_KEY
            } else {
                offer.parameters.queue_key
            };
            let (queue_pair, path) = (offer.parameters.queue_pair, client.path());
            let found =
                DatagramParameters { queue_pair, queue_key, path, ..DatagramParameters::default() };
            self.part(number);
            datagram_event(RDMA_CM_EVENT_ESTABLISHED, found, &offer.parameters, room)
        } else {
            // The server has the last word on the READ depths.
            client.offer.parameters = as_received(&offer.parameters, room);
            (client.peers_offer, client.psns[1], client.state) = (offer, psn, State::ReplyReceived);
            connection_event(RDMA_CM_EVENT_CONNECT_RESPONSE, &offer, room)
        };
        self.notify(peer, event);
        Ok(())
    }

    /// The program has seen a message before the ready-to-use.
    pub(super) fn force_established(&mut self, request: &Request) -> Result<()> {
        let number = request.parse();
        let state = self.owned(request, number)?.state;
        require!(state != State::Established, ISCONN, "the connection is established");
        require!(state == State::ReplySent, INVAL, "the id is {state:?}");
        self.establish(number);
        Ok(())
    }

    fn establish(&mut self, server: u32) {
        if self.id(server).state == State::ReplySent {
            self.id(server).state = State::Established;
            self.notify(server, Event { kind: RDMA_CM_EVENT_ESTABLISHED, ..Event::default() });
        }
    }

    pub(super) fn reject(&mut self, request: &Request) -> Result<()> {
        let Reject { id: number, data_length, reason, data, .. } = request.parse();
        let id = self.owned(request, number)?;
        check_data(data_length, if id.is_datagram { LOOKUP_REPLY_DATA } else { REJECTION_DATA })?;
        let is_pending = matches!(
            id.state,
            State::RequestSent | State::RequestReceived | State::ReplySent | State::ReplyReceived
        );
        let peer = id
            .peer
            .filter(|_| is_pending)
            .ok_or_else(|| refusal!(INVAL, "the id is {:?}", id.state))?;
        self.turn_down(
            peer,
            if reason == 0 { BY_CONSUMER } else { reason.into() },
            &data[..data_length.into()],
        );
        Ok(())
    }

    /// Tells the id that it has been rejected.
    fn turn_down(&mut self, number: u32, reason: i32, data: &[u8]) {
        const UNSUPPORTED: i32 = 1;
        const REJECTED: i32 = 2;
        self.part(number);
        let parameters = Parameters {
            data: padded(data),
            data_length: data.len() as u8,
            ..Parameters::default()
        };
        let event = if self.id(number).is_datagram {
            let status = if reason == NO_SERVICE { UNSUPPORTED } else { REJECTED };
            let nowhere = DatagramParameters::default();
            Event {
                status,
                ..datagram_event(RDMA_CM_EVENT_UNREACHABLE, nowhere, &parameters, LOOKUP_REPLY_DATA)
            }
        } else {
            let offer = Connect { parameters, ..Connect::default() };
            Event {
                status: reason,
                ..connection_event(RDMA_CM_EVENT_REJECTED, &offer, REJECTION_DATA)
            }
        };
        self.notify(number, event);
    }

    /// Closes an id and its peer, with no event.
    fn part(&mut self, number: u32) {
        for number in [Some(number), self.id(number).peer].into_iter().flatten() {
            let id = self.id(number);
            (id.peer, id.state) = (None, State::Closed);
        }
    }

    pub(super) fn disconnect(&mut self, request: &Request) -> Result<()> {
        let number = request.parse();
        let state = self.owned(request, number)?.state;
        let has_tried = !matches!(
            state,
            State::Idle | State::Bound | State::AddressResolved | State::RouteResolved
        );
        require!(has_tried, INVAL, "the id is {state:?}");
        self.send_disconnect(number);
        Ok(())
    }

    /// Sends a DREQ, or the DREP for the peer's. Whoever asks hears only when the other has answered.
    fn send_disconnect(&mut self, number: u32) {
        let disconnected = Event { kind: RDMA_CM_EVENT_DISCONNECTED, ..Event::default() };
        match (self.id(number).state, self.id(number).peer) {
            (State::Established, Some(peer)) => {
                (self.id(number).state, self.id(peer).state) =
                    (State::DisconnectSent, State::DisconnectReceived);
                self.notify(peer, disconnected);
            }
            (State::DisconnectReceived, Some(peer)) => {
                self.part(number);
                self.notify(peer, disconnected);
            }
            _ => {}
        }
    }

    /// Says to the peer what the kernel says when an id is destroyed.
    pub(super) fn hang_up(&mut self, number: u32) {
        match (self.id(number).state, self.id(number).peer) {
            (State::Listening { .. }, _) => {
                let id = self.id(number).clone();
                _ = fs::remove_file(self.listening_file(&id));
            }
            (State::RequestSent, Some(peer)) => self.turn_down(peer, TIMED_OUT, &[]),
            (State::RequestReceived | State::ReplySent | State::ReplyReceived, Some(peer)) => {
                self.turn_down(peer, BY_CONSUMER, &[]);
            }
            _ => self.send_disconnect(number),
        }
        self.part(number);
    }
}

impl Id {
    fn listens_for(&self, client: &Self) -> bool {
        let (Some(own), Some(dialled), Some(far)) = (self.source, client.destination, &client.far)
        else {
            return false;
        };
        let takes_family = own.is_ipv4() == dialled.is_ipv4() || !self.is_of_one_family();
        matches!(self.state, State::Listening { .. })
            && (self.port_space, own.port()) == (client.port_space, dialled.port())
            && if is_any(own) { takes_family } else { own.ip() == dialled.ip() }
            && self.near.as_ref().is_none_or(|near| Rc::ptr_eq(&near.device, &far.device))
    }
}

fn check_data(length: u8, room: u8) -> Result<()> {
    require!(
        length <= room,
        INVAL,
        "the message has room for {room} bytes of private data, not {length}"
    );
    Ok(())
}

/// Any number that differs between the two ends will do.
fn psn_of(number: u32) -> u32 {
    number.wrapping_mul(0x9e37_79b9) >> 8
}

/// One end's depth as an initiator is what the other needs as a responder.
fn as_received(sent: &Parameters, room: u8) -> Parameters {
    Parameters {
        data: padded(&sent.data[..sent.data_length.into()]),
        data_length: room,
        responder_resources: sent.initiator_depth,
        initiator_depth: sent.responder_resources,
        ..*sent
    }
}

fn connection_event(kind: u32, offer: &Connect, room: u8) -> Event {
    Event {
        kind,
        parameters: padded(as_received(&offer.parameters, room).as_bytes()),
        ece: offer.ece,
        ..Event::default()
    }
}

fn datagram_event(kind: u32, found: DatagramParameters, sent: &Parameters, room: u8) -> Event {
    let found =
        DatagramParameters { data: as_received(sent, room).data, data_length: room, ..found };
    Event { kind, parameters: padded(found.as_bytes()), ..Event::default() }
}
