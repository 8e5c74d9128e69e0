//! A simulated queue pair, as a machine's carrier.

use std::cell::Cell;
use std::collections::VecDeque;
use std::rc::Rc;
use std::time::Instant;

use super::{PACKET_LEN, PEER_TIMEOUT};
use crate::transport::errors::lost;
use crate::transport::machine::{
    Carrier, Certainty, Config, Event, Machine, Payload, Pieces, Probe, Receive, Shortage,
};
use crate::transport::message::Buf;
use crate::transport::wire::FRAME_LEN;
use crate::{Error, ErrorKind, Lane, Loss, Memory, Refused, Result};

/// Counts a transfer's bytes as they land.
pub type Regions = Rc<Cell<usize>>;

enum Work {
    Frame {
        bytes: Vec<u8>,
        signalled: bool,
    },
    /// A signalled frame whose completion has been reported.
    Buffered(Vec<u8>),
    Payload(Buf),
    Probe(Probe),
    Pieces {
        transfer: u32,
        count: usize,
        len: usize,
        is_write: bool,
        landed: Regions,
    },
}

impl Work {
    fn len(&self) -> usize {
        match self {
            Self::Frame { bytes, .. } | Self::Buffered(bytes) => bytes.len(),
            Self::Payload(bytes) => bytes.len(),
            Self::Probe(_) => 0,
            Self::Pieces { len, .. } => *len,
        }
    }

    fn is_signalled(&self) -> bool {
        match self {
            Self::Frame { signalled, .. } => *signalled,
            Self::Buffered(_) | Self::Payload(_) | Self::Probe(_) | Self::Pieces { .. } => true,
        }
    }
}

enum Completion {
    Sent(Work),
    /// A frame has gone to TCP.
    Left,
    Received(Receive, Buf),
    Failed(Error, Certainty),
}

pub struct Adapter {
    config: Config,
    pub now: Instant,
    pub timer: Option<Instant>,
    /// No buffer longer than this can be registered.
    pub longest_buffer: usize,
    pub max_inline: usize,
    /// The lanes that it has offered and that its peer has, until they are taken.
    pub lanes: [Rc<Cell<Option<Lane>>>; 2],
    polls_lanes: bool,
    /// Whether its program parks the lanes after each poll, as one that sleeps does.
    pub sleeps: bool,
    /// Whether it answers SENDs with RNR, although it has receives.
    pub is_unready: bool,
    /// How often a request was given up for lack of an answer.
    pub retries_exceeded: u32,
    is_disconnected: bool,

    staged: Vec<Work>,
    posted: VecDeque<Work>,
    /// How much of the first has gone, and since when it has had no answer.
    sent: usize,
    unanswered_since: Option<Instant>,
    /// Done, but not known to be until a signalled request is.
    unsignalled: Vec<Work>,
    receives: VecDeque<(Receive, Buf)>,
    /// The requests in each queue, until they are polled.
    depths: (usize, usize),
    completions: VecDeque<Completion>,
}

impl Adapter {
    pub fn new(config: Config, now: Instant) -> Self {
        Self {
            config,
            now,
            timer: None,
            longest_buffer: usize::MAX,
            max_inline: 64,
            lanes: Default::default(),
            polls_lanes: false,
            sleeps: false,
            is_unready: false,
            retries_exceeded: 0,
            is_disconnected: false,
            staged: Vec::new(),
            posted: VecDeque::new(),
            sent: 0,
            unanswered_since: None,
            unsignalled: Vec::new(),
            receives: VecDeque::new(),
            depths: (0, 0),
            completions: VecDeque::new(),
        }
    }

    pub fn post_first_receives(&mut self, count: u16) {
        for _ in 0..count {
            self.post_receive(Buf::heap(vec![0; FRAME_LEN]), Receive::Frame).unwrap();
        }
    }

    fn stage(&mut self, work: Work) -> Result<()> {
        if !self.is_disconnected {
            assert!(self.send_room() > 0, "the send queue overflowed");
            self.depths.0 += 1;
            self.staged.push(work);
        }
        Ok(())
    }

    fn fail(&mut self, loss: Loss, certainty: Certainty) {
        self.completions
            .push_back(Completion::Failed(lost(loss, "the adapter says so"), certainty));
        self.report(Event::Failed);
    }

