mod calls;
mod making;

use std::net::SocketAddr;
use std::{fmt, thread};

pub use self::making::Offer;
use super::waiting::Pacer;
use super::{Body, Endpoint, Message, Peer, PeerId, Transfer};
use crate::{Buffer, Deadline, ErrorKind, ProtectionDomain, Result};

/// One connection, with blocking calls. It can move to another thread.
///
/// A call that times out has done nothing, unless it says otherwise, and the connection goes on.
/// Dropping it [closes](Self::close) it, within the [`linger`](super::Settings::linger) time.
pub struct Connection {
    pub(super) endpoint: Box<Endpoint>,
    pub(super) id: PeerId,
}

/// Turns the error of an orderly end into `None`.
#[inline]
pub(super) fn until_closed<T>(outcome: Result<T>) -> Result<Option<T>> {
    match outcome {
        Err(error) if error.kind() == ErrorKind::Closed => Ok(None),
        outcome => outcome.map(Some),
    }
}

impl Connection {
    #[inline(always)]
    pub(super) fn wait<T>(
        &mut self,
        deadline: impl Into<Deadline>,
        waiting_for: &str,
        attempt: impl FnMut(&mut Peer<'_>) -> Result<Option<T>>,
    ) -> Result<T> {
        self.wait_on(&mut self.endpoint.pacer(deadline), waiting_for, attempt)
    }

    #[inline(always)]
    pub(super) fn wait_on<T>(
        &mut self,
        pacer: &mut Pacer<impl Into<Deadline>>,
        waiting_for: &str,
        mut attempt: impl FnMut(&mut Peer<'_>) -> Result<Option<T>>,
    ) -> Result<T> {
        let id = self.id;
        self.endpoint
            .wait_until(pacer, waiting_for, |endpoint| attempt(&mut Peer::new(endpoint, id)))
    }

    /// Sends a message, and returns once the adapter has it, so it arrives whatever this thread does
    /// next. It waits while the peer is behind, and for more than 8 KiB until the peer makes a call.
    ///
    /// # Errors
    ///
    /// Fails if the message is too long for the peer, or the connection is closed or lost. At the
    /// deadline it fails with [`TimedOut`](ErrorKind) if the message was not taken. One that was
    /// taken stays queued, as after [`enqueue`](Self::enqueue), and that is no error.
    #[inline(always)]
    pub fn send<'a>(
        &mut self,
        message: impl Into<Body<'a>>,
        deadline: impl Into<Deadline>,
    ) -> Result<()> {
        let mut pacer = self.endpoint.pacer(deadline);
        self.wait_on(&mut pacer, "room to send", |peer| Ok(peer.can_send()?.then_some(())))?;
        let mut peer = self.nonblocking();
        let (channel, common) = peer.parts();
        channel.end_burst();
        channel.send(message.into(), common)?;
        self.flush_taken(&mut pacer)
    }

    /// Flushes something that cannot be taken back, so that a time-out is not its failure.
    #[inline(always)]
    pub(super) fn flush_taken(&mut self, pacer: &mut Pacer<impl Into<Deadline>>) -> Result<()> {
        match self.flush_on(pacer) {
            Err(error) if error.kind() == ErrorKind::TimedOut => Ok(()),
            flushed => flushed,
        }
    }

    /// Sends a message, or queues it if the sender is ahead, so that small ones share a packet and
    /// large ones overlap. What is queued goes out during later calls: [`flush`](Self::flush)
    /// before you turn to something else.
    ///
    /// # Errors
    ///
    /// Fails as [`send`](Self::send) does.
    #[inline(always)]
    pub fn enqueue<'a>(
        &mut self,
        message: impl Into<Body<'a>>,
        deadline: impl Into<Deadline>,
    ) -> Result<()> {
        self.nonblocking().keep_pace()?;
        self.wait(deadline, "room to send", |peer| Ok(peer.can_send()?.then_some(())))?;
        let mut peer = self.nonblocking();
        let (channel, common) = peer.parts();
        Ok(channel.send(message.into(), common)?)
    }

    /// Waits until the adapter has all that is queued.
    ///
    /// # Errors
    ///
    /// Fails at the deadline, or if the connection is lost.
    pub fn flush(&mut self, deadline: impl Into<Deadline>) -> Result<()> {
        self.flush_on(&mut self.endpoint.pacer(deadline))
    }

