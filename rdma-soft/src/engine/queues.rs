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

impl Arm {
    #[inline]
    fn needed_for(completion: &Completion) -> Self {
        if completion.result.is_ok() && !completion.solicited { Self::All } else { Self::Solicited }
    }
}

#[derive(Debug)]
pub struct CompletionQueue {
    entries: VecDeque<Completion>,
    capacity: usize,
    arm: Arm,
    /// How many completions have come since the last event.
    unannounced: usize,
    overrun: bool,
    /// Tells a poller, without the engine, that there is something to take.
    ready: Arc<AtomicBool>,
}

impl CompletionQueue {
    pub fn new(capacity: usize, ready: Arc<AtomicBool>) -> Self {
        let entries = VecDeque::new();
        Self { entries, capacity, arm: Arm::None, unannounced: 0, overrun: false, ready }
    }

    /// Changes the capacity, unless more entries than that are waiting.
    pub fn resize(&mut self, capacity: usize) -> Result<(), Refusal> {
        if capacity < self.entries.len() {
            return Err(Refusal::Invalid);
        }
        self.capacity = capacity;
        Ok(())
    }

    /// A waiting completion that no event has covered raises one at once. The verbs do not promise
    /// that, but UCX sleeps without polling again.
    pub fn arm(&mut self, id: CqId, arm: Arm, events: &mut VecDeque<Event>) {
        self.arm = self.arm.max(arm);
        let mut waiting = self.entries.iter().rev().take(self.unannounced);
        if waiting.any(|completion| self.arm >= Arm::needed_for(completion)) {
            self.announce(id, events);
        }
    }

    fn announce(&mut self, id: CqId, events: &mut VecDeque<Event>) {
        (self.arm, self.unannounced) = (Arm::None, 0);
        events.push_back(Event::Completion(id));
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
            needed = Arm::needed_for(&completion);
            self.unannounced += 1;
            self.entries.push_back(completion);
            self.ready.store(true, Ordering::Relaxed);
        }
        if self.arm >= needed {
            self.announce(id, events);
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
