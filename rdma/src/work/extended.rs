//! Posting through the `ibv_wr_*` calls.

use std::ffi::c_int;
use std::{iter, ptr};

use rdma_sys::*;

/// Has the signature and the contract of `post_send`, but never says which request was at fault.
///
/// # Safety
///
/// `queue` must be the base of an `ibv_qp_ex` that was created with every operation in the list.
/// An inline request has one segment.
pub(super) unsafe extern "C" fn post_send(
    queue: *mut ibv_qp,
    mut list: *mut ibv_send_wr,
    _bad: *mut *mut ibv_send_wr,
) -> c_int {
    let extended = queue.cast::<ibv_qp_ex>();
    // SAFETY: the caller's contract; each opcode tells which members of the unions are set.
    unsafe {
        ibv_wr_start(extended);
        while let Some(request) = list.as_ref() {
            (*extended).wr_id = request.wr_id;
            // rxe needs the inline flag here too, and the others ignore it.
            (*extended).wr_flags = request.send_flags;
            let (rdma, atomic, word) =
                (&request.wr.rdma, &request.wr.atomic, request.anon1.imm_data);
            match request.opcode {
                IBV_WR_SEND => ibv_wr_send(extended),
                IBV_WR_SEND_WITH_IMM => ibv_wr_send_imm(extended, word),
                IBV_WR_SEND_WITH_INV => ibv_wr_send_inv(extended, word),
                IBV_WR_RDMA_WRITE => ibv_wr_rdma_write(extended, rdma.rkey, rdma.remote_addr),
                IBV_WR_RDMA_WRITE_WITH_IMM => {
                    ibv_wr_rdma_write_imm(extended, rdma.rkey, rdma.remote_addr, word)
                }
                IBV_WR_RDMA_READ => ibv_wr_rdma_read(extended, rdma.rkey, rdma.remote_addr),
                IBV_WR_ATOMIC_FETCH_AND_ADD => {
                    ibv_wr_atomic_fetch_add(
                        extended,
                        atomic.rkey,
                        atomic.remote_addr,
                        atomic.compare_add,
                    );
                }
                IBV_WR_ATOMIC_CMP_AND_SWP => {
                    ibv_wr_atomic_cmp_swp(
                        extended,
                        atomic.rkey,
                        atomic.remote_addr,
                        atomic.compare_add,
                        atomic.swap,
                    );
                }
                IBV_WR_LOCAL_INV => ibv_wr_local_inv(extended, word),
                _ => {
                    ibv_wr_abort(extended);
                    return libc::EINVAL;
                }
            }
            if (*queue).qp_type == IBV_QPT_UD {
                let to = &request.wr.ud;
                ibv_wr_set_ud_addr(extended, to.ah, to.remote_qpn, to.remote_qkey);
            }
            if request.opcode != IBV_WR_LOCAL_INV {
                set_data(extended, request);
            }
            list = request.next;
        }
        ibv_wr_complete(extended)
    }
}

/// Like [`post_send`], for rxe, whose `ibv_wr_set_sge_list` takes every segment to be as long as the
/// first, and which has no extended invalidate on UC. A batch with either takes the classic call.
///
/// # Safety
///
/// As for `post_send`.
pub(super) unsafe extern "C" fn post_send_on_rxe(
    queue: *mut ibv_qp,
    list: *mut ibv_send_wr,
    bad: *mut *mut ibv_send_wr,
) -> c_int {
    // SAFETY: the caller's contract. The two families of calls may be mixed between batches.
    unsafe {
        let mut requests = iter::successors(list.as_ref(), |request| request.next.as_ref());
        if requests.any(|request| request.num_sge > 1 || request.opcode == IBV_WR_LOCAL_INV) {
            ibv_post_send(queue, list, bad)
        } else {
            post_send(queue, list, bad)
        }
    }
}

/// # Safety
///
/// `queue` must be building a request that carries data, and `request`'s segments must be valid.
#[inline]
unsafe fn set_data(queue: *mut ibv_qp_ex, request: &ibv_send_wr) {
    // SAFETY: the caller's contract.
    unsafe {
        if request.num_sge != 1 {
            return ibv_wr_set_sge_list(queue, request.num_sge as usize, request.sg_list);
        }
        let ibv_sge { addr, length, lkey } = *request.sg_list;
        if request.send_flags & IBV_SEND_INLINE == 0 {
            ibv_wr_set_sge(queue, lkey, addr, length);
        } else {
            ibv_wr_set_inline_data(
                queue,
                ptr::with_exposed_provenance_mut(addr as usize),
                length as usize,
            );
        }
    }
}
