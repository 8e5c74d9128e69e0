//! What goes into the machine and what comes out.

use std::net::{IpAddr, SocketAddr};

use rdma_wire::cm::Reject;
use rdma_wire::mad::Mad;

/// Names a connection, or a datagram service's resolution, until it is released.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ConnectionId(pub(super) u32);

/// The caller's name for a listener.
pub type ListenerId = u64;

/// The addresses of two devices, which are also their GIDs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Route {
    /// This device.
    pub local: IpAddr,
    /// The other.
    pub remote: IpAddr,
}

/// The addresses and ports that the applications use. On one host they differ from the [`Route`]:
/// `127.0.0.1:7471` may be served by any device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Endpoints {
    /// This side.
    pub local: SocketAddr,
    /// The other.
    pub remote: SocketAddr,
}

/// The kind of queue pair.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Transport {
    /// RC.
    Reliable,
    /// UC.
    Unreliable,
    /// UD: nothing is connected, and the request only asks for the service's queue pair.
    Datagram,
}

/// How packets travel. The side that connects chooses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Path {
    /// The MTU code, 1 to 5.
    pub mtu: u8,
    /// The traffic class, or type of service.
    pub traffic_class: u8,
    /// The flow label.
    pub flow_label: u32,
    /// The hop limit.
    pub hop_limit: u8,
    /// The queue pairs' acknowledgement time-out code.
    pub ack_timeout: u8,
}

impl Path {
    /// What Linux chooses on RoCE.
    pub const fn with_mtu(mtu: u8) -> Self {
        Self { mtu, traffic_class: 0, flow_label: 0, hop_limit: 64, ack_timeout: 17 }
    }
}

/// Whom to connect to, and how.
#[derive(Clone, Copy, Debug)]
pub struct Target {
    /// The two devices.
    pub route: Route,
    /// The two applications.
    pub endpoints: Endpoints,
    /// The port space.
    pub space: u16,
    /// The kind of queue pair.
    pub transport: Transport,
    /// How packets travel.
    pub path: Path,
}

/// What a listener answers to.
#[derive(Clone, Copy, Debug)]
pub struct Service {
    /// The address, which may be a wildcard, and the port.
    pub address: SocketAddr,
    /// Whether the IPv6 wildcard leaves IPv4 out.
    pub only_v6: bool,
    /// The port space.
    pub space: u16,
    /// The kind of queue pair.
    pub transport: Transport,
    /// How many requests may wait to be taken.
    pub backlog: usize,
}

/// One side's terms. In an [`Event`] the two depths are turned to the reader's point of view.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Offer {
    /// The queue pair of the side that offers.
    pub qp_number: u32,
    /// How many READs and atomics can be answered at once.
    pub responder_resources: u8,
    /// How many can be issued at once.
    pub initiator_depth: u8,
    /// Whether receive credits are advertised.
    pub flow_control: bool,
    /// Transport retries for both sides. Only a request carries it.
    pub retry_count: u8,
    /// Receiver-not-ready retries for the other side.
    pub rnr_retry_count: u8,
    /// Whether the queue pair uses a shared receive queue.
    pub srq: bool,
    /// For the other application, which gets it padded with zeros.
    pub private_data: Vec<u8>,
}

/// The attributes of this side's queue pair.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Agreement {
    /// The two devices.
    pub route: Route,
    /// How packets travel.
    pub path: Path,
    /// The peer's queue pair.
    pub remote_qp_number: u32,
    /// The first PSN to send.
    pub send_psn: u32,
    /// The first PSN to expect.
    pub receive_psn: u32,
    /// How many READs and atomics to answer at once.
    pub responder_resources: u8,
    /// How many to issue at once.
    pub initiator_depth: u8,
    /// Transport retries.
    pub retry_count: u8,
    /// Receiver-not-ready retries.
    pub rnr_retry_count: u8,
}

/// Something that happened to a connection.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Event {
    /// A peer asks for this new connection. The caller owns it, and must release it.
    Requested {
        /// Whose backlog holds it.
        listener: ListenerId,
        /// The addresses that the peer named.
        endpoints: Endpoints,
        /// The peer's terms.
        offer: Offer,
    },
    /// The peer accepted; confirm with `establish`.
    Accepted(Offer),
    /// The peer confirmed.
    Established,
    /// A datagram service named its queue pair.
    Resolved {
        /// The queue pair, and private data.
        offer: Offer,
        /// Its Q_Key.
        qkey: u32,
    },
    /// A datagram service refused.
    Unresolved {
        /// The status of the SIDR_REP.
        status: u8,
        /// From the peer.
        private_data: Vec<u8>,
    },
    /// The peer refused, or gave up.
    Rejected {
        /// The reason of the REJ.
        reason: u16,
        /// From the peer.
        private_data: Vec<u8>,
    },
    /// The peer never answered.
    Unreachable,
    /// The connection has ended, or the peer asks to end it.
    Disconnected {
        /// The peer never confirmed the end.
        timed_out: bool,
    },
    /// No packet of the connection is left in the network: its queue pair can be used again.
    TimeWaitOver,
}

/// A datagram for the peer's queue pair 1.
#[derive(Clone, Debug)]
pub struct Transmit {
    /// From where to where.
    pub route: Route,
    /// The payload.
    pub mad: Mad,
}

/// Why a call was refused. Nothing has changed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    /// The call does not fit the connection's state.
    #[error("the connection is not at the step that this call belongs to")]
    State,
    /// The message cannot hold the private data.
    #[error("{length} bytes of private data do not fit: this message holds {limit}")]
    PrivateData {
        /// What was given.
        length: usize,
        /// What fits.
        limit: usize,
    },
}

/// The reason of a REJ, in words.
pub(super) fn rejection_cause(reason: u16) -> String {
    let words = match reason {
        Reject::NO_RESOURCES => "no resources are left",
        Reject::TIMEOUT => "the peer gave up, or its device closed",
        Reject::INVALID_ID => "the connection is unknown",
        Reject::INVALID_SERVICE => "nothing listens on the port",
        Reject::INVALID_TRANSPORT => "the listener has another type of queue pair",
        Reject::INVALID_MTU => "the MTU is too large",
        Reject::CONSUMER => "the program said no",
        _ => return format!("reason {reason}"),
    };
    words.into()
}

/// Private data as a message holds it: after `header`, and padded with zeros.
pub(super) fn padded<const N: usize>(header: &[u8], data: &[u8]) -> Result<[u8; N], Error> {
    let mut field = [0; N];
    let (start, rest) = field.split_at_mut(header.len());
    start.copy_from_slice(header);
    let too_long = Error::PrivateData { length: data.len(), limit: rest.len() };
    rest.get_mut(..data.len()).ok_or(too_long)?.copy_from_slice(data);
    Ok(field)
}
