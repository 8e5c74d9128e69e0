//! The sending side: it takes requests from a ring, retries them, and completes them.

use std::io;
use std::rc::Rc;
use std::time::{Duration, Instant};

use rdma_sys::*;

use super::keys::Spans;
use super::work::{Done, Operation, Payload, Request, Side, Status};
use super::{Adapter, Domain, QueuePair};
use crate::process::has_ended;
use crate::report;

/// How many requests a queue pair carries out in one turn.
pub const BURST: u32 = 32;

pub struct Stalled {
    pub request: Request,
    /// When the retries run out: those for silence, and those for a missing receive.
    deadlines: [Option<Instant>; 2],
}

/// Why a request has not succeeded, with the reason in words.
pub enum Stop {
    Failed(Status, String),
    /// An adapter's behaviour is undefined here. The model fails the request, and the run.
    Misread(Status, String),
    /// No answer comes.
    Silent(String),
    /// An RNR NAK, with its timer's code.
    NotReady(u8, &'static str),
}

impl Stop {
    /// Registered memory could not be reached. A dead process is silent. Otherwise the pages were
    /// unmapped, and an adapter would go on using pages that the program no longer sees.
    pub fn unreachable(status: Status, error: &io::Error) -> Self {
        if has_ended(error) {
            return Self::Silent("the process has ended".into());
        }
        Self::Misread(status, format!("memory was unmapped while it was registered ({error})"))
    }
}

/// A request's own memory, checked but not yet read.
pub enum Local<'a> {
    Inline(&'a [u8]),
    Spans(Spans),
}

impl Local<'_> {
    pub fn read(&self) -> Result<Vec<u8>, Stop> {
        match self {
            Self::Inline(bytes) => Ok(bytes.to_vec()),
            Self::Spans(spans) => {
                spans.read().map_err(|error| Stop::unreachable(Status::LocalProtection, &error))
            }
        }
    }
}

impl Adapter {
    pub(super) fn pair(&mut self, number: u32) -> &mut QueuePair {
        self.queue_pairs.get_mut(number).expect("only a command destroys a queue pair")
    }

    /// True if the queue pair did something.
    pub(super) fn take_turn(&mut self, number: u32) -> bool {
        let is_srd = self.pair(number).transport == IBV_QPT_DRIVER;
        let result = match self.pair(number).state {
            IBV_QPS_RTS if is_srd => self.send_unordered(number),
            IBV_QPS_RTS => self.send_burst(number),
            // It stays busy, since not every adapter has a doorbell for receives.
            IBV_QPS_ERR | IBV_QPS_SQE => self.pair(number).flush(),
            _ => {
                self.busy.remove(&number);
                Ok(false)
            }
        };
        result.unwrap_or_else(|error| {
            let context = self.pair(number).context.clone();
            context.report_ring(format_args!("queue pair {number:#x}"), &error);
            context.queue_pairs.borrow_mut().remove(&number);
            self.pair(number).state = IBV_QPS_ERR;
            self.busy.remove(&number);
            false
        })
    }

    fn send_burst(&mut self, number: u32) -> io::Result<bool> {
        let counts_down = self.pair(number).context.device.index == 0;
        for done in 0..BURST {
            if counts_down && self.requests_left == Some(0) {
                return Ok(done > 0);
            }
            let pair = self.pair(number);
            let next = match pair.stalled.pop() {
                None => pair.rings.next_send()?.map(Stalled::new),
                stalled => stalled,
            };
            let Some(mut next) = next else {
                self.busy.remove(&number);
                return Ok(done > 0);
            };
            match self.execute(number, &next.request) {
                Ok(done) => self.pair(number).complete_send(&next.request, Ok(&done)),
                Err(stop) => {
                    let pair = self.pair(number);
                    let Some(status) = next.give_up(pair, stop) else {
                        pair.stalled.push(next);
                        return Ok(done > 0);
                    };
                    pair.complete_send(&next.request, Err(status));
                    match pair.transport {
                        IBV_QPT_RC => pair.fail(),
                        _ => pair.state = IBV_QPS_SQE,
                    }
                }
            }
            if let Some(left) = self.requests_left.as_mut().filter(|_| counts_down) {
                *left -= 1;
            }
            if self.pair(number).state != IBV_QPS_RTS {
                break;
            }
        }
        Ok(true)
    }

