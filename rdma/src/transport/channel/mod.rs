//! A [`Machine`] on a queue pair. It never blocks, and only its endpoint polls.

mod carrier;
mod completions;
mod handshake;

use std::collections::{BTreeSet, VecDeque};
use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Instant;

pub use self::carrier::{Regions, Verbs};
pub use self::handshake::{Dial, Manager};
use super::adapter::Adapter;
use super::{PeerId, Settings};
use crate::{Failed, Memory, PreparedList, QueuePair, Rc};

pub type Machine = super::machine::Machine<Regions>;

/// What an endpoint's connections share.
pub struct Common {
    pub settings: Settings,
    /// The endpoint's own device, then each other one that a client has come to.
    pub adapters: Vec<Adapter>,
    /// How many more receives may be lent to busy connections.
    pub lendable: usize,
    /// Empty lists that transfers have used, since making one allocates.
    pub spare_lists: Vec<PreparedList>,
    /// Empty, but for the moment when credits are posted.
    pub receives: Vec<(Memory, u64)>,
    /// Watches the completion queues, the listener and each connection's manager.
    pub epoll: Arc<OwnedFd>,
    /// Each connection's next deadline, with its index.
    pub timers: BTreeSet<(Instant, usize)>,

    /// Connections with something for the program.
    pub ready: VecDeque<PeerId>,
    /// Connections to transmit on after this poll.
    pub urgent: Vec<usize>,
    /// Connections to transmit on once the program has had its turn.
    pub deferred: Vec<usize>,
    /// Connections whose lanes are looked at with every poll.
    pub lanes: Vec<usize>,
    pub failed: Vec<Remains>,
}

/// What is kept of a failed connection until all that it had received is polled.
pub struct Remains {
    pub index: usize,
    _pair: Option<QueuePair<Rc, Failed>>,
    _manager: Manager,
}

pub struct Channel {
    pub machine: Machine,
    pub link: Link,
}

/// A connection's queue pair, and its place in the endpoint.
pub struct Link {
    pub id: PeerId,
    /// Which of the endpoint's adapters it is on.
    pub adapter: usize,
    /// Present from when the connection is established until it fails.
    pub pair: Option<QueuePair>,
    manager: Manager,
    /// Absent unless this end dialled.
    pub dial: Option<Dial>,
    /// This end's, and the peer's.
    pub addresses: Option<(SocketAddr, SocketAddr)>,
    /// Looked up when it fails.
    port: Option<u8>,
    /// Requests that have yet to come back from the adapter.
    pub outstanding: usize,
    /// Whether the program has let go of it.
    pub is_removed: bool,

    /// Its entries in the endpoint's lists.
    pub timer: Option<Instant>,
    pub is_ready: bool,
    pub is_urgent: bool,
    pub is_deferred: bool,
    pub polls_lanes: bool,
}

impl Link {
    pub fn new(id: PeerId, adapter: usize, dial: Option<Dial>) -> Self {
        Self {
            id,
            adapter,
            pair: None,
            manager: Manager::Absent,
            dial,
            addresses: None,
            port: None,
            outstanding: 0,
            is_removed: false,
            timer: None,
            is_ready: false,
            is_urgent: false,
            is_deferred: false,
            polls_lanes: false,
        }
    }
}

impl Channel {
    /// The machine, and the carrier to call it with.
    #[inline(always)]
    pub fn parts<'a>(&'a mut self, common: &'a mut Common) -> (&'a mut Machine, Verbs<'a>) {
        (&mut self.machine, Verbs { link: &mut self.link, common })
    }
}
