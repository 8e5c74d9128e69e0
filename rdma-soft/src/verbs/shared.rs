//! The verbs' side of the shared-memory link.

use std::ptr::{NonNull, with_exposed_provenance_mut};

use rdma_sys::*;

use super::qp::Qp;
use super::{Context, Object, region};
use crate::device::Locked;
use crate::engine::{PlainWrite, Segment, Source};
use crate::shm::{Span, regions};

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

/// Carries out the WRITEs to a shared region that a list starts with, and returns the rest of it.
///
/// # Safety
///
/// As `ibv_post_send`.
#[inline(always)]
pub unsafe fn write_directly(
    qp: &Qp,
    state: &mut Locked<'_>,
    list: *mut ibv_send_wr,
) -> *mut ibv_send_wr {
    // SAFETY: the caller's contract. Only the fields that a WRITE of one segment has are read, and
    // inline data is readable during the call.
    let read = |wr: *mut ibv_send_wr| unsafe {
        if wr.is_null() || (*wr).opcode != IBV_WR_RDMA_WRITE || (*wr).num_sge != 1 {
            return None;
        }
        let (ibv_sge { addr, length: len, lkey }, flags) = (*(*wr).sg_list, (*wr).send_flags);
        let source = if flags & IBV_SEND_INLINE == 0 {
            Source::Registered(Segment { address: addr, len, key: lkey })
        } else if len <= qp.capacity.max_inline_data {
            Source::Inline(Span::new(
                with_exposed_provenance_mut(addr as usize),
                len as usize,
                false,
            ))
        } else {
            return None;
        };
        Some(PlainWrite {
            id: (*wr).wr_id,
            signalled: qp.signals_all || flags & IBV_SEND_SIGNALED != 0,
            source,
            address: (*wr).wr.rdma.remote_addr,
            key: (*wr).wr.rdma.rkey,
            rest: (*wr).next,
        })
    };
    let first = read(list).filter(|_| !state.engine.common.peers.is_empty() && !state.timestamps);
    first.and_then(|first| state.engine.write_directly(qp.number, first, read)).unwrap_or(list)
}
