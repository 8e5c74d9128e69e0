//! Follows every host-to-host path through the forwarding tables, counting link loads, dead ends
//! and loops.
//!
//! Each switch has one output port for a destination LID, so the paths to that LID form a tree.
//! Path counts are pushed along the tree for all sources together. The work is therefore the number
//! of switches times the number of LIDs, and not the square of the number of hosts.

use std::collections::BTreeMap;

use super::channels::Channels;
use super::forwarding::{DropReason, NextHop, next_hop};
use super::{ADVICE_REROUTE, LinkLoad, Routes, Table};
use crate::text::counted;
use crate::{End, Finding, FindingKind, Topology};

/// Where paths end that do not arrive: dropped at an output port, or in a loop of output ports.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Fault {
    Dropped(End, DropReason),
    Loop(Vec<End>),
}

/// The paths that one `Fault` affects.
struct AffectedPaths {
    paths: u64,
    /// The first destination affected, and its LID.
    example: (End, u16),
}

/// The state of the check. Switches are identified by their index among the topology's nodes.
pub struct PathCheck<'a> {
    topology: &'a Topology,
    tables: &'a [Table],
    channels: Channels,
    /// For each switch, how many host ports are cabled to it.
    sources: Vec<u64>,
    /// The host ports whose packets reach no switch, and where those packets go instead.
    detached: Vec<(End, NextHop)>,
    faults: BTreeMap<Fault, AffectedPaths>,
    routes: Routes,
}

impl<'a> PathCheck<'a> {
    pub fn run(topology: &'a Topology, tables: &'a [Table]) -> Routes {
        debug_assert_eq!(tables.len(), topology.switches().len());
        let mut check = Self {
            topology,
            tables,
            channels: Channels::new(topology),
            sources: vec![0; tables.len()],
            detached: Vec::new(),
            faults: BTreeMap::new(),
            routes: Routes {
                paths: 0,
                arriving: 0,
                longest: 0,
                links: Vec::new(),
                findings: Vec::new(),
            },
        };
        let hosts = topology.ports().filter(|(end, _)| topology[end.node].is_host());
        let hosts: Vec<_> = hosts.filter_map(|(end, port)| Some((end, port.lids()?))).collect();
        for &(end, _) in &hosts {
            match next_hop(topology, end) {
                NextHop::Switch(to) => check.sources[topology.position(to.node)] += 1,
                other => check.detached.push((end, other)),
            }
        }
        for (end, lids) in &hosts {
            for lid in lids.clone() {
                check.routes.paths += hosts.len() as u64 - 1;
                check.follow_detached((*end, lid));
                check.follow((*end, lid));
            }
        }
        check.finish()
    }

    fn record(&mut self, fault: Fault, paths: u64, example: (End, u16)) {
        self.faults.entry(fault).or_insert(AffectedPaths { paths: 0, example }).paths += paths;
    }

    /// Counts the paths to `target` from the host ports that reach no switch.
    fn follow_detached(&mut self, target: (End, u16)) {
        for index in 0..self.detached.len() {
            match self.detached[index] {
                (source, _) if source == target.0 => {}
                (source, next) => match next.towards(target.0) {
                    NextHop::Dropped(reason) => {
                        self.record(Fault::Dropped(source, reason), 1, target)
                    }
                    _ => self.arrive(1, 1),
                },
            }
        }
    }

    /// Counts `paths` paths that arrive, the longest of them over `cables` cables.
    fn arrive(&mut self, paths: u64, cables: u32) {
        self.routes.arriving += paths;
        self.routes.longest = self.routes.longest.max(cables);
    }

