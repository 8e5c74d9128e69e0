//! Telling a slow peer from one that is gone.
//!
//! It counts checks rather than time, or a program that was itself away would blame its peer.

use std::mem;
use std::time::Instant;

use super::{Carrier, Certainty, Event, MIN_CREDITS, Machine, Probe};
use crate::Loss;
use crate::transport::errors::lost;

/// The checks in one `peer_timeout`. A silent one sends a probe, which has so many more to return.
pub const PROBES_PER_TIMEOUT: u32 = 6;
/// iWARP shows no progress within a request, so each so many bytes on their way earn a time-out.
const LEN_PER_TIMEOUT: usize = 256 << 10;
/// The most that TCP is taken to hold of what iWARP has completed: Linux's default `tcp_wmem`.
const SOCKET_BUFFER_LEN: usize = 4 << 20;

#[derive(Default)]
pub struct KeepAlive {
    next_check: Option<Instant>,
    /// Whether the peer has shown life since the last check, and how many checks found none.
    pub heard: bool,
    silent_checks: u32,
    probing: bool,
    /// The bytes of payloads and pieces that have completed since a probe last did.
    unproven: usize,
    frames_at_check: u16,
}

impl KeepAlive {
    #[inline]
    pub fn note_sent(&mut self, len: usize) {
        self.unproven = (self.unproven + len).min(SOCKET_BUFFER_LEN);
    }

    pub fn note_answer(&mut self, probe: Probe) {
        self.probing &= probe != Probe::KeepAlive;
        self.unproven = 0;
    }
}

impl<R> Machine<R> {
    pub(super) fn schedule_keep_alive(&mut self, now: Instant, carrier: &mut impl Carrier) {
        self.keep_alive.next_check = self.config.keep_alive.and_then(|time| now.checked_add(time));
        self.keep_alive.next_check.inspect(|&at| carrier.report(Event::Timer(at)));
    }

    /// Returns when it is next due.
    pub(super) fn check_peer(
        &mut self,
        now: Instant,
        carrier: &mut impl Carrier<Regions = R>,
    ) -> Option<Instant> {
        if self.keep_alive.next_check? <= now {
            self.schedule_keep_alive(now, carrier);
            self.check_silence(carrier);
            // An idle end uses up the peer's surplus credits, so that it can lend them to others.
            let used = self.credit.used();
            self.pacing.shedding = mem::replace(&mut self.keep_alive.frames_at_check, used) == used
                && self.peer.is_some_and(|peer| u16::from(peer.credits) <= MIN_CREDITS)
                && !self.shutdown.peer_has_closed();
            self.review_lanes();
            self.transmit(carrier);
        }
        self.keep_alive.next_check
    }

    fn check_silence(&mut self, carrier: &mut impl Carrier) {
        // A long request may take any time on a slow link. The adapter sees each packet of it
        // acknowledged, and fails it after the time-out if they stop.
        let in_flight = self.rendezvous.sending_len() + self.transfers.in_flight_len();
        let is_watched = self.config.is_acknowledged && in_flight > 0;
        if mem::take(&mut self.keep_alive.heard) || is_watched {
            self.keep_alive.silent_checks = 0;
            return;
        }
        self.keep_alive.silent_checks += 1;
        // An offer's answer may still be on its way, by whatever means.
        let peer_is_ready = self.credit.used() != 0 || self.credit.available() != 0;
        let allowed = match self.config.is_acknowledged {
            // It will not be probed, and has no need to wait for an answer to its close by now.
            _ if self.shutdown.peer_has_closed() => PROBES_PER_TIMEOUT / 2,
            _ if !peer_is_ready => 2 * PROBES_PER_TIMEOUT,
            true => PROBES_PER_TIMEOUT,
            false => {
                let unseen = in_flight + self.rendezvous.posted_len() + self.keep_alive.unproven;
                PROBES_PER_TIMEOUT
                    + (unseen / (LEN_PER_TIMEOUT / PROBES_PER_TIMEOUT as usize)) as u32
            }
        };
        if self.keep_alive.silent_checks > allowed {
            let time = self.config.keep_alive.unwrap_or_default().saturating_mul(allowed);
            let cause = format!(
                "the peer has shown no sign of life for {time:.1?}; `peer_timeout` sets how long \
                 it may take"
            );
            self.fail(lost(Loss::NoAnswer, cause), Certainty::Cause, carrier);
        } else if peer_is_ready
            && !self.shutdown.peer_has_closed()
            && !self.keep_alive.probing
            && carrier.send_room() > 0
        {
            self.keep_alive.probing = true;
            let posted =
                self.stage_probe(Probe::KeepAlive, carrier).and_then(|()| carrier.submit());
            self.check_post(posted, carrier);
        }
    }
}
