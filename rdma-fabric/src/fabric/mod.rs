//! [`Fabric`]: everything that queries a live subnet.
//!
//! `walk` discovers the topology. `managers`, `trace`, `routes` and `health` each add methods to
//! `Fabric` that query the discovered nodes further. Subnet management packets (SMPs) and
//! performance queries are values of `query`. They all go through `pipeline`, which limits how many
//! are outstanding and retries lost ones.

mod health;
pub(crate) mod managers;
pub(crate) mod pipeline;
pub(crate) mod query;
pub(crate) mod routes;
mod trace;
pub(crate) mod walk;

use std::time::Duration;

use rdma::Result;
use rdma::mad::Agent;

pub use health::{Checks, Counters};
pub use managers::{Manager, ManagerState, Managers};
pub use routes::{LinkLoad, Routes};
pub use trace::{Hop, Trace};

use crate::{End, Finding, FindingKind, Topology};
use pipeline::{Pipeline, Window};
use walk::Walk;

/// How to reach the fabric.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Options {
    /// The local device, as for [`Agent::open`].
    pub device: Option<String>,
    /// The local device's port, as for [`Agent::open`].
    pub port: Option<u8>,
    /// The most queries outstanding at once; 8 by default. Switches drop management packets that
    /// they have no room for.
    pub window: u8,
    /// How long to wait for each response; half a second by default.
    pub timeout: Duration,
    /// How many times to resend an unanswered query; 3 by default.
    pub retries: u8,
    /// The M_Key, on a subnet that is protected by one.
    pub management_key: u64,
}

impl Default for Options {
    fn default() -> Self {
        let timeout = Duration::from_millis(500);
        Self { device: None, port: None, window: 8, timeout, retries: 3, management_key: 0 }
    }
}

/// A discovered subnet, with the local port through which to query it further. No method changes
/// the subnet.
///
/// ```no_run
/// use rdma_fabric::{Fabric, Options};
///
/// let mut fabric = Fabric::discover(&Options::default())?;
/// let trace = fabric.trace("node1", "node2", None)?;
/// for hop in &trace.hops {
///     println!("{} port {}", fabric.topology()[hop.from.node], hop.from.port);
/// }
/// assert!(trace.findings.is_empty(), "packets do not arrive");
/// # Ok::<(), rdma::Error>(())
/// ```
#[derive(Debug)]
pub struct Fabric {
    pub(crate) agent: Agent,
    pub(crate) options: Options,
    topology: Topology,
    /// The port that queries are sent from.
    pub(crate) local_port: End,
}

impl Fabric {
    /// Walks the subnet by directed route, which needs no subnet manager. A node that does not
    /// answer becomes one of the topology's [findings](Topology::findings), and the walk goes on.
    ///
    /// # Errors
    ///
    /// - [`NoDevice`](rdma::ErrorKind::NoDevice) without libibumad, or without such an InfiniBand
    ///   port.
    /// - [`PermissionDenied`](rdma::ErrorKind::PermissionDenied) without access to the port's umad
    ///   device.
    /// - [`InvalidInput`](rdma::ErrorKind::InvalidInput) if the device name is too long for
    ///   libibumad.
    /// - [`Unreachable`](rdma::ErrorKind::Unreachable) if the local port does not answer subnet
    ///   management packets, for example because it wants an M_Key.
    /// - [`Protocol`](rdma::ErrorKind::Protocol) if the subnet claims over 65,536 nodes or
    ///   1,048,576 ports.
    /// - [`Other`](rdma::ErrorKind::Other), or the kind for the `errno`, if the kernel fails to
    ///   send or receive a datagram.
    #[doc(alias = "ibnetdiscover", alias = "ibnd_discover_fabric")]
    pub fn discover(options: &Options) -> Result<Self> {
        let mut agent = Agent::open(options.device.as_deref(), options.port)?;
        let (mut walk, mut window) = (Walk::new(options.management_key), Window::new(options));
        while let Some((query, reply)) = window.next(&mut agent, &mut walk.queries)? {
            walk.handle_reply(query, &reply);
        }
        let (topology, local_port) = walk.finish()?;
        Ok(Self { agent, options: options.clone(), topology, local_port })
    }

    /// The nodes and cables that [`discover`](Self::discover) found.
    pub fn topology(&self) -> &Topology {
        &self.topology
    }

    /// A new query pipeline. The topology comes with it, because the pipeline borrows `self`.
    fn pipeline<T>(&mut self) -> (Pipeline<'_, T>, &Topology) {
        (Pipeline::new(&mut self.agent, &self.options), &self.topology)
    }
}

/// The finding for a discovered node that did not answer the query for `what`.
pub(crate) fn unanswered(topology: &Topology, end: End, what: &str) -> Finding {
    let message = format!("{} did not give {what}", topology.name_cable(end));
    let advice = "Check the links on the way to it, or try more retries and a smaller window.";
    Finding::warning(FindingKind::Unanswered, message, advice).at(topology.both_ends(end))
}
