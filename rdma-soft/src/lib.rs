//! An RDMA device in user space, named `soft`: RoCE v2 on an ordinary UDP socket.
//!
//! It needs no root, kernel module or hardware, and talks to itself, to other processes and to other
//! RoCE v2 hosts. Between processes of one user it uses shared memory instead: see [`Link`].
//!
//! Programs reach it through the `rdma` crate, whose module `soft` has the types that are shown here.
//! The hidden rest, a verbs provider, serves that crate and the preload library, and may change in
//! any release.

#[macro_use]
mod trace;

mod cm;
mod copied;
mod device;
mod engine;
mod error;
mod guarded;
mod impairment;
mod link;
mod mappings;
mod memory;
mod per_process;
#[doc(hidden)]
pub mod run;
mod settings;
mod shm;
mod signal;
#[cfg(any(test, feature = "simulation"))]
#[doc(hidden)]
pub mod simulation;
mod status;
mod verbs;

#[cfg(feature = "simulation")]
#[doc(hidden)]
pub use cm::machine as cm_machine;
#[doc(hidden)]
pub use device::{Device, Source};
pub use error::Error;
#[doc(hidden)]
pub use per_process::PerProcess;
pub use settings::{Faults, Limits, Link, Settings};
pub use status::Status;
#[doc(hidden)]
pub use verbs::table;

/// Locks a mutex. A panic inside the device aborts at the C boundary, so poison means nothing.
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
