//! Cross-memory attach: the kernel copies straight from a peer's memory into ours.

use std::io;

use smallvec::SmallVec;

use super::Span;
use super::span::Plain;

/// The most pieces that one slot names.
pub const MAX_PIECES: usize = 32;

/// A range of the sender's memory, which is good while its region's ticket stands.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct Piece {
    pub address: u64,
    pub len: u64,
    pub ticket: u64,
}

// SAFETY: three integers of one size.
unsafe impl Plain for Piece {}

/// Fills all of `into` from the pieces of a process. Yama and many sandboxes forbid it.
pub fn pull(process: libc::pid_t, pieces: &[Piece], into: &[Span<'_>]) -> io::Result<()> {
    let remote = pieces.iter().map(|piece| libc::iovec {
        iov_base: std::ptr::without_provenance_mut(piece.address as usize),
        iov_len: piece.len as usize,
    });
    let remote: SmallVec<[_; 4]> = remote.collect();
    let local = into.iter().map(|span| span.destination()).collect::<Result<SmallVec<[_; 4]>, _>>();
    let local = local.or(Err(io::ErrorKind::PermissionDenied))?;
    // SAFETY: the kernel writes only the local ranges, which are writable spans, and checks the rest.
    let copied = unsafe {
        let (locals, remotes) = (local.len() as _, remote.len() as _);
        libc::process_vm_readv(process, local.as_ptr(), locals, remote.as_ptr(), remotes, 0)
    };
    match usize::try_from(copied) {
        Ok(copied) if copied == into.iter().map(|span| span.len()).sum() => Ok(()),
        Ok(_) => Err(io::ErrorKind::UnexpectedEof.into()),
        Err(_) => Err(io::Error::last_os_error()),
    }
}
