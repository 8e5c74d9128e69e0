//! The ways in which an endpoint gains a connection.

use std::net::ToSocketAddrs;
use std::time::Duration;

use super::{Endpoint, PeerId};
use crate::transport::adapter::Adapter;
use crate::transport::buffers::with_reclaim;
use crate::transport::channel::{Channel, Common, Dial, Link, Machine, Manager};
use crate::transport::errors::{closed, invalid};
use crate::transport::machine::{self, Carrier, Config, MIN_CREDITS, Session};
use crate::transport::wire::{Hello, LATEST, Refusal};
use crate::transport::{Incoming, random};
use crate::{Address, Deadline, Error, ErrorKind, Init, QueuePair, Rc, Result, cm};

/// How long a client that was accepted may take to confirm.
const ACCEPT_TIMEOUT: Duration = Duration::from_secs(30);
/// The index of the adapter that the endpoint was made on.
const OWN: usize = 0;
/// A connection that has its endpoint to itself starts with this many credits.
const SOLE_CREDITS: u16 = 32;

fn blob(hello: Hello, address: &Address) -> Vec<u8> {
    [&hello.to_bytes()[..], &address.to_bytes()].concat()
}

fn parse_blob(blob: &[u8]) -> Result<(Hello, Address)> {
    let unusable = |why: Refusal| invalid(format!("cannot use these bytes: {}", why.reason()));
    let hello = Hello::parse(blob).map_err(unusable)?;
    Ok((hello, Address::from_bytes(&blob[Hello::LEN..])?))
}

/// How a connection comes about.
enum Origin {
    Dial(Dial, Deadline),
    /// A client, with the adapter that it came to.
    Accept(Hello, usize),
    Offer,
    Answer(Hello),
}

/// A connection that has a place, a queue pair and its first receives.
struct Begun<'a> {
    channel: &'a mut Channel,
    common: &'a mut Common,
    pair: QueuePair<Rc, Init>,
    hello: Hello,
}

