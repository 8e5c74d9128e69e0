use std::io;
use std::pin::Pin;
use std::task::{Context, Poll};

use ::tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use ::tokio::net::ToSocketAddrs;

use super::super::errors::until_closed;
use super::super::stream::Reader;
use super::AsyncConnection;
use super::connection::try_flush;
use super::waiters::{Place, Topic};
use crate::Result;

/// An [`AsyncConnection`] as a stream of bytes, like `tokio::net::TcpStream`.
///
/// Shutting it down ends the writing half, and reading goes on. What was written before a drop is
/// still delivered, as the [`linger`](super::super::Settings::linger) setting describes.
#[derive(Debug)]
pub struct AsyncStream {
    connection: AsyncConnection,
    reader: Reader,
    readable: Place,
    writable: Place,
    flushed: Place,
}

impl From<AsyncConnection> for AsyncStream {
    fn from(connection: AsyncConnection) -> Self {
        let [readable, writable, flushed] =
            [Topic::Readable, Topic::Writable, Topic::Flushed].map(Place::new);
        Self { connection, reader: Reader::default(), readable, writable, flushed }
    }
}

impl AsyncStream {
    /// Connects with the default settings. For others, convert an [`AsyncConnection`].
    ///
    /// # Errors
    ///
    /// Fails as [`AsyncConnection::connect`] does.
    pub async fn connect(context: &crate::Context, to: impl ToSocketAddrs) -> Result<Self> {
        AsyncConnection::connect(context, to).await.map(Self::from)
    }

    /// The connection, for its addresses, its calls and its close.
    pub fn connection(&self) -> &AsyncConnection {
        &self.connection
    }
}

impl AsyncRead for AsyncStream {
    fn poll_read(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        into: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let Self { connection, reader, readable, .. } = self.get_mut();
        let read = connection.poll(readable, context, |peer| {
            let is_ready = into.remaining() == 0 || reader.fill(peer)?;
            Ok(is_ready.then(|| reader.drain(peer, into.remaining(), |it| into.put_slice(it))))
        });
        read.map(|read| Ok(until_closed(read).map(drop)?))
    }
}

impl AsyncWrite for AsyncStream {
    fn poll_write(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        let Self { connection, writable, .. } = self.get_mut();
        let written = connection.poll(writable, context, |peer| {
            peer.keep_pace()?;
            let (machine, verbs) = &mut peer.parts();
            Ok(Some(machine.write(bytes, verbs)?).filter(|&len| len > 0 || bytes.is_empty()))
        });
        written.map_err(io::Error::from)
    }

    fn poll_flush(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        let Self { connection, flushed, .. } = self.get_mut();
        connection.poll(flushed, context, try_flush).map_err(io::Error::from)
    }

    fn poll_shutdown(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.connection.finish()?;
        self.poll_flush(context)
    }
}

impl Drop for AsyncStream {
    fn drop(&mut self) {
        for place in [&mut self.readable, &mut self.writable, &mut self.flushed] {
            self.connection.leave(place);
        }
    }
}
