//! [`Agent`]: gives each request a transaction ID, and matches responses and timeouts to the
//! requests that are outstanding. `port_pair` does the sending and receiving, and `administrator`
//! and `path` add the queries to the subnet administrator.

#![forbid(unsafe_code)]

use std::collections::VecDeque;
use std::env;
use std::time::Duration;

use rdma_wire::mad::{Mad, smp};

use super::port::ReceivedMad;
use super::port_pair::PortPair;
use crate::{Deadline, Error, ErrorKind, Result};

/// Where the lower half of the transaction ID is in a MAD. The kernel sets the upper half.
const TRANSACTION: std::ops::Range<usize> = 12..16;

/// Identifies a request until its [`Answer`] has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct QueryId(u32);

/// The outcome of a request: its response, or a timeout.
#[derive(Clone, Debug)]
pub struct Answer {
    query: QueryId,
    response: Option<Mad>,
}

impl Answer {
    getters! { this:
        /// What [`Agent::submit`] returned.
        query: QueryId = this.query;
        /// The response as it arrived, or `None` if the request timed out.
        #[doc(alias("umad_get_mad", "umad_status"))]
        response: Option<&[u8; 256]> = this.response.as_ref();
    }
}

/// Sends management requests from one InfiniBand port. Any number can be outstanding at once.
#[doc(alias("umad_close_port", "umad_unregister", "umad_done"))]
pub struct Agent {
    pub(super) ports: PortPair,
    last_transaction: u32,
    outstanding: Vec<(QueryId, Deadline)>,
    /// Answers that arrived while `response_to` waited for another.
    backlog: VecDeque<Answer>,
}

debug_as!(Agent, this { device: this.device_name(), port: this.port_number() });

impl Agent {
    /// Opens a port. The device defaults to `RDMA_DEVICE`. If the device or the port is still not
    /// given, libibumad chooses it, and prefers an active port.
    ///
    /// A multi-plane (XDR) adapter has a second device for subnet management packets. Name either:
    /// both are opened, and each request goes to the one that carries its class.
    ///
    /// # Errors
    ///
    /// - [`ErrorKind::NoDevice`] without libibumad, or without such an InfiniBand port.
    /// - [`ErrorKind::PermissionDenied`] without access to `/dev/infiniband/umad*`.
    /// - [`ErrorKind::InvalidInput`] if the device's name is too long for libibumad.
    /// - If `umad_open_port` fails otherwise, as it does without `ib_umad`,
    ///   [the kind for its `errno`](crate::Error::os).
    #[doc(alias("umad_init", "umad_open_port", "umad_get_port", "umad_release_port"))]
    #[doc(alias("umad_get_ca", "umad_release_ca", "umad_get_cas_names"))]
    pub fn open(device: Option<&str>, port: Option<u8>) -> Result<Self> {
        let configured = env::var("RDMA_DEVICE").ok().filter(|name| !name.is_empty());
        let umad = rdma_sys::umad();
        let umad = umad.map_err(|cause| Error::new(ErrorKind::NoDevice, cause.to_string()))?;
        PortPair::open(umad, device.or(configured.as_deref()), port.unwrap_or(0)).map(Self::new)
    }

    pub(super) fn new(ports: PortPair) -> Self {
        Self { ports, last_transaction: 0, outstanding: Vec::new(), backlog: VecDeque::new() }
    }

    getters! { this:
        /// The name of the device.
        device_name: &str = &this.ports.named().info.device;
        /// The number of the port.
        port_number: u8 = this.ports.named().info.number;
    }

    /// Sends a 256-byte request to `lid`, with a new transaction ID, and without retries. For a
    /// request that goes by directed route all the way, `lid` is `None`.
    ///
    /// Switches drop subnet management packets that they have no room for, so keep few outstanding,
    /// and be ready to send again.
    ///
    /// # Errors
    ///
    /// If `umad_register` fails, because the port may not use the request's class, or `umad_send`
    /// fails, [the kind for its `errno`](crate::Error::os).
    #[doc(alias("umad_send", "umad_register", "umad_set_addr", "umad_set_addr_net"))]
    #[doc(alias("umad_set_pkey", "umad_alloc", "umad_free", "umad_size"))]
    pub fn submit(
        &mut self,
        lid: Option<u16>,
        request: &[u8; 256],
        timeout: Duration,
    ) -> Result<QueryId> {
        self.last_transaction = self.last_transaction.wrapping_add(1);
        let mut request = *request;
        request[TRANSACTION].copy_from_slice(&self.last_transaction.to_be_bytes());
        let [_, class, ..] = request;
        self.ports.carrying(class).send(lid.unwrap_or(smp::PERMISSIVE_LID), &request, timeout)?;
        let query = QueryId(self.last_transaction);
        self.outstanding.push((query, timeout.into()));
        Ok(query)
    }

    /// Waits until some request is answered or times out. Each request gives exactly one
    /// [`Answer`]. Returns `None` if no request is outstanding.
    ///
    /// # Errors
    ///
    /// If `umad_recv` fails, as it does when the device is removed,
    /// [the kind for its `errno`](crate::Error::os).
    #[doc(alias("umad_recv", "umad_poll"))]
    pub fn next_answer(&mut self) -> Result<Option<Answer>> {
        self.backlog.pop_front().map_or_else(|| self.receive(), |answer| Ok(Some(answer)))
    }

    /// Waits for one request's response, which is `None` after a timeout. Other answers are kept
    /// for [`next_answer`](Self::next_answer).
    pub(super) fn response_to(&mut self, query: QueryId) -> Result<Option<Mad>> {
        while let Some(answer) = self.receive()? {
            if answer.query == query {
                return Ok(answer.response);
            }
            self.backlog.push_back(answer);
        }
        Ok(None)
    }

    fn receive(&mut self) -> Result<Option<Answer>> {
        while !self.outstanding.is_empty() {
            let received = self.wait(Deadline::NEVER)?;
            if let Some(answer) = self.settle(received) {
                return Ok(Some(answer));
            }
        }
        Ok(None)
    }

    /// Waits for a MAD, until `deadline` or until the first request times out.
    pub(super) fn wait(&mut self, deadline: Deadline) -> Result<Option<ReceivedMad>> {
        let first = self.outstanding.iter().fold(deadline, |all, it| all.earliest(it.1));
        // Receive even if a deadline has passed: the process may have been stopped while the
        // response arrived.
        self.ports.receive(first.remaining().unwrap_or(Duration::MAX))
    }

    /// Ends the request that a MAD answers, or with `None` one that has timed out.
    pub(super) fn settle(&mut self, received: Option<ReceivedMad>) -> Option<Answer> {
        let index = match &received {
            Some(received) => self.outstanding.iter().position(|(QueryId(transaction), _)| {
                received.datagram[TRANSACTION] == transaction.to_be_bytes()
            }),
            None => self.outstanding.iter().position(|(_, deadline)| deadline.has_passed()),
        }?;
        let response = received.filter(|it| !it.timed_out).map(|it| it.datagram);
        Some(Answer { query: self.outstanding.swap_remove(index).0, response })
    }
}
