//! [`Survey`]: the subnet as it is. To a walk's topology it adds what only a manager needs: each
//! switch's SwitchInfo and forwarding table, and the P_Keys of the ports that are coming up.

use std::collections::{BTreeSet, HashMap};

use rdma::{Error, ErrorKind, PortState, Result};
use rdma_wire::mad::smp::{ForwardingBlock, PartitionBlock, SwitchInfo};

use super::reach::in_service;
use super::routing::{Table, entry};
use crate::fabric::query::{Queries, Reply};
use crate::fabric::routes::forwarding::NO_PORT;
use crate::fabric::unanswered;
use crate::{End, Finding, FindingKind, Guid, Topology};

/// The highest unicast LID.
pub const LAST_LID: u16 = 0xbfff;
/// Routing takes memory for each switch and LID, and time for each link and LID.
const MAX_SWITCHES: usize = 2048;
const MAX_END_PORTS: usize = 16_384;

pub fn check_size(topology: &Topology) -> Result<()> {
    let (switches, end_ports) = (topology.switches().len(), topology.end_ports().count());
    if switches > MAX_SWITCHES || end_ports > MAX_END_PORTS {
        let message = format!(
            "the subnet has {switches} switches and {end_ports} ports that need a LID, and this \
                 manager takes at most {MAX_SWITCHES} and {MAX_END_PORTS}; use OpenSM"
        );
        return Err(Error::new(ErrorKind::InvalidInput, message));
    }
    Ok(())
}

pub struct Switch {
    pub info: SwitchInfo,
    pub table: Table,
    /// Whether it is as this master left it, so that its table was not read.
    pub is_known: bool,
}

/// What a query asks for.
pub enum Reading {
    SwitchInfo(Guid),
    ForwardingBlock(Guid, usize),
    Partitions(End),
}

pub struct Survey {
    pub queries: Queries<Reading>,
    pub topology: Topology,
    /// The manager's own port.
    pub local: End,
    /// The switches that have answered.
    pub switches: HashMap<Guid, Switch>,
    /// The start of the P_Key table of each end port that is not up yet.
    pub partitions: HashMap<End, PartitionBlock>,
    pub findings: Vec<Finding>,
    is_snapshot: bool,
    known_tables: HashMap<Guid, Table>,
    /// The ports that have a finding for an unanswered query.
    silent: BTreeSet<End>,
}

impl Survey {
    /// Queues the queries for a walk's topology. A table among `known_tables` is trusted if its switch
    /// shows no sign of a restart or of another manager.
    pub fn new(
        topology: Topology,
        local: End,
        known_tables: HashMap<Guid, Table>,
        management_key: u64,
    ) -> Result<Self> {
        check_size(&topology)?;
        let mut queries = Queries::new(management_key);
        for (end, port) in topology.end_ports() {
            let Some(route) = port.live.route else { continue };
            if end.port == 0 {
                queries.get::<SwitchInfo>(&route, 0, Reading::SwitchInfo(end.node));
            }
            // A switch's port 0 may be Active from the start.
            if port.lid.is_none() || port.state == Some(PortState::Init) {
                queries.get::<PartitionBlock>(&route, 0, Reading::Partitions(end));
            }
        }
        Ok(Self {
            queries,
            topology,
            local,
            switches: HashMap::new(),
            partitions: HashMap::new(),
            findings: Vec::new(),
            is_snapshot: false,
            known_tables,
            silent: BTreeSet::new(),
        })
    }

    /// A saved topology, as if its switches had empty tables with room for every LID. The manager is
    /// taken to run on the node with the most cables, and on a switch if there is one.
    pub fn of_snapshot(mut topology: Topology) -> Result<Self> {
        for switch in Vec::from_iter(topology.switches().iter().map(|switch| switch.end(0))) {
            topology.port_mut(switch);
        }
        let cables = |&end: &End| match end.port {
            0 => (true, topology.neighbours(&topology[end.node]).count()),
            _ => (false, topology[end].peer.iter().count()),
        };
        let ends = Vec::from_iter(topology.end_ports().map(|(end, _)| end));
        let local = ends.into_iter().rev().max_by_key(cables);
        let local = local
            .ok_or_else(|| Error::new(ErrorKind::InvalidInput, "it has no switch and no cable"))?;
        let mut survey = Self::new(topology, local, HashMap::new(), 0)?;
        let mut info = SwitchInfo::default();
        info.linear_capacity = LAST_LID + 1;
        let empty = || Switch { info: info.clone(), table: Table::new(), is_known: false };
        survey.switches = survey.topology.switches().iter().map(|it| (it.guid, empty())).collect();
        survey.is_snapshot = true;
        Ok(survey)
    }

