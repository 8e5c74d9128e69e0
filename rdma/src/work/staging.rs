use std::ptr::null_mut;

use rdma_sys::{IBV_SEND_INLINE, ibv_send_wr, ibv_sge};

use super::Payload;

/// What a request with no segment points at, since irdma and erdma read the first all the same.
#[inline]
pub(super) fn no_segment() -> *mut ibv_sge {
    static EMPTY: ibv_sge = ibv_sge { addr: 0, length: 0, lkey: 0 };
    // No provider writes to a request's segments.
    (&raw const EMPTY).cast_mut()
}

/// Requests that wait for one doorbell. The vectors may move until then, so nothing is linked yet.
#[derive(Default)]
pub(super) struct Staging {
    pub(super) requests: Vec<ibv_send_wr>,
    segments: Vec<ibv_sge>,
    inline: Vec<u8>,
    /// Whether a request has no segment.
    has_empty: bool,
}

/// Adds an item to fill in where it lies. Moving one whose fields were just stored stalls the processor.
#[inline(always)]
fn push_default<T: Default>(items: &mut Vec<T>) -> &mut T {
    items.resize_with(items.len() + 1, T::default);
    items.last_mut().expect("just pushed")
}

impl Staging {
    /// Adds a request with these bytes, for the caller to fill in.
    #[inline]
    pub(super) fn push(&mut self, payload: &Payload<'_>) -> &mut ibv_send_wr {
        let (before, mut send_flags) = (self.segments.len(), 0);
        if !payload.inline.is_empty() {
            let (addr, length) = (self.inline.len() as u64, payload.inline.len() as u32);
            self.push_segment(addr, length, 0);
            self.inline.extend_from_slice(payload.inline);
            send_flags = IBV_SEND_INLINE;
        }
        // Some adapters take a length of zero for 2 GiB.
        for segment in payload.memory.segments().filter(|segment| segment.view.length != 0) {
            self.push_segment(segment.view.addr, segment.view.length, segment.view.lkey);
        }
        let num_sge = (self.segments.len() - before) as i32;
        self.has_empty |= num_sge == 0;
        let request = push_default(&mut self.requests);
        (request.num_sge, request.send_flags) = (num_sge, send_flags);
        request
    }

    /// Adds a request of one segment of registered memory.
    #[inline(always)]
    pub(super) fn push_one(&mut self, segment: ibv_sge) -> &mut ibv_send_wr {
        self.push_segment(segment.addr, segment.length, segment.lkey);
        let request = push_default(&mut self.requests);
        request.num_sge = 1;
        request
    }

    #[inline(always)]
    fn push_segment(&mut self, addr: u64, length: u32, lkey: u32) {
        let segment = push_default(&mut self.segments);
        (segment.addr, segment.length, segment.lkey) = (addr, length, lkey);
    }

    /// Gives the latest request an empty segment, if it has none.
    #[cold]
    pub(super) fn ensure_segment(&mut self) {
        if let Some(request) = self.requests.last_mut().filter(|request| request.num_sge == 0) {
            request.num_sge = 1;
            self.segments.push(ibv_sge::default());
        }
    }

    /// Links the requests, once, into a list that is valid until the next change.
    #[inline]
    pub(super) fn link(&mut self) -> *mut ibv_send_wr {
        let (count, first) = (self.requests.len(), self.requests.as_mut_ptr());
        let inline = self.inline.as_ptr().expose_provenance() as u64;
        let mut segment = self.segments.as_mut_ptr();
        for index in 0..count {
            // SAFETY: the index is in range, and `push` stored each request's segments in order.
            unsafe {
                let request = first.add(index);
                (*request).next = if index + 1 < count { request.add(1) } else { null_mut() };
                (*request).sg_list = segment;
                if (*request).send_flags & IBV_SEND_INLINE != 0 {
                    (*segment).addr += inline;
                }
                segment = segment.add((*request).num_sge as usize);
            }
        }
        if self.has_empty {
            self.link_empty(first);
        }
        first
    }

    /// Otherwise each would point at the next request's segment, or past the last.
    #[cold]
    fn link_empty(&mut self, first: *mut ibv_send_wr) {
        self.has_empty = false;
        for index in 0..self.requests.len() {
            // SAFETY: `first` is the first request, and the index is in range.
            unsafe {
                if (*first.add(index)).num_sge == 0 {
                    (*first.add(index)).sg_list = no_segment();
                }
            }
        }
    }

    #[inline]
    pub(super) fn clear(&mut self) {
        self.requests.clear();
        self.segments.clear();
        self.inline.clear();
    }
}
