//! The task that drives an endpoint, and what it shares with the futures that wait on it.

use std::collections::HashMap;
use std::future::poll_fn;
use std::os::fd::OwnedFd;
use std::pin::pin;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::{Context, Poll, Waker, ready};
use std::time::Instant;

use ::tokio::io::unix::AsyncFd;
use ::tokio::sync::oneshot;
use ::tokio::task::coop;

use super::super::errors::lost;
use super::super::{CallId, Endpoint, Message, Peer, PeerId};
use crate::{Deadline, Error, Result};

/// Who waits on one connection.
#[derive(Default)]
pub(super) struct Waiters {
    /// Each tries again at any news. A future that was dropped leaves its task's until then.
    wakers: Vec<Waker>,
    pub(super) calls: HashMap<CallId, oneshot::Sender<Result<Message>>>,
}

pub(super) struct State {
    pub(super) endpoint: Endpoint,
    pub(super) waiters: HashMap<PeerId, Waiters>,
    /// Those who wait for a client.
    pub(super) acceptors: Vec<Waker>,
    /// The driver, while it sleeps, and when it will wake by itself.
    sleeper: Option<(Waker, Deadline)>,
    /// Whether a handle is left. Without, the driver ends once every connection has closed.
    held: bool,
    /// Why the driver has ended early.
    failure: Option<Error>,
}

/// The program's hold on a driven endpoint.
pub(super) struct Handle(Arc<Mutex<State>>);

fn lock(state: &Mutex<State>) -> MutexGuard<'_, State> {
    state.lock().unwrap_or_else(PoisonError::into_inner)
}

pub(super) fn enlist(wakers: &mut Vec<Waker>, context: &Context<'_>) {
    if !wakers.iter().any(|known| known.will_wake(context.waker())) {
        wakers.push(context.waker().clone());
    }
}

impl Handle {
    pub(super) fn spawn(endpoint: Endpoint) -> Result<Arc<Self>> {
        let fd = crate::watch(&endpoint)?;
        let state = Arc::new(Mutex::new(State {
            endpoint,
            waiters: HashMap::new(),
            acceptors: Vec::new(),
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

    /// Makes an attempt, and if it gives nothing, has the task woken at the connection's next news.
    pub(super) fn poll_peer<T>(
        &self,
        id: PeerId,
        context: &mut Context<'_>,
        attempt: impl FnOnce(&mut Peer<'_>, &mut Waiters) -> Result<Option<T>>,
    ) -> Poll<Result<T>> {
        // A connection that is always ready must not keep the driver from running.
        let budget = ready!(coop::poll_proceed(context));
        let outcome = self.with(|state| {
            let mut peer = state.endpoint.peer(id)?;
            let waiters = state.waiters.entry(id).or_default();
            let value = attempt(&mut peer, waiters)?;
            if value.is_none() {
                state.failure.clone().map_or(Ok(()), Err)?;
                enlist(&mut waiters.wakers, context);
            }
            Ok(value)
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

    /// Hands out the news. Returns whether there was any.
    fn dispatch(&mut self) -> bool {
        if !self.endpoint.incoming.is_empty() {
            self.acceptors.drain(..).for_each(Waker::wake);
        }
        let mut any = false;
        while let Some(id) = self.endpoint.next_ready() {
            any = true;
            let (Some(waiters), Ok(mut peer)) = (self.waiters.get_mut(&id), self.endpoint.peer(id))
            else {
                continue;
            };
            while let Some((call, outcome)) = peer.try_next_reply() {
                waiters.calls.remove(&call).map(|caller| caller.send(outcome));
            }
            waiters.wakers.drain(..).for_each(Waker::wake);
        }
        any
    }
}

struct Driver {
    state: Arc<Mutex<State>>,
    fd: AsyncFd<OwnedFd>,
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
        if !state.held && state.endpoint.channels.iter().all(Option::is_none) {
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
        state.failure.get_or_insert_with(|| lost("the runtime that drove it has shut down"));
        state.acceptors.drain(..).for_each(Waker::wake);
        for (_, waiters) in state.waiters.drain() {
            waiters.wakers.into_iter().for_each(Waker::wake);
        }
    }
}
