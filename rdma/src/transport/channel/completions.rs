//! Turns a queue pair's completions into calls of its machine.

use super::carrier::tag;
use super::{Channel, Common, Manager};
use crate::transport::errors::{lost, violation};
use crate::transport::machine::{Certainty, Probe};
use crate::transport::message::Buf;
use crate::{Completion, Loss, Operation, Status};

/// The lists that a full send queue holds, at the default depth and more.
const SPARE_LISTS: usize = 32;

impl Channel {
    #[inline(always)]
    pub fn complete(&mut self, mut completion: Completion, common: &mut Common) {
        self.link.outstanding -= 1;
        if !completion.is_ok() {
            return self.complete_in_error(completion, common);
        }
        let (machine, mut verbs) = self.parts(common);
        match completion.tag() as u8 {
            tag::UNSIGNALLED_FRAME => {}
            tag::FRAME_RECEIVE if completion.operation() == Operation::Receive => {
                if let Some(frame) = completion.take_memory().pop_buffer() {
                    machine.on_frame(Buf::Registered(frame), &mut verbs);
                }
            }
            tag::SIGNALLED_FRAME => {
                if let Some(frame) = completion.take_memory().pop_buffer() {
                    verbs.buffers().recycle(frame);
                }
                machine.on_frame_sent(&mut verbs);
            }
            _ => self.complete_other(completion, common),
        }
    }

    #[inline(never)]
    fn complete_other(&mut self, mut completion: Completion, common: &mut Common) {
        let (machine, verbs) = &mut self.parts(common);
        let transfer = tag::transfer(completion.tag());
        match completion.tag() as u8 {
            _ if completion.operation() == Operation::WriteNotice => {
                machine.reject(violation("used up a receive with a WRITE"), verbs);
            }
            tag::PAYLOAD_RECEIVE => {
                if let Some(payload) = completion.take_memory().pop_buffer() {
                    machine.on_payload(Buf::Registered(payload), verbs);
                }
            }
            tag::PAYLOAD => machine.on_payload_sent(completion.take_memory().len(), verbs),
            tag::KEEP_ALIVE_PROBE => machine.on_probe(Probe::KeepAlive, verbs),
            tag::CLOSE_PROBE => machine.on_probe(Probe::Close, verbs),
            tag::TRANSFER_PROBE => machine.on_probe(Probe::Transfer(transfer), verbs),
            _ => {
                let Some(mut list) = completion.take_list() else { return };
                let len = list.byte_len();
                list.clear();
                if verbs.common.spare_lists.len() < SPARE_LISTS {
                    verbs.common.spare_lists.push(list);
                }
                machine.on_pieces(transfer, len, completion.operation() == Operation::Write, verbs);
            }
        }
    }

    #[cold]
    fn complete_in_error(&mut self, completion: Completion, common: &mut Common) {
        let is_flush = matches!(completion.status(), Status::Flushed | Status::Cancelled);
        // When iWARP is turned down it flushes first, and the manager's reason comes after.
        let is_shaking = matches!(self.link.manager, Manager::Shaking(_));
        if is_flush && (is_shaking || self.machine.has_failed()) {
            return;
        }
        let Err(cause) = completion.result() else { return };
        let (machine, verbs) = &mut self.parts(common);
        let error = match completion.status() {
            _ if is_flush => {
                lost(Loss::Peer, "the peer went away, or the device ended the connection")
            }
            Status::LocalLength => violation("sent more than the receive posted for it holds"),
            Status::ReceiverNotReady => violation("gave a credit for a receive that it lacked"),
            Status::RetryExceeded | Status::ResponseTimeout => lost(Loss::NoAnswer, cause),
            Status::RemoteAccess if completion.tag() as u8 == tag::PIECES => {
                machine.transfers.note_refused(tag::transfer(completion.tag()));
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
