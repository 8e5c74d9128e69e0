//! Events on their way to the program, through a completion channel or a context.

use std::collections::VecDeque;
use std::ffi::c_void;
use std::io;
use std::os::fd::RawFd;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Condvar, Mutex, PoisonError};

use rdma_sys::ibv_event_type;

use crate::lock;
use crate::signal::Signal;

/// A program that never reads its events must not make them pile up without end.
const MAX_PENDING: usize = 1 << 20;

/// A C object that events can name. It cannot be destroyed until they are acknowledged.
#[derive(Debug)]
pub struct Subject {
    object: *mut c_void,
    pending: AtomicUsize,
    unacknowledged: Mutex<u32>,
    acknowledged: Condvar,
}

// SAFETY: the pointer is only handed back to the program, never followed.
unsafe impl Send for Subject {}
// SAFETY: as above.
unsafe impl Sync for Subject {}

impl Subject {
    pub fn new<T>(object: *const T) -> Arc<Self> {
        Arc::new(Self {
            object: object.cast_mut().cast(),
            pending: AtomicUsize::new(0),
            unacknowledged: Mutex::new(0),
            acknowledged: Condvar::new(),
        })
    }

    pub fn acknowledge(&self, events: u32) {
        let mut unacknowledged = lock(&self.unacknowledged);
        *unacknowledged = unacknowledged.saturating_sub(events);
        self.acknowledged.notify_all();
    }

    pub fn wait_until_acknowledged(&self) {
        let waited = self.acknowledged.wait_while(lock(&self.unacknowledged), |count| *count > 0);
        drop(waited.unwrap_or_else(PoisonError::into_inner));
    }
}

/// A queue of events, with a descriptor that is readable while there are any.
#[derive(Debug)]
pub struct Notices {
    pending: Mutex<VecDeque<(ibv_event_type, Option<Arc<Subject>>)>>,
    signal: Signal,
}

impl Notices {
    pub fn new() -> io::Result<Arc<Self>> {
        Ok(Arc::new(Self { pending: Mutex::default(), signal: Signal::counting()? }))
    }

    pub fn fd(&self) -> RawFd {
        self.signal.fd()
    }

    /// Adds an event. One with no subject is about the port.
    pub fn push(&self, kind: ibv_event_type, subject: Option<&Arc<Subject>>) {
        let mut pending = lock(&self.pending);
        if pending.len() < MAX_PENDING {
            subject.map(|subject| subject.pending.fetch_add(1, Ordering::Relaxed));
            pending.push_back((kind, subject.cloned()));
            // Raised outside the lock, which is the first thing that a woken reader wants.
            drop(pending);
            self.signal.raise();
        }
    }

    /// Waits for an event as a `read` of the descriptor would, and returns it with its object.
    pub fn take(&self) -> io::Result<(ibv_event_type, *mut c_void)> {
        loop {
            self.signal.wait()?;
            if let Some(event) = self.pop() {
                return Ok(event);
            }
        }
    }

    fn pop(&self) -> Option<(ibv_event_type, *mut c_void)> {
        let mut pending = lock(&self.pending);
        let (kind, subject) = pending.pop_front()?;
        let object = subject.map_or(std::ptr::null_mut(), |subject| {
            *lock(&subject.unacknowledged) += 1;
            subject.pending.fetch_sub(1, Ordering::Release);
            subject.object
        });
        Some((kind, object))
    }

    /// Withdraws the events of an object that can raise no more.
    pub fn withdraw(&self, subject: &Arc<Subject>) {
        if subject.pending.load(Ordering::Acquire) > 0 {
            let mut pending = lock(&self.pending);
            let before = pending.len();
            pending.retain(|(_, about)| about.as_ref().is_none_or(|it| !Arc::ptr_eq(it, subject)));
            (pending.len()..before).for_each(|_| self.signal.lower());
        }
    }
}
