//! Tests against a fake libibumad: that each class of MAD goes out on the right port, and that a
//! manager copes with MADs of several packets.
//!
//! The fake host has a multi-plane adapter (`mlx5_0` with `smi0`), an ordinary adapter (`mlx5_1`)
//! and a virtual function (`mlx5_2`). Each port answers with the request itself, with its own index
//! in `PORTS` as the last byte.

#![allow(clippy::undocumented_unsafe_blocks, reason = "each pointer is as libibumad is promised")]

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::ffi::{CStr, c_char, c_int, c_long, c_void};
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixDatagram;
use std::slice;
use std::time::Duration;

use rdma_sys::{Umad, ib_user_mad, umad_ca_t, umad_port_t};
use rdma_wire::mad::{SIZE, method, sa, smp};

use super::port::is_smp;
use super::port_pair::PortPair;
use super::{Agent, Incoming, ManagerAgent};

const HEADER: usize = size_of::<ib_user_mad>();
/// The performance management class, which travels on QP1.
const PERFORMANCE: u8 = 4;

struct FakePort {
    device: &'static CStr,
    number: c_int,
    guid: u64,
    up: bool,
    qp0: bool,
    qp1: bool,
}

const PORTS: [FakePort; 5] = [
    FakePort { device: c"mlx5_0", number: 1, guid: 7, up: true, qp0: false, qp1: true },
    FakePort { device: c"mlx5_1", number: 1, guid: 8, up: true, qp0: true, qp1: true },
    FakePort { device: c"mlx5_2", number: 1, guid: 9, up: true, qp0: false, qp1: true },
    FakePort { device: c"smi0", number: 1, guid: 7, up: false, qp0: true, qp1: false },
    FakePort { device: c"smi0", number: 2, guid: 7, up: true, qp0: true, qp1: false },
];

thread_local! {
    /// By descriptor: the index of the port, and the two ends of its socket.
    static OPEN: RefCell<BTreeMap<c_int, (usize, UnixDatagram, UnixDatagram)>> = RefCell::default();
}

fn array(name: &CStr) -> [c_char; 20] {
    std::array::from_fn(|index| name.to_bytes().get(index).map_or(0, |&byte| byte as c_char))
}

fn describe(port: &FakePort) -> umad_port_t {
    umad_port_t {
        ca_name: array(port.device),
        portnum: port.number,
        port_guid: port.guid,
        state: if port.up { 4 } else { 1 },
        capmask: if port.qp0 { 0 } else { 0x400_u32.to_be() },
        ..Default::default()
    }
}

unsafe fn find(name: *const c_char, number: c_int) -> usize {
    let name = unsafe { CStr::from_ptr(name) };
    PORTS.iter().position(|port| port.device == name && port.number == number).unwrap()
}

unsafe extern "C" fn get_cas_names(names: *mut [c_char; 20], _: c_int) -> c_int {
    (0..4).for_each(|index| unsafe { names.add(index).write(array(PORTS[index].device)) });
    4
}

unsafe extern "C" fn get_ca(name: *const c_char, device: *mut umad_ca_t) -> c_int {
    for port in PORTS.iter().filter(|port| port.device == unsafe { CStr::from_ptr(name) }) {
        unsafe { (*device).ports[port.number as usize] = Box::into_raw(describe(port).into()) };
    }
    0
}

unsafe extern "C" fn release_ca(device: *mut umad_ca_t) -> c_int {
    let ports = unsafe { (*device).ports }.into_iter().filter(|port| !port.is_null());
    ports.for_each(|port| drop(unsafe { Box::from_raw(port) }));
    0
}

unsafe extern "C" fn get_port(name: *const c_char, number: c_int, port: *mut umad_port_t) -> c_int {
    unsafe { port.write(describe(&PORTS[find(name, number)])) };
    0
}

unsafe extern "C" fn open_port(name: *const c_char, number: c_int) -> c_int {
    let (near, far) = UnixDatagram::pair().unwrap();
    let fd = near.as_raw_fd();
    OPEN.with_borrow_mut(|open| open.insert(fd, (unsafe { find(name, number) }, near, far)));
    fd
}

extern "C" fn close_port(fd: c_int) -> c_int {
    OPEN.with_borrow_mut(|open| open.remove(&fd)).map_or(-1, |_| 0)
}

extern "C" fn register(fd: c_int, class: c_int, _: c_int, _: u8, _: *mut c_long) -> c_int {
    let port = &PORTS[OPEN.with_borrow(|open| open[&fd].0)];
    rdma_sys::set_errno(libc::EPROTONOSUPPORT);
    if if is_smp(class as u8) { port.qp0 } else { port.qp1 } { 0 } else { -libc::EPERM }
}

unsafe extern "C" fn send(
    fd: c_int,
    _: c_int,
    packet: *mut c_void,
    len: c_int,
    _: c_int,
    _: c_int,
) -> c_int {
    let mut packet =
        unsafe { slice::from_raw_parts(packet.cast::<u8>(), HEADER + len as usize) }.to_vec();
    OPEN.with_borrow(|open| {
        packet[HEADER + SIZE - 1] = open[&fd].0 as u8;
        open[&fd].2.send(&packet).map_or(-1, |_| 0)
    })
}

