//! The verbs that `verbs.h` defines as `static inline`, and so no library exports.
//!
//! Each has the contract of its C namesake: pointers are live objects of one provider.

#![allow(clippy::missing_safety_doc, reason = "the contract is that of the C function")]

use core::ffi::{c_int, c_uint, c_void};
use core::mem::offset_of;
use core::ptr::null_mut;

use libc::EOPNOTSUPP;

use crate::*;

/// Reads an operation from the `verbs_context` that ends in `$context`, if the provider has it.
///
/// That struct grows at its front, so an older provider allocated only its tail: no reference to the
/// whole may be formed, and the size must be checked before the slot is read.
macro_rules! extended_operation {
    ($context:expr, $operation:ident) => {{
        let context: *mut ibv_context = $context;
        let field =
            |offset: usize| context.wrapping_byte_sub(offset_of!(verbs_context, context) - offset);
        let offset = offset_of!(verbs_context, $operation);
        let present = (*context).abi_compat.addr() == usize::MAX
            && *field(offset_of!(verbs_context, sz)).cast::<usize>()
                >= size_of::<verbs_context>() - offset;
        if present { *typed(field(offset), |whole| whole.$operation) } else { None }
    }};
}

/// Gives a pointer the type of the field that `_field` names.
fn typed<T>(slot: *mut ibv_context, _field: fn(verbs_context) -> T) -> *mut T {
    slot.cast()
}

/// Ports verbs that call an optional operation, and fail with the value after `else` without it.
macro_rules! optional_verbs {
    ($(fn $name:ident($($argument:ident: $type:ty),*) -> $output:ty = $operation:expr, else $failure:expr;)*) => {$(
        #[doc = concat!("See `", stringify!($name), "(3)`.")]
        #[inline]
        pub unsafe fn $name($($argument: $type),*) -> $output {
            // SAFETY: the caller passes live objects, and the operation is their provider's own.
            unsafe {
                match $operation {
                    Some(operation) => operation($($argument),*),
                    None => {
                        set_errno(EOPNOTSUPP);
                        $failure
                    }
                }
            }
        }
    )*};
}

optional_verbs! {
    fn ibv_post_send(qp: *mut ibv_qp, wr: *mut ibv_send_wr, bad: *mut *mut ibv_send_wr) -> c_int
        = (*(*qp).context).ops.post_send, else EOPNOTSUPP;
    fn ibv_post_recv(qp: *mut ibv_qp, wr: *mut ibv_recv_wr, bad: *mut *mut ibv_recv_wr) -> c_int
        = (*(*qp).context).ops.post_recv, else EOPNOTSUPP;
    fn ibv_post_srq_recv(srq: *mut ibv_srq, wr: *mut ibv_recv_wr, bad: *mut *mut ibv_recv_wr) -> c_int
        = (*(*srq).context).ops.post_srq_recv, else EOPNOTSUPP;
    fn ibv_poll_cq(cq: *mut ibv_cq, entries: c_int, wc: *mut ibv_wc) -> c_int
        = (*(*cq).context).ops.poll_cq, else -EOPNOTSUPP;
    fn ibv_req_notify_cq(cq: *mut ibv_cq, solicited_only: c_int) -> c_int
        = (*(*cq).context).ops.req_notify_cq, else EOPNOTSUPP;
    fn ibv_alloc_mw(pd: *mut ibv_pd, kind: ibv_mw_type) -> *mut ibv_mw
        = (*(*pd).context).ops.alloc_mw, else null_mut();
    fn ibv_bind_mw(qp: *mut ibv_qp, mw: *mut ibv_mw, bind: *mut ibv_mw_bind) -> c_int
        = (*(*mw).context).ops.bind_mw, else EOPNOTSUPP;
    fn ibv_dealloc_mw(mw: *mut ibv_mw) -> c_int
        = (*(*mw).context).ops.dealloc_mw, else EOPNOTSUPP;
    fn ibv_create_cq_ex(context: *mut ibv_context, attr: *mut ibv_cq_init_attr_ex) -> *mut ibv_cq_ex
        = extended_operation!(context, create_cq_ex), else null_mut();
    fn ibv_modify_cq(cq: *mut ibv_cq, attr: *mut ibv_modify_cq_attr) -> c_int
        = extended_operation!((*cq).context, modify_cq), else EOPNOTSUPP;
    fn ibv_create_qp_ex(context: *mut ibv_context, attr: *mut ibv_qp_init_attr_ex) -> *mut ibv_qp
        = extended_operation!(context, create_qp_ex), else null_mut();
    fn ibv_modify_qp_rate_limit(qp: *mut ibv_qp, attr: *mut ibv_qp_rate_limit_attr) -> c_int
        = extended_operation!((*qp).context, modify_qp_rate_limit), else EOPNOTSUPP;
    fn ibv_create_srq_ex(context: *mut ibv_context, attr: *mut ibv_srq_init_attr_ex) -> *mut ibv_srq
        = extended_operation!(context, create_srq_ex), else null_mut();
    fn ibv_alloc_td(context: *mut ibv_context, attr: *mut ibv_td_init_attr) -> *mut ibv_td
        = extended_operation!(context, alloc_td), else null_mut();
    fn ibv_dealloc_td(td: *mut ibv_td) -> c_int
        = extended_operation!((*td).context, dealloc_td), else EOPNOTSUPP;
    fn ibv_alloc_parent_domain(
        context: *mut ibv_context, attr: *mut ibv_parent_domain_init_attr
    ) -> *mut ibv_pd = extended_operation!(context, alloc_parent_domain), else null_mut();
    fn ibv_query_rt_values_ex(context: *mut ibv_context, values: *mut ibv_values_ex) -> c_int
        = extended_operation!(context, query_rt_values), else EOPNOTSUPP;
    fn ibv_advise_mr(
        pd: *mut ibv_pd, advice: ib_uverbs_advise_mr_advice, flags: u32,
        segments: *mut ibv_sge, count: u32
    ) -> c_int = extended_operation!((*pd).context, advise_mr), else EOPNOTSUPP;
}

