//! [`Dependencies`]: the turns that a set of routes takes, in the audit's channel dependency graph. As
//! a rule, it allows every further turn that closes no cycle there.

use super::graph::{Destination, Graph, Link};
use super::tree::Tree;
use super::turns::{AnyTurn, Turns};
use super::up_down::UpDown;
use crate::Topology;
use crate::fabric::routes::channels::{Channels, PortSet};

pub struct Dependencies<'a> {
    order: &'a UpDown,
    channels: Channels,
    /// By link, the onward ports that have been found to close a cycle. They always will, since no
    /// dependency is ever removed.
    forbidden: Vec<PortSet>,
}

impl<'a> Dependencies<'a> {
    /// The turns of the routes to `destinations` that work in these tables.
    pub fn of(
        topology: &Topology,
        graph: &Graph,
        order: &'a UpDown,
        destinations: &[Destination],
        tables: &[&[u8]],
    ) -> Self {
        let forbidden = vec![PortSet::default(); graph.links().count()];
        let mut dependencies = Self { order, channels: Channels::new(topology), forbidden };
        for destination in destinations {
            let tree = Tree::working(graph, destination, tables, &mut AnyTurn);
            tree.turns().for_each(|(into, onward)| dependencies.take(into, onward));
        }
        dependencies
    }

    pub fn has_loop(&self) -> bool {
        self.channels.credit_loop().is_some()
    }

    /// Whether all turns so far follow the up/down order.
    pub fn follow_order(&self, graph: &Graph) -> bool {
        graph.links().all(|into| {
            let onward = self.onward(into.from, into.from_port).iter();
            onward
                .filter_map(|port| graph.link(into.to, port))
                .all(|onward| self.order.is_followed_by(into, onward))
        })
    }

    fn onward(&self, switch: usize, port: u8) -> PortSet {
        self.channels.of_switch[switch][usize::from(port)].onward
    }

    /// Whether a chain of dependencies leads from one link to another.
    fn leads(&self, from: &Link, to: &Link) -> bool {
        let mut seen = vec![PortSet::default(); self.channels.of_switch.len()];
        let mut pending = vec![(from.from, from.from_port)];
        while let Some((switch, port)) = pending.pop() {
            let channel = &self.channels.of_switch[switch][usize::from(port)];
            let next = channel.next_switch;
            if next == to.from && channel.onward.contains(to.from_port) {
                return true;
            }
            let unseen = channel.onward.iter().filter(|&port| seen[next].insert(port));
            pending.extend(unseen.map(|port| (next, port)));
        }
        false
    }
}

impl Turns for Dependencies<'_> {
    fn allows(&mut self, into: &Link, onward: &Link) -> bool {
        if self.onward(into.from, into.from_port).contains(onward.from_port) {
            return true;
        }
        if !self.forbidden[into.id].contains(onward.from_port) && !self.leads(onward, into) {
            return true;
        }
        self.forbidden[into.id].insert(onward.from_port);
        false
    }

    /// Turns that follow one order cannot block one another, so those make a dead end less likely.
    fn discourages(&self, into: &Link, onward: &Link) -> bool {
        !self.order.is_followed_by(into, onward)
            && !self.onward(into.from, into.from_port).contains(onward.from_port)
    }

    fn take(&mut self, into: &Link, onward: &Link) {
        self.channels.get(into.from, into.from_port).onward.insert(onward.from_port);
    }
}
