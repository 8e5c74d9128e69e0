//! `--verify` for the bandwidth tests. The traffic runs in rounds that use each slot once, and the
//! ends wait for each other before and after, so that no slot is reused until it has been checked.

use std::collections::HashSet;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

use super::pair::Action;
use super::rig::Rig;
use super::stream::{Quota, Round, Stream};
use super::verify::{Checker, Filling, Message};
use crate::options::Options;
use crate::plan::Length;
use crate::stats::Measurement;
use crate::supervise::Supervisor;

pub struct Rounds<'a> {
    pub rig: &'a mut Rig,
    pub options: &'a Options,
    pub checker: &'a mut Checker,
    pub leads: bool,
}

impl Rounds<'_> {
    pub fn run(&mut self, supervisor: &mut Supervisor<'_>, total: &mut Measurement) -> Result<()> {
        let (plan, size, start) = (&self.options.plan, supervisor.size, Instant::now());
        let (slots, _) = self.rig.layout.slots.unwrap_or((1, 0));
        let (sends, is_target) =
            (self.leads || plan.bidirectional, !self.leads || plan.bidirectional);
        let mut first = 0;
        loop {
            let wanted = match plan.length {
                Length::Iterations(count) => (count - first).min(slots.into()),
                Length::Timed { seconds, .. }
                    if start.elapsed() > Duration::from_secs(seconds.into()) =>
                {
                    0
                }
                _ => slots.into(),
            };
            self.each_slot(first, wanted, |rounds, slot| {
                rounds.prepare(slot, size as usize, sends, is_target)
            })?;
            self.rig.post_receives()?;
            let count = wanted.min(supervisor.control.swap_number(wanted)?);
            if count == 0 {
                break;
            }
            let quota = Quota {
                sends: if sends { count } else { 0 },
                receives: if is_target && plan.consumes_receives() { count } else { 0 },
            };
            let round =
                Round { checker: self.checker, leads: self.leads, first, arrived: HashSet::new() };
            let mut stream =
                Stream::new(self.rig, self.options, supervisor.clock, size, quota, Some(round))?;
            supervisor.length = Length::Iterations(count);
            supervisor.run(&mut stream, total, |_| Ok(()))?;
            ensure!(stream.missing() == 0, "--verify: {} messages were lost", stream.missing());
            supervisor.control.swap_number(count)?;
            self.each_slot(first, count, |rounds, slot| {
                rounds.check(slot, size as usize, sends, is_target)
            })?;
            first += count;
        }
        if self.rig.action.is_atomic() && is_target {
            let target = self.rig.layout.target();
            let mut uncounted = Checker::default();
            self.rig.lanes.iter().try_for_each(|lane| {
                uncounted.check_word(&lane.region, lane.base + target, first)
            })?;
        }
        Ok(())
    }

    fn each_slot(
        &mut self,
        first: u64,
        count: u64,
        mut visit: impl FnMut(&mut Self, Slot) -> Result<()>,
    ) -> Result<()> {
        let (_, stride) = self.rig.layout.slots.unwrap_or((1, 0));
        for lane in 0..self.rig.lanes.len() {
            for index in 0..count {
                let source = self.rig.lanes[lane].base + index as usize * stride;
                let outgoing = Message { from_leader: self.leads, lane, number: first + index };
                // What a READ finds was put there once, at the start, slot by slot.
                let number = if self.rig.action == Action::Read { index } else { outgoing.number };
                let incoming = Message { from_leader: !self.leads, lane, number };
                visit(
                    self,
                    Slot {
                        lane,
                        source,
                        target: source + self.rig.layout.target(),
                        outgoing,
                        incoming,
                    },
                )?;
            }
        }
        Ok(())
    }

    fn prepare(&mut self, slot: Slot, size: usize, sends: bool, is_target: bool) -> Result<()> {
        let (region, action) = (&self.rig.lanes[slot.lane].region, self.rig.action);
        if sends && action.fetches() {
            self.checker.fill(region, slot.source, size, Filling::Unlike(slot.incoming))?;
        } else if sends {
            self.checker.fill(region, slot.source, size, Filling::Like(slot.outgoing))?;
        }
        if is_target && matches!(action, Action::Write | Action::WriteWithImmediate) {
            self.checker.fill(region, slot.target, size, Filling::Unlike(slot.incoming))?;
        }
        Ok(())
    }

    /// Received messages were checked as they arrived.
    fn check(&mut self, slot: Slot, size: usize, sends: bool, is_target: bool) -> Result<()> {
        let region = &self.rig.lanes[slot.lane].region;
        match self.rig.action {
            Action::Write if is_target => {
                self.checker.check_landed(region, slot.target, size, slot.incoming)
            }
            Action::WriteWithImmediate if is_target => {
                self.checker.check(region, slot.target, size, slot.incoming)
            }
            Action::Read if sends => self.checker.check(region, slot.source, size, slot.incoming),
            Action::FetchAdd | Action::CompareSwap if sends => {
                self.checker.check_word(region, slot.source, slot.outgoing.number)
            }
            _ => Ok(()),
        }
    }
}

#[derive(Clone, Copy)]
struct Slot {
    lane: usize,
    source: usize,
    target: usize,
    outgoing: Message,
    incoming: Message,
}
