//! Handing events to the program, and what librdmacm does to a queue pair on the way.

use std::mem::ManuallyDrop;
use std::ptr::{null, null_mut, with_exposed_provenance};
use std::sync::Arc;

use rdma_sys::*;
use rdma_wire::{MULTICAST_QP, gid_of};

use super::channel::Channel;
use super::host::checked;
use super::id::Id;
use super::queue_pair::handle_attributes;
use crate::cm::machine::DATAGRAM_QKEY;
use crate::cm::manager::{Delivery, Detail, Key, Manager, State};
use crate::verbs::failure::{Failure, Outcome};
use crate::{Device, table};

#[repr(C)]
struct Event {
    raw: rdma_cm_event,
    manager: Arc<Manager>,
    debtor: Key,
    /// Owns the private data that `raw` points to.
    detail: Detail,
}

/// Waits for a channel's next event, unless its descriptor is non-blocking.
pub(super) fn take(raw: *mut rdma_event_channel) -> Outcome<*mut rdma_cm_event> {
    if raw.is_null() {
        return Err(Failure::invalid("the event channel is null"));
    }
    loop {
        // The thread may be cancelled while it waits, when no destructor may be pending.
        let signal = match Channel::find(raw).ok().map(|channel| poll(raw, &channel)) {
            Some(Ok(event)) => return Ok(event),
            Some(Err(signal)) => signal,
            None => return Err(Failure::new(libc::EBADF, "that is not a live event channel")),
        };
        let outcome = signal.wait();
        drop(ManuallyDrop::into_inner(signal));
        outcome?;
    }
}

/// The next event, or else the signal to wait on.
fn poll(
    raw: *mut rdma_event_channel,
    channel: &Channel,
) -> Result<*mut rdma_cm_event, ManuallyDrop<Arc<crate::signal::Signal>>> {
    let adopt = |listener, key| {
        // SAFETY: a listener that still has requests is not destroyed, and the manager is locked.
        unsafe { Id::from_handle(listener) }.adopt(key, raw).handle()
    };
    while let Some(delivery) = channel.host.with(|state, _| state.next_event(channel.key, adopt)) {
        if let Some(event) = present(delivery) {
            return Ok(event);
        }
    }
    Err(ManuallyDrop::new(Arc::clone(&channel.signal)))
}

/// # Safety
///
/// `event` must come from [`take`], and not be used again.
pub(super) unsafe fn acknowledge(event: *mut rdma_cm_event) {
    // SAFETY: the caller's promise.
    let event = unsafe { Box::from_raw(event.cast::<Event>()) };
    event.manager.acknowledge(event.debtor);
}

/// Makes the C event. A request that cannot be set up is refused instead.
fn present(delivery: Delivery) -> Option<*mut rdma_cm_event> {
    let Delivery { notice, handle, view, listener, debtor } = delivery;
    // SAFETY: destroying the debtor waits for this event, and nobody else knows a new request.
    let (id, listener) =
        unsafe { (Id::from_handle(handle), listener.map(|at| Id::from_handle(at))) };
    let manager = Arc::clone(&id.host().manager);
    if listener.is_some_and(Id::is_synchronous) && id.migrate(null_mut()).is_err() {
        id.with(|state, _, key| {
            _ = state.protocol(key).map(|(machine, request)| machine.reject_for_resources(request));
        });
        // SAFETY: the program never saw this identifier.
        unsafe { id.destroy() };
        manager.acknowledge(debtor);
        return None;
    }
    if !matches!(notice.kind, RDMA_CM_EVENT_DISCONNECTED | RDMA_CM_EVENT_TIMEWAIT_EXIT) {
        id.show(&view);
    }
    let (event, status) = react(id, notice.kind, notice.status, &notice.detail);
    let listen_id = listener.map_or(null_mut(), Id::as_raw);
    let param = parameters(id, &notice.detail);
    let raw = rdma_cm_event { id: id.as_raw(), listen_id, event, status, param };
    Some(Box::into_raw(Box::new(Event { raw, manager, debtor, detail: notice.detail })).cast())
}

