//! The entries of libefa for SRD and for who sent a datagram, as `efadv.h` declares them.

use std::ffi::c_int;
use std::mem;
use std::ptr::null_mut;
use std::sync::OnceLock;

use libloading::Library;

use crate::*;

pub(crate) const SENDERS: Senders = Senders { create_cq, read_gid, handle_number };
pub(crate) const SRD: SrdCalls = SrdCalls { query, create_qp };

const EFADV_WC_EX_WITH_SGID: u64 = 1;
const EFADV_QP_DRIVER_TYPE_SRD: u32 = 0;
const EFADV_DEVICE_ATTR_CAPS_RDMA_READ: u32 = 1 << 0;
const EFADV_DEVICE_ATTR_CAPS_RNR_RETRY: u32 = 1 << 1;
const EFADV_DEVICE_ATTR_CAPS_RDMA_WRITE: u32 = 1 << 3;

#[repr(C)]
#[derive(Default)]
struct DeviceAttributes {
    comp_mask: u64,
    queue_limits: [u32; 4],
    device_caps: u32,
    max_rdma_size: u32,
}

#[repr(C)]
#[derive(Default)]
struct PairOptions {
    comp_mask: u64,
    driver_qp_type: u32,
    flags: u16,
    sl: u8,
    reserved: u8,
}

#[repr(C)]
struct QueueOptions {
    comp_mask: u64,
    wc_flags: u64,
}

#[repr(C)]
struct Queue {
    comp_mask: u64,
    wc_read_sgid: Option<unsafe extern "C" fn(*mut Queue, *mut ibv_gid) -> c_int>,
}

#[repr(C)]
#[derive(Default)]
struct HandleAttributes {
    comp_mask: u64,
    number: u16,
    reserved: [u8; 6],
}

type CreateQueue = unsafe extern "C" fn(
    *mut ibv_context,
    *mut ibv_cq_init_attr_ex,
    *mut QueueOptions,
    u32,
) -> *mut ibv_cq_ex;

type CreatePair = unsafe extern "C" fn(
    *mut ibv_context,
    *mut ibv_qp_init_attr_ex,
    *mut PairOptions,
    u32,
) -> *mut ibv_qp;

/// Older versions of the library lack some.
#[derive(Default)]
struct Entries {
    create_cq: Option<CreateQueue>,
    own_queue: Option<unsafe extern "C" fn(*mut ibv_cq_ex) -> *mut Queue>,
    query_ah: Option<unsafe extern "C" fn(*mut ibv_ah, *mut HandleAttributes, u32) -> c_int>,
    query_device:
        Option<unsafe extern "C" fn(*mut ibv_context, *mut DeviceAttributes, u32) -> c_int>,
    create_qp: Option<CreatePair>,
}

fn entries() -> &'static Entries {
    static ENTRIES: OnceLock<Entries> = OnceLock::new();
    // SAFETY: libibverbs has loaded the library already, and it stays loaded. Each entry has the
    // type that its header declares.
    ENTRIES.get_or_init(|| unsafe {
        let Ok(library) = Library::new("libefa.so.1") else { return Entries::default() };
        let entries = Entries {
            create_cq: library.get(b"efadv_create_cq").ok().map(|entry| *entry),
            own_queue: library.get(b"efadv_cq_from_ibv_cq_ex").ok().map(|entry| *entry),
            query_ah: library.get(b"efadv_query_ah").ok().map(|entry| *entry),
            query_device: library.get(b"efadv_query_device").ok().map(|entry| *entry),
            create_qp: library.get(b"efadv_create_qp_ex").ok().map(|entry| *entry),
        };
        mem::forget(library);
        entries
    })
}

unsafe fn create_cq(
    context: *mut ibv_context,
    attributes: *mut ibv_cq_init_attr_ex,
) -> *mut ibv_cq_ex {
    let Some(create) = entries().create_cq else {
        set_errno(libc::EOPNOTSUPP);
        return null_mut();
    };
    let mut options = QueueOptions { comp_mask: 0, wc_flags: EFADV_WC_EX_WITH_SGID };
    // SAFETY: the entry's contract, and the size is that of the options.
    unsafe { create(context, attributes, &mut options, size_of::<QueueOptions>() as u32) }
}

unsafe fn read_gid(queue: *mut ibv_cq_ex) -> Option<[u8; 16]> {
    let mut gid = ibv_gid::default();
    // SAFETY: the entry's contract. Both members of the union are 16 plain bytes.
    unsafe {
        let own = entries().own_queue?(queue);
        ((*own).wc_read_sgid?(own, &mut gid) == 0).then_some(gid.raw)
    }
}

unsafe fn handle_number(handle: *mut ibv_ah) -> Option<u16> {
    let (mut attributes, size) = (HandleAttributes::default(), size_of::<HandleAttributes>());
    // SAFETY: the entry's contract, and the size is that of the attributes.
    (unsafe { entries().query_ah?(handle, &mut attributes, size as u32) } == 0)
        .then_some(attributes.number)
}

unsafe fn query(context: *mut ibv_context) -> Option<SrdAttributes> {
    let (mut device, size) = (DeviceAttributes::default(), size_of::<DeviceAttributes>());
    let query = entries().create_qp.and(entries().query_device)?;
    // SAFETY: the entry's contract, and the size is that of the attributes.
    (unsafe { query(context, &mut device, size as u32) } == 0).then_some(SrdAttributes {
        reads: device.device_caps & EFADV_DEVICE_ATTR_CAPS_RDMA_READ != 0,
        writes: device.device_caps & EFADV_DEVICE_ATTR_CAPS_RDMA_WRITE != 0,
        has_rnr_retry: device.device_caps & EFADV_DEVICE_ATTR_CAPS_RNR_RETRY != 0,
        max_rdma_len: device.max_rdma_size,
    })
}

unsafe fn create_qp(
    context: *mut ibv_context,
    attributes: *mut ibv_qp_init_attr_ex,
    sl: u8,
) -> *mut ibv_qp {
    let Some(create) = entries().create_qp else {
        set_errno(libc::EOPNOTSUPP);
        return null_mut();
    };
    let mut options =
        PairOptions { driver_qp_type: EFADV_QP_DRIVER_TYPE_SRD, sl, ..PairOptions::default() };
    // SAFETY: the entry's contract, and the size is that of the options.
    unsafe { create(context, attributes, &mut options, size_of::<PairOptions>() as u32) }
}
