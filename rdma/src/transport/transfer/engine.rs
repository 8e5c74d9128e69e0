//! The transfers of one connection: which request comes next, and when each transfer is done.

use std::collections::{HashMap, VecDeque};

use super::super::channel::tag;
use super::super::errors::invalid;
use super::super::wire::EAGER_LIMIT;
use super::{Transfer, TransferId};
use crate::{
    Access, Completion, Error, ErrorKind, Memory, OpaqueSlice, ProtectionDomain, RemoteRegion,
    Request, Result, op,
};

/// One in so many requests is signalled, and so is the last before a pause.
const SIGNAL_INTERVAL: usize = 16;

pub(in super::super) enum Step {
    Read(Request<'static, op::Read>),
    Write(Request<'static, op::Write>),
    /// Probe the peer, since a WRITE's completion does not say that it has landed.
    Confirm,
}

struct Running {
    id: TransferId,
    /// Its `pieces` are those that have yet to be posted.
    transfer: Transfer,
    remote: RemoteRegion,
    needs_confirming: bool,
    in_flight: usize,
    moved: u64,
    cancelled: bool,
    /// Slices that completions gave back, since making one allocates.
    spare: Vec<OpaqueSlice>,
}

impl Running {
    fn is_posted(&self) -> bool {
        self.transfer.pieces.is_empty() && !self.needs_confirming
    }

    fn has_landed(&self) -> bool {
        self.is_posted() && self.in_flight == 0
    }
}

#[derive(Default)]
pub(in super::super) struct Transfers {
    /// In the order that they were started, which is the order that they are posted and finish in.
    running: VecDeque<Running>,
    /// How many of those are wholly posted.
    posted: usize,
    finished: HashMap<TransferId, Result<u64>>,
}

impl Transfers {
    #[inline]
    pub(in super::super) fn is_busy(&self) -> bool {
        !self.running.is_empty()
    }

    /// `their_domain` is the name that the peer gave its end's domain.
    pub(in super::super) fn start(
        &mut self,
        id: TransferId,
        transfer: Transfer,
        domain: &ProtectionDomain,
        their_domain: u64,
    ) -> Result<()> {
        let remote = transfer.remote.in_domain(their_domain).ok_or_else(|| {
            let message = "the peer did not export this memory to the domain of this connection";
            Error::new(ErrorKind::PermissionDenied, message)
        })?;
        let first = check(&transfer, remote, domain)?;
        let is_iwarp = domain.context().device().is_iwarp();
        self.running.push_back(Running {
            id,
            needs_confirming: is_iwarp && transfer.access == Access::WRITE,
            transfer,
            remote,
            in_flight: 0,
            moved: 0,
            cancelled: false,
            spare: Vec::from_iter(first),
        });
        self.retire();
        Ok(())
    }

    /// The next request, for a queue that has `room` for more.
    pub(in super::super) fn next_step(
        &mut self,
        room: usize,
    ) -> Result<Option<(TransferId, Step)>> {
        while self.running.get(self.posted).is_some_and(Running::is_posted) {
            self.posted += 1;
        }
        let Some(running) = self.running.get_mut(self.posted) else { return Ok(None) };
        let Transfer { access, local, plan, pieces, .. } = &mut running.transfer;
        running.in_flight += 1;
        let Some(index) = pieces.next() else {
            running.needs_confirming = false;
            return Ok(Some((running.id, Step::Confirm)));
        };
        let piece = plan.pieces()[index];
        let range = piece.local..piece.local + piece.len;
        let slice = match running.spare.pop() {
            Some(mut slice) => slice.reslice(range).map(|()| slice)?,
            None => local.slice(range)?,
        };
        let remote = running.remote.slice(piece.remote..piece.remote + piece.len)?;
        let signalled = room == 1 || pieces.start == pieces.end || index % SIGNAL_INTERVAL == 0;
        let step = match *access {
            Access::READ => Step::Read(Request::read(slice, remote).signaled(signalled)),
            _ => Step::Write(Request::write(slice, remote).signaled(signalled)),
        };
        Ok(Some((running.id, step)))
    }

    /// Takes in a request that succeeded. Returns whether a transfer has finished.
    pub(in super::super) fn complete(&mut self, mut completion: Completion) -> bool {
        let id = TransferId(completion.tag() >> tag::BITS);
        let Some(running) = self.running.iter_mut().find(|running| running.id == id) else {
            return false;
        };
        running.in_flight -= 1;
        let is_probe = running.transfer.access == Access::WRITE
            && completion.operation() == crate::Operation::Read;
        if let Some(slice) = completion.take_memory().pop_opaque().filter(|_| !is_probe) {
            running.moved += slice.len() as u64;
            running.spare.push(slice);
        }
        running.has_landed() && self.retire()
    }

    /// Finishes the transfers at the front that need nothing more. Returns whether there were any.
    fn retire(&mut self) -> bool {
        let before = self.running.len();
        while self
            .running
            .front()
            .is_some_and(|first| first.has_landed() && first.transfer.notice.is_none())
        {
            self.finish_first(Ok(()));
        }
        self.running.len() < before
    }

    fn finish_first(&mut self, outcome: Result<()>) {
        self.posted = self.posted.saturating_sub(1);
        if let Some(first) = self.running.pop_front().filter(|first| !first.cancelled) {
            self.finished.insert(first.id, outcome.map(|()| first.moved));
        }
    }

    pub(in super::super) fn due_notice(&self) -> Option<&[u8]> {
        self.running.front().filter(|first| first.has_landed())?.transfer.notice()
    }

    pub(in super::super) fn settle_notice(&mut self, sent: Result<()>) {
        self.finish_first(sent);
        self.retire();
    }

    pub(in super::super) fn moved(&self, id: TransferId) -> Option<u64> {
        match self.find(id) {
            Some(running) => Some(running.moved),
            None => self.finished.get(&id)?.as_ref().ok().copied(),
        }
    }

    fn find(&self, id: TransferId) -> Option<&Running> {
        self.running.iter().find(|running| running.id == id && !running.cancelled)
    }

    pub(in super::super) fn try_finish(&mut self, id: TransferId) -> Result<bool> {
        if self.find(id).is_some() {
            return Ok(false);
        }
        let unknown =
            || invalid("the connection has no such transfer; it may have finished already");
        self.finished.remove(&id).ok_or_else(unknown)?.map(|_| true)
    }

    /// Returns whether those behind it may have finished.
    pub(in super::super) fn cancel(&mut self, id: TransferId) -> bool {
        self.finished.remove(&id);
        let Some(running) = self.running.iter_mut().find(|running| running.id == id) else {
            return false;
        };
        (running.transfer.pieces, running.transfer.notice) = (0..0, None);
        (running.cancelled, running.needs_confirming) = (true, false);
        self.retire()
    }

    pub(in super::super) fn fail_all(&mut self, error: &Error) {
        while self.is_busy() {
            self.finish_first(Err(error.clone()));
        }
    }
}

/// Refuses what the adapter would answer by ending the connection. Returns a slice to start with.
fn check(
    transfer: &Transfer,
    remote: RemoteRegion,
    domain: &ProtectionDomain,
) -> Result<Option<OpaqueSlice>> {
    let Transfer { access, local, plan, .. } = transfer;
    if !transfer.remote.access().contains(*access) {
        let verb = if *access == Access::READ { "reading" } else { "writing" };
        let message = format!("the peer did not export this memory for {verb}");
        return Err(Error::new(ErrorKind::PermissionDenied, message));
    }
    let (local_end, remote_end) = plan.ends();
    for (end, len, side) in
        [(local_end, local.len(), "local"), (remote_end, remote.len(), "exported")]
    {
        if end > len {
            return Err(invalid(format!(
                "a block ends at {end}, but the {side} memory has {len} bytes"
            )));
        }
    }
    if transfer.notice().is_some_and(|notice| notice.len() > EAGER_LIMIT) {
        return Err(invalid(format!("a notice is at most {EAGER_LIMIT} bytes")));
    }
    let mut memory = Memory::from(local.slice(..0)?);
    match *access {
        Access::READ => memory.check_read_target(domain)?,
        _ => memory.check_domain(domain)?,
    }
    Ok(memory.pop_opaque())
}
