//! The connection-manager codecs against Linux's, and against themselves.

use rdma_wire::cm::{IpHeader, Message, Reject, ResolveReply, ServiceId};
use rdma_wire::mad::{self, Error};

/// The datagrams of one `rping` run between two Linux 6.12 rxe hosts: REQ, REP, RTU, DREQ, DREP.
fn captured() -> Vec<&'static [u8]> {
    include_bytes!("data/rxe-rping.mads").chunks(mad::SIZE).collect()
}

#[test]
fn linux_messages_are_rebuilt_byte_for_byte() {
    assert_eq!(captured().len(), 5);
    for mad in captured() {
        let (transaction, message) = Message::parse(mad).unwrap();
        assert_eq!(message.emit(transaction), mad, "{message:?}");
    }
}

#[test]
fn linux_messages_mean_what_rping_asked_for() {
    use Message::*;
    let messages: Vec<_> = captured().iter().map(|mad| Message::parse(mad).unwrap().1).collect();
    let [Request(req), Reply(rep), ReadyToUse(rtu), DisconnectRequest(dreq), DisconnectReply(drep)] =
        &messages[..]
    else {
        panic!("{messages:?}")
    };
    assert_eq!(ServiceId::parse(req.service), Some(ServiceId { space: 0x0106, port: 7174 }));
    assert_eq!((req.guid, rep.guid), (0x5054_00ff_fe00_0003, 0x5054_00ff_fe00_0002));
    assert_eq!((req.qp_number, req.starting_psn, req.mtu), (0x11, 0x23_312c, 5));
    assert_eq!((req.remote_timeout, req.local_timeout, req.max_retries), (20, 20, 15));
    assert_eq!((req.retry_count, req.rnr_retry_count, req.pkey), (7, 7, 0xffff));
    assert_eq!((req.responder_resources, req.initiator_depth), (1, 1));
    let path = &req.primary;
    assert_eq!((path.flow_label, path.hop_limit, path.ack_timeout), (0x9_2584, 64, 17));
    assert_eq!(path.remote_gid, rdma_wire::gid_of([192, 0, 2, 2].into()));

    let (ip, rest) = IpHeader::parse(&req.private_data).unwrap();
    assert_eq!(ip.source, "192.0.2.3:52930".parse().unwrap());
    assert_eq!((ip.destination, rest), ([192, 0, 2, 2].into(), &[0; 56][..]));
    assert_eq!(ip.emit(), req.private_data[..IpHeader::SIZE]);

    assert_eq!((rep.qp_number, rep.starting_psn), (0x11, 0xae_910b));
    assert_eq!((rep.ack_delay, rep.rnr_retry_count), (15, 7));
    assert_eq!([rep.remote_id, rtu.local_id, dreq.local_id, drep.remote_id], [req.local_id; 4]);
    assert_eq!([rtu.remote_id, dreq.remote_id, drep.local_id], [rep.local_id; 3]);
    assert_eq!(dreq.remote_qp_number, rep.qp_number);
}

#[test]
fn fields_of_uncaptured_messages_sit_at_their_offsets() {
    let reject = Reject { subject: 2, info_length: 8, reason: 28, ..Default::default() };
    assert_eq!(Message::Reject(reject).emit(0)[32..36], [0x80, 0x10, 0, 28]);
    let reply =
        ResolveReply { status: 2, qp_number: 0xab_cdef, qkey: 0x0123_4567, ..Default::default() };
    let mad = Message::ResolveReply(reply).emit(0);
    assert_eq!(mad[28..36], [2, 0, 0, 0, 0xab, 0xcd, 0xef, 0]);
    assert_eq!(mad[44..48], [0x01, 0x23, 0x45, 0x67]);
}

#[test]
fn every_message_survives_a_round_trip() {
    for attribute in 0x10..=0x18 {
        let mut mad: mad::Mad = std::array::from_fn(|index| (index * 37 + 11) as u8);
        mad[..4].copy_from_slice(&[1, 7, 2, 3]);
        mad[16..18].copy_from_slice(&[0, attribute]);
        let (transaction, message) = Message::parse(&mad).unwrap();
        assert_eq!(Message::parse(&message.emit(transaction)), Ok((transaction, message)));
    }
}

#[test]
fn foreign_datagrams_are_refused_with_the_cause() {
    let request = captured()[0];
    assert_eq!(Message::parse(&request[..255]), Err(Error::Length(255)));
    let causes = [
        (0, Error::BaseVersion(9)),
        (1, Error::Class(9)),
        (2, Error::ClassVersion(9)),
        (3, Error::Method(9)),
        (17, Error::Attribute(9)),
    ];
    for (offset, cause) in causes {
        let mut mad = request.to_vec();
        mad[offset] = 9;
        assert_eq!(Message::parse(&mad), Err(cause));
    }
}

#[test]
fn ip_headers_carry_ipv6_and_refuse_other_versions() {
    let source = "[2001:db8::1]:5".parse().unwrap();
    let header = IpHeader { source, destination: "2001:db8::2".parse().unwrap() };
    let mut bytes = header.emit();
    assert_eq!(IpHeader::parse(&bytes), Some((header, &[][..])));
    assert_eq!(IpHeader::parse(&bytes[..35]), None);
    bytes[1] = 0x50;
    assert_eq!(IpHeader::parse(&bytes), None);
}
