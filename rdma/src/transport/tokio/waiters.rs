//! The tasks that wait on one connection, by what they wait for.
//!
//! Where one event can serve only some of them, such as a message or room to call, the first in line
//! is woken, and as it leaves it wakes the next if there is more. So an event costs the same however
//! many wait.

use std::collections::BTreeMap;
use std::mem;
use std::ops::RangeInclusive;
use std::task::Waker;

use ::tokio::sync::oneshot;

use crate::Result;
use crate::transport::Message;
use crate::transport::channel::Machine;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Topic {
    Message,
    Request,
    SendRoom,
    CallRoom,
    /// A stream cannot tell when its reader or writer has lost interest, so it stands in no line.
    Readable,
    Writable,
    Flushed,
    Connected,
    /// Either end has closed, or the connection is lost.
    Closing,
    Ended,
    /// The end of the transfer, or of the peer's call, with this serial.
    Transfer(u64),
    Call(u64),
    /// The posting of the queued frame, or the payload, with this number.
    Frame(u64),
    Payload(u64),
}

impl Topic {
    fn is_in_line(self) -> bool {
        self <= Self::CallRoom
    }

    /// Whether the wait is over, one way or the other.
    fn is_due(self, machine: &Machine) -> bool {
        let is_decided = |answer: Result<bool>| answer.unwrap_or(true);
        match self {
            Self::Message | Self::Readable => machine.can_receive(),
            Self::Request => machine.callee.has_next() || machine.is_open().is_err(),
            Self::SendRoom | Self::Writable => is_decided(machine.can_send()),
            Self::CallRoom => is_decided(machine.can_call()),
            Self::Flushed | Self::Frame(_) | Self::Payload(_) => is_decided(machine.is_flushed()),
            Self::Connected => is_decided(machine.is_connected()),
            Self::Closing => machine.is_open().is_err(),
            Self::Ended | Self::Transfer(_) => machine.has_ended(),
            Self::Call(_) => !machine.takes_replies(),
        }
    }
}

/// A wait's place in line. It keeps it through wake-ups that come to nothing.
#[derive(Debug)]
pub struct Place {
    topic: Topic,
    number: Option<u64>,
}

impl Place {
    pub fn new(topic: Topic) -> Self {
        Self { topic, number: None }
    }

    pub fn is_for_sending(&self) -> bool {
        matches!(self.topic, Topic::SendRoom | Topic::CallRoom | Topic::Writable)
    }

    pub fn is_for_transfer(&self) -> bool {
        matches!(self.topic, Topic::Transfer(_))
    }

    pub fn is_taken(&self) -> bool {
        self.number.is_some()
    }
}

#[derive(Default)]
pub struct Waiters {
    /// A waker is taken out when it is woken, or its wait is dropped.
    wakers: BTreeMap<(Topic, u64), Waker>,
    last_number: u64,
    /// Whether somebody was left in line behind one who was woken.
    pub is_contested: bool,
    /// By serial.
    pub calls: BTreeMap<u64, oneshot::Sender<Result<Message>>>,
}

impl Waiters {
    pub fn enlist(&mut self, place: &mut Place, waker: &Waker) {
        let number = *place.number.get_or_insert_with(|| {
            self.last_number += 1;
            self.last_number
        });
        let entry = self.wakers.entry((place.topic, number));
        entry.and_modify(|known| known.clone_from(waker)).or_insert_with(|| waker.clone());
    }

    pub fn remove(&mut self, place: &mut Place) -> bool {
        place.number.take().map(|number| self.wakers.remove(&(place.topic, number))).is_some()
    }

    /// Ends a wait, however it went. It passes on a wake-up that it may have used up.
    pub fn leave(&mut self, place: &mut Place, machine: &Machine) {
        if self.remove(place)
            && place.topic.is_in_line()
            && !self.wakers.is_empty()
            && place.topic.is_due(machine)
        {
            self.wake(place.topic);
        }
    }

    /// The first topic within the range that somebody waits for.
    fn first(&self, topics: RangeInclusive<Topic>) -> Option<(Topic, u64)> {
        self.wakers.range((*topics.start(), 0)..=(*topics.end(), u64::MAX)).next().map(|it| *it.0)
    }

    /// Wakes the first in line, or all where there is no line.
    fn wake(&mut self, topic: Topic) {
        if !topic.is_in_line() {
            return self.wake_within(topic..=topic);
        }
        if let Some(waker) = self.first(topic..=topic).and_then(|key| self.wakers.remove(&key)) {
            waker.wake();
        }
        self.is_contested |= self.first(topic..=topic).is_some();
    }

    fn wake_within(&mut self, topics: RangeInclusive<Topic>) {
        while let Some(waker) = self.first(topics.clone()).and_then(|key| self.wakers.remove(&key))
        {
            waker.wake();
        }
    }

    pub fn wake_all(&mut self) {
        mem::take(&mut self.wakers).into_values().for_each(Waker::wake);
    }

    /// Wakes those for whom something has changed.
    pub fn dispatch(&mut self, machine: &mut Machine) {
        while let Some((call, outcome)) = machine.caller.next_outcome() {
            self.calls.remove(&call.serial()).map(|caller| caller.send(outcome));
        }
        let transfers = machine.transfers.ended.drain(..).map(|id| Topic::Transfer(id.serial()));
        let calls = machine.callee.ended.drain(..).map(|id| Topic::Call(id.serial()));
        for topic in transfers.chain(calls) {
            self.wake(topic);
        }
        if self.wakers.is_empty() {
            return;
        }
        if machine.has_ended() {
            return self.wake_all();
        }
        let mut after = self.first(Topic::Message..=Topic::Ended);
        while let Some((topic, _)) = after {
            if topic.is_due(machine) {
                self.wake(topic);
            }
            let rest = self.wakers.range((topic, u64::MAX)..=(Topic::Ended, u64::MAX));
            after = rest.map(|it| *it.0).next();
        }
        if !machine.takes_replies() {
            self.wake_within(Topic::Call(0)..=Topic::Call(u64::MAX));
        }
        // A reconnect starts the counts anew, so the numbers that some wait for may never come.
        let [posted, admitted] = machine.posted_and_admitted();
        let [frames, payloads] = if posted == admitted { [u64::MAX; 2] } else { posted };
        self.wake_within(Topic::Frame(0)..=Topic::Frame(frames));
        self.wake_within(Topic::Payload(0)..=Topic::Payload(payloads));
    }
}
