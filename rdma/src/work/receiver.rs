//! The one place where requests reach a receive queue, shared or not.

use std::ffi::c_int;
use std::ptr::null_mut;
use std::sync::Arc;

use rdma_sys::*;

use super::error::{READ_ONLY, UNCERTAIN, check_segment_count};
use super::{Entry, Producer, WorkId};
use crate::os::errno_of;
use crate::queue_pair::{Handle, SharedHandle};
use crate::{ErrorKind, Memory, Operation, PostError, ProtectionDomain, Result, Ticket};

/// The bytes that come before a datagram's payload.
pub(crate) const DATAGRAM_HEADER_LEN: usize = 40;

pub(crate) enum ReceiveTarget {
    QueuePair(Arc<Handle>),
    Shared(Arc<SharedHandle>),
}

impl ReceiveTarget {
    fn as_raw(&self) -> *mut () {
        match self {
            Self::QueuePair(handle) => handle.as_raw().cast(),
            Self::Shared(handle) => handle.raw.get().cast(),
        }
    }

    fn domain(&self) -> &ProtectionDomain {
        match self {
            Self::QueuePair(handle) => &handle.domain,
            Self::Shared(handle) => &handle.domain,
        }
    }
}

pub(crate) struct Receiver {
    pub(crate) producer: Producer,
    /// The target's C object. It is used only while the producer has a window, which it never has once
    /// the queue pair is destroyed.
    raw: *mut (),
    segments: Vec<ibv_sge>,
    /// The first of the ring's headers, on a datagram queue.
    header: Option<ibv_sge>,
    max_segments: u32,
    domain: ProtectionDomain,
    target: ReceiveTarget,
}

// SAFETY: the queue may be used from any thread.
unsafe impl Send for Receiver {}
// SAFETY: `&Receiver` follows no pointer.
unsafe impl Sync for Receiver {}

impl Receiver {
    /// A datagram queue must have been created with one segment more, for the header.
    pub(crate) fn new(
        target: ReceiveTarget,
        producer: Producer,
        max_segments: u32,
        datagrams: bool,
    ) -> Result<Self> {
        let (raw, domain) = (target.as_raw(), target.domain().clone());
        let mut header = None;
        if datagrams {
            let headers = domain
                .region()
                .opaque()
                .allocate(producer.ring.slot_count() * DATAGRAM_HEADER_LEN)?;
            let first = Memory::from(headers.slice(..DATAGRAM_HEADER_LEN)?);
            header = first.segments().next().map(|segment| segment.view);
            producer.ring.headers.get_or_init(|| headers);
        }
        let segments = Vec::with_capacity(max_segments as usize + 1);
        Ok(Self { producer, raw, segments, header, max_segments, domain, target })
    }

    pub(crate) fn as_raw(&self) -> *mut () {
        self.target.as_raw()
    }

    #[inline]
    pub(crate) fn post(&mut self, mut memory: Memory, tag: u64) -> Result<Ticket, PostError> {
        let described = self.describe(&mut memory);
        let entry = Entry { memory, tag, operation: Operation::Receive };
        match described {
            // SAFETY: `describe` found room, and that the memory is writable and of this domain.
            Ok(()) => unsafe { self.post_described(entry) },
            Err(error) => Err(PostError::new(error, [entry])),
        }
    }

    /// # Safety
    ///
    /// The adapter may write the segments until the request completes or the queue is destroyed.
    pub(crate) unsafe fn post_raw(&mut self, segments: &[ibv_sge], tag: u64) -> Result<Ticket> {
        self.begin()?;
        check_segment_count(segments.len(), self.max_segments)?;
        self.segments.extend(segments);
        let entry = Entry { memory: Memory::default(), tag, operation: Operation::Receive };
        // SAFETY: `begin` found room, and the caller vouches for the memory.
        Ok(unsafe { self.post_described(entry) }?)
    }

    #[inline]
    fn begin(&mut self) -> Result<()> {
        self.segments.clear();
        self.segments.extend(self.header);
        self.producer.require_window()
    }

    #[inline]
    fn describe(&mut self, memory: &mut Memory) -> Result<()> {
        self.begin()?;
        let mut count = 0;
        memory.try_for_each(|segment| -> Result<()> {
            require!(segment.writable, "{READ_ONLY}");
            segment.use_in(&self.domain)?;
            // Some adapters take a length of zero for 2 GiB.
            self.segments.extend(Some(segment.room()).filter(|room| room.length != 0));
            count += 1;
            Ok(())
        })?;
        if count > 1 { check_segment_count(count, self.max_segments) } else { Ok(()) }
    }

    /// # Safety
    ///
    /// There must be room, and the adapter may write `self.segments` while the ring holds `entry`.
    #[inline]
    unsafe fn post_described(&mut self, entry: Entry) -> Result<Ticket, PostError> {
        // SAFETY: there is room.
        let id = unsafe { self.producer.push(entry) };
        if self.header.is_some() {
            self.segments[0].addr += (self.producer.ring.position(id) * DATAGRAM_HEADER_LEN) as u64;
        }
        let (sg_list, num_sge) = (self.segments.as_mut_ptr(), self.segments.len() as i32);
        let (mut request, mut bad) =
            (ibv_recv_wr { wr_id: id.0, next: null_mut(), sg_list, num_sge }, null_mut());
        // SAFETY: the queue is alive, and the ring owns the memory and the header's region.
        let result = unsafe {
            match self.target {
                ReceiveTarget::QueuePair(_) => {
                    ibv_post_recv(self.raw.cast(), &mut request, &mut bad)
                }
                ReceiveTarget::Shared(_) => {
                    ibv_post_srq_recv(self.raw.cast(), &mut request, &mut bad)
                }
            }
        };
        if result == 0 && bad.is_null() {
            Ok(self.producer.ticket(id))
        } else {
            Err(self.recover(result, (!bad.is_null()).then_some(id)))
        }
    }

    /// Unless the provider named the request as refused it may have taken it, so the ring keeps it.
    #[cold]
    fn recover(&mut self, result: c_int, refused: Option<WorkId>) -> PostError {
        let cause = errno_of(if result == 0 { libc::EINVAL } else { result });
        let error = self.domain.provider().error(cause, "post to the receive queue");
        if let Some(id) = refused {
            // SAFETY: it is the latest request, and the provider refused it.
            return PostError::new(error, [unsafe { self.producer.take_back(id) }]);
        }
        self.producer.close(UNCERTAIN);
        if let ReceiveTarget::QueuePair(handle) = &self.target {
            let _already_failing = handle.fail();
        }
        PostError::new(error.with_kind(ErrorKind::QueuePairFailed), [])
    }
}
