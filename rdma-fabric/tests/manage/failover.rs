//! Several managers on one subnet.

use std::time::Duration;

use rdma_fabric::FindingKind;
use rdma_fabric::ManagerState::{self, Inactive, Master, Standby};
use rdma_fabric::simulation::{Network, Simulation};
use rdma_wire::mad::smp::{self, PortInfo, Route, SmInfo};
use rdma_wire::mad::{Attribute, Error, Mad};

use crate::judge::{assert_up, has_credit_loop, hosts, lids, moved, paths, trunks};
use crate::{INTERVAL, MOMENT, faults, managed, shapes};

/// The hosts of [`tree`], in the order of their GUIDs. A and B share a leaf, as do C and D.
const A: usize = 4;
const B: usize = 5;
const C: usize = 6;
const D: usize = 7;

const MINUTE: Duration = Duration::from_secs(60);

fn tree() -> Simulation {
    Simulation::new(shapes::fat_tree(2, 2, 2), 1)
}

/// Starts managers with these priorities one after the other.
fn started(managers: &[(usize, u8)]) -> Simulation {
    let mut simulation = tree();
    for &(node, priority) in managers {
        simulation.start(node, priority);
        simulation.run(2 * MOMENT);
    }
    simulation
}

fn states<const N: usize>(simulation: &mut Simulation, nodes: [usize; N]) -> [ManagerState; N] {
    nodes.map(|node| simulation.state(node).unwrap())
}

#[track_caller]
fn assert_led_by(simulation: &mut Simulation, master: usize) {
    let network = &mut simulation.network;
    assert_up(network);
    assert!(
        (0..network.nodes.len())
            .all(|node| network.end_port(node).info.manager_lid == network.lid(master))
    );
}

#[test]
fn a_running_master_keeps_the_subnet_against_an_equal_or_lower_priority() {
    let mut simulation = started(&[(C, 3)]);
    simulation.network.writes.clear();
    simulation.start(A, 3);
    simulation.start(D, 2);
    simulation.run(3 * INTERVAL);
    assert_eq!(states(&mut simulation, [C, A, D]), [Master, Standby, Standby]);
    assert_eq!(simulation.network.writes, []);
}

#[test]
fn a_higher_priority_is_handed_the_subnet_as_it_is() {
    let mut simulation = started(&[(A, 0), (B, 0)]);
    let before = (lids(&simulation.network), paths(&simulation.network));
    simulation.start(D, 1);
    simulation.run(3 * MOMENT);
    assert_eq!(states(&mut simulation, [A, B, D]), [Standby, Standby, Master]);
    assert_led_by(&mut simulation, D);
    assert!((lids(&simulation.network), paths(&simulation.network)) == before);
    assert_eq!(
        hosts(&simulation.network)
            .iter()
            .map(|&it| simulation.network.end_port(it).reregistrations)
            .collect::<Vec<_>>(),
        [1; 4]
    );
}

#[test]
fn the_best_standby_takes_over_from_a_dead_master() {
    let mut simulation = started(&[(A, 9), (B, 1), (D, 5)]);
    let before = paths(&simulation.network);
    simulation.kill(A);
    simulation.run(3 * MOMENT);
    assert_eq!(states(&mut simulation, [B, D]), [Standby, Master]);
    assert_led_by(&mut simulation, D);
    assert_eq!(moved(&before, &paths(&simulation.network)), []);
}

#[test]
fn a_hung_master_is_given_a_minute_and_gets_the_subnet_back() {
    let mut simulation = started(&[(A, 9), (D, 5)]);
    simulation.set_stopped(A, true);
    simulation.run(MINUTE);
    assert_eq!(simulation.state(D), Some(Standby));
    simulation.run(MINUTE);
    assert_led_by(&mut simulation, D);
    simulation.set_stopped(A, false);
    simulation.run(2 * INTERVAL);
    assert_eq!(states(&mut simulation, [A, D]), [Master, Standby]);
    assert_led_by(&mut simulation, A);
}

#[test]
fn lost_packets_and_a_pulled_cable_do_not_unseat_a_master() {
    let mut simulation = started(&[(D, 0), (A, 0)]);
    simulation.loss = 0.15;
    let trunk = trunks(&simulation.network)[0];
    simulation.network.pull(trunk);
    simulation.run(Duration::from_secs(600));
    assert_led_by(&mut simulation, D);
    assert_eq!(simulation.events[&A].len(), 1, "{:?}", simulation.events[&A]);
}

#[test]
fn of_managers_that_start_together_only_one_writes() {
    for delay in 0..30 {
        let mut simulation = tree();
        simulation.start(D, 0);
        simulation.run(Duration::from_micros(20 * delay));
        simulation.start(A, 0);
        simulation.run(INTERVAL);
        let roles = states(&mut simulation, [A, D]);
        assert!(roles == [Master, Standby] || roles == [Standby, Master], "{roles:?}");
        let (master, standby) = if roles[0] == Master { (A, D) } else { (D, A) };
        assert_led_by(&mut simulation, master);
        assert!(simulation.events[&standby].iter().all(|it| it.to_string().starts_with("standby")));
    }
}

