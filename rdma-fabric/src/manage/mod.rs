//! The subnet manager.
//!
//! Only `driver` and `dry_run` do I/O, and only `driver` reads the clock. Everything else is
//! `machine`, which takes replies, requests and the time, and gives queries, responses and events.
//!
//! `schedule` says when to sweep. A `sweep` has four stages:
//!
//! 1. The walk discovers the topology.
//! 2. `roll_call` asks the other managers for their state, and `election` decides who is master.
//!    Only a `master` goes on.
//! 3. `survey` reads the switches' tables. From that, `configure` works out the `subnet` as it
//!    should be, with `reach`, `lids`, `trunks` and `routing`, and audits it.
//! 4. `writer` writes what differs, with the port settings of `ports`. `changes` sums that up.
//!
//! Meanwhile `administrator` answers hosts from the `subnet`, and `multicast` routes the groups that
//! they join.

mod administrator;
mod changes;
mod configure;
mod driver;
mod dry_run;
mod election;
mod event;
mod lids;
mod machine;
mod master;
mod multicast;
mod ports;
mod reach;
mod roll_call;
mod routing;
mod schedule;
#[cfg(feature = "simulation")]
pub mod simulation;
mod subnet;
mod survey;
mod sweep;
mod trunks;
mod writer;

use std::time::Duration;

pub use changes::{Changes, LidChange, TableChange};
pub use driver::SubnetManager;
pub use dry_run::Plan;
pub use event::Event;

/// The time since the manager started.
type Time = Duration;

/// The SM_Key. It is OpenSM's default, since managers with different keys ignore one another.
const SM_KEY: u64 = 1;
/// The default partition's P_Key, for a full member.
const DEFAULT_PARTITION: u16 = 0xffff;
/// A packet is under way for at most 4.096 µs × 2^18, which is about a second.
const PACKET_LIFE: u8 = 18;

/// Whether a P_Key is the default partition's, for a full or a limited member.
fn is_default_partition(key: u16) -> bool {
    key | 0x8000 == DEFAULT_PARTITION
}

/// How a [`SubnetManager`] behaves.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ManagerOptions {
    /// From 0, the default, to 15. A running master gives way only to a higher priority.
    pub priority: u8,
    /// The time between sweeps when no trap arrives; ten seconds by default.
    pub interval: Duration,
}

impl Default for ManagerOptions {
    fn default() -> Self {
        Self { priority: 0, interval: Duration::from_secs(10) }
    }
}
