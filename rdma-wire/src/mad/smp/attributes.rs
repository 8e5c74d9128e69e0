//! The attributes of subnet management.
//!
//! The IDs, `NodeInfo` and the older fields of `PortInfo` are those of Linux's
//! `include/rdma/ib_smi.h`. The other layouts follow OpenSM's `include/iba/ib_types.h`. An attribute
//! that a subnet manager writes has all its writable fields here, since a Set writes them all.

use super::CLASS;
use crate::mad::Mad;
use crate::mad::layout::{Field, bits, bytes, record};

attributes! {
    class CLASS, offset 64, len 64;
    Notice = 0x02,
    NodeDescription = 0x10,
    NodeInfo = 0x11,
    SwitchInfo = 0x12,
    PortInfo = 0x15,
    PartitionBlock = 0x16,
    SlToVlTable = 0x17,
    ForwardingBlock = 0x19,
    MulticastBlock = 0x1b,
    SmInfo = 0x20,
    MellanoxPortInfo = 0xff90,
}

record! {
    /// A node's name.
    #[non_exhaustive]
    pub struct NodeDescription {
        /// UTF-8, ended by a NUL if it is shorter.
        text: [u8; 64] = bytes(0, 64),
    }
}

record! {
    /// The NodeInfo attribute: a node's type, GUIDs and number of ports.
    #[non_exhaustive]
    pub struct NodeInfo {
        /// The highest version of the common header that the node supports.
        base_version: u8 = bytes(0, 1),
        /// The highest version of subnet management that it supports.
        class_version: u8 = bytes(1, 1),
        /// 1 for a channel adapter, 2 for a switch and 3 for a router.
        node_type: u8 = bytes(2, 1),
        /// The number of physical ports.
        port_count: u8 = bytes(3, 1),
        /// Shared by the nodes of one chassis or host.
        system_guid: u64 = bytes(4, 8),
        /// The node's GUID.
        node_guid: u64 = bytes(12, 8),
        /// The GUID of the port that answers.
        port_guid: u64 = bytes(20, 8),
        /// The size of each port's P_Key table.
        partition_capacity: u16 = bytes(28, 2),
        /// The maker's number for the model.
        device_id: u16 = bytes(30, 2),
        /// The model's revision.
        revision: u32 = bytes(32, 4),
        /// The port by which the request came in.
        local_port: u8 = bytes(36, 1),
        /// The maker's IEEE number.
        vendor_id: u32 = bytes(37, 3),
    }
}

record! {
    /// The SwitchInfo attribute: the size and use of a switch's forwarding tables.
    #[non_exhaustive]
    pub struct SwitchInfo {
        /// The size of the linear forwarding table.
        linear_capacity: u16 = bytes(0, 2),
        /// The size of the multicast forwarding table.
        multicast_capacity: u16 = bytes(4, 2),
        /// The highest LID that it forwards.
        linear_top: u16 = bytes(6, 2),
        /// Three ports for packets that the tables do not cover.
        default_ports: [u8; 3] = bytes(8, 3),
        /// The switch drops a packet after 4.096 µs × 2^`packet_life`.
        packet_life: u8 = bits(11, 0, 5),
        /// A link has come up or gone down. Writing true clears it.
        port_state_changed: bool = bits(11, 5, 1),
        /// Port 0 is *enhanced*: it has a state as an adapter's port has.
        has_enhanced_port0: bool = bits(16, 4, 1),
        /// The highest multicast LID that it forwards, with [`PortInfo::HAS_MULTICAST_TOP`].
        multicast_top: u16 = bytes(18, 2),
    }
}

