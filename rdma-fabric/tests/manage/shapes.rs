//! Subnets to test on. The cables are plugged in a random order, so that no result rests on how the
//! ports are numbered.

use fastrand::Rng;
use rdma_fabric::simulation::Network;

/// `hosts` has the switch of each host.
fn build(switches: usize, mut cables: Vec<(usize, usize)>, hosts: &[usize], seed: u64) -> Network {
    let (mut network, mut dice) = (Network::default(), Rng::with_seed(seed));
    cables.extend((switches..).zip(hosts.iter().copied()));
    for switch in 0..switches {
        let ends = cables.iter().flat_map(|&(a, b)| [a, b]).filter(|&end| end == switch);
        network.add_switch(ends.count() as u8 + 2);
    }
    hosts.iter().for_each(|_| _ = network.add_host());
    dice.shuffle(&mut cables);
    cables.into_iter().for_each(|(a, b)| _ = network.join(a, b));
    network
}

fn each_on(switches: usize, hosts: usize) -> Vec<usize> {
    (0..switches * hosts).map(|host| host / hosts).collect()
}

/// The leaves are the first nodes, and the spines the next.
pub fn fat_tree(leaves: usize, spines: usize, hosts: usize) -> Network {
    let cables =
        (0..leaves).flat_map(|leaf| (leaves..leaves + spines).map(move |spine| (leaf, spine)));
    build(leaves + spines, cables.collect(), &each_on(leaves, hosts), 1)
}

/// Three tiers of switches with 2 × `half` ports, with no oversubscription.
pub fn pods(half: usize, seed: u64) -> Network {
    let leaves = 2 * half * half;
    let mut cables = Vec::new();
    for (index, way) in (0..leaves).flat_map(|index| (0..half).map(move |way| (index, way))) {
        cables.push((index, leaves + index / half * half + way));
        cables.push((leaves + index, 2 * leaves + index % half * half + way));
    }
    build(2 * leaves + half * half, cables, &each_on(leaves, half), seed)
}

/// With one row, it is a ring.
pub fn torus(rows: usize, columns: usize) -> Network {
    let count = rows * columns;
    let right = (0..count).map(|it| (it, it / columns * columns + (it + 1) % columns));
    let below = (0..count).filter(|_| rows > 1).map(|it| (it, (it + columns) % count));
    build(count, right.chain(below).collect(), &each_on(count, 1), 1)
}

/// Connected, with parallel cables, loopback cables and switches without hosts.
pub fn irregular(seed: u64) -> Network {
    let mut dice = Rng::with_seed(seed);
    let switches = dice.usize(1..14);
    let mut cables = Vec::from_iter((1..switches).map(|switch| (switch, dice.usize(..switch))));
    cables.extend((0..switches).map(|_| (dice.usize(..switches), dice.usize(..switches))));
    let hosts = Vec::from_iter((0..switches + 2).map(|_| dice.usize(..switches)));
    build(switches, cables, &hosts, seed)
}
