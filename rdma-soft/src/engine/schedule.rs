//! Whose turn it is to send, and whose timer is due. No step here looks at an idle queue pair.
//!
//! All queue pairs that talk to one peer fill the same socket there, so they share one budget of
//! packets in flight, and take turns at it.

use std::collections::{BTreeSet, VecDeque};
use std::net::IpAddr;

use rustc_hash::FxHashMap;
use slab::Slab;

use super::{NEVER, Qp, Time};

/// The lane of queue pairs that get no acknowledgements, and so have no budget.
const UNMETERED: usize = 0;

/// What the schedule knows of one queue pair.
#[derive(Debug)]
pub struct Ticket {
    lane: usize,
    /// The packets counted against the lane's budget.
    charge: u64,
    /// The requester's count of acknowledged packets, as last seen.
    acked: u64,
    /// What the lane had `delivered` when the queue pair last moved or was looked at, and what it
    /// will have once the queue pair's latest packet is answered.
    seen: u64,
    due: u64,
    /// When its timer fires. That may be early: a deadline that moves later leaves the timer alone.
    timer: Time,
    queued_to_request: bool,
    queued_to_respond: bool,
}

impl Default for Ticket {
    fn default() -> Self {
        let (queued_to_request, queued_to_respond) = (false, false);
        let (charge, acked, seen, due) = (0, 0, 0, 0);
        Self {
            lane: UNMETERED,
            charge,
            acked,
            seen,
            due,
            timer: NEVER,
            queued_to_request,
            queued_to_respond,
        }
    }
}

/// The queue pairs that send to one peer.
#[derive(Debug, Default)]
struct Lane {
    members: usize,
    in_flight: u64,
    /// The packets that the peer has acknowledged, for all members together.
    delivered: u64,
    waiting: VecDeque<u32>,
    queued: bool,
}

#[derive(Debug)]
pub struct Schedule {
    budget: u64,
    lanes: Slab<Lane>,
    lane_of: FxHashMap<IpAddr, usize>,
    open_lanes: VecDeque<usize>,
    responders: VecDeque<u32>,
    timers: BTreeSet<(Time, u32)>,
    next_timer: Time,
}

impl Schedule {
    pub fn new(budget: u64) -> Self {
        Self {
            budget,
            lanes: Slab::from_iter([(UNMETERED, Lane::default())]),
            lane_of: FxHashMap::default(),
            open_lanes: VecDeque::new(),
            responders: VecDeque::new(),
            timers: BTreeSet::new(),
            next_timer: NEVER,
        }
    }

    /// Puts a reliable queue pair in the lane to its peer.
    pub fn join(&mut self, qp: &mut Qp) {
        let peer = qp.attributes.path.destination;
        let lane = *self.lane_of.entry(peer).or_insert_with(|| self.lanes.insert(Lane::default()));
        self.lanes[lane].members += 1;
        qp.ticket.lane = lane;
    }

    /// Forgets a queue pair. Its places in the queues are skipped when their turn comes.
    pub fn leave(&mut self, qp: &mut Qp) {
        self.set_timer(qp, NEVER);
        let ticket = std::mem::take(&mut qp.ticket);
        let lane = &mut self.lanes[ticket.lane];
        if ticket.lane == UNMETERED {
            return;
        }
        lane.in_flight -= ticket.charge;
        lane.members -= 1;
        if lane.members > 0 {
            return self.open(ticket.lane);
        }
        if self.lanes.remove(ticket.lane).queued {
            self.open_lanes.retain(|&lane| lane != ticket.lane);
        }
        self.lane_of.remove(&qp.attributes.path.destination);
    }

    #[inline]
    pub fn note_deadline(&mut self, qp: &mut Qp) {
        let deadline = qp.deadline();
        if deadline < qp.ticket.timer {
            self.set_timer(qp, deadline);
        }
    }

