//! The rails to one peer, each kept up by a task of its own.

use std::fmt;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use ::tokio::sync::{oneshot, watch};
use ::tokio::task::JoinSet;
use ::tokio::time::{sleep, timeout};

use super::driver::runtime_ended;
use super::sharing::Sharing;
use super::{AsyncConnection, AsyncEndpoint, AsyncTransfer};
use crate::transport::buffers::with_reclaim;
use crate::transport::channel::Dial;
use crate::transport::errors::{invalid, timed_out};
use crate::transport::transfer::{Shares, flow_label, no_rail_left};
use crate::transport::{Transfer, random, trace};
use crate::{Error, OpaqueRegion, Result};

/// A rail that cannot be made is tried again after so long, and twice as long each further time.
const FIRST_BACKOFF: Duration = Duration::from_millis(50);
const LONGEST_BACKOFF: Duration = Duration::from_secs(2);

#[derive(Clone)]
pub enum Rail {
    /// For the first time since it was up, so it may well be back in a moment.
    Dialling,
    Up(AsyncConnection),
    /// It is dialled again and again.
    Down(Error),
}

/// Several connections to one peer, its *rails*, which share the work of every transfer. Clones
/// share it, and any number of tasks can run transfers at once.
///
/// A faster rail takes more. When one is lost, the others move what it had not confirmed, and it is
/// dialled again for as long as the stripe lives. [`peer_timeout`](super::super::Settings::peer_timeout)
/// decides how soon a loss is noticed.
///
/// The peer accepts the rails as ordinary connections, on one [`AsyncEndpoint`] for each of its
/// devices, and exports its memory to the domains of all.
///
/// ```no_run
/// # use std::net::SocketAddr;
/// # use rdma::{Context, OpaqueRegion, transport::*};
/// # async fn demo(devices: [Context; 2], peer: [SocketAddr; 2], cache: OpaqueRegion, pages: Transfer)
/// # -> rdma::Result<()> {
/// // One endpoint for each device serves the stripes to all peers.
/// let first = AsyncEndpoint::new(Endpoint::new(&devices[0], 64)?)?;
/// let second = AsyncEndpoint::new(Endpoint::new(&devices[1], 64)?)?;
/// let stripe = AsyncStripe::connect([(&first, peer[0]), (&second, peer[1])]).await?;
/// stripe.register(&cache)?;
/// stripe.transfer(pages).await
/// # }
/// ```
#[derive(Clone)]
pub struct AsyncStripe(Arc<Inner>);

struct Inner {
    endpoints: Vec<AsyncEndpoint>,
    rails: watch::Receiver<Vec<Rail>>,
    /// How many transfers have been started, so that short ones take the rails in turn.
    started: AtomicUsize,
    runtime: ::tokio::runtime::Handle,
    /// Dropping it ends them.
    _keepers: JoinSet<()>,
}

impl AsyncStripe {
    /// Makes a rail over each pair of a local endpoint and a peer's address, with a flow label of
    /// its own, and returns once each has answered a probe or failed to. That takes the endpoint's
    /// `peer_timeout` at most, or 2 seconds if that is more.
    ///
    /// # Errors
    ///
    /// `InvalidInput` without a path, or outside a runtime. If no rail works, the last one's error,
    /// such as `ConnectionRefused` or `TimedOut`.
    pub async fn connect<'a>(
        paths: impl IntoIterator<Item = (&'a AsyncEndpoint, SocketAddr)>,
    ) -> Result<Self> {
        let (endpoints, addresses): (Vec<_>, Vec<_>) =
            paths.into_iter().map(|(endpoint, address)| (endpoint.clone(), address)).unzip();
        let runtime = ::tokio::runtime::Handle::try_current()
            .map_err(|_| invalid("this call needs to be made within a tokio runtime"))?;
        let (sender, mut rails) = watch::channel(vec![Rail::Dialling; endpoints.len()]);
        let mut keepers = JoinSet::new();
        for (index, (endpoint, address)) in endpoints.iter().zip(addresses).enumerate() {
            keepers.spawn(keep(endpoint.clone(), address, index, sender.clone()));
        }
        drop(sender);
        let is_settled = |rail: &Rail| !matches!(rail, Rail::Dialling);
        let settled = rails.wait_for(|rails| rails.iter().all(is_settled)).await;
        settled.map(drop).map_err(|_| runtime_ended())?;
        let started = AtomicUsize::new(0);
        let stripe =
            Self(Arc::new(Inner { endpoints, rails, started, runtime, _keepers: keepers }));
        match (stripe.rails().is_empty(), stripe.failures().last()) {
            (true, Some(last)) => Err(no_rail_left(last)),
            _ if stripe.0.endpoints.is_empty() => Err(invalid("a stripe needs at least one rail")),
            _ => Ok(stripe),
        }
    }

    /// The rails that are up now, for messages and calls. Those end with their rail.
    pub fn rails(&self) -> Vec<AsyncConnection> {
        self.0.rails.borrow().iter().filter_map(Rail::connection).cloned().collect()
    }

