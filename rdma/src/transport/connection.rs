use std::net::{SocketAddr, ToSocketAddrs};
use std::ops::Range;
use std::{fmt, thread};

use super::errors::invalid;
use super::waiting::Pacer;
use super::{Body, CallId, Endpoint, Incoming, Message, Peer, PeerId, Request, Settings, Transfer};
use crate::{Buffer, Context, Deadline, ErrorKind, ProtectionDomain, Result};

/// One connection, with blocking calls. It can move to another thread.
///
/// A call that times out has done nothing, unless it says otherwise, and the connection goes on.
/// Dropping it [closes](Self::close) it, within the [`linger`](Settings::linger) time.
pub struct Connection {
    pub(super) endpoint: Box<Endpoint>,
    pub(super) id: PeerId,
}

impl Settings {
    /// Connects to a [`Listener`](super::Listener).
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

/// Turns the error of an orderly end into `None`.
#[inline]
pub(super) fn until_closed<T>(outcome: Result<T>) -> Result<Option<T>> {
    match outcome {
        Err(error) if error.kind() == ErrorKind::Closed => Ok(None),
        outcome => outcome.map(Some),
    }
}

impl Connection {
    /// Connects to a [`Listener`](super::Listener), with the default [`Settings`].
    ///
    /// # Errors
    ///
    /// Fails with [`ConnectionRefused`](ErrorKind) if nothing listens, `Rejected` if the server
    /// says no, `Unreachable` without a route or an answer, and at the deadline.
    pub fn connect(
        context: &Context,
        to: impl ToSocketAddrs,
        deadline: impl Into<Deadline>,
    ) -> Result<Self> {
        Settings::new().connect(context, to, deadline)
    }

    pub(super) fn establish(endpoint: Endpoint, id: PeerId, deadline: Deadline) -> Result<Self> {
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

    #[inline(always)]
    pub(super) fn wait<T>(
        &mut self,
        deadline: impl Into<Deadline>,
        waiting_for: &str,
        attempt: impl FnMut(&mut Peer<'_>) -> Result<Option<T>>,
    ) -> Result<T> {
        self.wait_on(&mut self.endpoint.pacer(deadline), waiting_for, attempt)
    }

    #[inline(always)]
    pub(super) fn wait_on<T>(
        &mut self,
        pacer: &mut Pacer<impl Into<Deadline>>,
        waiting_for: &str,
        mut attempt: impl FnMut(&mut Peer<'_>) -> Result<Option<T>>,
    ) -> Result<T> {
        let id = self.id;
        self.endpoint
            .wait_until(pacer, waiting_for, |endpoint| attempt(&mut Peer::new(endpoint, id)))
    }

    /// Sends a message, and returns once the adapter has it, so it arrives whatever this thread does
    /// next. It waits while the peer is behind, and for more than 8 KiB until the peer makes a call.
    ///
    /// # Errors
    ///
    /// Fails if the message is too long for the peer, or the connection is closed or lost. At the
    /// deadline it fails with [`TimedOut`](ErrorKind) if the message was not taken. One that was
    /// taken stays queued, as after [`enqueue`](Self::enqueue), and that is no error.
    #[inline(always)]
    pub fn send<'a>(
        &mut self,
        message: impl Into<Body<'a>>,
        deadline: impl Into<Deadline>,
    ) -> Result<()> {
        let mut pacer = self.endpoint.pacer(deadline);
        self.wait_on(&mut pacer, "room to send", |peer| Ok(peer.can_send()?.then_some(())))?;
        let mut peer = self.nonblocking();
        let (channel, common) = peer.parts();
        channel.end_burst();
        channel.send(message.into(), common)?;
        self.flush_taken(&mut pacer)
    }

    /// Flushes something that cannot be taken back, so that a time-out is not its failure.
    #[inline(always)]
    pub(super) fn flush_taken(&mut self, pacer: &mut Pacer<impl Into<Deadline>>) -> Result<()> {
        match self.flush_on(pacer) {
            Err(error) if error.kind() == ErrorKind::TimedOut => Ok(()),
            flushed => flushed,
        }
    }

    /// Sends a message, or queues it if the sender is ahead, so that small ones share a packet and
    /// large ones overlap. What is queued goes out during later calls: [`flush`](Self::flush)
    /// before you turn to something else.
    ///
    /// # Errors
    ///
    /// Fails as [`send`](Self::send) does.
    #[inline(always)]
    pub fn enqueue<'a>(
        &mut self,
        message: impl Into<Body<'a>>,
        deadline: impl Into<Deadline>,
    ) -> Result<()> {
        self.nonblocking().keep_pace()?;
        self.wait(deadline, "room to send", |peer| Ok(peer.can_send()?.then_some(())))?;
        let mut peer = self.nonblocking();
        let (channel, common) = peer.parts();
        Ok(channel.send(message.into(), common)?)
    }

    /// Waits until the adapter has all that is queued.
    ///
    /// # Errors
    ///
    /// Fails at the deadline, or if the connection is lost.
    pub fn flush(&mut self, deadline: impl Into<Deadline>) -> Result<()> {
        self.flush_on(&mut self.endpoint.pacer(deadline))
    }

    #[inline(always)]
    fn flush_on(&mut self, pacer: &mut Pacer<impl Into<Deadline>>) -> Result<()> {
        self.wait_on(pacer, "the peer to take what is queued", |peer| {
            Ok(peer.is_flushed()?.then_some(()))
        })
    }

    /// Waits for the next message. `None` means that the peer has finished or closed.
    ///
    /// # Errors
    ///
    /// Fails at the deadline, and after the last message that arrived on a connection that was lost.
    #[inline(always)]
    pub fn receive(&mut self, deadline: impl Into<Deadline>) -> Result<Option<Message>> {
        until_closed(self.wait(deadline, "a message", |peer| peer.try_receive()))
    }

    /// Tells the peer that no more messages follow, and flushes. Its messages, and calls, go on.
    ///
    /// # Errors
    ///
    /// Fails as [`flush`](Self::flush) does.
    pub fn finish(&mut self, deadline: impl Into<Deadline>) -> Result<()> {
        self.nonblocking().finish()?;
        self.flush(deadline)
    }

    /// Makes a call, and waits for its reply.
    ///
    /// # Errors
    ///
    /// Fails as [`send`](Self::send) does. At the deadline the call is cancelled, though the peer
    /// may have acted on it.
    #[inline]
    pub fn call<'a>(
        &mut self,
        request: impl Into<Body<'a>>,
        deadline: impl Into<Deadline>,
    ) -> Result<Message> {
        let mut pacer = self.endpoint.pacer(deadline);
        self.wait_on(&mut pacer, "room to call", |peer| Ok(peer.can_call()?.then_some(())))?;
        let mut peer = self.nonblocking();
        let (channel, common) = peer.parts();
        let call = channel.call(request.into(), Deadline::NEVER, common)?;
        let reply = self.wait_on(&mut pacer, "the reply to a call", |peer| {
            peer.parts().0.caller.take_outcome(call).transpose()
        });
        reply.inspect_err(|_| self.nonblocking().cancel_call(call))
    }