    /// Counts the paths to one LID from all host ports that are cabled to a switch.
    fn follow(&mut self, target @ (destination, lid): (End, u16)) {
        let (block, entry) = (usize::from(lid / 64), usize::from(lid % 64));
        let outputs: Vec<_> =
            self.tables.iter().map(|table| table[block].as_ref().map(|it| it[entry])).collect();
        let successor = |(switch, output): (usize, &Option<u8>)| {
            let channel = self.channels.get(switch, (*output)?);
            matches!(channel.next, NextHop::Switch(_)).then_some(channel.next_switch)
        };
        let successors: Vec<_> = outputs.iter().enumerate().map(successor).collect();
        let mut in_degree = vec![0u32; outputs.len()];
        successors.iter().flatten().for_each(|&switch| in_degree[switch] += 1);

        let (mut paths, mut cables) = (self.sources.clone(), vec![1; outputs.len()]);
        // The destination has no path to itself.
        if let NextHop::Switch(home) = next_hop(self.topology, destination) {
            paths[self.topology.position(home.node)] -= 1;
        }
        // Visit the switches in topological order, so that each has its full count of paths before
        // it passes them on.
        let mut ready: Vec<_> =
            (0..outputs.len()).filter(|&switch| in_degree[switch] == 0).collect();
        while let Some(switch) = ready.pop() {
            let (count, crossed) = (paths[switch], cables[switch] + 1);
            if let Some(successor) = successors[switch] {
                in_degree[successor] -= 1;
                ready.extend((in_degree[successor] == 0).then_some(successor));
            }
            let Some(output) = outputs[switch].filter(|_| count > 0) else { continue };
            let channel = self.channels.get(switch, output);
            match (channel.next.towards(destination), channel.from, channel.next_switch) {
                (NextHop::Port(_), ..) => self.arrive(count, crossed),
                (NextHop::Dropped(reason), from, _) => {
                    self.record(Fault::Dropped(from, reason), count, target)
                }
                (NextHop::Switch(_), _, successor) => {
                    channel.paths += count;
                    paths[successor] += count;
                    cables[successor] = cables[successor].max(crossed);
                    if let Some(onward) =
                        outputs[successor].filter(|_| successors[successor].is_some())
                    {
                        channel.onward.insert(onward);
                    }
                }
            }
        }

        // The switches that the topological order never reached lie on loops.
        for start in 0..outputs.len() {
            let (mut switch, mut loop_ports, mut caught) = (start, Vec::new(), 0);
            while let (1.., Some(output), Some(successor)) =
                (in_degree[switch], outputs[switch], successors[switch])
            {
                in_degree[switch] = 0;
                loop_ports.push(self.channels.get(switch, output).from);
                caught += paths[switch];
                switch = successor;
            }
            if caught > 0 {
                self.record(Fault::Loop(loop_ports), caught, target);
            }
        }
    }

    /// Turns the faults and any credit loop into findings, and lists the link loads.
    fn finish(mut self) -> Routes {
        let topology = self.topology;
        let list = |ports: &[End]| {
            Vec::from_iter(ports.iter().map(|&end| topology.name_port(end))).join(" -> ")
        };
        for (fault, AffectedPaths { paths, example: (end, lid) }) in self.faults {
            let packets = format!(
                "{} (such as to {}, LID {lid})",
                counted(paths, "path"),
                topology[end.node]
            );
            let finding = match fault {
                Fault::Dropped(from, reason) => reason.finding(topology, from, &packets),
                Fault::Loop(ports) => {
                    let message = format!("a loop catches {packets}: {}", list(&ports));
                    Finding::critical(FindingKind::RoutingLoop, message, ADVICE_REROUTE).at(ports)
                }
            };
            self.routes.findings.push(finding.counting(paths));
        }
        if let Some(ports) = self.channels.credit_loop() {
            let message = format!(
                "these ports wait for one another's credits in a circle, and can deadlock: {}",
                list(&ports)
            );
            let advice = "Use a routing engine that avoids credit loops, such as updn or ftree. One that \
                          parts the paths by virtual lane, such as lash, dfsssp or torus-2QoS, is safe as it is.";
            self.routes
                .findings
                .push(Finding::warning(FindingKind::CreditLoop, message, advice).at(ports));
        }
        for channel in self.channels.of_switch.iter().flatten() {
            if let NextHop::Switch(to) = channel.next {
                self.routes.links.push(LinkLoad { from: channel.from, to, paths: channel.paths });
            }
        }
        self.routes
    }
}
