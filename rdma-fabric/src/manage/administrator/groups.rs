//! Multicast groups and their members: joins, leaves, and queries about them.
//!
//! IPoIB's broadcast group always exists, since a host can only join it and not create it. Its values
//! are those that OpenSM gives it, so that hosts notice no difference after a takeover.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::mem;

use rdma::PortState;
use rdma_wire::mad::sa::member_component::*;
use rdma_wire::mad::sa::{MemberRecord, Query, status};

use super::Status;
use super::choice::{EXACTLY, Limit};
use crate::End;
use crate::manage::subnet::{FIRST_MULTICAST_LID, Subnet};
use crate::manage::survey::Survey;
use crate::manage::{self, DEFAULT_PARTITION, is_default_partition};

/// `ff12:401b:ffff::ffff:ffff`: link-local, IPv4, the default partition, and 255.255.255.255.
const BROADCAST_GID: [u8; 16] = 0xff12_401b_ffff_0000_0000_0000_ffff_ffff_u128.to_be_bytes();
const BROADCAST_QUEUE_KEY: u32 = 0x0b1b;
/// 2048 bytes.
const BROADCAST_MTU: u8 = 4;
/// The code and the Gb/s.
const BROADCAST_RATE: (u8, f64) = (3, 10.0);
const LINK_LOCAL_SCOPE: u8 = 2;

/// So that one host cannot take every multicast LID. It may join any number, as IPv6 does to send.
const MAX_GROUPS_PER_CREATOR: usize = 256;
/// Bounds the memory for all groups together.
const MAX_MEMBERSHIPS: usize = 1 << 20;
/// The kinds of member that can create a group, and keep it in being.
const FULL: u8 = MemberRecord::FULL_MEMBER | MemberRecord::SEND_ONLY_FULL_MEMBER;
const RECEIVING: u8 = MemberRecord::FULL_MEMBER | MemberRecord::NON_MEMBER;

pub struct Group {
    /// What all members share. It has no port and no join state.
    record: MemberRecord,
    /// `None` for the broadcast group.
    creator: Option<End>,
    /// Each member's join state.
    members: BTreeMap<End, u8>,
}

impl Group {
    pub fn lid(&self) -> u16 {
        self.record.lid
    }

    /// Each member, and whether it receives.
    pub fn members(&self) -> impl Iterator<Item = (End, bool)> {
        self.members.iter().map(|(&end, state)| (end, state & RECEIVING != 0))
    }

    fn record_of(&self, port: [u8; 16], join_state: u8) -> MemberRecord {
        let mut record = self.record.clone();
        (record.port, record.join_state) = (port, join_state);
        record
    }

    /// Whether the group has the values that a query gives, apart from its GID.
    fn fits(&self, query: &Query<MemberRecord>) -> bool {
        let (group, wanted, components) = (&self.record, &query.template, query.components);
        let agreements = [
            (QUEUE_KEY, group.queue_key == wanted.queue_key),
            (LID, group.lid == wanted.lid),
            (TRAFFIC_CLASS, group.traffic_class == wanted.traffic_class),
            (PARTITION_KEY, is_default_partition(wanted.partition_key)),
            (SERVICE_LEVEL, group.service_level == wanted.service_level),
            (FLOW_LABEL, group.flow_label == wanted.flow_label),
            (HOP_LIMIT, group.hop_limit == wanted.hop_limit),
            (SCOPE, group.scope == wanted.scope),
        ];
        let [mtu, rate, life] = limits(query);
        agreements.into_iter().all(|(field, agrees)| agrees || !components.has(field))
            && mtu.admits(group.mtu)
            && rate.admits_rate(group.rate)
            && life.admits(group.packet_life)
    }
}

/// A query's limits on the MTU, the rate and the packet lifetime.
fn limits(Query { template: it, components }: &Query<MemberRecord>) -> [Limit; 3] {
    [
        Limit::new(*components, MTU, it.mtu_selector, it.mtu),
        Limit::new(*components, RATE, it.rate_selector, it.rate),
        Limit::new(*components, PACKET_LIFE, it.life_selector, it.packet_life),
    ]
}

#[derive(Default)]
pub struct Groups {
    by_lid: BTreeMap<u16, Group>,
    lids: HashMap<[u8; 16], u16>,
    /// The sum of the groups' sizes.
    memberships: usize,
    /// The LIDs of the groups whose members have changed.
    changed: BTreeSet<u16>,
}

