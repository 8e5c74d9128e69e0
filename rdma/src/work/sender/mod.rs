//! The one place where requests reach a send queue.

mod lists;
mod rules;

use std::ffi::c_int;
use std::hint::black_box;
use std::ptr::{self, null_mut};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::{mem, slice};

use rdma_sys::*;

use super::error::UNCERTAIN;
use super::request::{FETCH_ADD, Features, HINTS, Header, bit};
use super::single::{Parts, Post, Single, unsupported};
use super::staging::{Staging, no_segment};
use super::{Entry, Order, Producer, WorkId, extended};
use crate::memory::{PLAIN_MESSAGE_LEN, QueuedBind};
use crate::os::errno_of;
use crate::queue_pair::Handle;
use crate::{
    AddressHandle, ErrorKind, Feature, Memory, Operation, Payload, PostError, RemoteRegion,
    Request, Result, Ticket,
};

/// What a send queue was created with.
#[derive(Clone, Copy)]
pub(crate) struct SendLimits {
    pub(crate) max_inline: u32,
    pub(crate) max_segments: u32,
    /// The longest SEND, on a datagram queue.
    pub(crate) max_datagram: Option<usize>,
    /// The longest message that the port carries, or on SRD the longest READ or WRITE.
    pub(crate) max_message: usize,
    pub(crate) extended: bool,
    /// Whether it can bind and invalidate memory windows.
    pub(crate) windows: bool,
    pub(crate) is_srd: bool,
}

pub(crate) struct Sender {
    pub(crate) producer: Producer,
    /// Used only while the producer has a window, which it never has once the queue pair is destroyed.
    entry_point: (Post<ibv_send_wr>, *mut ibv_qp),
    /// No other sender ever has the same, and none has 0.
    serial: u64,
    /// For the classic call.
    single: Single<ibv_send_wr>,
    staging: Staging,
    /// The latest request that was signalled.
    last_signaled: WorkId,
    /// How many requests may follow it unsignalled. They hold their room until a later one completes.
    most_unsignaled: usize,
    /// The flag that the producer's window gives its requests, whether they asked or not.
    forced_signal: ibv_send_flags,
    /// The domain's id, or no domain's on a port whose limit a plain segment could exceed.
    domain: usize,
    /// `domain`, or no domain's id while requests are staged, which a post must not overtake.
    domain_unless_staged: usize,
    lacks: Features,
    pub(crate) limits: SendLimits,
    /// By ring position: a datagram needs its address handle until it completes. One more may follow.
    destinations: Vec<Option<AddressHandle>>,
    pub(crate) handle: Arc<Handle>,
}

// SAFETY: the queue pair may be used from any thread, and the other pointers only within one post.
unsafe impl Send for Sender {}
// SAFETY: `&Sender` follows no pointer.
unsafe impl Sync for Sender {}

impl Sender {
    pub(crate) fn new(handle: Arc<Handle>, producer: Producer, limits: SendLimits) -> Self {
        static SERIAL: AtomicU64 = AtomicU64::new(1);
        let (context, ring) = (handle.domain.context(), &producer.ring);
        let lacking = Feature::ALL.iter().filter(|&&feature| match feature {
            Feature::MemoryWindows => !limits.windows,
            Feature::ReadIntoAnyMemory if limits.is_srd => false,
            Feature::DatagramRead | Feature::DatagramWrite if !limits.extended => true,
            _ => !context.advertises(feature),
        });
        let longest_plain = limits.max_datagram.unwrap_or(PLAIN_MESSAGE_LEN);
        let domain =
            if longest_plain <= limits.max_message { handle.domain.id() } else { usize::MAX - 1 };
        let fetch_add = if context.quirks().broken_fetch_add { FETCH_ADD } else { 0 };
        let hints = if context.quirks().signaled_only { HINTS } else { 0 };
        // SAFETY: the context is open.
        let classic = unsafe { (*context.as_raw()).ops.post_send };
        let post_send = match limits.extended {
            true if context.quirks().partial_extended_post => extended::post_send_on_rxe,
            true => extended::post_send,
            false => classic.unwrap_or(unsupported),
        };
        Self {
            entry_point: (post_send, handle.as_raw()),
            serial: SERIAL.fetch_add(1, Ordering::Relaxed),
            single: Single::new(|sg_list| ibv_send_wr {
                sg_list,
                num_sge: 1,
                ..Default::default()
            }),
            staging: Staging::default(),
            last_signaled: ring.first.before(1),
            // This leaves the room that `send_room` promises: half the depth, and no less than 2.
            most_unsignaled: match ring.order {
                Order::Cumulative if ring.depth > 2 => ring.depth as usize / 2,
                _ => 0,
            },
            forced_signal: 0,
            domain,
            domain_unless_staged: domain,
            lacks: lacking.fold(hints | fetch_add, |set, &feature| set | bit(feature)),
            limits,
            destinations: vec![None; limits.max_datagram.map_or(0, |_| ring.slot_count())],
            producer,
            handle,
        }
    }

