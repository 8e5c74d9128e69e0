//! Cuts a transfer into the shares that a stripe's rails take.

use std::collections::VecDeque;
use std::ops::Range;

use super::{Part, Transfer};
use crate::{Error, ErrorKind, Loss, Result};

/// A rail takes work in shares of up to so many bytes and requests, and holds so many at once.
const SHARE_LEN: usize = 2 << 20;
const SHARE_REQUESTS: usize = 64;
pub const SHARES_PER_RAIL: usize = 3;

/// Some pieces of one part of a transfer.
pub struct Share {
    part: usize,
    pieces: Range<usize>,
}

/// What no rail has of a transfer.
pub struct Shares {
    parts: Vec<Part>,
    is_ordered: bool,
    waiting: VecDeque<Share>,
}

impl Shares {
    /// Also gives the notice, which is the caller's to send.
    pub fn of(transfer: Transfer) -> Result<(Self, Option<Vec<u8>>)> {
        transfer.check()?;
        let Transfer { parts, notice, is_ordered } = transfer;
        let whole = |(part, it): (usize, &Part)| Share { part, pieces: it.pieces.clone() };
        let waiting = parts.iter().enumerate().map(whole).collect();
        Ok((Self { parts, is_ordered, waiting }, notice))
    }

    pub fn is_empty(&self) -> bool {
        self.waiting.is_empty()
    }

    /// Has the next share started as a transfer of its own. If that fails, it stays here.
    pub fn start_next<T>(
        &mut self,
        start: impl FnOnce(Transfer) -> Result<T>,
    ) -> Result<Option<(T, Share)>> {
        let Some(Share { part, pieces: rest }) = self.waiting.front_mut() else { return Ok(None) };
        let (part, mut len) = (*part, 0);
        let next = self.parts[part].plan.pieces()[rest.clone()].iter().take(SHARE_REQUESTS);
        let fitting = next.take_while(|piece| {
            len += piece.len;
            len <= SHARE_LEN
        });
        let pieces = rest.start..rest.start + fitting.count();
        let parts = vec![Part { pieces: pieces.clone(), ..self.parts[part].clone() }];
        let started = start(Transfer { parts, notice: None, is_ordered: self.is_ordered })?;
        rest.start = pieces.end;
        if rest.start == rest.end {
            self.waiting.pop_front();
        }
        Ok(Some((started, Share { part, pieces })))
    }

    /// Takes back a share that its rail did not confirm.
    pub fn put_back(&mut self, share: Share) {
        self.waiting.push_front(share);
    }
}

/// A label of 20 bits, other than 0, that differs for each rail, so that they take different routes.
pub fn flow_label(seed: u64, rail: usize) -> u32 {
    1 + ((seed % 0xf_0000 + rail as u64) % 0xf_ffff) as u32
}

/// Whether the transfer is at fault, and would fare no better on another rail.
pub fn is_fault_of_transfer(error: &Error) -> bool {
    use ErrorKind::*;
    matches!(error.kind(), InvalidInput | PermissionDenied | WrongDomain | Unsupported(_))
        || error.loss() == Some(Loss::AccessRefused)
}

pub fn no_rail_left(last: &Error) -> Error {
    let message = format!("no rail is left; of the last: {last}");
    match last.loss() {
        Some(loss) => Error::lost(loss, message),
        None => Error::new(last.kind(), message),
    }
}
