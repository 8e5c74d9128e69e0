//! Reads an InfiniBand fabric or a packet capture, and says what is wrong. It can also bring a
//! fabric up.
//!
//! - [`Fabric`] queries a live subnet with management datagrams (MADs). It starts with a *walk*,
//!   which discovers every node by directed route, as `ibnetdiscover` does.
//! - [`Topology`] holds the nodes and cables, from a walk or from a *snapshot*, which is a saved
//!   topology file. It compares, draws and classifies them without a fabric.
//! - [`Finding`] is one fault, as every check of a fabric or a topology reports it.
//! - [`SubnetManager`] configures a subnet and keeps it up. Nothing else here changes a subnet.
//! - [`capture`] analyzes pcap and pcapng files, and is independent of the rest.
//!
//! ```no_run
//! use rdma_fabric::{Checks, Fabric, Options, Topology};
//!
//! let mut fabric = Fabric::discover(&Options::default())?;
//! println!("{}", fabric.topology().summary());
//!
//! let planned = Topology::parse(&std::fs::read_to_string("fabric.json")?)?;
//! let changes = fabric.topology().changes_since(&planned);
//! for finding in changes.iter().chain(&fabric.health(&Checks::default())?) {
//!     println!("{finding}");
//! }
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! The checks of a live fabric and the subnet manager have been tested only on a simulator.

#![forbid(unsafe_code)]

pub mod capture;
mod fabric;
mod finding;
mod manage;
mod text;
mod topology;

pub use fabric::{
    Checks, Counters, Fabric, Hop, LinkLoad, Manager, ManagerState, Managers, Options, Routes,
    Trace,
};
pub use finding::{Finding, FindingKind, Severity};
#[cfg(feature = "simulation")]
#[doc(hidden)]
pub use manage::simulation;
pub use manage::{Changes, Event, LidChange, ManagerOptions, Plan, SubnetManager, TableChange};
pub use topology::{End, Guid, Node, NodeKind, Port, Rate, Tier, Topology};