    #[inline(always)]
    pub(crate) fn post<K>(&mut self, request: Request<'_, K>) -> Result<Ticket, PostError> {
        let (Payload { memory, inline }, header) = (request.payload, request.header);
        let slice = ibv_sge {
            addr: inline.as_ptr().expose_provenance() as u64,
            length: inline.len().try_into().unwrap_or(u32::MAX),
            lkey: 0,
        };
        let plain = self
            .ensure_window()
            .then(|| self.plain_segment(&memory, &slice, &header, self.domain_unless_staged));
        let Some(Some(segment)) = plain else {
            // A header of its own, or the compiler would keep every request in memory for this call.
            let header = Header { tag: black_box(header.tag), ..header };
            return self.post_with_care(Payload { memory, inline }, header);
        };
        let flags = if inline.is_empty() { header.flags } else { header.flags | IBV_SEND_INLINE };
        let fill = |request: &mut ibv_send_wr, (id, flags): (WorkId, ibv_send_flags)| {
            header.write_to(request);
            (request.wr_id, request.send_flags) = (id.0, flags);
            id
        };
        let header = Header { flags, ..header };
        // SAFETY: a window is open, and `single` is the sender's alone. The ring takes the memory,
        // which is registered in this domain and is writable if the request fills it. The provider
        // copies an inline slice before it returns.
        unsafe {
            if self.limits.extended {
                let (segment, mut request) = (*segment, ibv_send_wr::default());
                let id = fill(&mut request, self.admit(memory, &header));
                let kind = (!inline.is_empty(), header.to.is_some());
                extended::build_single(self.raw().cast(), &request, segment, kind);
                return self.ring_doorbell(id);
            }
            let single = self.single.as_ptr();
            (*single).segment = *segment;
            let id = fill(&mut (*single).request, self.admit(memory, &header));
            self.post_single(single, id)
        }
    }

    /// # Safety
    ///
    /// `single` must be the sender's, and hold the ring's latest request, which has passed the checks.
    #[inline(always)]
    unsafe fn post_single(
        &mut self,
        single: *mut Parts<ibv_send_wr>,
        id: WorkId,
    ) -> Result<Ticket, PostError> {
        // SAFETY: the caller's contract.
        match unsafe { Parts::post(single, self.entry_point) } {
            Ok(()) => Ok(self.producer.ticket(id)),
            Err(result) => Err(self.recover_single(result)),
        }
    }

    #[inline(always)]
    fn raw(&self) -> *mut ibv_qp {
        self.entry_point.1
    }

    /// # Safety
    ///
    /// The `ibv_wr_*` calls must have built a batch, whose memory the ring has.
    #[inline(always)]
    unsafe fn ring_doorbell(&mut self, id: WorkId) -> Result<Ticket, PostError> {
        // SAFETY: the caller's contract.
        match unsafe { ibv_wr_complete(self.raw().cast()) } {
            0 => Ok(self.producer.ticket(id)),
            result => Err(self.recover(result, None)),
        }
    }

    #[inline(always)]
    fn ensure_window(&mut self) -> bool {
        self.producer.has_window() || self.open_window()
    }

    /// A window ends before a signal falls due, and the request that must bear it gets its own.
    #[cold]
    #[inline(never)]
    fn open_window(&mut self) -> bool {
        let (most, forced_signal) = match self.most_unsignaled.saturating_sub(self.unsignaled()) {
            0 if self.most_unsignaled == 0 => (usize::MAX, IBV_SEND_SIGNALED),
            0 => (1, IBV_SEND_SIGNALED),
            spare => (spare, 0),
        };
        self.forced_signal = forced_signal;
        self.producer.open_window(most)
    }

    #[inline]
    fn require_window(&mut self) -> Result<()> {
        if self.ensure_window() { Ok(()) } else { Err(self.producer.no_room()) }
    }

    /// How many requests have followed the last signalled one.
    #[inline]
    fn unsignaled(&self) -> usize {
        (self.producer.next_id().since(self.last_signaled) - 1) as usize
    }

    #[cold]
    #[inline(never)]
    fn post_with_care(
        &mut self,
        payload: Payload<'_>,
        header: Header<'_>,
    ) -> Result<Ticket, PostError> {
        let ticket = self.stage_with_care(payload, header)?;
        self.submit().map(|()| ticket)
    }

