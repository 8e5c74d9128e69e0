use std::fmt;
use std::future::poll_fn;
use std::net::SocketAddr;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use ::tokio::net::{ToSocketAddrs, lookup_host};

use super::super::channel::Dial;
use super::super::errors::invalid;
use super::super::listener::is_our_fault;
use super::super::machine::PROBES_PER_TIMEOUT;
use super::super::{Endpoint, Incoming, Listener, Statistics};
use super::AsyncConnection;
use super::driver::Handle;
use super::waiters::{Place, Topic};
use super::watch::Watch;
use crate::{Context, Deadline, Error, ProtectionDomain, Result};

/// An [`Endpoint`] that a task of the current tokio runtime drives. Clones share it.
///
/// Its connections share a lock, and on each device a domain and a pool. The task ends when this and they are gone.
///
/// A server with many clients wants this rather than an [`AsyncListener`], which gives each client a
/// completion queue and a task. Call [`Endpoint::listen`] before handing the endpoint over. A
/// connection gives its place back once its last clone is dropped and it has closed.
#[derive(Clone)]
pub struct AsyncEndpoint(Arc<Handle>);

impl AsyncEndpoint {
    /// Takes over an endpoint that has no connections yet, and may be listening.
    ///
    /// # Errors
    ///
    /// Fails outside a runtime, which must have I/O and time enabled, and if it has connections.
    pub fn new(endpoint: Endpoint) -> Result<Self> {
        if endpoint.len() > 0 {
            return Err(invalid("the endpoint already has connections, which nothing could reach"));
        }
        Handle::spawn(endpoint).map(Self)
    }

    /// Connects to a listener.
    ///
    /// # Errors
    ///
    /// Fails as [`Connection::connect`](super::super::Connection::connect) does.
    pub async fn connect(&self, to: impl ToSocketAddrs) -> Result<AsyncConnection> {
        let found = lookup_host(to).await.map_err(|cause| {
            invalid(format!("cannot look up the address: {cause}; write it as HOST:PORT"))
        });
        self.connect_by(Dial { server: found?.collect(), flow_label: None }).await
    }

    pub(super) async fn connect_by(&self, dial: Dial) -> Result<AsyncConnection> {
        let id = self.0.start(|endpoint| endpoint.connect_by(dial, Deadline::NEVER))?;
        AsyncConnection::new(self.0.clone(), id).established().await
    }

    /// Waits for the next client of an endpoint that [listens](Endpoint::listen).
    ///
    /// # Errors
    ///
    /// Fails if the device does.
    pub async fn next(&self) -> Result<Incoming> {
        let mut acceptor = Acceptor(&self.0, Place::new(Topic::Request));
        poll_fn(|context| {
            self.0.with(|state| {
                state.check()?;
                let client = state.endpoint.next_client();
                if client.is_none() {
                    state.acceptors.enlist(&mut acceptor.1, context.waker());
                }
                client.map_or(Poll::Pending, |client| Poll::Ready(Ok(client)))
            })
        })
        .await
    }

    /// Says yes to a client. One that never confirms shows as a connection that fails.
    ///
    /// # Errors
    ///
    /// Fails as [`Endpoint::accept`] does.
    pub fn accept(&self, client: Incoming) -> Result<AsyncConnection> {
        let id = self.0.start(|endpoint| endpoint.accept(client))?;
        Ok(AsyncConnection::new(self.0.clone(), id))
    }

    /// Connects without the connection manager: `exchange` carries an [offer](Endpoint::offer) to
    /// the peer, and brings back its [answer](Self::answer).
    ///
    /// # Errors
    ///
    /// Fails as `exchange`, [`Endpoint::offer`] and [`Endpoint::take_answer`] do.
    pub async fn offer<E: From<Error>>(
        &self,
        exchange: impl AsyncFnOnce(Vec<u8>) -> Result<Vec<u8>, E>,
    ) -> Result<AsyncConnection, E> {
        let (id, offer) = self.0.start(Endpoint::offer)?;
        let connection = AsyncConnection::new(self.0.clone(), id);
        let answer = exchange(offer).await?;
        self.0.start(|endpoint| endpoint.take_answer(id, &answer))?;
        Ok(connection.established().await?)
    }

    /// Does what [`Endpoint::answer`] does.
    ///
    /// # Errors
    ///
    /// Fails as that does.
    pub fn answer(&self, offer: &[u8]) -> Result<(AsyncConnection, Vec<u8>)> {
        let (id, answer) = self.0.start(|endpoint| endpoint.answer(offer))?;
        Ok((AsyncConnection::new(self.0.clone(), id), answer))
    }

    /// The domain of all its connections on its own device. For any other, see
    /// [`AsyncConnection::domain`].
    pub fn domain(&self) -> ProtectionDomain {
        self.0.with(|state| state.endpoint.domain().clone())
    }

    /// The sums over its connections, and the memory in its pools.
    pub fn statistics(&self) -> Statistics {
        self.0.with(|state| state.endpoint.statistics())
    }

    pub(super) fn peer_timeout(&self) -> Duration {
        let interval = self.0.with(|state| state.endpoint.common.settings.keep_alive);
        interval.map_or(Duration::MAX, |interval| interval.saturating_mul(PROBES_PER_TIMEOUT))
    }
}

/// A wait for a client, whose waker goes when it is dropped.
struct Acceptor<'a>(&'a Handle, Place);

impl Drop for Acceptor<'_> {
    fn drop(&mut self) {
        if self.1.is_taken() {
            self.0.on_drop(|state| _ = state.acceptors.remove(&mut self.1));
        }
    }
}

impl fmt::Debug for AsyncEndpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("AsyncEndpoint").finish_non_exhaustive()
    }
}

/// A [`Listener`] for tokio. Each connection that it accepts has a domain and a task of its own.
#[derive(Debug)]
pub struct AsyncListener {
    listener: Listener,
    fd: Watch,
}

impl AsyncListener {
    /// Listens with the default settings.
    ///
    /// # Errors
    ///
    /// Fails as [`Listener::bind`] and [`new`](Self::new) do.
    pub fn bind(context: &Context, address: impl std::net::ToSocketAddrs) -> Result<Self> {
        Self::new(Listener::bind(context, address)?)
    }

    /// Takes over a listener, with its settings.
    ///
    /// # Errors
    ///
    /// Fails outside a runtime.
    pub fn new(listener: Listener) -> Result<Self> {
        Ok(Self { fd: Watch::new(&listener)?, listener })
    }

    /// The address that it listens on.
    pub fn local_addr(&self) -> SocketAddr {
        self.listener.local_addr()
    }

    /// Waits for the next client, and leaves the answer to the caller.
    ///
    /// # Errors
    ///
    /// Fails as [`Listener::try_next`] does.
    pub async fn next(&mut self) -> Result<Incoming> {
        loop {
            if let Some(client) = self.listener.try_next()? {
                return Ok(client);
            }
            self.fd
                .readable()
                .await
                .map_err(|cause| Error::os("watch a listener", cause))?
                .clear_ready();
        }
    }

    /// Says yes to the next new client. It does not wait for the client to confirm, so a slow one
    /// holds nobody up; one that never does shows as a connection that fails.
    ///
    /// # Errors
    ///
    /// Fails if this end runs out of something.
    pub async fn accept(&mut self) -> Result<AsyncConnection> {
        loop {
            let Some(client) = self.next().await?.if_new() else { continue };
            match AsyncConnection::accept(client) {
                Err(error) if !is_our_fault(error.kind()) => {}
                outcome => return outcome,
            }
        }
    }
}
