//! The expected values are what libibmad 44 decodes from the same bytes.

use rdma_wire::mad::performance::{self, ClassPortInfo, PortCounters, PortCountersExtended};
use rdma_wire::mad::smp::{self, *};
use rdma_wire::mad::{Attribute, Error, Mad, sa};

/// A good response whose body has a different value in nearly every field.
fn response(request: Mad) -> Mad {
    let mut mad: Mad = std::array::from_fn(|i| ((i * i * 7 + i * 29 + 90) % 251) as u8);
    mad[..24].copy_from_slice(&request[..24]);
    mad[3] = 0x81;
    mad
}

fn directed<A: Attribute>() -> A {
    let mut mad = response(smp::get::<A>(&Route::LOCAL, 0, 0));
    mad[4] = 0x80;
    A::parse(&mad).unwrap()
}

fn counters<A: Attribute>() -> A {
    A::parse(&response(performance::get::<A>(1))).unwrap()
}

#[test]
fn nodes_and_managers_are_read() {
    let node: NodeInfo = directed();
    assert_eq!((node.node_type, node.port_count, node.local_port), (117, 73, 200));
    assert_eq!((node.device_id, node.vendor_id), (0xa107, 0x824a20));
    assert_eq!(
        [node.system_guid, node.node_guid, node.port_guid],
        [0x2b1b19253f679de1, 0x38980b8716ae5912, 0xd4a98c7d7c89a4cd]
    );
    let switch: SwitchInfo = directed();
    assert_eq!((switch.linear_capacity, switch.linear_top), (63407, 6437));
    let SmInfo { guid, activity, priority, state, .. } = directed();
    assert_eq!((guid, activity, priority, state), (0xf7af75492b1b1925, 0x16ae5912, 13, 4));
    let table: SlToVlTable = directed();
    assert_eq!([0, 1, 15].map(|level| table.lane(level)), [15, 7, 5]);
}

#[test]
fn ports_are_read() {
    let port: PortInfo = directed();
    assert_eq!((port.lid, port.manager_lid, port.capabilities), (0x16ae, 0x5912, 0xd4a98c7d));
    assert_eq!([port.width_enabled, port.width_supported, port.width_active], [0x4e, 0xa1, 7]);
    assert_eq!([port.speed_enabled, port.speed_supported, port.speed_active], [1, 7, 2]);
    assert_eq!(
        [port.speed_ext_enabled, port.speed_ext_supported, port.speed_ext_active],
        [0x14, 9, 10]
    );
    assert_eq!([port.state, port.physical_state, port.lmc, port.operational_lanes], [6, 15, 3, 0]);
}

#[test]
fn counters_are_read() {
    let narrow: PortCounters = counters();
    assert_eq!(
        [
            narrow.symbol_errors,
            narrow.receive_errors,
            narrow.remote_errors,
            narrow.transmit_discards
        ],
        [11035, 16231, 40417, 2951]
    );
    assert_eq!(
        [
            narrow.link_recoveries,
            narrow.link_downed,
            narrow.integrity_errors,
            narrow.buffer_overruns
        ],
        [25, 37, 1, 2]
    );
    assert_eq!([narrow.transmit_data, narrow.transmit_wait], [2089395405, 82964740]);

    let wide: PortCountersExtended = counters();
    assert_eq!(wide.transmit_data, 4568793937633348487);
    assert_eq!(wide.symbol_errors, 16257263750780361515);
    assert_eq!(wide.link_recoveries, 5293330413823339949);
    assert_eq!(wide.link_downed, 4673763654991597251);
    assert_eq!(wide.receive_errors, 14328191392833865837);
    assert_eq!(wide.remote_errors, 16169881542200773798);
    assert_eq!(wide.transmit_discards, 14643078369116427727);
    assert_eq!(wide.integrity_errors, 17343501091160736342);
    assert_eq!(wide.buffer_overruns, 8694452206985377016);
    assert_eq!(wide.transmit_wait, 4201703025560293368);

    // The masks are 0x7549 and 0x158d8c9.
    let has: ClassPortInfo = counters();
    assert!(has.has_all_ports && has.has_extended_data_only && has.has_transmit_wait);
    assert!(!has.has_extended && !has.has_extended_errors);
}

#[test]
fn only_a_good_response_to_the_question_is_taken() {
    let request = sa::get_path([1; 16], [2; 16]);
    let changed = |at: usize, byte| {
        let mut mad = response(request);
        mad[at] = byte;
        sa::PathRecord::parse(&mad).map(|_| ())
    };
    assert_eq!(changed(3, 0x81), Ok(()));
    assert_eq!(changed(3, 0x01), Err(Error::Method(1)));
    assert_eq!(changed(1, 0x04), Err(Error::Class(4)));
    assert_eq!(changed(4, 0x03), Err(Error::Status(0x300)));
    assert_eq!(changed(17, 0x11), Err(Error::Attribute(0x11)));
}

#[test]
fn a_route_has_at_most_63_hops() {
    let longest = (1..=63).try_fold(Route::LOCAL, Route::then).unwrap();
    assert_eq!(longest.then(1), None);
    let request = smp::get::<NodeInfo>(&longest, 0, 0x0102);
    assert_eq!((request[7], request[129], request[191], request[192]), (63, 1, 63, 0));
    assert_eq!(request[30..36], [1, 2, 0xff, 0xff, 0xff, 0xff]);
}
