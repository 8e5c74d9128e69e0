//! [`Topology`]: the nodes and cables of a subnet, and everything that needs no live fabric.
//!
//! `node` and `link` define the data. `json` reads and writes this crate's snapshots, and `read`
//! parses those of other tools. `diff` compares two topologies, `tiers` recognizes a fat tree,
//! `dot` and `svg` draw, and `locate` finds the port that a user names.

mod diff;
mod dot;
mod json;
pub(crate) mod link;
mod locate;
mod node;
mod read;
mod svg;
mod tiers;

use std::collections::HashMap;
use std::ops::Index;

use rdma::{Error, ErrorKind, Result};
use rdma_wire::mad::smp::Route;

pub use link::Rate;
pub use node::{End, Guid, Node, NodeKind, Port};
pub use tiers::Tier;

use crate::Finding;
use crate::text::{clean_name, counted, natural_order};

/// Bounds the memory for a walk or a snapshot. A subnet has only 49,151 unicast LIDs.
pub(crate) const MAX_NODES: usize = 65_536;

/// The nodes of a subnet, and the cables between them.
///
/// Index it by a node's [`Guid`] or a port's [`End`]. Indexing panics if the topology has no such
/// node or port.
///
/// ```
/// use rdma_fabric::{FindingKind, Topology};
///
/// // As `ibnetdiscover` prints it.
/// let text = r#"
/// Switch 36 "S-0000000000200000"  # "leaf1" base port 0 lid 2 lmc 0
/// [1] "H-0000000000100000"[1](100001)  # "node1" lid 1 4xEDR
///
/// Ca 1 "H-0000000000100000"  # "node1"
/// [1](100001) "S-0000000000200000"[1]  # lid 1 lmc 0 "leaf1" lid 2 4xEDR
/// "#;
/// let planned = Topology::parse(text)?;
/// assert_eq!(planned.summary(), "1 switch, 1 adapter, 1 cable");
/// let (_, host) = planned.cables().next().unwrap();
/// assert_eq!((planned[host.node].name.as_str(), planned[host].lid), ("node1", Some(1)));
///
/// let degraded = Topology::parse(&text.replace("4xEDR", "1xEDR"))?;
/// assert_eq!(degraded.changes_since(&planned)[0].kind, FindingKind::ChangedRate);
/// # Ok::<(), rdma::Error>(())
/// ```
#[derive(Clone, Debug)]
#[doc(alias = "ibnd_fabric_t")]
pub struct Topology {
    nodes: Vec<Node>,
    /// Each node's index in `nodes`.
    positions: HashMap<Guid, usize>,
    pub(crate) findings: Vec<Finding>,
}

impl Topology {
    /// Sanitizes the names and sorts the nodes. The caller ensures that GUIDs are unique, and that
    /// both ends of each cable agree; `checked` verifies that for untrusted input.
    pub(crate) fn new(mut nodes: Vec<Node>) -> Self {
        for node in &mut nodes {
            node.name = clean_name(&node.name);
        }
        let mut name_counts = HashMap::<String, usize>::with_capacity(nodes.len());
        for node in &nodes {
            *name_counts.entry(node.name.clone()).or_default() += 1;
        }
        for node in &mut nodes {
            node.has_unique_name = name_counts[&node.name] == 1;
        }
        nodes.sort_unstable_by(|a, b| {
            (a.kind, a.is_aggregation_node())
                .cmp(&(b.kind, b.is_aggregation_node()))
                .then_with(|| natural_order(&a.name, &b.name))
                .then(a.guid.cmp(&b.guid))
        });
        let positions = nodes.iter().enumerate().map(|(index, node)| (node.guid, index)).collect();
        Self { nodes, positions, findings: Vec::new() }
    }

    /// Reads a snapshot: what [`to_json`](Self::to_json), `ibnetdiscover` (also with `-p`),
    /// ibdiagnet (`.ibnetdiscover` or `.lst`) or ibsim wrote. Lines of a terminal's log that cannot
    /// be a node or a cable are skipped.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::InvalidInput`], with the place and the cause in its message, if the text has
    /// none of these formats or a later version of the JSON format, is cut short, or contradicts
    /// itself.
    pub fn parse(text: &str) -> Result<Self> {
        let text = text.trim_start_matches('\u{feff}');
        // The lines of a `.lst` start with a brace too, and so do some prompts.
        let inside = text.trim_start().strip_prefix('{').map(str::trim_start);
        let is_json = inside.is_some_and(|it| !it.starts_with(char::is_alphabetic));
        let nodes = if is_json { json::parse(text) } else { read::parse(text) };
        nodes.and_then(Self::checked).map_err(|cause| Error::new(ErrorKind::InvalidInput, cause))
    }

