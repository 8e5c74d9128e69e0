//! One queue's registered memory. All but the capsules is made at first use, so a peer that has not
//! connected costs little.

use std::ops::Range;

use rdma::{Buffer, BufferPool, Feature, OpaqueRegion, OpaqueSlice, ProtectionDomain, Result};

use super::protocol::{MAX_IN_CAPSULE, MAX_TRANSFER, Registry};
use crate::wire::{Command, PAGE, QueueRequest};

const LARGE_BUFFERS: usize = 32;
const LANDINGS: usize = 8;

#[derive(Clone)]
enum Mapping {
    Untried,
    Absent,
    Of(OpaqueRegion),
}

pub(super) struct Buffers {
    domain: ProtectionDomain,
    /// For capsules, and then for their commands' data if it fits.
    capsules: BufferPool,
    large: Option<BufferPool>,
    large_count: usize,
    /// On iWARP a READ lands only in memory that the peer can write, so its data is copied out.
    pub(super) reads_need_landing: bool,
    landings: Option<Vec<OpaqueSlice>>,
    /// By namespace.
    mappings: Vec<Mapping>,
}

impl Buffers {
    pub(super) const CAPSULE_LEN: usize = Command::LEN + MAX_IN_CAPSULE;

    pub(super) fn new(
        domain: &ProtectionDomain,
        wanted: QueueRequest,
        registry: &Registry,
    ) -> Result<Self> {
        let size = usize::from(wanted.size);
        Ok(Self {
            domain: domain.clone(),
            // One lot is posted while the other serves commands.
            capsules: domain.region().pool(2 * size, Self::CAPSULE_LEN, 64)?,
            large: None,
            large_count: if wanted.queue == 0 { 1 } else { size.min(LARGE_BUFFERS) },
            reads_need_landing: !domain.context().supports(Feature::ReadIntoAnyMemory),
            landings: None,
            mappings: vec![Mapping::Untried; registry.namespaces.len()],
        })
    }

    pub(super) fn capsule(&self) -> Option<Buffer> {
        self.capsules.take()
    }

    pub(super) fn large(&mut self) -> Result<Option<Buffer>> {
        if self.large.is_none() {
            let region = self.domain.region().relaxed_ordering();
            self.large = Some(region.pool(self.large_count, MAX_TRANSFER, PAGE)?);
        }
        Ok(self.large.as_ref().and_then(BufferPool::take))
    }

    pub(super) fn landing(&mut self, len: usize) -> Result<Option<OpaqueSlice>> {
        if self.landings.is_none() {
            let count = self.large_count.min(LANDINGS);
            let region = self.domain.region().read_target().allocate(count * MAX_TRANSFER)?;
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

    /// A range of a store's own memory, if it has such and the device can register it.
    pub(super) fn mapped(
        &mut self,
        registry: &Registry,
        namespace: u32,
        range: Range<usize>,
    ) -> Option<OpaqueSlice> {
        let mapping = &mut self.mappings[namespace as usize - 1];
        if matches!(mapping, Mapping::Untried) {
            let file = registry.store(namespace).mappable();
            *mapping = match file.map(|file| self.domain.region().map_file(file)) {
                Some(Ok(region)) => Mapping::Of(region),
                Some(Err(error)) => {
                    log::info!("reads of namespace {namespace} will be copied: {error}");
                    Mapping::Absent
                }
                None => Mapping::Absent,
            };
        }
        let Mapping::Of(region) = mapping else { return None };
        region.slice(range).ok()
    }
}
