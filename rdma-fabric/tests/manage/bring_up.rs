//! From power-on to a subnet in service.

use std::time::Duration;

use rdma_fabric::simulation::{Network, Simulation};
use rdma_fabric::{Event, FindingKind};
use rdma_wire::mad::smp::PortInfo;

use crate::judge::{assert_up, hosts, lids, load, paths, trunks};
use crate::{INTERVAL, MOMENT, faults, managed, shapes};

#[test]
fn two_adapters_back_to_back_come_up_once_they_are_cabled() {
    let mut network = Network::default();
    let [one, other] = [(); 2].map(|()| network.add_host());
    let mut simulation = managed(network);
    simulation.network.join(one, other);
    simulation.run(2 * MOMENT);
    assert_up(&simulation.network);
    let log = Vec::from_iter(simulation.events[&one].iter().map(Event::to_string));
    assert_eq!(
        log,
        [
            "inactive: the local port has no link, or nothing answers behind it",
            "master: no other subnet manager is master",
            "changing 2 LIDs, the manager of 2 ports, 1 link to Active",
            "the subnet is up: 2 adapters, 1 cable",
        ]
    );
}

#[test]
fn any_topology_comes_up_and_then_nothing_more_is_written() {
    let regular = [shapes::torus(1, 7), shapes::torus(4, 5), shapes::fat_tree(3, 2, 2)];
    for network in regular.into_iter().chain((0..40).map(shapes::irregular)) {
        let mut simulation = managed(network);
        assert_up(&simulation.network);
        simulation.network.writes.clear();
        simulation.run(INTERVAL);
        assert_eq!((faults(&simulation), simulation.network.writes), (vec![], vec![]));
    }
}

#[test]
fn the_manager_may_run_on_a_switch() {
    let mut network = shapes::torus(1, 4);
    network.nodes[1].switch.as_mut().unwrap().info.has_enhanced_port0 = true;
    network.port((1, 0)).info.state = PortInfo::INIT;
    let mut simulation = Simulation::new(network, 1);
    simulation.start(1, 0);
    simulation.run(MOMENT);
    assert_up(&simulation.network);
    assert_eq!(simulation.network.port((1, 0)).info.state, PortInfo::ACTIVE);
}

#[test]
fn every_link_of_a_fat_tree_carries_the_same_load() {
    for (leaves, spines, hosts) in [(6, 3, 3), (4, 2, 6), (2, 4, 4)] {
        let network = managed(shapes::fat_tree(leaves, spines, hosts)).network;
        let share = hosts * (leaves - 1) * hosts / spines;
        assert_eq!(load(&network, trunks(&network)), (share, share));
    }
}

#[test]
fn so_does_every_link_of_each_tier_of_three() {
    for seed in 0..3 {
        // 54 hosts, with 3 on each of the 18 leaves and 9 in a pod.
        let network = managed(shapes::pods(3, seed)).network;
        assert_up(&network);
        let touches_leaf = |&(node, port): &(usize, u8)| {
            node.min(network.nodes[node].ports[usize::from(port)].peer.unwrap().0) < 18
        };
        let (lower, upper): (Vec<_>, Vec<_>) = trunks(&network).into_iter().partition(touches_leaf);
        assert_eq!((load(&network, lower), load(&network, upper)), ((51, 51), (45, 45)));
    }
}

#[test]
fn ports_get_what_both_ends_of_their_link_can_do() {
    let mut network = shapes::fat_tree(2, 1, 2);
    let [first, small, limited, _] = hosts(&network)[..] else { unreachable!() };
    let info = &mut network.end_port(small).info;
    (info.mtu_capacity, info.lane_capacity) = (3, 2);
    network.end_port(limited).keys.keys[..2].copy_from_slice(&[0x8001, 0x7fff]);
    let mut network = managed(network).network;
    for (host, expected) in [(first, (5, 4)), (small, (3, 2))] {
        for end in [(host, 1), network.end_port(host).peer.unwrap()] {
            let info = &network.port(end).info;
            assert_eq!((info.neighbor_mtu, info.operational_lanes), expected);
        }
    }
    let manager = network.lid(first);
    for node in 0..network.nodes.len() {
        let port = network.end_port(node);
        assert_eq!((port.info.subnet_prefix, port.info.manager_lid), (0xfe80 << 48, manager));
        assert_eq!(
            port.keys.keys[..2],
            if node == limited { [0x8001, 0xffff] } else { [0xffff, 0] }
        );
    }
}

