//! What the identifiers of one device share.

use std::io;
use std::net::IpAddr;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, Weak};

use rdma_sys::{ibv_context, ibv_pd};

use crate::cm::manager::{Manager, State};
use crate::verbs::failure::Outcome;
use crate::{Device, lock, table};

/// A device's connection manager, which starts on first use and stops with the device.
#[derive(Debug, Default)]
pub(crate) struct Slot(Mutex<Option<(Arc<Manager>, Weak<Host>)>>);

impl Drop for Slot {
    fn drop(&mut self) {
        if let Some((manager, _)) = &*lock(&self.0) {
            manager.stop();
        }
    }
}

/// The context and the default domain that a device's identifiers show.
#[derive(Clone, Copy, Debug)]
pub(super) struct Verbs {
    pub(super) context: *mut ibv_context,
    pub(super) pd: *mut ibv_pd,
}

/// Channels and identifiers own it.
#[derive(Debug)]
pub(super) struct Host {
    device: Arc<Device>,
    pub(super) manager: Arc<Manager>,
    /// The device's, and then those of its rails.
    pub(super) verbs: Vec<Verbs>,
    pub(super) max_responder_resources: u8,
    pub(super) max_initiator_depth: u8,
    immortal: AtomicBool,
}

// SAFETY: verbs objects may be used from any thread, and the pointers never change.
unsafe impl Send for Host {}
// SAFETY: as above.
unsafe impl Sync for Host {}

impl Host {
    /// The host of the process-wide device. Like librdmacm's contexts it is never closed, because
    /// programs use `id->verbs` after they have destroyed the identifier.
    pub(super) fn shared() -> Outcome<Arc<Self>> {
        let device = Device::shared()?;
        device.start_rails()?;
        let host = Self::of(device)?;
        if !host.immortal.swap(true, Ordering::Relaxed) {
            std::mem::forget(Arc::clone(&host));
            host.with(|state, _| state.wait_for_reopened_ports());
        }
        Ok(host)
    }

    pub(super) fn of(device: Arc<Device>) -> Outcome<Arc<Self>> {
        let mut slot = lock(&device.cm.0);
        let (manager, current) = match &mut *slot {
            Some(started) => started,
            empty => empty.insert((Manager::start(&device)?, Weak::new())),
        };
        if let Some(host) = current.upgrade() {
            return Ok(host);
        }
        let host = Arc::new(Self::open(&device, manager)?);
        *current = Arc::downgrade(&host);
        Ok(host)
    }

    fn open(device: &Arc<Device>, manager: &Arc<Manager>) -> Outcome<Self> {
        let depth = device.limits.read_depth.try_into().unwrap_or(u8::MAX);
        let mut host = Self {
            device: Arc::clone(device),
            manager: Arc::clone(manager),
            verbs: Vec::new(),
            max_responder_resources: depth,
            max_initiator_depth: depth,
            immortal: AtomicBool::new(false),
        };
        for device in [device].into_iter().chain(device.rails()) {
            let context = created(device.open())?;
            // SAFETY: the context was just opened, and is not used after it is closed.
            let pd = unsafe {
                created((table().ibv_alloc_pd)(context)).inspect_err(|_| {
                    (table().ibv_close_device)(context);
                })?
            };
            host.verbs.push(Verbs { context, pd });
        }
        Ok(host)
    }

    /// Those of the device that has an address.
    pub(super) fn verbs_at(&self, address: IpAddr) -> Verbs {
        let owner = self.device.rail(address);
        let rail = self.device.rails().iter().position(|rail| std::ptr::eq(&**rail, owner));
        self.verbs[rail.map_or(0, |index| index + 1)]
    }

    pub(super) fn with<T>(&self, call: impl FnOnce(&mut State, &Device) -> T) -> T {
        self.manager.with(&self.device, |state| call(state, &self.device))
    }
}

impl Drop for Host {
    fn drop(&mut self) {
        for &Verbs { context, pd } in &self.verbs {
            // SAFETY: no identifier is left to show these. While the program's objects still use the
            // domain, freeing it fails and both are leaked.
            unsafe {
                if (table().ibv_dealloc_pd)(pd) == 0 {
                    (table().ibv_close_device)(context);
                }
            }
        }
    }
}

/// The outcome of a verb that returns an object.
pub(super) fn created<T>(object: *mut T) -> Outcome<*mut T> {
    if object.is_null() { Err(io::Error::last_os_error().into()) } else { Ok(object) }
}

/// The outcome of a verb that returns an error number.
pub(super) fn checked(errno: i32) -> Outcome {
    if errno == 0 { Ok(()) } else { Err(io::Error::from_raw_os_error(errno).into()) }
}
