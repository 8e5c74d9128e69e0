//! Preparing and posting lists.
//!
//! A list takes one slot of the ring, and the room of all its requests.

use rdma_sys::{IBV_SEND_INLINE, IBV_SEND_SIGNALED, ibv_send_flags, ibv_send_wr};

use super::Sender;
use crate::work::{Entry, Held, Order, WorkId, extended};
use crate::{Error, PostError, PreparedList, Request, Result, Ticket};

impl Sender {
    pub(crate) fn prepare<K>(
        &mut self,
        list: &mut PreparedList,
        request: Request<'_, K>,
    ) -> Result<(), PostError> {
        let (mut payload, mut header) = (request.payload, request.header);
        let checked = match list.0.checked_by {
            0 => Ok(()),
            _ => self.check_owner(list),
        };
        if let Err(error) = checked.and_then(|()| self.check(&mut payload, &header)) {
            return Err(PostError::new(error, [header.entry(payload.memory)]));
        }
        let list = &mut *list.0;
        header.flags &= !IBV_SEND_SIGNALED;
        let index = list.requests.len();
        if index == 0 {
            // Many lists have one request, and a vector would make room for four.
            list.requests.requests.reserve_exact(1);
            list.requests.segments.reserve_exact(1);
            list.memory.reserve_exact(1);
        }
        let request = list.requests.push(&payload, header, self.handle.domain.context().quirks());
        let is_direct = self.limits.extended && self.producer.ring.order == Order::Cumulative;
        let post_alike = extended::alike(request, index == 0);
        let post_alike = post_alike.filter(|_| is_direct && header.to.is_none());
        list.post_alike = post_alike.filter(|_| index == 0 || post_alike == list.post_alike);

        list.memory.push((index, payload.memory));
        if let Some(to) = header.to {
            list.destinations.push(to.clone());
            // A flush needs some address handle.
            if self.destinations.len() == self.producer.ring.slot_count() {
                self.destinations.push(Some(to.clone()));
            }
        }
        (list.checked_by, list.max_message) = (self.serial, self.limits.max_message);
        list.operation = Some(header.operation);
        Ok(())
    }

    fn check_owner(&self, list: &PreparedList) -> Result<()> {
        require!(!list.is_empty(), "the list is empty; prepare a request in it first");
        require!(
            list.0.checked_by == self.serial,
            "the list was prepared for another queue pair, or before a reset; prepare a new one"
        );
        Ok(())
    }

    #[inline(always)]
    pub(crate) fn post_list(&mut self, list: PreparedList) -> Result<Ticket, PostError> {
        let len = list.len();
        let is_plain = list.0.checked_by == self.serial
            && self.staging.len() == 0
            && (len == 1 || len <= self.producer.room())
            && self.ensure_window();
        if !is_plain {
            return self.post_list_with_care(list);
        }
        let Some(alike) = list.0.post_alike else {
            // SAFETY: all that has just been checked.
            return unsafe { self.post_list_as_chain(list) };
        };
        // SAFETY: a window is open, with room for the list. This sender checked the requests and
        // chose `alike` for them. The ring has their memory before the provider lets any start.
        unsafe {
            let (id, flags) = self.number_list(&list);
            alike.build(self.raw().cast(), &list.0.requests, id, flags);
            self.admit_list(list);
            self.ring_doorbell(id.unmarked())
        }
    }

    /// The provider gets a copy. It may read a request after it has started it, and by then another
    /// thread can have the list.
    ///
    /// # Safety
    ///
    /// A window must be open, with nothing staged. This sender must have checked the list.
    #[inline(never)]
    unsafe fn post_list_as_chain(&mut self, list: PreparedList) -> Result<Ticket, PostError> {
        let ([request], &[mut segment]) =
            (&list.0.requests.requests[..], &list.0.requests.segments[..])
        else {
            return self.post_list_with_care(list);
        };
        if request.send_flags & IBV_SEND_INLINE != 0 {
            segment.addr += list.0.requests.inline_address();
        }
        let ((id, flags), single) = (self.number_list(&list), self.single.as_ptr());
        // SAFETY: the caller's contract, and `single` is the sender's alone. The ring has the list before
        // the provider has the request, which it cannot start before it has copied inline bytes.
        unsafe {
            let (wr_id, send_flags) = (id.0, request.send_flags | flags);
            let sg_list = &raw mut (*single).segment;
            (*single).request = ibv_send_wr { wr_id, send_flags, sg_list, ..*request };
            *sg_list = segment;
            self.admit_list(list);
            self.post_single(single, id)
        }
    }

    #[inline(never)]
    fn post_list_with_care(&mut self, list: PreparedList) -> Result<Ticket, PostError> {
        let ticket = self.stage_list(list)?;
        self.submit().map(|()| ticket)
    }

    pub(crate) fn stage_list(&mut self, list: PreparedList) -> Result<Ticket, PostError> {
        if let Err(error) = self.check_owner(&list).and_then(|()| self.require_room(list.len())) {
            return Err(PostError::new(error, [entry(list)]));
        }
        self.domain_unless_staged = usize::MAX;
        let (id, flags) = self.number_list(&list);
        // Where one completion says nothing of earlier requests, each needs its own.
        let member_flags = match self.producer.ring.order {
            Order::Cumulative => 0,
            Order::Independent => IBV_SEND_SIGNALED,
        };
        let mut requests = self.staging.append(&list.0.requests).iter_mut();
        if let Some(last) = requests.next_back() {
            (last.wr_id, last.send_flags) = (id.0, last.send_flags | flags);
        }
        for member in requests {
            (member.wr_id, member.send_flags) = (id.member().0, member.send_flags | member_flags);
        }
        // SAFETY: a window is open, with room for the list.
        unsafe { self.admit_list(list) };
        Ok(self.producer.ticket(id.unmarked()))
    }

    fn require_room(&mut self, count: usize) -> Result<()> {
        self.check_depth(count)?;
        match self.producer.room() {
            room if room >= count || room == 0 => self.require_window(),
            room => Err(Error::new(
                crate::ErrorKind::QueueFull,
                format!("the queue has room for {room} of {count} requests; call `make_room`"),
            )),
        }
    }

    /// The id of the list's last request, and the flags to add to it. A window must be open.
    #[inline(always)]
    fn number_list(&mut self, list: &PreparedList) -> (WorkId, ibv_send_flags) {
        let (id, is_long) = (self.producer.id_in_window(), list.len() > 1);
        let flags = if is_long || !list.0.is_unsignaled { IBV_SEND_SIGNALED } else { 0 };
        (if is_long { id.last_member() } else { id }, self.signal(id, flags))
    }

    /// # Safety
    ///
    /// A window must be open, and the queue have room for the list.
    #[inline(always)]
    unsafe fn admit_list(&mut self, list: PreparedList) {
        let more = list.len() - 1;
        // SAFETY: the caller's contract.
        unsafe { self.producer.push(entry(list)) };
        if more > 0 {
            self.producer.take_room(more);
        }
    }
}

#[inline(always)]
fn entry(list: PreparedList) -> Entry {
    Entry { tag: list.0.tag, held: Held::List(list) }
}