impl Groups {
    pub fn with_lid(&self, lid: u16) -> Option<&Group> {
        self.by_lid.get(&lid)
    }

    pub fn take_changed(&mut self) -> impl Iterator<Item = u16> + use<> {
        mem::take(&mut self.changed).into_iter()
    }

    /// Drops the members that are gone, or whose link has been down. They join again once Active.
    pub fn follow(&mut self, survey: &Survey, subnet: &Subnet) {
        let is_gone = |&end: &End| {
            !subnet.has_lid(end) || survey.topology[end].state == Some(PortState::Init)
        };
        let mut gone = Vec::new();
        for (&lid, group) in &self.by_lid {
            gone.extend(group.members.keys().copied().filter(is_gone).map(|end| (lid, end)));
        }
        gone.into_iter().for_each(|(lid, end)| self.set_state(lid, end, 0));

        if self.by_lid.is_empty() {
            let mut record = MemberRecord::default();
            (record.group, record.lid) = (BROADCAST_GID, FIRST_MULTICAST_LID);
            (record.queue_key, record.scope) = (BROADCAST_QUEUE_KEY, LINK_LOCAL_SCOPE);
            (record.mtu, record.rate) = (BROADCAST_MTU.min(subnet.common_mtu), BROADCAST_RATE.0);
            record.packet_life = manage::PACKET_LIFE;
            self.insert(record, None);
        }
    }

    /// A record for each group that fits. A sender that names a port gets that port's memberships
    /// instead, and one that is trusted gets everyone's.
    pub fn find(
        &self,
        subnet: &Subnet,
        query: &Query<MemberRecord>,
        is_trusted: bool,
    ) -> impl Iterator<Item = MemberRecord> {
        let (wanted, components) = (&query.template, query.components);
        let state = components.given(JOIN_STATE, wanted.join_state).unwrap_or(0);
        let groups = self.by_lid.values().filter(move |group| {
            components.given(GROUP, wanted.group).is_none_or(|gid| gid == group.record.group)
                && group.fits(query)
        });
        groups.flat_map(move |group| {
            let members = match components.given(PORT, wanted.port) {
                Some(gid) => Vec::from_iter(
                    subnet.port_with_gid(gid).and_then(|it| group.members.get_key_value(&it)),
                ),
                None if is_trusted && !group.members.is_empty() => Vec::from_iter(&group.members),
                None => return vec![group.record.clone()],
            };
            let members = members.into_iter().filter(|(_, has)| *has & state == state);
            members.map(|(&end, &state)| group.record_of(subnet.gid(end), state)).collect()
        })
    }

    pub fn join(
        &mut self,
        subnet: &Subnet,
        sender: End,
        query: &Query<MemberRecord>,
    ) -> Result<MemberRecord, Status> {
        let wanted = check_sender(subnet, sender, query)?;
        let existing = self.lids.get(&wanted.group).map(|lid| &self.by_lid[lid]);
        let state = existing.and_then(|group| group.members.get(&sender)).copied();
        if state.is_none() && self.memberships >= MAX_MEMBERSHIPS {
            return Err(status::NO_RESOURCES);
        }
        let lid = match existing {
            None => self.create(subnet, sender, query)?,
            // A slow port may join: flow control holds the senders back, and no packet is lost.
            Some(group)
                if group.fits(query) && group.record.mtu <= subnet.link_capacity(sender).mtu =>
            {
                group.lid()
            }
            Some(_) => return Err(status::INVALID),
        };
        let state = state.unwrap_or(0) | wanted.join_state;
        self.set_state(lid, sender, state);
        Ok(self.by_lid[&lid].record_of(wanted.port, state))
    }

    pub fn leave(
        &mut self,
        subnet: &Subnet,
        sender: End,
        query: &Query<MemberRecord>,
    ) -> Result<MemberRecord, Status> {
        let wanted = check_sender(subnet, sender, query)?;
        let group = &self.by_lid[self.lids.get(&wanted.group).ok_or(status::INVALID)?];
        let state = group.members.get(&sender).filter(|&state| state & wanted.join_state != 0);
        let state = state.ok_or(status::INVALID)? & !wanted.join_state;
        let record = group.record_of(wanted.port, state);
        self.set_state(record.lid, sender, state);
        Ok(record)
    }

