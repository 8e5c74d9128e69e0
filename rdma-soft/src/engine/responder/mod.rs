//! The receiving side of a connection: which requests to carry out, and how to answer them.

mod execute;

use std::collections::VecDeque;

use rdma_wire::{Aeth, Header, Nak, Operation, Psn, Reth, Syndrome};

use self::execute::Incoming;
pub(super) use self::execute::Rejection;
use super::payload::Payload;
use super::{Claimed, Common, MAX_READ_DEPTH, MILLISECOND, NEVER, Qp, QpEvent, Time};
use crate::Status;

/// Room for a full depth of new requests, and as many repeated ones.
const MAX_REPLIES: usize = 2 * MAX_READ_DEPTH as usize;
/// How long the ACK of a message that asked for none waits for a later one to cover it.
const UNASKED_ACK_DELAY: Time = MILLISECOND / 2;

#[derive(Clone, Copy, Debug)]
pub(super) enum Answer {
    /// What is still to be read, and whether none of it has gone yet.
    Read {
        rest: Reth,
        first: bool,
    },
    Atomic {
        original: u64,
    },
}

impl Answer {
    /// The answer to an atomic WRITE.
    const EMPTY: Self = Self::Read { rest: Reth { address: 0, key: 0, len: 0 }, first: true };
}

/// A READ or atomic response that has yet to send the packets `next..end`.
#[derive(Debug)]
pub(super) struct Reply {
    pub(super) answer: Answer,
    pub(super) next: u64,
    pub(super) end: u64,
    pub(super) msn: u32,
    pub(super) repeated: bool,
}

#[derive(Debug)]
pub struct Responder {
    /// The packet to carry out next, counted in 64 bits.
    pub(super) expected: u64,
    pub(super) msn: u32,
    incoming: Incoming,
    pub claimed: Option<Claimed>,
    pub(super) replies: VecDeque<Reply>,
    /// The ACK or NAK to send after the replies. A later one covers an earlier.
    pub(super) verdict: Option<(u64, Syndrome)>,
    /// When to acknowledge, unasked.
    ack_at: Time,
    /// The latest packet that came ahead of its turn.
    early: Option<u64>,
    /// What recent atomics returned, by packet, so that none runs twice.
    atomics: VecDeque<(u64, u64)>,
}

impl Responder {
    pub fn new(first: Psn) -> Self {
        Self {
            // Starting one lap up leaves room to count back to any duplicate.
            expected: (1 << 24) + u64::from(first.get()),
            msn: 0,
            incoming: Incoming::Nothing,
            claimed: None,
            replies: VecDeque::new(),
            verdict: None,
            ack_at: NEVER,
            early: None,
            atomics: VecDeque::new(),
        }
    }

    pub fn expected_psn(&self) -> Psn {
        Psn::new(self.expected as u32)
    }

    pub fn forget_replies(&mut self) {
        self.replies.clear();
    }

    #[inline]
    pub fn wants_to_send(&self, paced: bool) -> bool {
        if self.replies.is_empty() { self.verdict.is_some() } else { !paced }
    }

    #[inline]
    pub fn deadline(&self) -> Time {
        self.ack_at
    }

    /// Sends an ACK that was put off, if it is due by `time`.
    pub fn settle(&mut self, time: Time) {
        if self.ack_at <= time && self.ack_at != NEVER {
            self.acknowledge();
        }
    }

    /// Acknowledges all that has been carried out, unless a waiting NAK already says as much.
    #[inline]
    pub fn acknowledge(&mut self) {
        self.ack_at = NEVER;
        if self.verdict.is_none_or(|(sequence, _)| sequence < self.expected) {
            self.verdict = Some((self.expected - 1, Aeth::ack(0).syndrome));
        }
    }
}

impl Qp {
    #[inline]
    pub(super) fn receive_reliably(
        &mut self,
        common: &mut Common,
        header: &Header,
        payload: &(impl Payload + ?Sized),
    ) {
        let responder = &mut self.responder;
        let expected = responder.expected;
        let ahead = header.psn.since(responder.expected_psn());
        let sequence = expected.wrapping_add_signed(ahead.into());
        if ahead < 0 {
            common.counters.duplicate_request += 1;
            return self.repeat(common, header.operation, sequence);
        }
        if ahead > 0 {
            // One NAK for each pass of the requester, so that a lost resend is also made good soon.
            if responder.early.replace(sequence).is_none_or(|previous| sequence <= previous) {
                common.counters.out_of_seq_request += 1;
                responder.verdict = Some((expected, Syndrome::Nak(Nak::Sequence)));
            }
            return;
        }
        if !responder.replies.is_empty() && !matches!(header.operation, Operation::Read(_)) {
            // Without a fence this request may overtake earlier READs, but few programs expect it.
            self.transmit_responses(common);
        }
        if self.responder.replies.len() >= MAX_REPLIES || self.state == super::State::Error {
            return;
        }
        match self.execute(common, header, payload) {
            Ok(answer) => self.accept(common, answer, payload.len() as u32, header.ack_request),
            Err(Rejection::Lost) => {}
            Err(Rejection::NotReady) => {
                common.counters.send_rnr_err += 1;
                let syndrome = Syndrome::NotReady(self.attributes.rnr_timer);
                self.responder.verdict = Some((expected, syndrome));
                self.responder.early = Some(expected);
            }
            Err(rejection) => self.reject(common, expected, rejection),
        }
    }

