//! The subnet management agent of a node in the model. It refuses a step that a port's states do not
//! allow, and a value beyond the port's capacity.

use rdma_wire::mad::smp::{self, *};
use rdma_wire::mad::status::{INVALID_VALUE, UNSUPPORTED_ATTRIBUTE};
use rdma_wire::mad::{Attribute, Header, Mad, method};

use super::Network;

/// The response of a node to a request that has come in by `port`.
pub fn respond(network: &mut Network, node: usize, port: u8, request: &Mad) -> Option<Mad> {
    if network.nodes[node].is_silent {
        return None;
    }
    let header = Header::of(request);
    let set = (header.method == method::SET).then_some(request);
    network.writes.extend(set.map(|_| (node, header.attribute)));
    let mut response = smp::response(request, 0);
    match handle(network, (node, port), &header, set, &mut response) {
        Ok(()) => Some(response),
        Err(status) => Some(smp::response(request, status)),
    }
}

fn handle(
    network: &mut Network,
    (node, port): (usize, u8),
    &Header { attribute, modifier, .. }: &Header,
    set: Option<&Mad>,
    response: &mut Mad,
) -> Result<(), u16> {
    fn store<A: Attribute>(value: &mut A, set: Option<&Mad>, response: &mut Mad) {
        set.into_iter().for_each(|request| *value = A::of(request));
        value.put(response);
    }
    let port_guid = network.port_guid(node);
    let it = &mut network.nodes[node];
    match (attribute, &mut it.switch) {
        (NodeInfo::ID, switch) => {
            let mut info = NodeInfo::default();
            (info.node_type, info.port_count) =
                (1 + u8::from(switch.is_some()), it.ports.len() as u8 - 1);
            (info.node_guid, info.port_guid, info.local_port) = (it.guid, port_guid, port);
            info.put(response);
        }
        (NodeDescription::ID, _) => {
            let (name, mut description) = (format!("node{node}"), NodeDescription::default());
            description.text[..name.len()].copy_from_slice(name.as_bytes());
            description.put(response);
        }
        (PortInfo::ID, _) => {
            let end = (node, modifier as u8);
            set.map_or(Ok(()), |request| set_port(network, end, PortInfo::of(request)))?;
            network.port(end).info.put(response);
        }
        (PartitionBlock::ID, _) => store(&mut network.end_port(node).keys, set, response),
        (SwitchInfo::ID, Some(switch)) => {
            if let Some(mut info) = set.map(SwitchInfo::of) {
                info.port_state_changed =
                    switch.info.port_state_changed && !info.port_state_changed;
                switch.info = info;
            }
            switch.info.put(response);
        }
        (ForwardingBlock::ID, Some(switch)) => {
            let entries =
                switch.table.chunks_mut(64).nth(modifier as usize).ok_or(INVALID_VALUE)?;
            let mut block = ForwardingBlock::default();
            block.ports.copy_from_slice(entries);
            store(&mut block, set, response);
            entries.copy_from_slice(&block.ports);
        }
        (MulticastBlock::ID, Some(switch)) => {
            store(switch.multicast.entry(modifier).or_default(), set, response)
        }
        _ => return Err(UNSUPPORTED_ATTRIBUTE),
    }
    Ok(())
}

fn set_port(network: &mut Network, end: (usize, u8), mut new: PortInfo) -> Result<(), u16> {
    let peer = network.port(end).peer;
    let peer_state = peer.map_or(PortInfo::ACTIVE, |peer| network.port(peer).info.state);
    let port = network.port(end);
    let old = &port.info;
    let is_allowed = match new.state {
        0 | PortInfo::DOWN => true,
        PortInfo::ARMED => old.state == PortInfo::INIT && !port.refuses_to_arm,
        PortInfo::ACTIVE => old.state == PortInfo::ARMED && peer_state >= PortInfo::ARMED,
        _ => false,
    };
    let fits = new.neighbor_mtu <= old.mtu_capacity && new.operational_lanes <= old.lane_capacity;
    if !is_allowed || !fits || new.physical_state != 0 {
        return Err(INVALID_VALUE);
    }
    let restarts = new.state == PortInfo::DOWN;
    port.reregistrations += u32::from(std::mem::take(&mut new.client_reregister));
    new.state = if new.state == 0 { old.state } else { new.state };
    (new.physical_state, new.capabilities) = (old.physical_state, old.capabilities);
    port.info = new;
    if let Some(peer) = peer.filter(|_| restarts) {
        network.plug([end, peer]);
    }
    Ok(())
}
