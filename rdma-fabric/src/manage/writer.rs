//! [`Writer`]: the last stage of a sweep, which writes what differs from the plan.
//!
//! The writes go in batches, and each waits for the one before. Links between switches are activated
//! before the tables send traffic over them, and hosts after the tables can carry theirs.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use rdma_wire::mad::smp::{ForwardingBlock, PartitionBlock, PortInfo, SwitchInfo};
use rdma_wire::mad::{Attribute, Header};

use super::ports::PortChange;
use super::subnet::{FIRST_MULTICAST_LID, Subnet};
use super::survey::{Survey, Switch};
use super::{DEFAULT_PARTITION, PACKET_LIFE, is_default_partition};
use crate::fabric::query::{Queries, Reply};
use crate::fabric::routes::forwarding::NO_PORT;
use crate::{End, Finding, FindingKind, Node, Topology};

/// The batches, in order.
#[derive(Clone, Copy)]
enum Batch {
    Addresses,
    Arm,
    ActivateTrunks,
    SwitchInfo,
    Tables,
    ActivateHosts,
}

/// The context of a write to this port, or to its switch.
#[derive(Clone, Copy)]
pub struct Write(End, Setting);

#[derive(Clone, Copy)]
enum Setting {
    PortInfo,
    Partitions,
    SwitchInfo,
    Table,
    State(u8),
    /// A read, to see whether the port has this state after all.
    CheckState(u8),
}

pub struct Writer {
    /// The batch that is being written.
    pub queries: Queries<Write>,
    batches: VecDeque<Queries<Write>>,
    has_written: bool,
    topology: Topology,
    findings: Vec<Finding>,
    /// What each port has failed to take first, and the status if it answered.
    failures: BTreeMap<End, (&'static str, Option<u16>)>,
    inactive: BTreeSet<End>,
}

impl Writer {
    pub fn new(
        survey: Survey,
        subnet: &Subnet,
        ports: Vec<PortChange>,
        management_key: u64,
    ) -> Self {
        let mut batches = Batches {
            topology: &survey.topology,
            queries: (0..=Batch::ActivateHosts as usize)
                .map(|_| Queries::new(management_key))
                .collect(),
        };
        for (end, _) in subnet.end_ports() {
            if let Some(block) = survey.partitions.get(&end).and_then(with_default_partition) {
                batches.set(Batch::Addresses, Write(end, Setting::Partitions), 0, &block);
            }
        }
        ports.into_iter().for_each(|change| batches.add_port(change));
        for (node, table) in subnet.topology.switches().iter().zip(&subnet.tables) {
            if let Some(switch) = survey.switches.get(&node.guid) {
                batches.add_switch(node, switch, table, subnet.multicast_capacity);
            }
        }
        Self {
            queries: Queries::new(management_key),
            has_written: batches.queries.iter().any(|batch| !batch.is_empty()),
            batches: batches.queries,
            topology: survey.topology,
            findings: survey.findings,
            failures: BTreeMap::new(),
            inactive: BTreeSet::new(),
        }
    }

    /// Returns false if none is left.
    pub fn start_next_batch(&mut self) -> bool {
        self.batches.pop_front().map(|batch| self.queries = batch).is_some()
    }

    pub fn handle_reply(&mut self, Write(end, setting): Write, reply: &Reply) {
        let state = || reply.read::<PortInfo>().map(|info| info.state);
        let (what, is_taken) = match setting {
            Setting::PortInfo => ("its settings", state().is_some()),
            Setting::Partitions => ("its P_Keys", reply.read::<PartitionBlock>().is_some()),
            Setting::SwitchInfo => ("its SwitchInfo", reply.read::<SwitchInfo>().is_some()),
            Setting::Table => ("its forwarding table", reply.read::<ForwardingBlock>().is_some()),
            // A port refuses the state that it has, so a lost response turns a retry into a refusal.
            Setting::State(wanted) if state().is_none() => {
                if let Some(route) = self.topology.route_to(end) {
                    let check = Write(end, Setting::CheckState(wanted));
                    self.queries.get::<PortInfo>(&route, end.port.into(), check);
                }
                return;
            }
            Setting::State(_) => return,
            Setting::CheckState(wanted) => {
                if state() < Some(wanted) {
                    self.inactive.insert(end);
                    let what = if wanted == PortInfo::ARMED {
                        "the state Armed"
                    } else {
                        "the state Active"
                    };
                    self.failures.entry(end).or_insert((what, None));
                }
                return;
            }
        };
        if !is_taken {
            let status = reply.0.map(|response| Header::of(&response).status & 0x7fff);
            self.failures.entry(end).or_insert((what, status));
        }
    }