/// Ports verbs that call a method of an extended queue, which has each that it was created with.
macro_rules! queue_methods {
    ($queue:ty { $(fn $name:ident = $method:ident($($argument:ident: $type:ty),*) $(-> $output:ty)?;)* }) => {$(
        #[doc = concat!("`", stringify!($name), "`. The queue must have been created with it.")]
        #[inline]
        pub unsafe fn $name(queue: *mut $queue $(, $argument: $type)*) $(-> $output)? {
            // SAFETY: the caller passes a live queue that has this method.
            unsafe { (*queue).$method.unwrap_unchecked()(queue $(, $argument)*) }
        }
    )*};
}

queue_methods!(ibv_qp_ex {
    fn ibv_wr_start = wr_start();
    fn ibv_wr_complete = wr_complete() -> c_int;
    fn ibv_wr_abort = wr_abort();
    fn ibv_wr_send = wr_send();
    fn ibv_wr_send_imm = wr_send_imm(immediate: __be32);
    fn ibv_wr_send_inv = wr_send_inv(key: u32);
    fn ibv_wr_rdma_read = wr_rdma_read(key: u32, address: u64);
    fn ibv_wr_rdma_write = wr_rdma_write(key: u32, address: u64);
    fn ibv_wr_rdma_write_imm = wr_rdma_write_imm(key: u32, address: u64, immediate: __be32);
    fn ibv_wr_atomic_cmp_swp = wr_atomic_cmp_swp(key: u32, address: u64, compare: u64, swap: u64);
    fn ibv_wr_atomic_fetch_add = wr_atomic_fetch_add(key: u32, address: u64, add: u64);
    fn ibv_wr_bind_mw = wr_bind_mw(mw: *mut ibv_mw, key: u32, info: *const ibv_mw_bind_info);
    fn ibv_wr_local_inv = wr_local_inv(key: u32);
    fn ibv_wr_set_ud_addr = wr_set_ud_addr(ah: *mut ibv_ah, number: u32, queue_key: u32);
    fn ibv_wr_set_inline_data = wr_set_inline_data(data: *mut c_void, len: usize);
    fn ibv_wr_set_sge = wr_set_sge(key: u32, address: u64, len: u32);
    fn ibv_wr_set_sge_list = wr_set_sge_list(count: usize, segments: *const ibv_sge);
});

