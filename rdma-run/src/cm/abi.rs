//! librdmacm's commands, laid out as in Linux's `include/uapi/rdma/rdma_user_cm.h`.

use std::net::{IpAddr, SocketAddr, SocketAddrV6};

use zerocopy::IntoBytes;

use crate::call::{Result, padded};
use crate::kernel::abi::HandlePath;

abi! {
    struct Header { command: u32, request_length: u16, response_length: u16 }
    /// A `sockaddr_storage`.
    struct Address { family: u16, port: [u8; 2], rest: [u8; 124] }

    struct CreateId { user_id: u64, response: u64, port_space: u16, transport: u8, reserved: [u8; 5] }
    /// Every request that is an id, one more number, and a place for the response.
    struct Query { response: u64, id: u32, option: u32 }
    struct Bind { id: u32, length: u16, reserved: u16, address: Address }
    struct ResolveAddress { id: u32, timeout: u32, lengths: [u16; 2], reserved: u32, source: Address, destination: Address }
    struct SetOption { value: u64, id: u32, level: u32, name: u32, length: u32 }
    struct Join { response: u64, user_id: u64, id: u32, length: u16, flags: u16, address: Address }

    struct Parameters {
        queue_pair: u32, queue_key: u32, data: [u8; 256], data_length: u8, shared_queue: u8,
        responder_resources: u8, initiator_depth: u8, flow_control: u8, retry_count: u8,
        rnr_retry: u8, valid: u8,
    }
    struct Connect { parameters: Parameters, id: u32, reserved: u32, ece: [u32; 2] }
    struct Accept { user_id: u64, connect: Connect }
    struct Reject { id: u32, data_length: u8, reason: u8, reserved: [u8; 2], data: [u8; 256] }

    struct DatagramParameters {
        queue_pair: u32, queue_key: u32, path: HandlePath, data: [u8; 256], data_length: u8, reserved: [u8; 7],
    }
    /// `parameters` is a union of the two kinds.
    struct Event { user_id: u64, id: u32, kind: u32, status: i32, parameters: [u8; 304], reserved: u32, ece: [u32; 2] }

    struct AddressResponse {
        node_guid: [u8; 8], port: u8, reserved: u8, pkey: [u8; 2], lengths: [u16; 2], source: Address,
        destination: Address, device_index: u32, padding: u32,
    }
    /// One path record, as the subnet administrator would give it.
    struct PathResponse {
        count: u32, reserved: u32, flags: u32, padding: u32, service_id: u64, dgid: [u8; 16],
        sgid: [u8; 16], dlid: [u8; 2], slid: [u8; 2], flow_label: [u8; 3], hop_limit: u8,
        traffic_class: u8, reversible: u8, pkey: [u8; 2], service_level: [u8; 2], mtu: u8, rate: u8,
        packet_life: u8, rest: [u8; 7],
    }
    struct QpResponse {
        mask: u32, state: u32, current_state: u32, path_mtu: u32, migration: u32, queue_key: u32,
        rq_psn: u32, sq_psn: u32, dest_qp_num: u32, access: u32, path: HandlePath,
        alternate_path: HandlePath, capacity: [u32; 5], pkey_index: u16, alternate_pkey_index: u16,
        draining: [u8; 2], max_rd_atomic: u8, max_dest_rd_atomic: u8, min_rnr_timer: u8, port: u8,
        timeout: u8, retry_count: u8, rnr_retry: u8, rest: [u8; 7],
    }
}

pub const AF_IB: u16 = 27;
const AF_INET: u16 = libc::AF_INET as u16;
const AF_INET6: u16 = libc::AF_INET6 as u16;

impl Address {
    pub fn parse(&self) -> Result<SocketAddr> {
        let port = u16::from_be_bytes(self.port);
        match self.family {
            AF_INET => Ok((padded::<[u8; 4]>(&self.rest), port).into()),
            AF_INET6 => {
                let (ip, scope) = (padded::<[u8; 16]>(&self.rest[4..]), padded(&self.rest[20..]));
                Ok(SocketAddrV6::new(ip.into(), port, 0, scope).into())
            }
            other => Err(refusal!(AFNOSUPPORT, "the model has no addresses of family {other}")),
        }
    }

    /// Also gives its length.
    pub fn of(address: Option<SocketAddr>) -> (Self, u16) {
        let Some(address) = address else { return Default::default() };
        let (family, rest, length) = match (address.ip(), address) {
            (IpAddr::V6(ip), SocketAddr::V6(v6)) => (
                AF_INET6,
                padded(&[&[0; 4], &ip.octets()[..], v6.scope_id().as_bytes()].concat()),
                28,
            ),
            (ip, _) => (AF_INET, padded(&crate::host::gid_of(ip).octets()[12..]), 16),
        };
        (Self { family, port: address.port().to_be_bytes(), rest }, length)
    }

    /// A `sockaddr_ib`, with its length.
    pub fn of_gid(gid: [u8; 16]) -> (Self, u16) {
        (Self { family: AF_IB, port: [0xff; 2], rest: padded(&[&[0; 4], &gid[..]].concat()) }, 48)
    }
}