    /// Starts a call, once there is room, and leaves its outcome to [`next_reply`](Self::next_reply).
    /// It may be queued, as by [`enqueue`](Self::enqueue). The deadline is for the whole call.
    ///
    /// # Errors
    ///
    /// Fails as [`send`](Self::send) does.
    #[inline]
    pub fn start_call<'a>(
        &mut self,
        request: impl Into<Body<'a>>,
        deadline: impl Into<Deadline>,
    ) -> Result<CallId> {
        let deadline = deadline.into();
        self.nonblocking().keep_pace()?;
        self.wait(deadline, "room to call", |peer| Ok(peer.can_call()?.then_some(())))?;
        let mut peer = self.nonblocking();
        let (channel, common) = peer.parts();
        Ok(channel.call(request.into(), deadline, common)?)
    }

    /// Waits until one of the calls that were started has its outcome.
    ///
    /// # Errors
    ///
    /// Fails at the deadline, and if no call is open.
    #[inline]
    pub fn next_reply(
        &mut self,
        deadline: impl Into<Deadline>,
    ) -> Result<(CallId, Result<Message>)> {
        self.wait(deadline, "a reply", |peer| match peer.try_next_reply() {
            None if !peer.parts().0.caller.awaits_any() => Err(invalid("no call is open")),
            outcome => Ok(outcome),
        })
    }

    /// Waits for the peer's next call. `None` means that the peer has closed.
    ///
    /// # Errors
    ///
    /// Fails at the deadline, or if the connection is lost.
    #[inline]
    pub fn receive_request(&mut self, deadline: impl Into<Deadline>) -> Result<Option<Request>> {
        until_closed(self.wait(deadline, "a request", |peer| peer.try_receive_request()))
    }

