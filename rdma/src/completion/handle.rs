//! The C objects behind a completion queue, which its work queues keep alive.

use std::ffi::c_int;
use std::mem;
use std::os::fd::BorrowedFd;
use std::ptr::{null_mut, without_provenance_mut};
use std::sync::atomic::{AtomicU64, Ordering};

use rdma_sys::*;

use super::registry::Registry;
use crate::os::{Object, Readiness, errno_of};
use crate::{Context, Error, Feature, Result};

#[derive(Clone, Copy)]
pub(crate) struct Options {
    pub(super) capacity: u32,
    pub(super) vector: u32,
    pub(super) timestamps: bool,
    /// Whether to poll through the extended calls.
    pub(super) extended: bool,
    pub(super) single_threaded: bool,
    pub(super) label: u64,
}

pub(crate) struct Handle {
    pub(crate) raw: Object<ibv_cq>,
    /// No other queue of the process ever has it.
    pub(crate) id: u64,
    pub(super) options: Options,
    pub(super) registry: Registry,
    pub(super) readiness: Readiness,
    channel: Channel,
}

struct Channel {
    raw: Option<Object<ibv_comp_channel>>,
    context: Context,
}

impl Drop for Channel {
    fn drop(&mut self) {
        let destroy = self.context.provider().ibv_destroy_comp_channel;
        // SAFETY: the channel's one queue is destroyed, or the channel was taken.
        if self.raw.take().is_none_or(|raw| unsafe { destroy(raw.get()) } != 0) {
            mem::forget(self.context.clone());
        }
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        // SAFETY: each work queue holds the handle, so none is left; every event was acknowledged.
        if unsafe { (self.context().provider().ibv_destroy_cq)(self.raw.get()) } != 0 {
            self.channel.raw = None;
        }
    }
}

impl Handle {
    pub(super) fn new(context: &Context, options: Options) -> Result<Self> {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        let provider = context.provider();
        // SAFETY: the context is open.
        let raw_channel = unsafe { (provider.ibv_create_comp_channel)(context.as_raw()) };
        let raw = Some(provider.created(raw_channel, "make a completion channel")?);
        let channel = Channel { raw, context: context.clone() };
        // SAFETY: the channel is alive, and so is its descriptor.
        let readiness = Readiness::new(unsafe { BorrowedFd::borrow_raw((*raw_channel).fd) })?;

        let Options { capacity, vector, timestamps, extended, single_threaded, label } = options;
        let cq_context = without_provenance_mut(label as usize);
        let raw = if extended || single_threaded {
            let clock = if timestamps { IBV_WC_EX_WITH_COMPLETION_TIMESTAMP } else { 0 };
            let mut attributes = ibv_cq_init_attr_ex {
                cqe: capacity,
                cq_context,
                channel: raw_channel,
                comp_vector: vector,
                wc_flags: (IBV_WC_STANDARD_FLAGS | clock).into(),
                comp_mask: if single_threaded { IBV_CQ_INIT_ATTR_MASK_FLAGS } else { 0 },
                flags: if single_threaded { IBV_CREATE_CQ_ATTR_SINGLE_THREADED } else { 0 },
                parent_domain: null_mut(),
            };
            // SAFETY: the context and the channel are alive. An extended queue begins as a plain one.
            unsafe { ibv_create_cq_ex(context.as_raw(), &mut attributes) }.cast()
        } else {
            // SAFETY: the context and the channel are alive.
            unsafe {
                (provider.ibv_create_cq)(
                    context.as_raw(),
                    capacity as i32,
                    cq_context,
                    raw_channel,
                    vector as i32,
                )
            }
        };
        let needed = match (single_threaded, timestamps) {
            (true, _) => Feature::ThreadDomains,
            (_, true) => Feature::Timestamps,
            _ => Feature::ExtendedPoll,
        };
        let raw =
            provider.created(raw, format_args!("make a completion queue of {capacity} entries"));
        let raw = raw.map_err(|error| error.or_locked_memory().or_lacking(needed))?;
        let id = NEXT_ID.fetch_add(1, Ordering::Relaxed);
        Ok(Self { raw, id, options, registry: Registry::default(), readiness, channel })
    }

