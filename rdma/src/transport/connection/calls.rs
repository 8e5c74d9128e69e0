//! A blocking connection's calls, in both roles.

use super::super::errors::invalid;
use super::super::{Body, CallId, Message, Request};
use super::Connection;
use crate::transport::errors::until_closed;
use crate::{Deadline, Result};

impl Connection {
    /// Makes a call, and waits for its reply.
    ///
    /// # Errors
    ///
    /// Fails as [`send`](Self::send) does. At the deadline the call is cancelled, though the peer
    /// may have acted on it.
    #[inline]
    pub fn call<'a>(
        &mut self,
        request: impl Into<Body<'a>>,
        deadline: impl Into<Deadline>,
    ) -> Result<Message> {
        let mut pacer = self.endpoint.pacer(deadline);
        self.wait_on(&mut pacer, "room to call", |peer| Ok(peer.can_call()?.then_some(())))?;
        let mut peer = self.nonblocking();
        let (machine, verbs) = &mut peer.parts();
        let call = machine.call(request.into(), Deadline::NEVER, verbs)?;
        let reply = self.wait_on(&mut pacer, "the reply to a call", |peer| {
            peer.parts().0.caller.take_outcome(call).transpose()
        });
        reply.inspect_err(|_| self.nonblocking().cancel_call(call))
    }

    /// Starts a call, once there is room, and leaves its outcome to [`next_reply`](Self::next_reply).
    /// It may be queued, as by [`enqueue`](Self::enqueue). The deadline is for the whole call.
    ///
    /// # Errors
    ///
    /// Fails as [`send`](Self::send) does.
    #[inline]
    pub fn start_call<'a>(
        &mut self,
        request: impl Into<Body<'a>>,
        deadline: impl Into<Deadline>,
    ) -> Result<CallId> {
        let deadline = deadline.into();
        self.nonblocking().keep_pace()?;
        self.wait(deadline, "room to call", |peer| Ok(peer.can_call()?.then_some(())))?;
        let mut peer = self.nonblocking();
        let (machine, verbs) = &mut peer.parts();
        Ok(machine.call(request.into(), deadline, verbs)?)
    }

    /// Waits until one of the calls that were started has its outcome.
    ///
    /// # Errors
    ///
    /// Fails at the deadline, and if no call is open.
    #[inline]
    pub fn next_reply(
        &mut self,
        deadline: impl Into<Deadline>,
    ) -> Result<(CallId, Result<Message>)> {
        self.wait(deadline, "a reply", |peer| match peer.try_next_reply() {
            None if peer.machine().caller.awaited() == 0 => Err(invalid("no call is open")),
            outcome => Ok(outcome),
        })
    }

    /// Waits for the peer's next call. `None` means that the peer has closed.
    ///
    /// # Errors
    ///
    /// Fails at the deadline, or if the connection is lost.
    #[inline]
    pub fn receive_request(&mut self, deadline: impl Into<Deadline>) -> Result<Option<Request>> {
        until_closed(self.wait(deadline, "a request", |peer| peer.try_receive_request()))
    }

    /// Answers a call, in any order, and waits as [`send`](Self::send) does. The reply to a call
    /// that was cancelled is dropped. One that must wait for memory goes out during later calls.
    ///
    /// # Errors
    ///
    /// Fails if the reply is too long for the peer, or the connection is lost.
    #[inline]
    pub fn reply<'a>(
        &mut self,
        request: &Request,
        reply: impl Into<Body<'a>>,
        deadline: impl Into<Deadline>,
    ) -> Result<()> {
        let mut peer = self.nonblocking();
        let (machine, verbs) = &mut peer.parts();
        machine.end_burst();
        machine.reply(request, reply.into(), verbs)?;
        // The memory that the reply lacks may be the request's, which is held until this returns.
        if request.holds_memory() && machine.has_unregistered() {
            return Ok(());
        }
        until_closed(self.flush_taken(&mut self.endpoint.pacer(deadline))).map(drop)
    }
}
