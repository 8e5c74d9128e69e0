//! Node records: one for each port that has a LID.

use rdma_wire::mad::sa::{NodeRecord, Query};

use crate::manage::subnet::Subnet;

pub fn find(subnet: &Subnet, query: &Query<NodeRecord>) -> impl Iterator<Item = NodeRecord> {
    let (wanted, asked) = (&query.template, &query.template.info);
    subnet.end_ports().filter_map(move |(end, lid)| {
        let (port, mut record) = (&subnet.topology[end], NodeRecord::default());
        (record.lid, record.info) = (lid, port.live.node_info.clone()?);
        record.description = subnet.topology[end.node].description.unwrap_or([0; 64]);
        let info = &record.info;
        // In the order of the component mask's bits, which is that of the fields.
        let agreements = [
            port.lids()?.contains(&wanted.lid),
            true,
            info.base_version == asked.base_version,
            info.class_version == asked.class_version,
            info.node_type == asked.node_type,
            info.port_count == asked.port_count,
            info.system_guid == asked.system_guid,
            info.node_guid == asked.node_guid,
            info.port_guid == asked.port_guid,
            info.partition_capacity == asked.partition_capacity,
            info.device_id == asked.device_id,
            info.revision == asked.revision,
            info.local_port == asked.local_port,
            info.vendor_id == asked.vendor_id,
            record.description == wanted.description,
        ];
        let matches =
            (0..).zip(agreements).all(|(bit, agrees)| agrees || !query.components.has(1 << bit));
        matches.then_some(record)
    })
}
