//! Multicast groups: who may join, and who then gets a packet.

use std::time::Duration;

use rdma_fabric::simulation::Simulation;
use rdma_wire::mad::method::{DELETE, GET_TABLE, SET};
use rdma_wire::mad::sa::member_component::*;
use rdma_wire::mad::sa::{self, MemberRecord, status};

use crate::administrator::{ask, gid, table};
use crate::judge::{connected, hosts, trunks};
use crate::{INTERVAL, MOMENT, managed, shapes};

const BROADCAST: [u8; 16] = 0xff12_401b_ffff_0000_0000_0000_ffff_ffff_u128.to_be_bytes();

fn group(number: u16) -> [u8; 16] {
    (0xff12_601b_ffff << 80 | u128::from(number)).to_be_bytes()
}

/// A join or a leave that gives only what it must, as IPoIB's for its broadcast group.
fn membership(
    simulation: &mut Simulation,
    method: u8,
    host: usize,
    group: [u8; 16],
    state: u8,
) -> Result<MemberRecord, u16> {
    let mut record = MemberRecord::default();
    (record.group, record.port, record.join_state) = (group, gid(simulation, host), state);
    record.partition_key = 0xffff;
    ask(simulation, host, &sa::request(method, TO_JOIN | PARTITION_KEY, &record))
}

fn create(simulation: &mut Simulation, host: usize, group: [u8; 16]) -> Result<MemberRecord, u16> {
    ask(simulation, host, &sa::join(group, gid(simulation, host), 7, 0xffff))
}

fn groups(simulation: &mut Simulation) -> Vec<MemberRecord> {
    table(simulation, &sa::request(GET_TABLE, 0, &MemberRecord::default()))
}

#[test]
fn ipoib_joins_the_broadcast_group_and_makes_its_others_like_it() {
    let mut simulation = managed(shapes::fat_tree(2, 2, 2));
    let mut record = membership(&mut simulation, SET, 5, BROADCAST, 1).unwrap();
    assert_eq!((record.lid, record.queue_key, record.mtu, record.rate), (0xc000, 0x0b1b, 4, 3));

    // As `ipoib_mcast_join` in Linux's drivers/infiniband/ulp/ipoib/ipoib_multicast.c.
    (record.group, record.join_state) = (group(1), MemberRecord::SEND_ONLY_FULL_MEMBER);
    let components = TO_CREATE | MTU | MTU >> 1 | RATE | RATE >> 1 | HOP_LIMIT;
    let made = ask::<MemberRecord>(&mut simulation, 5, &sa::request(SET, components, &record));
    record.lid = 0xc001;
    assert_eq!(made, Ok(record));
}

#[test]
fn each_member_gets_one_copy_also_after_a_cable_is_pulled() {
    for network in
        (0..15).map(shapes::irregular).chain([shapes::pods(2, 1), shapes::fat_tree(3, 2, 20)])
    {
        let mut simulation = managed(network);
        let all = hosts(&simulation.network);
        let some = Vec::from_iter(all.iter().copied().skip(1).step_by(2));
        all.iter()
            .for_each(|&host| _ = membership(&mut simulation, SET, host, BROADCAST, 1).unwrap());
        // The last is in the second block of the tables.
        let lids = Vec::from_iter(
            (1..34).map(|it| create(&mut simulation, some[0], group(it)).unwrap().lid),
        );
        some.iter()
            .for_each(|&host| _ = membership(&mut simulation, SET, host, group(33), 1).unwrap());
        for trunk in [None, trunks(&simulation.network).first().copied()] {
            trunk.into_iter().for_each(|trunk| _ = simulation.network.pull(trunk));
            simulation.run(INTERVAL);
            let here = connected(&simulation.network, all[0]);
            for (members, lid) in [(&all, 0xc000), (&some, lids[32])] {
                let members =
                    Vec::from_iter(members.iter().copied().filter(|it| here.contains(it)));
                for &sender in &members {
                    let others = Vec::from_iter(members.iter().copied().filter(|&it| it != sender));
                    assert_eq!(simulation.network.flood(sender, lid), others);
                }
            }
        }
    }
}

#[test]
fn a_group_lasts_as_long_as_a_full_member_and_a_sender_gets_no_copy() {
    let mut simulation = managed(shapes::fat_tree(3, 2, 1));
    let [owner, sender, listener] = [5, 6, 7];
    let lid = create(&mut simulation, owner, group(1)).unwrap().lid;
    membership(&mut simulation, SET, sender, group(1), MemberRecord::SEND_ONLY_NON_MEMBER).unwrap();
    membership(&mut simulation, SET, listener, group(1), MemberRecord::NON_MEMBER).unwrap();
    simulation.run(MOMENT);
    assert_eq!(simulation.network.flood(sender, lid), [owner, listener]);
    assert_eq!(simulation.network.flood(owner, lid), [listener]);

    membership(&mut simulation, DELETE, owner, group(1), 1).unwrap();
    simulation.run(MOMENT);
    assert_eq!((simulation.network.flood(sender, lid), groups(&mut simulation).len()), (vec![], 1));
}