    pub(crate) fn context(&self) -> &Context {
        &self.channel.context
    }

    /// Moves completions from the device into `completions`, and their times into `timestamps`.
    ///
    /// # Safety
    ///
    /// Only the queue's one [`CompletionQueue`](crate::CompletionQueue) may poll.
    #[inline]
    pub(super) unsafe fn poll<const N: usize>(
        &self,
        completions: &mut [ibv_wc; N],
        timestamps: &mut [u64; N],
    ) -> Result<usize> {
        // SAFETY: the queue is alive and of the kind that the options say, and the array holds `N`.
        let result = unsafe {
            match self.options.extended {
                false => ibv_poll_cq(self.raw.get(), N as c_int, completions.as_mut_ptr()),
                true => self.poll_extended(completions, timestamps),
            }
        };
        usize::try_from(result).map(|count| count.min(N)).map_err(|_| self.poll_error(result))
    }

    #[cold]
    fn poll_error(&self, result: c_int) -> Error {
        self.context().provider().error(errno_of(result), "poll the completion queue")
    }

    /// Gives the result that `ibv_poll_cq` would.
    ///
    /// # Safety
    ///
    /// The queue must be an extended one, and not be polled by anything else.
    #[inline(never)]
    unsafe fn poll_extended(&self, completions: &mut [ibv_wc], timestamps: &mut [u64]) -> c_int {
        let queue = self.raw.get().cast::<ibv_cq_ex>();
        let most = if self.context().quirks().overruns_next_poll { 1 } else { completions.len() };
        // SAFETY: the calls come in the order that the verbs prescribe, and each field that is read
        // was asked for at creation.
        unsafe {
            match ibv_start_poll(queue, &mut ibv_poll_cq_attr::default()) {
                0 => {}
                libc::ENOENT => return 0,
                error => return -error.saturating_abs(),
            }
            let mut count = 0;
            loop {
                let completion = &mut completions[count];
                *completion =
                    ibv_wc { wr_id: (*queue).wr_id, status: (*queue).status, ..Default::default() };
                completion.qp_num = ibv_wc_read_qp_num(queue);
                if completion.status == IBV_WC_SUCCESS {
                    read_success(queue, completion);
                    timestamps[count] =
                        if self.options.timestamps { ibv_wc_read_completion_ts(queue) } else { 0 };
                } else {
                    (completion.vendor_err, timestamps[count]) = (ibv_wc_read_vendor_err(queue), 0);
                }
                count += 1;
                if count == most || ibv_next_poll(queue) != 0 {
                    break;
                }
            }
            ibv_end_poll(queue);
            count as c_int
        }
    }

    /// Clears the descriptor, and has the next completion make it readable again.
    pub(super) fn request_notification(&self, solicited_only: bool) -> Result<()> {
        let provider = self.context().provider();
        let channel = self.channel.raw.as_ref().map_or(null_mut(), Object::get);
        let (mut queue, mut label) = (null_mut(), null_mut());
        self.readiness.lower();
        // SAFETY: the channel is alive and does not block, and serves this queue alone.
        let result = unsafe {
            while (provider.ibv_get_cq_event)(channel, &mut queue, &mut label) == 0 {
                (provider.ibv_ack_cq_events)(queue, 1);
            }
            ibv_req_notify_cq(self.raw.get(), solicited_only.into())
        };
        provider.check(result, "ask for a completion event")
    }
}

/// # Safety
///
/// `queue` must be at a successful completion, and have the standard fields.
unsafe fn read_success(queue: *mut ibv_cq_ex, completion: &mut ibv_wc) {
    // SAFETY: the caller's contract.
    unsafe {
        completion.opcode = ibv_wc_read_opcode(queue);
        if completion.opcode & IBV_WC_RECV != 0 {
            completion.byte_len = ibv_wc_read_byte_len(queue);
            completion.wc_flags = ibv_wc_read_wc_flags(queue);
            completion.anon1.imm_data = ibv_wc_read_imm_data(queue);
            completion.src_qp = ibv_wc_read_src_qp(queue);
            completion.slid = ibv_wc_read_slid(queue) as u16;
            completion.sl = ibv_wc_read_sl(queue);
        }
    }
}
