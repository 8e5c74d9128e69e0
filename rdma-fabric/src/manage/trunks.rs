//! [`Trunks`]: the links between switches that are not yet in service.
//!
//! Routes that work are never moved, except onto a link that has just come up. Such a link must be
//! remembered until its routes are written, and left out if it cannot be activated.

use std::collections::HashSet;

use crate::{End, Topology};

/// Each set has both ends of a link.
#[derive(Default)]
pub struct Trunks {
    /// Seen before they were Active, and not yet given routes.
    new: HashSet<End>,
    /// Those of `new` that have failed to become Active.
    stuck: HashSet<End>,
}

impl Trunks {
    /// Brings the sets up to date with a walk.
    pub fn observe(&mut self, topology: &Topology) {
        let is_inactive = |end: End| {
            topology.trunk_peer(end).is_some()
                && !topology.both_ends(end).all(|end| topology[end].is_active())
        };
        self.stuck.retain(|&end| is_inactive(end));
        self.new.retain(|&end| topology.trunk_peer(end).is_some());
        self.new.extend(topology.ports().map(|(end, _)| end).filter(|&end| is_inactive(end)));
    }

    pub fn is_new(&self, end: End) -> bool {
        self.new.contains(&end)
    }

    pub fn is_stuck(&self, end: End) -> bool {
        self.stuck.contains(&end)
    }

    pub fn mark_stuck(&mut self, ends: [End; 2]) {
        self.stuck.extend(ends);
    }

    /// Notes that the tables now use every link that is not stuck.
    pub fn mark_routed(&mut self) {
        self.new.clone_from(&self.stuck);
    }
}
