//! Subnet administration (SA): path records, node records, and multicast joins and leaves.
//!
//! This file builds a host's requests. `request` reads them for the administrator and builds its
//! responses, and `records` has what both carry. The packet is rdma-core's `umad_sa_packet`.

mod records;
mod request;

pub use records::*;
pub use request::{Components, Operation, Query, Request, Selector, status};

use super::layout::{Field, Span, bytes};
use super::{Attribute, Header, Mad, attribute, method};

/// The management class.
pub const CLASS: u8 = 0x03;
/// Its version.
pub const CLASS_VERSION: u8 = 2;
/// Where the first record starts.
pub const DATA: usize = 56;

const COMPONENTS: Span = bytes(48, 8);

/// A request about the records that equal `template` in the fields that `components` names.
pub fn request<A: Attribute>(method: u8, components: u64, template: &A) -> Mad {
    let mut mad = Header { method, ..attribute::get(CLASS, CLASS_VERSION, A::ID) }.emit();
    components.write(&mut mad, COMPONENTS);
    template.put(&mut mad);
    mad
}

/// A request for one path between two GIDs, which can be used in both directions.
pub fn get_path(source_gid: [u8; 16], destination_gid: [u8; 16]) -> Mad {
    use path_component::*;
    let wanted = PathRecord {
        source_gid,
        destination_gid,
        reversible: true,
        path_count: 1,
        ..PathRecord::default()
    };
    request(method::GET, SOURCE_GID | DESTINATION_GID | REVERSIBLE | PATH_COUNT, &wanted)
}

/// A request that the port join a multicast group as a full member, and create it if it is new.
pub fn join(group: [u8; 16], port: [u8; 16], queue_key: u32, partition_key: u16) -> Mad {
    let record = MemberRecord { queue_key, partition_key, ..full_member(group, port) };
    request(method::SET, member_component::TO_CREATE, &record)
}

/// A request that the port be a full member no longer.
pub fn leave(group: [u8; 16], port: [u8; 16]) -> Mad {
    request(method::DELETE, member_component::TO_JOIN, &full_member(group, port))
}

fn full_member(group: [u8; 16], port: [u8; 16]) -> MemberRecord {
    MemberRecord { group, port, join_state: MemberRecord::FULL_MEMBER, ..Default::default() }
}
