//! What there is one of in a process: the listed devices, and the last sending at exit.

use std::sync::{Arc, LazyLock, Mutex, Once, Weak};
use std::time::{Duration, Instant};

use super::Device;
use super::driver::Driver;
use crate::run::{self, MAX_DEVICES};
use crate::{Error, lock};

static LISTED: Mutex<[Option<Arc<Device>>; MAX_DEVICES]> =
    Mutex::new([const { None }; MAX_DEVICES]);
static DRIVERS: Mutex<Vec<(u32, Weak<Driver>)>> = Mutex::new(Vec::new());

/// A random EUI-64 that says it is locally administered.
pub fn random_guid() -> u64 {
    getrandom::u64().unwrap_or_else(|_| fastrand::u64(..)) >> 8 | 0x02 << 56
}

/// A listed device's GUID, which the device list gives before anything is opened.
pub fn listed_guid(index: usize) -> u64 {
    static GUID: LazyLock<u64> = LazyLock::new(random_guid);
    *GUID ^ u64::from(std::process::id()) ^ (index as u64) << 32
}

pub fn started(index: usize) -> Option<Arc<Device>> {
    lock(&LISTED)[index].clone().filter(|device| device.process == std::process::id())
}

pub fn listed(index: usize) -> Result<Arc<Device>, Error> {
    let listed = &mut lock(&LISTED)[index];
    // A forked child has a copy of its parent's device, but not the thread.
    std::mem::forget(listed.take_if(|device| device.process != std::process::id()));
    if let Some(device) = listed {
        return Ok(device.clone());
    }
    let guid = listed_guid(index);
    let device = run::start(index, guid, |settings| Device::start(settings, guid))?;
    Ok(listed.insert(device).clone())
}

/// Sees to it that a program which exits on its last completion still acknowledges that message,
/// and that its peers hear of the end of their connections.
pub fn flush_at_exit(driver: &Arc<Driver>) {
    extern "C" fn flush() {
        let Ok(drivers) = DRIVERS.try_lock() else { return };
        let ours = drivers.iter().filter(|(process, _)| *process == std::process::id());
        for driver in ours.filter_map(|(_, driver)| driver.upgrade()) {
            if soon(|| driver.try_lock().map(|mut state| state.send_last()).is_some())
                && let Some(agent) =
                    driver.agent.try_lock().ok().and_then(|it| it.as_ref()?.upgrade())
            {
                soon(|| agent.try_farewell());
            }
        }
        soon(crate::trace::is_flushed);
    }
    /// The exit may come from a signal handler that interrupted a lock's holder.
    fn soon(attempt: impl Fn() -> bool) -> bool {
        let give_up = Instant::now() + Duration::from_millis(50);
        while !attempt() {
            if Instant::now() >= give_up {
                return false;
            }
            std::thread::yield_now();
        }
        true
    }
    static REGISTERED: Once = Once::new();
    REGISTERED.call_once(|| {
        // SAFETY: `flush` may run at any time, on any thread.
        unsafe { libc::atexit(flush) };
    });
    let mut drivers = lock(&DRIVERS);
    drivers.retain(|(_, driver)| driver.strong_count() > 0);
    drivers.push((std::process::id(), Arc::downgrade(driver)));
}
