//! The walk: breadth-first discovery of the subnet by directed-route SMPs, which needs no LIDs and
//! no subnet manager.
//!
//! A NodeInfo reply leads to queries for a new node's NodeDescription and PortInfo. A PortInfo
//! reply that shows a link with an unknown peer leads to a NodeInfo query one hop further.
//! rdma-core does the same in libibnetdisc/ibnetdisc.c (`recv_node_info`, `recv_port_info`).

use std::collections::{BTreeMap, HashMap};

use rdma::{Error, ErrorKind, PhysicalState, PortState, Result};
use rdma_wire::mad::smp::{MellanoxPortInfo, NodeDescription, NodeInfo, PortInfo, Route};

use super::query::{Queries, Reply};
use super::unanswered;
use crate::text::counted;
use crate::topology::MAX_NODES;
use crate::topology::link::{LinkMasks, Named};
use crate::{End, Finding, FindingKind, Guid, Node, NodeKind, Port, Topology};

/// Bounds the memory for queued queries.
const MAX_PORTS: usize = 1 << 20;
/// Mellanox's vendor ID in NodeInfo.
const MELLANOX: u32 = 0x0002c9;
/// QDR in PortInfo's LinkSpeedActive.
const QDR: u8 = 4;

/// What an outstanding query asks for.
pub(crate) enum WalkQuery {
    /// The NodeInfo of the node behind this port, or with `None` of the local node.
    NodeInfo(Option<End>, Route),
    /// The NodeDescription of this port's node.
    NodeDescription(End),
    PortInfo {
        end: End,
        route: Route,
        is_mellanox: bool,
    },
    /// Mellanox's extended PortInfo, which tells FDR10 from QDR.
    Fdr10(End),
}

/// Why the far end of a link is unknown.
#[derive(Clone, Copy)]
enum ProbeFailure {
    NoResponse,
    InvalidNodeInfo,
    TooManyHops,
    DuplicateGuid(Guid),
}

/// A walk in progress. It is over when all its queries have had their replies.
pub(crate) struct Walk {
    pub queries: Queries<WalkQuery>,
    nodes: HashMap<Guid, Node>,
    /// How many ports have been asked about.
    port_count: usize,
    /// Known once the local node has answered.
    local_port: Option<End>,
    fdr10: HashMap<End, MellanoxPortInfo>,
    /// By the port at the near end of the link.
    failed_probes: BTreeMap<End, ProbeFailure>,
    /// The number of unanswered queries, by adapter or router port, or by a switch's port 0.
    unanswered_counts: BTreeMap<End, u64>,
}

impl Walk {
    pub fn new(management_key: u64) -> Self {
        let mut queries = Queries::new(management_key);
        queries.get::<NodeInfo>(&Route::LOCAL, 0, WalkQuery::NodeInfo(None, Route::LOCAL));
        Self {
            queries,
            nodes: HashMap::new(),
            port_count: 0,
            local_port: None,
            fdr10: HashMap::new(),
            failed_probes: BTreeMap::new(),
            unanswered_counts: BTreeMap::new(),
        }
    }

    /// Whether a query crosses a link that is not Active, to a node that may well be starting up.
    pub fn probes_new_link(&self, query: &WalkQuery) -> bool {
        let WalkQuery::NodeInfo(Some(from), _) = query else { return false };
        let info = self.nodes[&from.node].port(from.port).and_then(|port| port.live.info.as_ref());
        info.is_some_and(|info| info.state < PortInfo::ACTIVE)
    }

    pub fn handle_reply(&mut self, query: WalkQuery, reply: &Reply) {
        // `finish` reports it.
        if self.is_too_large() {
            return self.queries.clear();
        }
        match query {
            WalkQuery::NodeInfo(from, route) => {
                let outcome = reply
                    .read()
                    .ok_or(ProbeFailure::NoResponse)
                    .and_then(|it| self.on_node_info(from, route, &it));
                if let (Some(from), Err(failure)) = (from, outcome) {
                    self.failed_probes.insert(from, failure);
                }
            }
            WalkQuery::NodeDescription(end) => match reply.read::<NodeDescription>() {
                Some(NodeDescription { text, .. }) => {
                    let name = text.split(|&byte| byte == 0).next().unwrap_or_default();
                    let node = self.node(end);
                    node.name = String::from_utf8_lossy(name).into();
                    node.description = Some(text);
                }
                None => self.count_unanswered(end),
            },
            WalkQuery::PortInfo { end, route, is_mellanox } => match reply.read() {
                Some(info) => self.on_port_info(end, route, is_mellanox, info),
                None => self.count_unanswered(end),
            },
            // Not every model has the attribute, so a missing answer is not a fault.
            WalkQuery::Fdr10(end) => self.fdr10.extend(reply.read().map(|info| (end, info))),
        }
    }

