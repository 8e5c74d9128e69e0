use std::fmt;
use std::sync::Arc;
use std::thread::{self, JoinHandle};

use rdma::{OpaqueRegion, RegionBuilder};

use super::association::Origin;
use super::keeper::Shared;
use super::{ControllerInfo, NamespaceInfo, Queue};
use crate::{Error, Result};

/// A connection to a subsystem, in a protection domain of its own. Clones share it.
///
/// A thread keeps it alive and restores it. Dropping the last clone and queue shuts the controller
/// down, and blocks while the target answers.
#[derive(Clone)]
pub struct Controller(Arc<Owner>);

struct Owner {
    shared: Arc<Shared>,
    keeper: Option<JoinHandle<()>>,
}

impl Drop for Owner {
    fn drop(&mut self) {
        self.shared.stop();
        let _panic_was_printed = self.keeper.take().map(JoinHandle::join);
    }
}

impl Controller {
    pub(super) fn connect(origin: Origin) -> Result<Self> {
        let (shared, association) = Shared::connect(origin)?;
        let shared = Arc::new(shared);
        let (kept, thread) = (shared.clone(), thread::Builder::new().name("nvme-keeper".into()));
        let keeper = Some(thread.spawn(move || kept.keep(association))?);
        Ok(Self(Arc::new(Owner { shared, keeper })))
    }

    pub(super) fn shared(&self) -> &Shared {
        &self.0.shared
    }

    /// The controller's identity and limits, as they were at the first connection.
    pub fn info(&self) -> &ControllerInfo {
        &self.shared().info
    }

    /// The namespaces that there were at the first connection. Those with metadata are left out.
    pub fn namespaces(&self) -> &[NamespaceInfo] {
        &self.shared().namespaces
    }

    /// The namespace with this number.
    ///
    /// # Errors
    ///
    /// Fails if there is none.
    pub fn namespace(&self, id: u32) -> Result<&NamespaceInfo> {
        self.namespaces().iter().find(|namespace| namespace.id == id).ok_or_else(|| {
            let ids: Vec<_> = self.namespaces().iter().take(16).map(NamespaceInfo::id).collect();
            Error::InvalidInput(format!("there is no namespace {id}; the target has {ids:?}"))
        })
    }

    /// Starts to describe memory for this controller's reads and writes.
    ///
    /// With [memory windows](super::Host::windows), the target can reach a slice only while its
    /// command is in flight, and only in the command's direction. Without, it can reach the whole
    /// region at any time.
    pub fn region(&self) -> RegionBuilder<OpaqueRegion> {
        self.shared().origin.domain.region().relaxed_ordering()
    }

    /// The number of I/O queues that the target granted.
    pub fn queue_count(&self) -> usize {
        self.shared().queue_bells.len()
    }

    /// Takes one of the I/O queues. It comes back when it is dropped.
    ///
    /// # Errors
    ///
    /// Fails if all are taken.
    pub fn queue(&self) -> Result<Queue> {
        Queue::claim(self)
    }

    /// How often the connection has been restored.
    pub fn reconnections(&self) -> u64 {
        self.shared().state().reconnections
    }
}

impl fmt::Debug for Controller {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Controller").field("info", self.info()).finish_non_exhaustive()
    }
}
