//! Turns a queue pair's completions into calls of its machine.

use super::carrier::tag;
use super::{Channel, Common, Manager};
use crate::transport::errors::{lost, violation};
use crate::transport::machine::{Certainty, Probe};
use crate::transport::message::Buf;
use crate::{
    Buffer, Completion, Completions, Error, Loss, Memory, Operation, PreparedList, Status,
};

/// The lists that a full send queue holds, at the default depth and more.
const SPARE_LISTS: usize = 32;

impl Channel {
    /// Returns the frame, if one has come, for the caller to pass to the machine.
    #[inline(always)]
    #[must_use]
    pub fn complete(&mut self, mut completion: Completion, common: &mut Common) -> Option<Buffer> {
        // Passing the completion on would have all of it copied, for every frame.
        let (tag, operation) = (completion.tag(), completion.operation());
        let result = completion.result();
        self.link.outstanding -= 1;
        if let Err(cause) = result {
            self.complete_in_error((tag, completion.status()), cause, common);
            return None;
        }
        match tag as u8 {
            tag::FRAME_RECEIVE if operation == Operation::Receive => {
                return completion.into_memory().pop_buffer();
            }
            kind @ (tag::UNSIGNALLED_FRAME | tag::SIGNALLED_FRAME) => {
                let (machine, verbs) = &mut self.parts(common);
                if let Some(frame) = completion.into_memory().pop_buffer() {
                    verbs.buffers().recycle(frame);
                }
                if kind == tag::SIGNALLED_FRAME {
                    machine.on_frame_sent(verbs);
                }
            }
            _ => match completion.take_list() {
                Some(list) => self.complete_pieces((tag, operation), list, common),
                None => self.complete_other((tag, operation), completion.into_memory(), common),
            },
        }
        None
    }

    /// The next completion's frame, by the shortcut. The completions must all be this channel's.
    #[inline(always)]
    pub fn next_frame(&mut self, completions: &mut Completions<'_>) -> Option<Buffer> {
        let frame = completions.next_message(tag::FRAME_RECEIVE.into())?;
        self.link.outstanding -= 1;
        Some(frame)
    }

    /// Handles completions, which must all be this channel's, up to the first that brings a frame.
    /// Also says whether there were any.
    #[inline(never)]
    pub fn seek_frame(
        &mut self,
        completions: &mut Completions<'_>,
        common: &mut Common,
    ) -> (Option<Buffer>, bool) {
        let mut any = false;
        while let Some(completion) = completions.next() {
            any = true;
            match self.complete(completion, common) {
                None => self.skip_inline_frames(completions),
                frame => return (frame, true),
            }
        }
        (None, any)
    }

    /// Passes over the inline frames that ended with this channel's last completion.
    #[inline(always)]
    pub fn skip_inline_frames(&mut self, completions: &mut Completions<'_>) {
        self.link.outstanding -= completions.skip_empty(tag::UNSIGNALLED_FRAME.into());
    }

    #[inline(never)]
    fn complete_pieces(
        &mut self,
        (tag, operation): (u64, Operation),
        mut list: PreparedList,
        common: &mut Common,
    ) {
        let len = list.byte_len();
        if common.spare_lists.len() < SPARE_LISTS {
            list.clear();
            common.spare_lists.push(list);
        }
        let (machine, verbs) = &mut self.parts(common);
        machine.on_pieces(tag::transfer(tag), len, operation == Operation::Write, verbs);
    }

    #[inline(never)]
    fn complete_other(
        &mut self,
        (tag, operation): (u64, Operation),
        mut memory: Memory,
        common: &mut Common,
    ) {
        let (machine, verbs) = &mut self.parts(common);
        match tag as u8 {
            _ if operation == Operation::WriteNotice => {
                machine.reject(violation("used up a receive with a WRITE"), verbs);
            }
            tag::PAYLOAD_RECEIVE => {
                if let Some(payload) = memory.pop_buffer() {
                    machine.on_payload(Buf::Registered(payload), verbs);
                }
            }
            tag::PAYLOAD => machine.on_payload_sent(memory.len(), verbs),
            tag::KEEP_ALIVE_PROBE => machine.on_probe(Probe::KeepAlive, verbs),
            tag::CLOSE_PROBE => machine.on_probe(Probe::Close, verbs),
            _ => machine.on_probe(Probe::Transfer(tag::transfer(tag)), verbs),
        }
    }

    #[cold]
    fn complete_in_error(
        &mut self,
        (tag, status): (u64, Status),
        cause: Error,
        common: &mut Common,
    ) {
        let is_flush = matches!(status, Status::Flushed | Status::Cancelled);
        // When iWARP is turned down it flushes first, and the manager's reason comes after.
        let is_shaking = matches!(self.link.manager, Manager::Shaking(_));
        if is_flush && (is_shaking || self.machine.has_failed()) {
            return;
        }
        let (machine, verbs) = &mut self.parts(common);
        let error = match status {
            _ if is_flush => {
                lost(Loss::Peer, "the peer went away, or the device ended the connection")
            }
            Status::LocalLength => violation("sent more than the receive posted for it holds"),
            Status::ReceiverNotReady => violation("gave a credit for a receive that it lacked"),
            Status::RetryExceeded | Status::ResponseTimeout => lost(Loss::NoAnswer, cause),
            Status::RemoteAccess if tag as u8 == tag::PIECES => {
                machine.transfers.note_refused(tag::transfer(tag));
                let cause = format!("a transfer's export may have been revoked: {cause}");
                lost(Loss::AccessRefused, cause)
            }
            Status::RemoteAccess
            | Status::RemoteInvalidRequest
            | Status::RemoteOperation
            | Status::RemoteAbort
            | Status::BadResponse => lost(Loss::Peer, cause),
            _ => lost(Loss::Other, cause),
        };
        machine.fail(error, if is_flush { Certainty::Symptom } else { Certainty::Cause }, verbs);
    }
}
