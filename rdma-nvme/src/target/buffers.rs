//! One queue's registered memory. All but the capsules is made at first use, so a peer that has not
//! connected costs little.

use std::sync::Arc;

use rdma::{Buffer, BufferPool, Feature, OpaqueSlice, Result};

use super::domains::Domain;
use super::protocol::{MAX_IN_CAPSULE, MAX_TRANSFER};
use crate::wire::{Command, PAGE, QueueRequest, Response};

const LARGE_BUFFERS: usize = 32;
const LANDINGS: usize = 8;

pub(super) struct Buffers {
    pub(super) domain: Arc<Domain>,
    /// For capsules, and then for their commands' data if it fits.
    capsules: BufferPool,
    large: Option<BufferPool>,
    large_count: usize,
    /// On iWARP a READ lands only in memory that the peer can write, so its data is copied out.
    pub(super) reads_need_landing: bool,
    landings: Option<Vec<OpaqueSlice>>,
    /// Only on a device that cannot send a response inline.
    responses: Option<BufferPool>,
}

impl Buffers {
    pub(super) const CAPSULE_LEN: usize = Command::LEN + MAX_IN_CAPSULE;

    /// `responses` is how many may be in flight without going inline.
    pub(super) fn new(domain: Arc<Domain>, wanted: QueueRequest, responses: usize) -> Result<Self> {
        let (size, region) = (usize::from(wanted.size), domain.protection.region());
        Ok(Self {
            // One lot is posted while the other serves commands.
            capsules: region.pool(2 * size, Self::CAPSULE_LEN, 64)?,
            large: None,
            large_count: if wanted.queue == 0 { 1 } else { size.min(LARGE_BUFFERS) },
            reads_need_landing: !domain.protection.context().supports(Feature::ReadIntoAnyMemory),
            landings: None,
            responses: (responses > 0)
                .then(|| region.pool(responses, Response::LEN, 16))
                .transpose()?,
            domain,
        })
    }

    /// A buffer for a response, unless responses go inline.
    pub(super) fn response(&self) -> Option<Buffer> {
        self.responses.as_ref()?.take()
    }

    pub(super) fn capsule(&self) -> Option<Buffer> {
        self.capsules.take()
    }

    pub(super) fn large(&mut self) -> Result<Option<Buffer>> {
        if self.large.is_none() {
            let region = self.domain.protection.region().relaxed_ordering();
            self.large = Some(region.pool(self.large_count, MAX_TRANSFER, PAGE)?);
        }
        Ok(self.large.as_ref().and_then(BufferPool::take))
    }

    pub(super) fn landing(&mut self, len: usize) -> Result<Option<OpaqueSlice>> {
        if self.landings.is_none() {
            let count = self.large_count.min(LANDINGS);
            let region =
                self.domain.protection.region().read_target().allocate(count * MAX_TRANSFER)?;
            let slices = (0..count).map(|index| region.slice(index * MAX_TRANSFER..));
            self.landings = Some(slices.collect::<Result<_>>()?);
        }
        let Some(mut landing) = self.landings.as_mut().and_then(Vec::pop) else { return Ok(None) };
        landing.reslice(landing.offset()..landing.offset() + len)?;
        Ok(Some(landing))
    }

    pub(super) fn return_landing(&mut self, landing: OpaqueSlice) {
        self.landings.get_or_insert_default().push(landing);
    }
}
