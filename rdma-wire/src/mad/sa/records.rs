//! The records of subnet administration, and the bits that name their fields in a request.
//!
//! The layouts are rdma-core's `umad_class_port_info`, `umad_sa_mcmember_record` and
//! `ibv_path_record`. The node record and the path record's bits follow OpenSM's
//! `include/iba/ib_types.h`.

use super::{CLASS, DATA};
use crate::mad::layout::{Field, bits, bytes, record};
use crate::mad::smp::NodeInfo;
use crate::mad::{Attribute, Mad};

attributes! {
    class CLASS, offset DATA, len 200;
    ClassPortInfo = 0x01,
    NodeRecord = 0x11,
    PathRecord = 0x35,
    MemberRecord = 0x38,
}

/// An attribute of which a response can hold a table.
pub trait Record: Attribute {
    /// Its length in a table, which is a multiple of 8.
    const LEN: usize;
}

impl Record for ClassPortInfo {
    const LEN: usize = 72;
}

impl Record for NodeRecord {
    const LEN: usize = 112;
}

impl Record for PathRecord {
    const LEN: usize = 64;
}

impl Record for MemberRecord {
    const LEN: usize = 56;
}

/// The signalling rate in Gb/s that a code of `enum ibv_rate` stands for.
pub fn rate_gbps(code: u8) -> Option<f64> {
    const FROM_CODE_2: [f64; 23] = [
        2.5, 10., 30., 5., 20., 40., 60., 80., 120., 14., 56., 112., 168., 25., 100., 200., 300.,
        28., 50., 400., 600., 800., 1200.,
    ];
    FROM_CODE_2.get(usize::from(code).checked_sub(2)?).copied()
}

record! {
    /// What the subnet administrator supports.
    #[non_exhaustive]
    pub struct ClassPortInfo {
        /// The version of the common header.
        base_version: u8 = bytes(0, 1),
        /// The version of the class.
        class_version: u8 = bytes(1, 1),
        /// It has multicast groups.
        has_multicast: bool = bits(2, 6, 1),
        /// A port may join a group as a full member that only sends.
        has_send_only_full_members: bool = bits(5, 6, 1),
        /// It knows the rates from FDR on.
        has_extended_speeds: bool = bits(6, 3, 1),
        /// It responds within 4.096 µs × 2^`response_time`.
        response_time: u8 = bits(7, 3, 5),
    }
}

record! {
    /// A port that has a LID, and its node.
    #[non_exhaustive]
    pub struct NodeRecord {
        /// The port's first LID.
        lid: u16 = bytes(0, 2),
        /// What the node says through that port.
        info: NodeInfo = bytes(4, 40),
        /// The node's name.
        description: [u8; 64] = bytes(44, 64),
    }
}

record! {
    /// A port's membership of a multicast group: the MCMemberRecord.
    #[non_exhaustive]
    pub struct MemberRecord {
        /// The group's GID.
        group: [u8; 16] = bytes(0, 16),
        /// The GID of the member's port.
        port: [u8; 16] = bytes(16, 16),
        /// The Q_Key of the group's datagrams.
        queue_key: u32 = bytes(32, 4),
        /// The group's LID.
        lid: u16 = bytes(36, 2),
        /// The code of the [`Selector`](super::Selector) for `mtu`.
        mtu_selector: u8 = bits(38, 0, 2),
        /// The code of the group's [`Mtu`](crate::Mtu).
        mtu: u8 = bits(38, 2, 6),
        /// For the global header.
        traffic_class: u8 = bytes(39, 1),
        /// The group's P_Key.
        partition_key: u16 = bytes(40, 2),
        /// The code of the selector for `rate`.
        rate_selector: u8 = bits(42, 0, 2),
        /// The code of the [rate](rate_gbps) at which members send.
        rate: u8 = bits(42, 2, 6),
        /// The code of the selector for `packet_life`.
        life_selector: u8 = bits(43, 0, 2),
        /// A packet is under way for at most 4.096 µs × 2^`packet_life`.
        packet_life: u8 = bits(43, 2, 6),
        /// The service level.
        service_level: u8 = bits(44, 0, 4),
        /// For the global header.
        flow_label: u32 = bits(44, 4, 20),
        /// For the global header.
        hop_limit: u8 = bytes(47, 1),
        /// How far the group reaches; 2 is this subnet.
        scope: u8 = bits(48, 0, 4),
        /// A bit for each kind of membership.
        join_state: u8 = bits(48, 4, 4),
    }
}

impl MemberRecord {
    /// In `join_state`: the port sends and receives, and keeps the group in being.
    pub const FULL_MEMBER: u8 = 1;
    /// In `join_state`: the port sends and receives.
    pub const NON_MEMBER: u8 = 1 << 1;
    /// In `join_state`: the port only sends.
    pub const SEND_ONLY_NON_MEMBER: u8 = 1 << 2;
    /// In `join_state`: the port only sends, and keeps the group in being.
    pub const SEND_ONLY_FULL_MEMBER: u8 = 1 << 3;
}

