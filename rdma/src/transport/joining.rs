//! The ways in which an endpoint gains a connection.

use std::hash::{BuildHasher, RandomState};
use std::net::ToSocketAddrs;
use std::time::Duration;

use super::adapter::Adapter;
use super::channel::{Channel, Common, Link, Session};
use super::credit::MIN_SLOTS;
use super::errors::{closed, invalid};
use super::wire::{Hello, Refusal};
use super::{Endpoint, Incoming, PeerId};
use crate::{Address, Deadline, Error, ErrorKind, Init, QueuePair, Rc, Result, cm};

/// How long a client that was accepted may take to confirm.
const ACCEPT_PATIENCE: Duration = Duration::from_secs(30);
/// The index of the adapter that the endpoint was made on.
const OWN: usize = 0;
/// A connection that has its endpoint to itself starts with this many slots.
const SOLE_SLOTS: u16 = 32;

/// A number that nobody can guess: `std` seeds its hashers from the system.
pub(super) fn random() -> u64 {
    RandomState::new().hash_one(())
}

fn blob(hello: Hello, address: &Address) -> Vec<u8> {
    [&hello.to_bytes()[..], &address.to_bytes()].concat()
}

fn parse_blob(blob: &[u8]) -> Result<(Hello, Address)> {
    let unusable = |why: Refusal| invalid(format!("cannot use these bytes: {}", why.reason()));
    let hello = Hello::parse(blob).map_err(unusable)?;
    Ok((hello, Address::from_bytes(&blob[Hello::LEN..])?))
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
        (adapter, session, theirs): (usize, Session, Option<Hello>),
        give_up: Deadline,
        link: impl FnOnce(Begun<'_>) -> Result<T>,
    ) -> Result<(PeerId, T)> {
        self.require_room()?;
        let index = self.vacant.pop().unwrap_or_else(|| {
            self.channels.push(None);
            self.channels.len() - 1
        });
        let id = PeerId { index, serial: self.common.next_serial() };
        let channel =
            self.channels[index].insert(Box::new(Channel::new(id, adapter, session, give_up)));
        let (common, slots) =
            (&mut self.common, if self.capacity == 1 { SOLE_SLOTS } else { MIN_SLOTS });
        let builder = common.settings.pairs.clone().label(index as u64);
        let Adapter { buffers, depth, .. } = &common.adapters[adapter];
        let builder = builder.send_depth(*depth).receive_depth(*depth);
        let begun = builder.build(&buffers.domain, &self.completions[adapter]).and_then(|pair| {
            let mut pair = pair.init()?;
            theirs.map_or(Ok(()), |theirs| channel.meet(theirs, common))?;
            let hello = channel.prepare(&mut pair, slots, common)?;
            link(Begun { channel, common, pair, hello })
        });
        if begun.is_err() {
            self.remove(id);
            self.bury()?;
        }
        begun.map(|value| (id, value))
    }

    fn require_room(&self) -> Result<()> {
        if self.vacant.is_empty() && self.channels.len() >= self.capacity {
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
        self.dial(
            Session { id: random(), server: server.collect(), ..Session::default() },
            deadline.into(),
        )
    }

    fn dial(&mut self, session: Session, deadline: Deadline) -> Result<PeerId> {
        let dialled =
            self.begin((OWN, session, None), deadline, |Begun { channel, common, pair, hello }| {
                let connector = cm::Connector::new().private_data(&hello.to_bytes());
                let handshake = connector.start_connect(pair, &channel.session.server[..])?;
                channel.set_link(Link::Shaking(handshake), common)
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
        let adapter = self.adapter_of(&client)?;
        let admitted =
            self.begin((adapter, session, Some(client.hello)), ACCEPT_PATIENCE.into(), |begun| {
                let Begun { channel, common, pair, hello } = begun;
                channel.addresses = Some((client.local_addr(), client.peer_addr()));
                let handshake = client.into_request().start_accept(pair, &hello.to_bytes())?;
                channel.set_link(Link::Shaking(handshake), common)
            });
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
        if self.peer(id)?.parts().0.session.server.is_empty() {
            return Err(invalid("only the end that connected by address can reconnect"));
        }
        self.replace(id, |this, session| this.dial(session, deadline.into()))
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
        let mut peer = self.peer(id)?;
        let (channel, common) = peer.parts();
        channel.fail(closed("the connection was given up for a new one"), common);
        self.bury()?;
        let Some(mut old) = self.channels[id.index].take() else { return Ok(()) };
        self.vacant.push(id.index);
        let begun = begin(self, old.session.clone());
        self.vacant.retain(|&index| index != id.index);
        match &mut self.channels[id.index] {
            Some(new) => new.succeed(&mut old, &mut self.common),
            place => *place = Some(old),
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
        self.begin(
            (OWN, session, None),
            Deadline::NEVER,
            |Begun { channel, common, pair, hello }| {
                let offer = blob(hello, &pair.address());
                channel.set_link(Link::Offered(pair), common).map(|()| offer)
            },
        )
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
        if theirs.slots != 0 {
            return Err(invalid("these bytes are an answer, not an offer"));
        }
        let session = Session { id: theirs.session, ..Session::default() };
        self.begin(
            (OWN, session, Some(theirs)),
            Deadline::NEVER,
            |Begun { channel, common, pair, hello }| {
                let answer = blob(hello, &pair.address());
                channel.establish(pair.connect(&address)?, common);
                Ok(answer)
            },
        )
    }

    /// Completes the connection that [`offer`](Self::offer) started.
    ///
    /// # Errors
    ///
    /// Fails if the bytes are not the answer to that offer.
    pub fn take_answer(&mut self, id: PeerId, answer: &[u8]) -> Result<()> {
        let (theirs, address) = parse_blob(answer)?;
        if theirs.slots == 0 {
            return Err(invalid("these bytes are an offer, not an answer"));
        }
        let mut peer = self.peer(id)?;
        let (channel, common) = peer.parts();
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
