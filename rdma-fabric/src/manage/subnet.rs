//! [`Subnet`]: the subnet as the master means it to be, and the look-ups that hosts' requests need.

use std::collections::{BTreeMap, HashMap};

use super::ports;
use super::routing::{Router, Table, entry};
use super::survey::Survey;
use crate::{End, Topology};

/// The default subnet prefix. Every port also answers to it, whatever its own.
pub const LINK_LOCAL_PREFIX: u64 = 0xfe80 << 48;
/// The lowest multicast LID. They end below the permissive LID, 0xffff.
pub const FIRST_MULTICAST_LID: u16 = 0xc000;

/// What a link or a path can carry.
#[derive(Clone, Copy)]
pub struct Capacity {
    /// The code of the MTU.
    pub mtu: u8,
    /// The nominal rate. It is infinite inside a switch.
    pub gbps: f64,
}

impl Capacity {
    pub fn least(self, other: Self) -> Self {
        Self { mtu: self.mtu.min(other.mtu), gbps: self.gbps.min(other.gbps) }
    }
}

pub struct Subnet {
    /// The working part of the subnet, with the LIDs that the ports are to have.
    pub topology: Topology,
    pub manager_lid: u16,
    pub prefix: u64,
    pub router: Router,
    /// By the switch's index in the topology.
    pub tables: Vec<Table>,
    /// How many multicast LIDs every switch can route.
    pub multicast_capacity: u16,
    /// The code of the largest MTU that can cross the whole subnet. Of the hosts' links, only the
    /// manager's counts.
    pub common_mtu: u8,
    by_lid: BTreeMap<u16, End>,
    by_guid: HashMap<u64, End>,
}

impl Subnet {
    pub fn new(
        survey: &Survey,
        topology: Topology,
        prefix: u64,
        router: Router,
        tables: Vec<Table>,
    ) -> Self {
        let (mut by_lid, mut by_guid) = (BTreeMap::new(), HashMap::new());
        for (end, port) in topology.end_ports() {
            let Some(lids) = port.lids() else { continue };
            by_lid.extend(lids.map(|lid| (lid, end)));
            by_guid.extend(port.guid.map(|guid| (guid.0, end)));
        }
        let switches = topology.switches().iter().filter_map(|it| survey.switches.get(&it.guid));
        let capacities = switches.map(|switch| switch.info.multicast_capacity);
        let trunks = topology.cables().filter_map(|(end, _)| topology.trunk_peer(end));
        let mtus = trunks
            .chain([survey.local].into_iter().filter(|it| it.port != 0))
            .map(|end| ports::link_mtu(&topology, end));
        Self {
            manager_lid: topology[survey.local].lid.unwrap_or(0),
            multicast_capacity: capacities.fold(u16::MAX - FIRST_MULTICAST_LID, u16::min),
            common_mtu: mtus.fold(ports::LARGEST_MTU, u8::min),
            topology,
            prefix,
            router,
            tables,
            by_lid,
            by_guid,
        }
    }

    /// Each end port with its first LID, in the order of those.
    pub fn end_ports(&self) -> impl Iterator<Item = (End, u16)> {
        let all = self.by_lid.iter().map(|(&lid, &end)| (end, lid));
        all.filter(|&(end, lid)| self.topology[end].lid == Some(lid))
    }

    pub fn has_lid(&self, end: End) -> bool {
        self.topology.port(end).is_some_and(|port| port.lid.is_some())
    }

    pub fn port_with_lid(&self, lid: u16) -> Option<End> {
        self.by_lid.get(&lid).copied()
    }

    pub fn port_with_gid(&self, gid: [u8; 16]) -> Option<End> {
        let gid = u128::from_be_bytes(gid);
        let is_here = [self.prefix, LINK_LOCAL_PREFIX].contains(&((gid >> 64) as u64));
        self.by_guid.get(&(gid as u64)).copied().filter(|_| is_here)
    }

    pub fn gid(&self, end: End) -> [u8; 16] {
        let guid = self.topology[end].guid.map_or(0, |guid| guid.0);
        (u128::from(self.prefix) << 64 | u128::from(guid)).to_be_bytes()
    }

    pub fn link_capacity(&self, end: End) -> Capacity {
        let gbps = self.topology[end].rate.map_or(f64::INFINITY, |rate| rate.nominal_gbps());
        Capacity { mtu: ports::link_mtu(&self.topology, end), gbps }
    }

    /// The least capacity of the links on the way from an end port to a LID.
    pub fn path_capacity(&self, from: End, lid: u16) -> Option<Capacity> {
        let to = self.port_with_lid(lid)?;
        let (mut at, mut capacity) = (from, self.link_capacity(to).least(self.link_capacity(from)));
        for _ in 0..self.tables.len() + 2 {
            if let Some(table) = self.tables.get(self.topology.position(at.node)) {
                at.port = entry(table, lid);
            }
            if at == to {
                return Some(capacity);
            }
            let next = self.topology.port(at)?.peer?;
            (capacity, at) = (capacity.least(self.link_capacity(at)), next);
        }
        None
    }
}
