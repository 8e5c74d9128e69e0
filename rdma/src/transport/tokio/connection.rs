use std::convert::Infallible;
use std::fmt;
use std::future::poll_fn;
use std::net::SocketAddr;
use std::ops::Range;
use std::sync::Arc;
use std::task::{self, Poll};

use ::tokio::net::ToSocketAddrs;
use ::tokio::sync::oneshot;

use super::driver::{Handle, State, runtime_ended};
use super::waiters::{Place, Topic, Waiters};
use super::{AsyncEndpoint, AsyncTransfer};
use crate::transport::errors::until_closed;
use crate::transport::{
    Body, Endpoint, Incoming, Message, Peer, PeerId, Request, Settings, Statistics, Transfer,
};
use crate::{Buffer, Context, Deadline, Error, ProtectionDomain, Result};

/// A connection for tokio. Clones share it, so any number of tasks can use it at once.
///
/// Every future is safe to cancel, so `tokio::time::timeout` gives it a deadline: a send has then
/// not happened, a receive has taken nothing, and a call or a transfer is cancelled. When the last
/// clone is dropped, the connection closes in good order, as [`Settings::linger`] describes. No drop
/// blocks.
#[derive(Clone)]
pub struct AsyncConnection(Arc<Owner>);

struct Owner {
    handle: Arc<Handle>,
    id: PeerId,
}

impl Drop for Owner {
    fn drop(&mut self) {
        self.handle.on_drop(|state| {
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
            self.0.handle.on_drop(|state| undo(state, self.0.id));
        }
    }
}

/// A wait, which gives up its place in line when it is dropped.
struct Wait<'a>(&'a AsyncConnection, Place);

impl Drop for Wait<'_> {
    fn drop(&mut self) {
        self.0.leave(&mut self.1);
    }
}