    #[inline(always)]
    pub(crate) fn stage<K>(&mut self, request: Request<'_, K>) -> Result<Ticket, PostError> {
        let (Payload { memory, inline }, header) = (request.payload, request.header);
        // An inline slice must be copied, so it is not plain here.
        let no_slice = ibv_sge::default();
        let plain = self
            .ensure_window()
            .then(|| self.plain_segment(&memory, &no_slice, &header, self.domain));
        let Some(Some(&segment)) = plain else {
            let header = Header { tag: black_box(header.tag), ..header };
            return self.stage_with_care(Payload { memory, inline }, header);
        };
        self.domain_unless_staged = usize::MAX;
        // SAFETY: a window is open.
        let (id, flags) = unsafe { self.admit(memory, &header) };
        let request = self.staging.push_one(segment);
        header.write_to(request);
        (request.wr_id, request.send_flags) = (id.0, flags);
        Ok(self.producer.ticket(id))
    }

    #[inline(never)]
    fn stage_with_care(
        &mut self,
        mut payload: Payload<'_>,
        header: Header<'_>,
    ) -> Result<Ticket, PostError> {
        if let Err(error) = self.require_window().and_then(|()| self.check(&mut payload, &header)) {
            return Err(PostError::new(error, [header.entry(payload.memory)]));
        }
        self.domain_unless_staged = usize::MAX;
        self.staging.push(&payload, header, self.handle.domain.context().quirks());
        // SAFETY: a window is open.
        let (id, flags) = unsafe { self.admit(payload.memory, &header) };
        if let Some(request) = self.staging.requests.last_mut() {
            request.wr_id = id.0;
            request.send_flags |= flags & IBV_SEND_SIGNALED;
        }
        Ok(self.producer.ticket(id))
    }

    /// Gives the request's memory to the ring, and decides whether it is signalled.
    ///
    /// # Safety
    ///
    /// A window must be open.
    #[inline(always)]
    unsafe fn admit(&mut self, memory: Memory, header: &Header<'_>) -> (WorkId, ibv_send_flags) {
        // SAFETY: the caller's contract.
        let id = unsafe { self.producer.push(header.entry(memory)) };
        if let Some(to) = header.to {
            let kept = &mut self.destinations[self.producer.ring.position(id)];
            if !kept.as_ref().is_some_and(|kept| kept.shares_handle(to)) {
                *kept = Some(to.clone());
            }
        }
        (id, self.signal(id, header.flags))
    }

    #[inline(always)]
    fn signal(&mut self, id: WorkId, flags: ibv_send_flags) -> ibv_send_flags {
        let flags = flags | self.forced_signal;
        if flags & IBV_SEND_SIGNALED != 0 {
            self.last_signaled = id;
        }
        flags
    }

    #[inline]
    pub(crate) fn submit(&mut self) -> Result<(), PostError> {
        if self.staging.requests.is_empty() {
            return Ok(());
        }
        let mut bad = null_mut();
        // SAFETY: each request passed `check`, and the ring owns its memory. Nothing stays staged
        // when the queue pair is destroyed.
        let outcome =
            match unsafe { (self.entry_point.0)(self.raw(), self.staging.link(), &mut bad) } {
                0 if bad.is_null() => Ok(()),
                result => Err(self.recover_staged(result, bad)),
            };
        self.staging.clear();
        self.domain_unless_staged = self.domain;
        outcome
    }

    /// Signals the last staged request, or else posts an empty one after an unsignalled tail.
    pub(crate) fn flush(&mut self, tag: u64) -> Result<(), PostError> {
        if let Some(last) = self.staging.requests.last_mut() {
            last.send_flags |= IBV_SEND_SIGNALED;
            self.last_signaled = WorkId(last.wr_id).unmarked();
        }
        if self.most_unsignaled == 0 || self.unsignaled() == 0 {
            return self.submit();
        }
        // An empty WRITE needs no key, and a datagram to a number that no queue pair has is dropped.
        let nobody = self.destinations.iter().flatten().next().map(AddressHandle::to_nobody);
        let header = match &nobody {
            Some(nobody) => Request::send(&[]).to(nobody).header,
            None => Request::write(&[], RemoteRegion::new(0, 0, 0)).header,
        };
        self.post_with_care(
            Memory::default().into(),
            Header { operation: Operation::Flush, tag, ..header },
        )
        .map(drop)
    }

    /// Whether there is room for `count` requests. If not, a completion is coming.
    #[inline]
    pub(crate) fn make_room(&mut self, count: usize, tag: u64) -> Result<bool, PostError> {
        if self.producer.room() >= count { Ok(true) } else { self.reclaim(count, tag) }
    }

