//! The verbs as a machine's carrier.

use std::mem;
use std::time::Instant;

use rustix::event::epoll;

use super::{Common, Link, Manager, Remains};
use crate::transport::buffers::Buffers;
use crate::transport::errors::{invalid, lost};
use crate::transport::machine::{Carrier, Event, Payload, Pieces, Probe, Receive, Shortage};
use crate::transport::message::Buf;
use crate::{
    Buffer, Error, Lane, Loss, Memory, OpaqueRegion, PortState, PostError, QueuePair, Refused,
    RemoteRegion, Request, Result,
};

/// What a request is for: the low byte of its tag. That of a transfer's has the transfer's index in
/// the next four bytes.
pub(super) mod tag {
    pub const FRAME_RECEIVE: u8 = 0;
    pub const PAYLOAD_RECEIVE: u8 = 1;
    pub const UNSIGNALLED_FRAME: u8 = 2;
    pub const SIGNALLED_FRAME: u8 = 3;
    pub const PAYLOAD: u8 = 4;
    pub const KEEP_ALIVE_PROBE: u8 = 5;
    pub const CLOSE_PROBE: u8 = 6;
    pub const TRANSFER_PROBE: u8 = 7;
    pub const PIECES: u8 = 8;

    pub fn of_transfer(kind: u8, transfer: u32) -> u64 {
        u64::from(kind) | u64::from(transfer) << 8
    }

    pub fn transfer(tag: u64) -> u32 {
        (tag >> 8) as u32
    }
}

/// The memory at both ends of one leg of a transfer.
pub struct Regions {
    pub local: OpaqueRegion,
    pub remote: RemoteRegion,
}

pub struct Verbs<'a> {
    pub link: &'a mut Link,
    pub common: &'a mut Common,
}

impl Verbs<'_> {
    #[inline(always)]
    pub fn buffers(&mut self) -> &mut Buffers {
        &mut self.common.adapters[self.link.adapter].buffers
    }

    /// Makes `count` requests, and keeps count of those that the adapter has.
    #[inline(always)]
    fn on_pair<T>(
        &mut self,
        count: usize,
        post: impl FnOnce(&mut QueuePair) -> Result<T, PostError>,
    ) -> Result<()> {
        let Some(pair) = &mut self.link.pair else { return Ok(()) };
        self.link.outstanding += count;
        post(pair).map(drop).map_err(|error| self.take_back(error))
    }

    #[cold]
    pub(super) fn take_back(&mut self, refusal: PostError) -> Error {
        let error = refusal.error().clone();
        self.link.outstanding -= refusal.into_refused().len();
        error
    }

    fn set_timer(&mut self, at: Option<Instant>) {
        let (timers, index) = (&mut self.common.timers, self.link.id.index);
        if let Some(old) = mem::replace(&mut self.link.timer, at) {
            timers.remove(&(old, index));
        }
        timers.extend(at.map(|at| (at, index)));
    }

    #[cold]
    fn disconnect(&mut self) {
        self.set_timer(None);
        let (pair, manager) = (self.link.pair.take(), mem::take(&mut self.link.manager));
        if let Some(fd) = manager.fd() {
            let _never_added = epoll::delete(&self.common.epoll, fd);
        }
        // It is stopped now, or it could confirm a message after the last poll.
        let (pair, manager) = match manager {
            Manager::Shaking(handshake) => (handshake.give_up(), Manager::Absent),
            manager => (pair.and_then(|pair| pair.fail().ok()), manager),
        };
        self.common.failed.push(Remains {
            index: self.link.id.index,
            _pair: pair,
            _manager: manager,
        });
    }

    /// Copies bytes that lie in the domain of another of the endpoint's devices, such as a message
    /// that one client sent and that goes on to the next.
    #[cold]
    fn copy_across(
        &mut self,
        mut memory: Memory,
        error: Error,
    ) -> Result<Payload, Refused<Memory>> {
        if self.common.adapters.iter().any(|it| memory.check_domain(&it.buffers.domain).is_ok()) {
            if let Some(buffer) = memory.pop_buffer() {
                return Payload::copy_of(&buffer, self)
                    .map_err(|it| Refused::new(it, buffer.into()));
            }
            if let Some(buffer) = memory.pop_shared() {
                return Payload::copy_of(&buffer, self)
                    .map_err(|it| Refused::new(it, buffer.into()));
            }
        }
        Err(Refused::new(error, memory))
    }
}

