use std::panic::{AssertUnwindSafe, catch_unwind};

use rdma::{Buffer, Memory, RemoteRegion};

use super::protocol::{Data, Job, Plan, Registry};
use crate::Status;

/// A command on its way through the target.
pub(super) struct Task {
    pub(super) id: u16,
    pub(super) plan: Plan,
    /// Holds the data: the capsule's own buffer, or a large one. Absent while a READ fills it.
    pub(super) buffer: Option<Buffer>,
    /// The capsule, if `buffer` is another. Keeping it bounds the number of tasks.
    pub(super) capsule: Option<Buffer>,
}

/// A command's answer, waiting for room in the send queue.
pub(super) struct Reply {
    pub(super) id: u16,
    pub(super) status: Status,
    pub(super) result: u64,
    pub(super) data: Option<(Memory, RemoteRegion)>,
    pub(super) invalidate: Option<u32>,
    /// Keeping it bounds the number of replies.
    pub(super) capsule: Option<Buffer>,
}

impl Reply {
    pub(super) fn bare(id: u16, status: Status, capsule: Option<Buffer>) -> Self {
        Self { id, status, result: 0, data: None, invalidate: None, capsule }
    }
}

impl Task {
    pub(super) fn data(&mut self) -> &mut [u8] {
        self.buffer.as_deref_mut().unwrap_or_default()
    }

    /// Tells whether the store did the job without blocking.
    pub(super) fn try_run(&mut self, job: Job, registry: &Registry) -> bool {
        catch_unwind(AssertUnwindSafe(|| job.try_run(registry, self.data()))).unwrap_or(false)
    }

    pub(super) fn run(mut self, job: Job, registry: &Registry) -> Reply {
        let outcome = catch_unwind(AssertUnwindSafe(|| job.run(registry, self.data())));
        let outcome = outcome.unwrap_or(Err(Status::INTERNAL_ERROR));
        self.finish(outcome.err().unwrap_or(Status::SUCCESS), 0)
    }

    pub(super) fn finish(self, status: Status, result: u64) -> Reply {
        let Self { id, plan, buffer, capsule } = self;
        let reply = match (plan.data, buffer) {
            (Data::Deliver(to), Some(buffer)) if status == Status::SUCCESS => {
                Reply { data: Some((buffer.into(), to)), ..Reply::bare(id, status, capsule) }
            }
            (_, buffer) => Reply::bare(id, status, capsule.or(buffer)),
        };
        Reply { result, invalidate: plan.invalidate.filter(|_| status == Status::SUCCESS), ..reply }
    }
}