#[test]
fn of_two_subnets_that_are_joined_the_higher_priority_or_the_larger_keeps_its_master_and_lids() {
    for (priorities, winner) in [([1, 0], 0), ([0, 0], 1)] {
        let mut network = Network::default();
        let sides = [2, 3].map(|hosts| {
            let mut side = vec![network.add_switch(4)];
            side.extend((0..hosts).map(|_| network.add_host()));
            side[1..].iter().for_each(|&host| _ = network.join(host, side[0]));
            side
        });
        let mut simulation = Simulation::new(network, 1);
        sides
            .iter()
            .zip(priorities)
            .for_each(|(side, priority)| simulation.start(side[1], priority));
        simulation.run(MOMENT);
        let own =
            |network: &Network| Vec::from_iter(sides[winner].iter().map(|&it| network.lid(it)));
        let before = own(&simulation.network);
        simulation.network.join(sides[0][0], sides[1][0]);
        simulation.run(3 * MOMENT);
        assert_eq!(
            states(&mut simulation, [sides[winner][1], sides[1 - winner][1]]),
            [Master, Standby]
        );
        assert_led_by(&mut simulation, sides[winner][1]);
        assert_eq!(own(&simulation.network), before);
    }
}

#[test]
fn a_new_master_leaves_a_duplicate_lid_with_the_port_in_service() {
    let mut simulation = started(&[(A, 0)]);
    let before = lids(&simulation.network);
    restart_after(&mut simulation, |network| {
        network.restart(B);
        network.end_port(B).info.lid = before[D];
    });
    assert_led_by(&mut simulation, A);
    assert_eq!(simulation.network.lid(D), before[D]);
}

#[test]
fn the_best_standby_also_takes_over_from_a_hung_master() {
    for (low, high) in [(B, D), (D, B)] {
        let mut simulation = started(&[(A, 9), (low, 1), (high, 5)]);
        simulation.set_stopped(A, true);
        simulation.run(3 * MINUTE);
        assert_eq!(states(&mut simulation, [low, high]), [Standby, Master]);
    }
}

#[test]
fn a_master_that_was_cut_off_comes_back_as_a_standby() {
    let mut simulation = started(&[(A, 0), (D, 0)]);
    let cable = simulation.network.pull((A, 1)).unwrap();
    simulation.run(INTERVAL);
    simulation.network.plug(cable);
    simulation.run(INTERVAL);
    assert_eq!(states(&mut simulation, [A, D]), [Standby, Master]);
    assert_led_by(&mut simulation, D);
}

#[test]
fn a_standby_whose_leaf_is_cut_off_takes_neither_the_subnet_nor_its_lids() {
    for outage in [INTERVAL, 3 * MINUTE] {
        let mut simulation = started(&[(D, 0), (A, 0)]);
        let before = lids(&simulation.network);
        let uplinks = trunks(&simulation.network).into_iter().filter(|it| it.0 == 0);
        let cables = Vec::from_iter(uplinks.filter_map(|it| simulation.network.pull(it)));
        let own = simulation.network.pull((A, 1)).unwrap();
        simulation.run(INTERVAL);
        simulation.network.restart(0);
        simulation.network.plug(own);
        simulation.run(outage);
        assert_eq!(simulation.state(A) == Some(Master), outage > MINUTE);
        cables.into_iter().for_each(|cable| simulation.network.plug(cable));
        simulation.run(2 * INTERVAL);
        assert_eq!(states(&mut simulation, [A, D]), [Standby, Master]);
        assert_led_by(&mut simulation, D);
        assert_eq!(lids(&simulation.network), before);
    }
}

#[test]
fn a_standby_that_never_takes_over_is_passed_over() {
    let mut simulation = started(&[(A, 0)]);
    simulation.start_stranger(D, 9, Standby);
    simulation.run(INTERVAL);
    assert_eq!(simulation.state(A), Some(Standby));
    simulation.run(3 * MINUTE);
    assert_eq!(simulation.state(A), Some(Master));
}

#[test]
fn a_master_that_will_not_give_way_is_reported_and_not_fought() {
    let mut simulation = started(&[(A, 9)]);
    simulation.start_stranger(D, 0, Master);
    simulation.network.writes.clear();
    simulation.network.restart(C);
    simulation.run(2 * MINUTE);
    assert_eq!(
        (faults(&simulation), simulation.network.writes),
        (vec![FindingKind::SeveralMasters], vec![])
    );
}

#[test]
fn it_hides_from_another_make_of_master_that_would_hand_over_by_guid() {
    for (ours, priority, expected) in
        [(A, 4, Inactive), (A, 3, Standby), (D, 4, Standby), (A, 5, Standby)]
    {
        let mut simulation = tree();
        simulation.start_stranger(C, 4, Master);
        simulation.start(ours, priority);
        assert_eq!(simulation.state(ours), Some(Inactive));
        simulation.run(INTERVAL);
        assert_eq!((simulation.state(ours), &simulation.network.writes), (Some(expected), &vec![]));
        simulation.kill(C);
        simulation.run(3 * MOMENT);
        assert_led_by(&mut simulation, ours);
    }
}

