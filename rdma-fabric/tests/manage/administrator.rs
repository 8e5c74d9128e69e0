//! Class information, node and path records, and requests that are unsupported or malformed.

use rdma_fabric::simulation::{Simulation, fuzz_manager};
use rdma_wire::mad::method::{DELETE, GET, GET_MULTI, GET_TABLE, SET};
use rdma_wire::mad::sa::path_component::*;
use rdma_wire::mad::sa::{self, ClassPortInfo, NodeRecord, PathRecord, Record, Selector, status};
use rdma_wire::mad::{Error, Header, Mad};

use crate::judge::{hosts, trunks};
use crate::{managed, shapes};

pub fn gid(simulation: &Simulation, node: usize) -> [u8; 16] {
    (0xfe80 << 112 | u128::from(simulation.network.port_guid(node))).to_be_bytes()
}

/// The record that a host gets for a request, or the status of the refusal.
pub fn ask<R: Record>(simulation: &mut Simulation, host: usize, request: &Mad) -> Result<R, u16> {
    match R::parse(&simulation.ask_master(host, request).unwrap().try_into().unwrap()) {
        Err(Error::Status(status)) => Err(status),
        other => Ok(other.unwrap()),
    }
}

/// The records in the response to a GetTable.
pub fn table<R: Record>(simulation: &mut Simulation, request: &Mad) -> Vec<R> {
    let response = simulation.ask_master(hosts(&simulation.network)[1], request).unwrap();
    let (header, records) = response.split_at(sa::DATA);
    // The method, the status, RMPP's active flag, and the records' length.
    assert_eq!(
        [header[3], header[4], header[5], header[26], header[45]],
        [0x92, 0, 0, 1, R::LEN as u8 / 8]
    );
    let record = |bytes: &[u8]| {
        let mut mad = [0; 256];
        mad[sa::DATA..][..R::LEN].copy_from_slice(bytes);
        R::of(&mad)
    };
    records.chunks(R::LEN).map(record).collect()
}

#[test]
fn there_is_a_node_record_for_each_port_with_a_lid() {
    let mut simulation = managed(shapes::fat_tree(3, 2, 2));
    let mut wanted = NodeRecord::default();
    let all: Vec<NodeRecord> = table(&mut simulation, &sa::request(GET_TABLE, 0, &wanted));
    assert!(all.iter().map(|it| it.lid).eq(1..=11));

    (wanted.lid, wanted.info.node_type, wanted.info.port_guid) = (simulation.network.lid(8), 2, 1);
    let mut get =
        |components| ask::<NodeRecord>(&mut simulation, 6, &sa::request(GET, components, &wanted));
    assert!(get(1).unwrap().description.starts_with(b"node8\0"));
    assert_eq!(
        (get(1 << 4), get(1 << 8)),
        (Err(status::TOO_MANY_RECORDS), Err(status::NO_RECORDS))
    );
    assert_eq!(
        table::<NodeRecord>(&mut simulation, &sa::request(GET_TABLE, 1 << 4, &wanted)).len(),
        5
    );
    assert_eq!(table::<NodeRecord>(&mut simulation, &sa::request(GET_TABLE, 1 << 8, &wanted)), []);
}

#[test]
fn a_path_has_the_least_mtu_and_rate_on_its_way() {
    let mut network = shapes::fat_tree(3, 1, 2);
    let narrow = network.port(trunks(&network)[2]).peer.unwrap();
    for end in [narrow, network.port(narrow).peer.unwrap()] {
        let info = &mut network.port(end).info;
        (info.width_active, info.mtu_capacity) = (1, 3);
    }
    let mut simulation = managed(network);
    let mut path = |from, to| {
        let request = sa::get_path(gid(&simulation, from), gid(&simulation, to));
        let path: PathRecord = ask(&mut simulation, from, &request).unwrap();
        assert_eq!(
            [path.source_lid, path.destination_lid],
            [from, to].map(|it| simulation.network.lid(it))
        );
        assert!(path.reversible && path.partition_key == 0xffff);
        (path.mtu, sa::rate_gbps(path.rate).unwrap(), path.packet_life)
    };
    assert_eq!([path(4, 6), path(8, 9), path(4, 0)], [(5, 40.0, 18); 3]);
    assert_eq!([path(4, 8), path(9, 3)], [(3, 10.0, 18); 2]);
    assert_eq!(path(5, 5), (5, 40.0, 0));
}

