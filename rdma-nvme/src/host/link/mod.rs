//! One connection to a target: capsules out, responses in, and each command's memory open to the
//! target only in between.

use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};

use rdma::{
    Access, Buffer, BufferPool, Completion, CompletionQueue, Deadline, ErrorKind, MemoryWindow,
    OpaqueSlice, Operation, QueuePair, QueuePairBuilder, Rc, Request, cm,
};

use super::domain::Domain;
use super::settings::MAX_DEPTH;
use crate::error::require;
use crate::wake::{Bell, sleep};
use crate::wire::{Command, Direction, QueueRequest, Rejection, Response, Sgl};
use crate::{Error, Result};

/// Beyond this, copying the data costs more than the target's READ.
pub(super) const MAX_IN_CAPSULE: usize = 8192;
/// A bind, a SEND and an invalidate.
const REQUESTS_PER_COMMAND: u32 = 3;

/// How long a blocking step may take, and what cuts it short.
#[derive(Clone, Copy)]
pub(super) struct Patience<'a> {
    pub(super) deadline: Deadline,
    pub(super) interrupt: &'a Bell,
}

impl Patience<'_> {
    pub(super) fn check(self, waiting_for: &'static str) -> Result<()> {
        require!(!self.interrupt.has_rung(), Disconnected, "the wait was interrupted");
        if self.deadline.has_passed() { Err(Error::TimedOut(waiting_for)) } else { Ok(()) }
    }
}

#[derive(Default)]
struct Slot {
    /// Made at first use.
    window: Option<MemoryWindow>,
    /// Counts in the identifier's upper bits, so that a stale response is noticed.
    uses: u16,
    state: State,
}

#[derive(Clone, Copy, Default)]
enum State {
    #[default]
    Idle,
    Sent {
        id: u16,
        window_key: Option<u32>,
    },
    /// Answered, and waiting for our own invalidate.
    Closing(Response),
}

pub(super) struct Link {
    pair: QueuePair,
    connection: cm::Connection,
    completions: CompletionQueue,
    capsules: BufferPool,
    /// Filled in, and not yet given to the queue pair.
    outbox: Vec<Buffer>,
    slots: Vec<Slot>,
    uses_windows: bool,
}

impl Link {
    /// `in_capsule` is the most data that the target takes behind a command.
    pub(super) fn dial(
        domain: &Domain,
        to: &[SocketAddr],
        (request, in_capsule): (QueueRequest, usize),
        patience: Patience<'_>,
    ) -> Result<Self> {
        let (uses_windows, domain) = (domain.uses_windows, &domain.protection);
        let (context, size) = (domain.context(), u32::from(request.size));
        let completions = context.completion_queue((REQUESTS_PER_COMMAND + 1) * size)?;
        let builder = QueuePairBuilder::<Rc>::new()
            .send_depth(REQUESTS_PER_COMMAND * size)
            .receive_depth(size)
            .memory_windows(uses_windows)
            .initiator_depth(0);
        let mut pair = builder.build(domain, &completions)?.init()?;
        let responses = domain.region().allocate(size as usize * Response::LEN)?;
        for buffer in responses.into_buffers(Response::LEN)? {
            pair.post_receive(buffer, 0)?;
        }
        let capsule_len = Command::LEN + in_capsule.min(MAX_IN_CAPSULE);
        let capsules = domain.region().pool(size as usize, capsule_len, 64)?;

        let connector = cm::Connector::new().private_data(&request.to_bytes());
        let mut handshake = connector.start_connect(pair, to)?;
        let (pair, connection) = loop {
            if let Some(established) = handshake.progress().map_err(explain_rejection)? {
                break established;
            }
            patience.check("the target to accept the connection")?;
            sleep([handshake.as_fd(), patience.interrupt.as_fd()], patience.deadline)?;
        };
        let slots = (1..size).map(|_| Slot::default()).collect();
        Ok(Self {
            pair,
            connection,
            completions,
            capsules,
            outbox: Vec::new(),
            slots,
            uses_windows,
        })
    }

    /// The number of slots, each for one command in flight.
    pub(super) fn depth(&self) -> usize {
        self.slots.len()
    }

    pub(super) fn peer(&self) -> SocketAddr {
        self.connection.peer_addr()
    }

    /// Room for the next command's capsule, unless completions must be polled first.
    pub(super) fn reserve(&self) -> Option<Buffer> {
        // Every slot keeps room for its invalidate.
        let needed = self.slots.len() + self.outbox.len() + 2;
        (self.pair.send_room() >= needed).then(|| self.capsules.take())?
    }

