//! The tables of a connection's open calls.
//!
//! On the wire a call is its index in the caller's table. Every request gets exactly one answer, a
//! reply or word that it was cancelled, and only then is the index used again.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, HashSet, VecDeque};
use std::mem;
use std::ops::Deref;
use std::time::Instant;

use super::{KEPT_ENTRIES, prune};
use crate::transport::Message;
use crate::transport::errors::timed_out;
use crate::transport::wire::Malformed;
use crate::{Deadline, Error, Result};

/// Names a call that this end has made.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct CallId {
    index: u32,
    serial: u64,
}

impl CallId {
    /// What tells it from the connection's other calls, past and present.
    #[cfg(feature = "tokio")]
    pub(in crate::transport) fn serial(self) -> u64 {
        self.serial
    }
}

/// A call from the peer, which waits for a reply until its deadline. It derefs to the call's bytes.
#[derive(Debug)]
pub struct Request {
    id: CallId,
    body: Message,
}

impl Request {
    /// Takes the call's bytes out, and leaves the request empty, to be replied to.
    #[inline]
    pub fn take_message(&mut self) -> Message {
        mem::take(&mut self.body)
    }

    pub(in crate::transport) fn holds_memory(&self) -> bool {
        self.body.memory() > 0
    }

    #[cfg(feature = "tokio")]
    pub(in crate::transport) fn id(&self) -> CallId {
        self.id
    }
}

impl Deref for Request {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        &self.body
    }
}

impl AsRef<[u8]> for Request {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

struct Made {
    serial: u64,
    cost: u32,
    /// Whether the program still waits for it.
    wanted: bool,
    /// Whether its answer has begun to arrive.
    answered: bool,
}

/// The calls that this end has made.
#[derive(Default)]
pub struct Caller {
    table: Vec<Option<Made>>,
    vacant: Vec<u32>,
    cost: u32,
    /// How many are wanted.
    awaited: usize,
    /// With each call's index and serial. Those of calls that are over are passed by.
    deadlines: BinaryHeap<Reverse<(Instant, u32, u64)>>,
    outcomes: VecDeque<(CallId, Result<Message>)>,
    /// Calls that were cancelled when they might have been among the outcomes.
    abandoned: HashSet<CallId>,
}

impl Caller {
    #[inline]
    pub fn has_room(&self, max_calls: u16, window: u32) -> bool {
        self.table.len() - self.vacant.len() < max_calls.into() && self.cost < window
    }

    pub fn awaited(&self) -> usize {
        self.awaited
    }

    pub fn memory(&self) -> usize {
        self.outcomes.iter().flat_map(|(_, reply)| reply).map(Message::memory).sum()
    }

    /// The index that the next call will take.
    #[inline]
    pub fn next_index(&self) -> u32 {
        self.vacant.last().copied().unwrap_or(self.table.len() as u32)
    }

    #[inline]
    pub fn open(&mut self, serial: u64, cost: u32, deadline: Deadline) -> CallId {
        let index = self.next_index();
        if self.vacant.pop().is_none() {
            self.table.push(None);
        }
        self.table[index as usize] = Some(Made { serial, cost, wanted: true, answered: false });
        self.cost += cost;
        self.awaited += 1;
        if let Some(at) = deadline.instant() {
            if self.deadlines.len() > 2 * self.awaited + 16 {
                let table = &self.table;
                self.deadlines.retain(|&Reverse((_, index, serial))| {
                    is_awaited(table, CallId { index, serial })
                });
            }
            self.deadlines.push(Reverse((at, index, serial)));
        }
        CallId { index, serial }
    }

    #[inline]
    pub fn begin_answer(&mut self, index: u32) -> Result<(), Malformed> {
        match self.table.get_mut(index as usize) {
            Some(Some(made)) if !made.answered => {
                made.answered = true;
                Ok(())
            }
            _ => Err("answered a call that is not open"),
        }
    }

