//! Recognizing a fat tree.

use std::collections::{HashSet, VecDeque};

use serde::Serialize;

use super::{Guid, Node, Rate, Topology};

/// The switches at one height of a fat tree.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Tier {
    /// Its switches.
    pub switches: Vec<Guid>,
    /// The data rate of their links towards the hosts, in Gb/s.
    pub down_gbps: f64,
    /// That of their links to the tier above.
    pub up_gbps: f64,
    /// The first over the second, except at the top. Up to 1, the tier does not block.
    pub oversubscription: Option<f64>,
    /// The same for its worst switch.
    pub worst_oversubscription: Option<f64>,
}

impl Topology {
    /// The tiers from the leaves up, or none unless the switches form a tree of at least two, in
    /// which every cable between switches joins adjacent tiers.
    pub fn tiers(&self) -> Vec<Tier> {
        let Some(levels) = self.levels() else { return Vec::new() };
        let empty = Tier {
            switches: Vec::new(),
            down_gbps: 0.0,
            up_gbps: 0.0,
            oversubscription: None,
            worst_oversubscription: None,
        };
        let mut tiers = vec![empty; levels.iter().max().map_or(0, |top| top + 1)];
        for (switch, &level) in self.switches().iter().zip(&levels) {
            let (mut down, mut up) = (0.0, 0.0);
            for port in &switch.ports {
                let Some(peer) = port.peer else { continue };
                let leads_up = levels.get(self.position(peer.node)).is_some_and(|&it| it > level);
                *if leads_up { &mut up } else { &mut down } += port.rate.map_or(0.0, Rate::gbps);
            }
            let tier = &mut tiers[level];
            tier.switches.push(switch.guid);
            tier.down_gbps += down;
            tier.up_gbps += up;
            if tier.up_gbps > 0.0 {
                tier.oversubscription = Some(tier.down_gbps / tier.up_gbps);
            }
            if up > 0.0 && tier.worst_oversubscription.is_none_or(|worst| down / up > worst) {
                tier.worst_oversubscription = Some(down / up);
            }
        }
        tiers
    }

    /// The tier of each switch, from 0, in a fat tree.
    pub(crate) fn levels(&self) -> Option<Vec<usize>> {
        let switches = self.switches();
        let hosts = |switch| self.neighbours(switch).filter(|&it| it >= switches.len()).count();
        let hosts: Vec<_> = switches.iter().map(hosts).collect();
        // Management hosts often hang on upper switches, which does not make those leaves.
        let many = hosts.iter().max()?.div_ceil(2).max(1);
        [1, many].into_iter().find_map(|least| {
            let levels = self.distances(self.leaves(|index| hosts[index] >= least));
            let levels: Vec<_> = levels.into_iter().collect::<Option<_>>()?;
            let is_layered = switches.iter().zip(&levels).all(|(switch, level)| {
                self.adjacent_switches(switch).all(|other| level.abs_diff(levels[other]) == 1)
            });
            (is_layered && levels.contains(&1)).then_some(levels)
        })
    }

    /// The switches with hosts, and those that are cabled like one of them, but stand empty.
    fn leaves(&self, has_hosts: impl Fn(usize) -> bool) -> Vec<usize> {
        let uplinks = |switch| {
            let mut others: Vec<_> = self.adjacent_switches(switch).collect();
            others.sort_unstable();
            others.dedup();
            others
        };
        let uplinks: Vec<_> = self.switches().iter().map(uplinks).collect();
        let all = 0..uplinks.len();
        let of_leaves: HashSet<_> =
            all.clone().filter(|&it| has_hosts(it)).map(|it| &uplinks[it]).collect();
        all.filter(|&index| of_leaves.contains(&uplinks[index])).collect()
    }

    pub(super) fn adjacent_switches(&self, node: &Node) -> impl Iterator<Item = usize> {
        let count = self.switches().len();
        self.neighbours(node).filter(move |&index| index < count)
    }

    /// How many cables each switch is from the nearest of `starts`.
    pub(super) fn distances(&self, starts: impl IntoIterator<Item = usize>) -> Vec<Option<usize>> {
        let mut distances = vec![None; self.switches().len()];
        let mut queue: VecDeque<_> = starts.into_iter().map(|start| (start, 0)).collect();
        while let Some((index, distance)) = queue.pop_front() {
            if distances[index].is_none() {
                distances[index] = Some(distance);
                queue.extend(
                    self.adjacent_switches(&self.nodes[index]).map(|it| (it, distance + 1)),
                );
            }
        }
        distances
    }
}