    fn is_too_large(&self) -> bool {
        self.nodes.len() > MAX_NODES || self.port_count > MAX_PORTS
    }

    fn node(&mut self, end: End) -> &mut Node {
        self.nodes.get_mut(&end.node).expect("steps are taken only at known nodes")
    }

    fn count_unanswered(&mut self, end: End) {
        let end_port = self.node(end).end_port(end.port);
        *self.unanswered_counts.entry(end_port).or_default() += 1;
    }

    /// Records the node that answered at the end of `route`, and the cable to it from the port
    /// `from`. Queues the queries for a node or port that is new.
    fn on_node_info(
        &mut self,
        from: Option<End>,
        route: Route,
        info: &NodeInfo,
    ) -> Result<(), ProbeFailure> {
        let kind = match info.node_type {
            1 => NodeKind::Adapter,
            2 => NodeKind::Switch,
            3 => NodeKind::Router,
            _ => return Err(ProbeFailure::InvalidNodeInfo),
        };
        let (guid, is_switch) = (Guid(info.node_guid), kind == NodeKind::Switch);
        // Only the local node, if it is a switch, can be entered by port 0.
        let lowest_port = u8::from(from.is_some() || !is_switch);
        if !(lowest_port..=info.port_count).contains(&info.local_port) {
            return Err(ProbeFailure::InvalidNodeInfo);
        }
        let here = End { node: guid, port: info.local_port };
        // If the reply contradicts what is known about its GUID, two nodes share that GUID.
        let leads_elsewhere = |end: End, than: End| {
            let port = self.nodes.get(&end.node).and_then(|node| node.port(end.port));
            port.and_then(|port| port.peer).is_some_and(|peer| peer != than)
        };
        let known = self.nodes.get(&guid).map(|node| (node.kind, node.port_count));
        if known.is_some_and(|known| known != (kind, info.port_count))
            || from.is_some_and(|from| leads_elsewhere(here, from))
        {
            return Err(ProbeFailure::DuplicateGuid(guid));
        }
        if let Some(from) = from.filter(|&from| leads_elsewhere(from, here)) {
            return Err(ProbeFailure::DuplicateGuid(from.node));
        }

        let node = self.nodes.entry(guid).or_insert_with(|| {
            self.queries.get::<NodeDescription>(&route, 0, WalkQuery::NodeDescription(here));
            let mut node = Node::new(guid, kind, info.port_count);
            node.set_device_id(Some(info.device_id));
            node
        });
        // A switch answers for all its ports. An adapter or router is asked only about the port
        // that the query came in by.
        let numbers = if is_switch { 0..=info.port_count } else { here.port..=here.port };
        let addressed = node.port_mut(*numbers.start());
        if addressed.live.route.is_none() {
            (addressed.guid, addressed.live.route) = (Some(Guid(info.port_guid)), Some(route));
            addressed.live.node_info = Some(info.clone());
            self.port_count += numbers.len();
            for port in numbers {
                let (end, is_mellanox) = (node.end(port), info.vendor_id == MELLANOX);
                self.queries.get::<PortInfo>(
                    &route,
                    port.into(),
                    WalkQuery::PortInfo { end, route, is_mellanox },
                );
            }
        }
        match from {
            Some(from) => {
                node.port_mut(here.port).peer = Some(from);
                self.node(from).port_mut(from.port).peer = Some(here);
            }
            None => self.local_port = Some(if is_switch { node.end(0) } else { here }),
        }
        Ok(())
    }

    /// Records a port's PortInfo, and probes the far end of its link if that is still unknown.
    fn on_port_info(&mut self, end: End, route: Route, is_mellanox: bool, info: PortInfo) {
        let has_link = end.port != 0
            && PhysicalState::from_code(info.physical_state) == Some(PhysicalState::LinkUp);
        // PortInfo reports an FDR10 link as QDR.
        if has_link && is_mellanox && info.speed_active == QDR && info.speed_ext_active == 0 {
            self.queries.get::<MellanoxPortInfo>(&route, end.port.into(), WalkQuery::Fdr10(end));
        }
        let port = self.node(end).port_mut(end.port);
        port.live.info = Some(info);
        // Of an adapter's ports, only the one that we start from has no peer yet.
        if has_link && port.peer.is_none() {
            match route.then(end.port) {
                Some(route) => {
                    self.queries.get::<NodeInfo>(&route, 0, WalkQuery::NodeInfo(Some(end), route))
                }
                None => _ = self.failed_probes.insert(end, ProbeFailure::TooManyHops),
            }
        }
    }

