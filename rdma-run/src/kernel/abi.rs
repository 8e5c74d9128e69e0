//! The old-style uverbs commands, laid out as in Linux's `include/uapi/rdma/ib_user_verbs.h`.
//!
//! A request is given without the response pointer that its plain form begins with.

use crate::host::{Grh, Path};

abi! {
    struct DeviceAttributes {
        firmware: u64, node_guid: [u8; 8], system_guid: [u8; 8], max_mr_size: u64, page_sizes: u64,
        vendor_id: u32, vendor_part_id: u32, hardware_version: u32, max_qp: u32, max_qp_wr: u32,
        flags: u32, max_sge: u32, max_sge_rd: u32, max_cq: u32, max_cqe: u32, max_mr: u32,
        max_pd: u32, max_qp_rd_atom: u32, max_ee_rd_atom: u32, max_res_rd_atom: u32,
        max_qp_init_rd_atom: u32, max_ee_init_rd_atom: u32, atomic_cap: u32, max_ee: u32,
        max_rdd: u32, max_mw: u32, max_raw_qp: [u32; 2], max_mcast_grp: u32,
        max_mcast_qp_attach: u32, max_total_mcast_qp_attach: u32, max_ah: u32, max_fmr: [u32; 2],
        max_srq: u32, max_srq_wr: u32, max_srq_sge: u32, max_pkeys: u16, ack_delay: u8,
        port_count: u8, reserved: u32,
    }
    struct DeviceResponse {
        attributes: DeviceAttributes, mask: u32, response_length: u32, odp: u64,
        odp_by_transport: [u32; 4], timestamp_mask: u64, clock_khz: u64, flags: u64,
    }
    struct PortResponse {
        capabilities: u32, max_message: u32, violations: [u32; 2], gid_table_length: u32,
        pkey_table_length: u16, lid: u16, sm_lid: u16, state: u8, max_mtu: u8, active_mtu: u8,
        lmc: u8, max_vl: u8, sm_sl: u8, subnet_timeout: u8, init_type: u8, width: u8, speed: u8,
        physical_state: u8, link_layer: u8, flags: u8, reserved: u8,
    }
    struct GidResponse { gid: [u8; 16], index: u32, port: u32, kind: u32, interface: u32 }

    struct RegisterRegion { start: u64, length: u64, iova: u64, domain: u32, access: u32 }
    struct AllocateWindow { domain: u32, kind: u8, reserved: [u8; 3] }
    struct CreateCq { user_handle: u64, entries: u32, vector: u32, channel: i32, mask: u32, flags: u32, reserved: u32 }
    struct CreateSrq { user_handle: u64, domain: u32, max_wr: u32, max_sge: u32, limit: u32 }
    struct ModifySrq { handle: u32, mask: u32, max_wr: u32, limit: u32 }

    struct Capacity { send_wr: u32, receive_wr: u32, send_sge: u32, receive_sge: u32, inline: u32 }
    struct CreateQp {
        user_handle: u64, domain: u32, send_queue: u32, receive_queue: u32, shared_queue: u32,
        capacity: Capacity, signal_all: u8, transport: u8, has_shared_queue: u8, reserved: u8,
        mask: u32, flags: u32,
    }
    struct QpCreated { handle: u32, number: u32, capacity: Capacity, reserved: u32 }
    struct QpPath {
        dgid: [u8; 16], flow_label: u32, dlid: u16, reserved: u16, sgid_index: u8, hop_limit: u8,
        traffic_class: u8, service_level: u8, path_bits: u8, rate: u8, is_global: u8, port: u8,
    }
    /// The request that modifies a queue pair.
    struct QpAttributes {
        path: QpPath, alternate_path: QpPath, handle: u32, mask: u32, queue_key: u32, rq_psn: u32,
        sq_psn: u32, dest_qp_num: u32, access: u32, pkey_index: u16, alternate_pkey_index: u16,
        state: u8, current_state: u8, path_mtu: u8, migration: u8, notify_drained: u8,
        max_rd_atomic: u8, max_dest_rd_atomic: u8, min_rnr_timer: u8, port: u8, timeout: u8,
        retry_count: u8, rnr_retry: u8, alternate: [u8; 2], reserved: [u8; 2],
    }

    struct HandlePath {
        dgid: [u8; 16], flow_label: u32, sgid_index: u8, hop_limit: u8, traffic_class: u8,
        reserved: u8, dlid: u16, service_level: u8, path_bits: u8, rate: u8, is_global: u8,
        port: u8, padding: u8,
    }
    struct CreateHandle { user_handle: u64, domain: u32, reserved: u32, path: HandlePath }
    struct Membership { gid: [u8; 16], handle: u32, lid: u16, reserved: u16 }
}

/// The two forms hold the same fields in different orders.
macro_rules! into_path {
    ($($form:ident)*) => {$(
        impl From<$form> for Path {
            fn from(form: $form) -> Self {
                let $form { dgid, sgid_index, hop_limit, traffic_class, flow_label, .. } = form;
                let grh = Grh { dgid: dgid.into(), sgid_index, hop_limit, traffic_class, flow_label };
                let $form { dlid, service_level, is_global, .. } = form;
                Self { dlid, service_level, grh: (is_global != 0).then_some(grh) }
            }
        }
    )*};
}

into_path!(QpPath HandlePath);

impl DeviceAttributes {
    /// A device that has nothing.
    pub const NONE: Self = zerocopy::transmute!([0u8; size_of::<DeviceAttributes>()]);
}
