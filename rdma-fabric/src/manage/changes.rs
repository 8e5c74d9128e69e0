//! [`Changes`]: how the planned subnet differs from the present one, for people and for scripts.

use std::fmt;

use serde::Serialize;

use super::ports::PortChange;
use super::routing::entry;
use super::subnet::Subnet;
use super::survey::Survey;
use crate::fabric::routes::forwarding::NO_PORT;
use crate::text::counted;
use crate::{End, Guid};

/// A port that gets another LID, or keeps only the first of several.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct LidChange {
    /// The port.
    pub port: End,
    /// The first LID that it has. Its LIDs clash with another port's, or are too high for a switch.
    pub from: Option<u16>,
    /// The LID that it gets.
    pub to: u16,
}

/// How many entries of one switch's forwarding table change.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct TableChange {
    /// The switch.
    pub switch: Guid,
    /// The LIDs that had no route.
    pub added: u32,
    /// The LIDs that leave by another port.
    pub moved: u32,
    /// The LIDs that no longer have a route.
    pub removed: u32,
}

/// What a sweep changes. It displays as a one-line count.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Changes {
    /// The ports that get another LID.
    pub lids: Vec<LidChange>,
    /// The ports that are told of this manager, or get the subnet prefix.
    pub adopted: Vec<End>,
    /// One end of each link that is activated.
    pub links: Vec<End>,
    /// The switches whose forwarding tables change.
    pub tables: Vec<TableChange>,
}

impl Changes {
    pub(super) fn new(survey: &Survey, subnet: &Subnet, ports: &[PortChange]) -> Self {
        let (present, planned) = (&survey.topology, &subnet.topology);
        let lids =
            subnet.end_ports().map(|(port, to)| LidChange { port, from: present[port].lid, to });
        // A snapshot may not say which links are up.
        let is_inactive = |end: End| present[end].state.is_some() && !present[end].is_active();
        let links = planned.cables().filter(|&(near, far)| is_inactive(near) || is_inactive(far));
        let tables = planned.switches().iter().zip(&subnet.tables);
        Self {
            lids: lids
                .filter(|change| present[change.port].lids() != planned[change.port].lids())
                .collect(),
            adopted: ports.iter().filter(|it| it.has_new_manager).map(|it| it.end).collect(),
            links: links.map(|(near, _)| near).collect(),
            tables: tables
                .filter_map(|(it, table)| {
                    TableChange::between(it.guid, survey.table(it.guid), table)
                })
                .collect(),
        }
    }

    /// Whether nothing changes.
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }
}

impl TableChange {
    fn between(switch: Guid, present: &[u8], planned: &[u8]) -> Option<Self> {
        let mut change = Self { switch, added: 0, moved: 0, removed: 0 };
        for lid in 1..present.len().max(planned.len()) as u16 {
            match (entry(present, lid), entry(planned, lid)) {
                (from, to) if from == to => {}
                (NO_PORT, _) => change.added += 1,
                (_, NO_PORT) => change.removed += 1,
                _ => change.moved += 1,
            }
        }
        (change.added + change.moved + change.removed > 0).then_some(change)
    }
}

impl fmt::Display for Changes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let sum = |count: fn(&TableChange) -> u32| self.tables.iter().map(count).sum::<u32>();
        let (added, moved, removed) =
            (sum(|it| it.added), sum(|it| it.moved), sum(|it| it.removed));
        let routes = format!(" (entries: {added} added, {moved} moved, {removed} removed)");
        let parts = [
            (self.lids.len(), "", "LID", ""),
            (self.adopted.len(), "the manager of ", "port", ""),
            (self.links.len(), "", "link", " to Active"),
            (self.tables.len(), "", "forwarding table", &routes),
        ];
        let parts = parts.into_iter().filter(|part| part.0 > 0);
        let texts = parts
            .map(|(count, before, noun, after)| format!("{before}{}{after}", counted(count, noun)));
        f.write_str(&texts.reduce(|all, next| all + ", " + &next).unwrap_or("nothing".into()))
    }
}
