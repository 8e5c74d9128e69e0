//! Instances of the embedded device, with faults and limits of their own.
//!
//! [`Context::open`]`("soft")` gives the one instance that the whole process shares, set up by the
//! `RDMA_SOFT_` variables. [`open`] starts another, which no other test can disturb.
//!
//! ```
//! use std::time::Duration;
//!
//! use rdma::PortState;
//! use rdma::soft::{self, Faults, Limits, Settings};
//!
//! let lossy = Faults::default().loss(0.02).seed(7);
//! let context = soft::open(Settings::default().faults(lossy).limits(Limits::default().inline(220)))?;
//! assert_eq!(context.ports()?[0].state(), PortState::Active);
//!
//! soft::set_faults(&context, &Faults::default().port_down(Duration::ZERO))?;
//! assert_eq!(context.ports()?[0].state(), PortState::Down);
//! assert_eq!(context.port_counters(1)?["link_downed"], 1);
//! # Ok::<(), rdma::Error>(())
//! ```

use std::io;
use std::net::IpAddr;
use std::sync::Arc;

pub use rdma_soft::{Error as SettingsError, Faults, Limits, Link, Settings, Status};

use crate::os::Object;
use crate::{Context, Device, Error, Result};

/// Starts a new instance, which ends when the context and all that is made from it are gone.
///
/// The environment is not read, unless the settings come from [`Settings::from_env`].
///
/// # Errors
///
/// Fails if a setting is out of range, an address is taken or is not this host's, or the capture
/// cannot be written.
pub fn open(settings: Settings) -> Result<Context> {
    let (listed, instance) = (Device::find("soft")?, rdma_soft::Device::new(settings)?);
    let raw = Object::new(instance.open());
    let raw = raw.ok_or_else(|| Error::os("open soft", io::Error::last_os_error()))?;
    // SAFETY: the context was just opened, and every instance has the listed device's table.
    unsafe { Context::adopt(listed, raw) }
}

/// Replaces the faults of the instance that `context` is open on. The default ones end them all.
///
/// # Errors
///
/// Fails if the device is not the embedded one, or a probability is not from 0 to 1.
pub fn set_faults(context: &Context, faults: &Faults) -> Result<()> {
    Ok(instance(context)?.set_faults(faults)?)
}

/// Gives the instance the local address from which `peer` is reached, and returns the index of that
/// GID. The connection manager does this by itself; a program that swaps addresses needs it for a
/// peer on another host, as the device listens only on loopback until then.
///
/// # Errors
///
/// Fails if the device is not the embedded one, there is no route, or the address is taken.
pub fn route_to(context: &Context, peer: IpAddr) -> Result<u8> {
    Ok(instance(context)?.route(peer)?.gid_index)
}

fn instance(context: &Context) -> Result<Arc<rdma_soft::Device>> {
    let (name, table) = (context.device().name(), &*context.provider());
    require!(std::ptr::eq(table, rdma_soft::table()), "{name} is not the embedded device");
    // SAFETY: the context is open, and of that table.
    Ok(unsafe { rdma_soft::Device::of(context.as_raw()) })
}

impl From<rdma_soft::Error> for Error {
    fn from(error: rdma_soft::Error) -> Self {
        let kind = Self::os("", io::Error::from_raw_os_error(error.errno())).kind();
        Self::new(kind, error.to_string())
    }
}