#[test]
fn a_host_that_restarts_is_no_member_and_a_switch_that_does_gets_its_table_back() {
    let mut simulation = managed(shapes::fat_tree(3, 1, 1));
    (4..7).for_each(|host| _ = membership(&mut simulation, SET, host, BROADCAST, 1).unwrap());
    simulation.run(MOMENT);
    simulation.network.restart(3);
    simulation.network.restart(6);
    simulation.run(INTERVAL);
    assert_eq!(simulation.network.flood(4, 0xc000), [5]);
}

#[test]
fn a_wrong_join_or_leave_is_refused_and_changes_nothing() {
    let mut simulation = managed(shapes::fat_tree(2, 1, 2));
    let [own, other] = [3, 4].map(|host| gid(&simulation, host));
    let made = create(&mut simulation, 4, [0; 16]).unwrap();
    assert_eq!((&made.group[..6], made.mtu), (&[0xff, 0x12, 0xa0, 0x1b, 0xfe, 0x80][..], 5));
    for (request, expected) in [
        (sa::join(group(1), other, 7, 0xffff), status::DENIED),
        (sa::leave(made.group, other), status::DENIED),
        (sa::leave(made.group, own), status::INVALID),
        (sa::join(made.group, own, 8, 0xffff), status::INVALID),
        (sa::join(group(1), own, 7, 0x8001), status::INVALID),
        (sa::join(other, own, 7, 0xffff), status::INVALID_GID),
    ] {
        assert_eq!(ask::<MemberRecord>(&mut simulation, 3, &request), Err(expected));
    }
    assert_eq!(
        membership(&mut simulation, SET, 3, group(1), 1),
        Err(status::INSUFFICIENT_COMPONENTS)
    );
    assert_eq!(membership(&mut simulation, SET, 3, BROADCAST, 0), Err(status::INVALID));

    let mut with_key = sa::request(GET_TABLE, 0, &MemberRecord::default());
    with_key[43] = 1;
    let ports = |records: Vec<MemberRecord>| Vec::from_iter(records.iter().map(|it| it.port));
    assert_eq!(ports(groups(&mut simulation)), [[0; 16]; 2]);
    assert_eq!(ports(table(&mut simulation, &with_key)), [[0; 16], other]);
}

#[test]
fn a_host_with_a_small_mtu_shrinks_no_group_of_the_others() {
    let mut network = shapes::fat_tree(2, 1, 2);
    network.end_port(6).info.mtu_capacity = 3;
    let mut simulation = managed(network);
    assert_eq!(membership(&mut simulation, SET, 6, BROADCAST, 1), Err(status::INVALID));
    assert_eq!(membership(&mut simulation, SET, 5, BROADCAST, 1).unwrap().mtu, 4);
    assert_eq!([5, 6].map(|host| create(&mut simulation, host, [0; 16]).unwrap().mtu), [5, 3]);
}

#[test]
fn a_host_that_loses_its_memberships_unawares_is_told_to_join_again() {
    let mut simulation = managed(shapes::fat_tree(2, 1, 1));
    membership(&mut simulation, SET, 4, BROADCAST, 1).unwrap();
    let cable = simulation.network.pull(trunks(&simulation.network)[1]).unwrap();
    // A link that fails to come up ends the sweep before its last writes.
    let edge = simulation.network.add_switch(1);
    let [stuck, _] = simulation.network.join(edge, 0);
    simulation.network.port(stuck).refuses_to_arm = true;
    simulation.run(Duration::from_millis(50));
    simulation.network.plug(cable);
    simulation.run(INTERVAL);
    assert_eq!(simulation.network.end_port(4).reregistrations, 1);
}

#[test]
fn no_host_can_take_every_group_and_the_switches_set_the_limit() {
    let mut simulation = managed(shapes::fat_tree(2, 1, 2));
    let mut numbers = 1..2000;
    let mut fill = |simulation: &mut Simulation, host| {
        numbers
            .by_ref()
            .take_while(|&it| create(simulation, host, group(it)) != Err(status::NO_RESOURCES))
            .count()
    };
    // The model's switches have room for 512, of which one is the broadcast group.
    assert_eq!([3, 4, 5].map(|host| fill(&mut simulation, host)), [256, 255, 0]);
    membership(&mut simulation, DELETE, 3, group(1), 1).unwrap();
    assert_eq!(fill(&mut simulation, 3), 1);
    assert!(membership(&mut simulation, SET, 3, group(300), 1).is_ok());
}
