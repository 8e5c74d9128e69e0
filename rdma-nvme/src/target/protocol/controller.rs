//! What one host's admin queue and I/O queues share.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::Waker;

use super::MAX_IO_QUEUES;
use crate::wire::{ConnectData, property};
use crate::{Status, lock};

#[derive(Debug)]
pub(super) struct Controller {
    /// What each of its I/O queues must connect with.
    pub(super) identity: ConnectData,
    ended: AtomicBool,
    state: Mutex<State>,
}

#[derive(Debug, Default)]
struct State {
    configuration: u32,
    status: u32,
    granted_queues: u16,
    queues: BTreeMap<u16, Waker>,
}

impl Controller {
    pub(super) fn new(identity: ConnectData) -> Self {
        let state = State { granted_queues: MAX_IO_QUEUES, ..State::default() };
        Self { identity, ended: AtomicBool::new(false), state: Mutex::new(state) }
    }

    pub(super) fn configuration(&self) -> u32 {
        lock(&self.state).configuration
    }

    pub(super) fn status(&self) -> u32 {
        lock(&self.state).status
    }

    pub(super) fn is_ready(&self) -> bool {
        self.status() == property::READY
    }

    /// Tells whether this is the start of a shutdown.
    pub(super) fn configure(&self, value: u32) -> bool {
        let mut state = lock(&self.state);
        let was_ready = state.status == property::READY;
        let shuts_down = value & (property::SHUT_DOWN | property::SHUT_DOWN_ABRUPTLY) != 0;
        state.configuration = value;
        state.status =
            (value & property::ENABLE) | if shuts_down { property::SHUTDOWN_DONE } else { 0 };
        let is_reset = was_ready && state.status != property::READY && !state.queues.is_empty();
        drop(state);
        if is_reset {
            self.end();
        }
        was_ready && shuts_down
    }

    pub(super) fn granted_queues(&self) -> u16 {
        lock(&self.state).granted_queues
    }

    pub(super) fn grant_queues(&self, wanted: u16) -> Result<(), Status> {
        let mut state = lock(&self.state);
        if !state.queues.is_empty() {
            return Err(Status::SEQUENCE_ERROR);
        }
        state.granted_queues = wanted.min(MAX_IO_QUEUES);
        Ok(())
    }

    /// `waker` is woken when the queue must close.
    pub(super) fn attach(&self, queue: u16, waker: &Waker) -> Result<(), Status> {
        let mut state = lock(&self.state);
        if state.status != property::READY || state.queues.contains_key(&queue) || self.has_ended()
        {
            return Err(Status::SEQUENCE_ERROR);
        }
        if queue > state.granted_queues {
            return Err(Status::INVALID_PARAMETERS);
        }
        state.queues.insert(queue, waker.clone());
        Ok(())
    }

    pub(super) fn detach(&self, queue: u16) {
        lock(&self.state).queues.remove(&queue);
    }

    /// Closes the I/O queues for good. A host gets new ones from a new controller.
    pub(super) fn end(&self) {
        self.ended.store(true, Ordering::Release);
        lock(&self.state).queues.values().for_each(Waker::wake_by_ref);
    }

    pub(super) fn has_ended(&self) -> bool {
        self.ended.load(Ordering::Acquire)
    }
}
