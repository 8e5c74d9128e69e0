//! The switches, the links between them and the LIDs to route, in the form that routing works on. A
//! switch is its index in the topology.

use crate::{End, Topology};

/// One direction of a cable between two switches.
#[derive(Clone, Copy)]
pub struct Link {
    /// Its place among [`Graph::links`].
    pub id: usize,
    pub from: usize,
    pub to: usize,
    pub from_port: u8,
    pub to_port: u8,
}

impl Link {
    pub fn start(&self, topology: &Topology) -> End {
        topology.nodes()[self.from].end(self.from_port)
    }
}

pub struct Graph {
    /// Each switch's links, in the order of their ports.
    pub exits: Vec<Vec<Link>>,
    /// By switch and port.
    by_port: Vec<Vec<Option<Link>>>,
    /// How many host ports each switch has.
    pub hosts: Vec<u64>,
}

impl Graph {
    pub fn new(topology: &Topology) -> Self {
        let mut graph = Self { exits: Vec::new(), by_port: Vec::new(), hosts: Vec::new() };
        let mut ids = 0..;
        for (from, switch) in topology.switches().iter().enumerate() {
            let (mut by_port, mut hosts) = (vec![None; usize::from(switch.port_count) + 1], 0);
            for port in &switch.ports {
                let Some(peer) = port.peer else { continue };
                let (to, far) = (topology.position(peer.node), &topology[peer.node]);
                hosts += u64::from(far.is_host());
                // A cable back into the same switch leads nowhere.
                if far.is_switch() && to != from {
                    let (from_port, to_port) = (port.number, peer.port);
                    by_port[usize::from(from_port)] =
                        ids.next().map(|id| Link { id, from, to, from_port, to_port });
                }
            }
            graph.exits.push(by_port.iter().flatten().copied().collect());
            graph.by_port.push(by_port);
            graph.hosts.push(hosts);
        }
        graph
    }

    pub fn switch_count(&self) -> usize {
        self.exits.len()
    }

    pub fn links(&self) -> impl Iterator<Item = &Link> {
        self.exits.iter().flatten()
    }

    /// The link that leaves a switch by this port.
    pub fn link(&self, switch: usize, port: u8) -> Option<&Link> {
        self.by_port[switch].get(usize::from(port))?.as_ref()
    }
}

/// A LID, and the last hop to it.
pub struct Destination {
    pub lid: u16,
    pub switch: usize,
    pub port: u8,
    /// Only the routes between hosts count as load.
    pub is_host: bool,
}

impl Destination {
    /// The hosts come first. Those of one switch follow one another, and so get different links.
    pub fn all(topology: &Topology) -> Vec<Self> {
        let mut all = Vec::new();
        for (end, port) in topology.end_ports() {
            let Some(last_hop) = topology.last_hop(end) else { continue };
            let (switch, is_host) =
                (topology.position(last_hop.node), topology[end.node].is_host());
            let lids = port.lids().into_iter().flatten();
            all.extend(lids.map(|lid| Self { lid, switch, port: last_hop.port, is_host }));
        }
        all.sort_by_key(|it| (!it.is_host, it.switch, it.port));
        all
    }
}