    #[inline]
    pub fn end_answer(&mut self, index: u32, reply: Option<Message>) {
        if let Some(reply) = reply {
            self.conclude(index, || Some(Ok(reply)));
        }
        if let Some(made) = self.table.get_mut(index as usize).and_then(Option::take) {
            self.vacant.push(index);
            self.cost -= made.cost;
        }
        if self.table.len() > KEPT_ENTRIES && self.vacant.len() == self.table.len() {
            (self.table, self.vacant, self.deadlines) = Default::default();
        }
    }

    /// Ends the program's wait for a call, unless it has ended, with the outcome if there is one.
    #[inline]
    fn conclude(&mut self, index: u32, outcome: impl FnOnce() -> Option<Result<Message>>) {
        if let Some(Some(made @ Made { wanted: true, .. })) = self.table.get_mut(index as usize) {
            made.wanted = false;
            self.awaited -= 1;
            if let Some(outcome) = outcome() {
                self.outcomes.push_back((CallId { index, serial: made.serial }, outcome));
            }
        }
    }

    #[inline]
    pub fn next_outcome(&mut self) -> Option<(CallId, Result<Message>)> {
        loop {
            let (call, outcome) = self.outcomes.pop_front()?;
            if self.abandoned.is_empty() || !self.abandoned.remove(&call) {
                return Some((call, outcome));
            }
        }
    }

    /// For a call whose outcome, if it has one, is among the latest.
    #[inline]
    pub fn take_outcome(&mut self, call: CallId) -> Option<Result<Message>> {
        if is_awaited(&self.table, call) {
            return None;
        }
        let position = self.outcomes.iter().rposition(|(id, _)| *id == call)?;
        self.outcomes.remove(position).map(|(_, outcome)| outcome)
    }

    pub fn take_outcomes_of(&mut self, old: &mut Self) {
        self.outcomes = mem::take(&mut old.outcomes);
        self.abandoned = mem::take(&mut old.abandoned);
    }

    pub fn is_wanted(&self, index: u32) -> bool {
        matches!(self.table.get(index as usize), Some(Some(made)) if made.wanted)
    }

    /// Gives up on a call, and returns its index if the peer should be told.
    pub fn abandon(&mut self, call: CallId) -> Option<u32> {
        if is_awaited(&self.table, call) {
            self.conclude(call.index, || None);
            return Some(call.index);
        }
        // Searching the outcomes for each would make cancelling them all quadratic.
        self.abandoned.insert(call);
        if 2 * self.abandoned.len() >= self.outcomes.len() {
            let abandoned = mem::take(&mut self.abandoned);
            self.outcomes.retain(|(call, _)| !abandoned.contains(call));
        }
        None
    }

    /// Fails a call that is overdue, and returns its index.
    pub fn expire_next(&mut self, now: Instant) -> Option<u32> {
        while let Some(&Reverse((at, index, serial))) = self.deadlines.peek() {
            let is_awaited = is_awaited(&self.table, CallId { index, serial });
            if is_awaited && at > now {
                break;
            }
            self.deadlines.pop();
            if is_awaited {
                self.conclude(index, || Some(Err(timed_out("the reply to a call"))));
                return Some(index);
            }
        }
        None
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        self.deadlines.peek().map(|&Reverse((at, ..))| at)
    }

    pub fn fail_all(&mut self, error: &Error) {
        for index in 0..self.table.len() as u32 {
            if self.awaited == 0 {
                break;
            }
            self.conclude(index, || Some(Err(error.clone())));
        }
    }
}

#[inline]
fn is_awaited(table: &[Option<Made>], call: CallId) -> bool {
    let made = table.get(call.index as usize).and_then(Option::as_ref);
    made.is_some_and(|made| made.serial == call.serial && made.wanted)
}

struct Owed {
    serial: u64,
    cost: u32,
    stage: Stage,
    /// Whether its end is to be listed for the program.
    watched: bool,
}

enum Stage {
    Arriving,
    CancelledOnItsWay,
    /// The program has yet to take it.
    Queued(Message),
    Taken,
}

/// The calls that the peer has made.
#[derive(Default)]
pub struct Callee {
    table: Vec<Option<Owed>>,
    cost: u32,
    unanswered: usize,
    /// In the order of arrival. Those that were cancelled meanwhile are passed by.
    queue: VecDeque<CallId>,
    /// The watched calls that are no longer owed a reply.
    pub ended: Vec<CallId>,
}

impl Callee {
    pub fn unanswered(&self) -> usize {
        self.unanswered
    }