#[test]
fn a_path_meets_the_limits_of_its_query_or_there_is_none() {
    let mut simulation = managed(shapes::fat_tree(2, 1, 2));
    let mut wanted = PathRecord::default();
    (wanted.source_gid, wanted.destination_lid) = (gid(&simulation, 3), simulation.network.lid(6));
    let mut path = |components, edit: fn(&mut PathRecord)| {
        let mut wanted = wanted.clone();
        edit(&mut wanted);
        ask::<PathRecord>(
            &mut simulation,
            3,
            &sa::request(GET, components | SOURCE_GID | DESTINATION_LID, &wanted),
        )
    };
    let (mtu, rate, none) = (MTU | MTU >> 1, RATE | RATE >> 1, Err(status::NO_RECORDS));
    assert_eq!(
        path(mtu, |it| (it.mtu_selector, it.mtu) = (Selector::Below as u8, 4)).unwrap().mtu,
        3
    );
    assert_eq!(path(mtu, |it| (it.mtu_selector, it.mtu) = (Selector::Above as u8, 5)), none);
    // The codes are not in order: 7 is 40 Gb/s, 4 is 30, and 15 is 25.
    assert_eq!(
        path(rate, |it| (it.rate_selector, it.rate) = (Selector::Below as u8, 7)).unwrap().rate,
        4
    );
    assert_eq!(
        path(rate, |it| (it.rate_selector, it.rate) = (Selector::Above as u8, 15)).unwrap().rate,
        7
    );
    assert_eq!(path(PARTITION_KEY, |it| it.partition_key = 0x8001), none);
    assert_eq!(path(DESTINATION_GID, |it| it.destination_gid = it.source_gid), none);
    assert_eq!(path(0, |it| it.source_gid[1] = 0xc0), none);

    // What the kernel's connection manager asks.
    let components = SERVICE_ID | PARTITION_KEY | PATH_COUNT | REVERSIBLE | TRAFFIC_CLASS;
    let path = path(components, |it| {
        (it.service_id, it.partition_key, it.traffic_class) = (0x106_1234, 0xffff, 96)
    });
    assert_eq!(path.map(|it| (it.service_id, it.traffic_class)), Ok((0x106_1234, 96)));
}

#[test]
fn a_table_of_all_paths_has_a_limit() {
    let all = sa::request(GET_TABLE, 0, &PathRecord::default());
    assert_eq!(table::<PathRecord>(&mut managed(shapes::fat_tree(2, 1, 2)), &all).len(), 7 * 7);
    let response = managed(shapes::fat_tree(2, 1, 110)).ask_master(3, &all).unwrap();
    assert_eq!(Header::parse(&response).unwrap().status, status::NO_RESOURCES);
}

#[test]
fn anything_else_gets_the_status_for_what_is_not_supported() {
    let mut simulation = managed(shapes::fat_tree(2, 1, 2));
    let valid = sa::request(GET, 0, &ClassPortInfo::default());
    assert!(ask::<ClassPortInfo>(&mut simulation, 4, &valid).unwrap().has_multicast);
    let mut outcome = |class_version, method, attribute| {
        let request = Header { class_version, method, attribute, ..Header::of(&valid) }.emit();
        let response = Header::parse(&simulation.ask_master(4, &request)?).unwrap();
        Some((response.method, response.status))
    };
    // InformInfo, a service record and a link record.
    assert_eq!(outcome(2, SET, 0x03), Some((0x81, 0x0c)));
    assert_eq!(outcome(2, DELETE, 0x31), Some((0x95, 0x0c)));
    assert_eq!(outcome(2, GET_TABLE, 0x20), Some((0x92, 0x0c)));
    assert_eq!(outcome(2, SET, 0x35), Some((0x81, 0x0c)));
    assert_eq!(outcome(2, GET_MULTI, 0x3a), Some((0x94, 0x08)));
    assert_eq!(outcome(1, GET, 0x01), Some((0x81, 0x04)));
    assert_eq!(outcome(2, 0x81, 0x01), None);
}

#[test]
fn arbitrary_datagrams_harm_nothing() {
    for seed in 0..40 {
        let mut dice = fastrand::Rng::with_seed(seed);
        let step = |_| {
            let count = dice.u8(..6);
            let edits = Vec::from_iter((0..count).flat_map(|_| [dice.u8(..120), dice.u8(..)]));
            [dice.u8(..), count].into_iter().chain(edits)
        };
        fuzz_manager(&Vec::from_iter((0..100).flat_map(step)));
    }
}
