//! One connection's state machine. It never blocks, and only its endpoint polls.

mod arrive;
mod life;
mod operations;
mod transmit;

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::ops::Range;
use std::os::fd::OwnedFd;

pub(super) use self::life::Link;
use super::adapter::Adapter;
use super::calls::{Callee, Caller};
use super::credit::Credit;
use super::inbox::Inbox;
use super::outbox::Outbox;
use super::transfer::Transfers;
use super::wire::{Hello, Purpose};
use super::{PeerId, Settings};
use crate::{Deadline, Error, QueuePair};

/// What a request was for: the low byte of its tag.
pub(super) mod tag {
    pub(in super::super) const SLOT: u64 = 0;
    pub(in super::super) const LANDING: u64 = 1;
    pub(in super::super) const QUIET_FRAME: u64 = 2;
    pub(in super::super) const SIGNALLED_FRAME: u64 = 3;
    pub(in super::super) const PAYLOAD: u64 = 4;
    pub(in super::super) const PROBE: u64 = 5;
    pub(in super::super) const FAREWELL: u64 = 6;
    /// The rest of the tag is the transfer's number.
    pub(in super::super) const TRANSFER: u64 = 7;
    pub(in super::super) const BITS: u32 = 8;
}

/// What an endpoint's connections share.
pub(super) struct Common {
    pub(super) settings: Settings,
    /// The endpoint's own device, then each other one that a client has come to.
    pub(super) adapters: Vec<Adapter>,
    /// How many more slots may be lent to busy connections.
    pub(super) lendable: usize,
    /// The last number given to a call, a transfer or a connection.
    pub(super) serial: u64,
    /// Watches the completion queues, the listener and each connection's manager.
    pub(super) epoll: OwnedFd,
    /// No connection has a timer that is due earlier.
    pub(super) next_timer: Deadline,

    /// Connections with news for the program.
    pub(super) ready: VecDeque<PeerId>,
    /// Connections to transmit on after this poll.
    pub(super) urgent: Vec<usize>,
    /// Connections to transmit on once the program has had its turn.
    pub(super) deferred: Vec<usize>,
    /// The remains of failed connections, kept until what they had received is polled.
    pub(super) doomed: Vec<(usize, Option<QueuePair>, Link)>,
}

impl Common {
    #[inline]
    pub(super) fn next_serial(&mut self) -> u64 {
        self.serial = self.serial.wrapping_add(1);
        self.serial
    }

    #[inline]
    pub(super) fn wake_at(&mut self, deadline: Deadline) {
        self.next_timer = self.next_timer.earliest(deadline);
    }
}

/// What outlasts a reconnect.
#[derive(Clone, Debug, Default)]
pub(super) struct Session {
    pub(super) id: u64,
    /// Whether an earlier connection of it has stood.
    pub(super) resumes: bool,
    /// How many messages this end's program has sent, and taken.
    pub(super) sent: u64,
    pub(super) taken: u64,
    /// Whom this end dialled.
    pub(super) server: Vec<SocketAddr>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd)]
enum Closing {
    No,
    /// Sending what was admitted.
    Draining,
    /// The close record is queued.
    Said,
    /// A probe follows it.
    Confirming,
    Confirmed,
}

pub(super) struct Channel {
    pub(super) id: PeerId,
    /// Which of the endpoint's adapters it is on.
    pub(super) adapter: usize,
    /// Present from when the connection stands until it fails.
    pub(super) pair: Option<QueuePair>,
    has_stood: bool,
    link: Link,
    pub(super) addresses: Option<(SocketAddr, SocketAddr)>,
    pub(super) session: Session,
    pub(super) undelivered: Range<u64>,
    pub(super) theirs: Hello,
    max_calls: u16,
    /// Requests that have yet to come back from the adapter.
    outstanding: usize,
    credit: Credit,

    pub(super) outbox: Outbox,
    /// Records sent since the program last let the endpoint make progress, up to 255.
    burst: u8,
    /// Signalled frames in flight, and unsignalled ones since the last.
    unconfirmed: u32,
    unsignalled: u32,
    /// Whether to use up the peer's surplus slots, so that it can lend them to others.
    shedding: bool,

    inbox: Inbox,
    /// Announced payloads and their lengths. The first `granted` have receives.
    expected: VecDeque<(Purpose, u32)>,
    granted: usize,
    granted_len: usize,

    pub(super) caller: Caller,
    pub(super) callee: Callee,
    pub(super) transfers: Transfers,

    /// Whether this end, and the peer, have sent their last message.
    finished: bool,
    peer_finished: bool,
    closing: Closing,
    /// How many of our messages the peer had taken when it closed.
    peer_closed: Option<u64>,
    /// Why it failed. The program is told once it has `ended`: when all its memory is back.
    failure: Option<Error>,
    /// Whether that is only a symptom, which a later completion may explain.
    failure_is_vague: bool,
    /// Whether what arrives is ignored, since something before it was.
    deaf: bool,
    /// Whether the failure took something that had been admitted and not posted.
    dropped_some: bool,
    pub(super) ended: bool,
    /// Whether the program has let go of it.
    pub(super) released: bool,

    /// When the handshake or the close gives up.
    pub(super) give_up: Deadline,
    next_check: Deadline,
    /// Whether the peer has shown life since the last check, and how many checks found none.
    heard: bool,
    silent_checks: u8,
    /// Whether a probe is on its way, and whether one has ever been answered.
    probing: bool,
    proven: bool,
    frames_at_check: u16,

    /// Which of the endpoint's lists it is on.
    pub(super) is_ready: bool,
    pub(super) is_urgent: bool,
    pub(super) is_deferred: bool,
}

impl Channel {
    #[inline]
    pub(super) fn mark_ready(&mut self, common: &mut Common) {
        if !self.is_ready && !self.released {
            self.is_ready = true;
            common.ready.push_back(self.id);
        }
    }

    #[inline]
    fn mark_urgent(&mut self, common: &mut Common) {
        if !std::mem::replace(&mut self.is_urgent, true) {
            common.urgent.push(self.id.index);
        }
    }

    #[inline]
    fn defer(&mut self, common: &mut Common) {
        if !std::mem::replace(&mut self.is_deferred, true) {
            common.deferred.push(self.id.index);
        }
    }
}
