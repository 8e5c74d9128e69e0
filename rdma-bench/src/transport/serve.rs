//! The loops of the end that serves messages, streams and calls.

use std::io::{ErrorKind, Read, Write};

use anyhow::{Result, ensure};
use rdma::transport::{Connection, Stream};

use super::lead::LONGEST_COPIED;
use super::{Trial, in_time};
use crate::plan::Test;
use crate::stats::{Measurement, Ticks};
use crate::supervise::{Activity, Workload};

/// The most messages between two readings of the clock, when they are tiny.
const STRIDE: u32 = 1024;

/// Implements the rest of `Workload` for a loop that counts what is `done` and measures nothing.
macro_rules! unmetered {
    () => {
        fn progress(&self) -> (u64, u64) {
            (self.done, self.trial.limit())
        }

        fn take(&mut self) -> Measurement {
            Measurement::default()
        }

        fn activity(&self) -> Activity {
            Activity::Working
        }
    };
}
pub(super) use unmetered;

/// Echoes calls and the messages of `msg-lat`, and counts those of `msg-bw`.
pub struct Server<'a> {
    trial: Trial<'a>,
    connection: Connection,
    done: u64,
}

impl<'a> Server<'a> {
    pub(super) fn new(trial: Trial<'a>, connection: Connection) -> Self {
        Self { trial, connection, done: 0 }
    }

    /// Returns whether the peer has ended, or nothing if the stretch has.
    #[inline(always)]
    fn serve_one(&mut self, stretch: rdma::Deadline) -> Result<Option<bool>> {
        let Self { trial, connection, done } = self;
        let test = trial.options.plan.test;
        if matches!(test, Test::CallLat | Test::CallRate) {
            let Some(request) = in_time(connection.receive_request(stretch))? else {
                return Ok(None);
            };
            let Some(mut request) = request else { return Ok(Some(true)) };
            let body = request.take_message();
            connection.nonblocking().reply(&request, body)?;
        } else {
            match connection.receive(stretch) {
                Ok(Some(message)) if test == Test::MsgLat && trial.size > LONGEST_COPIED => {
                    trial.check(*done, &message)?;
                    connection.send(message, trial.patience)?;
                }
                Ok(Some(ref message)) => {
                    trial.check(*done, message)?;
                    if test == Test::MsgLat {
                        connection.send(message, trial.patience)?;
                    }
                }
                Ok(None) => return Ok(Some(true)),
                Err(error) => return in_time(Err(error)),
            }
        }
        *done += 1;
        Ok(Some(false))
    }
}

impl Workload for Server<'_> {
    fn advance(&mut self, until: Ticks) -> Result<bool> {
        let stretch = self.trial.deadline(until);
        while self.trial.clock.now() < until {
            for _ in 0..STRIDE.div_ceil(self.trial.size.div_ceil(64)) {
                match self.serve_one(stretch)? {
                    Some(false) => {}
                    None => return Ok(false),
                    Some(true) if self.trial.options.plan.test != Test::MsgBw => return Ok(true),
                    Some(true) => {
                        self.connection.send(&self.done.to_le_bytes(), self.trial.patience)?;
                        return Ok(true);
                    }
                }
            }
        }
        Ok(false)
    }

    unmetered!();
}

/// Reads what `stream-bw` writes, a size at a time.
pub struct Reader<'a> {
    trial: Trial<'a>,
    stream: Stream,
    bytes: Vec<u8>,
    filled: usize,
    done: u64,
}

impl<'a> Reader<'a> {
    pub(super) fn new(trial: Trial<'a>, connection: Connection) -> Self {
        Self {
            trial,
            stream: connection.into(),
            bytes: vec![0; trial.size as usize],
            filled: 0,
            done: 0,
        }
    }
}

impl Workload for Reader<'_> {
    fn advance(&mut self, until: Ticks) -> Result<bool> {
        self.stream.set_read_timeout(self.trial.deadline(until).remaining());
        while self.trial.clock.now() < until {
            match self.stream.read(&mut self.bytes[self.filled..]) {
                Err(error) if error.kind() == ErrorKind::TimedOut => break,
                Ok(0) => {
                    ensure!(self.filled == 0, "the stream ended in the middle of a write");
                    self.stream.write_all(&self.done.to_le_bytes())?;
                    return Ok(true);
                }
                read => self.filled += read?,
            }
            if self.filled == self.bytes.len() {
                self.trial.check(self.done, &self.bytes)?;
                (self.done, self.filled) = (self.done + 1, 0);
            }
        }
        Ok(false)
    }

    unmetered!();
}
