//! The one place where requests reach a send queue.

use std::ffi::c_int;
use std::mem;
use std::ptr::null_mut;
use std::sync::Arc;

use rdma_sys::*;

use super::error::{READ_ONLY, UNCERTAIN, check_segment_count};
use super::request::{Features, Header, bit};
use super::staging::Staging;
use super::{Entry, Order, Producer, WorkId, extended};
use crate::memory::MAX_MESSAGE_LEN;
use crate::os::errno_of;
use crate::queue_pair::Handle;
use crate::{
    AddressHandle, Error, ErrorKind, Feature, Memory, Operation, Payload, PostError, RemoteRegion,
    Request, Result, Ticket,
};

type PostSend = unsafe extern "C" fn(*mut ibv_qp, *mut ibv_send_wr, *mut *mut ibv_send_wr) -> c_int;

/// What a send queue was created with.
#[derive(Clone, Copy)]
pub(crate) struct SendLimits {
    pub(crate) max_inline: u32,
    pub(crate) max_segments: u32,
    /// The MTU, on a datagram queue.
    pub(crate) max_datagram: Option<usize>,
    pub(crate) extended: bool,
}

pub(crate) struct Sender {
    pub(crate) producer: Producer,
    /// Used only while the producer has room, which it never has once the queue pair is destroyed.
    raw: *mut ibv_qp,
    post_send: PostSend,
    request: ibv_send_wr,
    segment: ibv_sge,
    /// Null between posts.
    bad: *mut ibv_send_wr,
    staging: Staging,
    /// How many more requests it takes for one to be signalled whether it asked or not.
    until_signal: u32,
    signal_interval: u32,
    domain: usize,
    lacks: Features,
    pub(crate) limits: SendLimits,
    /// By ring position: a datagram needs its address handle until it completes.
    destinations: Vec<Option<AddressHandle>>,
    pub(crate) handle: Arc<Handle>,
}

// SAFETY: the queue pair may be used from any thread, and the other pointers only within one post.
unsafe impl Send for Sender {}
// SAFETY: `&Sender` follows no pointer.
unsafe impl Sync for Sender {}

impl Sender {
    pub(crate) fn new(handle: Arc<Handle>, producer: Producer, limits: SendLimits) -> Self {
        let (context, ring) = (handle.domain.context(), &producer.ring);
        let lacking = Feature::ALL.iter().filter(|&&feature| !context.advertises(feature));
        // SAFETY: the context is open.
        let classic = unsafe { (*context.as_raw()).ops.post_send };
        let signal_interval = if ring.order == Order::Cumulative { ring.depth } else { 1 };
        Self {
            raw: handle.as_raw(),
            post_send: if limits.extended {
                extended::post_send
            } else {
                classic.unwrap_or(unsupported)
            },
            request: ibv_send_wr { num_sge: 1, ..Default::default() },
            segment: ibv_sge::default(),
            bad: null_mut(),
            staging: Staging::default(),
            until_signal: signal_interval,
            signal_interval,
            domain: handle.domain.id(),
            lacks: lacking.fold(0, |set, &feature| set | bit(feature)),
            limits,
            destinations: vec![None; limits.max_datagram.map_or(0, |_| ring.slot_count())],
            producer,
            handle,
        }
    }

    #[inline(always)]
    pub(crate) fn post<K>(&mut self, request: Request<'_, K>) -> Result<Ticket, PostError> {
        let (Payload { memory, inline }, header) = (request.payload, request.header);
        let Some(segment) =
            self.plain_segment(&memory, inline, &header).filter(|_| self.producer.has_room())
        else {
            // Built anew, or the compiler would keep the request in memory for this rare call.
            return self.post_with_care(Payload { memory, inline }, Header { ..header });
        };
        // SAFETY: there is room.
        let (id, flags) = unsafe { self.admit(memory, &header) };
        header.write_to(&mut self.request);
        self.request.wr_id = id.0;
        self.request.send_flags = if inline.is_empty() { flags } else { flags | IBV_SEND_INLINE };
        self.segment = segment;
        self.request.sg_list = &raw mut self.segment;
        // SAFETY: the ring now owns the memory, which is registered in this domain and is writable
        // if the request fills it. The provider copies an inline slice before it returns.
        let result =
            unsafe { (self.post_send)(self.raw, &raw mut self.request, &raw mut self.bad) };
        if result == 0 && self.bad.is_null() {
            Ok(self.producer.ticket(id))
        } else {
            Err(self.recover_single(result))
        }
    }

