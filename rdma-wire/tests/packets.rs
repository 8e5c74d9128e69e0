//! The packet codecs against Linux's SoftRoCE, and against themselves.

use std::net::SocketAddr;

use rdma_wire::{Envelope, Extra, GRH_LEN, Header, Operation, PacketError, Psn, Transport};

/// The IPv4 packets in a capture between two Linux 6.12 rxe hosts, one for each opcode seen.
fn captured() -> impl Iterator<Item = &'static [u8]> {
    let mut records = &include_bytes!("data/rxe.pcap")[24..];
    std::iter::from_fn(move || {
        let len = u32::from_le_bytes(records.get(8..12)?.try_into().unwrap()) as usize;
        let frame;
        (frame, records) = records[16..].split_at(len);
        Some(&frame[14..])
    })
}

fn open(ip: &[u8]) -> (Envelope, &[u8]) {
    let mut grh = [0; GRH_LEN];
    grh[20..].copy_from_slice(&ip[..20]);
    let mut envelope = Envelope::from_grh(&grh).unwrap();
    envelope.source.set_port(u16::from_be_bytes([ip[20], ip[21]]));
    envelope.destination.set_port(u16::from_be_bytes([ip[22], ip[23]]));
    (envelope, &ip[28..])
}

fn hello(source: &str, destination: &str, identification: u16) -> (Envelope, Vec<u8>) {
    let at = |address: &str, port| SocketAddr::new(address.parse().unwrap(), port);
    let envelope =
        Envelope { identification, ..Envelope::new(at(source, 0xC000), at(destination, 4791)) };
    let send = Operation::Send { first: true, last: true, extra: Extra::None };
    let header =
        Header { ack_request: true, ..Header::new(Transport::Rc, send, 0x11, Psn::new(1)) };
    let mut packet = header.to_packet(b"hello");
    envelope.seal(&mut packet);
    (envelope, packet)
}

#[test]
fn rxe_packets_are_rebuilt_byte_for_byte() {
    assert_eq!(captured().count(), 17);
    for ip in captured() {
        let (envelope, packet) = open(ip);
        let (header, payload) = Header::parse(packet).unwrap();
        assert!(!matches!(header.operation, Operation::Other(_)), "{header:?}");
        let mut rebuilt = header.to_packet(payload);
        envelope.seal(&mut rebuilt);
        assert_eq!([envelope.headers(rebuilt.len()), rebuilt].concat(), ip, "{header:?}");
    }
}

#[test]
fn the_identification_is_recovered_from_the_icrc() {
    for (envelope, packet) in captured().map(open) {
        let guess = Envelope { identification: 7, ..envelope };
        assert_eq!(guess.verify(packet), Some(envelope.identification));
    }
}

#[test]
fn every_flipped_bit_is_caught() {
    let (envelope, packet) = captured().map(open).max_by_key(|(_, packet)| packet.len()).unwrap();
    let mut packet = packet.to_vec();
    // Byte 4 holds the congestion bits, which switches may change.
    for bit in (0..packet.len() * 8).filter(|bit| bit / 8 != 4) {
        packet[bit / 8] ^= 1 << (bit % 8);
        assert_eq!(envelope.verify(&packet), None, "bit {bit}");
        packet[bit / 8] ^= 1 << (bit % 8);
    }
}

#[test]
fn known_icrcs() {
    for ((envelope, packet), icrc) in [
        (hello("192.0.2.1", "192.0.2.2", 0), 0xC750_CFC1_u32),
        (hello("192.0.2.1", "192.0.2.2", 0x1234), 0x56F9_EBB8),
        (hello("2001:db8::1", "2001:db8::2", 0), 0x1330_F602),
    ] {
        assert_eq!(packet[packet.len() - 4..], icrc.to_be_bytes());
        let routed = Envelope { traffic_class: 0xB3, hop_limit: 3, ..envelope };
        assert!(routed.verify(&packet).is_some(), "routers may change these fields");
        let grh = Envelope::from_grh(&routed.grh(packet.len())).unwrap();
        assert_eq!((grh.source.ip(), grh.traffic_class), (envelope.source.ip(), 0xB3));
    }
}

#[test]
fn every_opcode_survives_a_round_trip_and_any_truncation() {
    for opcode in 0..=255 {
        let mut packet: Vec<u8> = (0..64).collect();
        packet[..2].copy_from_slice(&[opcode, 0xB0]);
        let (header, payload) = Header::parse(&packet).unwrap();
        let rebuilt = header.to_packet(payload);
        assert_eq!((rebuilt[0], rebuilt.len()), (opcode, packet.len()));
        assert_eq!(Header::parse(&rebuilt), Ok((header, payload)));
        for len in 0..packet.len() - payload.len() {
            assert!(Header::parse(&packet[..len]).is_err(), "opcode {opcode}, {len} bytes");
        }
    }
    assert_eq!(Header::parse(&[1; 16]), Err(PacketError::Version(1)));
}
