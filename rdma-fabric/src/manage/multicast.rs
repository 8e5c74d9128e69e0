//! [`Multicast`]: keeps the switches' multicast forwarding tables in step with the groups.
//!
//! A group's tree is the part of a spanning tree that lies between its members. That tree follows the
//! up/down order, so it adds no credit loop to unicast routes that follow it too.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::iter::successors;
use std::mem;

use rdma_wire::mad::smp::MulticastBlock;

use super::administrator::{Group, Groups};
use super::subnet::{FIRST_MULTICAST_LID, Subnet};
use super::survey::Survey;
use super::writer::write_failed;
use crate::fabric::query::{Queries, Query, Reply};
use crate::{End, Finding, Guid};

const GROUPS_PER_BLOCK: u16 = 32;
const PORTS_PER_BLOCK: u8 = 16;
/// Writes over a pulled cable must leave room in the window for the sweep that finds another way.
const MAX_IN_FLIGHT: usize = 4;

/// Names one [`MulticastBlock`] of a switch.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Block {
    switch: Guid,
    /// Which groups.
    index: u16,
    /// Which ports.
    position: u8,
}

pub struct Multicast {
    queries: Queries<Block>,
    /// The blocks that are queued or on their way. No block is planned anew until these are done, so
    /// a late retry cannot undo a newer write, and a burst of joins takes few writes.
    pending: HashSet<Block>,
    /// What the switches are known to hold.
    written: HashMap<Block, MulticastBlock>,
    /// The indices of the blocks in which a group has had members. The others are left as the last
    /// master wrote them.
    used: BTreeSet<u16>,
    /// Those that may be out of date.
    stale: BTreeSet<u16>,
    failed: BTreeSet<Guid>,
}

impl Multicast {
    pub fn new(management_key: u64) -> Self {
        Self {
            queries: Queries::new(management_key),
            pending: HashSet::new(),
            written: HashMap::new(),
            used: BTreeSet::new(),
            stale: BTreeSet::new(),
            failed: BTreeSet::new(),
        }
    }

    /// Has every tree checked against the subnet of a new sweep.
    pub fn follow(&mut self, survey: &Survey) {
        let is_known = |switch| survey.switches.get(&switch).is_some_and(|it| it.is_known);
        self.written.retain(|block, _| is_known(block.switch));
        self.stale.clone_from(&self.used);
        // Their routes may lead over a cable that is gone.
        while let Some(query) = self.queries.pop() {
            self.pending.remove(&query.context);
            self.written.remove(&query.context);
        }
    }

    pub fn poll_query(&mut self, subnet: &Subnet, groups: &mut Groups) -> Option<Query<Block>> {
        for index in groups.take_changed().map(|lid| (lid - FIRST_MULTICAST_LID) / GROUPS_PER_BLOCK)
        {
            self.used.insert(index);
            self.stale.insert(index);
        }
        while self.pending.is_empty() {
            let index = self.stale.pop_first()?;
            self.plan(subnet, groups, index);
        }
        if self.pending.len().saturating_sub(self.queries.len()) >= MAX_IN_FLIGHT {
            return None;
        }
        self.queries.pop()
    }

    /// Returns whether the write succeeded. If not, the next sweep repeats it.
    pub fn handle_reply(&mut self, block: Block, reply: &Reply) -> bool {
        self.pending.remove(&block);
        let is_taken = reply.read::<MulticastBlock>().is_some();
        if !is_taken {
            self.written.remove(&block);
            self.failed.insert(block.switch);
        }
        is_taken
    }

    /// A finding for each switch of the subnet at which a write has failed since the last call.
    pub fn take_findings(&mut self, subnet: &Subnet) -> impl Iterator<Item = Finding> {
        let switches =
            mem::take(&mut self.failed).into_iter().filter_map(|it| subnet.topology.node(it));
        switches.map(|switch| write_failed(&subnet.topology, switch.end(0), "its multicast table"))
    }

    /// Queues the writes for the groups of one block.
    fn plan(&mut self, subnet: &Subnet, groups: &Groups, index: u16) {
        let mut wanted = HashMap::<Block, MulticastBlock>::new();
        for slot in 0..GROUPS_PER_BLOCK {
            let Some(group) =
                groups.with_lid(FIRST_MULTICAST_LID + index * GROUPS_PER_BLOCK + slot)
            else {
                continue;
            };
            for End { node: switch, port } in outputs(subnet, group) {
                let block = wanted.entry(Block { switch, index, position: port / PORTS_PER_BLOCK });
                block.or_default().masks[usize::from(slot)] |= 1 << (port % PORTS_PER_BLOCK);
            }
        }
        let empty = MulticastBlock::default();
        for switch in subnet.topology.switches() {
            let Some(route) = subnet.topology.route_to(switch.end(0)) else { continue };
            for position in 0..=switch.port_count / PORTS_PER_BLOCK {
                let block = Block { switch: switch.guid, index, position };
                let masks = wanted.get(&block).unwrap_or(&empty);
                if self.written.insert(block, masks.clone()).as_ref() != Some(masks) {
                    self.queries.set(
                        &route,
                        u32::from(position) << 28 | u32::from(index),
                        masks,
                        block,
                    );
                    self.pending.insert(block);
                }
            }
        }
    }
}

/// The switch ports by which a group's packets leave: those of its tree, and those to the members that
/// receive.
fn outputs(subnet: &Subnet, group: &Group) -> Vec<End> {
    let topology = &subnet.topology;
    let parent = |switch| subnet.router.multicast_parent(switch, group.lid());
    let (mut outputs, mut members_below, mut members) =
        (Vec::new(), BTreeMap::<usize, usize>::new(), 0);
    for (member, receives) in group.members() {
        let Some(last_hop) = topology.last_hop(member) else { continue };
        outputs.extend(receives.then_some(last_hop));
        members += 1;
        for switch in successors(Some(topology.position(last_hop.node)), |&it| Some(parent(it)?.to))
        {
            *members_below.entry(switch).or_default() += 1;
        }
    }
    // A link belongs to the tree if there are members on both sides of it.
    let between = members_below.into_iter().filter(|&(_, below)| below < members);
    for link in between.filter_map(|(switch, _)| parent(switch)) {
        outputs.extend([link.start(topology), topology.nodes()[link.to].end(link.to_port)]);
    }
    outputs
}
