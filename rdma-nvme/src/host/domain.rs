use rdma::{Feature, OpaqueRegion, ProtectionDomain, RegionBuilder};

use super::Host;
use crate::Result;

/// A controller's own protection domain, and how memory in it is opened to the target.
#[derive(Clone, Debug)]
pub(super) struct Domain {
    pub(super) protection: ProtectionDomain,
    /// If not, only a region's own key can open it.
    pub(super) uses_windows: bool,
}

impl Domain {
    pub(super) fn new(host: &Host) -> Result<Self> {
        let uses_windows = host.windows && host.context.supports(Feature::MemoryWindows);
        Ok(Self { protection: host.context.protection_domain()?, uses_windows })
    }

    /// Memory that commands can use.
    pub(super) fn region(&self) -> RegionBuilder<OpaqueRegion> {
        match self.uses_windows {
            true => self.protection.region().windows(),
            false => self.protection.region().remote_read().remote_write(),
        }
    }
}
