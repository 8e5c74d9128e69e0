//! [`UmadPort`]: one open port of libibumad, which sends and receives MADs. It registers a kernel
//! agent for each management class on first use. `port_pair` chooses which port carries which class.

use std::ffi::{CString, c_char, c_int, c_long, c_void};
use std::time::Duration;
use std::{io, ptr, slice};

use rdma_sys::{Umad, ib_mad_addr_t, ib_user_mad, umad_port_t};
use rdma_wire::mad::{GSI_QKEY, Mad, SIZE, sa, smp};

use crate::{Error, ErrorKind, Result};

/// `IsSMdisabled` in the capability mask of PortInfo.
const SM_DISABLED: u32 = 1 << 10;
const HEADER: usize = size_of::<ib_user_mad>();
/// How often the kernel sends an unacknowledged packet of a long response again.
const RMPP_RETRIES: c_int = 3;

/// What `umad_send` and `umad_recv` take: a header, and then the MAD. The header is shorter on old
/// kernels, and the MAD then overlaps the end of `ib_user_mad`.
struct UmadBuffer(Vec<u64>);

impl UmadBuffer {
    /// Zeroed, with room for a MAD of `len` bytes.
    fn new(len: usize) -> Self {
        Self(vec![0; (HEADER + len).div_ceil(8)])
    }

    fn as_mut_ptr(&mut self) -> *mut c_void {
        self.0.as_mut_ptr().cast()
    }

    fn header(&mut self) -> &mut ib_user_mad {
        const { assert!(align_of::<ib_user_mad>() <= align_of::<u64>()) };
        // SAFETY: the words are aligned for a header and cover one, which is only integers.
        unsafe { &mut *self.as_mut_ptr().cast() }
    }

    /// The first `len` bytes of the MAD, given the header's length from `umad_size`.
    fn datagram(&mut self, header_len: usize, len: usize) -> &mut [u8] {
        // SAFETY: these are the words' own bytes, and the header has no padding.
        let bytes =
            unsafe { slice::from_raw_parts_mut(self.as_mut_ptr().cast(), 8 * self.0.len()) };
        &mut bytes[header_len..][..len]
    }
}

/// What `umad_get_port` reports of a local port.
pub(super) struct LocalPortInfo {
    pub device: String,
    pub number: u8,
    pub manager_lid: u16,
    pub guid: u64,
    pub has_qp0: bool,
    /// The service level on which to reach the subnet manager.
    service_level: u8,
    /// The P_Key index of the default partition.
    partition_index: usize,
}

impl LocalPortInfo {
    pub fn read(umad: &Umad, device: Option<&str>, number: u8) -> Result<Self> {
        let name = device.map(c_name).transpose()?;
        let mut raw = umad_port_t::default();
        let pointer = name.as_ref().map_or(ptr::null(), |name| name.as_ptr());
        // SAFETY: the name is null or ends in NUL, and `raw` is writable.
        if unsafe { (umad.umad_get_port)(pointer, number.into(), &mut raw) } < 0 {
            let port = if number == 0 { "port".into() } else { format!("port {number}") };
            let device = device.map_or("this machine".into(), |name| format!("{name:?}"));
            let message = format!(
                "found no InfiniBand {port} on {device}; `ibstat` lists the ports. RoCE, iWARP and \
                 the embedded device have no subnet management"
            );
            return Err(Error::new(ErrorKind::NoDevice, message));
        }
        let keys = match raw.pkeys.is_null() {
            true => &[][..],
            // SAFETY: the library has allocated this many keys, and frees them only below.
            false => unsafe { slice::from_raw_parts(raw.pkeys, raw.pkeys_size as usize) },
        };
        // Management uses the default partition, as a full member if it can.
        let index_of = |wanted| keys.iter().position(|&key| key == wanted);
        let info = Self {
            device: text(&raw.ca_name),
            number: raw.portnum as u8,
            manager_lid: raw.sm_lid as u16,
            guid: raw.port_guid,
            has_qp0: has_qp0(&raw),
            service_level: raw.sm_sl as u8,
            partition_index: index_of(0xffff).or(index_of(0x7fff)).unwrap_or(0),
        };
        // SAFETY: `umad_get_port` filled it, and its keys are not used again.
        unsafe { (umad.umad_release_port)(&mut raw) };
        if text(&raw.link_layer) == "Ethernet" {
            let Self { device, number, .. } = info;
            let message =
                format!("port {number} of {device} is on Ethernet, which has no subnet management");
            return Err(Error::new(ErrorKind::NoDevice, message));
        }
        Ok(info)
    }
}

