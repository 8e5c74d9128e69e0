//! Where providers depart from the verbs, by driver.
//!
//! Paths are those of rdma-core's `providers`, or after `linux/` of Linux's `drivers/infiniband`.
//! What iWARP itself lacks is no quirk: see `Context::advertises`.

/// What one driver does that the library must allow for.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Quirks {
    /// It has UD and SRD, and no connected transport (`efa/verbs.c`, `efa_create_qp`).
    pub(crate) datagrams_only: bool,
    /// It refuses a request that is not signalled, or that is fenced or solicited (`efa/verbs.c`,
    /// `efa_post_send_validate`).
    pub(crate) signaled_only: bool,
    /// A datagram has no network header, and its completion names the sender by an address handle
    /// (`efa/verbs.c`, `efa_process_cqe`).
    pub(crate) no_datagram_header: bool,
    /// Some of its adapters cannot notify a completion channel (`efa/verbs.c`, `create_cq`).
    pub(crate) may_lack_notifications: bool,
    /// It grants inline data, and then gives the adapter the bytes' address as if they were
    /// registered (`mana/wr.c`, `mana_ib_post_send_request`).
    pub(crate) ignores_inline: bool,
    /// Its `ibv_wr_*` calls are correct, and faster than `ibv_post_send`. These are the drivers on
    /// which perftest uses them (`perftest_resources.c`, `verify_params_with_device_context`).
    pub(crate) fast_extended_post: bool,
    /// `ibv_wr_set_sge_list` takes every segment to be as long as the first, and UC has no
    /// `ibv_wr_local_inv` (`rxe/rxe.c`, `wr_set_sge_list`).
    pub(crate) partial_extended_post: bool,
    /// `ibv_wr_complete` submits only the last request of a batch, and the entries for invalidating
    /// are null (`bnxt_re/verbs.c`, `bnxt_re_send_wr_complete`).
    pub(crate) broken_extended_post: bool,
    /// It accepts a SEND with invalidate, and gives the adapter an invalid opcode
    /// (`bnxt_re/main.h`, `bnxt_re_ibv_to_bnxt_wr_opcd`). Or it sends the wrong key (`siw/siw.c`,
    /// `push_send_wqe`), and fails one that is inline (`linux/sw/siw/siw_qp.c`,
    /// `siw_activate_tx_from_sq`).
    pub(crate) broken_send_with_invalidate: bool,
    /// Before rdma-core 47, it puts a fetch-and-add's operand where the adapter does not look
    /// (`bnxt_re/verbs.c`, `bnxt_re_build_fna_sqe`).
    pub(crate) broken_fetch_add: bool,
    /// Before rdma-core 64, polling follows a null pointer once a queue pair of a shared receive queue
    /// has failed (`bnxt_re/verbs.c`, `bnxt_re_poll_term_cqe`).
    pub(crate) broken_shared_queues: bool,
    /// Destroying a queue pair leaves its address in the completions of a shared receive queue, and
    /// polling follows it (`irdma/uk.c`, `irdma_uk_clean_cq`).
    pub(crate) dangles_in_shared_queues: bool,
    /// From rdma-core 48, polls, events and destroys change a completion queue's lists of failed queue
    /// pairs without its lock, or take two queues' locks in either order (`bnxt_re/verbs.c`,
    /// `bnxt_re_poll_term_cqe`, `bnxt_re_async_event`).
    pub(crate) races_on_flush_lists: bool,
    /// Its limit on a queue's depth is for the widest requests, which take the room of eight narrow
    /// ones (`linux/hw/irdma/verbs.c`, `irdma_query_device`; `irdma/uk.c`, `irdma_get_sqdepth`).
    pub(crate) understates_depth: bool,
    /// Opening a device zeroes and refills the limits that its other contexts make queue pairs by
    /// (`bnxt_re/main.c`, `bnxt_re_alloc_context`).
    pub(crate) shares_limits: bool,
    /// It maps a context's doorbells with its first protection domain, and arming a completion queue
    /// before that follows a null pointer (`bnxt_re/verbs.c`, `bnxt_re_alloc_pd`).
    pub(crate) maps_doorbells_late: bool,
    /// A READ or a receive with no segment is refused, or gets the segment of an earlier request
    /// (`siw/siw.c`, `push_send_wqe`; `irdma/uverbs.c` of rdma-core 44, `irdma_upost_recv`).
    pub(crate) needs_a_segment: bool,
    /// It fails a READ that has a fence (`linux/sw/siw/siw_qp.c`, `siw_activate_tx_from_sq`).
    pub(crate) refuses_fenced_read: bool,
    /// A send queue's requests complete in any order, so a completion says nothing of unsignalled
    /// requests before it (`linux/sw/siw/siw_qp_tx.c`, `siw_qp_sq_process`).
    pub(crate) completes_out_of_order: bool,
    /// It cannot wake for solicited messages alone (`linux/sw/siw/siw_qp.c`, `siw_rqe_complete`;
    /// `efa/verbs.c`, `efa_arm_cq`; `mana/cq.c`, `mana_arm_cq`).
    pub(crate) no_solicited_wake: bool,
    /// It steps past the queue's end if `ibv_end_poll` follows an `ibv_next_poll` that found nothing
    /// (`rxe/rxe.c`, `cq_next_poll`).
    pub(crate) overruns_next_poll: bool,
    /// Before rdma-core 58, `ibv_end_poll` frees a request's id twice after an `ibv_next_poll` that met
    /// a destroyed queue pair's completion (`efa/verbs.c`, `efa_next_poll`).
    pub(crate) frees_id_twice: bool,
    /// Only the extended calls poll a single-threaded queue without a lock (`mlx5/cq.c`, `poll_cq`).
    pub(crate) locks_classic_poll: bool,
    /// Destroying or resetting a queue pair loses the completions that it left unpolled (`mlx5/cq.c`,
    /// `__mlx5_cq_clean`; `bnxt_re/verbs.c`, `bnxt_re_cleanup_cq`; and their like).
    pub(crate) erases_completions: bool,
    /// A completion stays when its queue pair is destroyed or reset, and when it is polled gets the id
    /// of whatever request has taken its place (`efa/verbs.c`, `efa_poll_sub_cq`; `mana/cq.c`,
    /// `mana_handle_cqe`; `erdma/erdma_verbs.c`, `__erdma_poll_one_cqe`; `cxgb4/cq.c`, `poll_cq`).
    pub(crate) looks_up_ids: bool,
    /// Before rdma-core 59, polling finds nothing while the completion queue has no queue pair
    /// (`efa/verbs.c`, `efa_poll_sub_cqs`).
    pub(crate) hides_completions: bool,
    /// A queue pair is of no use after a reset. It cannot be initialized (`linux/hw/irdma/verbs.c`,
    /// `irdma_modify_qp_roce`), or the provider's indexes are not as the adapter's (`efa/verbs.c`,
    /// `efa_qp_init_indices`; `erdma/erdma_verbs.c`, `erdma_modify_qp`; `bnxt_re/verbs.c` of
    /// rdma-core 44, `bnxt_re_modify_qp`; `mana/qp.c`, `mana_modify_qp`).
    pub(crate) reset_is_final: bool,
    /// Polling copies a small message to the receive's address with the processor (`mlx5/qp.c`,
    /// `mlx5_copy_to_recv_wqe`; `hns/hns_roce_u_hw_v2.c`, `handle_recv_inl_data`).
    pub(crate) copies_receives: bool,
    /// `MLX5_SCATTER_TO_CQE=0` turns that off, for queue pairs that are made while it is set
    /// (`mlx5/verbs.c`, `use_scatter_to_cqe`).
    pub(crate) reads_scatter_variable: bool,
    /// A peer's WRITE that has begun goes on after its region is deregistered
    /// (`linux/sw/siw/siw_qp_rx.c`, `siw_proc_write`).
    pub(crate) access_outlasts_key: bool,
    /// It sends its acceptance before it watches the socket, and what arrives in between lies unread
    /// until more does (`linux/sw/siw/siw_cm.c`, `siw_accept`, `siw_cm_llp_data_ready`).
    pub(crate) misses_first_bytes: bool,
    /// It cannot make a queue that the kernel maps at offset 0x90000, which it takes for "no mapping"
    /// (`siw/siw.c`, `siw_create_qp` and `siw_create_cq`).
    pub(crate) refuses_one_offset: bool,
    /// A retry count of 7 means "for ever" (`linux/sw/rxe/rxe_comp.c`, `COMPST_ERROR_RETRY`).
    pub(crate) retries_for_ever: bool,
}

