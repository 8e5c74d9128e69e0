//! [`Trunks`]: which links between switches are new, and which cannot be activated.
//!
//! Routes that work are never moved, except onto a link that has just come into service.

use std::collections::HashSet;

use crate::{End, Guid, Topology};

/// A set of links has both ends of each.
#[derive(Default)]
pub struct Trunks {
    /// Those that the tables were written for, and that have been Active since.
    routed: HashSet<End>,
    /// Those that have failed to become Active.
    stuck: HashSet<End>,
    /// The switches that the tables were written for.
    switches: HashSet<Guid>,
}

fn ends(topology: &Topology) -> impl Iterator<Item = End> {
    topology.ports().filter_map(|(end, _)| topology.trunk_peer(end))
}

impl Trunks {
    /// Brings the sets up to date with a walk.
    pub fn observe(&mut self, topology: &Topology) {
        let is_active = |end: &End| topology.both_ends(*end).all(|end| topology[end].is_active());
        let (active, inactive): (HashSet<_>, HashSet<_>) = ends(topology).partition(is_active);
        self.stuck.retain(|end| inactive.contains(end));
        self.routed.retain(|end| active.contains(end));
        // An Active link in a part that was out of sight has the routes that a manager gave it.
        let was_unseen =
            |end: &End| topology.both_ends(*end).all(|end| !self.switches.contains(&end.node));
        self.routed.extend(active.into_iter().filter(was_unseen));
    }

    pub fn is_new(&self, end: End) -> bool {
        !self.routed.contains(&end)
    }

    pub fn is_stuck(&self, end: End) -> bool {
        self.stuck.contains(&end)
    }

    pub fn mark_stuck(&mut self, ends: [End; 2]) {
        self.stuck.extend(ends);
    }

    /// Notes that the tables have been written for this topology.
    pub fn mark_routed(&mut self, topology: &Topology) {
        self.routed = ends(topology).collect();
        self.switches = topology.switches().iter().map(|switch| switch.guid).collect();
    }
}