/// A port without QP0 says so by `IsSMdisabled`.
pub(super) fn has_qp0(port: &umad_port_t) -> bool {
    u32::from_be(port.capmask) & SM_DISABLED == 0
}

/// Whether datagrams of this class travel on QP0. All others use QP1.
pub(super) fn is_smp(class: u8) -> bool {
    matches!(class, smp::CLASS | smp::LID_ROUTED_CLASS)
}

pub(super) fn text(field: &[c_char]) -> String {
    let bytes = field.iter().map(|byte| byte.to_ne_bytes()[0]).take_while(|&byte| byte != 0);
    String::from_utf8_lossy(&Vec::from_iter(bytes)).into()
}

pub(super) fn c_name(device: &str) -> Result<CString> {
    // libibumad copies names into arrays of this size.
    let fits = device.len() < rdma_sys::UMAD_CA_NAME_LEN as usize;
    let name = CString::new(device).ok().filter(|_| fits);
    name.ok_or_else(|| Error::invalid(format!("libibumad cannot take the device name {device:?}")))
}

/// Rounds up, because libibumad takes 0 for "expect no response".
pub(super) fn milliseconds(time: Duration) -> c_int {
    time.as_micros().div_ceil(1000).clamp(1, c_int::MAX as u128) as c_int
}

/// A MAD from `umad_recv`.
pub(super) struct ReceivedMad {
    pub datagram: Mad,
    /// Whether the kernel gave up on a request. `datagram` then has that request's header, and not
    /// a response.
    pub timed_out: bool,
    pub sender: Sender,
}

/// Where a MAD came from, and the kernel agent that took it. A response goes back the same way.
#[derive(Clone, Copy)]
pub(super) struct Sender {
    agent: c_int,
    address: ib_mad_addr_t,
}

impl Sender {
    pub fn lid(&self) -> u16 {
        u16::from_be(self.address.lid)
    }
}

/// An open `/dev/infiniband/umad*`.
pub(super) struct UmadPort {
    pub umad: &'static Umad,
    id: c_int,
    header_len: usize,
    /// The kernel's agent for each class and class version in use.
    agents: Vec<([u8; 2], c_int)>,
    pub info: LocalPortInfo,
}

impl UmadPort {
    pub fn open(umad: &'static Umad, info: LocalPortInfo) -> Result<Self> {
        let name = c_name(&info.device)?;
        // SAFETY: the name ends in NUL.
        let id = unsafe { (umad.umad_open_port)(name.as_ptr(), info.number.into()) };
        if id < 0 {
            // `umad_open_port` returns `-EIO` for any failure to open the file, and leaves the real
            // cause in `errno`.
            let cause = match -id {
                libc::EIO => io::Error::last_os_error(),
                other => io::Error::from_raw_os_error(other),
            };
            let action = format!("manage port {} of {}", info.number, info.device);
            return Err(Error::os(&action, cause).with_advice(
                "this needs `modprobe ib_umad`, and access to /dev/infiniband/umad*, usually as root",
            ));
        }
        // SAFETY: the call has no preconditions.
        let header_len = unsafe { (umad.umad_size)() };
        let port = Self { umad, id, header_len, agents: Vec::new(), info };
        require!(header_len <= HEADER, "this libibumad has a header of {header_len} bytes");
        Ok(port)
    }

    pub fn fd(&self) -> c_int {
        // SAFETY: the port is open.
        unsafe { (self.umad.umad_get_fd)(self.id) }
    }

    /// Reads the port's information again, since the subnet manager may have changed.
    pub fn refresh(&mut self) -> Result<()> {
        let LocalPortInfo { device, number, .. } = &self.info;
        self.info = LocalPortInfo::read(self.umad, Some(device), *number)?;
        Ok(())
    }

    /// The kernel's agent for a class and version, which is registered on first use.
    fn agent(&mut self, class: u8, version: u8) -> Result<c_int> {
        match self.agents.iter().find(|(key, _)| *key == [class, version]) {
            Some(&(_, agent)) => Ok(agent),
            None => self.register(class, version, &[]),
        }
    }

