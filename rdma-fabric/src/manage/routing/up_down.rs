//! Up/down routing. The switches are put in an order, and a link to an earlier switch leads *up*. No
//! route goes up after it has gone down, so no credit loop can form. Every switch but the first, the
//! root, has a link up, so each can reach every other.
//!
//! On a fat tree the root is a leaf. With a spine as root, a route over any other spine would go down
//! and then up. From the leaf, the order runs through the tiers above it and then back down through
//! the rest. That allows every shortest path between leaves, and also the routes from spine to spine,
//! which go through the root. On any other topology the order is breadth first.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};

use super::graph::{Graph, Link};
use super::turns::Turns;
use crate::Topology;

pub struct UpDown {
    /// Each switch's place in the order.
    ranks: Vec<usize>,
    /// Each switch's links up that lead to the root soonest.
    parents: Vec<Vec<Link>>,
    is_fat_tree: bool,
}

impl UpDown {
    pub fn new(topology: &Topology, graph: &Graph) -> Self {
        let (levels, count) = (topology.levels(), graph.switch_count());
        let is_fat_tree = levels.is_some();
        // A management switch has no tier, which sorts below the leaves.
        let tiers = levels.unwrap_or_else(|| vec![Some(0); count]);
        let leaves = (0..count).filter(|&switch| tiers[switch] == Some(0));
        let root =
            leaves.max_by_key(|&it| (graph.exits[it].len(), Reverse(topology.nodes()[it].guid)));

        let (mut order, mut ranks) = (Vec::new(), vec![usize::MAX; count]);
        // The highest tier first, and within a tier the switch that was found first.
        let mut frontier = BinaryHeap::from_iter(root.map(|root| (tiers[root], Reverse(0), root)));
        while let Some((.., switch)) = frontier.pop() {
            // Each switch brings all those above it along, tier by tier.
            let mut above = VecDeque::from([switch]);
            while let Some(switch) = above.pop_front() {
                if ranks[switch] != usize::MAX {
                    continue;
                }
                ranks[switch] = order.len();
                order.push(switch);
                for &Link { to, .. } in &graph.exits[switch] {
                    match tiers[to] > tiers[switch] {
                        true => above.push_back(to),
                        false => frontier.push((tiers[to], Reverse(order.len()), to)),
                    }
                }
            }
        }

        let (mut depths, mut parents) = (vec![0; count], vec![Vec::new(); count]);
        for &switch in &order {
            let up = || graph.exits[switch].iter().filter(|link| ranks[link.to] < ranks[switch]);
            let Some(least) = up().map(|link| depths[link.to]).min() else { continue };
            parents[switch] = up().filter(|link| depths[link.to] == least).copied().collect();
            parents[switch].sort_by_key(|link| ranks[link.to]);
            depths[switch] = least + 1;
        }
        Self { ranks, parents, is_fat_tree }
    }

    pub fn is_fat_tree(&self) -> bool {
        self.is_fat_tree
    }

    /// A link up from any switch but the root. The links for one `choice` form a spanning tree, whose
    /// paths all follow the order. Different choices spread over the links.
    pub fn parent(&self, switch: usize, choice: usize) -> Option<Link> {
        let parents = &self.parents[switch];
        Some(parents[choice.checked_rem(parents.len())?])
    }

    pub fn is_followed_by(&self, into: &Link, onward: &Link) -> bool {
        self.leads_up(into) || !self.leads_up(onward)
    }

    fn leads_up(&self, link: &Link) -> bool {
        self.ranks[link.to] < self.ranks[link.from]
    }
}

impl Turns for &UpDown {
    fn allows(&mut self, into: &Link, onward: &Link) -> bool {
        self.is_followed_by(into, onward)
    }
}
