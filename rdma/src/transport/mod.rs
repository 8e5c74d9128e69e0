//! Connect to an address and move data: messages, byte streams, calls and bulk transfers.
//!
//! ```
//! use std::time::Duration;
//! use rdma::transport::{Connection, Listener};
//!
//! # fn main() -> rdma::Result<()> {
//! let patience = Duration::from_secs(30);
//! let context = rdma::Context::open("soft")?;
//! let mut listener = Listener::bind(&context, "127.0.0.1:0")?;
//! let address = listener.local_addr();
//!
//! let client = std::thread::spawn(move || {
//!     let mut connection = Connection::connect(&context, address, patience)?;
//!     connection.send("hello", patience)?;
//!     connection.close(patience)
//! });
//!
//! let mut connection = listener.accept(patience)?;
//! while let Some(message) = connection.receive(patience)? {
//!     assert_eq!(&message[..], b"hello");
//! }
//! # drop(connection); client.join().unwrap() }
//! ```
//!
//! | To | Start at |
//! |---|---|
//! | use one connection from one thread | [`Connection`], [`Listener`], [`Settings`] |
//! | run code that was written for TCP | [`Stream`] |
//! | serve many connections, or join an event loop | [`Endpoint`], [`Peer`] |
//! | use tokio | `AsyncConnection`, `AsyncListener`, `AsyncStream`, `AsyncEndpoint` |
//! | read and write a peer's memory | [`Export`], [`Plan`], [`Transfer`], [`Stripe`], `AsyncStripe` |
//! | watch it | [`Statistics`], and the feature `tracing` |
//!
//! A connection does its work inside the calls that are made on it, so an end that makes none soon
//! holds the other back. The only hidden thread finishes closes that outlast a drop.

#![forbid(unsafe_code)]

mod adapter;
mod buffers;
mod channel;
mod connection;
mod endpoint;
mod errors;
mod lane;
mod listener;
mod machine;
mod message;
mod settings;
mod statistics;
mod stream;
#[cfg(feature = "tokio")]
mod tokio;
mod trace;
mod transfer;
mod wire;

use std::hash::{BuildHasher, RandomState};
use std::sync::{Mutex, MutexGuard, PoisonError};

#[cfg(feature = "tokio")]
pub use self::tokio::{
    AsyncConnection, AsyncEndpoint, AsyncIncoming, AsyncListener, AsyncStream, AsyncStripe,
    AsyncTransfer,
};
pub use connection::{Connection, Offer};
pub use endpoint::{Endpoint, Event, Peer, PeerId};
pub use listener::{Incoming, Listener};
pub use machine::{CallId, Request, TransferId};
pub use message::{Body, Message};
pub use settings::Settings;
pub use statistics::Statistics;
pub use stream::{ReadHalf, Stream, WriteHalf};
pub use transfer::{Block, Descriptor, Export, Plan, Stripe, Transfer};

/// A number that nobody can guess: `std` seeds its hashers from the system.
fn random() -> u64 {
    RandomState::new().hash_one(())
}

/// The process that made something. A forked child shares that one's descriptors and queue pairs,
/// and has copies of locks that its other threads held, so it leaves alone what it inherits.
#[derive(Clone, Copy, Debug)]
struct Creator(u32);

impl Creator {
    fn current() -> Self {
        Self(std::process::id())
    }

    fn is_another(self) -> bool {
        self.0 != std::process::id()
    }
}

/// A panic of the program's under one of these locks leaves nothing half done.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
