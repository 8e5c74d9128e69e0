//! Patience with a listener that closes and opens again.
//!
//! With `-R`, perftest's server does so just as its client connects for the second time, and a
//! refused client crashes. Over a kernel the server wins that race; against this device it often
//! loses. So a stock program's request to the port that it last reached is repeated for a while.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::time::Duration;

use rdma_wire::cm::{Reject, ResolveReply};

use super::ids::Phase;
use super::{Key, State};
use crate::Device;
use crate::cm::machine::{ConnectionId, Event, Offer};

const PATIENCE: Duration = Duration::from_secs(5);
const INTERVAL: Duration = Duration::from_millis(20);

#[derive(Debug, Default)]
pub(super) struct Reopening {
    enabled: bool,
    /// In any port space: perftest changes it for UD.
    last_reached: Option<SocketAddr>,
    /// The identifiers that will ask again, and when.
    due: VecDeque<(Duration, Key)>,
}

/// A request that may be repeated.
#[derive(Debug)]
pub(super) struct Attempt {
    offer: Offer,
    until: Duration,
}

impl Reopening {
    pub(super) fn attempt(&self, to: SocketAddr, offer: &Offer, now: Duration) -> Option<Attempt> {
        (self.enabled && self.last_reached == Some(to))
            .then(|| Attempt { offer: offer.clone(), until: now + PATIENCE })
    }

    pub(super) fn deadline(&self) -> Option<Duration> {
        self.due.front().map(|&(at, _)| at)
    }
}

impl State {
    pub(in crate::cm) fn wait_for_reopened_ports(&mut self) {
        self.reopening.enabled = true;
    }

    /// Whether the event is a refusal that the application does not get to see.
    pub(super) fn forgives(&mut self, key: Key, connection: ConnectionId, event: &Event) -> bool {
        let Some(id) = self.ids.get_mut(&key) else { return false };
        match event {
            Event::Accepted(_) | Event::Resolved { .. } => {
                (self.reopening.last_reached, id.attempt) = (id.view.remote, None);
                false
            }
            Event::Rejected { reason: Reject::INVALID_SERVICE, .. }
            | Event::Unresolved { status: ResolveReply::UNSUPPORTED, .. }
                if id.attempt.as_ref().is_some_and(|attempt| self.now < attempt.until) =>
            {
                id.phase = Phase::Paused;
                self.owners.remove(&connection);
                self.machine.release(connection);
                self.reopening.due.push_back((self.now + INTERVAL, key));
                true
            }
            _ => false,
        }
    }

    pub(super) fn ask_again(&mut self, device: &Device) {
        while let Some(&(at, key)) = self.reopening.due.front()
            && at <= self.now
        {
            self.reopening.due.pop_front();
            if let Some(id) = self.ids.get(&key)
                && let (Phase::Paused, Some(attempt)) = (&id.phase, &id.attempt)
                && let Err(failure) = self.ask(device, key, attempt.offer.clone())
            {
                self.unreachable(key, failure.errno());
            }
        }
    }
}
