//! A subnet in service changes: cables are pulled and put back, and nodes come, go and restart.

use std::time::Duration;

use fastrand::Rng;
use rdma_fabric::FindingKind;
use rdma_fabric::simulation::Simulation;
use rdma_wire::mad::Attribute;
use rdma_wire::mad::smp::ForwardingBlock;

use crate::judge::{assert_up, connected, hosts, lids, load, moved, paths, trunks};
use crate::{INTERVAL, MOMENT, faults, managed, shapes};

#[test]
fn a_pulled_cable_moves_only_its_own_routes_and_gets_them_back() {
    for network in [shapes::fat_tree(4, 3, 3), shapes::pods(2, 1), shapes::torus(1, 6)] {
        let mut simulation = managed(network);
        let whole = paths(&simulation.network);
        for trunk in trunks(&simulation.network).into_iter().step_by(3) {
            let cable = simulation.network.pull(trunk).unwrap();
            let working = paths(&simulation.network);
            simulation.run(INTERVAL);
            assert_eq!(moved(&working, &assert_up(&simulation.network)), [], "without {cable:?}");
            simulation.network.plug(cable);
            simulation.run(MOMENT);
            assert_eq!(moved(&whole, &assert_up(&simulation.network)), [], "with {cable:?}");
        }
    }
}

#[test]
fn the_load_of_a_pulled_cable_is_spread_over_the_others() {
    let mut simulation = managed(shapes::fat_tree(7, 4, 4));
    let trunk = trunks(&simulation.network)[9];
    simulation.network.pull(trunk);
    simulation.run(MOMENT);
    // The leaf's 96 paths each way now have three links.
    assert_eq!(load(&simulation.network, trunks(&simulation.network)).1, 32);
}

#[test]
fn a_new_host_takes_one_block_of_each_table() {
    let mut simulation = managed(shapes::fat_tree(4, 2, 20));
    let before = paths(&simulation.network);
    simulation.network.writes.clear();
    let host = simulation.network.add_host();
    simulation.network.join(host, 2);
    simulation.run(MOMENT);
    assert_eq!(moved(&before, &assert_up(&simulation.network)), []);
    let writes = &simulation.network.writes;
    assert_eq!(writes.iter().filter(|it| it.1 == ForwardingBlock::ID).count(), 6);
    assert!(writes.iter().all(|&(node, _)| node < 6 || node == host), "{writes:?}");
}

#[test]
fn a_node_that_restarts_gets_its_lid_and_its_routes_back() {
    let mut simulation = managed(shapes::fat_tree(4, 2, 2));
    let before = (lids(&simulation.network), paths(&simulation.network));
    // A leaf, a spine and a host.
    for node in [1, 5, 9] {
        simulation.network.restart(node);
        simulation.run(INTERVAL);
        assert!(
            (lids(&simulation.network), assert_up(&simulation.network)) == before,
            "node {node}"
        );
    }
}

#[test]
fn a_newcomer_gets_neither_the_lid_of_a_host_that_is_away_nor_one_in_use() {
    let mut simulation = managed(shapes::fat_tree(2, 2, 2));
    let before = lids(&simulation.network);
    let cable = simulation.network.pull((6, 1)).unwrap();
    simulation.network.restart(6);
    simulation.run(MOMENT);
    for lid in [0, before[7]] {
        let newcomer = simulation.network.add_host();
        simulation.network.end_port(newcomer).info.lid = lid;
        simulation.network.join(newcomer, 2);
    }
    simulation.run(MOMENT);
    simulation.network.plug(cable);
    simulation.run(MOMENT);
    assert_up(&simulation.network);
    assert_eq!(lids(&simulation.network), [&before[..], &[10, 9]].concat());
}

#[test]
fn a_switch_that_was_silent_for_a_while_gets_its_routes_back() {
    let mut simulation = managed(shapes::fat_tree(4, 2, 2));
    let before = paths(&simulation.network);
    simulation.network.nodes[5].is_silent = true;
    simulation.run(6 * INTERVAL);
    let its_ports = trunks(&simulation.network).into_iter().filter(|it| it.0 == 5);
    assert_eq!(load(&simulation.network, its_ports), (0, 0));
    simulation.network.nodes[5].is_silent = false;
    simulation.run(3 * INTERVAL);
    assert_eq!(moved(&before, &assert_up(&simulation.network)), []);
}

