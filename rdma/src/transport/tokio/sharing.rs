//! One transfer's way over the rails of an `AsyncStripe`.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::task::{Context, Poll};

use ::tokio::sync::{oneshot, watch};

use super::driver::runtime_ended;
use super::stripe::Rail;
use super::{AsyncConnection, AsyncTransfer};
use crate::transport::Transfer;
use crate::transport::errors::{cancelled, lost};
use crate::transport::transfer::{
    SHARES_PER_RAIL, Share, Shares, is_fault_of_transfer, no_rail_left,
};
use crate::{Error, ErrorKind, Loss, Result};

/// A transfer leaves a rail alone once it has been lost under it so often. It may be the cause: on
/// iWARP a revoked export shows only as a lost connection.
const MOST_LOSSES: u8 = 3;

/// What a transfer has on one rail.
#[derive(Default)]
struct Load {
    held: VecDeque<(AsyncTransfer, Share)>,
    losses: u8,
    /// Why the rail is of no use to it.
    excluded: Option<Error>,
}

impl Load {
    fn note_loss(&mut self, error: Error) {
        self.losses += 1;
        self.excluded = (self.losses >= MOST_LOSSES).then(|| no_rail_left(&error));
    }
}

pub struct Sharing {
    shares: Shares,
    rails: watch::Receiver<Vec<Rail>>,
    loads: Vec<Load>,
    /// The rail to offer work to first.
    first: usize,
    moved: Arc<AtomicU64>,
    /// Ready once the program has cancelled.
    stopped: oneshot::Receiver<()>,
}

impl Sharing {
    pub fn new(
        shares: Shares,
        rails: watch::Receiver<Vec<Rail>>,
        first: usize,
        stopped: oneshot::Receiver<()>,
    ) -> Self {
        let loads: Vec<_> = rails.borrow().iter().map(|_| Load::default()).collect();
        Self { shares, rails, first: first % loads.len(), loads, moved: Arc::default(), stopped }
    }

    pub fn moved(&self) -> Arc<AtomicU64> {
        self.moved.clone()
    }

    pub async fn run(mut self, notice: Option<Vec<u8>>) -> Result<()> {
        if let Err(error) = self.move_all().await {
            let came_to_rest = self.stop_all().await;
            return if error.kind() == ErrorKind::Cancelled { came_to_rest } else { Ok(()) }
                .and(Err(error));
        }
        let Some(notice) = notice else { return Ok(()) };
        loop {
            let (index, rail) = self.any_rail().await?;
            // The probe says that the peer has it, which a rail that has just died would not.
            let confirmed = async {
                rail.send(&notice).await?;
                rail.flush().await?;
                rail.transfer(Transfer::probe()).await
            };
            match self.unless_stopped(confirmed).await {
                Err(error) if error.kind() != ErrorKind::Cancelled && rail.is_closed() => {
                    self.loads[index].note_loss(error)
                }
                outcome => return outcome,
            }
        }
    }

    async fn move_all(&mut self) -> Result<()> {
        loop {
            poll_fn(|context| self.advance(context)).await?;
            if self.shares.is_empty() {
                return Ok(());
            }
            self.any_rail().await?;
        }
    }

    /// Feeds the rails until none holds a share.
    fn advance(&mut self, context: &mut Context<'_>) -> Poll<Result<()>> {
        if Pin::new(&mut self.stopped).poll(context).is_ready() {
            return Poll::Ready(Err(cancelled()));
        }
        let count = self.loads.len();
        loop {
            let mut is_busy = false;
            for index in (self.first..count).chain(0..self.first) {
                is_busy |= self.feed(index)?;
                is_busy |= self.collect(index, context)?;
            }
            if !is_busy {
                let is_idle = self.loads.iter().all(|load| load.held.is_empty());
                return if is_idle { Poll::Ready(Ok(())) } else { Poll::Pending };
            }
        }
    }

