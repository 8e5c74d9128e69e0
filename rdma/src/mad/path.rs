//! [`PathRecord`], and the query that gets one from the subnet administrator.
//! `QueuePair::connect_along` connects with it.

#![forbid(unsafe_code)]

use std::time::Duration;

use rdma_wire::mad::sa;

use super::Agent;
use crate::{Deadline, Error, ErrorKind, Gid, Mtu, Result};

/// The subnet administrator's description of a path from one InfiniBand port to another, for
/// [`connect_along`](crate::QueuePair::connect_along).
#[doc(alias("ibv_sa_path_rec", "ibv_path_record"))]
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PathRecord(pub(crate) sa::PathRecord);

impl PathRecord {
    /// Reads a record in its wire form, such as one from a cache.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::InvalidInput`] if either LID is zero, or the MTU code is not valid.
    pub fn from_bytes(bytes: &[u8; 64]) -> Result<Self> {
        Self::checked(sa::PathRecord::from_bytes(bytes))
    }

    fn checked(record: sa::PathRecord) -> Result<Self> {
        let sa::PathRecord { source_lid, destination_lid, mtu, .. } = record;
        require!(
            source_lid != 0 && destination_lid != 0 && (1..=5).contains(&mtu),
            "the path record is unusable: it leads from LID {source_lid} to LID {destination_lid} \
             with MTU code {mtu}"
        );
        Ok(Self(record))
    }

    getters! { this:
        /// Where the path starts.
        #[doc(alias = "sgid")]
        source_gid: Gid = this.0.source_gid.into();
        /// Where it ends.
        #[doc(alias = "dgid")]
        destination_gid: Gid = this.0.destination_gid.into();
        /// The LID to send from.
        #[doc(alias = "slid")]
        source_lid: u16 = this.0.source_lid;
        /// The destination's LID, or that of the router on the way.
        #[doc(alias = "dlid")]
        destination_lid: u16 = this.0.destination_lid;
        /// The service level.
        service_level: u8 = this.0.service_level;
        /// The partition.
        #[doc(alias = "pkey")]
        partition_key: u16 = this.0.partition_key;
        /// The smallest MTU on the way.
        mtu: Mtu = Mtu::nearest(this.0.mtu.into());
        /// How many routers a packet may pass; 0 if it needs no global header.
        hop_limit: u8 = this.0.hop_limit;
        /// The longest time that a packet can take on this path. Codes above 31 are read as 31.
        #[doc(alias = "packet_life_time")]
        packet_lifetime: Duration = Duration::from_nanos(4096 << this.0.packet_life.min(31));
    }

    /// The slowest link's signalling rate in Gb/s, if this version knows its code.
    #[doc(alias("ibv_rate", "ibv_rate_to_mbps", "ibv_rate_to_mult", "mbps_to_ibv_rate"))]
    #[doc(alias = "mult_to_ibv_rate")]
    pub fn rate_gbps(&self) -> Option<f64> {
        sa::rate_gbps(self.0.rate)
    }
}

impl Agent {
    /// Asks the subnet administrator for a path that works in both directions. It retries until the
    /// deadline, so it succeeds even if a standby manager takes over meanwhile.
    ///
    /// # Errors
    ///
    /// - [`ErrorKind::NoPath`] if the port has no subnet manager, or there is no such path.
    /// - [`ErrorKind::Protocol`] if the response is malformed.
    /// - [`ErrorKind::InvalidInput`] if the record in it has no valid LIDs or MTU.
    /// - [`ErrorKind::TimedOut`] at the deadline.
    pub fn path_record(
        &mut self,
        source: Gid,
        destination: Gid,
        deadline: impl Into<Deadline>,
    ) -> Result<PathRecord> {
        let request = sa::get_path(source.octets(), destination.octets());
        match self.ask_administrator(&request, deadline.into())? {
            Ok(record) => PathRecord::checked(record),
            Err(status) => {
                let message = format!(
                    "the subnet administrator has no path from {source} to {destination} \
                     (status {status:#06x}); check that both ports are active and share a \
                     partition, or that a router leads there"
                );
                Err(Error::new(ErrorKind::NoPath, message))
            }
        }
    }
}
