//! The subnet administrator (SA): answers hosts' requests from the planned subnet.
//!
//! `rdma_wire::mad::sa` parses a request, and refuses what is not supported. `nodes` and `paths` find
//! records, and `groups` keeps the multicast groups. `choice` picks an MTU or a rate within the limits
//! that a request sets.

mod choice;
mod groups;
mod nodes;
mod paths;

use rdma_wire::mad::BASE_VERSION;
use rdma_wire::mad::sa::{CLASS_VERSION, ClassPortInfo, Operation, Record, Request, status};

pub use groups::{Group, Groups};

use super::subnet::Subnet;
use super::survey::LAST_LID;
use super::{PACKET_LIFE, SM_KEY};

/// The most records in a response, or paths tried for one. It is enough for one to every LID, and
/// bounds the time and memory that a request can take.
const MAX_RECORDS: usize = LAST_LID as usize;

/// The status of a refusal.
type Status = u16;

/// The response to a request from the port with the LID `from`.
pub fn respond(subnet: &Subnet, groups: &mut Groups, from: u16, request: &Request) -> Vec<u8> {
    let sender = || subnet.port_with_lid(from).ok_or(status::DENIED);
    let response = request.operation().and_then(|operation| match operation {
        Operation::ClassPortInfo => with_records(request, [class_port_info()]),
        Operation::Nodes(query) => with_records(request, nodes::find(subnet, &query)),
        Operation::Paths(query) => with_records(request, paths::find(subnet, &query)?),
        Operation::Members(query) => {
            with_records(request, groups.find(subnet, &query, request.key() == SM_KEY))
        }
        Operation::Join(query) => with_records(request, [groups.join(subnet, sender()?, &query)?]),
        Operation::Leave(query) => {
            with_records(request, [groups.leave(subnet, sender()?, &query)?])
        }
    });
    response.unwrap_or_else(|status| request.refuse(status))
}

fn with_records(
    request: &Request,
    records: impl IntoIterator<Item: Record>,
) -> Result<Vec<u8>, Status> {
    let mut records = records.into_iter();
    let response = request.respond(records.by_ref().take(MAX_RECORDS));
    // A Get stops at its second record, and has been refused already.
    let is_cut_short =
        response.len() > size_of::<rdma_wire::mad::Mad>() && records.next().is_some();
    if is_cut_short { Err(status::NO_RESOURCES) } else { Ok(response) }
}

fn class_port_info() -> ClassPortInfo {
    let mut info = ClassPortInfo::default();
    (info.base_version, info.class_version, info.response_time) =
        (BASE_VERSION, CLASS_VERSION, PACKET_LIFE);
    (info.has_multicast, info.has_send_only_full_members, info.has_extended_speeds) =
        (true, true, true);
    info
}