    /// Gives a rail one more share, if it can take one. Returns whether it did.
    fn feed(&mut self, index: usize) -> Result<bool> {
        let load = &mut self.loads[index];
        if self.shares.is_empty() || load.held.len() == SHARES_PER_RAIL || load.excluded.is_some() {
            return Ok(false);
        }
        let Some(rail) = self.rails.borrow()[index].connection().cloned() else { return Ok(false) };
        match self.shares.start_next(|share| rail.start_transfer(share)) {
            Ok(started) => {
                load.held.extend(started);
                return Ok(true);
            }
            Err(error)
                if matches!(error.kind(), ErrorKind::PermissionDenied | ErrorKind::WrongDomain) =>
            {
                load.excluded = Some(error);
            }
            Err(error) if is_fault_of_transfer(&error) => return Err(error),
            Err(error) => load.note_loss(error),
        }
        Ok(false)
    }

    /// Takes the outcome of a rail's oldest share, if it has one. Returns whether it had.
    fn collect(&mut self, index: usize, context: &mut Context<'_>) -> Result<bool> {
        let load = &mut self.loads[index];
        let Some((oldest, _)) = load.held.front_mut() else { return Ok(false) };
        match Pin::new(&mut *oldest).poll(context) {
            Poll::Pending => return Ok(false),
            Poll::Ready(Ok(())) => {
                self.moved.fetch_add(oldest.transferred(), Ordering::Relaxed);
                load.held.pop_front();
            }
            Poll::Ready(Err(error)) if is_fault_of_transfer(&error) => return Err(error),
            Poll::Ready(Err(error)) => {
                // Those behind it may be on the rail's next connection, and go on there.
                load.held
                    .pop_front()
                    .into_iter()
                    .for_each(|(_, share)| self.shares.put_back(share));
                let is_last = load.held.front_mut().is_none_or(|(next, _)| {
                    !matches!(Pin::new(next).poll(context), Poll::Ready(Err(_)))
                });
                if is_last {
                    load.note_loss(error);
                }
            }
        }
        Ok(true)
    }

    /// Returns once no more bytes can land. Fails if a rail was lost before it could say so.
    async fn stop_all(&mut self) -> Result<()> {
        let mut held: Vec<_> = self.loads.iter_mut().flat_map(|load| load.held.drain(..)).collect();
        held.iter_mut().for_each(|(share, _)| share.stop());
        let mut outcome = Ok(());
        for (share, _) in &mut held {
            outcome = outcome.and(share.cancel().await);
            self.moved.fetch_add(share.transferred(), Ordering::Relaxed);
        }
        outcome
    }

    /// A rail that is of use, once one is up. Fails when all have been dialled in vain.
    async fn any_rail(&mut self) -> Result<(usize, AsyncConnection)> {
        let mut changes = self.rails.clone();
        loop {
            let rails = changes.borrow_and_update().clone();
            let (mut last, mut is_hopeless) = (None, true);
            for index in (self.first..rails.len()).chain(0..self.first) {
                let (rail, load) = (&rails[index], &self.loads[index]);
                match (&load.excluded, rail.failure(), rail.connection()) {
                    (Some(error), ..) => last = last.or_else(|| Some(error.clone())),
                    (_, Some(error), _) => {
                        let loss = error.loss().unwrap_or(Loss::NoAnswer);
                        last = Some(lost(loss, no_rail_left(error)));
                    }
                    (.., Some(connection)) => return Ok((index, connection.clone())),
                    _ => is_hopeless = false,
                }
            }
            if let Some(error) = last.filter(|_| is_hopeless) {
                return Err(error);
            }
            drop(rails);
            self.unless_stopped(async { changes.changed().await.map_err(|_| runtime_ended()) })
                .await?;
        }
    }

    async fn unless_stopped(&mut self, work: impl Future<Output = Result<()>>) -> Result<()> {
        let mut work = pin!(work);
        poll_fn(|context| match Pin::new(&mut self.stopped).poll(context) {
            Poll::Ready(_) => Poll::Ready(Err(cancelled())),
            Poll::Pending => work.as_mut().poll(context),
        })
        .await
    }
}
