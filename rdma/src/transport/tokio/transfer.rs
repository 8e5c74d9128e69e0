use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::task::{Context, Poll, ready};

use ::tokio::sync::oneshot;
use ::tokio::task::JoinHandle;

use super::driver::runtime_ended;
use super::waiters::{Place, Topic};
use super::{AsyncConnection, AsyncStripe};
use crate::transport::TransferId;
use crate::{ErrorKind, Result};

/// A transfer that is under way, whether or not this is awaited. Await it, or a `&mut` of it, until
/// all of it has landed.
///
/// Dropping it posts no more of the transfer, but what the adapters already have still lands. Before
/// the memory at either end is reused, [`cancel`](Self::cancel) it.
///
/// ```no_run
/// # use std::time::Duration;
/// # use rdma::transport::{AsyncConnection, Transfer};
/// # async fn demo(connection: AsyncConnection, pages: Transfer) -> rdma::Result<()> {
/// let mut transfer = connection.start_transfer(pages)?;
/// match tokio::time::timeout(Duration::from_millis(50), &mut transfer).await {
///     Ok(landed) => landed?,
///     Err(_) => transfer.cancel().await?, // Now the pages are free.
/// }
/// # Ok(()) }
/// ```
#[must_use = "dropping a transfer cancels it"]
pub struct AsyncTransfer {
    state: State,
    /// Whether any of it lands at the peer.
    writes: bool,
}

enum State {
    Direct {
        connection: AsyncConnection,
        id: TransferId,
        place: Place,
    },
    /// A task shares it out, until `stop` is dropped.
    Striped {
        stripe: AsyncStripe,
        task: JoinHandle<Result<()>>,
        stop: Option<oneshot::Sender<()>>,
        moved: Arc<AtomicU64>,
    },
    Finished {
        outcome: Result<()>,
        moved: u64,
    },
}

impl AsyncTransfer {
    pub(super) fn direct(connection: AsyncConnection, id: TransferId, writes: bool) -> Self {
        let place = Place::new(Topic::Transfer(id.serial()));
        Self { state: State::Direct { connection, id, place }, writes }
    }

    pub(super) fn striped(
        stripe: AsyncStripe,
        task: JoinHandle<Result<()>>,
        stop: oneshot::Sender<()>,
        moved: Arc<AtomicU64>,
        writes: bool,
    ) -> Self {
        Self { state: State::Striped { stripe, task, stop: Some(stop), moved }, writes }
    }

    /// How many of its bytes have been moved.
    pub fn transferred(&self) -> u64 {
        match &self.state {
            State::Direct { connection, id, .. } => {
                connection.peer(|peer| peer.transferred(*id)).unwrap_or(0)
            }
            State::Striped { moved, .. } => moved.load(Ordering::Relaxed),
            State::Finished { moved, .. } => *moved,
        }
    }

    pub(super) fn stop(&mut self) {
        match &mut self.state {
            State::Direct { connection, id, .. } => connection.peer(|peer| peer.stop_transfer(*id)),
            State::Striped { stop, .. } => *stop = None,
            State::Finished { .. } => {}
        }
    }

    /// Posts no more of it, and returns once no more of its bytes can land. Any of its blocks may
    /// have landed, in whole or in part; its notice is sent only if all had. Awaiting the transfer
    /// then gives `Cancelled`, unless it had finished.
    ///
    /// # Errors
    ///
    /// Never if it only reads. Otherwise the transfer's own error, such as `ConnectionLost`, after
    /// which WRITEs that are in the network may still land at the peer.
    pub async fn cancel(&mut self) -> Result<()> {
        self.stop();
        match (&mut *self).await {
            Err(error) if error.kind() == ErrorKind::Cancelled || !self.writes => Ok(()),
            outcome => outcome,
        }
    }
}

impl Future for AsyncTransfer {
    /// `ConnectionLost` with its [`loss`](crate::Error::loss), `Closed` or `Cancelled` if it failed.
    type Output = Result<()>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<()>> {
        let (outcome, moved) = match &mut self.state {
            State::Direct { connection, id, place } => {
                let mut moved = 0;
                let outcome = connection.poll(place, context, |peer| {
                    moved = peer.transferred(*id).unwrap_or(0);
                    Ok(peer.try_finish_transfer(*id)?.then_some(()))
                });
                (ready!(outcome), moved)
            }
            State::Striped { stripe, task, moved, .. } => {
                let outcome = ready!(Pin::new(task).poll(context)).inspect_err(|_| stripe.abort());
                (outcome.unwrap_or_else(|_| Err(runtime_ended())), moved.load(Ordering::Relaxed))
            }
            State::Finished { outcome, .. } => return Poll::Ready(outcome.clone()),
        };
        self.state = State::Finished { outcome: outcome.clone(), moved };
        Poll::Ready(outcome)
    }
}

impl Drop for AsyncTransfer {
    fn drop(&mut self) {
        if let State::Direct { connection, id, place } = &mut self.state {
            connection.leave(place);
            connection.on_drop(|peer| peer.cancel_transfer(*id));
        }
    }
}

impl fmt::Debug for AsyncTransfer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("AsyncTransfer")
            .field("transferred", &self.transferred())
            .finish_non_exhaustive()
    }
}
