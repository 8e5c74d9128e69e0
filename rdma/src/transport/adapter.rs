//! What an endpoint's connections on one device share.

use super::Settings;
use super::buffers::{Buffers, with_reclaim};
use super::errors::invalid;
use super::settings::MIN_DEPTH;
use crate::{CompletionQueue, Feature, OpaqueRegion, ProtectionDomain, Result};

/// With more connections than this, the memory of deep queues counts for more than their speed.
const CROWD: usize = 64;

pub struct Adapter {
    pub buffers: Buffers,
    /// Of every send and receive queue.
    pub depth: u32,
    /// On iWARP, the byte that peers READ to probe us, then the one where our probes land.
    pub probe: Option<OpaqueRegion>,
}

impl Adapter {
    /// Sets a device up for `capacity` connections, and gives the completion queue for them all.
    pub fn new(
        domain: ProtectionDomain,
        settings: &Settings,
        capacity: usize,
    ) -> Result<(Self, CompletionQueue)> {
        let context = domain.context();
        context.ensure(Feature::ReliableConnection)?;
        let (name, limits) = (context.device().name(), context.attributes());
        let most = (limits.max_completions() / (2 * MIN_DEPTH)) as usize;
        if !(1..=most).contains(&capacity) {
            let message =
                format!("an endpoint on {name} holds 1 to {most} connections, not {capacity}");
            return Err(invalid(message));
        }
        let depth = (limits.max_completions() / (2 * capacity as u32))
            .min(settings.queue_depth.unwrap_or(if capacity > CROWD { 64 } else { 128 }))
            .min(limits.max_queue_depth());
        let completions = with_reclaim(|| context.completion_queue(2 * depth * capacity as u32))?;
        let probe = || domain.region().remote_read().read_target().allocate(2);
        let probe = context.device().is_iwarp().then(|| with_reclaim(probe)).transpose()?;
        Ok((Self { buffers: Buffers::new(domain), depth, probe }, completions))
    }

    pub fn device_name(&self) -> &str {
        self.buffers.domain.context().device().name()
    }
}
