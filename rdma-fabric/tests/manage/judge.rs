//! Judges the model's state, with none of the manager's code.

use std::collections::{BTreeMap, BTreeSet};

use rdma_fabric::simulation::Network;
use rdma_wire::mad::smp::PortInfo;

pub type End = (usize, u8);
/// By source and destination node, the ports by which a packet leaves.
pub type Paths = BTreeMap<(usize, usize), Vec<End>>;

pub fn hosts(network: &Network) -> Vec<usize> {
    (0..network.nodes.len()).filter(|&node| network.nodes[node].switch.is_none()).collect()
}

pub fn lids(network: &Network) -> Vec<u16> {
    (0..network.nodes.len()).map(|node| network.lid(node)).collect()
}

/// Both ends of each cable between two switches.
pub fn trunks(network: &Network) -> Vec<End> {
    let is_switch = |node: usize| network.nodes[node].switch.is_some();
    let ends = network.nodes.iter().enumerate().flat_map(|(node, it)| {
        (0..).zip(&it.ports).filter_map(move |(port, it)| Some(((node, port), it.peer?.0)))
    });
    ends.filter(|&((near, _), far)| is_switch(near) && is_switch(far) && near != far)
        .map(|it| it.0)
        .collect()
}

/// The nodes that cables join to this one.
pub fn connected(network: &Network, start: usize) -> BTreeSet<usize> {
    let (mut found, mut pending) = (BTreeSet::from([start]), vec![start]);
    while let Some(node) = pending.pop() {
        let peers = network.nodes[node].ports.iter().filter_map(|port| Some(port.peer?.0));
        pending.extend(peers.filter(|&peer| found.insert(peer)));
    }
    found
}

/// The paths that arrive, between all nodes, switches included.
pub fn paths(network: &Network) -> Paths {
    let all = 0..network.nodes.len();
    let pairs = all.clone().flat_map(|from| all.clone().map(move |to| (from, to)));
    let path = |(from, to)| {
        let (receiver, exits) = network.trace(from, network.lid(to))?;
        (receiver == to).then_some(((from, to), exits))
    };
    pairs.filter_map(path).collect()
}

pub fn has_credit_loop<'a>(paths: impl IntoIterator<Item = &'a Vec<End>>) -> bool {
    let turns = paths.into_iter().flat_map(|path| path.windows(2).map(|pair| (pair[0], pair[1])));
    let mut waits = BTreeSet::from_iter(turns);
    // Whatever waits for a port that itself waits for nothing can go on.
    loop {
        let (waiting, count) = (BTreeSet::from_iter(waits.iter().map(|it| it.0)), waits.len());
        waits.retain(|(_, onward)| waiting.contains(onward));
        if waits.len() == count {
            return count > 0;
        }
    }
}

/// Asserts that all nodes which are cabled to the first host are in service, and returns their paths.
#[track_caller]
pub fn assert_up(network: &Network) -> Paths {
    let (nodes, mut paths) = (connected(network, hosts(network)[0]), paths(network));
    paths.retain(|(from, to), _| nodes.contains(from) && nodes.contains(to));
    assert_eq!(paths.len(), nodes.len().pow(2), "some paths do not arrive");
    assert!(!has_credit_loop(paths.values()), "there is a credit loop");
    for port in nodes.iter().flat_map(|&node| &network.nodes[node].ports) {
        assert!(port.peer.is_none() || port.info.state == PortInfo::ACTIVE, "a link is not Active");
    }
    paths
}

/// The least and the most paths between hosts that any of these ports sends.
pub fn load(network: &Network, ports: impl IntoIterator<Item = End>) -> (usize, usize) {
    let (hosts, mut loads) =
        (hosts(network), BTreeMap::from_iter(ports.into_iter().map(|it| (it, 0))));
    for ((from, to), path) in paths(network) {
        if hosts.contains(&from) && hosts.contains(&to) {
            path.iter().for_each(|exit| _ = loads.entry(*exit).and_modify(|load| *load += 1));
        }
    }
    (*loads.values().min().unwrap(), *loads.values().max().unwrap())
}

/// Of the paths in `before`, those that are different in `after`.
pub fn moved(before: &Paths, after: &Paths) -> Vec<(usize, usize)> {
    before.iter().filter(|&(pair, path)| after.get(pair) != Some(path)).map(|it| *it.0).collect()
}
