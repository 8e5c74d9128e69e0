//! [`Event`]: what a running subnet manager reports.

use std::fmt;

use serde::Serialize;

use super::Changes;
use crate::{Finding, ManagerState};

/// Something that a [`SubnetManager`](crate::SubnetManager) has done or met. It displays as an entry
/// for a log.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(tag = "event", rename_all = "snake_case")]
#[non_exhaustive]
pub enum Event {
    /// It has a new role.
    #[non_exhaustive]
    Role {
        /// The role, as other managers see it.
        state: ManagerState,
        /// Why.
        reason: String,
    },
    /// It is about to write these changes.
    Changing(Changes),
    /// It has written all its changes.
    #[non_exhaustive]
    Up {
        /// The part of the subnet that is in service, as [`Topology::summary`](crate::Topology::summary)
        /// gives it.
        summary: String,
    },
    /// It has met a fault. One that lasts is reported once.
    Fault(Finding),
}

impl fmt::Display for Event {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Role { state, reason } => write!(f, "{state}: {reason}"),
            Self::Changing(changes) => write!(f, "changing {changes}"),
            Self::Up { summary } => write!(f, "the subnet is up: {summary}"),
            Self::Fault(finding) => finding.fmt(f),
        }
    }
}