#[test]
fn commands_count_only_from_a_master_and_a_false_handover_does_nothing() {
    let mut simulation = started(&[(C, 0), (A, 0)]);
    let mut command = |command, state| {
        let mut sender = SmInfo::default();
        (sender.key, sender.state) = (1, state);
        let response = simulation.request(A, 0xffff, &smp::set(&Route::LOCAL, command, 0, &sender));
        simulation.run(3 * MOMENT);
        (
            SmInfo::parse(&Mad::try_from(response.unwrap()).unwrap()).err(),
            simulation.state(A).unwrap(),
        )
    };
    let refused = Some(Error::Status(0x1c));
    assert_eq!(command(SmInfo::DISABLE, 2), (refused, Standby));
    assert_eq!(command(77, 3), (refused, Standby));
    assert_eq!(command(SmInfo::HAND_OVER, 3), (None, Standby));
    assert_eq!(command(SmInfo::DISABLE, 3), (None, Inactive));
    assert_eq!(command(SmInfo::HAND_OVER, 3), (refused, Inactive));
    assert_eq!(command(SmInfo::STAND_BY, 3), (None, Standby));
}

/// Restarts the manager after `edit`, and returns the paths that worked in between.
fn restart_after(
    simulation: &mut Simulation,
    edit: impl FnOnce(&mut Network),
) -> crate::judge::Paths {
    let master = hosts(&simulation.network)[0];
    simulation.kill(master);
    edit(&mut simulation.network);
    let working = paths(&simulation.network);
    simulation.network.writes.clear();
    simulation.start(master, 0);
    simulation.run(MOMENT);
    working
}

#[test]
fn a_restart_only_has_the_hosts_join_their_groups_again() {
    for network in (0..10).map(shapes::irregular).chain([shapes::pods(2, 1)]) {
        let mut simulation = managed(network);
        let trunk = trunks(&simulation.network).pop();
        trunk.into_iter().for_each(|trunk| _ = simulation.network.pull(trunk));
        simulation.run(INTERVAL);
        let before = restart_after(&mut simulation, |network| {
            (0..network.nodes.len())
                .for_each(|node| network.end_port(node).info.subnet_prefix = 0xfec0 << 48);
        });
        assert!(paths(&simulation.network) == before);
        assert!(simulation.network.writes.iter().all(|it| it.1 == PortInfo::ID));
        let port = simulation.network.end_port(hosts(&simulation.network)[0]);
        assert_eq!((port.reregistrations, port.info.subnet_prefix), (1, 0xfec0 << 48));
    }
}

/// Routes a ring of `size` switches, each with its host, by the direction that `is_clockwise` gives for
/// a switch and the destination's switch.
fn route_ring(network: &mut Network, size: usize, is_clockwise: impl Fn(usize, usize) -> bool) {
    for (from, to) in (0..size).flat_map(|from| (0..2 * size).map(move |to| (from, to))) {
        if from != to % size {
            let next = (from + if is_clockwise(from, to % size) { 1 } else { size - 1 }) % size;
            let port = network.nodes[from]
                .ports
                .iter()
                .position(|it| it.peer.is_some_and(|it| it.0 == next));
            let lid = usize::from(network.lid(to));
            network.nodes[from].switch.as_mut().unwrap().table[lid] = port.unwrap() as u8;
        }
    }
}

#[test]
fn another_managers_routes_are_kept_unless_they_have_a_credit_loop() {
    let mut simulation = managed(shapes::torus(1, 6));
    // As on a line, which leaves one cable idle.
    let line =
        restart_after(&mut simulation, |network| route_ring(network, 6, |from, to| from < to));
    assert_eq!(moved(&line, &assert_up(&simulation.network)), []);

    let circle = restart_after(&mut simulation, |network| route_ring(network, 6, |_, _| true));
    assert!(has_credit_loop(circle.values()));
    assert!(moved(&circle, &assert_up(&simulation.network)).len() < circle.len() * 3 / 4);
}

#[test]
fn they_are_also_kept_in_a_part_that_was_out_of_sight() {
    let mut simulation = managed(shapes::torus(1, 6));
    let before =
        restart_after(&mut simulation, |network| route_ring(network, 6, |from, to| from < to));
    let own = trunks(&simulation.network).into_iter().filter(|it| it.0 == 0);
    let cables = Vec::from_iter(own.filter_map(|it| simulation.network.pull(it)));
    simulation.run(MOMENT);
    cables.into_iter().for_each(|cable| simulation.network.plug(cable));
    simulation.run(INTERVAL);
    let after = assert_up(&simulation.network);
    let avoids_own_switch = |pair| after[&pair].iter().all(|exit| exit.0 != 0) && pair.1 != 0;
    assert!(!moved(&before, &after).into_iter().any(avoids_own_switch));
}
