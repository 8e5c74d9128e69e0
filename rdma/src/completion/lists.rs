//! Making one completion of those that a device gives for the requests of a prepared list.

use std::collections::HashMap;

use rdma_sys::{IBV_WC_SUCCESS, IBV_WC_WR_FLUSH_ERR, ibv_wc};

use crate::work::{Order, Ring, WorkId};

/// The lists of one ring that the device has reported a part of.
#[derive(Default)]
pub(super) struct PartlyReported(HashMap<WorkId, Reports>);

#[derive(Default)]
struct Reports {
    count: usize,
    /// The status and the vendor's code.
    failure: Option<(u32, u32)>,
}

impl PartlyReported {
    /// Takes in the completion of one of a list's `len` requests. If the device is now done with all
    /// of them, makes it the list's own, and returns true.
    #[inline]
    pub(super) fn merge(&mut self, completion: &mut ibv_wc, ring: &Ring, len: usize) -> bool {
        let id = WorkId(completion.wr_id);
        let ends_all = ring.order == Order::Cumulative && id.is_last_member();
        if !(ends_all && self.0.is_empty()) && !self.tally(completion, ends_all, len) {
            return false;
        }
        completion.wr_id = id.unmarked().0;
        true
    }

    #[inline(never)]
    fn tally(&mut self, completion: &mut ibv_wc, ends_all: bool, len: usize) -> bool {
        let list = WorkId(completion.wr_id).unmarked();
        let reports = self.0.entry(list).or_default();
        reports.count += 1;
        // A flush only follows from the cause, wherever it is reported.
        if completion.status != IBV_WC_SUCCESS
            && reports.failure.is_none_or(|(status, _)| status == IBV_WC_WR_FLUSH_ERR)
        {
            reports.failure = Some((completion.status, completion.vendor_err));
        }
        if !ends_all && reports.count < len {
            return false;
        }
        if let Some(failure) = self.0.remove(&list).and_then(|reports| reports.failure) {
            (completion.status, completion.vendor_err) = failure;
        }
        true
    }
}