    pub fn handle_reply(&mut self, reading: Reading, reply: &Reply) {
        let (end, answered) = match reading {
            Reading::SwitchInfo(node) => {
                (End { node, port: 0 }, reply.read().map(|info| self.add_switch(node, info)))
            }
            Reading::ForwardingBlock(node, block) => {
                let stored = reply.read().zip(self.switches.get_mut(&node)).map(|(it, switch)| {
                    let ForwardingBlock { ports, .. } = it;
                    switch.table[64 * block..].iter_mut().zip(ports).for_each(|(to, it)| *to = it);
                });
                (End { node, port: 0 }, stored)
            }
            Reading::Partitions(end) => {
                (end, reply.read().map(|block| _ = self.partitions.insert(end, block)))
            }
        };
        if answered.is_none() && self.silent.insert(end) {
            self.findings.push(unanswered(&self.topology, end, "all of its tables"));
        }
    }

    fn add_switch(&mut self, node: Guid, info: SwitchInfo) {
        let port = &self.topology[End { node, port: 0 }];
        let (Some(route), Some(port_info)) = (port.live.route, &port.live.info) else { return };
        // Some switches start with a top that cannot be (`opensm/osm_sw_info_rcv.c` in OpenSM).
        let is_valid = info.linear_top < info.linear_capacity && info.linear_top <= LAST_LID;
        let top = if is_valid { info.linear_top } else { 0 };
        let len = usize::from(top) + 1;
        let is_ours = Some(port_info.manager_lid) == self.topology[self.local].lid;
        let known = self.known_tables.remove(&node).filter(|table| is_ours && table.len() == len);
        if known.is_none() && top > 0 {
            for block in 0..len.div_ceil(64) {
                let reading = Reading::ForwardingBlock(node, block);
                self.queries.get::<ForwardingBlock>(&route, block as u32, reading);
            }
        }
        let is_known = known.is_some();
        let table = known.unwrap_or_else(|| vec![NO_PORT; len]);
        self.switches.insert(node, Switch { info, table, is_known });
    }

    /// Sets aside each switch whose table is too small for the LIDs in service. Taking it in would mean
    /// giving those ports new ones.
    pub fn drop_small_switches(&mut self) {
        let ports = in_service(&self.topology, self.local).into_iter();
        let lids = ports.filter_map(|end| {
            self.topology[end].lids().filter(|it| self.delivers(end, *it.start()))
        });
        let highest = lids.map(|lids| *lids.end()).fold(1, u16::max);
        for switch in self.topology.switches().iter().filter(|it| it.guid != self.local.node) {
            let capacity = self.switches.get(&switch.guid).map(|it| it.info.linear_capacity);
            let Some(capacity) = capacity.filter(|&it| it <= highest) else { continue };
            self.switches.remove(&switch.guid);
            let message = format!(
                "{switch} can route only {capacity} LIDs, and the subnet needs LID {highest}"
            );
            let advice = "Replace the switch, or check its firmware.";
            self.findings
                .push(Finding::critical(FindingKind::LeftOut, message, advice).at([switch.end(0)]));
        }
    }

    /// Whether the last switch on the way to an end port sends it the packets for this LID.
    pub fn delivers(&self, end: End, lid: u16) -> bool {
        self.topology.last_hop(end).is_some_and(|it| entry(self.table(it.node), lid) == it.port)
    }

    /// The far end of a port's cable, if both ends have answered and have a link.
    pub fn peer(&self, end: End) -> Option<End> {
        let has_link = |end: End| {
            // No forwarding table can name port 255.
            end.port != NO_PORT
                && self.topology[end]
                    .state
                    .map_or(self.is_snapshot, |state| state != PortState::Down)
                && (!self.topology[end.node].is_switch() || self.switches.contains_key(&end.node))
        };
        self.topology[end].peer.filter(|&peer| has_link(end) && has_link(peer))
    }

    /// A switch's present forwarding table.
    pub fn table(&self, switch: Guid) -> &[u8] {
        self.switches.get(&switch).map_or(&[], |switch| &switch.table)
    }
}
