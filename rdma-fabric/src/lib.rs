//! Reads an InfiniBand fabric or a packet capture, and says what is wrong. It changes nothing.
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
//! [`Fabric`] asks a live subnet, [`Topology`] works on snapshots too, and [`capture`] reads files
//! of packets. Every check of the fabric has been tried only on a simulator.

#![forbid(unsafe_code)]

pub mod capture;
mod fabric;
mod finding;
mod text;
mod topology;

pub use fabric::{
    Checks, Counters, Fabric, Hop, LinkLoad, Manager, ManagerState, Managers, Options, Routes,
    Trace,
};
pub use finding::{Finding, FindingKind, Severity};
pub use topology::{End, Guid, Node, NodeKind, Port, Rate, Tier, Topology};