/// As in the kernel, a MAD that does not fit stays in the queue.
unsafe extern "C" fn recv(fd: c_int, packet: *mut c_void, len: *mut c_int, _: c_int) -> c_int {
    let room = HEADER + unsafe { *len } as usize;
    let peek = libc::MSG_DONTWAIT | libc::MSG_PEEK | libc::MSG_TRUNC;
    let Ok(waiting) = usize::try_from(unsafe { libc::recv(fd, packet, room, peek) }) else {
        return -libc::ETIMEDOUT;
    };
    unsafe { *len = (waiting - HEADER) as c_int };
    if waiting > room {
        rdma_sys::set_errno(libc::ENOSPC);
        return -libc::ENOSPC;
    }
    unsafe { libc::recv(fd, packet, room, 0) };
    0
}

unsafe extern "C" fn issm_path(_: *const c_char, _: c_int, path: *mut c_char, _: c_int) -> c_int {
    unsafe { libc::strcpy(path, c"/dev/null".as_ptr()) };
    0
}

extern "C" fn size() -> usize {
    HEADER
}

extern "C" fn get_fd(fd: c_int) -> c_int {
    fd
}

static UMAD: Umad = {
    let mut umad = Umad::UNSUPPORTED;
    (umad.umad_get_cas_names, umad.umad_get_ca) = (get_cas_names, get_ca);
    (umad.umad_release_ca, umad.umad_get_port) = (release_ca, get_port);
    (umad.umad_open_port, umad.umad_close_port) = (open_port, close_port);
    (umad.umad_register, umad.umad_send, umad.umad_recv) = (register, send, recv);
    (umad.umad_size, umad.umad_get_fd, umad.umad_get_issm_path) = (size, get_fd, issm_path);
    umad
};

/// Sends a request of each class at once, and returns the index of the port that answered each.
fn answering_ports(agent: &mut Agent, classes: &[u8]) -> crate::Result<Vec<u8>> {
    let mut queries = BTreeMap::new();
    for &class in classes {
        let mut request = [0; SIZE];
        request[1] = class;
        queries.insert(class, agent.submit(Some(1), &request, Duration::from_secs(30))?);
    }
    let answers: Vec<_> = std::iter::from_fn(|| agent.next_answer().unwrap()).collect();
    let answer_to = |class| answers.iter().find(|answer| answer.query() == queries[class]).unwrap();
    Ok(classes.iter().map(|class| answer_to(class).response().unwrap()[SIZE - 1]).collect())
}

#[test]
fn either_device_of_a_multi_plane_adapter_carries_every_class() {
    for (device, number, expected) in
        [("mlx5_0", 1, [4, 0, 0]), ("smi0", 1, [3, 0, 0]), ("mlx5_1", 1, [1, 1, 1])]
    {
        let mut agent = Agent::new(PortPair::open(&UMAD, Some(device), number).unwrap());
        assert_eq!((agent.device_name(), agent.port_number()), (device, number));
        let classes = [smp::CLASS, PERFORMANCE, sa::CLASS];
        assert_eq!(answering_ports(&mut agent, &classes).unwrap(), expected, "{device}");
        drop(agent);
        assert!(OPEN.with_borrow(BTreeMap::is_empty));
    }
}

#[test]
fn a_port_with_no_smi_device_says_how_to_add_one() {
    let mut agent = Agent::new(PortPair::open(&UMAD, Some("mlx5_2"), 1).unwrap());
    assert_eq!(answering_ports(&mut agent, &[sa::CLASS]).unwrap(), [2]);
    let message = answering_ports(&mut agent, &[smp::CLASS]).unwrap_err().to_string();
    assert!(message.contains("type SMI"), "{message}");
}

#[test]
fn a_manager_takes_a_long_request_off_the_queue_and_answers_its_sender_at_length() {
    let agent = Agent::new(PortPair::open(&UMAD, Some("mlx5_1"), 1).unwrap());
    let mut manager = ManagerAgent::new(agent).unwrap();
    let (near, far) = OPEN.with_borrow(|open| {
        let (_, near, far) = open.values().next().unwrap();
        (near.try_clone().unwrap(), far.try_clone().unwrap())
    });
    // The address is the queue pair, the Q_Key and the LID.
    let address = std::mem::offset_of!(ib_user_mad, addr);
    let mut packet = vec![0; HEADER + 3 * SIZE];
    packet[address..][..10].copy_from_slice(&[0, 0, 0, 1, 0, 0, 0, 0, 0, 77]);
    packet[HEADER..][..4].copy_from_slice(&[1, sa::CLASS, 2, method::GET_MULTI]);
    far.send(&packet).unwrap();

    let Some(Incoming::Request(request)) = manager.receive(Duration::ZERO.into()).unwrap() else {
        panic!("the request did not arrive");
    };
    assert_eq!((request.lid(), request.datagram()[3]), (77, method::GET_MULTI));
    assert!(manager.receive(Duration::ZERO.into()).unwrap().is_none());

    manager.respond(&request, &[0; 2 * SIZE]).unwrap();
    assert_eq!(near.recv(&mut packet).unwrap(), HEADER + 2 * SIZE);
    assert_eq!(packet[address..][..10], [0, 0, 0, 1, 0x80, 1, 0, 0, 0, 77]);
}
