use std::fmt;
use std::future::poll_fn;
use std::net::SocketAddr;
use std::ops::Range;
use std::sync::Arc;
use std::task::{self, Poll};

use ::tokio::net::ToSocketAddrs;
use ::tokio::sync::oneshot;

use super::super::connection::until_closed;
use super::super::errors::lost;
use super::super::{Body, Endpoint, Incoming, Message, Peer, PeerId, Request, Settings, Transfer};
use super::AsyncEndpoint;
use super::driver::{Handle, State, Waiters};
use crate::{Buffer, Context, Deadline, ProtectionDomain, Result};

/// A connection for tokio. Clones share it, so any number of tasks can use it at once.
///
/// Every future is safe to cancel, so `tokio::time::timeout` gives it a deadline: a send has then
/// not happened, a receive has taken nothing, and a call or a transfer is cancelled. When the last
/// clone is dropped, the connection closes in good order, within the `linger` time.
#[derive(Clone)]
pub struct AsyncConnection(Arc<Owner>);

struct Owner {
    handle: Arc<Handle>,
    id: PeerId,
}

impl Drop for Owner {
    fn drop(&mut self) {
        self.handle.with(|state| {
            // After a panic, the peer must not take what it has for all that there was.
            if let (true, Ok(mut peer)) = (std::thread::panicking(), state.endpoint.peer(self.id)) {
                peer.abort();
            }
            state.endpoint.remove(self.id);
            state.waiters.remove(&self.id);
        });
    }
}

/// Undoes something that a future has started, unless it is disarmed.
struct OnCancel<'a, F: FnOnce(&mut State, PeerId)>(&'a Owner, Option<F>);

impl<F: FnOnce(&mut State, PeerId)> Drop for OnCancel<'_, F> {
    fn drop(&mut self) {
        if let Some(undo) = self.1.take() {
            self.0.handle.with(|state| undo(state, self.0.id));
        }
    }
}

impl Settings {
    /// [`connect`](Self::connect) for tokio.
    ///
    /// # Errors
    ///
    /// Fails as that does, and outside a runtime.
    pub async fn connect_async(
        &self,
        context: &Context,
        to: impl ToSocketAddrs,
    ) -> Result<AsyncConnection> {
        AsyncEndpoint::new(self.endpoint(context, 1)?)?.connect(to).await
    }
}

impl AsyncConnection {
    /// Connects with the default [`Settings`].
    ///
    /// # Errors
    ///
    /// Fails as [`Settings::connect_async`] does.
    pub async fn connect(context: &Context, to: impl ToSocketAddrs) -> Result<Self> {
        Settings::new().connect_async(context, to).await
    }

    /// Says yes to a client, with its listener's settings. One that never confirms shows as a
    /// connection that fails.
    ///
    /// # Errors
    ///
    /// Fails as [`Endpoint::accept`] does, and outside a runtime.
    pub fn accept(client: Incoming) -> Result<Self> {
        AsyncEndpoint::new(client.own_endpoint()?)?.accept(client)
    }

    pub(super) fn new(handle: Arc<Handle>, id: PeerId) -> Self {
        Self(Arc::new(Owner { handle, id }))
    }

    pub(super) async fn established(self) -> Result<Self> {
        self.await_handshake().await?;
        Ok(self)
    }

    async fn await_handshake(&self) -> Result<Range<u64>> {
        self.until(|peer| Ok(peer.is_connected()?.then(|| peer.undelivered()))).await
    }

