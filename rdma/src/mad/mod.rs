//! Management datagrams (MADs): queries to the nodes of an InfiniBand subnet, and to its subnet
//! administrator (SA).
//!
//! This needs libibumad, the kernel's `ib_umad`, and access to `/dev/infiniband/umad*`, which
//! usually only root has. The crate `rdma-wire` can build and read the datagrams, but its interface
//! may change from release to release.
//!
//! On a subnet with several service levels or partitions, or with routers, ask for the path record
//! before connecting from an [`Address`](crate::Address). [`cm`](crate::cm) does so by itself.
//!
//! ```no_run
//! use std::time::Duration;
//! use rdma::mad::Agent;
//!
//! # use rdma::{Address, Init, QueuePair, Rc};
//! # fn connect(pair: QueuePair<Rc, Init>, peer: Address) -> rdma::Result<()> {
//! let mut agent = Agent::open(Some("mlx5_0"), Some(1))?;
//! let (ours, theirs) = (pair.address().gid().unwrap(), peer.gid().unwrap());
//! let path = agent.path_record(ours, theirs, Duration::from_secs(5))?;
//! let pair = pair.connect_along(&peer, &path)?;
//! # Ok(()) }
//! ```
//!
//! An [`Agent`] sends requests and receives their responses. The rest of libibumad is not wrapped:
//! receiving unsolicited MADs, vendor classes with an OUI, sending with a GRH, listing devices, and
//! its debugging aids.

#![doc(alias("libibumad", "umad_register2", "umad_register_oui", "umad_set_grh"))]
#![doc(alias("umad_set_grh_net", "umad_get_fd", "umad_get_mad_addr"))]
#![doc(alias("umad_get_pkey", "umad_get_ca_portguids"))]
#![doc(alias("umad_get_ca_device_list", "umad_sort_ca_device_list"))]
#![doc(alias("umad_free_ca_device_list", "umad_debug", "umad_dump"))]
#![doc(alias = "umad_addr_dump")]

// From the bottom up: `port` wraps one libibumad port, `port_pair` sends each class on the right
// port, `agent` matches responses to requests, and `administrator` and `path` query the SA.
// `manager` receives requests too, for the subnet manager of `rdma-fabric`, and `issm` announces it.
mod administrator;
mod agent;
mod issm;
mod manager;
mod path;
mod port;
mod port_pair;
#[cfg(test)]
mod tests;

pub use agent::{Agent, Answer, QueryId};
#[doc(hidden)]
pub use manager::{Incoming, ManagerAgent, Request};
pub use path::PathRecord;
