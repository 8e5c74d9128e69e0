//! Keeps threads out of a driver that `exit` is tearing down. The embedded device's would go on copying.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::thread;
use std::time::{Duration, Instant};

use crate::{Error, ErrorKind, Result};

const GRACE: Duration = Duration::from_secs(1);

static IS_EXITING: AtomicBool = AtomicBool::new(false);
static VISITS: AtomicUsize = AtomicUsize::new(0);

/// Leave to call the drivers, for which an exit waits.
pub(super) struct Visit(());

impl Visit {
    pub(super) fn begin() -> Result<Self> {
        VISITS.fetch_add(1, SeqCst);
        let visit = Self(());
        match IS_EXITING.load(SeqCst) {
            true => Err(Error::new(
                ErrorKind::Other,
                "the GPU's driver is gone: the process is exiting",
            )),
            false => Ok(visit),
        }
    }
}

impl Drop for Visit {
    fn drop(&mut self) {
        VISITS.fetch_sub(1, SeqCst);
    }
}

/// Handlers run in reverse order, so one that is added after a driver has started runs before its own.
pub(super) fn precede_teardown() {
    extern "C" fn close() {
        IS_EXITING.store(true, SeqCst);
        let start = Instant::now();
        while VISITS.load(SeqCst) > 0 && start.elapsed() < GRACE {
            thread::sleep(Duration::from_millis(1));
        }
    }
    // SAFETY: the handler can run on any thread, and does not unwind.
    unsafe { libc::atexit(close) };
}