    pub fn memory(&self) -> usize {
        let memory = |owed: &Owed| match &owed.stage {
            Stage::Queued(body) => body.memory(),
            _ => 0,
        };
        self.table.iter().flatten().map(memory).sum()
    }

    #[inline]
    pub fn begin_request(
        &mut self,
        index: u32,
        (serial, cost): (u64, u32),
        (max_calls, window): (u16, u32),
    ) -> Result<(), Malformed> {
        if index >= max_calls.into() || self.cost >= window {
            return Err("made more calls at once than it may");
        }
        if self.table.len() <= index as usize {
            self.table.resize_with(index as usize + 1, || None);
        }
        let entry @ None = &mut self.table[index as usize] else {
            return Err("made a call with the id of one that is still open");
        };
        *entry = Some(Owed { serial, cost, stage: Stage::Arriving, watched: false });
        self.cost += cost;
        self.unanswered += 1;
        Ok(())
    }

    /// Returns whether the call was cancelled meanwhile, and must now be answered so.
    #[inline]
    pub fn end_request(&mut self, index: u32, body: Message) -> bool {
        let Some(Some(owed)) = self.table.get_mut(index as usize) else { return false };
        if matches!(owed.stage, Stage::CancelledOnItsWay) {
            self.vacate(index);
            return true;
        }
        owed.stage = Stage::Queued(body);
        self.queue.push_back(CallId { index, serial: owed.serial });
        false
    }

    /// Whether [`next_request`](Self::next_request) may give one.
    #[cfg(feature = "tokio")]
    pub fn has_next(&self) -> bool {
        !self.queue.is_empty()
    }

    #[inline]
    pub fn next_request(&mut self) -> Option<Request> {
        loop {
            let id = self.queue.pop_front()?;
            if let Some(owed) = find(&mut self.table, id)
                && let Stage::Queued(body) = mem::replace(&mut owed.stage, Stage::Taken)
            {
                return Some(Request { id, body });
            }
        }
    }

    /// Returns whether the call must now be answered as cancelled. Its reply may have crossed this.
    pub fn cancel(&mut self, index: u32) -> bool {
        let Some(Some(owed)) = self.table.get_mut(index as usize) else { return false };
        if matches!(owed.stage, Stage::Arriving | Stage::CancelledOnItsWay) {
            owed.stage = Stage::CancelledOnItsWay;
            return false;
        }
        self.vacate(index);
        prune(&mut self.queue, self.unanswered, |&id| find(&mut self.table, id).is_some());
        true
    }

    /// The index of a request that is still owed its reply.
    #[inline]
    pub fn index_of(&self, request: &Request) -> Option<u32> {
        let owed = self.table.get(request.id.index as usize)?.as_ref()?;
        (owed.serial == request.id.serial).then_some(request.id.index)
    }

    /// Has the call listed in `ended` when it is answered or cancelled.
    #[cfg(feature = "tokio")]
    pub fn watch(&mut self, call: CallId) {
        if let Some(owed) = find(&mut self.table, call) {
            owed.watched = true;
        }
    }

    /// Returns whether the call was watched.
    #[inline]
    pub fn vacate(&mut self, index: u32) -> bool {
        let Some(owed) = self.table[index as usize].take() else { return false };
        self.cost -= owed.cost;
        self.unanswered -= 1;
        if owed.watched {
            self.ended.push(CallId { index, serial: owed.serial });
        }
        if self.table.len() > KEPT_ENTRIES && self.unanswered == 0 {
            (self.table, self.queue) = Default::default();
        }
        owed.watched
    }
}

#[inline]
fn find(table: &mut [Option<Owed>], call: CallId) -> Option<&mut Owed> {
    table.get_mut(call.index as usize)?.as_mut().filter(|owed| owed.serial == call.serial)
}
