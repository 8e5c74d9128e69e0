//! [`Tree`]: the routes of all switches to one LID, and how the missing ones are chosen.

use std::iter::successors;
use std::mem;

use super::entry;
use super::graph::{Destination, Graph, Link};
use super::turns::Turns;

/// How many paths between hosts use each link.
pub struct Loads(Vec<u64>);

impl Loads {
    pub fn new(graph: &Graph) -> Self {
        Self(vec![0; graph.links().count()])
    }

    /// Adds the paths of one switch's hosts along a tree.
    pub fn add(&mut self, graph: &Graph, tree: &Tree, switch: usize) {
        if tree.destination.is_host && graph.hosts[switch] > 0 {
            tree.path(switch).for_each(|link| self.0[link.id] += graph.hosts[switch]);
        }
    }

    fn along(&self, tree: &Tree, switch: usize) -> u64 {
        tree.path(switch).map(|link| self.0[link.id]).sum()
    }
}

pub struct Tree<'a> {
    destination: &'a Destination,
    /// By switch, the link that it forwards on. The destination's own switch has none.
    next: Vec<Option<&'a Link>>,
    /// By switch, the number of links to the destination's switch, if it has a route.
    hops: Vec<Option<usize>>,
}

impl<'a> Tree<'a> {
    /// The routes in `tables` that arrive, and take only turns that `rule` allows.
    pub fn working(
        graph: &'a Graph,
        destination: &'a Destination,
        tables: &[impl AsRef<[u8]>],
        rule: &mut dyn Turns,
    ) -> Self {
        let count = graph.switch_count();
        let mut tree = Self { destination, next: vec![None; count], hops: vec![None; count] };
        let (mut seen, mut trail) = (vec![false; count], Vec::new());
        (tree.hops[destination.switch], seen[destination.switch]) = (Some(0), true);
        for mut switch in 0..count {
            while !mem::replace(&mut seen[switch], true) {
                let port = entry(tables[switch].as_ref(), destination.lid);
                let Some(link) = graph.link(switch, port) else { break };
                trail.push(link);
                switch = link.to;
            }
            while let Some(link) = trail.pop() {
                if tree.may_join(link, rule) {
                    tree.join(link);
                }
            }
        }
        tree
    }

    fn may_join(&self, link: &Link, rule: &mut dyn Turns) -> bool {
        self.hops[link.to].is_some()
            && self.next[link.to].is_none_or(|onward| rule.allows(link, onward))
    }

    fn join(&mut self, link: &'a Link) {
        self.next[link.from] = Some(link);
        self.hops[link.from] = self.hops[link.to].map(|hops| hops + 1);
    }

    /// The links from a switch to the destination.
    pub fn path(&self, switch: usize) -> impl Iterator<Item = &'a Link> {
        successors(self.next[switch], |link| self.next[link.to])
    }

    pub fn turns(&self) -> impl Iterator<Item = (&'a Link, &'a Link)> {
        self.next.iter().flatten().filter_map(|&into| Some((into, self.next[into.to]?)))
    }

    /// A switch's entry for the destination, if it has a route.
    pub fn port(&self, switch: usize) -> Option<u8> {
        self.hops[switch]?;
        Some(self.next[switch].map_or(self.destination.port, |link| link.from_port))
    }

    /// Gives routes to the switches that have none, ring by ring outwards from the destination. So each
    /// takes a shortest way, and of those the one with the least [`Cost`].
    ///
    /// In the up/down order this leaves no switch out. The earliest switch that has a route can only
    /// route down, so the one above it may join, and so on up to the root. Any other can go up.
    pub fn grow(
        &mut self,
        graph: &'a Graph,
        tables: &[&[u8]],
        loads: &mut Loads,
        rule: &mut dyn Turns,
    ) {
        let count = graph.switch_count();
        let missing = Vec::from_iter((0..count).filter(|&switch| self.hops[switch].is_none()));
        if missing.is_empty() {
            return;
        }
        // In a new tree all switches see the same loads, so in a fat tree they agree on one way down,
        // which is then that host's own. A repair has no free way to take, and spreads out instead.
        let is_repair = missing.len() + 1 < count;
        let mut rings = vec![Vec::new(); count + 1];
        for (switch, hops) in self.hops.iter().enumerate() {
            hops.iter().for_each(|&hops| rings[hops].push(switch));
        }
        // By switch: the load of its path, its place in its ring, and the last ring that it has tried.
        let (mut path_loads, mut places, mut tried) =
            (vec![0; count], vec![0; count], vec![None; count]);

        for distance in 0..count {
            let ring = mem::take(&mut rings[distance]);
            for (place, &switch) in ring.iter().enumerate() {
                (path_loads[switch], places[switch]) = (loads.along(self, switch), place);
            }
            for &Link { to: switch, .. } in ring.iter().flat_map(|&switch| &graph.exits[switch]) {
                if self.hops[switch].is_some() || tried[switch].replace(distance) == Some(distance)
                {
                    continue;
                }
                let (present, mut best) = (entry(tables[switch], self.destination.lid), None);
                for link in
                    graph.exits[switch].iter().filter(|it| self.hops[it.to] == Some(distance))
                {
                    let onward_load =
                        if is_repair { loads.along(self, link.to) } else { path_loads[link.to] };
                    let cost = Cost {
                        is_discouraged: self.next[link.to]
                            .is_some_and(|it| rule.discourages(link, it)),
                        changes_entry: link.from_port != present,
                        load: loads.0[link.id] + onward_load,
                        place: places[link.to],
                    };
                    if best.is_none_or(|(least, _)| cost < least) && self.may_join(link, rule) {
                        best = Some((cost, link));
                    }
                }
                let Some((_, link)) = best else { continue };
                self.next[link.to].into_iter().for_each(|onward| rule.take(link, onward));
                self.join(link);
                rings[distance + 1].push(switch);
                if is_repair {
                    loads.add(graph, self, switch);
                }
            }
        }
        if !is_repair {
            missing.into_iter().for_each(|switch| loads.add(graph, self, switch));
        }
    }
}

/// What speaks against a link, with the weightiest first.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
struct Cost {
    is_discouraged: bool,
    changes_entry: bool,
    /// Of the link and of the path that follows.
    load: u64,
    /// Ties go to the neighbour that was reached first. That gives all switches the same answer, however
    /// their cables are numbered.
    place: usize,
}