    #[inline(always)]
    fn flush_on(&mut self, pacer: &mut Pacer<impl Into<Deadline>>) -> Result<()> {
        self.wait_on(pacer, "the peer to take what is queued", |peer| {
            Ok(peer.is_flushed()?.then_some(()))
        })
    }

    /// Waits for the next message. `None` means that the peer has finished or closed.
    ///
    /// # Errors
    ///
    /// Fails at the deadline, and after the last message that arrived on a connection that was lost.
    #[inline(always)]
    pub fn receive(&mut self, deadline: impl Into<Deadline>) -> Result<Option<Message>> {
        until_closed(self.wait(deadline, "a message", |peer| peer.try_receive()))
    }

    /// Tells the peer that no more messages follow, and flushes. Its messages, and calls, go on.
    ///
    /// # Errors
    ///
    /// Fails as [`flush`](Self::flush) does.
    pub fn finish(&mut self, deadline: impl Into<Deadline>) -> Result<()> {
        self.nonblocking().finish()?;
        self.flush(deadline)
    }

    /// Runs a transfer, and returns once all of it has landed. The peer's program takes no part.
    ///
    /// # Errors
    ///
    /// Fails as [`Peer::start_transfer`] does, and if the connection is lost. At the deadline the
    /// transfer is cancelled, though what the adapter has still lands.
    pub fn transfer(&mut self, transfer: Transfer, deadline: impl Into<Deadline>) -> Result<()> {
        self.transfer_with_progress(transfer, deadline, |_| {})
    }

    /// Like [`transfer`](Self::transfer), and calls `report` with the bytes moved as they grow.
    ///
    /// # Errors
    ///
    /// Fails as `transfer` does.
    pub fn transfer_with_progress(
        &mut self,
        transfer: Transfer,
        deadline: impl Into<Deadline>,
        mut report: impl FnMut(u64),
    ) -> Result<()> {
        let (mut pacer, mut reported) = (self.endpoint.pacer(deadline), 0);
        let notifies = transfer.notice().is_some();
        let id = self.nonblocking().start_transfer(transfer)?;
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

    /// Closes in good order, and returns once the peer's adapter has all that was sent.
    ///
    /// # Errors
    ///
    /// Fails at the deadline, if the connection is lost first, or if the peer closed with messages
    /// unread.
    pub fn close(mut self, deadline: impl Into<Deadline>) -> Result<()> {
        self.close_in_place(deadline.into())
    }

    fn close_in_place(&mut self, deadline: Deadline) -> Result<()> {
        self.nonblocking().start_close(deadline);
        self.wait(Deadline::NEVER, "the close", |peer| Ok(peer.is_closed()?.then_some(())))
    }

    /// The operations that do not block. Call [`progress`](Self::progress) between them.
    #[inline]
    pub fn nonblocking(&mut self) -> Peer<'_> {
        Peer::new(&mut self.endpoint, self.id)
    }

    /// Does what [`Endpoint::progress`] does.
    ///
    /// # Errors
    ///
    /// Fails if the device does.
    #[inline]
    pub fn progress(&mut self) -> Result<bool> {
        self.endpoint.progress()
    }

    /// Does what [`Endpoint::buffer`] does.
    ///
    /// # Errors
    ///
    /// Fails as that does.
    pub fn buffer(&mut self, len: usize) -> Result<Buffer> {
        self.nonblocking().buffer(len)
    }

    /// Where to register memory for this connection, and to export it to its peer.
    pub fn domain(&self) -> &ProtectionDomain {
        self.endpoint.domain_of(self.id)
    }

    /// This end's address, unless the connection was made from an offer.
    pub fn local_addr(&self) -> Option<SocketAddr> {
        self.endpoint.channel(self.id).addresses.map(|(local, _)| local)
    }

    /// The peer's address, unless the connection was made from an offer.
    pub fn peer_addr(&self) -> Option<SocketAddr> {
        self.endpoint.channel(self.id).addresses.map(|(_, peer)| peer)
    }

    /// A random number that both ends know the connection by, and that outlasts a reconnect.
    pub fn session(&self) -> u64 {
        self.endpoint.channel(self.id).session.id
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        // After a panic, the peer must not take what it has for all that there was.
        if !thread::panicking() {
            let _nobody_to_tell = self.close_in_place(self.endpoint.common.settings.linger.into());
        }
    }
}

impl fmt::Debug for Connection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Connection")
            .field("local", &self.local_addr())
            .field("peer", &self.peer_addr())
            .finish_non_exhaustive()
    }
}
