use std::net::{IpAddr, ToSocketAddrs};

use super::id::socket_addresses;
use super::{Connection, Handshake, MAX_CONNECT_DATA, check_private_data};
use crate::{Deadline, Init, QueuePair, Rc, Result};

/// Connects a queue pair to a [`Listener`](super::Listener), with a default [`Connector`].
///
/// # Errors
///
/// `ConnectionRefused`, `Rejected`, `Unreachable`, `NoPath` or `TimedOut`, which
/// [`Connector::connect`] explains.
pub fn connect(
    pair: QueuePair<Rc, Init>,
    to: impl ToSocketAddrs,
    deadline: impl Into<Deadline>,
) -> Result<(QueuePair, Connection)> {
    Connector::new().connect(pair, to, deadline)
}

/// The client's settings.
#[derive(Clone, Debug, Default)]
pub struct Connector {
    pub(super) private_data: Vec<u8>,
    pub(super) source: Option<IpAddr>,
    pub(super) type_of_service: Option<u8>,
}

impl Connector {
    /// No private data, and the system's choice of route.
    pub fn new() -> Self {
        Self::default()
    }

    setters! { this => this;
        /// Bytes for the listener to read before it answers: at most [`MAX_CONNECT_DATA`], or in a
        /// lookup [`MAX_LOOKUP_DATA`](super::MAX_LOOKUP_DATA).
        private_data: &[u8];
        /// The local address to connect from. Default: that of the queue pair's `gid_index`, if set,
        /// or for a peer of the other IP family another of that interface. Otherwise the IP route's,
        /// or if that is another device's, one of the queue pair's device.
        source: IpAddr;
        /// The type of service, which decides traffic class and service level for both directions.
        /// Default: the queue pair's `traffic_class`, if set.
        type_of_service: u8;
    }

    /// Connects a queue pair to the first of the name's addresses that answers. A loopback address
    /// stands for the device's own, and a link-local one needs no scope.
    ///
    /// # Errors
    ///
    /// [`ConnectionRefused`](crate::ErrorKind) if nothing listens; `Rejected` if the listener says
    /// no; `Unreachable` without a route or an answer; `NoPath` if only another device than the queue
    /// pair's reaches the peer, which [`Context::open_for`](crate::Context::open_for) avoids;
    /// `TimedOut` at the deadline.
    pub fn connect(
        &self,
        pair: QueuePair<Rc, Init>,
        to: impl ToSocketAddrs,
        deadline: impl Into<Deadline>,
    ) -> Result<(QueuePair, Connection)> {
        let deadline = deadline.into();
        self.start_connect(pair, to)?.wait(deadline)
    }

    /// Starts to [`connect`](Self::connect). Only looking up a host name blocks.
    ///
    /// # Errors
    ///
    /// Fails if the private data is too long, or the name or the route cannot be found.
    pub fn start_connect(
        &self,
        pair: QueuePair<Rc, Init>,
        to: impl ToSocketAddrs,
    ) -> Result<Handshake> {
        check_private_data(&self.private_data, MAX_CONNECT_DATA)?;
        Handshake::dial(self, pair.core, socket_addresses(to)?)
    }
}
