//! The verbs' side of the shared-memory link.

use std::ptr::{NonNull, with_exposed_provenance_mut};

use rdma_sys::*;

use super::qp::Qp;
use super::{Context, Object, region};
use crate::device::Locked;
use crate::engine::{Plain, Segment, Source};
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

/// Deals with the plain WRITEs or SENDs that a list starts with, and returns the rest of it.
///
/// # Safety
///
/// As `ibv_post_send`.
#[inline(always)]
pub unsafe fn post_directly(
    qp: &Qp,
    state: &mut Locked<'_>,
    list: *mut ibv_send_wr,
) -> *mut ibv_send_wr {
    if state.engine.common.peers.is_empty() || state.timestamps || list.is_null() {
        return list;
    }
    // SAFETY: the caller's contract.
    let write = |wr| unsafe { plain(qp, wr, IBV_WR_RDMA_WRITE) };
    // SAFETY: the caller's contract.
    let send = |wr| unsafe { plain(qp, wr, IBV_WR_SEND) };
    // SAFETY: the caller's contract.
    let rest = match unsafe { (*list).opcode } {
        IBV_WR_RDMA_WRITE => state.engine.write_directly(qp.number, list, write),
        IBV_WR_SEND => {
            let clock = state.lazy_clock();
            state.engine.send_directly(qp.number, list, send, clock)
        }
        _ => None,
    };
    rest.unwrap_or(list)
}

/// The request, if it has this opcode and one segment.
///
/// # Safety
///
/// `wr` must be null, or as one request of `ibv_post_send` for `'a`.
#[inline(always)]
unsafe fn plain<'a>(
    qp: &Qp,
    wr: *mut ibv_send_wr,
    opcode: ibv_wr_opcode,
) -> Option<Plain<'a, *mut ibv_send_wr>> {
    // SAFETY: the caller's contract. Only the fields that the opcode has are read.
    unsafe {
        if wr.is_null() || (*wr).opcode != opcode || (*wr).num_sge != 1 {
            return None;
        }
        let (ibv_sge { addr, length: len, lkey }, flags) = (*(*wr).sg_list, (*wr).send_flags);
        let source = if len == 0 || qp.capacity.max_send_sge == 0 {
            return None;
        } else if flags & IBV_SEND_INLINE == 0 {
            Source::Registered(Segment { address: addr, len, key: lkey })
        } else if len <= qp.capacity.max_inline_data {
            let start = with_exposed_provenance_mut(addr as usize);
            Source::Inline(Span::new(start, len as usize, false))
        } else {
            return None;
        };
        let (address, key) = match opcode {
            IBV_WR_RDMA_WRITE => ((*wr).wr.rdma.remote_addr, (*wr).wr.rdma.rkey),
            _ => (0, 0),
        };
        Some(Plain {
            id: (*wr).wr_id,
            signalled: qp.signals_all || flags & IBV_SEND_SIGNALED != 0,
            solicited: flags & IBV_SEND_SOLICITED != 0,
            source,
            address,
            key,
            rest: (*wr).next,
        })
    }
}