/// Lists each driver with its quirks.
macro_rules! drivers {
    ($($name:literal: $($quirk:ident),*;)*) => {
        const DRIVERS: &[(&str, fn() -> Quirks)] =
            &[$(($name, || Quirks { $($quirk: true,)* ..Quirks::default() })),*];
    };
}

drivers! {
    "bnxt_re": broken_extended_post, broken_send_with_invalidate, broken_fetch_add,
        broken_shared_queues, races_on_flush_lists, shares_limits, maps_doorbells_late,
        erases_completions, reset_is_final;
    "cxgb4": erases_completions, looks_up_ids;
    "efa": datagrams_only, signaled_only, no_datagram_header, may_lack_notifications,
        fast_extended_post, no_solicited_wake, frees_id_twice, looks_up_ids, hides_completions,
        reset_is_final;
    "erdma": looks_up_ids, reset_is_final;
    "hns": fast_extended_post, erases_completions, copies_receives;
    "ionic": erases_completions;
    "irdma": dangles_in_shared_queues, understates_depth, needs_a_segment, erases_completions,
        reset_is_final;
    "mana": ignores_inline, no_solicited_wake, looks_up_ids, reset_is_final;
    "mlx4": erases_completions;
    "mlx5": fast_extended_post, locks_classic_poll, erases_completions, copies_receives,
        reads_scatter_variable;
    "rxe": partial_extended_post, overruns_next_poll, retries_for_ever;
    "siw": needs_a_segment, refuses_fenced_read, completes_out_of_order, no_solicited_wake,
        access_outlasts_key, misses_first_bytes, refuses_one_offset, broken_send_with_invalidate;
    "soft": ;
    "other": erases_completions, looks_up_ids, reset_is_final, copies_receives;
    "other iWARP": erases_completions, looks_up_ids, reset_is_final, copies_receives, needs_a_segment,
        refuses_fenced_read, completes_out_of_order, no_solicited_wake, access_outlasts_key;
}