record! {
    /// A port's addresses and link. The modifier is its number.
    ///
    /// A switch gives the addresses and capabilities on port 0 only. Widths are masks of 1 (1x),
    /// 2 (4x), 4 (8x), 8 (12x) and 16 (2x).
    #[non_exhaustive]
    pub struct PortInfo {
        /// The M_Key that the port asks for, or 0 for none.
        management_key: u64 = bytes(0, 8),
        /// The upper half of the port's GIDs.
        subnet_prefix: u64 = bytes(8, 8),
        /// The first LID.
        lid: u16 = bytes(16, 2),
        /// The LID of the master subnet manager.
        manager_lid: u16 = bytes(18, 2),
        /// The capability mask.
        capabilities: u32 = bytes(20, 4),
        /// The seconds after which an M_Key that no manager uses lapses.
        key_lease: u16 = bytes(26, 2),
        /// The widths that the link may train to.
        width_enabled: u8 = bytes(29, 1),
        /// The widths that the port has.
        width_supported: u8 = bytes(30, 1),
        /// The link's width.
        width_active: u8 = bytes(31, 1),
        /// A mask of 1 (SDR), 2 (DDR) and 4 (QDR).
        speed_supported: u8 = bits(32, 0, 4),
        /// 1 is down, 2 init, 3 armed and 4 active.
        state: u8 = bits(32, 4, 4),
        /// 1 is sleep, 2 polling, 3 disabled, 4 training, 5 up, 6 recovery and 7 under test.
        physical_state: u8 = bits(33, 0, 4),
        /// The physical state to enter when the link is lost.
        link_down_state: u8 = bits(33, 4, 4),
        /// What the M_Key protects.
        key_protection: u8 = bits(34, 0, 2),
        /// The port has 2^`lmc` LIDs.
        lmc: u8 = bits(34, 5, 3),
        /// The link's speed, unless an extended one is active.
        speed_active: u8 = bits(35, 0, 4),
        /// The speeds that the link may train to.
        speed_enabled: u8 = bits(35, 4, 4),
        /// The code of the link's [`Mtu`](crate::Mtu).
        neighbor_mtu: u8 = bits(36, 0, 4),
        /// The service level on which to reach the master subnet manager.
        manager_level: u8 = bits(36, 4, 4),
        /// The most that `operational_lanes` can be.
        lane_capacity: u8 = bits(37, 0, 4),
        /// How much the lanes of high priority may send before the others get a turn.
        high_priority_limit: u8 = bytes(38, 1),
        /// What the subnet manager has kept of the port's earlier settings.
        init_type_reply: u8 = bits(41, 0, 4),
        /// The most that `neighbor_mtu` can be.
        mtu_capacity: u8 = bits(41, 4, 4),
        /// After this many timeouts in a row, a switch drops all packets of the lane for a while.
        stall_count: u8 = bits(42, 0, 3),
        /// A switch drops the packet at the head of a queue after 4.096 µs × 2^`head_of_queue_life`.
        head_of_queue_life: u8 = bits(42, 3, 5),
        /// From 1 to 5, for 1, 2, 4, 8 or 15 virtual lanes of data.
        operational_lanes: u8 = bits(43, 0, 4),
        /// Whether a switch checks the P_Keys of incoming (2) and outgoing (1) packets.
        partition_enforcement: u8 = bits(43, 4, 2),
        /// Whether a switch drops incoming (2) and outgoing (1) raw packets.
        raw_filters: u8 = bits(43, 6, 2),
        /// The counts of wrong M_Keys, P_Keys and Q_Keys. Writing zero clears one.
        violations: [u16; 3] = bytes(44, 6),
        /// Writing true makes the host join its multicast groups again.
        client_reregister: bool = bits(51, 0, 1),
        /// Whether a multicast packet with a wrong P_Key causes no trap.
        multicast_trap_suppression: u8 = bits(51, 1, 2),
        /// A packet crosses the subnet in at most 4.096 µs × 2^`subnet_timeout`.
        subnet_timeout: u8 = bits(51, 3, 5),
        /// How many physical errors the link tolerates before it trains again.
        physical_error_limit: u8 = bits(53, 0, 4),
        /// How many buffer overruns in a row it tolerates.
        overrun_limit: u8 = bits(53, 4, 4),
        /// The link's speed of the second extension, or 0.
        speed_ext2_active: u8 = bits(56, 1, 2),
        /// 2 is XDR.
        speed_ext2_supported: u8 = bits(56, 3, 2),
        /// The speeds of the second extension that the link may train to.
        speed_ext2_enabled: u8 = bits(56, 5, 3),
        /// The second capability mask.
        capabilities2: u16 = bytes(60, 2),
        /// The link's extended speed, or 0.
        speed_ext_active: u8 = bits(62, 0, 4),
        /// A mask of 1 (FDR), 2 (EDR), 4 (HDR) and 8 (NDR).
        speed_ext_supported: u8 = bits(62, 4, 4),
        /// The extended speeds that the link may train to.
        speed_ext_enabled: u8 = bits(63, 3, 5),
    }
}

impl PortInfo {
    /// In `state`: the port has no link.
    pub const DOWN: u8 = 1;
    /// In `state`: the link carries only subnet management.
    pub const INIT: u8 = 2;
    /// In `state`: the port is configured, and receives data.
    pub const ARMED: u8 = 3;
    /// In `state`: the port sends and receives data.
    pub const ACTIVE: u8 = 4;
    /// In `capabilities`: a subnet manager runs on the port.
    pub const IS_MANAGER: u32 = 1 << 1;
    /// In `capabilities`: the `speed_ext` fields are valid.
    pub const HAS_EXTENDED_SPEEDS: u32 = 1 << 14;
    /// In `capabilities`: `capabilities2` is valid.
    pub const HAS_CAPABILITIES2: u32 = 1 << 15;
    /// In `capabilities`: the port heeds `client_reregister`.
    pub const HAS_CLIENT_REREGISTER: u32 = 1 << 25;
    /// In `capabilities`: the switch heeds [`SwitchInfo::multicast_top`].
    pub const HAS_MULTICAST_TOP: u32 = 1 << 30;
    /// In `capabilities2`: the `speed_ext2` fields are valid.
    pub const HAS_EXTENDED_SPEEDS2: u16 = 1 << 11;
}

