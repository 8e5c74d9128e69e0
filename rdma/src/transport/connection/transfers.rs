//! A blocking connection's transfers.

use super::super::{Transfer, TransferId};
use super::Connection;
use crate::{Deadline, ErrorKind, Result};

impl Connection {
    /// Runs a transfer, and returns once all of it has landed. The peer's program takes no part.
    ///
    /// # Errors
    ///
    /// Those of [`start_transfer`](Self::start_transfer), and `ConnectionLost`. After `TimedOut` up
    /// to 5 MiB may still land: to reuse the memory, start the transfer and
    /// [stop](Self::stop_transfer) it instead.
    pub fn transfer(&mut self, transfer: Transfer, deadline: impl Into<Deadline>) -> Result<()> {
        self.transfer_with_progress(transfer, deadline, |_| {})
    }

    /// Like [`transfer`](Self::transfer), and calls `report` with the bytes moved as they grow.
    ///
    /// # Errors
    ///
    /// Those of `transfer`.
    pub fn transfer_with_progress(
        &mut self,
        transfer: Transfer,
        deadline: impl Into<Deadline>,
        mut report: impl FnMut(u64),
    ) -> Result<()> {
        let (mut pacer, mut reported) = (self.endpoint.pacer(deadline), 0);
        let (notifies, id) = (transfer.has_notice(), self.start_transfer(transfer)?);
        let landed = self.wait_on(&mut pacer, "a transfer", |peer| {
            if let Some(moved) = peer.transferred(id).filter(|&moved| moved != reported) {
                reported = moved;
                report(moved);
            }
            Ok(peer.try_finish_transfer(id)?.then_some(()))
        });
        landed.inspect_err(|_| self.nonblocking().cancel_transfer(id))?;
        if notifies { self.flush_taken(&mut pacer) } else { Ok(()) }
    }

    /// Starts a transfer, which goes on during later calls. Its progress is
    /// [`Peer::transferred`](super::Peer::transferred).
    ///
    /// # Errors
    ///
    /// Before anything is moved: `InvalidInput` if a block lies outside either region;
    /// `PermissionDenied` if the memory was not exported for this to this connection; `WrongDomain`
    /// if the local region is not registered in its domain; `Closed` or `ConnectionLost`.
    pub fn start_transfer(&mut self, transfer: Transfer) -> Result<TransferId> {
        self.nonblocking().start_transfer(transfer)
    }

    /// Waits until all of a transfer that was started has landed. Its notice may then still be
    /// queued, as after [`enqueue`](Self::enqueue).
    ///
    /// # Errors
    ///
    /// `TimedOut`, and then the transfer goes on; `ConnectionLost` or `Closed`; `InvalidInput` if
    /// its outcome was already taken.
    pub fn finish_transfer(&mut self, id: TransferId, deadline: impl Into<Deadline>) -> Result<()> {
        self.wait(deadline, "a transfer", |peer| Ok(peer.try_finish_transfer(id)?.then_some(())))
    }

    /// Cancels a transfer, and returns once no more of its bytes can land.
    ///
    /// # Errors
    ///
    /// `TimedOut`, and then this can be called again; `ConnectionLost`, after which nothing lands
    /// here, but WRITEs that are in the network may still land at the peer.
    pub fn stop_transfer(&mut self, id: TransferId, deadline: impl Into<Deadline>) -> Result<()> {
        self.nonblocking().stop_transfer(id);
        match self.finish_transfer(id, deadline) {
            Err(error) if error.kind() == ErrorKind::Cancelled => Ok(()),
            outcome => outcome,
        }
    }
}
