//! Completion queues and shared receive queues.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use super::{Completion, CqId, DomainId, Event, ReceiveRequest, Refusal};

/// Which completions raise an event.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Arm {
    None,
    /// Failures, and receives whose sender asked for an event.
    Solicited,
    All,
}

#[derive(Debug)]
pub struct CompletionQueue {
    entries: VecDeque<Completion>,
    capacity: usize,
    arm: Arm,
    overrun: bool,
    /// Tells a poller, without the engine, that there is something to take.
    ready: Arc<AtomicBool>,
}

impl CompletionQueue {
    pub fn new(capacity: usize, ready: Arc<AtomicBool>) -> Self {
        Self { entries: VecDeque::new(), capacity, arm: Arm::None, overrun: false, ready }
    }

    /// Changes the capacity, unless more entries than that are waiting.
    pub fn resize(&mut self, capacity: usize) -> Result<(), Refusal> {
        if capacity < self.entries.len() {
            return Err(Refusal::Invalid);
        }
        self.capacity = capacity;
        Ok(())
    }

    pub fn arm(&mut self, arm: Arm) {
        self.arm = self.arm.max(arm);
    }

    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    /// Whether a completion was lost for want of room. The queue then takes no more.
    pub fn has_overrun(&self) -> bool {
        self.overrun
    }

    #[inline]
    pub fn pop(&mut self) -> Option<Completion> {
        let completion = self.entries.pop_front();
        self.ready.store(self.overrun || !self.entries.is_empty(), Ordering::Relaxed);
        completion
    }

    #[inline]
    pub(super) fn push(&mut self, id: CqId, completion: Completion, events: &mut VecDeque<Event>) {
        if self.overrun {
            return;
        }
        let mut needed = Arm::Solicited;
        if self.entries.len() == self.capacity {
            self.overrun = true;
            events.push_back(Event::Overrun(id));
        } else {
            if completion.result.is_ok() && !completion.solicited {
                needed = Arm::All;
            }
            self.entries.push_back(completion);
            self.ready.store(true, Ordering::Relaxed);
        }
        if self.arm >= needed {
            self.arm = Arm::None;
            events.push_back(Event::Completion(id));
        }
    }
}

/// Posted receives: a queue pair's own, or shared ones.
#[derive(Debug)]
pub struct ReceiveQueue {
    pub(super) requests: VecDeque<ReceiveRequest>,
    pub(super) domain: DomainId,
    capacity: usize,
    /// A shared queue raises one event when it holds fewer than this, and sets it to 0.
    pub limit: usize,
}

impl ReceiveQueue {
    pub fn new(domain: DomainId, capacity: usize) -> Self {
        Self { requests: VecDeque::new(), domain, capacity, limit: 0 }
    }

    pub fn capacity(&self) -> usize {
        self.capacity
    }

    /// Changes the capacity, unless more receives than that are posted.
    pub fn resize(&mut self, capacity: usize) -> Result<(), Refusal> {
        if capacity < self.requests.len() {
            return Err(Refusal::Invalid);
        }
        self.capacity = capacity;
        Ok(())
    }

    #[inline]
    pub fn post(&mut self, request: ReceiveRequest) -> Result<(), Refusal> {
        if self.requests.len() >= self.capacity {
            return Err(Refusal::Full);
        }
        self.requests.push_back(request);
        Ok(())
    }
}
