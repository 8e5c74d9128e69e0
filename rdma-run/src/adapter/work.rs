//! Work and its results in no vendor's format, and the rings that translate to and from it.

use std::net::Ipv6Addr;
use std::{fmt, io};

use crate::call::{Call, Result};
use crate::host::Path;

#[derive(Clone, Copy, Debug)]
pub struct Segment {
    pub address: u64,
    pub length: u32,
    pub key: u32,
}

#[derive(Clone, Copy, Debug)]
pub struct Remote {
    pub address: u64,
    pub key: u32,
}

/// A send queue's entry.
#[derive(Debug, Default)]
pub struct Request {
    pub operation: Operation,
    pub payload: Payload,
    pub immediate: Option<u32>,
    pub destination: Option<Destination>,
    pub signalled: bool,
    pub solicited: bool,
    /// The entry's place and opcode in the vendor's terms, for its completion.
    pub index: u32,
    pub opcode: u8,
}

#[derive(Debug, Default)]
pub enum Operation {
    #[default]
    Nop,
    Send {
        invalidate: Option<u32>,
    },
    Write(Remote),
    Read(Remote),
    FetchAdd(Remote, u64),
    CompareSwap {
        remote: Remote,
        compare: u64,
        swap: u64,
    },
    Bind(Bind),
    /// `same_pair`: the window must have been bound through this queue pair.
    Invalidate {
        key: u32,
        same_pair: bool,
    },
    /// The adapter would misread the entry, for this reason.
    Malformed(String),
}

#[derive(Debug)]
pub struct Bind {
    /// The key that the window is to have.
    pub key: u32,
    pub region_key: u32,
    /// Where the range is in the region, and what a peer calls its start.
    pub address: u64,
    pub iova: u64,
    pub length: u64,
    pub access: u32,
}

pub enum Payload {
    Segments(Vec<Segment>),
    Inline(Vec<u8>),
}

#[derive(Clone, Copy, Debug)]
pub struct Destination {
    pub route: Route,
    pub queue_pair: u32,
    pub queue_key: u32,
}

#[derive(Clone, Copy, Debug)]
pub enum Route {
    Handle(u32),
    /// mlx5 copies the path into the entry.
    Inline(Path),
}

/// A receive queue's entry.
#[derive(Debug)]
pub struct Receive {
    pub segments: Vec<Segment>,
    pub index: u32,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Status {
    LocalLength,
    LocalOperation,
    LocalProtection,
    Flushed,
    Bind,
    RemoteInvalidRequest,
    RemoteAccess,
    RemoteOperation,
    RetryExceeded,
    RnrRetryExceeded,
    /// SRD: the queue pair that was addressed takes no requests.
    RemoteDestination,
    /// SRD: the peer of a READ or WRITE has no address handle for its sender.
    UnknownPeer,
}

impl Status {
    pub fn is_local(self) -> bool {
        matches!(self, Self::LocalLength | Self::LocalOperation | Self::LocalProtection)
    }
}

/// What a request or a receive has moved.
#[derive(Debug, Default)]
pub struct Done {
    pub length: u32,
    /// The bytes, if they go into the completion instead of the buffer.
    pub scattered: Option<Vec<u8>>,
    pub immediate: Option<u32>,
    pub invalidated: Option<u32>,
    pub is_write: bool,
    pub solicited: bool,
    pub source: Option<Source>,
}

/// Where a datagram came from.
#[derive(Clone, Copy, Debug)]
pub struct Source {
    pub queue_pair: u32,
    pub lid: u16,
    /// The first of its port's.
    pub gid: Ipv6Addr,
    pub service_level: u8,
    pub header: Header,
    /// One of the receiver's address handles that leads there.
    pub handle: Option<u32>,
}

/// What the 40 bytes before a datagram hold.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Header {
    Nothing,
    Grh,
    Ipv4,
    Ipv6,
}

pub type Outcome<'a> = std::result::Result<&'a Done, Status>;
/// A completion in the vendor's format.
pub type Entry = Vec<u8>;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Side {
    Send,
    Receive,
}

pub trait ReceiveQueue {
    /// Takes the oldest receive that has been posted.
    fn next_receive(&mut self) -> io::Result<Option<Receive>>;

    /// How many are left. Only a shared queue is asked.
    fn posted(&self) -> io::Result<u32> {
        Ok(0)
    }
}

/// A queue pair's two rings.
pub trait WorkQueues: ReceiveQueue {
    /// Takes the oldest request that has been posted.
    fn next_send(&mut self) -> io::Result<Option<Request>>;

    fn sent(&mut self, request: &Request, outcome: Outcome) -> Entry;

    fn received(&mut self, receive: &Receive, outcome: Outcome) -> Entry;

    /// The next completion of a queue in the error state. Most adapters write one for each entry.
    fn flush(&mut self, side: Side) -> io::Result<Option<Entry>> {
        let flushed = Err(Status::Flushed);
        Ok(match side {
            Side::Send => self.next_send()?.map(|request| self.sent(&request, flushed)),
            Side::Receive => self.next_receive()?.map(|receive| self.received(&receive, flushed)),
        })
    }

    /// The longest result that goes into its completion, for the provider to copy when it polls.
    fn scatter_limit(&self, _: Side) -> usize {
        0
    }

    /// The vendor's part of a change that the core has found valid. `state` is the new one.
    fn modify(&mut self, call: &Call, state: u32, mask: u32) -> Result<()>;
}

/// A request for an event.
#[derive(Clone, Copy, Debug)]
pub struct Arm {
    pub solicited_only: bool,
    /// How many completions the program had not read when it asked.
    pub unread: u32,
}

pub trait CompletionRing {
    /// False if the ring is full.
    fn push(&mut self, entry: Entry) -> io::Result<bool>;

    /// A request for an event, if there has been one since the last call.
    fn take_arm(&mut self) -> io::Result<Option<Arm>>;

    fn event_raised(&mut self) {}
}

impl Payload {
    pub fn length(&self) -> u64 {
        match self {
            Self::Segments(segments) => total(segments),
            Self::Inline(bytes) => bytes.len() as u64,
        }
    }
}

pub fn total(segments: &[Segment]) -> u64 {
    segments.iter().map(|segment| u64::from(segment.length)).sum()
}

impl Default for Payload {
    fn default() -> Self {
        Self::Segments(Vec::new())
    }
}

/// Leaves the program's data out of reports.
impl fmt::Debug for Payload {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Segments(segments) => segments.fmt(f),
            Self::Inline(bytes) => write!(f, "{:#x} bytes inline", bytes.len()),
        }
    }
}

impl fmt::Display for Request {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "entry {} (hexadecimal: {:x?} with {:x?}",
            self.index, self.operation, self.payload
        )?;
        match &self.destination {
            Some(destination) => write!(f, " to {destination:x?})"),
            None => write!(f, ")"),
        }
    }
}
