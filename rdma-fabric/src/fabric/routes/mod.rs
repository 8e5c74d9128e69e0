//! Checks the routes between all hosts at once.
//!
//! This file reads every switch's linear forwarding table. `all_paths` then follows each path
//! through the tables, with `forwarding` for a single hop. On the way it fills in the channel
//! dependency graph of `channels`, in which a cycle is a credit loop.

pub(crate) mod all_paths;
pub(crate) mod channels;
pub(crate) mod forwarding;

use std::collections::BTreeSet;

use rdma::{Error, ErrorKind, Result};
use rdma_wire::mad::smp::{ForwardingBlock, SwitchInfo};
use serde::Serialize;

use super::{Fabric, unanswered};
use crate::{End, Finding};
use all_paths::PathCheck;
use forwarding::NO_PORT;

pub(super) const ADVICE_REROUTE: &str =
    "Check that a subnet manager is master, read its log, and have it sweep again.";

/// How many paths use one direction of a cable between two switches.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct LinkLoad {
    /// The port that sends.
    pub from: End,
    /// The port that receives.
    pub to: End,
    /// The number of paths.
    pub paths: u64,
}

/// The result of [`Fabric::routes`].
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Routes {
    /// How many paths there are: from each port of an adapter or router to each LID of the others.
    pub paths: u64,
    /// How many of them arrive.
    pub arriving: u64,
    /// The most cables that an arriving path crosses.
    pub longest: u32,
    /// The load on each link between switches.
    pub links: Vec<LinkLoad>,
    /// Dead ends, loops, and one credit loop if there is any.
    pub findings: Vec<Finding>,
}

/// A switch's linear forwarding table, in blocks of 64 LIDs. A block is `None` if it was not asked
/// for, or the switch did not answer.
pub(crate) type Table = Vec<Option<[u8; 64]>>;

impl Fabric {
    /// Reads all forwarding tables, and follows every path between adapters and routers.
    /// Aggregation nodes are left out.
    ///
    /// The search for credit loops takes all paths to share a virtual lane.
    ///
    /// # Errors
    ///
    /// - [`ErrorKind::NoPath`] if no adapter or router has a LID.
    /// - [`ErrorKind::Other`], or the kind for the `errno`, if the kernel fails to send or receive
    ///   a datagram.
    #[doc(alias = "ibroute", alias = "dump_fts")]
    pub fn routes(&mut self) -> Result<Routes> {
        let topology = &self.topology;
        let hosts = topology.ports().filter(|(end, _)| topology[end.node].is_host());
        let lids = hosts.filter_map(|(_, port)| port.lids()).flatten();
        let blocks: BTreeSet<_> = lids.map(|lid| lid / 64).collect();
        if blocks.is_empty() {
            let message =
                "no adapter has a LID, so there are no routes; is a subnet manager running?";
            return Err(Error::new(ErrorKind::NoPath, message));
        }
        let (mut tables, mut silent) = (Vec::new(), Vec::new());
        // Read a few switches at a time, or a large subnet would have a million queries queued.
        let all: Vec<_> = (0..topology.switches().len()).collect();
        for batch in all.chunks(32) {
            tables.extend(self.read_tables(batch, &blocks)?);
        }
        for (switch, table) in self.topology.switches().iter().zip(&tables) {
            if blocks.iter().any(|&block| table[usize::from(block)].is_none()) {
                silent.push(unanswered(
                    &self.topology,
                    switch.end(0),
                    "all of its forwarding table",
                ));
            }
        }
        let mut routes = PathCheck::run(&self.topology, &tables);
        routes.findings.extend(silent);
        Ok(routes)
    }

    /// Reads `blocks` of the forwarding tables of `switches`, which are indices into the topology's
    /// nodes. Each switch is first asked for SwitchInfo, which gives the highest valid LID in its
    /// table.
    fn read_tables(&mut self, switches: &[usize], blocks: &BTreeSet<u16>) -> Result<Vec<Table>> {
        let (mut pipeline, topology) = self.pipeline();
        let len = blocks.last().map_or(0, |&last| usize::from(last) + 1);
        let mut tables = vec![vec![None; len]; switches.len()];
        for (index, &switch) in switches.iter().enumerate() {
            if let Some(route) = topology.nodes()[switch].port(0).and_then(|port| port.live.route) {
                pipeline.query::<SwitchInfo>(&route, 0, (index, route, None));
            }
        }
        while let Some(((index, route, asked), reply)) = pipeline.next()? {
            let table = &mut tables[index];
            if let Some((block, top)) = asked {
                table[usize::from(block)] =
                    reply.read().map(|ForwardingBlock { mut ports, .. }| {
                        // A switch ignores the entries above its LinearFDBTop.
                        ports
                            .iter_mut()
                            .skip(usize::from(top - block * 64) + 1)
                            .for_each(|it| *it = NO_PORT);
                        ports
                    });
            } else if let Some(SwitchInfo { linear_top: top, .. }) = reply.read() {
                for &block in blocks {
                    if block <= top / 64 {
                        pipeline.query::<ForwardingBlock>(
                            &route,
                            block.into(),
                            (index, route, Some((block, top))),
                        );
                    } else {
                        table[usize::from(block)] = Some([NO_PORT; 64]);
                    }
                }
            }
        }
        Ok(tables)
    }
}