    /// Registers a kernel agent. It receives the responses to its own requests, and other ports'
    /// requests with these `methods`.
    pub fn register(&mut self, class: u8, version: u8, methods: &[u8]) -> Result<c_int> {
        const BITS: u8 = c_long::BITS as u8;
        let mut mask: [c_long; 128 / BITS as usize] = Default::default();
        methods.iter().for_each(|method| mask[usize::from(method / BITS)] |= 1 << (method % BITS));
        // The kernel splits an administrator's long responses into packets (RMPP).
        let rmpp = u8::from(class == sa::CLASS && !methods.is_empty());
        // SAFETY: the port is open, and the mask has its 128 bits.
        let agent = unsafe {
            (self.umad.umad_register)(
                self.id,
                class.into(),
                version.into(),
                rmpp,
                mask.as_mut_ptr(),
            )
        };
        if agent < 0 {
            let action = format!("use management class {class:#04x} on {}", self.info.device);
            let error = Error::os(&action, io::Error::last_os_error());
            return Err(match is_smp(class) {
                true => error.with_advice(
                    "a virtual function may not manage the subnet, and a multi-plane adapter needs \
                     `rdma dev add smi0 type SMI parent DEVICE`",
                ),
                false => error,
            });
        }
        self.agents.push(([class, version], agent));
        Ok(agent)
    }

    pub fn send(&mut self, lid: u16, request: &Mad, timeout: Duration) -> Result<()> {
        let [_, class, version, ..] = *request;
        let agent = self.agent(class, version)?;
        let mut packet = UmadBuffer::new(SIZE);
        let to = &mut packet.header().addr;
        to.lid = lid.to_be();
        if !is_smp(class) {
            (to.qpn, to.qkey) = (1u32.to_be(), GSI_QKEY.to_be());
        }
        if class == sa::CLASS {
            to.sl = self.info.service_level;
        }
        // SAFETY: the packet holds a header.
        unsafe {
            (self.umad.umad_set_pkey)(packet.as_mut_ptr(), self.info.partition_index as c_int)
        };
        self.transmit(agent, packet, request, milliseconds(timeout), 0)
    }

    /// Sends a response of any length.
    pub fn respond(&mut self, to: &Sender, response: &[u8]) -> Result<()> {
        let mut packet = UmadBuffer::new(response.len());
        // The kernel does not report a request's Q_Key. QP0 has none.
        let qkey = if to.address.qpn == 0 { 0 } else { GSI_QKEY.to_be() };
        packet.header().addr = ib_mad_addr_t { qkey, ..to.address };
        self.transmit(to.agent, packet, response, 0, RMPP_RETRIES)
    }

    /// Sends `mad` to the address in the header of `packet`.
    fn transmit(
        &mut self,
        agent: c_int,
        mut packet: UmadBuffer,
        mad: &[u8],
        timeout_ms: c_int,
        retries: c_int,
    ) -> Result<()> {
        let len = c_int::try_from(mad.len()).map_err(|_| Error::invalid("a MAD of over 2 GiB"))?;
        packet.datagram(self.header_len, mad.len()).copy_from_slice(mad);
        // SAFETY: the port is open, and the packet holds a header and `len` bytes.
        let result = unsafe {
            (self.umad.umad_send)(self.id, agent, packet.as_mut_ptr(), len, timeout_ms, retries)
        };
        if result < 0 {
            return Err(Error::os("send a management datagram", io::Error::last_os_error()));
        }
        Ok(())
    }

    /// Waits for a MAD. Of one that came in several packets, it returns the first.
    pub fn receive(&mut self, timeout: Duration) -> Result<Option<ReceivedMad>> {
        let mut room = SIZE as c_int;
        loop {
            let (mut packet, mut len) = (UmadBuffer::new(room as usize), room);
            rdma_sys::set_errno(0);
            // SAFETY: the port is open, and the packet has room for a header and `len` bytes.
            let agent = unsafe {
                (self.umad.umad_recv)(self.id, packet.as_mut_ptr(), &mut len, milliseconds(timeout))
            };
            if agent >= 0 {
                let ib_user_mad { status, addr: address, .. } = *packet.header();
                let mut datagram = [0; SIZE];
                datagram.copy_from_slice(packet.datagram(self.header_len, SIZE));
                let sender = Sender { agent, address };
                return Ok(Some(ReceivedMad { datagram, timed_out: status != 0, sender }));
            }
            let cause = io::Error::last_os_error();
            match (-agent, cause.raw_os_error()) {
                (libc::ETIMEDOUT, _) | (_, Some(libc::EINTR | libc::EAGAIN)) => return Ok(None),
                // A long MAD stays first in the queue until it is read whole (`ib_umad_read` in
                // Linux's drivers/infiniband/core/user_mad.c).
                (libc::ENOSPC, _) if len > room => room = len,
                _ => return Err(Error::os("receive a management datagram", cause)),
            }
        }
    }
}

impl Drop for UmadPort {
    fn drop(&mut self) {
        // SAFETY: the port is open, and is not used again. Closing it ends its agents.
        unsafe { (self.umad.umad_close_port)(self.id) };
    }
}
