//! What each port's PortInfo should be.
//!
//! An end port gets its LIDs, the subnet prefix and the manager's LID. A link that is coming up also
//! gets the largest MTU and the most virtual lanes that both ends have, and its timeouts. A link that
//! is already up keeps those, since changing them would interrupt it. The timeouts and error limits
//! are OpenSM's defaults, from its `include/opensm/osm_base.h`.

use std::collections::HashSet;

use rdma_wire::mad::smp::PortInfo;

use super::PACKET_LIFE;
use super::subnet::Subnet;
use super::survey::Survey;
use crate::{End, Topology};

/// The code of 4096 bytes.
pub const LARGEST_MTU: u8 = 5;
/// The code of 15 virtual lanes.
const MOST_LANES: u8 = 5;
/// A host that takes no packets for a quarter of a second must not hold up the whole subnet.
const HOST_QUEUE_LIFE: u8 = 16;
const STALL_COUNT: u8 = 7;
const ERROR_LIMIT: u8 = 8;

/// The writes that one port needs.
pub struct PortChange {
    pub end: End,
    /// The port's settings, with no change of state.
    pub wanted: PortInfo,
    /// What to write before any link is armed, if anything.
    pub first: Option<PortInfo>,
    /// The states to go through, on the way to Active.
    pub states: &'static [u8],
    /// Whether the subnet prefix or the manager's LID changes.
    pub has_new_manager: bool,
}

/// The changes to all ports that need any. `registered` are the ports that know this master.
pub fn changes(survey: &Survey, subnet: &Subnet, registered: &HashSet<End>) -> Vec<PortChange> {
    let change = |(end, port): (End, &crate::Port)| {
        let present = port.live.info.as_ref()?;
        let mut wanted = unchanged(present);
        let is_end_port = port.guid.is_some();
        if is_end_port {
            let planned = subnet.topology.port(end)?;
            (wanted.lid, wanted.lmc) = (planned.lid?, planned.lmc);
            (wanted.subnet_prefix, wanted.manager_lid) = (subnet.prefix, subnet.manager_lid);
            (wanted.manager_level, wanted.subnet_timeout) = (0, PACKET_LIFE);
        }
        let states: &[u8] = match present.state {
            _ if !may_activate(survey, subnet, end) => &[],
            PortInfo::INIT => &[PortInfo::ARMED, PortInfo::ACTIVE],
            PortInfo::ARMED => &[PortInfo::ACTIVE],
            _ => &[],
        };
        if states.contains(&PortInfo::ARMED) {
            set_up_link(&survey.topology, end, &mut wanted);
        }

        let manager = |it: &PortInfo| (it.subnet_prefix, it.manager_lid, it.manager_level);
        let link = |it: &PortInfo| (it.neighbor_mtu, it.operational_lanes);
        let has_new_manager = manager(present) != manager(&wanted);
        let has_new_lid = (present.lid, present.lmc) != (wanted.lid, wanted.lmc);
        let has_new_link = link(present) != link(&wanted);
        let mut first = wanted.clone();
        // A new master knows no memberships of multicast groups. A port that is coming up joins anyway.
        first.client_reregister = is_end_port
            && present.capabilities & PortInfo::HAS_CLIENT_REREGISTER != 0
            && present.state >= PortInfo::ACTIVE
            && (has_new_manager || !registered.contains(&end));
        // The link must start again to use a new MTU or new lanes. It goes through Down and is back in
        // Init at once. OpenSM asks the same, and also only of a host (`opensm/osm_lid_mgr.c`).
        if has_new_link && is_end_port && end.port != 0 {
            first.state = PortInfo::DOWN;
        }
        let is_due = has_new_manager || has_new_lid || has_new_link || first.client_reregister;
        let first = is_due.then_some(first);
        (is_due || !states.is_empty()).then_some(PortChange {
            end,
            wanted,
            first,
            states,
            has_new_manager,
        })
    };
    survey.topology.ports().filter_map(change).collect()
}

/// The PortInfo that a Set must carry in order to change nothing.
fn unchanged(present: &PortInfo) -> PortInfo {
    let mut info = present.clone();
    // In these fields zero means "no change", and some values that can be read cannot be written.
    (info.state, info.physical_state, info.link_down_state) = (0, 0, 0);
    (info.width_enabled, info.speed_enabled) = (0, 0);
    (info.speed_ext_enabled, info.speed_ext2_enabled) = (0, 0);
    info.client_reregister = false;
    info
}

/// Whether a port has a link that should carry data. A link between switches always should, since
/// it may be the way to the rest. A host needs its LID first.
fn may_activate(survey: &Survey, subnet: &Subnet, end: End) -> bool {
    let is_ready = |end: End| survey.topology[end.node].is_switch() || subnet.has_lid(end);
    match end.port {
        0 => survey.switches.get(&end.node).is_some_and(|switch| switch.info.has_enhanced_port0),
        _ => survey.peer(end).is_some_and(|peer| is_ready(end) && is_ready(peer)),
    }
}

fn set_up_link(topology: &Topology, end: End, wanted: &mut PortInfo) {
    wanted.neighbor_mtu = link_mtu(topology, end);
    if end.port == 0 {
        return;
    }
    wanted.operational_lanes =
        agreed(topology, end, |it| (it.lane_capacity, it.operational_lanes)).clamp(1, MOST_LANES);
    (wanted.physical_error_limit, wanted.overrun_limit) = (ERROR_LIMIT, ERROR_LIMIT);
    if topology[end.node].is_switch() {
        let is_trunk = topology.trunk_peer(end).is_some();
        wanted.head_of_queue_life = if is_trunk { PACKET_LIFE } else { HOST_QUEUE_LIFE };
        // The switch may still have the P_Keys of an earlier manager's partitions.
        (wanted.stall_count, wanted.partition_enforcement) = (STALL_COUNT, 0);
    }
}

/// The code of the MTU that a port's link has, or is about to have.
pub fn link_mtu(topology: &Topology, end: End) -> u8 {
    let setting = |it: &PortInfo| {
        // Port 0 has no neighbour.
        (it.mtu_capacity, if end.port == 0 { it.mtu_capacity } else { it.neighbor_mtu })
    };
    agreed(topology, end, setting).clamp(1, LARGEST_MTU)
}

/// The most that both ends of a link allow. `setting` gives an end's capacity and its present value,
/// which holds once that end has been armed.
fn agreed(topology: &Topology, end: End, setting: impl Fn(&PortInfo) -> (u8, u8)) -> u8 {
    let infos = topology.both_ends(end).filter_map(|end| topology[end].live.info.as_ref());
    let allowed = |info: &PortInfo| match (info.state, setting(info)) {
        (..=PortInfo::INIT, (capacity, _)) => capacity,
        (_, (_, present)) => present,
    };
    infos.map(allowed).min().unwrap_or(u8::MAX)
}
