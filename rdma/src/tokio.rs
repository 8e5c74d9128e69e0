//! The waits as futures. Each is safe to cancel, so `tokio::time::timeout` gives it a deadline.

use std::os::fd::{AsFd, OwnedFd};
use std::pin::pin;
use std::sync::Mutex;
use std::task::Poll;
use std::{future, io};

use ::tokio::io::Interest;
use ::tokio::io::unix::AsyncFd;
use ::tokio::net::{ToSocketAddrs, lookup_host};
use ::tokio::sync::Notify;

use crate::cm::{Connection, Connector, Handshake, Incoming, Listener, Lookup};
use crate::os::lock;
use crate::{
    AddressHandle, Completion, CompletionQueue, Context, Error, ErrorKind, Event, Init, QueuePair,
    Rc, Result, Ticket, Transport, Ud,
};

fn watch_error(cause: io::Error) -> Error {
    Error::os("watch a descriptor", cause)
}

/// Registers a descriptor, such as a [`Handshake`]'s, for reading with the current tokio runtime.
///
/// It watches a duplicate, so the same descriptor can be watched more than once.
///
/// # Errors
///
/// Fails outside a runtime, and if the process has no descriptor left.
pub fn watch(source: impl AsFd) -> Result<AsyncFd<OwnedFd>> {
    if ::tokio::runtime::Handle::try_current().is_err() {
        return Err(Error::invalid("this call needs to be made within a tokio runtime"));
    }
    let fd = source.as_fd().try_clone_to_owned().map_err(watch_error)?;
    // SAFETY: the descriptor is owned by the watcher, and never replaced.
    let watcher = unsafe { AsyncFd::register_with_interest(fd, Interest::READABLE) };
    watcher.map_err(|error| watch_error(error.into()))
}

/// Calls `attempt` whenever `source` is readable, until it gives a value.
async fn until<S: AsFd, T>(
    mut source: S,
    mut attempt: impl FnMut(&mut S) -> Result<Option<T>>,
) -> Result<T> {
    let fd = watch(&source)?;
    loop {
        if let Some(value) = attempt(&mut source)? {
            return Ok(value);
        }
        fd.readable().await.map_err(watch_error)?.clear_ready();
    }
}

/// A [`CompletionQueue`] that any number of tasks can await at once.
///
/// A future holds no memory: a completion stays in the queue until the moment a future returns it.
/// So cancelling loses nothing, and the request is still there to be awaited or taken by
/// [`wait`](Self::wait).
#[derive(Debug)]
pub struct AsyncCompletionQueue {
    queue: Mutex<CompletionQueue>,
    fd: AsyncFd<OwnedFd>,
    /// Wakes the tasks whose completions another task may have set aside.
    set_aside: Notify,
}

impl AsyncCompletionQueue {
    /// Registers a queue with the current tokio runtime.
    ///
    /// # Errors
    ///
    /// Fails outside a runtime, and if the process has no descriptor left.
    pub fn new(queue: CompletionQueue) -> Result<Self> {
        Ok(Self { fd: watch(&queue)?, queue: Mutex::new(queue), set_aside: Notify::new() })
    }

    /// Lends the queue, for making queue pairs on it. `lent` must not use `self`.
    pub fn with<R>(&self, lent: impl FnOnce(&CompletionQueue) -> R) -> R {
        lent(&lock(&self.queue))
    }

    /// Gives the queue back.
    pub fn into_inner(self) -> CompletionQueue {
        self.queue.into_inner().unwrap_or_else(std::sync::PoisonError::into_inner)
    }

    /// The next completion, even one that another task awaits by its ticket.
    ///
    /// # Errors
    ///
    /// Fails if the device does. A failed request is a completion, not an error.
    pub async fn wait(&self) -> Result<Completion> {
        self.until(CompletionQueue::try_next).await
    }

    /// One request's completion. The others are kept for later.
    ///
    /// # Errors
    ///
    /// Fails as [`wait`](Self::wait) does, and if the request reports to another queue.
    pub async fn wait_for(&self, ticket: Ticket) -> Result<Completion> {
        self.until(|queue| queue.try_take(ticket)).await
    }

