//! The transport on tokio. A task of the runtime makes the progress, so connections work while
//! their owners are busy elsewhere.

#[cfg(feature = "axum")]
mod axum;
mod connection;
mod driver;
mod endpoint;
mod incoming;
mod sharing;
mod stream;
mod stripe;
#[cfg(feature = "tonic")]
mod tonic;
mod transfer;
mod waiters;
mod watch;

pub use connection::AsyncConnection;
pub use endpoint::{AsyncEndpoint, AsyncListener};
pub use incoming::AsyncIncoming;
pub use stream::AsyncStream;
pub use stripe::AsyncStripe;
pub use transfer::AsyncTransfer;