#[inline(always)]
fn registered(buffer: Buf) -> Result<Buffer> {
    match buffer {
        Buf::Registered(buffer) => Ok(buffer),
        Buf::Heap(_) => Err(invalid("a buffer was posted before it was registered")),
    }
}

#[inline(always)]
fn frame_request<'a>(
    frame: impl Into<crate::Payload<'a>>,
    signalled: bool,
) -> Request<'a, crate::op::Send> {
    let tag = if signalled { tag::SIGNALLED_FRAME } else { tag::UNSIGNALLED_FRAME };
    Request::send(frame).tag(tag.into()).signaled(signalled)
}

impl Carrier for Verbs<'_> {
    type Regions = Regions;

    fn now(&self) -> Instant {
        Instant::now()
    }

    #[inline(always)]
    fn report(&mut self, event: Event) {
        let Self { link, common } = self;
        match event {
            Event::Ready if link.is_ready || link.is_removed => {}
            Event::Ready => {
                link.is_ready = true;
                common.ready.push_back(link.id);
            }
            Event::Urgent if mem::replace(&mut link.is_urgent, true) => {}
            Event::Urgent => common.urgent.push(link.id.index),
            Event::Deferred if mem::replace(&mut link.is_deferred, true) => {}
            Event::Deferred => common.deferred.push(link.id.index),
            Event::Lane if mem::replace(&mut link.polls_lanes, true) => {}
            Event::Lane => common.lanes.push(link.id.index),
            Event::Timer(at) if link.timer.is_some_and(|set| set <= at) => {}
            Event::Timer(at) => self.set_timer(Some(at)),
            Event::Failed => self.disconnect(),
        }
    }

    /// Silence looks the same whether the peer or our own cable is at fault.
    fn explain(&mut self, error: Error) -> Error {
        if !matches!(error.loss(), Some(Loss::NoAnswer | Loss::Peer)) {
            return error;
        }
        // An iWARP device has one port, and may not say so.
        let port = || Some(self.link.pair.as_ref()?.query().ok()?.port().max(1));
        self.link.port = self.link.port.or_else(port);
        let context = self.common.adapters[self.link.adapter].buffers.domain.context();
        match self.link.port.and_then(|port| context.port(port).ok()) {
            Some(port) if port.state() != PortState::Active => {
                let (device, number) = (context.device().name(), port.number());
                let cause = format!(
                    "this end's own port, {number} of {device}, is not active; check its cable, \
                     its switch port and its network interface"
                );
                lost(Loss::PortDown, cause)
            }
            _ => error,
        }
    }

    #[inline]
    fn allocate(&mut self, len: usize) -> Result<Buf, Shortage> {
        self.buffers().take(len).map(Buf::Registered)
    }

    #[inline(always)]
    fn allocate_frame(&mut self) -> Result<Buf, Shortage> {
        self.buffers().frame().map(Buf::Registered)
    }

    #[inline(always)]
    fn recycle(&mut self, frame: Buf) {
        if let Buf::Registered(frame) = frame {
            self.buffers().recycle(frame);
        }
    }

    #[inline]
    fn register(&mut self, buffer: &mut Buf) -> Result<(), Shortage> {
        if let Buf::Heap(bytes) = buffer {
            let mut copy = self.allocate(bytes.len())?;
            copy.copy_from_slice(bytes);
            *buffer = copy;
        }
        Ok(())
    }

    fn adopt(&mut self, memory: Memory) -> Result<Payload, Refused<Memory>> {
        match memory.check_domain(&self.buffers().domain) {
            Ok(()) => Ok(Payload::Lent(memory)),
            Err(error) => self.copy_across(memory, error),
        }
    }

    fn borrow_credits(&mut self, most: u16) -> u16 {
        let lent = self.common.lendable.min(most.into());
        self.common.lendable -= lent;
        lent as u16
    }

    fn return_credits(&mut self, count: u16) {
        self.common.lendable += usize::from(count);
    }

    fn offer_lane(&mut self) -> Option<Lane> {
        self.link.pair.as_ref()?.offer_lane()
    }

    fn take_lane(&mut self) -> Option<Lane> {
        self.link.pair.as_ref()?.take_lane()
    }

    #[inline(always)]
    fn send_room(&self) -> usize {
        self.link.pair.as_ref().map_or(0, QueuePair::send_room)
    }

    #[inline(always)]
    fn receive_room(&self) -> usize {
        self.link.pair.as_ref().map_or(0, QueuePair::receive_room)
    }

    #[inline(always)]
    fn max_inline(&self) -> usize {
        self.link.pair.as_ref().map_or(0, QueuePair::max_inline)
    }

    #[inline(always)]
    fn post_receive(&mut self, buffer: Buf, purpose: Receive) -> Result<()> {
        let (buffer, tag) = match purpose {
            Receive::Frame => (registered(buffer)?, tag::FRAME_RECEIVE),
            Receive::Payload => (registered(buffer)?, tag::PAYLOAD_RECEIVE),
        };
        self.on_pair(1, |pair| pair.post_receive(buffer, tag.into()))
    }

    fn post_credits(&mut self, count: u16) -> Result<(u16, Option<Shortage>)> {
        let Common { adapters, receives, .. } = &mut *self.common;
        let Some(pair) = &mut self.link.pair else { return Ok((0, None)) };
        let buffers = &mut adapters[self.link.adapter].buffers;
        let receive = |frame: Buffer| (frame.into(), tag::FRAME_RECEIVE.into());
        receives.extend(buffers.spare_frames(count.into()).map(receive));
        let shortage = (receives.len()..count.into())
            .try_for_each(|_| buffers.frame().map(|frame| receives.push(receive(frame))));
        let posted = receives.len();
        self.link.outstanding += posted;
        pair.post_receives(receives).map_err(|error| self.take_back(error))?;
        Ok((posted as u16, shortage.err()))
    }

    #[inline(always)]
    fn post_inline(&mut self, frame: &[u8], signalled: bool) -> Result<()> {
        let Some(pair) = &mut self.link.pair else { return Ok(()) };
        self.link.outstanding += 1;
        // Not by `on_pair`, whose closure the compiler would call rather than inline.
        match pair.post(frame_request(frame, signalled)) {
            Ok(_) => Ok(()),
            Err(error) => Err(self.take_back(error)),
        }
    }

    fn stage_inline(&mut self, frame: &[u8], signalled: bool) -> Result<()> {
        self.on_pair(1, |pair| pair.stage(frame_request(frame, signalled)))
    }

    #[inline]
    fn stage_frame(&mut self, frame: Buf, signalled: bool) -> Result<()> {
        let request = frame_request(registered(frame)?, signalled);
        self.on_pair(1, |pair| pair.stage(request))
    }

    fn stage_payload(&mut self, payload: Payload) -> Result<()> {
        let memory = match payload {
            Payload::Lent(memory) => memory,
            Payload::Copied(buffer) => registered(buffer)?.into(),
        };
        self.on_pair(1, |pair| pair.stage(Request::send(memory).tag(tag::PAYLOAD.into())))
    }

    /// It is an empty WRITE. On iWARP that completes as it leaves, so only a READ will do.
    fn stage_probe(&mut self, probe: Probe, (address, key): (u64, u32)) -> Result<()> {
        let tag = match probe {
            Probe::KeepAlive => tag::KEEP_ALIVE_PROBE.into(),
            Probe::Close => tag::CLOSE_PROBE.into(),
            Probe::Transfer(index) => tag::of_transfer(tag::TRANSFER_PROBE, index),
        };
        match &self.common.adapters[self.link.adapter].probe {
            Some(bytes) => {
                let request = Request::read(bytes.slice(1..2)?, RemoteRegion::new(address, 1, key));
                self.on_pair(1, |pair| pair.stage(request.tag(tag)))
            }
            None => {
                let request = Request::write(&[], RemoteRegion::new(0, 0, 0));
                self.on_pair(1, |pair| pair.stage(request.tag(tag)))
            }
        }
    }

    fn post_pieces(&mut self, regions: &Regions, pieces: Pieces<'_>) -> Result<()> {
        let Some(pair) = &mut self.link.pair else { return Ok(()) };
        let mut list = self.common.spare_lists.pop().unwrap_or_default();
        for block in pieces.blocks {
            let local = block.local..block.local + block.len;
            let remote = regions.remote.slice(block.remote..block.remote + block.len)?;
            if !list.is_empty() {
                list.repeat_at(local, remote)?;
            } else if pieces.is_write {
                pair.prepare(&mut list, Request::write(regions.local.slice(local)?, remote))?;
            } else {
                pair.prepare(&mut list, Request::read(regions.local.slice(local)?, remote))?;
            }
        }
        let list = list.tag(tag::of_transfer(tag::PIECES, pieces.transfer));
        self.on_pair(1, |pair| pair.post_list(list))
    }

    #[inline]
    fn submit(&mut self) -> Result<()> {
        self.on_pair(0, QueuePair::submit)
    }
}
