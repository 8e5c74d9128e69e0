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
//! | read and write a peer's memory | [`Export`], [`Plan`], [`Transfer`], [`Stripe`] |
//!
//! There are no hidden threads. A connection does its work inside the calls that are made on it, so
//! an end that makes none soon holds the other back.

#![forbid(unsafe_code)]

mod adapter;
mod buffers;
mod calls;
mod channel;
mod connection;
mod credit;
mod endpoint;
mod errors;
mod inbox;
mod joining;
mod listener;
mod message;
mod outbox;
mod peer;
mod settings;
mod stream;
#[cfg(feature = "tokio")]
mod tokio;
mod transfer;
mod waiting;
mod wire;

#[cfg(feature = "tokio")]
pub use self::tokio::{AsyncConnection, AsyncEndpoint, AsyncListener, AsyncStream};
pub use calls::{CallId, Request};
pub use connection::{Connection, Offer};
pub use endpoint::{Endpoint, Event};
pub use listener::{Incoming, Listener};
pub use message::{Body, Message};
pub use peer::{Peer, PeerId};
pub use settings::Settings;
pub use stream::Stream;
pub use transfer::{Block, Descriptor, Export, Plan, Stripe, Transfer, TransferId};
