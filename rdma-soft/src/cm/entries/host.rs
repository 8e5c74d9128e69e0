//! What the identifiers of one device share.

use std::io;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, Weak};

use rdma_sys::{ibv_context, ibv_device_attr, ibv_pd};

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

/// The context and the default domain that identifiers show. Channels and identifiers own it.
#[derive(Debug)]
pub(super) struct Host {
    device: Arc<Device>,
    pub(super) manager: Arc<Manager>,
    pub(super) context: *mut ibv_context,
    pub(super) pd: *mut ibv_pd,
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
        let host = Self::of(Device::shared()?)?;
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
        let context = created(device.open())?;
        let mut limits = ibv_device_attr::default();
        // SAFETY: the context was just opened, and is not used after it is closed.
        let pd = unsafe {
            (table().ibv_query_device)(context, &mut limits);
            created((table().ibv_alloc_pd)(context)).inspect_err(|_| {
                (table().ibv_close_device)(context);
            })?
        };
        Ok(Self {
            device: Arc::clone(device),
            manager: Arc::clone(manager),
            context,
            pd,
            max_responder_resources: limits.max_qp_rd_atom.try_into().unwrap_or(u8::MAX),
            max_initiator_depth: limits.max_qp_init_rd_atom.try_into().unwrap_or(u8::MAX),
            immortal: AtomicBool::new(false),
        })
    }

    pub(super) fn with<T>(&self, call: impl FnOnce(&mut State, &Device) -> T) -> T {
        self.manager.with(&self.device, |state| call(state, &self.device))
    }
}

impl Drop for Host {
    fn drop(&mut self) {
        // SAFETY: no identifier is left to show these. While the program's objects still use the
        // domain, freeing it fails and both are leaked.
        unsafe {
            if (table().ibv_dealloc_pd)(self.pd) == 0 {
                (table().ibv_close_device)(self.context);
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
