//! Where a target keeps its blocks.

mod file;
mod memory;

use std::fs::File;
use std::io;

pub use file::FileStore;
pub use memory::MemoryStore;

/// A fixed number of bytes that a target can export.
///
/// The target calls it from many threads at once, with whole blocks that lie within its size. A call
/// may block for as long as it must, except where it says otherwise.
///
/// An error reaches the host as an NVMe status: [`StorageFull`](io::ErrorKind::StorageFull) as
/// "capacity exceeded", [`ReadOnlyFilesystem`](io::ErrorKind::ReadOnlyFilesystem) and
/// [`PermissionDenied`](io::ErrorKind::PermissionDenied) as "write protected", others as a media error, and a panic as "internal error".
#[expect(clippy::missing_errors_doc, reason = "the trait's own documentation has them")]
pub trait Store: Send + Sync + 'static {
    /// The number of bytes. It is asked once.
    fn size(&self) -> u64;

    /// Fills all of `into` from `offset`.
    fn read(&self, offset: u64, into: &mut [u8]) -> io::Result<()>;

    /// Writes all of `data` at `offset`. Later reads must see it; it need not be stable yet.
    fn write(&self, offset: u64, data: &[u8]) -> io::Result<()>;

    /// Puts every change that returned before this call on stable storage.
    fn flush(&self) -> io::Result<()>;

    /// Makes `len` bytes read as zeros. With `release`, their space may be given up.
    fn write_zeroes(&self, offset: u64, len: u64, release: bool) -> io::Result<()> {
        let _ = release;
        fill_with_zeros(self, offset, len)
    }

    /// A hint that `len` bytes are no longer needed. They may then read as before, or as zeros.
    fn deallocate(&self, offset: u64, len: u64) -> io::Result<()> {
        let _ = (offset, len);
        Ok(())
    }

    /// Reads without blocking, which spares a change of threads, and tells whether that worked. If
    /// not, [`read`](Self::read) follows.
    fn try_read(&self, offset: u64, into: &mut [u8]) -> bool {
        let _ = (offset, into);
        false
    }

    /// The same for [`write`](Self::write).
    fn try_write(&self, offset: u64, data: &[u8]) -> bool {
        let _ = (offset, data);
        false
    }

    /// A file in memory that holds exactly the store's bytes, never shrinks, and never has holes
    /// punched. The target registers it with the device and serves reads from it with no copy.
    fn mappable(&self) -> Option<&File> {
        None
    }
}

/// The methods of a store whose bytes are the first `self.size` of `self.file`.
macro_rules! file_methods {
    () => {
        fn size(&self) -> u64 {
            self.size
        }

        fn read(&self, offset: u64, into: &mut [u8]) -> std::io::Result<()> {
            std::os::unix::fs::FileExt::read_exact_at(&self.file, into, offset)
        }

        fn write(&self, offset: u64, data: &[u8]) -> std::io::Result<()> {
            std::os::unix::fs::FileExt::write_all_at(&self.file, data, offset)
        }
    };
}
use file_methods;

fn fill_with_zeros(store: &(impl Store + ?Sized), offset: u64, len: u64) -> io::Result<()> {
    static ZEROS: [u8; 1 << 16] = [0; 1 << 16];
    (0..len).step_by(ZEROS.len()).try_for_each(|done| {
        store.write(offset + done, &ZEROS[..(len - done).min(ZEROS.len() as u64) as usize])
    })
}
