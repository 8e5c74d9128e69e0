//! A connection manager whose every client is accepted at once. Its route is an InfiniBand path.
#![expect(unsafe_op_in_unsafe_fn, reason = "each function has the contract of its C namesake")]

use std::collections::VecDeque;
use std::ffi::{c_int, c_void};

use libc::sockaddr;
use rdma::sys::*;

use super::entries::{create, descriptor, destroy};
use super::fake;

#[repr(C)]
struct Channel {
    raw: rdma_event_channel,
    context: *mut ibv_context,
    events: VecDeque<rdma_cm_event>,
}

pub fn fill(table: &mut Table) {
    table.extensions.create_event_channel = Some(create_channel);
    table.rdma_destroy_event_channel = destroy_channel;
    (table.rdma_create_id, table.rdma_destroy_id) = (create_id, destroy);
    (table.rdma_get_cm_event, table.rdma_ack_cm_event) = (get_event, destroy);
    (table.rdma_resolve_addr, table.rdma_resolve_route) = (resolve_address, resolve_route);
    (table.rdma_connect, table.rdma_init_qp_attr) = (connect, attributes);
    (table.rdma_establish, table.rdma_disconnect) = (succeed, succeed);
}

unsafe fn create_channel(context: *mut ibv_context) -> *mut rdma_event_channel {
    create(Channel {
        raw: rdma_event_channel { fd: descriptor() },
        context,
        events: VecDeque::new(),
    })
    .cast()
}

unsafe extern "C" fn destroy_channel(channel: *mut rdma_event_channel) {
    libc::close((*channel).fd);
    destroy(channel.cast::<Channel>());
}

unsafe extern "C" fn create_id(
    channel: *mut rdma_event_channel,
    out: *mut *mut rdma_cm_id,
    _: *mut c_void,
    _: rdma_port_space,
) -> c_int {
    *out = create(rdma_cm_id {
        channel,
        verbs: (*channel.cast::<Channel>()).context,
        ..Default::default()
    });
    0
}

unsafe fn raise(id: *mut rdma_cm_id, event: rdma_cm_event_type) -> c_int {
    (*(*id).channel.cast::<Channel>()).events.push_back(rdma_cm_event {
        id,
        event,
        ..Default::default()
    });
    0
}

unsafe extern "C" fn get_event(
    channel: *mut rdma_event_channel,
    out: *mut *mut rdma_cm_event,
) -> c_int {
    let Some(event) = (*channel.cast::<Channel>()).events.pop_front() else {
        set_errno(libc::EAGAIN);
        return -1;
    };
    *out = create(event);
    0
}

unsafe extern "C" fn resolve_address(
    id: *mut rdma_cm_id,
    _: *mut sockaddr,
    _: *mut sockaddr,
    _: c_int,
) -> c_int {
    raise(id, RDMA_CM_EVENT_ADDR_RESOLVED)
}

unsafe extern "C" fn resolve_route(id: *mut rdma_cm_id, _: c_int) -> c_int {
    raise(id, RDMA_CM_EVENT_ROUTE_RESOLVED)
}

unsafe extern "C" fn connect(id: *mut rdma_cm_id, parameters: *mut rdma_conn_param) -> c_int {
    fake(|it| it.connections.push(*parameters));
    raise(
        id,
        if fake(|it| it.pose.iwarp) {
            RDMA_CM_EVENT_ESTABLISHED
        } else {
            RDMA_CM_EVENT_CONNECT_RESPONSE
        },
    )
}

unsafe extern "C" fn attributes(
    _: *mut rdma_cm_id,
    out: *mut ibv_qp_attr,
    mask: *mut c_int,
) -> c_int {
    *out = ibv_qp_attr {
        ah_attr: ibv_ah_attr { dlid: 44, sl: 6, port_num: 1, ..Default::default() },
        path_mtu: IBV_MTU_2048,
        timeout: 19,
        max_rd_atomic: 8,
        max_dest_rd_atomic: 8,
        ..*out
    };
    *mask = IBV_QP_STATE as c_int;
    0
}

extern "C" fn succeed(_: *mut rdma_cm_id) -> c_int {
    0
}
