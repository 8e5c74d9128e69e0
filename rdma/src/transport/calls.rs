//! The tables of a connection's open calls.
//!
//! On the wire a call is its place in the caller's table. Every request gets exactly one answer, a
//! reply or word that it was cancelled, and only then is the place used again.

use std::collections::VecDeque;
use std::ops::Deref;
use std::time::Instant;

use super::Message;
use super::errors::timed_out;
use super::wire::Malformed;
use crate::{Deadline, Error, Result};

/// Names a call that this end has made.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct CallId {
    place: u32,
    serial: u64,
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
        std::mem::take(&mut self.body)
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
    deadline: Deadline,
    /// Whether the program still waits for it.
    wanted: bool,
    /// Whether its answer has begun to arrive.
    answered: bool,
}

/// The calls that this end has made.
#[derive(Default)]
pub(super) struct Caller {
    places: Vec<Option<Made>>,
    vacant: Vec<u32>,
    cost: u32,
    pub(super) outcomes: VecDeque<(CallId, Result<Message>)>,
}

impl Caller {
    #[inline]
    pub(super) fn has_room(&self, max_calls: u16, window: u32) -> bool {
        self.places.len() - self.vacant.len() < max_calls.into() && self.cost < window
    }

    /// The place that the next call will take.
    #[inline]
    pub(super) fn next_place(&self) -> u32 {
        self.vacant.last().copied().unwrap_or(self.places.len() as u32)
    }

    #[inline]
    pub(super) fn open(&mut self, serial: u64, cost: u32, deadline: Deadline) -> CallId {
        let place = self.next_place();
        if self.vacant.pop().is_none() {
            self.places.push(None);
        }
        self.places[place as usize] =
            Some(Made { serial, cost, deadline, wanted: true, answered: false });
        self.cost += cost;
        CallId { place, serial }
    }

    #[inline]
    pub(super) fn begin_answer(&mut self, place: u32) -> Result<(), Malformed> {
        match self.places.get_mut(place as usize) {
            Some(Some(made)) if !made.answered => {
                made.answered = true;
                Ok(())
            }
            _ => Err("answered a call that is not open"),
        }
    }

    #[inline]
    pub(super) fn end_answer(&mut self, place: u32, reply: Option<Message>) {
        let Some(made) = self.places.get_mut(place as usize).and_then(Option::take) else { return };
        self.vacant.push(place);
        self.cost -= made.cost;
        if let Some(reply) = reply.filter(|_| made.wanted) {
            self.outcomes.push_back((CallId { place, serial: made.serial }, Ok(reply)));
        }
    }

    pub(super) fn take_outcome(&mut self, call: CallId) -> Option<Result<Message>> {
        let position = self.outcomes.iter().rposition(|(id, _)| *id == call)?;
        self.outcomes.remove(position).map(|(_, outcome)| outcome)
    }

    pub(super) fn is_awaited(&self, call: CallId) -> bool {
        let made = self.places.get(call.place as usize).and_then(Option::as_ref);
        made.is_some_and(|made| made.serial == call.serial && made.wanted)
    }

    pub(super) fn is_wanted(&self, place: u32) -> bool {
        matches!(self.places.get(place as usize), Some(Some(made)) if made.wanted)
    }

    pub(super) fn awaits_any(&self) -> bool {
        self.places.iter().flatten().any(|made| made.wanted)
    }

    /// Gives up on a call, and returns its place if the peer should be told.
    pub(super) fn abandon(&mut self, call: CallId) -> Option<u32> {
        if !self.is_awaited(call) {
            self.take_outcome(call);
            return None;
        }
        self.places[call.place as usize].as_mut()?.wanted = false;
        Some(call.place)
    }

    /// Fails the calls that are overdue. Returns their places, and the next deadline.
    pub(super) fn expire(&mut self, now: Instant) -> (Vec<u32>, Deadline) {
        let (mut expired, mut next) = (Vec::new(), Deadline::NEVER);
        for (place, made) in (0..).zip(&mut self.places) {
            let Some(made) = made.as_mut().filter(|made| made.wanted) else { continue };
            if made.deadline.instant().is_some_and(|at| at <= now) {
                made.wanted = false;
                expired.push(place);
                let id = CallId { place, serial: made.serial };
                self.outcomes.push_back((id, Err(timed_out("the reply to a call"))));
            } else {
                next = next.earliest(made.deadline);
            }
        }
        (expired, next)
    }

    pub(super) fn fail_all(&mut self, error: &Error) {
        for (place, made) in (0..).zip(&mut self.places) {
            if let Some(made) = made.as_mut().filter(|made| made.wanted) {
                made.wanted = false;
                self.outcomes
                    .push_back((CallId { place, serial: made.serial }, Err(error.clone())));
            }
        }
    }
}

struct Owed {
    serial: u64,
    cost: u32,
    stage: Stage,
}

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    Arriving,
    CancelledOnItsWay,
    Arrived,
}

/// The calls that the peer has made.
#[derive(Default)]
pub(super) struct Callee {
    places: Vec<Option<Owed>>,
    cost: u32,
    pub(super) requests: VecDeque<Request>,
}

impl Callee {
    #[inline]
    pub(super) fn begin_request(
        &mut self,
        place: u32,
        (serial, cost): (u64, u32),
        (max_calls, window): (u16, u32),
    ) -> Result<(), Malformed> {
        if place >= max_calls.into() || self.cost >= window {
            return Err("made more calls at once than it may");
        }
        if self.places.len() <= place as usize {
            self.places.resize_with(place as usize + 1, || None);
        }
        let owed = Owed { serial, cost, stage: Stage::Arriving };
        if self.places[place as usize].replace(owed).is_some() {
            return Err("made a call in the place of one that is still open");
        }
        self.cost += cost;
        Ok(())
    }

    /// Returns whether the call was cancelled meanwhile, and must now be answered so.
    #[inline]
    pub(super) fn end_request(&mut self, place: u32, body: Message) -> bool {
        let Some(Some(owed)) = self.places.get_mut(place as usize) else { return false };
        if owed.stage == Stage::CancelledOnItsWay {
            self.vacate(place);
            return true;
        }
        owed.stage = Stage::Arrived;
        self.requests.push_back(Request { id: CallId { place, serial: owed.serial }, body });
        false
    }

    /// Returns whether the call must now be answered as cancelled. Its reply may have crossed this.
    pub(super) fn cancel(&mut self, place: u32) -> bool {
        let Some(Some(owed)) = self.places.get_mut(place as usize) else { return false };
        if owed.stage != Stage::Arrived {
            owed.stage = Stage::CancelledOnItsWay;
            return false;
        }
        self.requests.retain(|request| request.id.place != place);
        self.vacate(place);
        true
    }

    /// The place of a request that is still owed its reply.
    #[inline]
    pub(super) fn place_of(&self, request: &Request) -> Option<u32> {
        let owed = self.places.get(request.id.place as usize)?.as_ref()?;
        (owed.serial == request.id.serial).then_some(request.id.place)
    }

    #[inline]
    pub(super) fn vacate(&mut self, place: u32) {
        if let Some(owed) = self.places[place as usize].take() {
            self.cost -= owed.cost;
        }
    }
}