#[test]
fn a_new_switch_with_too_small_a_table_is_left_out() {
    for capacity in [0, 8] {
        let mut simulation = managed(shapes::fat_tree(2, 2, 2));
        let before = paths(&simulation.network);
        let small = simulation.network.add_switch(2);
        simulation.network.nodes[small].switch.as_mut().unwrap().info.linear_capacity = capacity;
        simulation.network.join(small, 0);
        simulation.run(INTERVAL);
        assert!(paths(&simulation.network) == before);
        assert_eq!(faults(&simulation), [FindingKind::LeftOut; 2]);
    }
}

#[test]
fn a_joined_part_gives_up_the_lids_that_are_too_high_for_the_switches_in_service() {
    let mut network = shapes::fat_tree(2, 2, 2);
    (0..4).for_each(|it| network.nodes[it].switch.as_mut().unwrap().info.linear_capacity = 64);
    let (switch, host) = (network.add_switch(2), network.add_host());
    network.join(switch, host);
    network.end_port(host).info.lid = 900;
    let mut simulation = managed(network);
    simulation.start(host, 0);
    simulation.run(MOMENT);
    simulation.kill(host);
    let before = paths(&simulation.network);
    simulation.network.join(switch, 2);
    simulation.run(INTERVAL);
    assert_eq!(moved(&before, &assert_up(&simulation.network)), []);
}

#[test]
fn a_cable_that_will_not_come_up_may_be_moved_unseen() {
    let mut network = shapes::torus(1, 4);
    let edge = network.add_switch(2);
    let [stuck, _] = network.join(edge, 1);
    network.port(stuck).refuses_to_arm = true;
    let mut simulation = managed(network);
    simulation.network.pull(stuck);
    simulation.network.join(edge, 2);
    simulation.network.port(stuck).refuses_to_arm = false;
    simulation.run(INTERVAL);
    assert_up(&simulation.network);
}

#[test]
fn the_timer_finds_a_change_whose_traps_are_lost() {
    let mut simulation = managed(shapes::fat_tree(3, 2, 2));
    let trunk = trunks(&simulation.network)[0];
    simulation.network.pull(trunk);
    simulation.network.traps.clear();
    simulation.run(MOMENT);
    assert!(paths(&simulation.network).len() < 11 * 11);
    simulation.run(INTERVAL);
    assert_up(&simulation.network);
}

#[test]
fn a_cable_may_be_pulled_at_any_point_of_a_sweep() {
    for step in 0..60 {
        let mut simulation = Simulation::new(shapes::fat_tree(4, 2, 4), 1);
        simulation.start(hosts(&simulation.network)[0], 0);
        simulation.run(Duration::from_micros(20 * step));
        let trunk = trunks(&simulation.network)[step as usize % 2];
        simulation.network.pull(trunk);
        simulation.run(2 * INTERVAL);
        assert_up(&simulation.network);
    }
}

#[test]
fn an_irregular_subnet_stays_up_and_seldom_loses_a_working_route() {
    let (mut pulls, mut upsets) = (0, 0);
    for seed in 0..25 {
        let (mut simulation, mut dice) = (managed(shapes::irregular(seed)), Rng::with_seed(seed));
        let (lids_before, mut pulled) = (lids(&simulation.network), Vec::new());
        for _ in 0..8 {
            let network = &mut simulation.network;
            let trunk =
                dice.choice(trunks(network)).filter(|_| pulled.is_empty() || dice.u8(..3) > 0);
            match trunk {
                Some(trunk) => pulled.extend(network.pull(trunk)),
                None => pulled.pop().into_iter().for_each(|cable| network.plug(cable)),
            }
            let (here, mut working) = (connected(network, hosts(network)[0]), paths(network));
            working.retain(|(from, _), _| here.contains(from));
            simulation.run(INTERVAL);
            let has_moved = !moved(&working, &assert_up(&simulation.network)).is_empty();
            pulls += usize::from(trunk.is_some());
            upsets += usize::from(trunk.is_some() && has_moved);
        }
        assert_eq!((lids(&simulation.network), faults(&simulation)), (lids_before, vec![]));
    }
    // Some sets of routes cannot be completed without a credit loop.
    assert!(pulls > 100 && upsets * 30 < pulls, "{upsets} of {pulls}");
}