record! {
    /// Mellanox's addition to [`PortInfo`], which alone tells FDR10 from QDR.
    #[non_exhaustive]
    pub struct MellanoxPortInfo {
        /// The port has FDR10.
        fdr10_supported: bool = bits(7, 7, 1),
        /// The link may train to it.
        fdr10_enabled: bool = bits(11, 7, 1),
        /// The link runs at it.
        fdr10_active: bool = bits(15, 7, 1),
    }
}

record! {
    /// The virtual lane of each service level. On a switch the modifier is `input << 8 | output`.
    #[non_exhaustive]
    pub struct SlToVlTable {
        /// Four bits for each level, with level 0 at the top.
        lanes: u64 = bytes(0, 8),
    }
}

impl SlToVlTable {
    /// The lane of a level from 0 to 15. Lane 15 drops the packet.
    pub fn lane(&self, service_level: u8) -> u8 {
        (self.lanes >> (60 - 4 * (service_level & 15))) as u8 & 15
    }
}

record! {
    /// A part of a switch's linear forwarding table. The modifier is its first LID over 64.
    #[non_exhaustive]
    pub struct ForwardingBlock {
        /// The output port of each LID, or 255 for none.
        ports: [u8; 64] = bytes(0, 64),
    }
}

record! {
    /// A part of a switch's multicast forwarding table: 16 ports of 32 groups. The modifier is
    /// `first_port / 16 << 28 | (first_lid - 0xc000) / 32`.
    #[non_exhaustive]
    pub struct MulticastBlock {
        /// For each group, a bit for each port that gets a copy.
        masks: [u16; 32] = bytes(0, 64),
    }
}

record! {
    /// A part of a port's P_Key table. The modifier is its first index over 32.
    #[non_exhaustive]
    pub struct PartitionBlock {
        /// The top bit of a key makes the port a full member of the partition.
        keys: [u16; 32] = bytes(0, 64),
    }
}

record! {
    /// The state of a subnet manager. The modifier of a Set is a command, such as
    /// [`SmInfo::HAND_OVER`], and its data describe the sender.
    #[non_exhaustive]
    pub struct SmInfo {
        /// The GUID of its port.
        guid: u64 = bytes(0, 8),
        /// The SM_Key. Managers ignore one whose key is not their own.
        key: u64 = bytes(8, 8),
        /// The activity count, which rises while the manager works.
        activity: u32 = bytes(16, 4),
        /// The manager with the highest priority becomes master.
        priority: u8 = bits(20, 0, 4),
        /// 0 is not active, 1 discovering, 2 standby and 3 master.
        state: u8 = bits(20, 4, 4),
        /// The end of the packet's data, past the attribute. Other managers ignore it.
        padding: [u8; 8] = bytes(56, 8),
    }
}

impl SmInfo {
    /// The master asks a standby to take over.
    pub const HAND_OVER: u32 = 1;
    /// The new master confirms a handover.
    pub const ACKNOWLEDGE: u32 = 2;
    /// The master makes a standby inactive.
    pub const DISABLE: u32 = 3;
    /// The master makes an inactive manager stand by.
    pub const STAND_BY: u32 = 4;
    /// The master has a standby discover the subnet again.
    pub const DISCOVER: u32 = 5;
}

record! {
    /// What a trap reports.
    #[non_exhaustive]
    pub struct Notice {
        /// The notice is a standard one, and not a vendor's.
        is_generic: bool = bits(0, 0, 1),
        /// From 0 for fatal to 4 for information.
        urgency: u8 = bits(0, 1, 7),
        /// The sender's [`NodeInfo::node_type`].
        producer: u32 = bytes(1, 3),
        /// What has happened, such as [`Notice::LINK_STATE`].
        number: u16 = bytes(4, 2),
        /// The sender's LID.
        issuer: u16 = bytes(6, 2),
        /// In trap 144, the LID of the port that has changed.
        lid: u16 = bytes(12, 2),
        /// In trap 144, `changes` is valid.
        has_changes: bool = bits(15, 7, 1),
        /// In trap 144, the port's capability mask.
        capabilities: u32 = bytes(16, 4),
        /// In trap 144, what else has changed, such as [`Notice::PRIORITY_CHANGED`].
        changes: u16 = bytes(20, 2),
    }
}

impl Notice {
    /// In `number`: a link of a switch has come up or gone down.
    pub const LINK_STATE: u16 = 128;
    /// In `number`: a port's capabilities, name or subnet manager have changed.
    pub const LOCAL_CHANGE: u16 = 144;
    /// In `changes`: the priority of the port's subnet manager.
    pub const PRIORITY_CHANGED: u16 = 1 << 3;
}
