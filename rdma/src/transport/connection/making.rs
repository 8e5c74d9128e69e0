//! The ways in which a blocking connection comes about.

use std::net::ToSocketAddrs;
use std::ops::Range;

use super::super::{Endpoint, Incoming, PeerId, Settings};
use super::Connection;
use crate::{Context, Deadline, Result};

impl Settings {
    /// Connects to a [`Listener`](super::super::Listener).
    ///
    /// # Errors
    ///
    /// Fails as [`Connection::connect`] does, and if a setting is out of range.
    pub fn connect(
        &self,
        context: &Context,
        to: impl ToSocketAddrs,
        deadline: impl Into<Deadline>,
    ) -> Result<Connection> {
        let (deadline, mut endpoint) = (deadline.into(), self.endpoint(context, 1)?);
        let id = endpoint.connect(to, deadline)?;
        Connection::establish(endpoint, id, deadline)
    }

    /// Starts a connection without the connection manager, for a peer to [`answer`](Self::answer).
    ///
    /// ```
    /// # fn main() -> rdma::Result<()> {
    /// # let (context, settings) = (rdma::Context::open("soft")?, rdma::transport::Settings::new());
    /// let offer = settings.offer(&context)?;
    /// let (theirs, answer) = settings.answer(&context, offer.as_bytes())?; // At the peer.
    /// let ours = offer.connect(&answer)?;
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// Fails on iWARP, which connects only by address.
    pub fn offer(&self, context: &Context) -> Result<Offer> {
        let mut endpoint = self.endpoint(context, 1)?;
        let (id, bytes) = endpoint.offer()?;
        Ok(Offer { endpoint, id, bytes })
    }

    /// Takes up an [`Offer`], and gives the bytes to carry back to it. A send waits until they arrive.
    ///
    /// # Errors
    ///
    /// Fails as [`Endpoint::answer`] does.
    pub fn answer(&self, context: &Context, offer: &[u8]) -> Result<(Connection, Vec<u8>)> {
        let mut endpoint = self.endpoint(context, 1)?;
        let (id, answer) = endpoint.answer(offer)?;
        Ok((Connection { endpoint: Box::new(endpoint), id }, answer))
    }
}

/// A connection that waits for the peer's [answer](Settings::answer).
#[derive(Debug)]
#[must_use = "dropping an offer withdraws it"]
pub struct Offer {
    endpoint: Endpoint,
    id: PeerId,
    bytes: Vec<u8>,
}

impl Offer {
    /// What to carry to the peer, by any means.
    pub fn as_bytes(&self) -> &[u8] {
        &self.bytes
    }

    /// Completes the connection.
    ///
    /// # Errors
    ///
    /// Fails if the bytes are not the answer to this offer, or the two ends have no path in common.
    pub fn connect(mut self, answer: &[u8]) -> Result<Connection> {
        self.endpoint.take_answer(self.id, answer)?;
        Connection::establish(self.endpoint, self.id, Deadline::NEVER)
    }
}

impl Connection {
    /// Connects to a [`Listener`](super::super::Listener), with the default [`Settings`].
    ///
    /// # Errors
    ///
    /// Fails with [`ConnectionRefused`](crate::ErrorKind) if nothing listens, `Rejected` if the server
    /// says no, `Unreachable` without a route or an answer, and at the deadline.
    pub fn connect(
        context: &Context,
        to: impl ToSocketAddrs,
        deadline: impl Into<Deadline>,
    ) -> Result<Self> {
        Settings::new().connect(context, to, deadline)
    }

    pub(in super::super) fn establish(
        endpoint: Endpoint,
        id: PeerId,
        deadline: Deadline,
    ) -> Result<Self> {
        let mut connection = Self { endpoint: Box::new(endpoint), id };
        connection.await_handshake(deadline)?;
        Ok(connection)
    }

    fn await_handshake(&mut self, deadline: Deadline) -> Result<Range<u64>> {
        let connected = self.wait(deadline, "the connection to be made", |peer| {
            Ok(peer.is_connected()?.then(|| peer.undelivered()))
        });
        connected.inspect_err(|_| self.nonblocking().abort())
    }

    /// Gives up the connection, if it still stands, dials the server again and goes on with the
    /// session. The server must [`resume`](Self::resume) it.
    ///
    /// Returns the messages that the server's program never took, counted from 0 at the start of the
    /// session. Send them again, or don't: the count goes on from the first of them. Open calls and
    /// transfers fail, and exports last, unless the client now comes to another of the server's devices.
    ///
    /// # Errors
    ///
    /// Fails as [`connect`](Self::connect) does, and can then be tried again. A server that no
    /// longer knows the session rejects it.
    pub fn reconnect(&mut self, deadline: impl Into<Deadline>) -> Result<Range<u64>> {
        let deadline = deadline.into();
        self.endpoint.reconnect(self.id, deadline)?;
        self.await_handshake(deadline)
    }

    /// The server's side of [`reconnect`](Self::reconnect), for a client that
    /// [`resumes`](Incoming::resumes) this session. Returns the messages that the client never took.
    ///
    /// # Errors
    ///
    /// Fails as [`Incoming::accept`] does, and if the client asks for another session.
    pub fn resume(
        &mut self,
        client: Incoming,
        deadline: impl Into<Deadline>,
    ) -> Result<Range<u64>> {
        self.endpoint.resume(self.id, client)?;
        self.await_handshake(deadline.into())
    }
}
