//! I/O commands: checking them, and what they ask of a store.

use std::io::{self, ErrorKind};

use super::{MAX_TRANSFER, Registry};
use crate::Status;
use crate::wire::{ALL_NAMESPACES, Command, Fields, NamespaceInfo, nvm};

/// A checked command for a store.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Job {
    pub(crate) namespace: u32,
    kind: Kind,
    offset: u64,
    len: u64,
    /// Force unit access.
    stable: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Kind {
    Read,
    Write,
    Flush,
    WriteZeroes {
        release: bool,
    },
    /// Without `deallocate` it holds only hints.
    Ranges {
        deallocate: bool,
    },
}

/// The offset and length, in bytes, of a run of blocks.
fn locate(namespace: &NamespaceInfo, first: u64, count: u64) -> Result<(u64, u64), Status> {
    match first.checked_add(count) {
        Some(end) if end <= namespace.blocks => {
            Ok((first << namespace.block_shift, count << namespace.block_shift))
        }
        _ => Err(Status::OUT_OF_RANGE),
    }
}

impl Job {
    pub(crate) const FLUSH_ALL: Self =
        Self { namespace: ALL_NAMESPACES, kind: Kind::Flush, offset: 0, len: 0, stable: false };

    pub(super) fn parse(command: &Command, registry: &Registry) -> Result<Self, Status> {
        let control = command.dword(12);
        let kind = match command.opcode() {
            nvm::FLUSH if command.namespace() == ALL_NAMESPACES => return Ok(Self::FLUSH_ALL),
            nvm::FLUSH => Kind::Flush,
            nvm::READ => Kind::Read,
            nvm::WRITE => Kind::Write,
            nvm::WRITE_ZEROES => Kind::WriteZeroes { release: control & nvm::MAY_DEALLOCATE != 0 },
            nvm::DATASET_MANAGEMENT => {
                Kind::Ranges { deallocate: command.dword(11) & nvm::DEALLOCATE != 0 }
            }
            _ => return Err(Status::INVALID_OPCODE),
        };
        let namespace = registry.namespace(command.namespace())?;
        if namespace.read_only && !matches!(kind, Kind::Read | Kind::Flush) {
            return Err(Status::WRITE_PROTECTED);
        }
        let ((offset, len), stable) = match kind {
            Kind::Flush => ((0, 0), false),
            Kind::Ranges { .. } => {
                let ranges = u64::from(command.dword(10) & 0xFF) + 1;
                ((0, ranges * nvm::RANGE_LEN as u64), false)
            }
            _ => {
                let count = u64::from(control & 0xFFFF) + 1;
                (locate(namespace, command.qword(10), count)?, control & nvm::FUA != 0)
            }
        };
        let job = Self { namespace: namespace.id, kind, offset, len, stable };
        if job.data_len() > MAX_TRANSFER { Err(Status::INVALID_FIELD) } else { Ok(job) }
    }

    /// The bytes that cross the wire.
    pub(super) fn data_len(&self) -> usize {
        if matches!(self.kind, Kind::WriteZeroes { .. }) { 0 } else { self.len as usize }
    }

    /// The store's bytes that answer the command, if sending them is all there is to do.
    pub(crate) fn plain_read(&self) -> Option<std::ops::Range<usize>> {
        (self.kind == Kind::Read && !self.stable)
            .then_some(self.offset as usize..(self.offset + self.len) as usize)
    }

    /// Does the job if the store can without blocking.
    pub(crate) fn try_run(&self, registry: &Registry, data: &mut [u8]) -> bool {
        match self.kind {
            _ if self.stable => false,
            Kind::Read => registry.store(self.namespace).try_read(self.offset, data),
            Kind::Write => registry.store(self.namespace).try_write(self.offset, data),
            _ => false,
        }
    }

    pub(crate) fn run(&self, registry: &Registry, data: &mut [u8]) -> Result<(), Status> {
        if self.namespace == ALL_NAMESPACES {
            // One store's failure must not keep the others from being flushed.
            let flush = |id| Self { namespace: id, ..*self }.run(registry, &mut []);
            let outcomes: Vec<_> = registry.namespaces.iter().map(|each| flush(each.id)).collect();
            return outcomes.into_iter().collect();
        }
        let (namespace, store) =
            (registry.namespace(self.namespace)?, registry.store(self.namespace));
        let flush_if = |wanted| if wanted && !namespace.read_only { store.flush() } else { Ok(()) };
        let outcome = match self.kind {
            Kind::Flush => flush_if(true),
            Kind::Read => flush_if(self.stable).and_then(|()| store.read(self.offset, data)),
            Kind::Write => store.write(self.offset, data).and_then(|()| flush_if(self.stable)),
            Kind::WriteZeroes { release } => store
                .write_zeroes(self.offset, self.len, release)
                .and_then(|()| flush_if(self.stable)),
            Kind::Ranges { deallocate } => {
                let ranges = data.chunks_exact(nvm::RANGE_LEN);
                let ranges = ranges.map(|at| locate(namespace, at.u64_at(8), at.u32_at(4).into()));
                let ranges: Vec<_> = ranges.collect::<Result<_, _>>()?;
                let mut wanted = ranges.into_iter().filter(|&(_, len)| deallocate && len > 0);
                wanted.try_for_each(|(offset, len)| store.deallocate(offset, len))
            }
        };
        outcome.map_err(|error| self.report(&error))
    }

    fn report(&self, error: &io::Error) -> Status {
        log::warn!("namespace {}: {error}", self.namespace);
        match error.kind() {
            _ if self.kind == Kind::Read => Status::READ_ERROR,
            ErrorKind::StorageFull | ErrorKind::QuotaExceeded | ErrorKind::FileTooLarge => {
                Status::CAPACITY_EXCEEDED
            }
            // A read-only block device can be opened for writing, and then says EPERM.
            ErrorKind::ReadOnlyFilesystem | ErrorKind::PermissionDenied => Status::WRITE_PROTECTED,
            _ => Status::WRITE_FAULT,
        }
    }
}
