//! The table's entries for the shared-memory link.

use std::ptr::NonNull;

use rdma_sys::{RegionMemory, ibv_context, ibv_qp};

use super::qp::Qp;
use super::{Context, Object, region};
use crate::shm::regions;

pub const REGION_MEMORY: RegionMemory =
    RegionMemory { allocate, share: region::share, free: regions::free };

unsafe fn allocate(
    context: *mut ibv_context,
    len: usize,
    peers_write: bool,
) -> Option<NonNull<u8>> {
    // SAFETY: the entry's contract.
    let wanted = unsafe { Context::at(context) }.lock().has_shared_memory();
    wanted.then(|| regions::allocate(len, peers_write))?
}

pub unsafe fn link_name(qp: *mut ibv_qp) -> &'static str {
    // SAFETY: the entry's contract.
    let qp = unsafe { Qp::at(qp) };
    let shared = qp.driver.lock().engine.qp(qp.number).is_some_and(|qp| qp.is_shared());
    if shared { "shm" } else { "udp" }
}