    fn execute(&mut self, number: u32, request: &Request) -> Result<Done, Stop> {
        let pair = self.pair(number);
        let (domain, transport) = (pair.domain.clone(), pair.transport);
        let (most, length) = (pair.context.device.profile.max_message, request.payload.length());
        let (is_carried, access) = match &request.operation {
            Operation::Nop => return Ok(Done::default()),
            Operation::Malformed(why) => {
                return Err(Stop::Misread(Status::LocalOperation, why.clone()));
            }
            Operation::Bind(bind) => {
                let bound = self.keys.bind((&domain, number), bind);
                return bound
                    .map(|()| Done::default())
                    .map_err(|why| Stop::Failed(Status::Bind, why));
            }
            &Operation::Invalidate { key, same_pair } => {
                let freed = self.keys.invalidate(&domain, key, same_pair.then_some(number));
                return freed
                    .map(|()| Done::default())
                    .map_err(|why| Stop::Failed(Status::Bind, why));
            }
            Operation::Send { invalidate: None } => (true, 0),
            Operation::Write(_) => (transport != IBV_QPT_UD, 0),
            Operation::Send { .. } => (transport == IBV_QPT_RC, 0),
            _ => (transport == IBV_QPT_RC, IBV_ACCESS_LOCAL_WRITE),
        };
        if !is_carried {
            return Err(Stop::Failed(
                Status::LocalOperation,
                "this transport has no such operation".into(),
            ));
        }
        if length > most.into() {
            return Err(Stop::Failed(
                Status::LocalLength,
                format!("the port's max_msg_sz is {most}"),
            ));
        }
        let local = self.local_memory(&domain, &request.payload, access)?;
        let mut done = Done { length: length as u32, ..Done::default() };
        if transport == IBV_QPT_UD {
            return self.send_datagram(number, request, &local).map(|()| done);
        }
        let response = match self.respond(number, request, &local) {
            // Nothing is acknowledged, so the sender never knows.
            Err(Stop::Silent(_) | Stop::NotReady(..) | Stop::Failed(..))
                if transport == IBV_QPT_UC =>
            {
                None
            }
            response => response?,
        };
        if let (Some(bytes), Local::Spans(spans)) = (response, local) {
            let pair = self.pair(number);
            let limit = if request.signalled { pair.rings.scatter_limit(Side::Send) } else { 0 };
            done.scattered = place(&spans, bytes, limit, Status::LocalProtection)?;
        }
        Ok(done)
    }

    pub(super) fn local_memory<'a>(
        &self,
        domain: &Rc<Domain>,
        payload: &'a Payload,
        access: u32,
    ) -> Result<Local<'a>, Stop> {
        match payload {
            Payload::Inline(_) if access != 0 => {
                Err(Stop::Misread(Status::LocalOperation, "its result has nowhere to go".into()))
            }
            Payload::Inline(bytes) => Ok(Local::Inline(bytes)),
            Payload::Segments(segments) => self
                .keys
                .local(domain, segments, access)
                .map(Local::Spans)
                .map_err(|why| Stop::Failed(Status::LocalProtection, why)),
        }
    }
}

/// Writes a result into its buffer, or gives it back for the completion if it is within `limit`.
pub fn place(
    spans: &Spans,
    bytes: Vec<u8>,
    limit: usize,
    status: Status,
) -> Result<Option<Vec<u8>>, Stop> {
    if bytes.is_empty() || bytes.len() > limit {
        return spans
            .write(&bytes)
            .map(|()| None)
            .map_err(|error| Stop::unreachable(status, &error));
    }
    if spans.has_dmabuf() {
        let why = "the provider would copy these few bytes from the completion to a dmabuf's \
                   address, as if that were the host's";
        return Err(Stop::Misread(status, why.into()));
    }
    Ok(Some(bytes))
}

impl Stalled {
    pub(super) fn new(request: Request) -> Self {
        Self { request, deadlines: [None; 2] }
    }

    /// Reports the failure and gives its status, unless the request is to be tried again.
    pub(super) fn give_up(&mut self, pair: &QueuePair, stop: Stop) -> Option<Status> {
        let attributes = &pair.attributes;
        let mut wait = |which: usize, span: Duration| {
            let now = Instant::now();
            (now >= *self.deadlines[which].get_or_insert(now + span)).then_some(())
        };
        let (status, why) = match stop {
            Stop::Misread(status, why) => {
                report::fault(format_args!("{pair}: {}: {why}", self.request));
                return Some(status);
            }
            Stop::Failed(status, why) => (status, why),
            Stop::Silent(why) if pair.transport == IBV_QPT_DRIVER => (Status::RetryExceeded, why),
            // Both of these mean "for ever".
            Stop::Silent(_) if attributes.timeout == 0 => return None,
            Stop::NotReady(..) if attributes.rnr_retry == 7 => return None,
            Stop::Silent(why) => {
                let timeout = Duration::from_nanos(4096 << attributes.timeout);
                wait(0, timeout * (u32::from(attributes.retry_count) + 1))?;
                (Status::RetryExceeded, why)
            }
            Stop::NotReady(code, why) => {
                wait(1, rnr_timer(code) * attributes.rnr_retry.into())?;
                (Status::RnrRetryExceeded, why.into())
            }
        };
        report::refusal(format_args!("{pair}: {}: {why}: {status:?}", self.request));
        Some(status)
    }
}

/// The codes count in steps of 10 µs that double every second time, and 0 is the longest.
fn rnr_timer(code: u8) -> Duration {
    let steps = match if code == 0 { 32 } else { code } {
        1 => 1,
        code => (2 + u64::from(code % 2)) << (code / 2 - 1),
    };
    Duration::from_micros(10 * steps)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rnr_timers_are_the_specifications() {
        let micros = [0, 1, 2, 3, 12, 13, 31].map(|code| rnr_timer(code).as_micros());
        assert_eq!(micros, [655_360, 10, 20, 30, 640, 960, 491_520]);
    }
}