    #[inline(never)]
    fn reclaim(&mut self, count: usize, tag: u64) -> Result<bool, PostError> {
        self.check_depth(count).map_err(|error| PostError::new(error, []))?;
        let depth = self.producer.ring.depth as usize;
        if self.producer.is_closed() {
            return Err(PostError::new(self.producer.no_room(), []));
        }
        // One reading, as another thread may be polling: what it lacks is still to complete.
        let room = self.producer.room();
        if room >= count {
            return Ok(true);
        }
        // A full queue holds a signalled request, and takes the flush once that has completed.
        let tail_is_in_the_way = self.unsignaled() > depth - count;
        if tail_is_in_the_way && room > 0 { self.flush(tag) } else { self.submit() }.map(|()| false)
    }

    /// Posts a ready-made request, and keeps `entry` until it completes. Nothing may be staged.
    ///
    /// # Safety
    ///
    /// The request must be valid for `ibv_post_send`, and so must the memory that it names, until
    /// it completes or the queue pair is destroyed.
    pub(crate) unsafe fn post_raw(
        &mut self,
        mut request: ibv_send_wr,
        entry: Entry,
    ) -> Result<Ticket> {
        self.require_window()?;
        let is_bind = entry.operation() == Operation::Bind;
        // SAFETY: a window is open.
        let id = unsafe { self.producer.push(entry) };
        request.wr_id = if is_bind { id.bind().0 } else { id.0 };
        (request.next, request.send_flags) = (null_mut(), self.signal(id, request.send_flags));
        if request.num_sge == 0 {
            request.sg_list = no_segment();
        }
        let mut bad = null_mut();
        // SAFETY: the caller's contract.
        match unsafe { ibv_post_send(self.raw(), &raw mut request, &mut bad) } {
            0 if bad.is_null() => Ok(self.producer.ticket(id)),
            result => Err(self.recover(result, (bad == &raw mut request).then_some(&[id])).into()),
        }
    }

    /// Like [`post_raw`](Self::post_raw), for a signalled bind, which holds its window until it is over.
    ///
    /// # Safety
    ///
    /// As for `post_raw`.
    pub(crate) unsafe fn post_bind(
        &mut self,
        request: ibv_send_wr,
        entry: Entry,
        bind: QueuedBind,
    ) -> Result<Ticket> {
        self.require_window()?;
        let id = self.producer.next_id();
        self.producer.ring.hold_bind(id, bind);
        // SAFETY: the caller's contract.
        unsafe { self.post_raw(request, entry) }.inspect_err(|error| {
            if !error.may_have_posted() {
                self.producer.ring.take_binds(|held| held == id);
            }
        })
    }

    #[cold]
    fn recover_single(&mut self, result: c_int) -> PostError {
        let blamed = self.single.take_blame().map(|request| WorkId(request.wr_id));
        self.recover(result, blamed.as_ref().map(slice::from_ref))
    }

    #[cold]
    fn recover_staged(&mut self, result: c_int, bad: *mut ibv_send_wr) -> PostError {
        let requests = &self.staging.requests;
        let taken = requests.iter().take_while(|&request| !ptr::eq(request, bad)).count();
        let entry_of = |request: &ibv_send_wr| WorkId(request.wr_id).unmarked();
        let mut refused: Vec<_> = requests[taken..].iter().map(entry_of).collect();
        refused.dedup();
        // A list cannot come back while the provider has a part of it.
        let last_taken = requests[..taken].last().map(entry_of);
        let is_whole = refused.first().is_some_and(|&first| Some(first) != last_taken);
        self.recover(result, is_whole.then_some(&refused))
    }

    /// Hands back the requests that the provider named as refused, which are the latest. If it named
    /// none it may have taken any, as rxe does, so the ring keeps them and the queue pair is failed.
    #[cold]
    fn recover(&mut self, result: c_int, refused: Option<&[WorkId]>) -> PostError {
        let cause = errno_of(if result == 0 { libc::EINVAL } else { result });
        let error = self.handle.domain.provider().error(cause, "post to the send queue");
        traced!(warn, queue_pair = self.handle.number, cause = %error, "post refused");
        let Some(refused) = refused else {
            self.close(UNCERTAIN);
            let _already_failing = self.handle.fail();
            return PostError::new(error.with_kind(ErrorKind::QueuePairFailed), []);
        };
        let error = self.handle.explain_refusal(error);
        // The signal that the tail counted on may be among them, so make the next one due.
        self.last_signaled = refused[0].before(self.most_unsignaled + 1);
        // SAFETY: the provider took none of them, and they are taken back latest first.
        let entries = refused.iter().rev().map(|&id| unsafe { self.producer.take_back(id) });
        PostError::new(error, entries.collect::<Vec<_>>().into_iter().rev())
    }

    /// Refuses all later posts. What is staged stays in the ring, and comes back as cancelled.
    pub(crate) fn close(&mut self, reason: &'static str) {
        self.staging.clear();
        self.producer.close(reason);
    }
}

impl Drop for Sender {
    fn drop(&mut self) {
        self.handle.keep_destinations(mem::take(&mut self.destinations).into_iter().flatten());
    }
}