    /// Returns the new group's LID.
    fn create(
        &mut self,
        subnet: &Subnet,
        sender: End,
        query: &Query<MemberRecord>,
    ) -> Result<u16, Status> {
        let (mut record, components) = (query.template.clone(), query.components);
        if record.join_state & FULL == 0 {
            return Err(status::INVALID);
        }
        // Without a GID, the sender leaves its choice to the administrator.
        let has_gid = record.group != [0; 16];
        if !components.has(TO_CREATE) {
            return Err(status::INSUFFICIENT_COMPONENTS);
        }
        if has_gid && record.group[0] != 0xff {
            return Err(status::INVALID_GID);
        }
        let [mtu, rate, life] = limits(query);
        let link = subnet.link_capacity(sender);
        let gbps = if link.gbps.is_finite() { link.gbps } else { 0.0 };
        let is_in_partition = is_default_partition(record.partition_key);
        let (true, Some(mtu), Some(rate), Some(life)) = (
            is_in_partition,
            mtu.mtu(subnet.common_mtu.min(link.mtu)),
            // IPoIB gives all its groups the broadcast group's rate.
            rate.rate(gbps.max(BROADCAST_RATE.1)),
            life.packet_life(true),
        ) else {
            return Err(status::INVALID);
        };
        (record.mtu, record.rate, record.packet_life) = (mtu, rate, life);
        record.hop_limit = components.given(HOP_LIMIT, record.hop_limit).unwrap_or(0);
        record.scope = match has_gid {
            true => record.group[1] & 15,
            false => components.given(SCOPE, record.scope).unwrap_or(LINK_LOCAL_SCOPE),
        };

        // The GID that the administrator chooses has its signature, the subnet prefix and the LID.
        let own_gid = |lid: u16| {
            let start = 0xff10_a01b | u128::from(record.scope) << 16;
            (start << 96 | u128::from(subnet.prefix) << 32 | u128::from(lid)).to_be_bytes()
        };
        let mut lids = (FIRST_MULTICAST_LID..).take(subnet.multicast_capacity.into());
        let is_free = |lid: &u16| {
            !self.by_lid.contains_key(lid) && (has_gid || !self.lids.contains_key(&own_gid(*lid)))
        };
        let created = self.by_lid.values().filter(|group| group.creator == Some(sender)).count();
        let lid = lids
            .find(is_free)
            .filter(|_| created < MAX_GROUPS_PER_CREATOR)
            .ok_or(status::NO_RESOURCES)?;
        (record.group, record.lid) = (if has_gid { record.group } else { own_gid(lid) }, lid);
        self.insert(record, Some(sender));
        Ok(lid)
    }

    fn insert(&mut self, mut record: MemberRecord, creator: Option<End>) {
        (record.port, record.join_state, record.partition_key) = ([0; 16], 0, DEFAULT_PARTITION);
        (record.mtu_selector, record.rate_selector, record.life_selector) =
            (EXACTLY, EXACTLY, EXACTLY);
        self.lids.insert(record.group, record.lid);
        self.by_lid.insert(record.lid, Group { record, creator, members: BTreeMap::new() });
    }

    /// Sets a port's join state, where 0 is no member. A group ends with its last full member.
    fn set_state(&mut self, lid: u16, port: End, state: u8) {
        let Some(group) = self.by_lid.get_mut(&lid) else { return };
        self.changed.insert(lid);
        self.memberships -= group.members.len();
        match state {
            0 => group.members.remove(&port),
            _ => group.members.insert(port, state),
        };
        if group.creator.is_none() || group.members.values().any(|state| state & FULL != 0) {
            self.memberships += group.members.len();
        } else {
            self.lids.remove(&group.record.group);
            self.by_lid.remove(&lid);
        }
    }
}

/// The record of a join or a leave, if it is complete, and about the sender's own port.
fn check_sender<'a>(
    subnet: &Subnet,
    sender: End,
    query: &'a Query<MemberRecord>,
) -> Result<&'a MemberRecord, Status> {
    let wanted = &query.template;
    if !query.components.has(TO_JOIN) {
        Err(status::INSUFFICIENT_COMPONENTS)
    } else if wanted.join_state == 0 {
        Err(status::INVALID)
    } else if subnet.port_with_gid(wanted.port) != Some(sender) {
        Err(status::DENIED)
    } else {
        Ok(wanted)
    }
}
