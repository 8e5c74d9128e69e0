//! The body of the fuzz target `manager`: hosts send a master arbitrary datagrams.

use std::time::Duration;

use rdma_wire::mad::sa::{self, ClassPortInfo, MemberRecord, NodeRecord, PathRecord};
use rdma_wire::mad::smp::{self, Notice, Route, SmInfo};
use rdma_wire::mad::{Attribute, Header, Mad, method};

use super::{Network, Simulation};
use crate::ManagerState;

const GROUP: [u8; 16] = (0xff12_u128 << 112 | 1).to_be_bytes();

/// Each step of the script is a byte that picks a sender and a valid request, a count, and that many
/// pairs of an offset and a value to put there. Edits to valid requests reach deeper than random bytes.
///
/// Panics if a response is not one to its request, or if the subnet is not as it was afterwards.
pub fn fuzz_manager(mut script: &[u8]) {
    let mut network = Network::default();
    let switches = [(); 2].map(|()| network.add_switch(4));
    let hosts = [(); 4].map(|()| network.add_host());
    network.join(switches[0], switches[1]);
    hosts
        .iter()
        .zip(switches.iter().cycle())
        .for_each(|(&host, &switch)| _ = network.join(host, switch));
    let mut simulation = Simulation::new(network, 0);
    simulation.start(hosts[0], 0);
    simulation.run(Duration::from_millis(10));
    let gids = hosts
        .map(|host| (0xfe80 << 112 | u128::from(simulation.network.port_guid(host))).to_be_bytes());
    let routes =
        |network: &Network| hosts.map(|from| hosts.map(|to| network.trace(from, network.lid(to))));
    let before = routes(&simulation.network);
    assert!(before.iter().flatten().all(Option::is_some));

    while let [choice, count, rest @ ..] = script {
        let (edits, rest) = rest.split_at(rest.len().min(2 * usize::from(count % 32)));
        script = rest;
        let sender = usize::from(choice % 4);
        let mut request = valid_request(choice / 4, gids[sender], gids[3]);
        edits.chunks_exact(2).for_each(|edit| request[usize::from(edit[0])] = edit[1]);
        if let Some(response) = simulation.ask_master(hosts[sender], &request) {
            let [asked, answered] = [&request[..], &response].map(|mad| (mad[1], &mad[8..18]));
            assert_eq!(asked, answered, "the class, transaction and attribute come back");
            assert!(
                method::is_request(Header::of(&request).method) && !method::is_request(response[3])
            );
        }
        simulation.run(Duration::from_millis(1));
    }

    simulation.run(Duration::from_millis(200));
    assert_eq!(simulation.state(hosts[0]), Some(ManagerState::Master));
    assert_eq!(routes(&simulation.network), before);
    let path = simulation.ask_master(hosts[1], &sa::get_path(gids[1], gids[2]));
    let path = PathRecord::parse(&Mad::try_from(path.expect("an answer")).expect("one packet"));
    assert_eq!(path.map(|path| path.destination_lid), Ok(simulation.network.lid(hosts[2])));
    // `flood` panics on a loop.
    (0xc000..0xc004).for_each(|lid| _ = simulation.network.flood(hosts[1], lid));
}

fn valid_request(choice: u8, own: [u8; 16], other: [u8; 16]) -> Mad {
    match choice % 11 {
        0 => sa::get_path(own, other),
        1 => sa::join(GROUP, own, 1, 0xffff),
        2 => sa::join([0; 16], own, 1, 0xffff),
        3 => sa::leave(GROUP, own),
        4 => sa::request(method::GET, 0, &ClassPortInfo::default()),
        5 => sa::request(method::GET_TABLE, 0, &NodeRecord::default()),
        6 => sa::request(method::GET_TABLE, 0, &PathRecord::default()),
        7 => sa::request(method::GET_TABLE, 0, &MemberRecord::default()),
        8 => smp::get::<SmInfo>(&Route::LOCAL, 0, 0),
        9 => smp::set(&Route::LOCAL, SmInfo::HAND_OVER, 0, &SmInfo::default()),
        _ => smp::trap(&Notice::default()),
    }
}
