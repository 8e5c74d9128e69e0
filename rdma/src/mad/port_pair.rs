//! [`PortPair`]: the one or two libibumad ports that together carry all classes of MAD.
//!
//! An ordinary port has both QP0, the subnet management interface (SMI), and QP1, the general
//! services interface (GSI). A multi-plane adapter, such as ConnectX-8 at XDR, has only QP1 on its
//! own device. Its SMI is a second device, with a port for each plane, and only the port GUID ties
//! the two together. libibumad pairs them from version 56 on; doing it here works with every
//! version.

use std::ffi::c_int;
use std::io;
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use rdma_sys::{UMAD_CA_NAME_LEN, UMAD_MAX_DEVICES, Umad, umad_ca_t};

use super::port::{LocalPortInfo, ReceivedMad, UmadPort, has_qp0, is_smp, milliseconds, text};
use crate::{Error, Result};

/// The lowest port state that has a link, `IBV_PORT_INIT`.
const INITIALIZE: u32 = 2;

pub(super) struct PortPair {
    pub gsi: UmadPort,
    /// The separate SMI port. `None` if `gsi` carries subnet management packets too, or no port
    /// does.
    smi: Option<UmadPort>,
    /// Whether the caller asked for the SMI port, and not the GSI port.
    smi_was_named: bool,
}

impl PortPair {
    pub fn open(umad: &'static Umad, device: Option<&str>, number: u8) -> Result<Self> {
        // Opening writes libibumad's global variables, so only one thread may do it at a time.
        static OPENING: Mutex<()> = Mutex::new(());
        let _opening = OPENING.lock().unwrap_or_else(PoisonError::into_inner);

        // SAFETY: the call has no preconditions.
        unsafe { (umad.umad_init)() };
        let named = UmadPort::open(umad, LocalPortInfo::read(umad, device, number)?)?;
        let Some((device, number)) = partner(umad, &named.info) else {
            return Ok(Self { gsi: named, smi: None, smi_was_named: false });
        };
        // A container may have been given only one of the two devices. That one's classes still
        // work.
        let other = LocalPortInfo::read(umad, Some(&device), number);
        Ok(match other.and_then(|info| UmadPort::open(umad, info)).ok() {
            Some(gsi) if named.info.has_qp0 => Self { gsi, smi: Some(named), smi_was_named: true },
            smi => Self { gsi: named, smi, smi_was_named: false },
        })
    }

    /// The port that the caller asked for.
    pub fn named(&self) -> &UmadPort {
        self.smi.as_ref().filter(|_| self.smi_was_named).unwrap_or(&self.gsi)
    }

    /// The port that carries a management class.
    pub fn carrying(&mut self, class: u8) -> &mut UmadPort {
        self.smi.as_mut().filter(|_| is_smp(class)).unwrap_or(&mut self.gsi)
    }

    /// Waits up to `timeout` for a MAD on either port. A signal can make it return `None` early.
    pub fn receive(&mut self, timeout: Duration) -> Result<Option<ReceivedMad>> {
        let Some(smi) = &mut self.smi else { return self.gsi.receive(timeout) };
        let mut fds = [smi.fd(), self.gsi.fd()].map(|fd| libc::pollfd {
            fd,
            events: libc::POLLIN,
            revents: 0,
        });
        // SAFETY: the array has two entries.
        if unsafe { libc::poll(fds.as_mut_ptr(), 2, milliseconds(timeout)) } < 0 {
            let cause = io::Error::last_os_error();
            return match cause.kind() {
                io::ErrorKind::Interrupted => Ok(None),
                _ => Err(Error::os("wait for a management datagram", cause)),
            };
        }
        match fds.map(|fd| fd.revents != 0) {
            [true, _] => smi.receive(Duration::ZERO),
            [_, true] => self.gsi.receive(Duration::ZERO),
            _ => Ok(None),
        }
    }
}

/// Finds the other half of a multi-plane adapter: a port of another device with the same GUID,
/// which has QP0 if `port` lacks it, or the reverse. Among the planes, it takes the first that has
/// a link.
fn partner(umad: &Umad, port: &LocalPortInfo) -> Option<(String, u8)> {
    let mut names = [[0; UMAD_CA_NAME_LEN as usize]; UMAD_MAX_DEVICES as usize];
    // SAFETY: the array has room for that many names.
    let count = unsafe { (umad.umad_get_cas_names)(names.as_mut_ptr(), names.len() as c_int) };
    let mut found = Vec::new();
    for name in names.iter().take(count.try_into().ok()?).filter(|&name| text(name) != port.device)
    {
        let mut device = umad_ca_t::default();
        // SAFETY: libibumad ends each name with a NUL, and `device` is writable.
        if unsafe { (umad.umad_get_ca)(name.as_ptr(), &mut device) } < 0 {
            continue;
        }
        // SAFETY: each pointer is null, or a port that lives until the device is released below.
        let ports = device.ports.iter().filter_map(|other| unsafe { other.as_ref() });
        // Virtual functions that have not been given a GUID all have zero.
        let partners = ports.filter(|other| {
            other.port_guid == port.guid && port.guid != 0 && has_qp0(other) != port.has_qp0
        });
        found.extend(
            partners.map(|other| (other.state < INITIALIZE, text(name), other.portnum as u8)),
        );
        // SAFETY: `umad_get_ca` filled it, and its ports are not used again.
        unsafe { (umad.umad_release_ca)(&mut device) };
    }
    found.into_iter().min().map(|(_, device, number)| (device, number))
}