    /// Sends the next packet, if there is one and it gets through, and returns its length.
    pub fn send_packet(&mut self, peer: Option<&mut Self>) -> Option<usize> {
        assert!(self.staged.is_empty(), "requests were staged and never submitted");
        if self.config.is_managed
            && !self.is_disconnected
            && peer.as_ref().is_some_and(|peer| peer.is_disconnected)
        {
            self.fail(Loss::Peer, Certainty::Symptom);
        }
        let work = self.posted.front()?;
        let Some(peer) = peer.filter(|peer| !peer.is_disconnected) else {
            // TCP, under iWARP, tries for longer than any test runs.
            let since = *self.unanswered_since.get_or_insert(self.now);
            if self.config.is_acknowledged && self.now - since >= PEER_TIMEOUT {
                self.retries_exceeded += 1;
                self.fail(Loss::NoAnswer, Certainty::Cause);
            }
            return None;
        };
        self.unanswered_since = None;
        if matches!(work, Work::Frame { .. } | Work::Payload(_)) && peer.is_unready {
            return None;
        }
        let len = (work.len() - self.sent).min(PACKET_LEN);
        self.sent += len;
        if let Work::Pieces { landed, .. } = work {
            landed.set(landed.get() + len);
        }
        if self.sent == work.len() {
            match work {
                Work::Frame { bytes, .. } | Work::Buffered(bytes) => {
                    peer.receive(Receive::Frame, bytes)
                }
                Work::Payload(bytes) => peer.receive(Receive::Payload, bytes),
                Work::Probe(_) | Work::Pieces { .. } => {}
            }
            let is_signalled = work.is_signalled();
            self.sent = 0;
            self.unsignalled.extend(self.posted.pop_front());
            if is_signalled {
                self.completions.extend(self.unsignalled.drain(..).map(Completion::Sent));
            }
        }
        Some(len)
    }

    fn receive(&mut self, kind: Receive, bytes: &[u8]) {
        let (posted_for, mut buffer) = self.receives.pop_front().expect("a SEND found no receive");
        assert_eq!(posted_for, kind, "a SEND found another's receive");
        buffer[..bytes.len()].copy_from_slice(bytes);
        buffer.truncate(bytes.len());
        self.completions.push_back(Completion::Received(kind, buffer));
    }

    pub fn poll(&mut self, machine: &mut Machine<Regions>) {
        while let Some(completion) = self.completions.pop_front() {
            self.depths.0 -= usize::from(matches!(completion, Completion::Sent(_)));
            self.depths.1 -= usize::from(matches!(completion, Completion::Received(..)));
            match completion {
                Completion::Received(Receive::Frame, frame) => machine.on_frame(frame, self),
                Completion::Received(Receive::Payload, bytes) => machine.on_payload(bytes, self),
                Completion::Sent(Work::Frame { signalled: false, .. } | Work::Buffered(_)) => {}
                Completion::Sent(Work::Frame { .. }) | Completion::Left => {
                    machine.on_frame_sent(self)
                }
                Completion::Sent(Work::Payload(bytes)) => {
                    machine.on_payload_sent(bytes.len(), self)
                }
                Completion::Sent(Work::Probe(probe)) => machine.on_probe(probe, self),
                Completion::Sent(Work::Pieces { transfer, count, len, is_write, .. }) => {
                    self.depths.0 -= count - 1;
                    machine.on_pieces(transfer, len, is_write, self);
                }
                Completion::Failed(error, certainty) => machine.fail(error, certainty, self),
            }
        }
        if self.polls_lanes {
            machine.poll_lanes(self);
            self.polls_lanes = !(self.sleeps && machine.park_lanes(self));
        }
    }

    fn check_memory(&self, len: usize) -> Result<(), Shortage> {
        let cause = || Error::new(ErrorKind::LockedMemoryLimit, "raise `ulimit -l`");
        if len <= self.longest_buffer {
            Ok(())
        } else {
            Err(Shortage { cause: cause(), may_pass: true })
        }
    }
}

impl Carrier for Adapter {
    type Regions = Regions;

    fn now(&self) -> Instant {
        self.now
    }

