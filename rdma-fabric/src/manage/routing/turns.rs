//! [`Turns`]: a rule for which link a route may take after another. A *turn* is such a pair.

use super::Link;

pub trait Turns {
    fn allows(&mut self, into: &Link, onward: &Link) -> bool;

    /// Whether a turn, if allowed, should be the last choice.
    fn discourages(&self, _into: &Link, _onward: &Link) -> bool {
        false
    }

    /// Notes that a route takes a turn that was just allowed.
    fn take(&mut self, _into: &Link, _onward: &Link) {}
}

/// No rule at all.
pub struct AnyTurn;

impl Turns for AnyTurn {
    fn allows(&mut self, _: &Link, _: &Link) -> bool {
        true
    }
}
