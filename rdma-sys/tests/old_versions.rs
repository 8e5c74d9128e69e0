//! Tables that lack what rdma-core added later.

use std::ffi::{c_int, c_void};
use std::ptr::{null_mut, without_provenance_mut};

use rdma_sys::*;

/// Gives the access flags back in place of a region.
extern "C" fn reg_mr(_: *mut ibv_pd, _: *mut c_void, _: usize, access: c_int) -> *mut ibv_mr {
    without_provenance_mut(access as usize)
}

extern "C" fn out_of_memory(
    _: *mut ibv_pd,
    _: *mut c_void,
    _: usize,
    _: u64,
    _: u32,
) -> *mut ibv_mr {
    set_errno(libc::ENOMEM);
    null_mut()
}

#[test]
fn optional_access_flags_are_dropped_before_rdma_core_28() {
    let mut table = Table::UNSUPPORTED;
    table.ibv_reg_mr = reg_mr;
    let access = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_RELAXED_ORDERING;
    // SAFETY: these entries follow no pointer.
    let register = |table: &Table| unsafe { table.reg_mr(null_mut(), null_mut(), 1, access) };
    assert_eq!(register(&table).addr(), IBV_ACCESS_LOCAL_WRITE as usize);
    table.ibv_reg_mr_iova2 = out_of_memory;
    assert!(register(&table).is_null(), "a real failure is not tried again");
}
