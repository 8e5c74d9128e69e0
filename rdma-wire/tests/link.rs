//! The route headers and the CRCs over them.

use rdma_wire::link::{Grh, Lrh, Next, Route, vcrc};
use rdma_wire::{Envelope, Extra, Header, Operation, Psn, Transport};

fn hello() -> Vec<u8> {
    let send = Operation::Send { first: true, last: true, extra: Extra::None };
    Header { ack_request: true, ..Header::new(Transport::Rc, send, 0x11, Psn::new(1)) }
        .to_packet(b"hello")
}

const LRH: Lrh =
    Lrh { virtual_lane: 0, service_level: 0, next: Next::Bth, destination: 2, source: 1, len: 32 };
const GRH: Grh = Grh {
    traffic_class: 0xA5,
    flow_label: 0xB_CDEF,
    payload_len: 24,
    hop_limit: 9,
    source: [1; 16],
    destination: [2; 16],
};

#[test]
fn known_crcs() {
    assert_eq!(vcrc(b"123456789"), 0x0A3D_u16.to_le_bytes());
    let (lrh, packet) = (LRH.to_bytes(), hello());
    assert_eq!(lrh, [0, 2, 0, 2, 0, 8, 0, 1]);
    let icrc = Route::Local(&lrh).icrc(&packet[..20]);
    assert_eq!(icrc, [0xC9, 0x0D, 0x8C, 0xB3]);
    assert_eq!(vcrc(&[&lrh, &packet[..20], &icrc].concat()), [0xEE, 0x6B]);
}

#[test]
fn headers_survive_a_round_trip() {
    let lrh = Lrh { virtual_lane: 15, service_level: 9, next: Next::Grh, len: 8188, ..LRH };
    assert_eq!(Lrh::parse(&lrh.to_bytes()), Some(lrh));
    assert_eq!(Grh::parse(&GRH.to_bytes()), Some(GRH));
    assert_eq!((Lrh::parse(&[1; 8]), Grh::parse(&[0x60; 40])), (None, None));
}

#[test]
fn the_icrc_ignores_only_what_may_change_on_the_way() {
    let icrc = |grh: Grh| Route::Global(&grh.to_bytes()).icrc(&hello());
    assert_eq!(icrc(GRH), icrc(Grh { traffic_class: 0, flow_label: 0, hop_limit: 0, ..GRH }));
    assert_ne!(icrc(GRH), icrc(Grh { payload_len: 28, ..GRH }));
    let icrc = |lrh: Lrh| Route::Local(&lrh.to_bytes()).icrc(&hello());
    assert_eq!(icrc(LRH), icrc(Lrh { virtual_lane: 7, ..LRH }));
    assert_ne!(icrc(LRH), icrc(Lrh { service_level: 7, ..LRH }));
}

#[test]
fn an_envelope_and_its_bytes_have_the_same_icrc() {
    for (source, destination) in [("192.0.2.1:1", "192.0.2.2:4791"), ("[::1]:1", "[::2]:4791")] {
        let envelope = Envelope::new(source.parse().unwrap(), destination.parse().unwrap());
        let mut packet = hello();
        envelope.seal(&mut packet);
        let headers = envelope.headers(packet.len());
        let (ip, udp) = headers.split_last_chunk().unwrap();
        let route = match ip.try_into() {
            Ok(ip) => Route::Ipv4(ip, &[], udp),
            Err(_) => Route::Ipv6(ip.try_into().unwrap(), udp),
        };
        assert!(route.verify(&packet));
        packet[13] ^= 1;
        assert!(!route.verify(&packet));
    }
}

#[test]
fn a_gathered_payload_gets_the_icrc_of_the_whole_packet() {
    let envelope = Envelope::new("192.0.2.1:1".parse().unwrap(), "192.0.2.2:4791".parse().unwrap());
    for (start, len) in [(12, 1usize), (12, 4096), (28, 255), (16, 1022)] {
        let payload = Vec::from_iter((0..len).map(|at| (at % 251) as u8));
        let mut holed = vec![7; start + len.next_multiple_of(4) + 4];
        let mut whole = holed.clone();
        whole[start..start + len].copy_from_slice(&payload);
        envelope.seal(&mut whole);
        envelope.seal_around(&mut holed, start, &payload);
        assert_eq!(holed.last_chunk::<4>(), whole.last_chunk());
    }
}
