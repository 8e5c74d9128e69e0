//! Unicast routing: forwarding tables in which every switch reaches every LID, with no credit loop,
//! and with as few changes to the present tables as that allows.
//!
//! The routes to one LID form a `tree` over the switches of the `graph`. The part of each tree that
//! works today is kept, and the rest grows from it along the shortest and least loaded links. A rule
//! of `turns` says which link may follow which, and so keeps out credit loops. There are two rules:
//!
//! - `up_down` is a fixed order of the switches. Under it any tree can be completed, so it is the
//!   start on an empty subnet, and the last resort.
//! - `dependencies` allows any turn that closes no loop with the routes so far. It keeps routes that
//!   follow another order, such as another manager's, but may come to a dead end.

mod dependencies;
mod graph;
mod tree;
mod turns;
mod up_down;

pub use graph::Link;

use crate::fabric::routes::forwarding::NO_PORT;
use crate::{End, Topology};
use dependencies::Dependencies;
use graph::{Destination, Graph};
use tree::{Loads, Tree};
use turns::{AnyTurn, Turns};
use up_down::UpDown;

/// A switch's linear forwarding table: the output port for each LID, up to the highest in use.
pub type Table = Vec<u8>;

pub fn entry(table: &[u8], lid: u16) -> u8 {
    table.get(usize::from(lid)).copied().unwrap_or(NO_PORT)
}

/// The routing of one topology, whose switches are all connected.
pub struct Router {
    graph: Graph,
    order: UpDown,
    /// The hosts first.
    destinations: Vec<Destination>,
}

impl Router {
    pub fn new(topology: &Topology) -> Self {
        let graph = Graph::new(topology);
        let order = UpDown::new(topology, &graph);
        Self { graph, order, destinations: Destination::all(topology) }
    }

    /// The link from a switch towards the root of a multicast group's tree.
    pub fn multicast_parent(&self, switch: usize, lid: u16) -> Option<Link> {
        self.order.parent(switch, lid.into())
    }

    /// A table for each switch, given those that they have. `is_new` tells the links that have just
    /// come up, which take over their share of the routes.
    pub fn route(
        &self,
        topology: &Topology,
        present: &[&[u8]],
        is_new: impl Fn(End) -> bool,
    ) -> Vec<Table> {
        let new = Vec::from_iter(self.graph.links().map(|link| is_new(link.start(topology))));
        // No link is in service, or there is none.
        if new.iter().all(|&is_new| is_new) {
            return self.route_afresh();
        }
        if !new.contains(&true) {
            return self
                .keep_working(topology, present, present)
                .unwrap_or_else(|| self.follow_order(present));
        }
        let shifted = self.shift_onto(&new, present);
        let shifted = Vec::from_iter(shifted.iter().map(Vec::as_slice));
        let mut tables = self.keep_working(topology, &shifted, present);
        // An idle link is better than moving routes that work. But on a fat tree the order moves no
        // route between hosts, and there the even load counts for more.
        if tables.is_none() && !self.order.is_fat_tree() {
            tables = self.keep_working(topology, present, present);
        }
        tables.unwrap_or_else(|| self.follow_order(&shifted))
    }

    fn route_afresh(&self) -> Vec<Table> {
        self.follow_order(&vec![&[][..]; self.graph.switch_count()])
    }

    /// The present tables, with the routes that an empty subnet would send over the `new` links. So a
    /// cable that is put back gets the very routes that it had.
    fn shift_onto(&self, new: &[bool], present: &[&[u8]]) -> Vec<Table> {
        let mut tables = self.route_afresh();
        for destination in &self.destinations {
            let tree = Tree::working(&self.graph, destination, &tables, &mut AnyTurn);
            for (switch, table) in tables.iter_mut().enumerate() {
                if !tree.path(switch).any(|link| new[link.id]) {
                    table[usize::from(destination.lid)] = entry(present[switch], destination.lid);
                }
            }
        }
        tables
    }

    /// Completes `start` without changing a route that works, unless that takes a credit loop. `start`
    /// is the `present` tables, perhaps with routes shifted onto new links.
    fn keep_working(
        &self,
        topology: &Topology,
        start: &[&[u8]],
        present: &[&[u8]],
    ) -> Option<Vec<Table>> {
        let dependencies = |destinations, tables| {
            Dependencies::of(topology, &self.graph, &self.order, destinations, tables)
        };
        let all = &self.destinations[..];
        let mut used = dependencies(all, start);
        if used.follow_order(&self.graph) {
            return Some(self.follow_order(start));
        }
        if !used.has_loop() {
            return self.complete(start, all.len(), &mut used);
        }
        // OpenSM's default engine leaves loops among the routes to the switches' own LIDs. Those
        // carry next to nothing, and are no reason to move the routes of a subnet that works.
        let hosts = &all[..all.partition_point(|destination| destination.is_host)];
        let mut used = dependencies(hosts, start);
        let is_inherited = !used.has_loop() && dependencies(all, present).has_loop();
        is_inherited.then(|| self.complete(start, hosts.len(), &mut used))?
    }

    /// Keeps the routes of `start` that work and follow the up/down order, and adds the others.
    fn follow_order(&self, start: &[&[u8]]) -> Vec<Table> {
        let tables = self.complete(start, self.destinations.len(), &mut &self.order);
        tables.expect("every tree can be completed in the up/down order")
    }

    /// Grows each tree from its working part. `rule` holds for the first `ruled` destinations.
    fn complete(&self, start: &[&[u8]], ruled: usize, rule: &mut dyn Turns) -> Option<Vec<Table>> {
        let graph = &self.graph;
        // New routes must avoid the load of all that are kept, and not only of earlier ones.
        let mut loads = Loads::new(graph);
        for destination in self.destinations.iter().take_while(|it| it.is_host) {
            let tree = Tree::working(graph, destination, start, rule);
            (0..start.len()).for_each(|switch| loads.add(graph, &tree, switch));
        }
        let top = self.destinations.iter().map(|it| it.lid).max().unwrap_or(0);
        let mut tables = vec![vec![NO_PORT; usize::from(top) + 1]; start.len()];
        for (index, destination) in self.destinations.iter().enumerate() {
            let rule = if index < ruled { &mut *rule } else { &mut AnyTurn };
            let mut tree = Tree::working(graph, destination, start, rule);
            tree.grow(graph, start, &mut loads, rule);
            for (switch, table) in tables.iter_mut().enumerate() {
                table[usize::from(destination.lid)] = tree.port(switch)?;
            }
        }
        Some(tables)
    }
}
