use std::fs::File;
use std::io;

use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, memfd_create};

use super::{Store, file_methods};

/// A store in memory, which starts as zeros and is gone with the process.
#[derive(Debug)]
pub struct MemoryStore {
    file: File,
    size: u64,
}

impl MemoryStore {
    /// Makes a store of `size` bytes. Reading from it can make all of them resident.
    ///
    /// # Errors
    ///
    /// Fails if the system cannot make a file in memory of that size.
    pub fn new(size: u64) -> io::Result<Self> {
        let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
        let file = File::from(memfd_create("rdma-nvme", flags)?);
        file.set_len(size)?;
        // The embedded device takes a slower way with a file that could be shortened.
        fcntl_add_seals(&file, SealFlags::SHRINK)?;
        Ok(Self { file, size })
    }
}

impl Store for MemoryStore {
    file_methods!();

    fn flush(&self) -> io::Result<()> {
        Ok(())
    }

    fn try_read(&self, offset: u64, into: &mut [u8]) -> bool {
        self.read(offset, into).is_ok()
    }

    fn try_write(&self, offset: u64, data: &[u8]) -> bool {
        self.write(offset, data).is_ok()
    }

    fn mappable(&self) -> Option<&File> {
        Some(&self.file)
    }
}