pub(super) fn try_flush(peer: &mut Peer<'_>) -> Result<Option<()>> {
    let (machine, verbs) = &mut peer.parts();
    machine.catch_up(verbs);
    Ok(machine.is_flushed()?.then_some(()))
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
        let (endpoint, client) = client.with_own_endpoint()?;
        match AsyncEndpoint::new(endpoint) {
            Ok(endpoint) => endpoint.accept(client),
            Err(error) => {
                client.refuse_for(&error);
                Err(error)
            }
        }
    }

    pub(super) fn new(handle: Arc<Handle>, id: PeerId) -> Self {
        Self(Arc::new(Owner { handle, id }))
    }

    pub(super) async fn established(self) -> Result<Self> {
        self.await_handshake().await?;
        Ok(self)
    }

    async fn await_handshake(&self) -> Result<Range<u64>> {
        self.until(Topic::Connected, |peer| Ok(peer.is_connected()?.then(|| peer.undelivered())))
            .await
    }

    /// The caller must [`leave`](Self::leave) the place if it stops polling.
    pub(super) fn poll<T>(
        &self,
        place: &mut Place,
        context: &mut task::Context<'_>,
        attempt: impl FnOnce(&mut Peer<'_>) -> Result<Option<T>>,
    ) -> Poll<Result<T>> {
        self.0.handle.poll_peer((self.0.id, place), context, |peer, _| attempt(peer))
    }

    pub(super) fn leave(&self, place: &mut Place) {
        if place.is_taken() {
            self.0.handle.on_drop(|state| state.leave(self.0.id, place));
        }
    }

    async fn until<T>(
        &self,
        topic: Topic,
        mut attempt: impl FnMut(&mut Peer<'_>) -> Result<Option<T>>,
    ) -> Result<T> {
        let mut wait = Wait(self, Place::new(topic));
        poll_fn(|context| self.poll(&mut wait.1, context, &mut attempt)).await
    }

    /// Waits until there is room, and then acts under the same lock.
    async fn when<T>(
        &self,
        room: Topic,
        has_room: impl Fn(&Peer<'_>) -> Result<bool>,
        act: impl FnOnce(&mut Peer<'_>, &mut Waiters) -> Result<T>,
    ) -> Result<T> {
        let (mut wait, mut act) = (Wait(self, Place::new(room)), Some(act));
        poll_fn(|context| {
            self.0.handle.poll_peer((self.0.id, &mut wait.1), context, |peer, waiters| {
                peer.keep_pace()?;
                match has_room(peer)? {
                    true => act.take().map(|act| act(peer, waiters)).transpose(),
                    false => Ok(None),
                }
            })
        })
        .await
    }

    pub(super) fn peer<T>(&self, action: impl FnOnce(&mut Peer<'_>) -> T) -> T {
        self.0.handle.with(|state| action(&mut Peer::new(&mut state.endpoint, self.0.id)))
    }

    /// Like [`peer`](Self::peer), for a drop.
    pub(super) fn on_drop(&self, action: impl FnOnce(&mut Peer<'_>)) {
        self.0.handle.on_drop(|state| action(&mut Peer::new(&mut state.endpoint, self.0.id)));
    }

    /// Like [`peer`](Self::peer), for something that only a running driver would see through.
    fn start<T>(&self, action: impl FnOnce(&mut Peer<'_>) -> Result<T>) -> Result<T> {
        self.0.handle.start(|endpoint| action(&mut Peer::new(endpoint, self.0.id)))
    }

    /// Sends a message, once there is room. Small ones share a packet when the sender is ahead.
    ///
    /// # Errors
    ///
    /// Fails if the message is too long for the peer, the connection is closed or lost, or its
    /// runtime has ended.
    pub async fn send<'a>(&self, message: impl Into<Body<'a>>) -> Result<()> {
        let send = |peer: &mut Peer<'_>, _: &mut Waiters| {
            let (machine, verbs) = &mut peer.parts();
            Ok(machine.send(message.into(), verbs)?)
        };
        self.when(Topic::SendRoom, |peer| peer.can_send(), send).await
    }

    /// Waits until the adapter has all that was sent before, so that it arrives even if the runtime stops.
    ///
    /// # Errors
    ///
    /// `ConnectionLost` or `Closed` if the connection ends first.
    pub async fn flush(&self) -> Result<()> {
        let [_, marks] = self.peer(|peer| peer.machine().posted_and_admitted());
        for (kind, topic) in
            [Topic::Frame(marks[0]), Topic::Payload(marks[1])].into_iter().enumerate()
        {
            let has_gone = |peer: &mut Peer<'_>| {
                let (all, machine) = (try_flush(peer)?, peer.machine());
                let is_posted = machine.posted_and_admitted()[0][kind] >= marks[kind];
                Ok(all
                    .or((is_posted && !machine.owes_wake() && !machine.has_failed()).then_some(())))
            };
            self.until(topic, has_gone).await?;
        }
        Ok(())
    }

    /// Waits for the next message. `None` means that the peer has finished or closed.
    ///
    /// # Errors
    ///
    /// Fails after the last message that arrived on a connection that was lost.
    pub async fn receive(&self) -> Result<Option<Message>> {
        until_closed(self.until(Topic::Message, |peer| peer.try_receive()).await)
    }

    /// Does what [`Peer::finish`] does.
    ///
    /// # Errors
    ///
    /// Fails if the connection is lost.
    pub fn finish(&self) -> Result<()> {
        self.start(|peer| peer.finish())
    }

    /// Makes a call, and waits for its reply.
    ///
    /// # Errors
    ///
    /// Fails as [`send`](Self::send) does, and if the connection ends first.
    pub async fn call<'a>(&self, request: impl Into<Body<'a>>) -> Result<Message> {
        let (sender, reply) = oneshot::channel();
        let start = |peer: &mut Peer<'_>, waiters: &mut Waiters| {
            let (machine, verbs) = &mut peer.parts();
            let call = machine.call(request.into(), Deadline::NEVER, verbs)?;
            waiters.calls.insert(call.serial(), sender);
            Ok(call)
        };
        let call = self.when(Topic::CallRoom, |peer| peer.can_call(), start).await?;
        let cancel = move |state: &mut State, id| {
            state.waiters.get_mut(&id).map(|waiters| waiters.calls.remove(&call.serial()));
            Peer::new(&mut state.endpoint, id).cancel_call(call);
        };
        let mut guard = OnCancel(&self.0, Some(cancel));
        let outcome = reply.await;
        guard.1 = None;
        outcome.unwrap_or_else(|_| Err(runtime_ended()))
    }

    /// Waits for the peer's next call. `None` means that the peer has closed.
    ///
    /// # Errors
    ///
    /// Fails if the connection is lost.
    pub async fn receive_request(&self) -> Result<Option<Request>> {
        until_closed(self.until(Topic::Request, |peer| peer.try_receive_request()).await)
    }

    /// Does what [`Peer::reply`] does.
    ///
    /// # Errors
    ///
    /// Fails as that does.
    pub fn reply<'a>(&self, request: &Request, reply: impl Into<Body<'a>>) -> Result<()> {
        let reply = reply.into();
        self.start(|peer| Ok(peer.reply(request, reply)?))
    }

    /// Waits until a request is no longer [awaited](Peer::is_awaited), so that work on it can stop.
    pub async fn cancelled(&self, request: &Request) {
        let is_over = |peer: &mut Peer<'_>| {
            peer.parts().0.callee.watch(request.id());
            Ok((!peer.is_awaited(request)).then_some(()))
        };
        let _also_over = self.until(Topic::Call(request.id().serial()), is_over).await;
    }

    /// Starts a transfer, which takes turns with the others and goes on by itself.
    ///
    /// # Errors
    ///
    /// Before anything is moved: `InvalidInput` if a block lies outside either region;
    /// `PermissionDenied` if the memory was not exported for this to this connection; `WrongDomain`
    /// if the local region is not registered in its domain; `Closed` or `ConnectionLost`.
    pub fn start_transfer(&self, transfer: Transfer) -> Result<AsyncTransfer> {
        let writes = transfer.writes();
        let id = self.start(|peer| peer.start_job(transfer.unordered(), true))?;
        Ok(AsyncTransfer::direct(self.clone(), id, writes))
    }

    /// Runs a transfer, and returns once all of it has landed. If this is dropped, up to 5 MiB may
    /// still land: to reuse the memory, [start](Self::start_transfer) it and cancel that instead.
    ///
    /// # Errors
    ///
    /// Those of `start_transfer`, and `ConnectionLost` if the connection is lost meanwhile.
    pub async fn transfer(&self, transfer: Transfer) -> Result<()> {
        self.await_handshake().await?;
        self.start_transfer(transfer)?.await
    }

    /// Whether either end has closed, or the connection is lost. Messages that came before may still
    /// be there to receive.
    pub fn is_closed(&self) -> bool {
        self.start(|peer| peer.machine().is_open()).is_err()
    }

    /// Waits until it [is closed](Self::is_closed), and says why: `Closed` if that was in good order.
    pub async fn closed(&self) -> Error {
        let never = |peer: &mut Peer<'_>| peer.machine().is_open().map(|_| None::<Infallible>);
        let Err(why) = self.until(Topic::Closing, never).await;
        why
    }

    /// Closes in good order, for every clone, and returns once the peer's adapter has all that was
    /// sent. Cancelling does not stop the close.
    ///
    /// # Errors
    ///
    /// Fails if the connection is lost first, or the peer closed with messages unread.
    pub async fn close(&self) -> Result<()> {
        self.peer(|peer| peer.start_close(Deadline::NEVER));
        self.until(Topic::Ended, |peer| Ok(peer.is_closed()?.then_some(()))).await
    }

    /// Ends the connection now, for every clone. The peer sees it as lost, and reaches no export
    /// through it any more.
    pub fn abort(&self) {
        self.peer(|peer| peer.abort());
    }

    /// Does what [`Connection::reconnect`](super::super::Connection::reconnect) does. No other task
    /// should send until it has returned. Cancelling it aborts the new connection, and the next
    /// reconnect tells what is undelivered.
    ///
    /// # Errors
    ///
    /// Fails as that does.
    pub async fn reconnect(&self) -> Result<Range<u64>> {
        self.replace(|endpoint| endpoint.reconnect(self.0.id, Deadline::NEVER)).await
    }

    /// Does what [`Connection::resume`](super::super::Connection::resume) does. It can be
    /// cancelled as [`reconnect`](Self::reconnect) can.
    ///
    /// # Errors
    ///
    /// Fails as that does.
    pub async fn resume(&self, client: Incoming) -> Result<Range<u64>> {
        self.replace(|endpoint| endpoint.resume(self.0.id, client)).await
    }

    async fn replace(&self, begin: impl FnOnce(&mut Endpoint) -> Result<()>) -> Result<Range<u64>> {
        self.0.handle.with(|state| {
            // What they wait for may end with the old connection, which the driver never sees.
            state.waiters.entry(self.0.id).or_default().wake_all();
            state.check().and_then(|()| begin(&mut state.endpoint))
        })?;
        // A session must not go on unless the program has been told what it left undelivered.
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

    /// What it has done, and what it holds now.
    pub fn statistics(&self) -> Statistics {
        self.peer(|peer| peer.statistics())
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
