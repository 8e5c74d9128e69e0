//! The nodes and cables of the model, and where its switches send a packet. A node is its index, and
//! a host has one port.

use std::collections::HashMap;

use rdma_wire::mad::smp::{MulticastBlock, PartitionBlock, PortInfo, Route, SwitchInfo};

/// A node and one of its ports.
type End = (usize, u8);

const TABLE_SIZE: u16 = 4096;
const POLLING: u8 = 2;
const LINK_UP: u8 = 5;

#[derive(Clone)]
pub struct Port {
    pub peer: Option<End>,
    pub info: PortInfo,
    pub keys: PartitionBlock,
    /// How often the host has been told to join its groups again.
    pub reregistrations: u32,
    pub refuses_to_arm: bool,
}

impl Port {
    /// A 4xQDR port as it is after power-on.
    fn new() -> Self {
        let mut info = PortInfo::default();
        (info.state, info.physical_state) = (PortInfo::DOWN, POLLING);
        (info.width_active, info.speed_active) = (2, 4);
        (info.neighbor_mtu, info.mtu_capacity, info.operational_lanes, info.lane_capacity) =
            (1, 5, 1, 4);
        info.capabilities = PortInfo::HAS_CLIENT_REREGISTER | PortInfo::HAS_MULTICAST_TOP;
        let keys = PartitionBlock::default();
        Self { peer: None, info, keys, reregistrations: 0, refuses_to_arm: false }
    }
}

#[derive(Clone)]
pub struct Switch {
    pub info: SwitchInfo,
    pub table: Vec<u8>,
    /// By attribute modifier.
    pub multicast: HashMap<u32, MulticastBlock>,
}

impl Switch {
    fn new() -> Self {
        let mut info = SwitchInfo::default();
        (info.linear_capacity, info.multicast_capacity) = (TABLE_SIZE, 512);
        // The entries above the top may hold anything.
        Self { info, table: vec![1; TABLE_SIZE.into()], multicast: HashMap::new() }
    }
}

#[derive(Clone)]
pub struct Node {
    pub guid: u64,
    /// By number. A host's port 0 is unused.
    pub ports: Vec<Port>,
    pub switch: Option<Switch>,
    /// It forwards packets, but answers none.
    pub is_silent: bool,
}

#[derive(Clone, Default)]
pub struct Network {
    pub nodes: Vec<Node>,
    /// The node and the attribute of each Set so far.
    pub writes: Vec<(usize, u16)>,
    /// The switches that have a trap to send.
    pub traps: Vec<usize>,
}

impl Network {
    pub fn add_switch(&mut self, port_count: u8) -> usize {
        let switch = self.add(port_count, Some(Switch::new()));
        self.restart(switch);
        switch
    }

    pub fn add_host(&mut self) -> usize {
        self.add(1, None)
    }

    fn add(&mut self, port_count: u8, switch: Option<Switch>) -> usize {
        let (guid, ports) =
            (16 * (self.nodes.len() as u64 + 1), vec![Port::new(); usize::from(port_count) + 1]);
        self.nodes.push(Node { guid, ports, switch, is_silent: false });
        self.nodes.len() - 1
    }

    pub fn port(&mut self, (node, port): End) -> &mut Port {
        &mut self.nodes[node].ports[usize::from(port)]
    }

    /// The number of the port that has the node's LID.
    fn own_port(&self, node: usize) -> u8 {
        self.nodes[node].switch.is_none().into()
    }

    pub fn end_port(&mut self, node: usize) -> &mut Port {
        self.port((node, self.own_port(node)))
    }

    pub fn port_guid(&self, node: usize) -> u64 {
        self.nodes[node].guid + u64::from(self.own_port(node))
    }

    pub fn lid(&self, node: usize) -> u16 {
        self.nodes[node].ports[usize::from(self.own_port(node))].info.lid
    }

    /// Cables the first free ports of two nodes together, and returns them.
    pub fn join(&mut self, one: usize, other: usize) -> [End; 2] {
        let free = |node: usize, after: u8| {
            let ports = &self.nodes[node].ports;
            (after + 1..)
                .find(|&port| ports[usize::from(port)].peer.is_none())
                .map(|port| (node, port))
        };
        let near = free(one, 0).expect("a free port");
        let cable =
            [near, free(other, if one == other { near.1 } else { 0 }).expect("a free port")];
        self.plug(cable);
        cable
    }

