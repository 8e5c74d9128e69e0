//! The task that drives an endpoint, and what it shares with the futures that wait on it.

use std::collections::HashMap;
use std::future::poll_fn;
use std::pin::pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Waker, ready};
use std::time::Instant;

use ::tokio::task::coop;

use super::waiters::{Place, Topic, Waiters};
use super::watch::Watch;
use crate::transport::endpoint::OnDrop;
use crate::transport::errors::lost;
use crate::transport::{Endpoint, Peer, PeerId, lock};
use crate::{Deadline, Error, Loss, Result};

pub(super) struct State {
    pub(super) endpoint: Endpoint,
    pub(super) waiters: HashMap<PeerId, Waiters>,
    /// Those who wait for a client, which to the endpoint is a [`Topic::Request`].
    pub(super) acceptors: Waiters,
    /// The driver, while it sleeps, and when it will wake by itself.
    sleeper: Option<(Waker, Deadline)>,
    /// Whether a handle is left. Without, the driver ends once every connection has closed.
    held: bool,
    /// Why the driver has ended early.
    failure: Option<Error>,
}

/// The program's hold on a driven endpoint.
pub(super) struct Handle(Arc<Mutex<State>>);

pub(super) fn runtime_ended() -> Error {
    lost(Loss::Other, "the runtime that drove it has shut down")
}

impl Handle {
    pub(super) fn spawn(mut endpoint: Endpoint) -> Result<Arc<Self>> {
        endpoint.on_drop = OnDrop::Defer;
        let fd = Watch::new(&endpoint)?;
        let state = Arc::new(Mutex::new(State {
            endpoint,
            waiters: HashMap::new(),
            acceptors: Waiters::default(),
            sleeper: None,
            held: true,
            failure: None,
        }));
        ::tokio::spawn(Driver { state: state.clone(), fd }.run());
        Ok(Arc::new(Self(state)))
    }

    /// Uses the endpoint, and wakes the driver if that has left it something to do.
    pub(super) fn with<T>(&self, action: impl FnOnce(&mut State) -> T) -> T {
        let mut state = lock(&self.0);
        let value = action(&mut state);
        let State { endpoint, sleeper, .. } = &mut *state;
        let due = |(_, at): &mut (Waker, Deadline)| {
            endpoint.has_work()
                || !endpoint.common.ready.is_empty()
                || endpoint.next_deadline() != *at
        };
        let sleeper = sleeper.take_if(due);
        drop(state);
        sleeper.into_iter().for_each(|(driver, _)| driver.wake());
        value
    }

    /// Like [`with`](Self::with), for something that only a running driver would see through.
    pub(super) fn start<T>(&self, action: impl FnOnce(&mut Endpoint) -> Result<T>) -> Result<T> {
        self.with(|state| state.check().and_then(|()| action(&mut state.endpoint)))
    }

    /// Makes an attempt, and if it gives nothing, has the task woken when its topic is due.
    pub(super) fn poll_peer<T>(
        &self,
        (id, place): (PeerId, &mut Place),
        context: &mut Context<'_>,
        attempt: impl FnOnce(&mut Peer<'_>, &mut Waiters) -> Result<Option<T>>,
    ) -> Poll<Result<T>> {
        // A connection that is always ready must not keep the driver from running.
        let budget = ready!(coop::poll_proceed(context));
        let outcome = self.with(|State { endpoint, waiters, failure, .. }| {
            let (mut peer, waiters) = (endpoint.peer(id)?, waiters.entry(id).or_default());
            // What has arrived can still be taken, but nothing would see a send through.
            let outcome = match failure {
                Some(error) if place.is_for_sending() => Err(error.clone()),
                _ => attempt(&mut peer, waiters),
            };
            let outcome = match (outcome, failure) {
                (Ok(None), Some(error)) => Err(error.clone()),
                (outcome, _) => outcome,
            };
            match outcome {
                Ok(None) => waiters.enlist(place, context.waker()),
                _ => waiters.leave_connection(place, peer.machine()),
            }
            outcome
        });
        let outcome = ready!(outcome.transpose().map_or(Poll::Pending, Poll::Ready));
        budget.made_progress();
        Poll::Ready(outcome)
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        let mut state = lock(&self.0);
        state.held = false;
        state.endpoint.stop_listening();
        state.sleeper.take().into_iter().for_each(|(driver, _)| driver.wake());
    }
}

impl State {
    pub(super) fn check(&self) -> Result<()> {
        self.failure.clone().map_or(Ok(()), Err)
    }

    /// Wakes those for whom something has changed. Returns whether a connection had anything.
    fn dispatch(&mut self) -> bool {
        if !self.endpoint.incoming.is_empty() {
            self.acceptors.wake_first(Topic::Request);
        }
        let mut any = false;
        while let Some(id) = self.endpoint.next_ready() {
            any = true;
            let waiters = self.waiters.entry(id).or_default();
            waiters.dispatch(Peer::new(&mut self.endpoint, id).parts().0);
        }
        any
    }
}

struct Driver {
    state: Arc<Mutex<State>>,
    fd: Watch,
}

enum Next {
    Again,
    Sleep(Deadline),
    End,
}

impl Driver {
    async fn run(self) {
        let mut timer = pin!(::tokio::time::sleep_until(Instant::now().into()));
        let ended: Result<()> = poll_fn(|context| {
            // Cleared before the endpoint is looked at, so that a later event raises it anew.
            let mut was_readable = false;
            while let Poll::Ready(event) = self.fd.poll_read_ready(context) {
                event.map_err(|cause| Error::os("watch an endpoint", cause))?.clear_ready();
                was_readable = true;
            }
            match self.turn(context, was_readable)? {
                Next::End => return Poll::Ready(Ok(())),
                Next::Again => context.waker().wake_by_ref(),
                Next::Sleep(deadline) => {
                    let Some(at) = deadline.instant() else { return Poll::Pending };
                    if timer.deadline() != at.into() {
                        timer.as_mut().reset(at.into());
                    }
                    if timer.as_mut().poll(context).is_ready() {
                        context.waker().wake_by_ref();
                    }
                }
            }
            Poll::Pending
        })
        .await;
        lock(&self.state).failure = ended.err();
    }

    fn turn(&self, context: &Context<'_>, was_readable: bool) -> Result<Next> {
        let mut state = lock(&self.state);
        state.sleeper = None;
        if was_readable {
            // The runtime tells only once, so the descriptors cannot wait for the clock's next tick.
            state.endpoint.tick = None;
        }
        let busy = state.endpoint.progress()?;
        // The tasks that were woken get their turn first, and may add to what is sent next.
        if state.dispatch() || busy || !state.endpoint.arm_device()? {
            return Ok(Next::Again);
        }
        if !state.held && state.endpoint.len() == 0 {
            return Ok(Next::End);
        }
        let deadline = state.endpoint.next_deadline();
        state.sleeper = Some((context.waker().clone(), deadline));
        Ok(Next::Sleep(deadline))
    }
}

impl Drop for Driver {
    /// Nobody may be left waiting, also when the runtime shuts down.
    fn drop(&mut self) {
        let mut state = lock(&self.state);
        state.failure.get_or_insert_with(runtime_ended);
        state.acceptors.wake_all();
        state.waiters.drain().for_each(|(_, mut waiters)| waiters.wake_all());
    }
}