    /// Builds a topology from a file's nodes, or says how they are inconsistent.
    fn checked(mut nodes: Vec<Node>) -> Result<Self, String> {
        if !(1..=MAX_NODES).contains(&nodes.len()) {
            return Err(format!("it has {} nodes, and may have 1 to {MAX_NODES}", nodes.len()));
        }
        nodes.iter_mut().for_each(|node| node.ports.sort_by_key(|port| port.number));
        let topology = Self::new(nodes);
        for (index, node) in topology.nodes.iter().enumerate() {
            if topology.positions[&node.guid] != index {
                return Err(format!("node {} is listed twice", node.guid));
            }
            if let Some(pair) = node.ports.windows(2).find(|pair| pair[0].number == pair[1].number)
            {
                return Err(format!("{node} port {} is listed twice", pair[0].number));
            }
            for port in &node.ports {
                let checked = topology.check_port(node, port);
                checked.map_err(|fault| format!("{node} port {} {fault}", port.number))?;
            }
        }
        Ok(topology)
    }

    /// Checks a port's fields, and that its cable's far end leads back to it. The error continues a
    /// sentence that names the port.
    fn check_port(&self, node: &Node, port: &Port) -> Result<(), String> {
        let is_internal = node.is_switch() && port.peer.is_none();
        if port.number > node.port_count || port.number == 0 && !is_internal {
            return Err(format!("cannot be, on a node with {}", counted(node.port_count, "port")));
        }
        if port.lmc > 7 || port.rate.is_some_and(|rate| !rate.is_valid()) {
            return Err("has an LMC above 7, or a width that is not 1, 2, 4, 8 or 12".into());
        }
        let Some(peer) = port.peer else { return Ok(()) };
        let Some(other) = self.node(peer.node) else {
            return Err(format!(
                "leads to {}, which is not listed; is the file cut short?",
                peer.node
            ));
        };
        if self.port(peer).and_then(|port| port.peer) != Some(node.end(port.number)) {
            return Err(format!("leads to {other} port {}, which does not lead back", peer.port));
        }
        Ok(())
    }

    /// The switches, routers and adapters, each kind in the order of their names, and then the
    /// aggregation nodes.
    #[doc(alias = "ibnodes", alias = "ibhosts", alias = "ibswitches")]
    pub fn nodes(&self) -> &[Node] {
        &self.nodes
    }

    /// The node with this GUID.
    pub fn node(&self, guid: Guid) -> Option<&Node> {
        self.positions.get(&guid).map(|&index| &self.nodes[index])
    }

    /// The two ends of each cable, once, with a switch first if there is one.
    #[doc(alias = "iblinkinfo")]
    pub fn cables(&self) -> impl Iterator<Item = (End, End)> {
        let order = |end: End| (self.position(end.node), end.port);
        let both_ways = self.ports().filter_map(|(end, port)| Some((end, port.peer?)));
        both_ways.filter(move |&(near, far)| order(near) <= order(far))
    }

    /// The faults that the walk met, such as nodes that did not answer. A parsed snapshot has none.
    pub fn findings(&self) -> &[Finding] {
        &self.findings
    }

    /// A one-line count, such as `54 switches, 648 adapters, 1296 cables`. Aggregation nodes are
    /// counted separately, and their links, which are inside a switch, are not counted.
    pub fn summary(&self) -> String {
        let kinds = self.nodes.chunk_by(|a, b| a.role() == b.role());
        let counts = kinds.map(|nodes| counted(nodes.len(), nodes[0].role()) + ", ");
        counts.chain([counted(self.physical_cables().count(), "cable")]).collect()
    }

    /// The physical cables: all but the links to aggregation nodes.
    fn physical_cables(&self) -> impl Iterator<Item = (End, End)> {
        self.cables().filter(|(_, far)| !self[far.node].is_aggregation_node())
    }

