//! Faults of every kind at random, with three managers running. Once they stop, all must be well.

use std::time::Duration;

use fastrand::Rng;
use rdma_fabric::ManagerState;
use rdma_fabric::simulation::Simulation;

use crate::judge::{assert_up, hosts};
use crate::{INTERVAL, shapes};

fn storm(seed: u64) {
    let mut dice = Rng::with_seed(seed);
    let network = match seed % 3 {
        0 => shapes::fat_tree(4, 3, 2),
        _ => shapes::irregular(seed),
    };
    let (hosts, count) = (hosts(&network), network.nodes.len());
    let managers = [hosts[0], hosts[1], hosts[hosts.len() - 1]];
    let (mut simulation, mut pulled) = (Simulation::new(network, seed), Vec::new());
    simulation.loss = if dice.bool() { 0.05 } else { 0.0 };
    managers.into_iter().for_each(|node| simulation.start(node, dice.u8(..2)));

    for _ in 0..40 {
        let (node, manager) = (dice.usize(..count), managers[dice.usize(..3)]);
        let network = &mut simulation.network;
        let port = dice.u8(1..network.nodes[node].ports.len() as u8);
        match dice.u8(..9) {
            0 | 1 => pulled.extend(network.pull((node, port))),
            2 | 3 => pulled.pop().into_iter().for_each(|cable| network.plug(cable)),
            4 if !managers.contains(&node) => network.restart(node),
            5 => network.nodes[node].is_silent = dice.u8(..4) == 0,
            6 => network.end_port(node).info.lid = dice.u16(..20),
            7 => simulation.set_stopped(manager, dice.bool()),
            _ => {
                simulation.kill(manager);
                simulation.run(Duration::from_millis(dice.u64(..3000)));
                simulation.start(manager, dice.u8(..2));
            }
        }
        // The next fault comes in the middle of a sweep, between two, or after all has settled.
        simulation.run(Duration::from_micros([100, 3000, 500_000, 20_000_000][dice.usize(..4)]));
    }

    pulled.into_iter().for_each(|cable| simulation.network.plug(cable));
    simulation.network.nodes.iter_mut().for_each(|node| node.is_silent = false);
    managers.into_iter().for_each(|node| simulation.set_stopped(node, false));
    simulation.run(15 * INTERVAL);
    let is_master = |&node: &usize| simulation.state(node) == Some(ManagerState::Master);
    assert_eq!(managers.into_iter().filter(is_master).count(), 1, "seed {seed}");
    assert_up(&simulation.network);
    simulation.network.writes.clear();
    simulation.run(3 * INTERVAL);
    assert_eq!(simulation.network.writes, [], "seed {seed}");
}

#[test]
fn one_master_and_a_working_subnet_remain() {
    (0..6).for_each(storm);
}