    /// The segment of a request that has just one, and that [`check`](Self::check) would pass.
    #[inline(always)]
    fn plain_segment(
        &self,
        memory: &Memory,
        inline: &[u8],
        header: &Header<'_>,
    ) -> Option<ibv_sge> {
        let mut needs = header.needs;
        if header.operation == Operation::Read {
            needs |= bit(Feature::ReadIntoAnyMemory);
        }
        let segment = match &memory.0 {
            Some(only) if only.domain == self.domain && only.next.0.is_none() => {
                Some(only.view).filter(|_| only.writable || !header.fills_memory())?
            }
            None if inline.len() <= self.limits.max_inline as usize => ibv_sge {
                addr: inline.as_ptr().expose_provenance() as u64,
                length: inline.len() as u32,
                lkey: 0,
            },
            _ => return None,
        };
        let len = segment.length as usize;
        let fits = match header.to {
            Some(to) => to.domain_id() == self.domain && Some(len) <= self.limits.max_datagram,
            None if header.is_atomic() => len == 8 && is_word(header.remote),
            None => !header.reaches_remote() || len <= header.remote.len(),
        };
        (fits && len != 0 && needs & self.lacks == 0 && self.staging.requests.is_empty())
            .then_some(segment)
    }

    #[cold]
    #[inline(never)]
    fn post_with_care(
        &mut self,
        payload: Payload<'_>,
        header: Header<'_>,
    ) -> Result<Ticket, PostError> {
        let ticket = self.stage_parts(payload, header)?;
        self.submit().map(|()| ticket)
    }

    #[inline]
    pub(crate) fn stage<K>(&mut self, request: Request<'_, K>) -> Result<Ticket, PostError> {
        self.stage_parts(request.payload, request.header)
    }

    #[inline(always)]
    fn stage_parts(
        &mut self,
        mut payload: Payload<'_>,
        header: Header<'_>,
    ) -> Result<Ticket, PostError> {
        if let Err(error) = self.check(&mut payload, &header) {
            let Header { tag, operation, .. } = header;
            return Err(PostError::new(error, [Entry { memory: payload.memory, tag, operation }]));
        }
        header.write_to(self.staging.push(&payload));
        // SAFETY: the check found room.
        let (id, flags) = unsafe { self.admit(payload.memory, &header) };
        if let Some(request) = self.staging.requests.last_mut() {
            request.wr_id = id.0;
            request.send_flags |= flags;
        }
        Ok(self.producer.ticket(id))
    }

    /// Refuses what the provider would answer with a bare errno, or would get wrong.
    #[inline(always)]
    fn check(&mut self, payload: &mut Payload<'_>, header: &Header<'_>) -> Result<()> {
        self.producer.require_room()?;
        let domain = &self.handle.domain;
        if let lacking @ 1.. = header.needs & self.lacks {
            return Err(domain
                .context()
                .unsupported(Feature::ALL[lacking.trailing_zeros() as usize]));
        }
        let (mut len, mut count, max_inline) = (payload.inline.len(), 0, self.limits.max_inline);
        if len > max_inline as usize {
            return Err(inline_too_long(len, max_inline));
        }
        let fussy = header.operation == Operation::Read
            && self.lacks & bit(Feature::ReadIntoAnyMemory) != 0;
        payload.memory.try_for_each(|segment| {
            require!(segment.writable || !header.fills_memory(), "{READ_ONLY}");
            if fussy && (count > 0 || !segment.is_remotely_writable_in(domain)) {
                return Err(domain.context().unsupported(Feature::ReadIntoAnyMemory));
            }
            len += segment.view.length as usize;
            count += 1;
            segment.use_in(domain)
        })?;
        if count > 1 {
            check_segment_count(count, self.limits.max_segments)?;
            require!(
                len <= MAX_MESSAGE_LEN,
                "{len} bytes are more than the 2 GiB that a message can carry"
            );
        }
        let room = header.remote.len();
        if let Some(to) = header.to {
            if to.domain_id() != self.domain {
                return Err(Error::new(
                    ErrorKind::WrongDomain,
                    "the address handle is of another protection domain",
                ));
            }
            let mtu = self.limits.max_datagram.unwrap_or(0);
            require!(len <= mtu, "a datagram of {len} bytes does not fit the port's MTU of {mtu}");
        } else if header.is_atomic() {
            require!(
                len == 8 && count == 1,
                "an atomic needs one piece of 8 bytes for the old value, not {len} bytes"
            );
            require!(is_word(header.remote), "an atomic needs 8 remote bytes at a multiple of 8");
        } else if header.reaches_remote() {
            require!(len <= room, "the request moves {len} bytes, but the remote range has {room}");
        }
        Ok(())
    }

    /// Gives the request's memory to the ring, and decides whether it is signalled.
    ///
    /// # Safety
    ///
    /// The producer must have room.
    #[inline(always)]
    unsafe fn admit(&mut self, memory: Memory, header: &Header<'_>) -> (WorkId, ibv_send_flags) {
        // SAFETY: the caller's contract.
        let id = unsafe {
            self.producer.push(Entry { memory, tag: header.tag, operation: header.operation })
        };
        if let Some(to) = header.to {
            let kept = &mut self.destinations[self.producer.ring.position(id)];
            if !kept.as_ref().is_some_and(|kept| kept.shares_handle(to)) {
                *kept = Some(to.clone());
            }
        }
        (id, self.signal(header.flags))
    }