    /// Takes note of whatever has changed in a queue pair.
    #[inline]
    pub fn update(&mut self, qp: &mut Qp) {
        self.note_deadline(qp);
        let paced = qp.paced_until != NEVER;
        let (shared, waiting) = (qp.is_shared(), qp.sharing.waiting);
        let ticket = &mut qp.ticket;
        if !ticket.queued_to_respond && !waiting && qp.responder.wants_to_send(paced) {
            ticket.queued_to_respond = true;
            self.responders.push_back(qp.number);
        }
        let lane = &mut self.lanes[ticket.lane];
        let charge = if shared { 0 } else { qp.requester.in_flight() };
        let charged = std::mem::replace(&mut ticket.charge, charge);
        lane.in_flight = lane.in_flight + charge - charged;
        let acked = qp.requester.acked();
        if acked != ticket.acked {
            lane.delivered += acked.wrapping_sub(ticket.acked).min(charged);
            (ticket.acked, ticket.seen) = (acked, lane.delivered);
        }
        if charge > charged {
            (ticket.seen, ticket.due) = (lane.delivered, lane.delivered + lane.in_flight);
        }
        if !ticket.queued_to_request && !paced && !waiting && qp.requester.wants_to_send() {
            ticket.queued_to_request = true;
            lane.waiting.push_back(qp.number);
        }
        self.open(ticket.lane);
    }

    /// Queues a lane that has something to send, and room enough for a worthwhile burst.
    #[inline]
    fn open(&mut self, index: usize) {
        let lane = &mut self.lanes[index];
        let room = self.budget.saturating_sub(lane.in_flight);
        if !lane.queued && !lane.waiting.is_empty() && room >= (self.budget / 4).clamp(1, 16) {
            lane.queued = true;
            self.open_lanes.push_back(index);
        }
    }

    pub fn has_work(&self) -> bool {
        !self.open_lanes.is_empty() || !self.responders.is_empty()
    }

    /// Whether the peer is still answering packets that left before this queue pair's. Its silence
    /// is then only the queue of a slow link.
    pub fn is_behind_others(&self, qp: &mut Qp) -> bool {
        let delivered = self.lanes[qp.ticket.lane].delivered;
        std::mem::replace(&mut qp.ticket.seen, delivered) < delivered && delivered < qp.ticket.due
    }

    /// Whether packets to this queue pair's peer await an acknowledgement.
    pub fn is_busy(&self, qp: &Qp) -> bool {
        self.lanes[qp.ticket.lane].in_flight > 0
    }

    /// The next requester, with the packets that its lane has room for. [`update`](Self::update)
    /// must follow its turn.
    #[inline]
    pub fn next_requester<'a>(&mut self, qps: &'a mut super::Qps) -> Option<(&'a mut Qp, u64)> {
        loop {
            let index = self.open_lanes.pop_front()?;
            let lane = &mut self.lanes[index];
            lane.queued = false;
            while let Some(number) = lane.waiting.pop_front() {
                let ticket = qps.get(&number).map(|qp| &qp.ticket);
                if ticket.is_some_and(|it| it.queued_to_request && it.lane == index) {
                    let qp = qps.get_mut(&number)?;
                    qp.ticket.queued_to_request = false;
                    return Some((qp, self.budget.saturating_sub(lane.in_flight)));
                }
            }
        }
    }

    #[inline]
    pub fn next_responder<'a>(&mut self, qps: &'a mut super::Qps) -> Option<&'a mut Qp> {
        let number = std::iter::from_fn(|| self.responders.pop_front())
            .find(|number| qps.get(number).is_some_and(|qp| qp.ticket.queued_to_respond))?;
        let qp = qps.get_mut(&number)?;
        qp.ticket.queued_to_respond = false;
        Some(qp)
    }

    #[inline]
    pub fn next_timer(&self) -> Time {
        self.next_timer
    }

    /// A queue pair whose timer is due.
    #[inline]
    pub fn next_expired<'a>(&mut self, qps: &'a mut super::Qps, now: Time) -> Option<&'a mut Qp> {
        if self.next_timer > now {
            return None;
        }
        let qp = qps.get_mut(&self.timers.first()?.1)?;
        self.set_timer(qp, NEVER);
        Some(qp)
    }

    #[inline(never)]
    fn set_timer(&mut self, qp: &mut Qp, time: Time) {
        self.timers.remove(&(std::mem::replace(&mut qp.ticket.timer, time), qp.number));
        if time != NEVER {
            self.timers.insert((time, qp.number));
        }
        self.next_timer = self.timers.first().map_or(NEVER, |timer| timer.0);
    }
}