    fn report(&mut self, event: Event) {
        match event {
            Event::Timer(at) => self.timer = Some(self.timer.map_or(at, |set| set.min(at))),
            Event::Failed => {
                self.is_disconnected = true;
                (self.staged, self.posted, self.receives) = Default::default();
            }
            Event::Lane => self.polls_lanes = true,
            // Programs here try everything whenever they run.
            Event::Ready | Event::Urgent | Event::Deferred => {}
        }
    }

    fn explain(&mut self, error: Error) -> Error {
        error
    }

    fn allocate(&mut self, len: usize) -> Result<Buf, Shortage> {
        self.check_memory(len.max(FRAME_LEN)).map(|()| Buf::heap(vec![0; len]))
    }

    fn allocate_frame(&mut self) -> Result<Buf, Shortage> {
        self.allocate(FRAME_LEN)
    }

    fn recycle(&mut self, _: Buf) {}

    fn register(&mut self, buffer: &mut Buf) -> Result<(), Shortage> {
        self.check_memory(buffer.len().max(FRAME_LEN))
    }

    fn adopt(&mut self, memory: Memory) -> Result<Payload, Refused<Memory>> {
        Err(Refused::new(Error::new(ErrorKind::WrongDomain, "there is no domain here"), memory))
    }

    fn borrow_credits(&mut self, most: u16) -> u16 {
        most
    }

    fn return_credits(&mut self, _: u16) {}

    fn offer_lane(&mut self) -> Option<Lane> {
        let lane = Lane::unshared();
        self.lanes[0].set(Some(lane.clone()));
        Some(lane)
    }

    fn take_lane(&mut self) -> Option<Lane> {
        self.lanes[1].take()
    }

    fn send_room(&self) -> usize {
        if self.is_disconnected { 0 } else { self.config.depth - self.depths.0 }
    }

    fn receive_room(&self) -> usize {
        if self.is_disconnected { 0 } else { self.config.depth - self.depths.1 }
    }

    fn max_inline(&self) -> usize {
        if self.is_disconnected { 0 } else { self.max_inline }
    }

    fn post_receive(&mut self, buffer: Buf, purpose: Receive) -> Result<()> {
        if !self.is_disconnected {
            assert!(self.receive_room() > 0, "the receive queue overflowed");
            self.depths.1 += 1;
            self.receives.push_back((purpose, buffer));
        }
        Ok(())
    }

    fn post_credits(&mut self, count: u16) -> Result<(u16, Option<Shortage>)> {
        if let (1.., Err(shortage)) = (count, self.allocate_frame()) {
            return Ok((0, Some(shortage)));
        }
        self.post_first_receives(count);
        Ok((count, None))
    }

    fn post_inline(&mut self, frame: &[u8], signalled: bool) -> Result<()> {
        self.stage_inline(frame, signalled).and_then(|()| self.submit())
    }

    fn stage_inline(&mut self, frame: &[u8], signalled: bool) -> Result<()> {
        assert!(frame.len() <= self.max_inline);
        self.stage(Work::Frame { bytes: frame.to_vec(), signalled })
    }

    fn stage_frame(&mut self, frame: Buf, signalled: bool) -> Result<()> {
        if signalled && !self.config.is_acknowledged {
            // On iWARP it completes now, and is carried later.
            self.completions.push_back(Completion::Left);
            return self.stage(Work::Buffered(frame.to_vec()));
        }
        self.stage(Work::Frame { bytes: frame.to_vec(), signalled })
    }

    fn stage_payload(&mut self, payload: Payload) -> Result<()> {
        let Payload::Copied(bytes) = payload else { panic!("no memory was adopted") };
        self.stage(Work::Payload(bytes))
    }

    fn stage_probe(&mut self, probe: Probe, _: (u64, u32)) -> Result<()> {
        self.stage(Work::Probe(probe))
    }

    fn post_pieces(&mut self, regions: &Regions, pieces: Pieces<'_>) -> Result<()> {
        let Pieces { transfer, blocks, is_write } = pieces;
        let (count, len) = (blocks.len(), blocks.iter().map(|block| block.len).sum());
        self.depths.0 += count - 1;
        self.stage(Work::Pieces { transfer, count, len, is_write, landed: regions.clone() })?;
        self.submit()
    }

    fn submit(&mut self) -> Result<()> {
        self.posted.extend(self.staged.drain(..));
        Ok(())
    }
}