    /// Why each rail that is down could not be dialled, the last time that it was tried.
    pub fn failures(&self) -> Vec<Error> {
        self.0.rails.borrow().iter().filter_map(Rail::failure).cloned().collect()
    }

    /// Waits until at least `count` rails are up, and gives [those that are](Self::rails).
    ///
    /// # Errors
    ///
    /// `InvalidInput` if the stripe has fewer; `ConnectionLost` if its runtime has ended.
    pub async fn wait_for_rails(&self, count: usize) -> Result<Vec<AsyncConnection>> {
        let (mut rails, most) = (self.0.rails.clone(), self.0.endpoints.len());
        if count > most {
            return Err(invalid(format!("the stripe has {most} rails, not {count}")));
        }
        loop {
            rails.mark_unchanged();
            match self.rails() {
                up if up.len() >= count => return Ok(up),
                _ => rails.changed().await.map_err(|_| runtime_ended())?,
            }
        }
    }

    /// Registers a local region, with the rights that it has, in the domain of every rail. That
    /// serves all the stripes on the same endpoints.
    ///
    /// # Errors
    ///
    /// `LockedMemoryLimit` or `OutOfResources` if a device cannot register it.
    pub fn register(&self, region: &OpaqueRegion) -> Result<()> {
        self.0.endpoints.iter().try_for_each(|it| with_reclaim(|| region.register_in(&it.domain())))
    }

    /// Starts a transfer over all the rails whose domains its regions are registered in and
    /// exported to. It fails when none of them is up or can be dialled.
    ///
    /// Its notice comes on any one rail, and twice if that one is lost before it has confirmed it.
    ///
    /// # Errors
    ///
    /// `InvalidInput` if a block lies outside either region; `PermissionDenied` if the memory was
    /// not exported for this access.
    pub fn start_transfer(&self, transfer: Transfer) -> Result<AsyncTransfer> {
        let writes = transfer.writes();
        let ((shares, notice), (stop, stopped)) = (Shares::of(transfer)?, oneshot::channel());
        let first = self.0.started.fetch_add(1, Ordering::Relaxed);
        let sharing = Sharing::new(shares, self.0.rails.clone(), first, stopped);
        let (moved, keeps_rails) = (sharing.moved(), self.clone());
        let task = self.0.runtime.spawn(async move {
            let _stripe = keeps_rails;
            sharing.run(notice).await
        });
        Ok(AsyncTransfer::striped(self.clone(), task, stop, moved, writes))
    }

    /// Runs a transfer, and returns once all of it has landed. To cancel one whose memory is to be
    /// reused, [start](Self::start_transfer) it instead.
    ///
    /// # Errors
    ///
    /// Those of `start_transfer`; `PermissionDenied` or `WrongDomain` if no rail has both regions;
    /// `ConnectionLost` if no rail is left, or the export was revoked.
    pub async fn transfer(&self, transfer: Transfer) -> Result<()> {
        self.start_transfer(transfer)?.await
    }

    /// Ends the rails, so that nothing lands any more.
    pub(super) fn abort(&self) {
        for rail in &*self.0.rails.borrow() {
            if let Rail::Up(connection) = rail {
                connection.abort();
            }
        }
    }
}

impl Rail {
    /// Absent also when it has been lost and its keeper has yet to see that.
    pub fn connection(&self) -> Option<&AsyncConnection> {
        match self {
            Self::Up(connection) if !connection.is_closed() => Some(connection),
            _ => None,
        }
    }

    pub fn failure(&self) -> Option<&Error> {
        match self {
            Self::Down(error) => Some(error),
            _ => None,
        }
    }
}

/// Keeps one rail up, for ever.
async fn keep(
    endpoint: AsyncEndpoint,
    address: SocketAddr,
    index: usize,
    rails: watch::Sender<Vec<Rail>>,
) {
    let (set, mut backoff) = (|rail| rails.send_modify(|rails| rails[index] = rail), FIRST_BACKOFF);
    let limit = endpoint.peer_timeout().max(LONGEST_BACKOFF);
    loop {
        // A new label each time, in case it was the route that failed.
        let dial = Dial { server: vec![address], flow_label: Some(flow_label(random(), index)) };
        let probed = async {
            let connection = endpoint.connect_by(dial).await?;
            connection.transfer(Transfer::probe()).await.map(|()| connection)
        };
        match timeout(limit, probed).await.unwrap_or_else(|_| Err(timed_out("a rail to answer"))) {
            Ok(connection) => {
                set(Rail::Up(connection.clone()));
                trace::rail_down(address, &connection.closed().await);
                set(Rail::Dialling);
                // The program may hold a clone, which must not keep the queue pair too.
                connection.peer(|peer| peer.start_close(limit));
                backoff = FIRST_BACKOFF;
            }
            Err(error) => {
                trace::rail_down(address, &error);
                set(Rail::Down(error));
                backoff = (2 * backoff).min(LONGEST_BACKOFF);
            }
        }
        sleep(backoff).await;
    }
}

impl fmt::Debug for AsyncStripe {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("AsyncStripe")
            .field("rails", &self.rails())
            .field("failures", &self.failures())
            .finish()
    }
}
