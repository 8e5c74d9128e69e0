//! [`Machine`]: the whole subnet manager, without I/O and without a clock.
//!
//! Its driver sends what `poll_query` gives, and passes on replies and requests. After each of those,
//! and at the `deadline`, it calls `advance`.

use std::collections::{HashSet, VecDeque};

use rdma_wire::mad::smp::{self, Notice, SmInfo};
use rdma_wire::mad::status::{BAD_VERSION, UNSUPPORTED_ATTRIBUTE};
use rdma_wire::mad::{Attribute, Header, Mad, method, sa};

use super::election::{Election, Message, Verdict};
use super::lids::Lids;
use super::master::Master;
use super::multicast::Block;
use super::roll_call::RollCall;
use super::schedule::{Outcome, Schedule};
use super::survey::check_size;
use super::sweep::{Attempt, Next, Stage, Sweeper};
use super::{Event, ManagerOptions, Time};
use crate::fabric::query::{Query, Reply};
use crate::fabric::walk::Walk;
use crate::{Finding, FindingKind};

/// Tells which part of the machine a reply is for.
pub enum Context {
    Election(Message),
    Multicast(Block),
    Sweep(Attempt),
}

/// Whether the local port has the IsSM capability, without which no other manager finds this one.
#[derive(Clone, Copy, PartialEq)]
enum Claim {
    Held,
    Lost,
    /// Each attempt causes a trap and so a sweep, which is why there is only one.
    Renewed,
}

pub struct Machine {
    management_key: u64,
    election: Election,
    schedule: Schedule,
    sweeper: Sweeper,
    /// Present while this manager is master.
    master: Option<Master>,
    /// Outlasts a term as master.
    lids: Lids,
    claim: Claim,
    events: VecDeque<Event>,
    reported_role: Option<Event>,
    /// The messages of the last sweep's findings.
    reported_faults: HashSet<String>,
}

impl Machine {
    pub fn new(guid: u64, management_key: u64, options: &ManagerOptions) -> Self {
        Self {
            management_key,
            election: Election::new(guid, options.priority, management_key),
            schedule: Schedule::new(options.interval),
            sweeper: Sweeper::new(management_key),
            master: None,
            lids: Lids::default(),
            claim: Claim::Held,
            events: VecDeque::new(),
            reported_role: None,
            reported_faults: HashSet::new(),
        }
    }

    pub fn poll_event(&mut self) -> Option<Event> {
        self.events.pop_front()
    }

    /// Whether the driver should claim the port anew. ibsim forgets the claim when a cable is plugged
    /// in, or when it notices that an earlier manager on the port was killed.
    pub fn poll_lost_claim(&mut self) -> bool {
        let is_lost = self.claim == Claim::Lost;
        if is_lost {
            self.claim = Claim::Renewed;
        }
        is_lost
    }

    pub fn request_sweep(&mut self, now: Time) {
        self.schedule.hurry(now);
    }

    /// The next query to send. Those that someone waits for go before the bulk of a sweep.
    pub fn poll_query(&mut self) -> Option<Query<Context>> {
        (self.election.queries.pop().map(|query| query.map(Context::Election)))
            .or_else(|| Some(self.master.as_mut()?.poll_query()?.map(Context::Multicast)))
            .or_else(|| Some(self.sweeper.poll_query()?.map(Context::Sweep)))
    }

    /// When `advance` is due, if nothing arrives before.
    pub fn deadline(&self) -> Option<Time> {
        let times = [self.schedule.due(), self.election.next_poll()];
        times.into_iter().flatten().min().filter(|_| self.sweeper.is_idle())
    }

    pub fn handle_reply(&mut self, now: Time, query: Query<Context>, reply: &Reply) {
        let Query { context, lid, request } = query;
        match context {
            Context::Sweep(context) => {
                self.sweeper.handle_reply(Query { context, lid, request }, reply)
            }
            Context::Election(message) => {
                if self.election.handle_reply(message, reply) {
                    self.schedule.hurry(now);
                }
            }
            Context::Multicast(block) => {
                if self.master.as_mut().is_some_and(|it| !it.multicast.handle_reply(block, reply)) {
                    self.schedule.retry(now);
                }
            }
        }
    }

    /// The response to any datagram from the port with the LID `from`, if it deserves one.
    pub fn handle_request(&mut self, now: Time, from: u16, mad: &Mad) -> Option<Vec<u8>> {
        if let Some(request) = sa::Request::new(mad) {
            return self.master.as_mut()?.administer(from, &request);
        }
        let header = Header::parse(mad).ok().filter(|header| method::is_request(header.method))?;
        if !matches!(header.class, smp::CLASS | smp::LID_ROUTED_CLASS) {
            return None;
        }
        let has_key = self.management_key == 0 || smp::management_key(mad) == self.management_key;
        let status = match (header.method, header.attribute) {
            _ if header.class_version != smp::CLASS_VERSION => BAD_VERSION,
            (method::TRAP, Notice::ID) => {
                self.handle_trap(now, &Notice::of(mad));
                return Some(smp::trap_repress(mad, self.management_key).to_vec());
            }
            (method::GET, SmInfo::ID) => 0,
            (method::SET, SmInfo::ID) if !has_key => return None,
            (method::SET, SmInfo::ID) => self.obey(now, header.modifier, &SmInfo::of(mad)),
            _ => UNSUPPORTED_ATTRIBUTE,
        };
        let mut response = smp::response(mad, status);
        if header.attribute == SmInfo::ID {
            self.election.info().put(&mut response);
        }
        Some(response.to_vec())
    }

