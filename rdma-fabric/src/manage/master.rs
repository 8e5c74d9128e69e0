//! [`Master`]: what a subnet manager keeps for one term as master, and its part of each sweep.

use std::collections::{HashMap, HashSet, VecDeque};
use std::mem;

use rdma::Result;
use rdma_wire::mad::sa::Request;

use super::administrator::{self, Groups};
use super::configure::configure;
use super::lids::Lids;
use super::multicast::{Block, Multicast};
use super::roll_call::RollCall;
use super::routing::Table;
use super::schedule::Outcome;
use super::subnet::Subnet;
use super::survey::Survey;
use super::sweep::{Next, Stage};
use super::trunks::Trunks;
use super::writer::Writer;
use super::{Changes, Event, ports};
use crate::fabric::query::Query;
use crate::{End, FindingKind, Guid};

pub struct Master {
    management_key: u64,
    /// The subnet of the latest plan. Hosts are answered from it while it is being written, since
    /// they ask the moment that their ports are Active.
    subnet: Option<Subnet>,
    groups: Groups,
    pub multicast: Multicast,
    trunks: Trunks,
    /// The forwarding tables that the switches are known to have, which saves reading them again.
    tables: HashMap<Guid, Table>,
    /// The end ports that have registered with this master, or have been told to.
    registered: HashSet<End>,
    /// What the last sweep set out to change. Trying that again is not reported again.
    changes: Changes,
    is_up: bool,
}

impl Master {
    pub fn new(management_key: u64) -> Self {
        Self {
            management_key,
            subnet: None,
            groups: Groups::default(),
            multicast: Multicast::new(management_key),
            trunks: Trunks::default(),
            tables: HashMap::new(),
            registered: HashSet::new(),
            changes: Changes::default(),
            is_up: false,
        }
    }

    /// For when another master may have written to the subnet.
    pub fn forget_writes(&mut self) {
        self.tables.clear();
        self.registered.clear();
    }

    /// There is no response before the first plan. Linux would take a busy status for a failure, but
    /// it waits for one that is late.
    pub fn administer(&mut self, from: u16, request: &Request) -> Option<Vec<u8>> {
        Some(administrator::respond(self.subnet.as_ref()?, &mut self.groups, from, request))
    }

    pub fn poll_query(&mut self) -> Option<Query<Block>> {
        self.multicast.poll_query(self.subnet.as_ref()?, &mut self.groups)
    }

    pub fn survey(&self, call: RollCall) -> Result<Survey> {
        let RollCall { topology, local, findings, .. } = call;
        let mut survey = Survey::new(topology, local, self.tables.clone(), self.management_key)?;
        survey.findings = findings;
        Ok(survey)
    }

    /// Works out and audits the subnet as it should be, and returns the writes that make it so.
    pub fn plan(
        &mut self,
        mut survey: Survey,
        lids: &mut Lids,
        events: &mut VecDeque<Event>,
    ) -> Result<Writer> {
        let (subnet, _) = configure(&mut survey, lids, &mut self.trunks)?;
        let ports = ports::changes(&survey, &subnet, &self.registered);
        let changes = Changes::new(&survey, &subnet, &ports);
        if !changes.is_empty() && (self.is_up || changes != self.changes) {
            events.push_back(Event::Changing(changes.clone()));
        }
        self.is_up &= changes.is_empty();
        self.changes = changes;
        // Until the writes are done, nobody knows what the switches hold.
        self.tables.clear();
        // A port that is gone loses its memberships now, even if this sweep does not finish.
        self.registered.retain(|&end| subnet.has_lid(end));
        self.groups.follow(&survey, &subnet);
        self.multicast.follow(&survey);
        let writer = Writer::new(survey, &subnet, ports, self.management_key);
        self.subnet = Some(subnet);
        Ok(writer)
    }

    /// Goes on after one batch of writes.
    pub fn continue_writing(&mut self, mut writer: Writer, events: &mut VecDeque<Event>) -> Next {
        let subnet = self.subnet.as_ref().expect("the writer came with a subnet");
        // The tables must not be written if they count on a link that has not come up.
        let mut lost_trunk = false;
        for end in writer.inactive_ports() {
            if let Some(peer) = subnet.topology.trunk_peer(end) {
                self.trunks.mark_stuck([end, peer]);
                lost_trunk = true;
            }
        }
        if lost_trunk {
            return Next::End(Outcome::Unsettled, writer.findings());
        }
        if writer.start_next_batch() {
            return Next::Stage(Stage::Write(writer));
        }

        self.trunks.mark_routed(&subnet.topology);
        let tables = subnet.topology.switches().iter().zip(&subnet.tables);
        let written = tables.filter(|(switch, _)| !writer.has_failed_at(switch.end(0)));
        self.tables = written.map(|(switch, table)| (switch.guid, table.clone())).collect();
        let end_ports = subnet.topology.end_ports().map(|(end, _)| end);
        self.registered = end_ports.filter(|&end| !writer.has_failed_at(end)).collect();

        let has_written = writer.has_written();
        let mut findings = writer.findings();
        findings.extend(self.multicast.take_findings(subnet));
        let has = |kind| findings.iter().any(|finding| finding.kind == kind);
        if !has(FindingKind::WriteFailed) && !mem::replace(&mut self.is_up, true) {
            events.push_back(Event::Up { summary: subnet.topology.summary() });
        }
        let is_unsettled =
            has_written || has(FindingKind::WriteFailed) || has(FindingKind::Unanswered);
        Next::End(if is_unsettled { Outcome::Unsettled } else { Outcome::Settled }, findings)
    }
}