    #[inline]
    fn accept(&mut self, common: &mut Common, answer: Option<Answer>, len: u32, ack_request: bool) {
        let responder = &mut self.responder;
        let next = responder.expected;
        let withdrawn_nak = responder.verdict.take_if(|verdict| verdict.0 == next).is_some();
        responder.early = None;
        responder.expected += match answer {
            Some(Answer::Read { rest, .. }) => self.attributes.mtu.packets(rest.len).into(),
            _ => u64::from(self.attributes.mtu.packets(len)),
        };
        let ends_message = matches!(responder.incoming, Incoming::Nothing);
        responder.msn = responder.msn.wrapping_add(ends_message.into());
        let Some(answer) = answer else {
            if ack_request || withdrawn_nak {
                common.counters.ack_deferred += u64::from(!responder.replies.is_empty());
                responder.acknowledge();
            } else if ends_message && self.sharing.peer.is_none() {
                responder.ack_at = responder.ack_at.min(common.now + UNASKED_ACK_DELAY);
            }
            return;
        };
        if let Answer::Atomic { original } = answer {
            if responder.atomics.len() == MAX_READ_DEPTH.into() {
                responder.atomics.pop_front();
            }
            responder.atomics.push_back((next, original));
        }
        // The reply acknowledges all that came before it.
        (responder.verdict, responder.ack_at) = (None, NEVER);
        let (end, msn) = (responder.expected, responder.msn);
        responder.replies.push_back(Reply { answer, next, end, msn, repeated: false });
    }

    pub(super) fn reject(&mut self, common: &mut Common, sequence: u64, rejection: Rejection) {
        let nak = match rejection {
            Rejection::Access => {
                self.trace_failure(
                    Status::RemoteAccess,
                    "the peer asked for an access that its key does not grant",
                );
                self.raise(common, QpEvent::AccessViolation);
                Nak::Access
            }
            Rejection::Receive(nak) => nak,
            Rejection::Invalid | Rejection::NotReady | Rejection::Lost => {
                self.trace_failure(
                    Status::RemoteInvalidRequest,
                    "the peer sent an invalid request",
                );
                self.raise(common, QpEvent::InvalidRequest);
                Nak::InvalidRequest
            }
        };
        self.responder.verdict = Some((sequence, Syndrome::Nak(nak)));
        self.fail(common);
    }

    /// Answers a request again without carrying it out. It may be a stray copy from long ago, so
    /// nothing about it can fail the queue pair.
    fn repeat(&mut self, common: &Common, operation: Operation, next: u64) {
        let (answer, packets) = match operation {
            Operation::Read(rest) if self.check_read(common, rest).is_ok() => {
                (Answer::Read { rest, first: true }, self.attributes.mtu.packets(rest.len))
            }
            Operation::Atomic { .. } => {
                let saved = self.responder.atomics.iter().find(|saved| saved.0 == next);
                let Some(&(_, original)) = saved else { return };
                (Answer::Atomic { original }, 1)
            }
            Operation::AtomicWrite(_) => (Answer::EMPTY, 1),
            Operation::Read(_) => return,
            _ => return self.responder.acknowledge(),
        };
        let Responder { replies, expected, msn, .. } = &mut self.responder;
        let reply =
            Reply { answer, next, end: next + u64::from(packets), msn: *msn, repeated: true };
        match replies.binary_search_by_key(&reply.end, |queued| queued.end) {
            _ if reply.end > *expected => {}
            Ok(index) if next < replies[index].next => replies[index] = reply,
            Err(index) if replies.len() < MAX_REPLIES / 2 => replies.insert(index, reply),
            _ => {}
        }
    }

    #[inline]
    pub(super) fn transmit_responses(&mut self, common: &mut Common) {
        match self.sharing.peer {
            Some(peer) => self.transmit_response_slots(common, peer),
            None => self.transmit_response_packets(common),
        }
    }

    /// UC has no answers: a gap or a bad request only costs the message that it falls in.
    pub(super) fn receive_unreliably(
        &mut self,
        common: &mut Common,
        header: &Header,
        payload: &(impl Payload + ?Sized),
    ) {
        let responder = &mut self.responder;
        let starts = matches!(
            header.operation,
            Operation::Send { first: true, .. } | Operation::Write { target: Some(_), .. }
        );
        if starts || header.psn != responder.expected_psn() {
            responder.incoming = Incoming::Nothing;
        }
        let packets = self.attributes.mtu.packets(payload.len() as u32);
        responder.expected = u64::from(header.psn.get() + packets);
        match self.execute(common, header, payload) {
            Ok(_) => return,
            Err(Rejection::NotReady) => common.counters.out_of_buffer += 1,
            Err(Rejection::Receive(_)) => self.fail(common),
            Err(Rejection::Access | Rejection::Invalid | Rejection::Lost) => {
                common.counters.rx_discards += u64::from(packets)
            }
        }
        self.responder.incoming = Incoming::Nothing;
    }
}
