//! A stream's two halves, for two threads.
//!
//! Each makes progress for both under one lock, and sleeps without it. Whoever takes an event that
//! the other may be sleeping for wakes it.

use std::io::{self, BufRead, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;
use std::{fmt, thread};

use rustix::event::{EventfdFlags, eventfd};

use super::{Reader, Stream};
use crate::transport::endpoint::{readable, sleep_on};
use crate::transport::errors::until_closed;
use crate::transport::{Connection, Creator, Peer, lock};
use crate::{Error, Refused, Result};

const READER: usize = 0;
const WRITER: usize = 1;

struct Shared {
    state: Mutex<State>,
    /// The endpoint's.
    epoll: Arc<OwnedFd>,
    /// By half: what wakes it, and whether it waits for the lock, which a spinning half would keep.
    alarms: [OwnedFd; 2],
    wants_lock: [AtomicBool; 2],
    creator: Creator,
}

struct State {
    connection: Connection,
    is_asleep: [bool; 2],
}

impl Shared {
    fn lock(&self, half: usize) -> MutexGuard<'_, State> {
        if self.wants_lock[1 - half].load(Ordering::Relaxed) {
            thread::yield_now();
        }
        self.wants_lock[half].store(true, Ordering::Relaxed);
        let state = lock(&self.state);
        self.wants_lock[half].store(false, Ordering::Relaxed);
        state
    }

    /// Uses the connection, and wakes the other half if that has changed anything for it. `action`
    /// also says whether it has taken an event.
    fn with<T>(&self, half: usize, action: impl FnOnce(&mut State) -> (T, bool)) -> T {
        let mut state = self.lock(half);
        state.is_asleep[half] = false;
        let timer = state.connection.endpoint.next_deadline();
        let (value, took_event) = action(&mut state);
        let endpoint = &mut state.connection.endpoint;
        let has_changed =
            endpoint.next_ready().is_some() || took_event || endpoint.next_deadline() != timer;
        if has_changed && std::mem::take(&mut state.is_asleep[1 - half]) {
            let _already_ringing = rustix::io::write(&self.alarms[1 - half], &1u64.to_ne_bytes());
        }
        value
    }

    fn wait<T>(
        &self,
        half: usize,
        timeout: Option<Duration>,
        waiting_for: &str,
        mut attempt: impl FnMut(&mut Peer<'_>) -> Result<Option<T>>,
    ) -> Result<T> {
        let mut pacer = self.lock(half).connection.endpoint.pacer(timeout);
        loop {
            let mut alarm = None;
            let mut turn = |state: &mut State, took_event: &mut bool| {
                let connection = &mut state.connection;
                if let Some(value) = attempt(&mut connection.nonblocking())? {
                    return Ok(Some(value));
                }
                *took_event = connection.progress()?;
                let value = attempt(&mut connection.nonblocking())?;
                if value.is_none() && pacer.should_sleep(*took_event, waiting_for)? {
                    state.is_asleep[half] = connection.endpoint.arm_device()?;
                    *took_event = !state.is_asleep[half];
                    let deadline = pacer.deadline.earliest(connection.endpoint.next_deadline());
                    alarm = state.is_asleep[half].then_some(deadline);
                }
                Ok::<_, Error>(value)
            };
            let outcome = self.with(half, |state| {
                let mut took_event = false;
                (turn(state, &mut took_event), took_event)
            });
            if let Some(value) = outcome? {
                return Ok(value);
            }
            if let Some(deadline) = alarm {
                let fds = [self.epoll.as_fd(), self.alarms[half].as_fd()];
                sleep_on(&mut fds.map(readable), deadline)?;
                let _none_rang = rustix::io::read(&self.alarms[half], &mut [0; 8]);
                self.lock(half).connection.endpoint.tick = None;
            }
        }
    }

    fn peer<T>(&self, half: usize, action: impl FnOnce(&mut Peer<'_>) -> T) -> T {
        self.with(half, |state| (action(&mut state.connection.nonblocking()), false))
    }
}

/// The reading half of a [`Stream`]. The connection closes when both halves are dropped.
pub struct ReadHalf {
    shared: Arc<Shared>,
    reader: Reader,
    timeout: Option<Duration>,
}

/// The writing half of a [`Stream`]. Dropping it ends the writing, as [`shutdown`](Self::shutdown)
/// does, but without waiting.
pub struct WriteHalf {
    shared: Arc<Shared>,
    timeout: Option<Duration>,
}

impl Stream {
    /// Splits it for a reader and a writer thread, neither of which holds the other up. Each keeps
    /// its time-out.
    ///
    /// # Errors
    ///
    /// `OutOfResources`, with the stream, if the process has no two descriptors left.
    pub fn split(self) -> Result<(ReadHalf, WriteHalf), Refused<Self>> {
        let alarm = || eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK);
        let alarms = match alarm().and_then(|first| Ok([first, alarm()?])) {
            Ok(alarms) => alarms,
            Err(errno) => return Err(Refused::new(Error::os("split a stream", errno), self)),
        };
        let Self { connection, reader, read_timeout, write_timeout } = self;
        let shared = Arc::new(Shared {
            epoll: connection.endpoint.common.epoll.clone(),
            state: Mutex::new(State { connection, is_asleep: [false; 2] }),
            alarms,
            wants_lock: Default::default(),
            creator: Creator::current(),
        });
        let read = ReadHalf { shared: shared.clone(), reader, timeout: read_timeout };
        Ok((read, WriteHalf { shared, timeout: write_timeout }))
    }
}

impl ReadHalf {
    /// How long a read may wait before it fails with `TimedOut`.
    pub fn set_read_timeout(&mut self, timeout: Option<Duration>) {
        self.timeout = timeout;
    }
}

impl BufRead for ReadHalf {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        let Self { shared, reader, timeout } = self;
        if reader.unread().is_empty() {
            let filled = |peer: &mut Peer<'_>| Ok(reader.fill(peer)?.then_some(()));
            until_closed(shared.wait(READER, *timeout, "bytes to read", filled))?;
        }
        Ok(reader.unread())
    }

    fn consume(&mut self, len: usize) {
        self.reader.consume(len);
    }
}

