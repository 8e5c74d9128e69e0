//! Performance management: the counters of a port. They stop at their maximum, and never wrap.

use super::layout::{Field, bits, bytes, record};
use super::{Attribute, Mad, attribute};

/// The management class.
pub const CLASS: u8 = 0x04;
/// The port number that asks for the sum of all ports.
pub const ALL_PORTS: u8 = 0xff;

const DATA: usize = 64;

/// A request for an attribute of a port. For [`ClassPortInfo`] the port is 0.
pub fn get<A: Attribute>(port: u8) -> Mad {
    let mut mad = attribute::get(CLASS, 1, A::ID).emit();
    port.write(&mut mad, bytes(DATA + 1, 1));
    mad
}

attributes! {
    class CLASS, offset DATA, len 192;
    ClassPortInfo = 0x01,
    PortCounters = 0x12,
    PortCountersExtended = 0x1d,
}

record! {
    /// Which counters a node has.
    #[non_exhaustive]
    pub struct ClassPortInfo {
        /// It has [`PortCounters::transmit_wait`].
        has_transmit_wait: bool = bits(2, 3, 1),
        /// It has the data counters of [`PortCountersExtended`], and none by kind of address.
        has_extended_data_only: bool = bits(2, 5, 1),
        /// It has the data counters of [`PortCountersExtended`], and those by kind of address.
        has_extended: bool = bits(2, 6, 1),
        /// It takes [`ALL_PORTS`].
        has_all_ports: bool = bits(2, 7, 1),
        /// It has the rest of [`PortCountersExtended`] too.
        has_extended_errors: bool = bits(7, 1, 1),
    }
}

record! {
    /// The narrow counters that every port has.
    #[non_exhaustive]
    pub struct PortCounters {
        /// Minor errors on a lane.
        symbol_errors: u16 = bytes(4, 2),
        /// Times that the link trained again and stayed up.
        link_recoveries: u8 = bytes(6, 1),
        /// Times that it went down.
        link_downed: u8 = bytes(7, 1),
        /// Packets that came with a bad CRC or were malformed.
        receive_errors: u16 = bytes(8, 2),
        /// Packets that an earlier switch had marked as bad.
        remote_errors: u16 = bytes(10, 2),
        /// Packets dropped because the port was down or congested.
        transmit_discards: u16 = bytes(14, 2),
        /// Times that physical errors passed the port's threshold; 4 bits.
        integrity_errors: u8 = bits(19, 0, 4),
        /// Times that the peer sent beyond its credits for long; 4 bits.
        buffer_overruns: u8 = bits(19, 4, 4),
        /// Data sent, in words of four bytes.
        transmit_data: u32 = bytes(24, 4),
        /// Ticks in which the port had data to send, and could not.
        transmit_wait: u32 = bytes(40, 4),
    }
}

record! {
    /// The same counters as in [`PortCounters`], with 64 bits each.
    #[non_exhaustive]
    pub struct PortCountersExtended {
        /// Data sent, in words of four bytes.
        transmit_data: u64 = bytes(8, 8),
        /// See [`PortCounters::symbol_errors`].
        symbol_errors: u64 = bytes(72, 8),
        /// See [`PortCounters::link_recoveries`].
        link_recoveries: u64 = bytes(80, 8),
        /// See [`PortCounters::link_downed`].
        link_downed: u64 = bytes(88, 8),
        /// See [`PortCounters::receive_errors`].
        receive_errors: u64 = bytes(96, 8),
        /// See [`PortCounters::remote_errors`].
        remote_errors: u64 = bytes(104, 8),
        /// See [`PortCounters::transmit_discards`].
        transmit_discards: u64 = bytes(120, 8),
        /// See [`PortCounters::integrity_errors`].
        integrity_errors: u64 = bytes(144, 8),
        /// See [`PortCounters::buffer_overruns`].
        buffer_overruns: u64 = bytes(152, 8),
        /// See [`PortCounters::transmit_wait`].
        transmit_wait: u64 = bytes(168, 8),
    }
}