impl Quirks {
    /// Without those that are mended in this release of rdma-core. One that is not known has them.
    pub(super) fn in_release(mut self, release: Option<u32>) -> Self {
        self.broken_fetch_add &= release.is_none_or(|release| release < 47);
        self.broken_shared_queues &= release.is_none_or(|release| release < 64);
        self.frees_id_twice &= release.is_none_or(|release| release < 58);
        self
    }

    /// The driver's row. One that has none gets every precaution that costs only time.
    pub(super) fn of(driver: Option<&str>, is_iwarp: bool) -> Self {
        let row = |wanted| DRIVERS.iter().find(|&&(name, _)| name == wanted);
        let other = if is_iwarp { "other iWARP" } else { "other" };
        driver.and_then(row).or_else(|| row(other)).expect("the table has a row for others").1()
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;
    use std::fs;

    use super::*;

    #[test]
    fn the_manuals_table_gives_each_quirk_its_drivers() {
        let mut known = BTreeMap::<String, Vec<&str>>::new();
        for &(driver, quirks) in DRIVERS {
            for line in format!("{:#?}", quirks()).lines() {
                if let Some((quirk, value)) = line.trim().split_once(": ") {
                    let drivers = known.entry(quirk.into()).or_default();
                    drivers.extend((value == "true,").then_some(driver));
                }
            }
        }
        let page = concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/providers.md");
        let page = fs::read_to_string(page).unwrap();
        let section = page.split("\n## ").find(|section| section.starts_with("Quirks")).unwrap();
        let rows = section.lines().filter_map(|line| {
            let (quirk, rest) = line.strip_prefix("| `")?.split_once("` | ")?;
            Some((quirk.to_owned(), rest.split(" | ").next()?.split(", ").collect()))
        });
        assert_eq!(BTreeMap::from_iter(rows), known);
    }

    #[test]
    fn a_driver_with_no_row_is_treated_with_caution() {
        for driver in [None, Some("newcomer")] {
            let (other, iwarp) = (Quirks::of(driver, false), Quirks::of(driver, true));
            assert!(other.copies_receives && other.looks_up_ids && !other.fast_extended_post);
            assert!(iwarp.access_outlasts_key && !other.access_outlasts_key);
        }
    }
}