    #[inline(always)]
    fn signal(&mut self, flags: ibv_send_flags) -> ibv_send_flags {
        self.until_signal -= 1;
        if flags & IBV_SEND_SIGNALED == 0 && self.until_signal != 0 {
            return flags;
        }
        self.until_signal = self.signal_interval;
        flags | IBV_SEND_SIGNALED
    }

    #[inline]
    pub(crate) fn submit(&mut self) -> Result<(), PostError> {
        if self.staging.requests.is_empty() {
            return Ok(());
        }
        // SAFETY: each request passed `check`, and the ring owns its memory. Nothing stays staged
        // when the queue pair is destroyed.
        let result = unsafe { (self.post_send)(self.raw, self.staging.link(), &raw mut self.bad) };
        let outcome = if result == 0 && self.bad.is_null() {
            Ok(())
        } else {
            Err(self.recover_staged(result))
        };
        self.staging.clear();
        outcome
    }

    /// Signals the last staged request, or else posts an empty one after an unsignalled tail.
    pub(crate) fn flush(&mut self, tag: u64) -> Result<(), PostError> {
        if self.until_signal == self.signal_interval {
            return self.submit();
        }
        if let Some(last) = self.staging.requests.last_mut() {
            last.send_flags |= IBV_SEND_SIGNALED;
            self.until_signal = self.signal_interval;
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

    /// Posts one request that holds no memory of ours. Nothing may be staged.
    ///
    /// # Safety
    ///
    /// The request must be valid for `ibv_post_send`, and so must the memory that it names, until
    /// it completes or the queue pair is destroyed.
    pub(crate) unsafe fn post_raw(
        &mut self,
        mut request: ibv_send_wr,
        operation: Operation,
        tag: u64,
    ) -> Result<Ticket> {
        self.producer.require_room()?;
        // SAFETY: there is room.
        let id = unsafe { self.producer.push(Entry { memory: Memory::default(), tag, operation }) };
        (request.wr_id, request.next, request.send_flags) =
            (id.0, null_mut(), self.signal(request.send_flags));
        // SAFETY: the caller's contract.
        let result = unsafe { ibv_post_send(self.raw, &raw mut request, &raw mut self.bad) };
        if result == 0 && self.bad.is_null() {
            return Ok(self.producer.ticket(id));
        }
        let refused = [id];
        Err(self.recover(result, (self.bad == &raw mut request).then_some(&refused)).into())
    }

    #[cold]
    fn recover_single(&mut self, result: c_int) -> PostError {
        let (refused, blamed) = ([WorkId(self.request.wr_id)], self.bad == &raw mut self.request);
        self.recover(result, blamed.then_some(&refused))
    }

    #[cold]
    fn recover_staged(&mut self, result: c_int) -> PostError {
        let from_bad =
            self.staging.requests.iter().skip_while(|&request| !std::ptr::eq(request, self.bad));
        let refused: Vec<_> = from_bad.map(|request| WorkId(request.wr_id)).collect();
        self.recover(result, Some(&refused[..]).filter(|refused| !refused.is_empty()))
    }

    /// Hands back the requests that the provider named as refused, which are the latest. If it named
    /// none it may have taken any, as rxe does, so the ring keeps them and the queue pair is failed.
    fn recover(&mut self, result: c_int, refused: Option<&[WorkId]>) -> PostError {
        let cause = errno_of(if result == 0 { libc::EINVAL } else { result });
        let error = self.handle.domain.provider().error(cause, "post to the send queue");
        self.bad = null_mut();
        let Some(refused) = refused else {
            self.close(UNCERTAIN);
            let _already_failing = self.handle.fail();
            return PostError::new(error.with_kind(ErrorKind::QueuePairFailed), []);
        };
        // The signal that the tail counted on may be among them.
        self.until_signal = 1;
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

#[inline]
fn is_word(remote: RemoteRegion) -> bool {
    remote.len() >= 8 && remote.address().is_multiple_of(8)
}

#[cold]
fn inline_too_long(len: usize, limit: u32) -> Error {
    let message = format!(
        "a slice goes inline, and {len} bytes are more than this queue pair's {limit}; \
         send a registered buffer, or ask its builder for a larger `max_inline`"
    );
    Error::new(ErrorKind::InlineTooLong, message)
}

extern "C" fn unsupported(_: *mut ibv_qp, _: *mut ibv_send_wr, _: *mut *mut ibv_send_wr) -> c_int {
    libc::EOPNOTSUPP
}
