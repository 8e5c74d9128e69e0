//! Events on their way to the program, through a completion channel or a context.

use std::collections::VecDeque;
use std::ffi::c_void;
use std::io;
use std::os::fd::RawFd;
use std::sync::{Arc, Condvar, Mutex, PoisonError};

use rdma_sys::ibv_event_type;
use rustc_hash::FxHashMap;

use crate::lock;
use crate::signal::Signal;

/// A program that never reads its events must not make them pile up without end.
const MAX_PENDING: usize = 1 << 20;

/// A C object that events can name. It cannot be destroyed until they are acknowledged.
#[derive(Debug)]
pub struct Subject {
    object: *mut c_void,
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

/// A withdrawn event stays queued until its turn or the next sweep, so that destroying an object
/// costs the same however many events of others wait.
#[derive(Debug, Default)]
struct Pending {
    queue: VecDeque<(ibv_event_type, Option<Arc<Subject>>)>,
    /// How many events each subject has queued, unless they are withdrawn.
    counts: FxHashMap<usize, usize>,
    withdrawn: usize,
}

/// No other subject can have this while an event holds the `Arc`.
fn address(subject: &Arc<Subject>) -> usize {
    Arc::as_ptr(subject).addr()
}

/// A queue of events, with a descriptor that is readable while there are any.
#[derive(Debug)]
pub struct Notices {
    pending: Mutex<Pending>,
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
        if pending.queue.len() - pending.withdrawn < MAX_PENDING {
            if let Some(subject) = subject {
                *pending.counts.entry(address(subject)).or_default() += 1;
            }
            pending.queue.push_back((kind, subject.cloned()));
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
        let Pending { queue, counts, withdrawn } = &mut *lock(&self.pending);
        loop {
            let (kind, subject) = queue.pop_front()?;
            let Some(subject) = subject else { return Some((kind, std::ptr::null_mut())) };
            if let Some(count) = counts.get_mut(&address(&subject)) {
                *count -= 1;
                *lock(&subject.unacknowledged) += 1;
                return Some((kind, subject.object));
            }
            *withdrawn -= 1;
        }
    }

    /// Withdraws the events of an object that can raise no more.
    pub fn withdraw(&self, subject: &Arc<Subject>) {
        let Pending { queue, counts, withdrawn } = &mut *lock(&self.pending);
        let count = counts.remove(&address(subject)).unwrap_or(0);
        (0..count).for_each(|_| self.signal.lower());
        *withdrawn += count;
        if *withdrawn > queue.len() / 2 {
            queue.retain(|(_, it)| it.as_ref().is_none_or(|it| counts.contains_key(&address(it))));
            *withdrawn = 0;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn withdrawn_events_are_skipped_and_swept() {
        let notices = Notices::new().unwrap();
        let subject = |n| Subject::new(std::ptr::without_provenance::<u8>(n));
        let subjects: Vec<_> = (0..8).map(subject).collect();
        subjects.iter().for_each(|subject| notices.push(0, Some(subject)));
        [0, 2].into_iter().for_each(|index| notices.withdraw(&subjects[index]));
        assert_eq!([(); 2].map(|()| notices.take().unwrap().1.addr()), [1, 3]);
        subjects[4..7].iter().for_each(|subject| notices.withdraw(subject));
        assert_eq!(lock(&notices.pending).queue.len(), 1);
        assert_eq!((notices.take().unwrap().1.addr(), notices.pop()), (7, None));
    }
}