queue_methods!(ibv_cq_ex {
    fn ibv_start_poll = start_poll(attr: *mut ibv_poll_cq_attr) -> c_int;
    fn ibv_next_poll = next_poll() -> c_int;
    fn ibv_end_poll = end_poll();
    fn ibv_wc_read_opcode = read_opcode() -> ibv_wc_opcode;
    fn ibv_wc_read_vendor_err = read_vendor_err() -> u32;
    fn ibv_wc_read_byte_len = read_byte_len() -> u32;
    fn ibv_wc_read_imm_data = read_imm_data() -> __be32;
    fn ibv_wc_read_qp_num = read_qp_num() -> u32;
    fn ibv_wc_read_src_qp = read_src_qp() -> u32;
    fn ibv_wc_read_wc_flags = read_wc_flags() -> c_uint;
    fn ibv_wc_read_slid = read_slid() -> u32;
    fn ibv_wc_read_sl = read_sl() -> u8;
    fn ibv_wc_read_dlid_path_bits = read_dlid_path_bits() -> u8;
    fn ibv_wc_read_completion_ts = read_completion_ts() -> u64;
});

/// `ibv_inc_rkey`: the next key of a memory window, which differs in its low byte only.
pub const fn ibv_inc_rkey(key: u32) -> u32 {
    key & !0xff | key.wrapping_add(1) & 0xff
}

/// `ibv_port_attr` as rdma-core has defined it since XDR, whose speed outgrew `active_speed`.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct PortAttributes {
    /// The fields that every version has.
    pub base: ibv_port_attr,
    /// The speed code, or 0 from an older library.
    pub active_speed_ex: u32,
}

impl Table {
    /// The `ibv_query_port` macro. The exported function of that name misses the newer fields.
    pub unsafe fn query_port(
        &self,
        context: *mut ibv_context,
        port: u8,
        attributes: &mut PortAttributes,
    ) -> c_int {
        *attributes = PortAttributes::default();
        let out: *mut PortAttributes = attributes;
        // SAFETY: the context is live, and `out` is as large as either call is told or assumes.
        unsafe {
            match extended_operation!(context, query_port) {
                Some(query) => query(context, port, out.cast(), size_of::<PortAttributes>()),
                None => (self.ibv_query_port)(context, port, out.cast()),
            }
        }
    }

    /// `ibv_query_device_ex`. What the provider cannot tell stays zero.
    pub unsafe fn query_device(
        &self,
        context: *mut ibv_context,
        attributes: &mut ibv_device_attr_ex,
    ) -> c_int {
        *attributes = ibv_device_attr_ex::default();
        // SAFETY: the context is live, and the size is that of `attributes`.
        unsafe {
            if let Some(query) = extended_operation!(context, query_device_ex) {
                let result = query(context, null_mut(), attributes, size_of_val(attributes));
                if result != EOPNOTSUPP && result != libc::ENOSYS {
                    return result;
                }
            }
            (self.ibv_query_device)(context, &mut attributes.orig_attr)
        }
    }

    /// The `ibv_reg_mr` macro: only the newer entry takes the optional access flags. rdma-core
    /// before 28 lacks that entry, and the flags are then left out.
    pub unsafe fn reg_mr(
        &self,
        pd: *mut ibv_pd,
        address: *mut c_void,
        len: usize,
        access: c_uint,
    ) -> *mut ibv_mr {
        // SAFETY: the caller's contract.
        unsafe {
            if access & IBV_ACCESS_OPTIONAL_RANGE != 0 {
                let region =
                    (self.ibv_reg_mr_iova2)(pd, address, len, address.addr() as u64, access);
                if !region.is_null() || *libc::__errno_location() != EOPNOTSUPP {
                    return region;
                }
            }
            (self.ibv_reg_mr)(pd, address, len, (access & !IBV_ACCESS_OPTIONAL_RANGE) as c_int)
        }
    }
}

/// The access flags that a device may ignore, such as relaxed ordering.
pub const IBV_ACCESS_OPTIONAL_RANGE: c_uint = (1 << 30) - (1 << 20);
