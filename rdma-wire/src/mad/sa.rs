//! Queries to the subnet administrator.

use super::layout::{Field, bits, bytes, record};
use super::{Attribute, Mad, attribute};

/// The management class.
pub const CLASS: u8 = 0x03;

const DATA: usize = 56;

/// A request for one path between two GIDs, which can be used in both directions.
pub fn get_path(source_gid: [u8; 16], destination_gid: [u8; 16]) -> Mad {
    // The fields that must match: both GIDs, `reversible` and `path_count`.
    const COMPONENTS: u64 = 1 << 2 | 1 << 3 | 1 << 11 | 1 << 12;
    let mut mad = attribute::get(CLASS, 2, PathRecord::ID).emit();
    COMPONENTS.write(&mut mad, bytes(48, 8));
    let wanted = PathRecord {
        source_gid,
        destination_gid,
        reversible: true,
        path_count: 1,
        ..PathRecord::default()
    };
    wanted.write(&mut mad, bytes(DATA, PathRecord::LEN));
    mad
}

attributes! {
    class CLASS, offset DATA;
    PathRecord = 0x35,
}

record! {
    /// How to get from one port to another.
    #[non_exhaustive]
    pub struct PathRecord {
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
        /// The code of the smallest [`Mtu`](crate::Mtu) on the way.
        mtu: u8 = bits(54, 2, 6),
        /// The code of the slowest link's rate, as in `ibv_rate`.
        rate: u8 = bits(55, 2, 6),
        /// A packet is under way for at most 4.096 µs × 2^`packet_life`.
        packet_life: u8 = bits(56, 2, 6),
    }
}

impl PathRecord {
    /// The length on the wire.
    pub const LEN: usize = 64;

    /// Reads a record that stands alone.
    pub fn from_bytes(record: &[u8; Self::LEN]) -> Self {
        Self::read(record, bytes(0, Self::LEN))
    }
}
