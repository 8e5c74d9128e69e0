//! Event channels.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard};

use rdma_sys::rdma_event_channel;

use super::host::Host;
use crate::cm::manager::Key;
use crate::signal::Signal;
use crate::verbs::failure::{Failure, Outcome};

#[derive(Debug)]
pub(super) struct Channel {
    raw: rdma_event_channel,
    pub(super) host: Arc<Host>,
    pub(super) key: Key,
    pub(super) signal: Arc<Signal>,
}

/// The live channels by address. A C pointer is looked up and never followed, because programs
/// such as `rping` destroy a channel while another thread still asks it for events.
fn channels() -> MutexGuard<'static, BTreeMap<usize, Arc<Channel>>> {
    static CHANNELS: Mutex<BTreeMap<usize, Arc<Channel>>> = Mutex::new(BTreeMap::new());
    crate::lock(&CHANNELS)
}

impl Channel {
    pub(super) fn create(host: Arc<Host>) -> Outcome<*mut rdma_event_channel> {
        let signal = Arc::new(Signal::new()?);
        let key = host.with(|state, _| state.create_channel(Arc::clone(&signal)));
        let channel =
            Arc::new(Self { raw: rdma_event_channel { fd: signal.fd() }, host, key, signal });
        let raw = (&raw const channel.raw).cast_mut();
        channels().insert(raw.addr(), channel);
        Ok(raw)
    }

    pub(super) fn find(raw: *mut rdma_event_channel) -> Outcome<Arc<Self>> {
        let found = channels().get(&raw.addr()).cloned();
        found.ok_or_else(|| Failure::new(libc::EBADF, "that is not a live event channel"))
    }

    pub(super) fn destroy(raw: *mut rdma_event_channel) {
        let removed = channels().remove(&raw.addr());
        if let Some(channel) = removed {
            channel.host.with(|state, _| state.destroy_channel(channel.key));
        }
    }
}