    /// Answers a call, in any order, and waits as [`send`](Self::send) does. The reply to a call
    /// that was cancelled is dropped.
    ///
    /// # Errors
    ///
    /// Fails if the reply is too long for the peer, or the connection is lost.
    #[inline]
    pub fn reply<'a>(
        &mut self,
        request: &Request,
        reply: impl Into<Body<'a>>,
        deadline: impl Into<Deadline>,
    ) -> Result<()> {
        let mut peer = self.nonblocking();
        let (channel, common) = peer.parts();
        channel.end_burst();
        channel.reply(request, reply.into(), common)?;
        until_closed(self.flush_taken(&mut self.endpoint.pacer(deadline))).map(drop)
    }

    /// Runs a transfer, and returns once all of it has landed. The peer's program takes no part.
    ///
    /// # Errors
    ///
    /// Fails as [`Peer::start_transfer`] does, and if the connection is lost. At the deadline the
    /// transfer is cancelled, though what the adapter has still lands.
    pub fn transfer(&mut self, transfer: Transfer, deadline: impl Into<Deadline>) -> Result<()> {
        self.transfer_with_progress(transfer, deadline, |_| {})
    }

    /// Like [`transfer`](Self::transfer), and calls `report` with the bytes moved as they grow.
    ///
    /// # Errors
    ///
    /// Fails as `transfer` does.
    pub fn transfer_with_progress(
        &mut self,
        transfer: Transfer,
        deadline: impl Into<Deadline>,
        mut report: impl FnMut(u64),
    ) -> Result<()> {
        let (mut pacer, mut reported) = (self.endpoint.pacer(deadline), 0);
        let notifies = transfer.notice().is_some();
        let id = self.nonblocking().start_transfer(transfer)?;
        let landed = self.wait_on(&mut pacer, "a transfer", |peer| {
            if let Some(moved) = peer.transferred(id).filter(|&moved| moved != reported) {
                reported = moved;
                report(moved);
            }
            Ok(peer.try_finish_transfer(id)?.then_some(()))
        });
        landed.inspect_err(|_| self.nonblocking().cancel_transfer(id))?;
        if notifies { self.flush_taken(&mut pacer) } else { Ok(()) }
    }

    /// Closes in good order, and returns once the peer's adapter has all that was sent.
    ///
    /// # Errors
    ///
    /// Fails at the deadline, if the connection is lost first, or if the peer closed with messages
    /// unread.
    pub fn close(mut self, deadline: impl Into<Deadline>) -> Result<()> {
        self.close_in_place(deadline.into())
    }

    fn close_in_place(&mut self, deadline: Deadline) -> Result<()> {
        self.nonblocking().start_close(deadline);
        self.wait(Deadline::NEVER, "the close", |peer| Ok(peer.is_closed()?.then_some(())))
    }

    /// Gives up the connection, if it still stands, dials the server again and goes on with the
    /// session. The server must [`resume`](Self::resume) it.
    ///
    /// Returns the messages that the server's program never took, counted from 0 at the start of the
    /// session. Send them again, or don't: the count goes on from the first of them. Open calls and
    /// transfers fail, and exports last.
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

    /// The operations that do not block. Call [`progress`](Self::progress) between them.
    #[inline]
    pub fn nonblocking(&mut self) -> Peer<'_> {
        Peer::new(&mut self.endpoint, self.id)
    }

    /// Does what [`Endpoint::progress`] does.
    ///
    /// # Errors
    ///
    /// Fails if the device does.
    #[inline]
    pub fn progress(&mut self) -> Result<bool> {
        self.endpoint.progress()
    }

    /// Does what [`Endpoint::buffer`] does.
    ///
    /// # Errors
    ///
    /// Fails as that does.
    pub fn buffer(&mut self, len: usize) -> Result<Buffer> {
        self.endpoint.buffer(len)
    }

    /// Where to register memory for this connection, and to export it to its peer.
    pub fn domain(&self) -> &ProtectionDomain {
        self.endpoint.domain()
    }

    /// This end's address, unless the connection was made from an offer.
    pub fn local_addr(&self) -> Option<SocketAddr> {
        self.endpoint.channel(self.id).addresses.map(|(local, _)| local)
    }

    /// The peer's address, unless the connection was made from an offer.
    pub fn peer_addr(&self) -> Option<SocketAddr> {
        self.endpoint.channel(self.id).addresses.map(|(_, peer)| peer)
    }

    /// A random number that both ends know the connection by, and that outlasts a reconnect.
    pub fn session(&self) -> u64 {
        self.endpoint.channel(self.id).session.id
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        // After a panic, the peer must not take what it has for all that there was.
        if !thread::panicking() {
            let _nobody_to_tell = self.close_in_place(self.endpoint.common.settings.linger.into());
        }
    }
}

impl fmt::Debug for Connection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Connection")
            .field("local", &self.local_addr())
            .field("peer", &self.peer_addr())
            .finish_non_exhaustive()
    }
}
