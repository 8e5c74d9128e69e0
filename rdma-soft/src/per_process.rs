//! Statics that a forked child does not inherit.

use std::marker::PhantomData;
use std::ptr::null_mut;
use std::sync::atomic::{AtomicPtr, Ordering};

/// A child starts from the default. Its parent's value is leaked: that may be locked by a thread
/// which the child does not have.
#[derive(Debug, Default)]
pub struct PerProcess<T>(AtomicPtr<(u32, T)>, PhantomData<T>);

impl<T: Default> PerProcess<T> {
    /// For a static.
    pub const fn new() -> Self {
        Self(AtomicPtr::new(null_mut()), PhantomData)
    }

    /// This process's value.
    pub fn get(&'static self) -> &'static T {
        let (process, seen) = (std::process::id(), self.0.load(Ordering::Acquire));
        // SAFETY: only leaked boxes are stored.
        if let Some((_, value)) = unsafe { seen.as_ref() }.filter(|it| it.0 == process) {
            return value;
        }
        let fresh = Box::into_raw(Box::new((process, T::default())));
        // Only another thread of this process can have come between.
        let raced = self.0.compare_exchange(seen, fresh, Ordering::AcqRel, Ordering::Acquire);
        // SAFETY: as above.
        unsafe { &(*raced.err().unwrap_or(fresh)).1 }
    }
}
