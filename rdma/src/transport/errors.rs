//! The errors that recur.

use std::fmt::Display;

use crate::{Error, ErrorKind};

#[cold]
pub(super) fn invalid(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidInput, message)
}

#[cold]
pub(super) fn timed_out(waiting_for: &str) -> Error {
    Error::new(ErrorKind::TimedOut, format!("timed out waiting for {waiting_for}"))
}

#[cold]
pub(super) fn closed(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::Closed, message)
}

#[cold]
pub(super) fn lost(cause: impl Display) -> Error {
    Error::new(ErrorKind::ConnectionLost, format!("the connection is lost: {cause}"))
}

/// `deed` completes "the peer ...".
#[cold]
pub(super) fn violation(deed: impl Display) -> Error {
    Error::new(ErrorKind::Protocol, format!("the peer {deed}, so its connection was ended"))
}