    /// The commonest rate of the cables between switches, or of those to hosts.
    fn usual_rate(&self, between_switches: bool) -> Option<Rate> {
        let mut counts = HashMap::<Rate, usize>::new();
        for (near, far) in self.physical_cables() {
            if let Some(rate) =
                self[near].rate.filter(|_| self[far.node].is_switch() == between_switches)
            {
                *counts.entry(rate).or_default() += 1;
            }
        }
        counts
            .into_iter()
            .max_by_key(|&(rate, count)| (count, rate.gbps() as u64, rate.lanes))
            .map(|it| it.0)
    }

    /// The switches. They are a prefix of `nodes`, so a switch has the same index in both.
    pub(crate) fn switches(&self) -> &[Node] {
        &self.nodes[..self.nodes.partition_point(Node::is_switch)]
    }

    /// The node's index in `nodes`. Panics if there is no such node.
    pub(crate) fn position(&self, node: Guid) -> usize {
        self.positions[&node]
    }

    pub(crate) fn port(&self, end: End) -> Option<&Port> {
        self.node(end.node)?.port(end.port)
    }

    /// Panics if there is no such node.
    pub(crate) fn port_mut(&mut self, end: End) -> &mut Port {
        self.nodes[self.positions[&end.node]].port_mut(end.port)
    }

    /// The ports that can have a LID: each switch's port 0, and all ports of other nodes.
    pub(crate) fn end_ports(&self) -> impl Iterator<Item = (End, &Port)> {
        self.ports().filter(|(end, _)| end.port == 0 || !self[end.node].is_switch())
    }

    /// Whether an end port leads anywhere. A switch's port 0 always does, to the switch.
    pub(crate) fn has_link(&self, end: End) -> bool {
        end.port == 0 || self[end].peer.is_some()
    }

    /// The far end of a port's cable, if that joins two switches.
    pub(crate) fn trunk_peer(&self, end: End) -> Option<End> {
        let peer = self.port(end)?.peer?;
        (self[end.node].is_switch() && self[peer.node].is_switch()).then_some(peer)
    }

    /// The switch port by which packets leave for an end port. For a switch that is its port 0.
    pub(crate) fn last_hop(&self, end: End) -> Option<End> {
        let hop = if end.port == 0 { end } else { self.port(end)?.peer? };
        self[hop.node].is_switch().then_some(hop)
    }

    /// The directed route on which a walk reached the port, or for a switch its port 0.
    pub(crate) fn route_to(&self, end: End) -> Option<Route> {
        self.node(end.node)?.addressed_port(end.port)?.live.route
    }

    pub(crate) fn ports(&self) -> impl Iterator<Item = (End, &Port)> {
        self.nodes
            .iter()
            .flat_map(|node| node.ports.iter().map(|port| (node.end(port.number), port)))
    }

    /// The index of the node at the far end of each of `node`'s cables.
    pub(crate) fn neighbours(&self, node: &Node) -> impl Iterator<Item = usize> {
        node.ports.iter().filter_map(|port| Some(self.position(port.peer?.node)))
    }

    /// `end`, and then the other end of its cable if it has one.
    pub(crate) fn both_ends(&self, end: End) -> impl Iterator<Item = End> + use<> {
        [end].into_iter().chain(self.port(end).and_then(|port| port.peer))
    }

    /// A port's name for messages, such as `leaf1 port 3`.
    pub(crate) fn name_port(&self, end: End) -> String {
        match end.port {
            0 => self[end.node].to_string(),
            port => format!("{} port {port}", self[end.node]),
        }
    }

    /// A cable's name for messages, such as `leaf1 port 3 <-> node7 port 1`. Without a cable, only
    /// the port's name.
    pub(crate) fn name_cable(&self, end: End) -> String {
        Vec::from_iter(self.both_ends(end).map(|end| self.name_port(end))).join(" <-> ")
    }
}

impl Index<Guid> for Topology {
    type Output = Node;

    fn index(&self, node: Guid) -> &Node {
        &self.nodes[self.position(node)]
    }
}

impl Index<End> for Topology {
    type Output = Port;

    fn index(&self, end: End) -> &Port {
        self.port(end).expect("the port is of this topology")
    }
}