/// Brings the identifier's own queue pair up to date, and returns the event that results.
fn react(id: Id, kind: rdma_cm_event_type, status: i32, detail: &Detail) -> (u32, i32) {
    if id.qp().is_null() {
        return (kind, status);
    }
    let (outcome, success, failure) = match (kind, detail) {
        (RDMA_CM_EVENT_CONNECT_RESPONSE, _) => {
            (id.complete_connection(), RDMA_CM_EVENT_ESTABLISHED, RDMA_CM_EVENT_CONNECT_ERROR)
        }
        (_, Detail::Joined { address, send_only: false, .. }) => {
            let group = ibv_gid { raw: gid_of(address.destination) };
            // SAFETY: an `Id`'s queue pair is live.
            let errno = unsafe { (table().ibv_attach_mcast)(id.qp(), &group, 0) };
            (checked(errno), kind, RDMA_CM_EVENT_MULTICAST_ERROR)
        }
        (RDMA_CM_EVENT_REJECTED, _) => {
            id.stop_qp();
            return (kind, status);
        }
        _ => return (kind, status),
    };
    outcome.map_or_else(|cause| (failure, -cause.errno()), |()| (success, 0))
}

/// Private data stays in `detail`'s heap buffer, which does not move with it.
fn parameters(id: Id, detail: &Detail) -> rdma_cm_event__bindgen_ty_1 {
    let mut all = rdma_cm_event__bindgen_ty_1::default();
    let mut ud = rdma_ud_param::default();
    if let Detail::Offer(offer) | Detail::Resolved { offer, .. } = detail {
        let data = &offer.private_data;
        ud.private_data = if data.is_empty() { null() } else { data.as_ptr().cast() };
        (ud.private_data_len, ud.qp_num) = (data.len() as u8, offer.qp_number);
    }
    match *detail {
        Detail::Offer(ref offer) if id.qp_type() != IBV_QPT_UD => {
            all.conn = rdma_conn_param {
                private_data: ud.private_data,
                private_data_len: ud.private_data_len,
                responder_resources: offer.responder_resources,
                initiator_depth: offer.initiator_depth,
                flow_control: offer.flow_control.into(),
                retry_count: offer.retry_count,
                rnr_retry_count: offer.rnr_retry_count,
                srq: offer.srq.into(),
                qp_num: offer.qp_number,
            };
        }
        Detail::Offer(_) => all.ud = ud,
        Detail::Resolved { qkey, address, .. } => {
            all.ud = rdma_ud_param { ah_attr: handle_attributes(&address), qkey, ..ud };
        }
        Detail::Joined { address, context, .. } => {
            all.ud = rdma_ud_param {
                private_data: with_exposed_provenance(context),
                ah_attr: handle_attributes(&address),
                qp_num: MULTICAST_QP,
                qkey: DATAGRAM_QKEY,
                ..ud
            };
        }
        Detail::Cause(ref cause) => drop(cause.clone().report()),
        Detail::None => {}
    }
    all
}

impl Id {
    /// Starts something that ends in an event. A synchronous identifier waits for it and keeps it.
    pub(super) fn begin(self, call: impl FnOnce(&mut State, &Device, Key) -> Outcome) -> Outcome {
        // Once the event is out, another thread may destroy an asynchronous identifier.
        let (synchronous, host, key) = (self.is_synchronous(), Arc::clone(self.host()), self.key());
        host.with(|state, device| call(state, device, key))?;
        drop(host);
        if synchronous { self.await_event() } else { Ok(()) }
    }

    pub(super) fn await_event(self) -> Outcome {
        self.drop_event();
        self.set_event(take(self.channel())?);
        // SAFETY: the identifier owns the event that was just taken.
        let rdma_cm_event { event, status, .. } = unsafe { *self.event() };
        match (event, status) {
            (_, 0) => Ok(()),
            (RDMA_CM_EVENT_REJECTED, reason) => Err(Failure::new(
                libc::ECONNREFUSED,
                format!("the peer refused, for reason {reason}"),
            )),
            (_, ..0) => Err(std::io::Error::from_raw_os_error(-status).into()),
            _ => {
                Err(Failure::new(libc::ECONNREFUSED, format!("the peer answered status {status}")))
            }
        }
    }
}