    pub(super) fn poll<T>(
        &self,
        context: &mut task::Context<'_>,
        attempt: impl FnOnce(&mut Peer<'_>) -> Result<Option<T>>,
    ) -> Poll<Result<T>> {
        self.0.handle.poll_peer(self.0.id, context, |peer, _| attempt(peer))
    }

    async fn until<T>(
        &self,
        mut attempt: impl FnMut(&mut Peer<'_>) -> Result<Option<T>>,
    ) -> Result<T> {
        poll_fn(|context| self.poll(context, &mut attempt)).await
    }

    /// Waits until `is_possible`, and then acts under the same lock.
    async fn when<T>(
        &self,
        is_possible: impl Fn(&mut Peer<'_>) -> Result<bool>,
        act: impl FnOnce(&mut Peer<'_>, &mut Waiters) -> Result<T>,
    ) -> Result<T> {
        let mut act = Some(act);
        poll_fn(|context| {
            self.0.handle.poll_peer(self.0.id, context, |peer, waiters| match is_possible(peer)? {
                true => act.take().map(|act| act(peer, waiters)).transpose(),
                false => Ok(None),
            })
        })
        .await
    }

    fn endpoint<T>(&self, action: impl FnOnce(&mut Endpoint) -> T) -> T {
        self.0.handle.with(|state| action(&mut state.endpoint))
    }

    pub(super) fn peer<T>(&self, action: impl FnOnce(&mut Peer<'_>) -> T) -> T {
        self.endpoint(|endpoint| action(&mut Peer::new(endpoint, self.0.id)))
    }

    /// Sends a message, once there is room. Small ones share a packet when the sender is ahead.
    ///
    /// # Errors
    ///
    /// Fails if the message is too long for the peer, or the connection is closed or lost.
    pub async fn send<'a>(&self, message: impl Into<Body<'a>>) -> Result<()> {
        let has_room = |peer: &mut Peer<'_>| peer.keep_pace().and_then(|()| peer.can_send());
        self.when(has_room, |peer, _| {
            let (channel, common) = peer.parts();
            Ok(channel.send(message.into(), common)?)
        })
        .await
    }

    /// Waits for the next message. `None` means that the peer has finished or closed.
    ///
    /// # Errors
    ///
    /// Fails after the last message that arrived on a connection that was lost.
    pub async fn receive(&self) -> Result<Option<Message>> {
        until_closed(self.until(|peer| peer.try_receive()).await)
    }

    /// Does what [`Peer::finish`] does.
    ///
    /// # Errors
    ///
    /// Fails if the connection is lost.
    pub fn finish(&self) -> Result<()> {
        self.peer(|peer| peer.finish())
    }

    /// Makes a call, and waits for its reply.
    ///
    /// # Errors
    ///
    /// Fails as [`send`](Self::send) does, and if the connection ends first.
    pub async fn call<'a>(&self, request: impl Into<Body<'a>>) -> Result<Message> {
        let (sender, reply) = oneshot::channel();
        let has_room = |peer: &mut Peer<'_>| peer.keep_pace().and_then(|()| peer.can_call());
        let started = self.when(has_room, |peer, waiters| {
            let (channel, common) = peer.parts();
            let call = channel.call(request.into(), Deadline::NEVER, common)?;
            waiters.calls.insert(call, sender);
            Ok(call)
        });
        let call = started.await?;
        let cancel = move |state: &mut State, id| {
            state.waiters.get_mut(&id).map(|waiters| waiters.calls.remove(&call));
            Peer::new(&mut state.endpoint, id).cancel_call(call);
        };
        let mut guard = OnCancel(&self.0, Some(cancel));
        self.0.handle.with(|state| state.check())?;
        let outcome = reply.await;
        guard.1 = None;
        outcome.unwrap_or_else(|_| Err(lost("the task that drove it has ended")))
    }

    /// Waits for the peer's next call. `None` means that the peer has closed.
    ///
    /// # Errors
    ///
    /// Fails if the connection is lost.
    pub async fn receive_request(&self) -> Result<Option<Request>> {
        until_closed(self.until(|peer| peer.try_receive_request()).await)
    }

    /// Does what [`Peer::reply`] does.
    ///
    /// # Errors
    ///
    /// Fails as that does.
    pub fn reply<'a>(&self, request: &Request, reply: impl Into<Body<'a>>) -> Result<()> {
        let reply = reply.into();
        Ok(self.peer(|peer| peer.reply(request, reply))?)
    }

    /// Waits until a request is no longer [awaited](Peer::is_awaited), so that work on it can stop.
    pub async fn cancelled(&self, request: &Request) {
        let _also_over = self.until(|peer| Ok((!peer.is_awaited(request)).then_some(()))).await;
    }

    /// Runs a transfer, and returns once all of it has landed.
    ///
    /// # Errors
    ///
    /// Fails as [`Peer::start_transfer`] does, and if the connection is lost.
    pub async fn transfer(&self, transfer: Transfer) -> Result<()> {
        let is_open = |peer: &mut Peer<'_>| peer.parts().0.is_open();
        let started = self.when(is_open, |peer, _| peer.start_transfer(transfer)).await?;
        let cancel = move |state: &mut State, id| {
            Peer::new(&mut state.endpoint, id).cancel_transfer(started)
        };
        let _guard = OnCancel(&self.0, Some(cancel));
        self.until(|peer| Ok(peer.try_finish_transfer(started)?.then_some(()))).await
    }

    /// Closes in good order, for every clone, and returns once the peer's adapter has all that was
    /// sent. Cancelling does not stop the close.
    ///
    /// # Errors
    ///
    /// Fails if the connection is lost first, or the peer closed with messages unread.
    pub async fn close(&self) -> Result<()> {
        self.peer(|peer| peer.start_close(Deadline::NEVER));
        self.until(|peer| Ok(peer.is_closed()?.then_some(()))).await
    }

    /// Does what [`Connection::reconnect`](super::super::Connection::reconnect) does. No other task
    /// should send until it has returned. Cancelling it aborts the new connection, and the next
    /// reconnect tells what is undelivered.
    ///
    /// # Errors
    ///
    /// Fails as that does.
    pub async fn reconnect(&self) -> Result<Range<u64>> {
        self.endpoint(|endpoint| endpoint.reconnect(self.0.id, Deadline::NEVER))?;
        self.await_resumption().await
    }

    /// Does what [`Connection::resume`](super::super::Connection::resume) does. It can be
    /// cancelled as [`reconnect`](Self::reconnect) can.
    ///
    /// # Errors
    ///
    /// Fails as that does.
    pub async fn resume(&self, client: Incoming) -> Result<Range<u64>> {
        self.endpoint(|endpoint| endpoint.resume(self.0.id, client))?;
        self.await_resumption().await
    }

    /// A session must not go on unless the program has been told what it left undelivered.
    async fn await_resumption(&self) -> Result<Range<u64>> {
        let withdraw = |state: &mut State, id| {
            let mut peer = Peer::new(&mut state.endpoint, id);
            peer.abort();
            peer.parts().0.restore_undelivered();
        };
        let mut guard = OnCancel(&self.0, Some(withdraw));
        let outcome = self.await_handshake().await;
        guard.1 = None;
        outcome
    }

    /// Does what [`Endpoint::buffer`] does.
    ///
    /// # Errors
    ///
    /// Fails as that does.
    pub fn buffer(&self, len: usize) -> Result<Buffer> {
        self.peer(|peer| peer.buffer(len))
    }

    /// Where to register memory for this connection, and to export it to its peer.
    pub fn domain(&self) -> ProtectionDomain {
        self.peer(|peer| peer.domain().clone())
    }

    /// This end's address, unless the connection was made from an offer.
    pub fn local_addr(&self) -> Option<SocketAddr> {
        self.peer(|peer| peer.local_addr())
    }

    /// The peer's address, unless the connection was made from an offer.
    pub fn peer_addr(&self) -> Option<SocketAddr> {
        self.peer(|peer| peer.peer_addr())
    }

    /// A random number that both ends know the connection by, and that outlasts a reconnect.
    pub fn session(&self) -> u64 {
        self.peer(|peer| peer.session())
    }
}

impl fmt::Debug for AsyncConnection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("AsyncConnection").field("peer", &self.peer_addr()).finish_non_exhaustive()
    }
}