    async fn until(
        &self,
        take: impl Fn(&mut CompletionQueue) -> Result<Option<Completion>>,
    ) -> Result<Completion> {
        loop {
            // A busy queue must not keep the runtime's other tasks from running.
            ::tokio::task::coop::consume_budget().await;
            let mut set_aside = pin!(self.set_aside.notified());
            match self.attempt(&take)? {
                Attempt::Taken(completion) => return Ok(completion),
                Attempt::Busy => continue,
                Attempt::Armed => {}
            }
            let mut readable = pin!(self.fd.readable());
            let woken = future::poll_fn(|context| match readable.as_mut().poll(context) {
                Poll::Ready(guard) => Poll::Ready(guard.map(|mut guard| {
                    guard.clear_ready();
                    // This task may be cancelled before it acts on the event that it just cleared.
                    self.set_aside.notify_waiters();
                })),
                Poll::Pending => set_aside.as_mut().poll(context).map(Ok),
            });
            woken.await.map_err(watch_error)?;
        }
    }

    fn attempt(
        &self,
        take: impl Fn(&mut CompletionQueue) -> Result<Option<Completion>>,
    ) -> Result<Attempt> {
        let mut queue = lock(&self.queue);
        let polled_before = queue.batches_polled();
        let attempt = match take(&mut queue) {
            Ok(Some(completion)) => Ok(Attempt::Taken(completion)),
            Ok(None) => {
                queue.arm_for_new().map(|armed| if armed { Attempt::Armed } else { Attempt::Busy })
            }
            Err(error) => Err(error),
        };
        // This task may have used up the event that the others sleep on.
        if queue.batches_polled() != polled_before || attempt.is_err() {
            self.set_aside.notify_waiters();
        }
        attempt
    }
}

enum Attempt {
    Taken(Completion),
    Busy,
    Armed,
}

impl Context {
    /// [`next_event`](Self::next_event) as a future.
    ///
    /// # Errors
    ///
    /// Fails if the device is gone.
    pub async fn next_event_async(&self) -> Result<Event> {
        until(self, |context| context.try_next_event()).await
    }
}

impl<T: Transport> Listener<T> {
    /// [`next`](Self::next) as a future.
    ///
    /// # Errors
    ///
    /// Fails as [`try_next`](Self::try_next) does.
    pub async fn next_async(&mut self) -> Result<Incoming<T>> {
        until(self, |listener| listener.try_next()).await
    }
}

impl Incoming<Rc> {
    /// [`accept`](Self::accept) as a future. Cancelling it drops the queue pair.
    ///
    /// # Errors
    ///
    /// Fails as `accept` does.
    pub async fn accept_async(
        self,
        pair: QueuePair<Rc, Init>,
        private_data: &[u8],
    ) -> Result<(QueuePair, Connection)> {
        until(self.start_accept(pair, private_data)?, Handshake::progress).await
    }
}

async fn look_up_host(name: impl ToSocketAddrs) -> Result<Vec<std::net::SocketAddr>> {
    let found = lookup_host(name).await;
    Ok(found
        .map_err(|cause| {
            Error::os("look up the address", cause).with_kind(ErrorKind::InvalidInput)
        })?
        .collect())
}

impl Connector {
    /// [`connect`](Self::connect) as a future. Cancelling it drops the queue pair.
    ///
    /// # Errors
    ///
    /// Fails as `connect` does.
    pub async fn connect_async(
        &self,
        pair: QueuePair<Rc, Init>,
        to: impl ToSocketAddrs,
    ) -> Result<(QueuePair, Connection)> {
        let addresses = look_up_host(to).await?;
        until(self.start_connect(pair, &addresses[..])?, Handshake::progress).await
    }

    /// [`look_up`](Self::look_up) as a future.
    ///
    /// # Errors
    ///
    /// Fails as `look_up` does.
    pub async fn look_up_async<S>(
        &self,
        pair: &QueuePair<Ud, S>,
        to: impl ToSocketAddrs,
    ) -> Result<(AddressHandle, Vec<u8>)> {
        let addresses = look_up_host(to).await?;
        until(self.start_look_up(pair, &addresses[..])?, Lookup::progress).await
    }
}

impl Connection {
    /// [`wait_closed`](Self::wait_closed) as a future.
    ///
    /// # Errors
    ///
    /// Fails if the device does.
    pub async fn wait_closed_async(&mut self) -> Result<()> {
        until(self, |connection| Ok(connection.is_closed()?.then_some(()))).await
    }
}