    fn handle_trap(&mut self, now: Time, notice: &Notice) {
        // The other traps report errors and wrong keys, which no sweep can mend.
        let is_change = matches!(notice.number, Notice::LINK_STATE | Notice::LOCAL_CHANGE);
        if notice.is_generic && is_change && self.election.is_master() {
            self.schedule.hurry(now);
            if notice.number == Notice::LINK_STATE {
                self.sweeper.restart_reading();
            }
        }
    }

    /// Returns the status of the response.
    fn obey(&mut self, now: Time, command: u32, sender: &SmInfo) -> u16 {
        let outcome = self.election.command(command, sender);
        if outcome == Ok(true) {
            self.master.iter_mut().for_each(Master::forget_writes);
            self.schedule.hurry(now);
            self.sweeper.restart_reading();
        }
        self.report_role();
        outcome.err().unwrap_or(0)
    }

    /// Does what is due by now, and what the replies so far allow.
    pub fn advance(&mut self, now: Time) {
        while let Some(stage) = self.sweeper.take_finished() {
            match self.next_stage(now, stage) {
                Next::Stage(stage) => self.sweeper.enter(stage),
                Next::End(outcome, findings) => {
                    self.schedule.sweep_ended(now, outcome);
                    self.report_faults(findings);
                }
            }
        }
        if self.sweeper.is_idle() {
            match self.schedule.take_due(now) {
                true => self.sweeper.start(),
                false => self.election.poll(now),
            }
        }
    }

    fn next_stage(&mut self, now: Time, finished: Stage) -> Next {
        let next = match (finished, &mut self.master) {
            (Stage::Walk(walk), _) => walk.finish().map(|(topology, local)| {
                Next::Stage(Stage::RollCall(RollCall::new(topology, local, self.management_key)))
            }),
            (Stage::RollCall(call), _) => self.elect(now, call),
            (Stage::Survey(survey), Some(master)) => master
                .plan(survey, &mut self.lids, &mut self.events)
                .map(|writer| Next::Stage(Stage::Write(writer))),
            (Stage::Write(writer), Some(master)) => {
                Ok(master.continue_writing(writer, &mut self.events))
            }
            (_, None) => unreachable!("a master steps down only at a roll call"),
        };
        next.unwrap_or_else(|error| {
            let advice = "Nothing has been written. The manager will try again.";
            let finding = Finding::critical(FindingKind::Unmanageable, error.to_string(), advice);
            Next::End(Outcome::Unsettled, vec![finding])
        })
    }

    fn elect(&mut self, now: Time, mut call: RollCall) -> rdma::Result<Next> {
        self.claim = match self.claim {
            _ if !call.has_lost_claim() => Claim::Held,
            Claim::Held => Claim::Lost,
            unchanged => unchanged,
        };
        // A standby must not take a subnet that it cannot manage from one that can.
        if !self.election.is_master() {
            check_size(&call.topology)
                .inspect_err(|_| self.election.withdraw("the subnet is too large"))?;
        }
        let verdict = self.election.decide(now, &call);
        if !self.election.is_master() {
            self.master = None;
            self.lids.observe(&call.topology);
        }
        self.report_role();
        let outcome = match verdict {
            Verdict::Configure => {
                let master = self.master.get_or_insert_with(|| Master::new(self.management_key));
                return Ok(Next::Stage(Stage::Survey(master.survey(call)?)));
            }
            Verdict::SweepAgain => {
                return Ok(Next::Stage(Stage::Walk(Walk::new(self.management_key))));
            }
            Verdict::Contested(overdue) => {
                self.master.iter_mut().for_each(Master::forget_writes);
                call.findings.extend(overdue.map(|rival| {
                    let message = format!(
                        "the master on {rival} does not give way, so no port or route is changed"
                    );
                    let advice =
                        "Stop one of the two managers. The other may have an SM_Key other than 1.";
                    Finding::critical(FindingKind::SeveralMasters, message, advice)
                }));
                Outcome::Unsettled
            }
            Verdict::Wait => Outcome::Unsettled,
            Verdict::StandBy => Outcome::StandingBy,
            Verdict::NoLink => Outcome::NoLink,
        };
        Ok(Next::End(outcome, call.findings))
    }

    fn report_role(&mut self) {
        let role = self.election.report();
        if role != self.reported_role {
            self.events.extend(role.clone());
            self.reported_role = role;
        }
    }

    fn report_faults(&mut self, findings: Vec<Finding>) {
        let messages = findings.iter().map(|finding| finding.message.clone()).collect();
        let reported = std::mem::replace(&mut self.reported_faults, messages);
        let new = findings.into_iter().filter(|finding| !reported.contains(&finding.message));
        self.events.extend(new.map(Event::Fault));
    }
}
