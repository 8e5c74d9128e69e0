//! The port's counters.

use crate::shm::Tally;

macro_rules! counters {
    ($($(#[$doc:meta])* $name:ident,)*) => {
        /// Counters, under the names that Linux's rxe and mlx5 drivers give them where they have them.
        #[derive(Clone, Debug, Default)]
        #[repr(C)]
        pub struct Counters {
            $($(#[$doc])* pub $name: u64,)*
        }

        impl Counters {
            pub fn list(&self) -> Vec<(&'static str, u64)> {
                vec![$((stringify!($name), self.$name),)*]
            }
        }
    };
}

impl Counters {
    #[inline]
    pub fn add_messages(&mut self, count: u64, bytes: u64, in_shared_memory: bool) {
        self.messages += count;
        self.message_bytes += bytes;
        self.shm_messages += if in_shared_memory { count } else { 0 };
    }

    /// For those that never wait in the send queue.
    #[inline]
    pub fn add_direct_requests(&mut self, count: u64, bytes: u64) {
        self.shm_direct_requests += count;
        self.add_messages(count, bytes, true);
    }

    /// With the traffic of direct requests, which the rings keep.
    pub fn including(&self, direct: Tally) -> Self {
        Self {
            sent_pkts: self.sent_pkts.wrapping_add(direct.sent_packets),
            sent_bytes: self.sent_bytes.wrapping_add(direct.sent_bytes),
            rcvd_pkts: self.rcvd_pkts.wrapping_add(direct.received_packets),
            rcvd_bytes: self.rcvd_bytes.wrapping_add(direct.received_bytes),
            ..self.clone()
        }
    }
}

counters! {
    sent_pkts,
    rcvd_pkts,
    sent_bytes,
    rcvd_bytes,
    duplicate_request,
    out_of_seq_request,
    rcvd_rnr_err,
    send_rnr_err,
    rcvd_seq_err,
    /// ACKs that waited behind READ or atomic responses.
    ack_deferred,
    retry_exceeded_err,
    retry_rnr_exceeded_err,
    /// Times that a requester went back, or probed a silent peer.
    completer_retry_err,
    /// Datagrams that the socket refused.
    send_err,
    link_downed,
    rdma_sends,
    rdma_recvs,
    rx_icrc_errors,
    /// Packets that did not parse, or that no queue pair would take.
    rx_discards,
    /// UC and UD messages that found no receive, or none large enough.
    out_of_buffer,
    np_ecn_marked_roce_packets,
    np_cnp_sent,
    rp_cnp_handled,
    injected_faults,
    /// One-sided requests that this end carried out by itself, in memory that the peer shares.
    shm_direct_requests,
    /// Payloads that were left for the peer to pull.
    shm_pulls,
    /// SENDs, WRITEs, READs and atomics that this end posted, and that succeeded.
    messages,
    message_bytes,
    shm_messages,
    /// WRITEs, READs and atomics that this end carried out for a peer.
    served_requests,
    /// Request packets that were sent again.
    retransmissions,
    /// Work requests that failed, apart from those that were only flushed.
    failed_requests,
}