/// The bits that name the fields of a [`MemberRecord`]. A selector's bit is the one below its
/// value's.
#[expect(missing_docs, reason = "each has the name of its field")]
pub mod member_component {
    pub const GROUP: u64 = 1 << 0;
    pub const PORT: u64 = 1 << 1;
    pub const QUEUE_KEY: u64 = 1 << 2;
    pub const LID: u64 = 1 << 3;
    pub const MTU: u64 = 1 << 5;
    pub const TRAFFIC_CLASS: u64 = 1 << 6;
    pub const PARTITION_KEY: u64 = 1 << 7;
    pub const RATE: u64 = 1 << 9;
    pub const PACKET_LIFE: u64 = 1 << 11;
    pub const SERVICE_LEVEL: u64 = 1 << 12;
    pub const FLOW_LABEL: u64 = 1 << 13;
    pub const HOP_LIMIT: u64 = 1 << 14;
    pub const SCOPE: u64 = 1 << 15;
    pub const JOIN_STATE: u64 = 1 << 16;

    /// What a join or a leave must give.
    pub const TO_JOIN: u64 = GROUP | PORT | JOIN_STATE;
    /// What a join must give in order to create the group.
    pub const TO_CREATE: u64 =
        TO_JOIN | QUEUE_KEY | TRAFFIC_CLASS | PARTITION_KEY | SERVICE_LEVEL | FLOW_LABEL;
}

record! {
    /// How to get from one port to another.
    #[non_exhaustive]
    pub struct PathRecord {
        /// The service that the path is for.
        service_id: u64 = bytes(0, 8),
        /// Where the path ends.
        destination_gid: [u8; 16] = bytes(8, 16),
        /// Where it starts.
        source_gid: [u8; 16] = bytes(24, 16),
        /// The destination's LID, or that of the router on the way.
        destination_lid: u16 = bytes(40, 2),
        /// The LID to send from.
        source_lid: u16 = bytes(42, 2),
        /// For the global header.
        flow_label: u32 = bits(44, 4, 20),
        /// For the global header; 0 if none is needed.
        hop_limit: u8 = bytes(47, 1),
        /// For the global header.
        traffic_class: u8 = bytes(48, 1),
        /// The way back has the same properties.
        reversible: bool = bits(49, 0, 1),
        /// In a query, the most paths to return.
        path_count: u8 = bits(49, 1, 7),
        /// The partition.
        partition_key: u16 = bytes(50, 2),
        /// The service level.
        service_level: u8 = bits(53, 4, 4),
        /// The code of the [`Selector`](super::Selector) for `mtu`.
        mtu_selector: u8 = bits(54, 0, 2),
        /// The code of the smallest [`Mtu`](crate::Mtu) on the way.
        mtu: u8 = bits(54, 2, 6),
        /// The code of the selector for `rate`.
        rate_selector: u8 = bits(55, 0, 2),
        /// The code of the slowest link's [rate](rate_gbps).
        rate: u8 = bits(55, 2, 6),
        /// The code of the selector for `packet_life`.
        life_selector: u8 = bits(56, 0, 2),
        /// A packet is under way for at most 4.096 µs × 2^`packet_life`.
        packet_life: u8 = bits(56, 2, 6),
    }
}

impl PathRecord {
    /// Reads a record that stands alone.
    pub fn from_bytes(record: &[u8; Self::LEN]) -> Self {
        Self::read(record, bytes(0, Self::LEN))
    }
}

/// The bits that name the fields of a [`PathRecord`]. A selector's bit is the one below its value's.
#[expect(missing_docs, reason = "each has the name of its field")]
pub mod path_component {
    /// Each half of the ID has a bit.
    pub const SERVICE_ID: u64 = 0b11;
    pub const DESTINATION_GID: u64 = 1 << 2;
    pub const SOURCE_GID: u64 = 1 << 3;
    pub const DESTINATION_LID: u64 = 1 << 4;
    pub const SOURCE_LID: u64 = 1 << 5;
    pub const FLOW_LABEL: u64 = 1 << 8;
    pub const TRAFFIC_CLASS: u64 = 1 << 10;
    pub const REVERSIBLE: u64 = 1 << 11;
    pub const PATH_COUNT: u64 = 1 << 12;
    pub const PARTITION_KEY: u64 = 1 << 13;
    pub const SERVICE_LEVEL: u64 = 1 << 15;
    pub const MTU: u64 = 1 << 17;
    pub const RATE: u64 = 1 << 19;
    pub const PACKET_LIFE: u64 = 1 << 21;
}
