//! All that asks a live fabric.

mod health;
mod managers;
mod pipeline;
mod routes;
mod trace;
mod walk;

use std::time::Duration;

use rdma::Result;
use rdma::mad::Agent;

pub use health::{Checks, Counters};
pub use managers::{Manager, ManagerState, Managers};
pub use routes::{LinkLoad, Routes};
pub use trace::{Hop, Trace};

use crate::{End, Finding, FindingKind, Topology};
use pipeline::Pipeline;

/// How to reach the fabric.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Options {
    /// The local device, as for [`Agent::open`].
    pub device: Option<String>,
    /// Its port.
    pub port: Option<u8>,
    /// How many queries are under way at once; 8 by default. Switches drop what they have no room for.
    pub window: u8,
    /// How long to wait for each response; half a second by default.
    pub timeout: Duration,
    /// How often to send a query again; 3 by default.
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

/// A subnet that has been walked, and can be asked more. Nothing here changes it.
#[derive(Debug)]
pub struct Fabric {
    agent: Agent,
    options: Options,
    topology: Topology,
    /// The local port.
    origin: End,
}

impl Fabric {
    /// Walks the subnet by directed route, which needs no subnet manager. A node that does not
    /// answer becomes one of the topology's [findings](Topology::findings), and the walk goes on.
    ///
    /// # Errors
    ///
    /// Fails if the local port cannot be opened, or does not answer.
    pub fn discover(options: &Options) -> Result<Self> {
        let mut agent = Agent::open(options.device.as_deref(), options.port)?;
        let (topology, origin) = walk::walk(&mut agent, options)?;
        Ok(Self { agent, options: options.clone(), topology, origin })
    }

    /// What the walk found.
    pub fn topology(&self) -> &Topology {
        &self.topology
    }

    fn pipeline<T>(&mut self) -> (Pipeline<'_, T>, &Topology) {
        (Pipeline::new(&mut self.agent, &self.options), &self.topology)
    }
}

/// A node that the walk has met kept something to itself.
fn unanswered(topology: &Topology, end: End, what: &str) -> Finding {
    let message = format!("{} did not give {what}", topology.name_cable(end));
    let advice = "Check the links on the way to it, or try more retries and a smaller window.";
    Finding::warning(FindingKind::Unanswered, message, advice).at(topology.both_ends(end))
}
