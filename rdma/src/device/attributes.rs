use rdma_sys::ibv_device_attr_ex;

use super::text_of;

/// A device's identity and limits.
#[derive(Clone)]
pub struct DeviceAttributes {
    raw: ibv_device_attr_ex,
    completion_vectors: u32,
}

fn count(value: i32) -> u32 {
    value.max(0) as u32
}

fn depth(value: i32) -> u8 {
    value.clamp(0, 255) as u8
}

impl DeviceAttributes {
    pub(super) fn new(raw: ibv_device_attr_ex, completion_vectors: i32) -> Self {
        Self { raw, completion_vectors: count(completion_vectors).max(1) }
    }

    getters! { this:
        /// The firmware's version.
        firmware_version: String = text_of(&this.raw.orig_attr.fw_ver);
        /// The vendor's IEEE identifier.
        vendor_id: u32 = this.raw.orig_attr.vendor_id;
        /// The vendor's number for this model.
        vendor_part_id: u32 = this.raw.orig_attr.vendor_part_id;
        /// The number of ports, which count from 1.
        port_count: u8 = this.raw.orig_attr.phys_port_cnt;
        /// The size of the largest region, in bytes.
        max_region_len: u64 = this.raw.orig_attr.max_mr_size;
        /// The most regions.
        max_regions: u32 = count(this.raw.orig_attr.max_mr);
        /// The most queue pairs.
        max_queue_pairs: u32 = count(this.raw.orig_attr.max_qp);
        /// The most requests in one send or receive queue.
        max_queue_depth: u32 = count(this.raw.orig_attr.max_qp_wr);
        /// The most segments in one request.
        max_segments: u32 = count(this.raw.orig_attr.max_sge);
        /// The most entries in one completion queue.
        max_completions: u32 = count(this.raw.orig_attr.max_cqe);
        /// The most reads and atomics that a queue pair can serve at once.
        max_responder_depth: u8 = depth(this.raw.orig_attr.max_qp_rd_atom);
        /// The most reads and atomics that a queue pair can have outstanding.
        max_initiator_depth: u8 = depth(this.raw.orig_attr.max_qp_init_rd_atom);
        /// The most requests in one shared receive queue.
        max_shared_depth: u32 = count(this.raw.orig_attr.max_srq_wr);
        /// The most segments in one request of a shared receive queue.
        max_shared_segments: u32 = count(this.raw.orig_attr.max_srq_sge);
        /// The number of interrupt vectors that completion queues can be spread over.
        completion_vectors: u32 = this.completion_vectors;
        /// The rate of the clock behind completion timestamps, in kHz, or 0.
        clock_khz: u64 = this.raw.hca_core_clock;
        /// Everything that the device reported.
        as_raw: &ibv_device_attr_ex = &this.raw;
    }
}

debug_as!(DeviceAttributes, this { raw: this.raw });