    /// Readies a command in an idle slot, for [`submit`](Self::submit). After
    /// [`InvalidInput`](Error::InvalidInput) the link is as it was.
    pub(super) fn stage(
        &mut self,
        (slot, mut capsule): (usize, Buffer),
        command: Command,
        data: Option<&OpaqueSlice>,
    ) -> Result<()> {
        let unusable = |error: &rdma::Error| {
            let advice = "take the memory from this controller's `region()`";
            Error::InvalidInput(format!("{error}; {advice}"))
        };
        let (mut len, mut window_key) = (Command::LEN, None);
        let command = match data {
            None => command,
            Some(data)
                if command.direction() == Direction::ToTarget
                    && Command::LEN + data.len() <= capsule.len()
                    && data.read(0, &mut capsule[Command::LEN..][..data.len()]).is_ok() =>
            {
                len += data.len();
                command.with_sgl(Sgl::InCapsule { offset: 0, len: data.len() as u32 })
            }
            Some(data) if self.uses_windows => {
                let access = match command.direction() {
                    Direction::ToTarget => Access::READ,
                    Direction::ToHost => Access::WRITE,
                };
                let window = match &mut self.slots[slot].window {
                    Some(window) => window,
                    absent => absent.insert(self.pair.domain().memory_window()?),
                };
                let (remote, _) = self.pair.bind(window, data, access, 0).map_err(|error| {
                    match error.kind() {
                        ErrorKind::WrongDomain | ErrorKind::InvalidInput => unusable(error.error()),
                        _ => error.into(),
                    }
                })?;
                window_key = Some(remote.key());
                command.with_sgl(Sgl::Keyed { remote, invalidate: true })
            }
            Some(data) => {
                let remote =
                    data.remote_in(self.pair.domain()).map_err(|error| unusable(&error))?;
                command.with_sgl(Sgl::Keyed { remote, invalidate: false })
            }
        };
        let entry = &mut self.slots[slot];
        // Five bits, because some targets take 0xFFFF for "none".
        entry.uses = (entry.uses + 1) % 32;
        let id = entry.uses * (MAX_DEPTH + 1) + slot as u16;
        entry.state = State::Sent { id, window_key };
        capsule.truncate(len);
        capsule[..Command::LEN].copy_from_slice(command.with_id(id).as_bytes());
        self.outbox.push(capsule);
        Ok(())
    }

    /// Sends what is staged, with one doorbell.
    pub(super) fn submit(&mut self) -> Result<()> {
        if self.outbox.is_empty() {
            return Ok(());
        }
        for capsule in self.outbox.drain(..) {
            self.pair.stage(Request::send(capsule).unsignaled())?;
        }
        Ok(self.pair.flush(0)?)
    }

    /// The next command to end. The target can no longer reach its memory through a window.
    pub(super) fn poll(&mut self) -> Result<Option<(usize, Response)>> {
        while let Some(completion) = self.completions.try_next()? {
            completion.result()?;
            let slot = completion.tag() as usize;
            let ended = match (completion.operation(), self.slots[slot].state) {
                (Operation::Receive, _) => self.receive(completion)?,
                (Operation::Invalidate, State::Closing(response)) => Some((slot, response)),
                _ => None,
            };
            if let Some((slot, _)) = ended {
                self.slots[slot].state = State::Idle;
                return Ok(ended);
            }
        }
        Ok(None)
    }

    fn receive(&mut self, completion: Completion) -> Result<Option<(usize, Response)>> {
        let invalidated = completion.invalidated_key();
        let buffer = completion.into_buffer()?;
        let response = Response::parse(&buffer)
            .ok_or_else(|| Error::Protocol("the target sent a truncated response".into()))?;
        self.pair.post_receive(buffer, 0)?;

        let slot = usize::from(response.id & MAX_DEPTH);
        let window_key = match self.slots.get(slot).map(|entry| entry.state) {
            Some(State::Sent { id, window_key }) if id == response.id => window_key,
            _ => return Err(Error::Protocol("the target answered no command in flight".into())),
        };
        match (window_key, invalidated) {
            (ours, theirs) if ours == theirs => Ok(Some((slot, response))),
            (Some(key), None) => {
                self.slots[slot].state = State::Closing(response);
                self.pair.post(Request::invalidate(key).tag(slot as u64))?;
                Ok(None)
            }
            _ => Err(Error::Protocol("the target invalidated another command's key".into())),
        }
    }

    /// Fails if the target has disconnected. It costs a system call.
    pub(super) fn check(&mut self) -> Result<()> {
        require!(!self.connection.is_closed()?, Disconnected, "the target closed it");
        Ok(())
    }

    /// Sleeps until there is something to poll, `bell` rings, or the deadline passes.
    pub(super) fn sleep(&mut self, bell: BorrowedFd<'_>, deadline: Deadline) -> Result<bool> {
        if !self.completions.arm()? {
            return Ok(false);
        }
        let fds = [self.completions.as_fd(), self.connection.as_fd(), bell];
        let [has_completions, has_news, has_rung] = sleep(fds, deadline)?;
        // A response that came just before the farewell still counts.
        if has_news && !has_completions {
            self.check()?;
        }
        Ok(has_rung)
    }

    /// Runs one command on an idle link. After an error the link must be dropped.
    pub(super) fn execute(
        &mut self,
        command: Command,
        data: Option<&OpaqueSlice>,
        patience: Patience<'_>,
    ) -> Result<Response> {
        let mut sent = false;
        loop {
            if let Some((_, response)) = self.poll()? {
                return Ok(response);
            }
            if !sent && let Some(capsule) = self.reserve() {
                self.stage((0, capsule), command, data)?;
                self.submit()?;
                sent = true;
            }
            patience.check("the target to answer")?;
            self.sleep(patience.interrupt.as_fd(), patience.deadline)?;
        }
    }
}

fn explain_rejection(error: rdma::Error) -> Error {
    match error.kind() {
        ErrorKind::Rejected => Error::Rejected(Rejection::parse(error.private_data()).to_string()),
        _ => error.into(),
    }
}

#[cfg(test)]
mod tests;