    /// Builds the topology, with a finding for each failed probe and each node that left queries
    /// unanswered. Returns it with the local port.
    pub fn finish(mut self) -> Result<(Topology, End)> {
        if self.is_too_large() {
            let message =
                format!("the subnet claims to have over {MAX_NODES} nodes or {MAX_PORTS} ports");
            return Err(Error::new(ErrorKind::Protocol, message));
        }
        let local_port = self.local_port.ok_or_else(|| {
            let message = "the local port does not answer subnet management packets; it may want \
                           an M_Key, or be a virtual function";
            Error::new(ErrorKind::Unreachable, message)
        })?;
        self.nodes.values_mut().for_each(|node| decode_ports(node, &self.fdr10));
        let mut topology = Topology::new(self.nodes.into_values().collect());
        let failed_probes =
            self.failed_probes.into_iter().filter_map(|(end, it)| it.finding(&topology, end));
        let unanswered_counts = self.unanswered_counts.into_iter().map(|(end, count)| {
            unanswered(&topology, end, &counted(count, "answer")).counting(count)
        });
        topology.findings = failed_probes.chain(unanswered_counts).collect();
        Ok((topology, local_port))
    }
}

/// Fills in each port's state, LID and rates from its raw PortInfo. This runs after the walk,
/// because the capabilities of a switch's port 0 say which speed fields of its other ports are
/// valid.
fn decode_ports(node: &mut Node, fdr10: &HashMap<End, MellanoxPortInfo>) {
    for index in 0..node.ports.len() {
        let end = node.end(node.ports[index].number);
        let owner = node.addressed_port(end.port).and_then(|port| port.live.info.as_ref());
        let has = |capability| owner.is_some_and(|info| info.capabilities & capability != 0);
        let has_second = has(PortInfo::HAS_CAPABILITIES2)
            && owner.is_some_and(|info| info.capabilities2 & PortInfo::HAS_EXTENDED_SPEEDS2 != 0);
        let (first, second) = (u8::from(has(PortInfo::HAS_EXTENDED_SPEEDS)), u8::from(has_second));
        let masks = |widths, basic, fdr10, extended: u8, extended2: u8| {
            LinkMasks::new(widths, basic, fdr10, extended * first, extended2 * second)
        };
        let knows_capabilities = owner.is_some();

        let port = &mut node.ports[index];
        let Some(it) = &port.live.info else { continue };
        let vendor = fdr10.get(&end).cloned().unwrap_or_default();
        port.state = PortState::from_code(it.state);
        port.physical_state = PhysicalState::from_code(it.physical_state);
        if port.guid.is_some() {
            (port.lid, port.lmc) = (Port::assigned(it.lid), it.lmc);
        }
        if end.port != 0 && knows_capabilities && port.physical_state == Some(PhysicalState::LinkUp)
        {
            port.rate = masks(
                it.width_active,
                it.speed_active,
                vendor.fdr10_active,
                it.speed_ext_active,
                it.speed_ext2_active,
            )
            .best();
            port.live.supported = masks(
                it.width_supported,
                it.speed_supported,
                vendor.fdr10_supported,
                it.speed_ext_supported,
                it.speed_ext2_supported,
            );
            port.live.enabled = masks(
                it.width_enabled,
                it.speed_enabled,
                vendor.fdr10_enabled,
                it.speed_ext_enabled,
                it.speed_ext2_enabled,
            );
        }
    }
}

impl ProbeFailure {
    /// The finding for a failed probe through the port `end`, unless the far end was found anyway.
    fn finding(self, topology: &Topology, end: End) -> Option<Finding> {
        let behind = format!("the node behind {}", topology.name_port(end));
        let (kind, message, advice) = match self {
            Self::DuplicateGuid(guid) => (
                FindingKind::DuplicateGuid,
                format!(
                    "two nodes have the GUID {guid}, of {}; the second was met at {}",
                    topology[guid],
                    topology.name_port(end)
                ),
                "Give one of them its own GUID. A cable that moves during the walk looks the same.",
            ),
            // The walk has crossed this link in the other direction.
            _ if topology[end].peer.is_some() => return None,
            Self::NoResponse => (
                FindingKind::Unanswered,
                format!("{behind} does not answer, although the link is up"),
                "Check that its driver or firmware runs, the cable, and whether it wants an M_Key.",
            ),
            Self::InvalidNodeInfo => (
                FindingKind::Unanswered,
                format!("{behind} claims a kind or a port that cannot be"),
                "Check its firmware.",
            ),
            Self::TooManyHops => (
                FindingKind::Unanswered,
                format!("{behind} is more than 63 hops away"),
                "Walk the subnet from a port nearer its middle.",
            ),
        };
        Some(Finding::critical(kind, message, advice).at([end]))
    }
}