#[test]
fn ports_keep_their_lids_unless_those_clash_or_cannot_be_routed() {
    let mut network = shapes::fat_tree(2, 2, 3);
    let hosts = hosts(&network);
    let given = [(700, 0), (700, 0), (64, 2), (66, 0), (40_000, 0), (0xffff, 0)];
    for (&host, (lid, lmc)) in hosts.iter().zip(given) {
        let info = &mut network.end_port(host).info;
        (info.lid, info.lmc) = (lid, lmc);
    }
    let network = managed(network).network;
    assert_up(&network);
    let kept = hosts.iter().zip(given).map(|(&host, (lid, _))| network.lid(host) == lid);
    assert!(kept.eq([true, false, true, false, false, false]), "{:?}", lids(&network));
    assert!((64..68).all(|lid| network.trace(hosts[5], lid).is_some_and(|it| it.0 == hosts[2])));
}

#[test]
fn hosts_for_which_no_lid_is_left_stay_down_and_are_reported() {
    let mut network = shapes::fat_tree(2, 1, 3);
    network.nodes[2].switch.as_mut().unwrap().info.linear_capacity = 8;
    let mut simulation = managed(network);
    assert_eq!(faults(&simulation), [FindingKind::LeftOut]);
    assert_eq!(paths(&simulation.network).len(), 7 * 7);
    assert_eq!(simulation.network.end_port(8).info.state, PortInfo::INIT);
}

#[test]
fn a_silent_host_holds_up_nobody_and_is_taken_in_when_it_answers() {
    let mut network = shapes::fat_tree(2, 2, 2);
    network.nodes[7].is_silent = true;
    let mut simulation = managed(network);
    simulation.run(INTERVAL);
    assert_eq!(
        (faults(&simulation), paths(&simulation.network).len()),
        (vec![FindingKind::Unanswered], 7 * 7)
    );
    simulation.network.nodes[7].is_silent = false;
    simulation.run(2 * INTERVAL);
    assert_up(&simulation.network);
}

#[test]
fn no_route_uses_a_link_that_will_not_come_up() {
    let mut network = shapes::fat_tree(3, 2, 2);
    let stuck = trunks(&network)[2];
    network.port(stuck).refuses_to_arm = true;
    let mut simulation = managed(network);
    assert_eq!(paths(&simulation.network).len(), 11 * 11);
    assert!(faults(&simulation).contains(&FindingKind::WriteFailed));

    simulation.network.port(stuck).refuses_to_arm = false;
    simulation.run(2 * INTERVAL);
    assert_up(&simulation.network);
    assert!(load(&simulation.network, [stuck]).0 > 0);
}

#[test]
fn lost_packets_change_neither_lids_nor_routes() {
    let clean = managed(shapes::fat_tree(4, 2, 2)).network;
    for (seed, loss) in (0..).zip([0.05, 0.05, 0.05, 0.15]) {
        let mut simulation = Simulation::new(shapes::fat_tree(4, 2, 2), seed);
        simulation.loss = loss;
        simulation.start(hosts(&clean)[0], 0);
        simulation.run(Duration::from_secs(60));
        assert_eq!(
            (lids(&simulation.network), assert_up(&simulation.network)),
            (lids(&clean), paths(&clean))
        );

        simulation.network.writes.clear();
        simulation.run(Duration::from_secs(200));
        assert_eq!(simulation.network.writes, [], "at {loss}");
    }
}
