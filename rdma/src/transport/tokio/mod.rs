//! The transport on tokio. A task of the runtime makes the progress, so connections work while
//! their owners are busy elsewhere.

mod connection;
mod driver;
mod endpoint;
mod sharing;
mod stream;
mod stripe;
mod transfer;
mod waiters;

pub use connection::AsyncConnection;
pub use endpoint::{AsyncEndpoint, AsyncListener};
pub use stream::AsyncStream;
pub use stripe::AsyncStripe;
pub use transfer::AsyncTransfer;