    pub fn has_written(&self) -> bool {
        self.has_written
    }

    /// For a switch's own settings and table, ask about its port 0.
    pub fn has_failed_at(&self, end: End) -> bool {
        self.failures.contains_key(&end)
    }

    /// The ports that have not taken their next state.
    pub fn inactive_ports(&self) -> impl Iterator<Item = End> {
        self.inactive.iter().copied()
    }

    /// The findings of the whole sweep.
    pub fn findings(mut self) -> Vec<Finding> {
        for (end, (what, status)) in self.failures {
            let status = status.map_or(String::new(), |it| format!(" (status {it:#06x})"));
            self.findings.push(write_failed(&self.topology, end, &format!("{what}{status}")));
        }
        self.findings
    }
}

pub fn write_failed(topology: &Topology, end: End, what: &str) -> Finding {
    let message = format!("{} did not take {what}", topology.name_cable(end));
    let advice = "The manager will try again. If it lasts, check the link, and whether the node wants an M_Key.";
    Finding::critical(FindingKind::WriteFailed, message, advice).at(topology.both_ends(end))
}

/// The writes of each [`Batch`], while they are being collected.
struct Batches<'a> {
    topology: &'a Topology,
    queries: VecDeque<Queries<Write>>,
}

impl Batches<'_> {
    fn set(&mut self, batch: Batch, write: Write, modifier: u32, value: &impl Attribute) {
        if let Some(route) = self.topology.route_to(write.0) {
            self.queries[batch as usize].set(&route, modifier, value, write);
        }
    }

    fn add_port(&mut self, PortChange { end, mut wanted, first, states, .. }: PortChange) {
        if let Some(first) = first {
            self.set(Batch::Addresses, Write(end, Setting::PortInfo), end.port.into(), &first);
        }
        for &state in states {
            let batch = match state {
                PortInfo::ARMED => Batch::Arm,
                _ if self.topology.trunk_peer(end).is_some() => Batch::ActivateTrunks,
                _ => Batch::ActivateHosts,
            };
            wanted.state = state;
            self.set(batch, Write(end, Setting::State(state)), end.port.into(), &wanted);
        }
    }

    fn add_switch(&mut self, node: &Node, switch: &Switch, table: &[u8], multicast_capacity: u16) {
        let (end, mut info) = (node.end(0), switch.info.clone());
        // An empty table is a switch that no manager has set up.
        if switch.table.len() <= 1 {
            info.packet_life = PACKET_LIFE;
        }
        info.linear_top = table.len() as u16 - 1;
        let port = node.port(0).and_then(|port| port.live.info.as_ref());
        if port.is_some_and(|port| port.capabilities & PortInfo::HAS_MULTICAST_TOP != 0) {
            info.multicast_top =
                info.multicast_top.max(FIRST_MULTICAST_LID - 1 + multicast_capacity);
        }
        // Writing the flag back clears it.
        if info != switch.info || info.port_state_changed {
            self.set(Batch::SwitchInfo, Write(end, Setting::SwitchInfo), 0, &info);
        }
        for (index, wanted) in table.chunks(64).enumerate() {
            // Past the switch's present top the entries are unknown, and so they are written too.
            if switch.table.get(64 * index..64 * index + wanted.len()) != Some(wanted) {
                let mut block = ForwardingBlock::default();
                block.ports.fill(NO_PORT);
                block.ports[..wanted.len()].copy_from_slice(wanted);
                self.set(Batch::Tables, Write(end, Setting::Table), index as u32, &block);
            }
        }
    }
}

/// The block with the port a full member of the default partition, unless it is one already. The key
/// takes the place of a limited membership, or else a free one.
fn with_default_partition(present: &PartitionBlock) -> Option<PartitionBlock> {
    let place = |is_it: fn(u16) -> bool| present.keys.iter().position(|&key| is_it(key));
    let index = place(is_default_partition).or(place(|key| key & 0x7fff == 0)).unwrap_or(0);
    let mut block = present.clone();
    block.keys[index] = DEFAULT_PARTITION;
    (!present.keys.contains(&DEFAULT_PARTITION)).then_some(block)
}
