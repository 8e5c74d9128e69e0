//! One connection's protocol, with no I/O and no clock.
//!
//! The program's operations, completions and time-outs go in. Work requests, events and deadlines
//! come out, through the [`Carrier`] that each call is lent: a queue pair, or the simulation's link.

mod assembly;
mod calls;
mod carrier;
mod credit;
mod inbox;
mod keep_alive;
mod lanes;
mod life;
mod operations;
mod outbox;
mod receive;
mod rendezvous;
#[cfg(test)]
mod simulation;
mod stalls;
mod streams;
mod transfers;
mod transmit;

use std::collections::VecDeque;
use std::ops::Range;
use std::time::Duration;

use self::assembly::Assembly;
pub use self::calls::{CallId, Request};
use self::calls::{Callee, Caller};
pub use self::carrier::{Carrier, Event, Payload, Pieces, Probe, Receive, Shortage};
use self::credit::Credit;
pub use self::credit::MIN_CREDITS;
use self::inbox::Inbox;
use self::keep_alive::KeepAlive;
pub use self::keep_alive::PROBES_PER_TIMEOUT;
use self::lanes::Lanes;
pub use self::life::Certainty;
use self::life::{Shutdown, State};
pub use self::operations::Sent;
use self::outbox::Outbox;
use self::rendezvous::Rendezvous;
pub use self::stalls::MEMORY_RETRY;
use self::stalls::Stalls;
use self::transfers::Transfers;
pub use self::transfers::{Job, Leg, TransferId};
use self::transmit::Pacing;
use super::Statistics;
use super::wire::{FRAME_LEN, Hello};
use crate::Deadline;

/// This end's settings, and what it knows of its carrier.
#[derive(Clone, Copy, Debug)]
pub struct Config {
    pub max_message: u32,
    pub window: u32,
    pub max_calls: u16,
    /// Of the send queue, and of the receive queue.
    pub depth: usize,
    pub keep_alive: Option<Duration>,
    /// Whether a send completes only once the peer's adapter has it, and fails by itself if that
    /// does not answer. On iWARP it completes as it leaves.
    pub is_acknowledged: bool,
    /// Whether a connection manager tells of the peer's disconnect.
    pub is_managed: bool,
    /// The latest version of the frames to use.
    pub latest: u8,
    pub has_lanes: bool,
}

/// What outlasts a reconnect.
#[derive(Clone, Debug, Default)]
pub struct Session {
    pub id: u64,
    /// Whether an earlier connection of it was established.
    pub resumes: bool,
    /// How many messages this end's program has sent, and taken.
    pub sent: u64,
    pub taken: u64,
    /// The messages that the peer's program had not taken at the last reconnect.
    pub undelivered: Range<u64>,
}

/// `R` is the carrier's [`Regions`](Carrier::Regions).
pub struct Machine<R> {
    pub config: Config,
    state: State,
    shutdown: Shutdown,
    pub session: Session,
    /// The peer's hello, with the window, `max_calls` and the version lowered to ours.
    peer: Option<Hello>,
    /// The last number given to a call or a transfer.
    serial: u64,

    credit: Credit,
    outbox: Outbox,
    pacing: Pacing,
    inbox: Inbox,
    assembly: Option<Assembly>,
    rendezvous: Rendezvous,
    lanes: Lanes,
    pub caller: Caller,
    pub callee: Callee,
    pub transfers: Transfers<R>,

    keep_alive: KeepAlive,
    stalls: Stalls,
    totals: Statistics,
}

impl<R> Machine<R> {
    /// The handshake must be done by `deadline`. Ids count on from `serial`, which should be
    /// random, so that those of another connection mean nothing to this one.
    pub fn new(config: Config, session: Session, serial: u64, deadline: Deadline) -> Self {
        Self {
            config,
            state: State::Connecting { deadline },
            shutdown: Shutdown::default(),
            session: Session { undelivered: session.sent..session.sent, ..session },
            peer: None,
            serial,
            credit: Credit::new(MIN_CREDITS),
            outbox: Outbox::default(),
            pacing: Pacing::new(config.depth),
            inbox: Inbox::default(),
            assembly: None,
            rendezvous: Rendezvous::default(),
            lanes: Lanes::default(),
            caller: Caller::default(),
            callee: Callee::default(),
            transfers: Transfers::default(),
            keep_alive: KeepAlive::default(),
            stalls: Stalls::default(),
            totals: Statistics::default(),
        }
    }

    /// The peer's hello, once it has come.
    #[inline]
    pub fn peer(&self) -> Option<&Hello> {
        self.peer.as_ref()
    }

    #[inline]
    fn version(&self) -> u8 {
        self.peer.as_ref().map_or(1, |peer| peer.latest)
    }

    #[inline]
    fn max_calls(&self) -> u16 {
        self.peer.as_ref().map_or(0, |peer| peer.max_calls)
    }

    #[inline]
    fn next_serial(&mut self) -> u64 {
        self.serial = self.serial.wrapping_add(1);
        self.serial
    }

    pub fn statistics(&self, carrier: &impl Carrier) -> Statistics {
        let (stalled_for_credit, stalled_for_memory) = self.stalls.until(carrier.now());
        let unsent_bytes = self.outbox.len() + self.rendezvous.unsent_len();
        let (frames, posted_sends) = match self.state {
            State::Established => (
                self.credit.unfilled().into(),
                self.config.depth.saturating_sub(carrier.send_room()),
            ),
            _ => (0, 0),
        };
        Statistics {
            stalled_for_credit,
            stalled_for_memory,
            connections: 1,
            unread_messages: self.inbox.messages,
            unsent_bytes,
            open_calls: self.caller.awaited(),
            unanswered_calls: self.callee.unanswered(),
            open_transfers: self.transfers.running(),
            posted_sends,
            memory: frames * FRAME_LEN
                + unsent_bytes
                + self.rendezvous.posted_len()
                + self.inbox.memory()
                + self.caller.memory()
                + self.callee.memory(),
            ..self.totals.clone()
        }
    }
}

/// A table that has grown beyond this many entries is freed when it is empty again.
const KEPT_ENTRIES: usize = 1024;

/// Sweeps a queue whose entries are not taken out when they lapse, once most of them have. That
/// keeps its length, and the cost of a removal, in proportion to the `live` ones.
pub fn prune<T>(queue: &mut VecDeque<T>, live: usize, is_live: impl FnMut(&T) -> bool) {
    if queue.len() > 2 * live + 16 {
        queue.retain(is_live);
    }
}
