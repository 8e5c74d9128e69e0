//! Path records: one for each pair of ports, with the MTU and rate of the routes both ways.

use rdma_wire::mad::sa::path_component::*;
use rdma_wire::mad::sa::{PathRecord, Query, status};

use super::choice::{EXACTLY, Limit};
use super::{MAX_RECORDS, Status};
use crate::End;
use crate::manage::subnet::Subnet;
use crate::manage::{DEFAULT_PARTITION, is_default_partition};

/// The rate in Gb/s of a path that stays inside a switch.
const INTERNAL_RATE: f64 = 10.0;

/// A port, and the one of its LIDs that a path uses.
type Address = (End, u16);

pub fn find(
    subnet: &Subnet,
    query: &Query<PathRecord>,
) -> Result<impl Iterator<Item = PathRecord>, Status> {
    let Query { template: wanted, components } = query;
    let named = |(gid_field, gid), (lid_field, lid)| {
        addresses(subnet, components.given(gid_field, gid), components.given(lid_field, lid))
    };
    let sources = named((SOURCE_GID, wanted.source_gid), (SOURCE_LID, wanted.source_lid));
    let destinations =
        named((DESTINATION_GID, wanted.destination_gid), (DESTINATION_LID, wanted.destination_lid));
    let pairs = sources.len() * destinations.len();
    if pairs > MAX_RECORDS {
        return Err(status::NO_RESOURCES);
    }
    Ok((0..pairs).filter_map(move |pair| {
        let (from, to) =
            (sources[pair / destinations.len()], destinations[pair % destinations.len()]);
        between(subnet, query, from, to)
    }))
}

/// The ports that fit a GID and a LID, of which either may be left open.
fn addresses(subnet: &Subnet, gid: Option<[u8; 16]>, lid: Option<u16>) -> Vec<Address> {
    let by_gid = gid.map(|gid| subnet.port_with_gid(gid));
    let address = match (by_gid, lid) {
        (None, None) => return subnet.end_ports().collect(),
        (Some(port), None) => port.and_then(|end| Some((end, subnet.topology[end].lid?))),
        (_, Some(lid)) => {
            let port = subnet.port_with_lid(lid);
            port.filter(|_| by_gid.is_none_or(|it| it == port)).map(|end| (end, lid))
        }
    };
    address.into_iter().collect()
}

/// The path between two ports, if it can meet the query.
fn between(
    subnet: &Subnet,
    query: &Query<PathRecord>,
    from: Address,
    to: Address,
) -> Option<PathRecord> {
    let (wanted, components) = (&query.template, query.components);
    let capacity = subnet.path_capacity(from.0, to.1)?.least(subnet.path_capacity(to.0, from.1)?);
    let gbps = if capacity.gbps.is_finite() { capacity.gbps } else { INTERNAL_RATE };
    let limit = |field, selector, code| Limit::new(components, field, selector, code);

    let mut path = PathRecord::default();
    (path.source_gid, path.source_lid) = (subnet.gid(from.0), from.1);
    (path.destination_gid, path.destination_lid) = (subnet.gid(to.0), to.1);
    let key = components.given(PARTITION_KEY, wanted.partition_key).unwrap_or(DEFAULT_PARTITION);
    path.partition_key = is_default_partition(key).then_some(key)?;
    path.mtu = limit(MTU, wanted.mtu_selector, wanted.mtu).mtu(capacity.mtu)?;
    path.rate = limit(RATE, wanted.rate_selector, wanted.rate).rate(gbps)?;
    path.packet_life =
        limit(PACKET_LIFE, wanted.life_selector, wanted.packet_life).packet_life(from.0 != to.0)?;
    (path.mtu_selector, path.rate_selector, path.life_selector) = (EXACTLY, EXACTLY, EXACTLY);
    path.reversible = true;
    // With no quality of service, these are the sender's to choose.
    path.service_id = components.given(SERVICE_ID, wanted.service_id).unwrap_or(0);
    path.service_level = components.given(SERVICE_LEVEL, wanted.service_level).unwrap_or(0);
    path.traffic_class = components.given(TRAFFIC_CLASS, wanted.traffic_class).unwrap_or(0);
    path.flow_label = components.given(FLOW_LABEL, wanted.flow_label).unwrap_or(0);
    Some(path)
}