impl Endpoint {
    /// Makes a connection, and has `link` start its handshake. On failure nothing is left of it.
    fn begin<T>(
        &mut self,
        origin: Origin,
        session: Session,
        link: impl FnOnce(Begun<'_>) -> Result<T>,
    ) -> Result<(PeerId, T)> {
        self.require_room()?;
        let is_managed = matches!(origin, Origin::Dial(..) | Origin::Accept(..));
        let (adapter, peer, deadline, dial) = match origin {
            Origin::Dial(dial, deadline) => (OWN, None, deadline, Some(dial)),
            Origin::Accept(peer, adapter) => (adapter, Some(peer), ACCEPT_TIMEOUT.into(), None),
            Origin::Offer => (OWN, None, Deadline::NEVER, None),
            Origin::Answer(peer) => (OWN, Some(peer), Deadline::NEVER, None),
        };
        let index = self.vacant.pop().unwrap_or_else(|| {
            self.channels.push(None);
            self.channels.len() - 1
        });
        self.serial = self.serial.wrapping_add(1);
        let (id, common) = (PeerId { index, serial: self.serial }, &mut self.common);
        let (settings, Adapter { buffers, depth, .. }) =
            (&common.settings, &common.adapters[adapter]);
        let config = Config {
            max_message: settings.max_message as u32,
            window: settings.window as u32,
            max_calls: settings.max_calls,
            depth: *depth as usize,
            keep_alive: settings.keep_alive,
            is_acknowledged: !buffers.domain.context().device().is_iwarp(),
            is_managed,
            latest: LATEST,
            has_lanes: false,
        };
        let mut builder =
            settings.pairs.clone().label(index as u64).send_depth(*depth).receive_depth(*depth);
        if let Some(label) = dial.as_ref().and_then(|dial| dial.flow_label) {
            builder = builder.flow_label(label);
        }
        let channel = self.channels[index].insert(Box::new(Channel {
            machine: Machine::new(config, session, random(), deadline),
            link: Link::new(id, adapter, dial),
        }));
        let credits = if self.capacity == 1 { SOLE_CREDITS } else { MIN_CREDITS };
        let built = with_reclaim(|| builder.build(&buffers.domain, &self.completions[adapter]));
        let begun = built.and_then(|pair| {
            let mut pair = pair.init()?;
            peer.map_or(Ok(()), |peer| channel.machine.on_hello(peer))?;
            let hello = channel.prepare(&mut pair, credits, common)?;
            link(Begun { channel, common, pair, hello })
        });
        if let Err(error) = &begun {
            self.abort(index, error.clone())?;
            self.remove(id);
        }
        begun.map(|value| (id, value))
    }

    fn require_room(&mut self) -> Result<()> {
        if self.len() >= self.capacity && !self.evict()? {
            let message = format!(
                "the endpoint holds its {} connections; remove one, or give it a larger capacity",
                self.capacity
            );
            return Err(Error::new(ErrorKind::OutOfResources, message));
        }
        Ok(())
    }

    /// Starts to connect to a listener. Only looking up a host name blocks. The outcome comes as
    /// news, by the deadline: see [`Peer::is_connected`](super::Peer::is_connected).
    ///
    /// # Errors
    ///
    /// Fails if the endpoint is full, or the name or the route cannot be found.
    pub fn connect(
        &mut self,
        to: impl ToSocketAddrs,
        deadline: impl Into<Deadline>,
    ) -> Result<PeerId> {
        let server = to.to_socket_addrs().map_err(|cause| {
            invalid(format!("cannot look up the address: {cause}; write it as HOST:PORT"))
        })?;
        self.connect_by(Dial { server: server.collect(), flow_label: None }, deadline.into())
    }

    pub(in crate::transport) fn connect_by(
        &mut self,
        dial: Dial,
        deadline: Deadline,
    ) -> Result<PeerId> {
        self.dial(dial, Session { id: random(), ..Session::default() }, deadline)
    }

    fn dial(&mut self, dial: Dial, session: Session, deadline: Deadline) -> Result<PeerId> {
        let server = dial.server.clone();
        let dialled = self.begin(Origin::Dial(dial, deadline), session, |begun| {
            let connector = cm::Connector::new().private_data(&begun.hello.to_bytes());
            let handshake = connector.start_connect(begun.pair, &server[..])?;
            begun.channel.set_manager(Manager::Shaking(handshake), begun.common)
        });
        dialled.map(|(id, ())| id)
    }

    /// Says yes to a client, which may have come to any listener, on any device. The outcome comes
    /// as news.
    ///
    /// # Errors
    ///
    /// `OutOfResources` if the endpoint is full; `InvalidInput` if the client asks to
    /// [`resume`](Self::resume); `NoDevice` or `PermissionDenied` if it came to a device that cannot
    /// be opened from here. The client is then turned down.
    pub fn accept(&mut self, client: Incoming) -> Result<PeerId> {
        if client.resumes().is_some() {
            client.refuse(Refusal::UnknownSession);
            return Err(invalid("the client asks to resume a session; pass it to `resume`"));
        }
        self.admit(Session { id: client.hello.session, ..Session::default() }, client)
    }

    fn admit(&mut self, session: Session, client: Incoming) -> Result<PeerId> {
        if let Err(error) = self.require_room() {
            client.refuse(Refusal::Full);
            return Err(error);
        }
        let (hello, addresses) = (client.hello, (client.local_addr(), client.peer_addr()));
        let (adapter, mut unanswered) = (self.adapter_of(&client), Some(client));
        let admitted = adapter.and_then(|adapter| {
            self.begin(Origin::Accept(hello, adapter), session, |begun| {
                begun.channel.link.addresses = Some(addresses);
                let request = unanswered.take().and_then(Incoming::into_request);
                let request = request.ok_or_else(|| invalid("the client is already answered"))?;
                let handshake = request.start_accept(begun.pair, &begun.hello.to_bytes())?;
                begun.channel.set_manager(Manager::Shaking(handshake), begun.common)
            })
        });
        if let (Err(error), Some(client)) = (&admitted, unanswered) {
            client.refuse_for(error);
        }
        admitted.map(|(id, ())| id)
    }

    /// Ends a connection that this end dialled, if it still stands, and starts another that goes on
    /// with its session, under the same `id`. Once that stands,
    /// [`undelivered`](super::Peer::undelivered) tells which messages to send again. If it fails,
    /// this can be called again.
    ///
    /// # Errors
    ///
    /// Fails as [`connect`](Self::connect) does, and if this end did not dial.
    pub fn reconnect(&mut self, id: PeerId, deadline: impl Into<Deadline>) -> Result<()> {
        self.peer(id)?;
        let Some(dial) = self.channel(id).link.dial.clone() else {
            return Err(invalid("only the end that connected by address can reconnect"));
        };
        self.replace(id, |this, session| this.dial(dial, session, deadline.into()))
    }

    /// The other side of [`reconnect`](Self::reconnect): puts the client in the place of the
    /// connection whose [`session`](super::Peer::session) it [`resumes`](Incoming::resumes).
    ///
    /// # Errors
    ///
    /// Fails, and turns the client down, unless it resumes that connection's session.
    pub fn resume(&mut self, id: PeerId, client: Incoming) -> Result<()> {
        if client.resumes().is_none()
            || client.resumes() != self.peer(id).ok().map(|peer| peer.session())
        {
            client.refuse(Refusal::UnknownSession);
            return Err(invalid("the client does not ask to resume this connection's session"));
        }
        self.replace(id, |this, session| this.admit(Session { resumes: true, ..session }, client))
    }

    /// Messages that the program had not taken go with the old connection, and count as undelivered.
    fn replace(
        &mut self,
        id: PeerId,
        begin: impl FnOnce(&mut Self, Session) -> Result<PeerId>,
    ) -> Result<()> {
        self.abort(id.index, closed("the connection was given up for a new one"))?;
        let Some(mut old) = self.channels[id.index].take() else { return Ok(()) };
        self.vacant.push(id.index);
        let begun = begin(self, old.machine.session.clone());
        match &mut self.channels[id.index] {
            Some(new) if begun.is_ok() => {
                (new.link.id, new.link.is_ready) = (id, false);
                let (machine, mut verbs) = new.parts(&mut self.common);
                machine.succeed(&mut old.machine);
                verbs.report(machine::Event::Ready);
            }
            place => {
                self.vacant.retain(|&index| index != id.index);
                *place = Some(old);
            }
        }
        begun.map(drop)
    }

    /// Starts a connection without the connection manager. Carry the bytes to the peer by any means,
    /// for it to [`answer`](Self::answer), and pass its answer to [`take_answer`](Self::take_answer).
    ///
    /// # Errors
    ///
    /// Fails if the endpoint is full, and on iWARP, which connects only by address.
    pub fn offer(&mut self) -> Result<(PeerId, Vec<u8>)> {
        self.require_direct()?;
        let session = Session { id: random(), ..Session::default() };
        self.begin(Origin::Offer, session, |Begun { channel, common, pair, hello }| {
            let offer = blob(hello, &pair.address());
            channel.set_manager(Manager::Offered(pair), common).map(|()| offer)
        })
    }

    /// Takes up a peer's [`offer`](Self::offer), and gives the bytes to carry back to it. What is
    /// sent meanwhile waits until the peer has them.
    ///
    /// # Errors
    ///
    /// Fails as `offer` does, if the bytes are no offer, or the two ends have no path in common.
    pub fn answer(&mut self, offer: &[u8]) -> Result<(PeerId, Vec<u8>)> {
        self.require_direct()?;
        let (theirs, address) = parse_blob(offer)?;
        if theirs.credits != 0 {
            return Err(invalid("these bytes are an answer, not an offer"));
        }
        let session = Session { id: theirs.session, ..Session::default() };
        self.begin(Origin::Answer(theirs), session, |Begun { channel, common, pair, hello }| {
            let answer = blob(hello, &pair.address());
            channel.establish(pair.connect(&address)?, common);
            Ok(answer)
        })
    }

    /// Completes the connection that [`offer`](Self::offer) started.
    ///
    /// # Errors
    ///
    /// Fails if the bytes are not the answer to that offer.
    pub fn take_answer(&mut self, id: PeerId, answer: &[u8]) -> Result<()> {
        let (theirs, address) = parse_blob(answer)?;
        if theirs.credits == 0 {
            return Err(invalid("these bytes are an offer, not an answer"));
        }
        self.peer(id)?;
        let (channel, common) = self.channel_mut(id);
        channel.take_answer(theirs, &address, common)
    }

    fn require_direct(&self) -> Result<()> {
        let (context, feature) = (self.domain().context(), crate::Feature::DirectConnect);
        if context.supports(feature) {
            return Ok(());
        }
        let message =
            format!("{} connects only by address, as all iWARP does", context.device().name());
        Err(Error::new(ErrorKind::Unsupported(feature), message))
    }
}