    pub fn plug(&mut self, [near, far]: [End; 2]) {
        self.set_link(near, Some(far));
        self.set_link(far, Some(near));
    }

    /// Pulls a port's cable, and returns its ends.
    pub fn pull(&mut self, near: End) -> Option<[End; 2]> {
        let cable = [near, self.port(near).peer?];
        cable.into_iter().for_each(|end| self.set_link(end, None));
        Some(cable)
    }

    fn set_link(&mut self, end: End, peer: Option<End>) {
        let port = self.port(end);
        port.peer = peer;
        (port.info.state, port.info.physical_state) =
            if peer.is_some() { (PortInfo::INIT, LINK_UP) } else { (PortInfo::DOWN, POLLING) };
        if let Some(switch) = &mut self.nodes[end.0].switch {
            switch.info.port_state_changed = true;
            self.traps.push(end.0);
        }
    }

    /// Cuts a node's power for a moment: it forgets its settings, and its links come up anew.
    pub fn restart(&mut self, node: usize) {
        let ports = 0..self.nodes[node].ports.len() as u8;
        let cables = Vec::from_iter(ports.filter_map(|port| self.pull((node, port))));
        let Node { ports, switch, .. } = &mut self.nodes[node];
        ports.fill(Port::new());
        if let Some(switch) = switch {
            *switch = Switch::new();
            (ports[0].info.state, ports[0].info.physical_state) = (PortInfo::ACTIVE, LINK_UP);
        }
        cables.into_iter().for_each(|cable| self.plug(cable));
    }

    /// Where a directed route ends, and the port by which it comes in.
    pub fn follow(&self, from: usize, route: &Route) -> Option<End> {
        route.ports().iter().enumerate().try_fold(
            (from, self.own_port(from)),
            |(node, _), (hop, &port)| {
                let node =
                    Some(&self.nodes[node]).filter(|node| hop == 0 || node.switch.is_some())?;
                node.ports.get(usize::from(port))?.peer
            },
        )
    }

    /// The far end of an Active link.
    fn cross(&self, (node, port): End) -> Option<End> {
        let is_active = |(node, port): End| {
            self.nodes[node].ports[usize::from(port)].info.state == PortInfo::ACTIVE
        };
        let peer = self.nodes[node].ports.get(usize::from(port))?.peer?;
        (is_active((node, port)) && is_active(peer)).then_some(peer)
    }

    /// The node that receives a packet for a LID, if it has that LID, and the ports by which the packet
    /// leaves each node on its way.
    pub fn trace(&self, mut node: usize, lid: u16) -> Option<(usize, Vec<End>)> {
        let mut exits = Vec::new();
        while exits.len() < self.nodes.len() {
            let own = &self.nodes[node].ports[usize::from(self.own_port(node))].info;
            let has_lid = lid != 0 && lid >> own.lmc == own.lid >> own.lmc;
            let port = match &self.nodes[node].switch {
                Some(switch) => {
                    *switch.table[..=switch.info.linear_top.into()].get(usize::from(lid))?
                }
                None => u8::from(exits.is_empty() && !has_lid),
            };
            if port == 0 {
                return has_lid.then_some((node, exits));
            }
            exits.push((node, port));
            (node, _) = self.cross((node, port))?;
        }
        None
    }

    /// The hosts that get a host's multicast packet, once for each copy, in order.
    pub fn flood(&self, from: usize, lid: u16) -> Vec<usize> {
        let (mut receivers, mut pending) = (Vec::new(), Vec::from_iter(self.cross((from, 1))));
        let index = u32::from(lid - 0xc000);
        for _ in 0..self.nodes.len() {
            let Some((node, entry)) = pending.pop() else { break };
            let Some(switch) = &self.nodes[node].switch else {
                receivers.push(node);
                continue;
            };
            let gets_copy = |&port: &u8| {
                let block = switch.multicast.get(&(u32::from(port / 16) << 28 | (index / 32)));
                let mask = block.map_or(0, |block| block.masks[index as usize % 32]);
                port != entry && mask >> (port % 16) & 1 == 1 && lid <= switch.info.multicast_top
            };
            let ports = (1..self.nodes[node].ports.len() as u8).filter(gets_copy);
            pending.extend(ports.filter_map(|port| self.cross((node, port))));
        }
        assert!(pending.is_empty(), "the packet goes in circles");
        receivers.sort_unstable();
        receivers
    }
}