impl Read for ReadHalf {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        if into.is_empty() || self.fill_buf()?.is_empty() {
            return Ok(0);
        }
        Ok(self.shared.peer(READER, |peer| self.reader.copy(peer, into)))
    }
}

impl WriteHalf {
    /// How long a write or a shutdown may wait.
    pub fn set_write_timeout(&mut self, timeout: Option<Duration>) {
        self.timeout = timeout;
    }

    /// Ends the writing. Reading goes on.
    ///
    /// # Errors
    ///
    /// `TimedOut`, or `ConnectionReset` if the connection is lost.
    pub fn shutdown(&mut self) -> io::Result<()> {
        self.shared.peer(WRITER, |peer| peer.finish())?;
        self.flush()
    }
}

impl Write for WriteHalf {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        Ok(self
            .shared
            .wait(WRITER, self.timeout, "room to write", |peer| super::write(peer, bytes))?)
    }

    fn flush(&mut self) -> io::Result<()> {
        let flushed = |peer: &mut Peer<'_>| Ok(peer.is_flushed()?.then_some(()));
        Ok(self.shared.wait(WRITER, self.timeout, "the peer to take what is queued", flushed)?)
    }
}

impl Drop for WriteHalf {
    fn drop(&mut self) {
        if self.shared.creator.is_another() {
            return;
        }
        // After a panic, the peer must not take what it has for all that there was.
        self.shared.peer(WRITER, |peer| match thread::panicking() {
            true => peer.abort(),
            false => drop(peer.finish()),
        });
    }
}

impl fmt::Debug for ReadHalf {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ReadHalf").finish_non_exhaustive()
    }
}

impl fmt::Debug for WriteHalf {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("WriteHalf").finish_non_exhaustive()
    }
}
