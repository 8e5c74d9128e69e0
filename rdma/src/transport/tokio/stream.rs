use std::io;
use std::pin::Pin;
use std::task::{Context, Poll};

use ::tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use ::tokio::net::ToSocketAddrs;

use super::super::connection::until_closed;
use super::super::stream::Reader;
use super::AsyncConnection;
use crate::Result;

/// An [`AsyncConnection`] as a stream of bytes, like `tokio::net::TcpStream`.
///
/// Shutting it down ends the writing half, and reading goes on.
#[derive(Debug)]
pub struct AsyncStream {
    connection: AsyncConnection,
    reader: Reader,
}

impl From<AsyncConnection> for AsyncStream {
    fn from(connection: AsyncConnection) -> Self {
        Self { connection, reader: Reader::default() }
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
        let Self { connection, reader } = self.get_mut();
        let read = connection.poll(context, |peer| {
            let is_ready = into.remaining() == 0 || reader.fill(peer)?;
            reader.drain(peer, into.remaining(), |bytes| into.put_slice(bytes));
            Ok(is_ready.then_some(()))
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
        let written = self.connection.poll(context, |peer| {
            peer.keep_pace()?;
            let (channel, common) = peer.parts();
            Ok(Some(channel.send_chunks(bytes, common)?).filter(|&len| len > 0 || bytes.is_empty()))
        });
        written.map_err(io::Error::from)
    }

    fn poll_flush(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        let flushed = self.connection.poll(context, |peer| {
            let (channel, common) = peer.parts();
            channel.catch_up(common);
            Ok(peer.is_flushed()?.then_some(()))
        });
        flushed.map_err(io::Error::from)
    }

    fn poll_shutdown(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.connection.finish()?;
        self.poll_flush(context)
    }
}
