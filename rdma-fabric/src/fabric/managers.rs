//! Lists the subnet managers, by sending an SMInfo query to each port that has the IsSM capability,
//! and checks that there is one master and a standby.

use std::cmp::Reverse;
use std::fmt;

use rdma::Result;
use rdma_wire::mad::smp::{PortInfo, Route, SmInfo};
use serde::Serialize;

use super::Fabric;
use crate::FindingKind::*;
use crate::{End, Finding, Guid, Topology};

/// What a subnet manager is doing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum ManagerState {
    /// It runs the subnet.
    Master,
    /// It takes over when the master stops.
    Standby,
    /// It looks for other managers.
    Discovering,
    /// It has been told to do nothing.
    Inactive,
}

impl ManagerState {
    /// By the codes of SMState, as in rdma-core's infiniband-diags/sminfo.c.
    const BY_CODE: [Self; 4] = [Self::Inactive, Self::Discovering, Self::Standby, Self::Master];

    pub(crate) fn from_code(code: u8) -> Self {
        Self::BY_CODE.get(usize::from(code)).copied().unwrap_or(Self::Inactive)
    }

    pub(crate) fn code(self) -> u8 {
        Self::BY_CODE.iter().position(|&state| state == self).unwrap_or(0) as u8
    }
}

impl fmt::Display for ManagerState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Master => "master",
            Self::Standby => "standby",
            Self::Discovering => "discovering",
            Self::Inactive => "inactive",
        })
    }
}

/// A subnet manager.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Manager {
    /// The port that it runs on.
    pub at: End,
    /// That port's GUID.
    pub guid: Guid,
    /// That port's LID.
    pub lid: Option<u16>,
    /// What it is doing.
    pub state: ManagerState,
    /// From 0 to 15; the highest becomes master.
    pub priority: u8,
    /// SMInfo's activity count, which rises while the manager works.
    pub activity: u32,
}

/// The result of [`Fabric::managers`].
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Managers {
    /// The managers that answered, the master first.
    pub managers: Vec<Manager>,
    /// One for each manager that did not answer, and one unless there is exactly one master and a
    /// standby.
    pub findings: Vec<Finding>,
}

impl Fabric {
    /// Asks each port that claims to have a subnet manager. There should be one master, and at
    /// least one standby.
    ///
    /// # Errors
    ///
    /// [`Other`](rdma::ErrorKind::Other), or the kind for the `errno`, if the kernel fails to send
    /// or receive a datagram. A node that does not answer is not an error.
    #[doc(alias = "sminfo")]
    pub fn managers(&mut self) -> Result<Managers> {
        let (mut pipeline, topology) = self.pipeline();
        for (end, route) in manager_ports(topology) {
            pipeline.query::<SmInfo>(&route, 0, end);
        }
        let (mut managers, mut findings) = (Vec::new(), Vec::new());
        while let Some((at, reply)) = pipeline.next()? {
            let Some(SmInfo { guid, activity, priority, state, .. }) = reply.read() else {
                findings.push(silent_manager(topology, at));
                continue;
            };
            let state = ManagerState::from_code(state);
            managers.push(Manager {
                at,
                guid: Guid(guid),
                lid: topology[at].lid,
                state,
                priority,
                activity,
            });
        }
        managers.sort_by_key(|it| (it.state, Reverse(it.priority), it.guid));
        findings.extend(check_roles(topology, &managers));
        Ok(Managers { managers, findings })
    }
}

/// The ports that claim to have a subnet manager, and the route to each.
pub(crate) fn manager_ports(topology: &Topology) -> impl Iterator<Item = (End, Route)> {
    topology.ports().filter_map(|(end, port)| {
        let claims = port.live.info.as_ref()?.capabilities & PortInfo::IS_MANAGER != 0;
        Some((end, port.live.route.filter(|_| claims)?))
    })
}

pub(crate) fn silent_manager(topology: &Topology, at: End) -> Finding {
    let message = format!("the subnet manager on {} does not answer", topology.name_port(at));
    Finding::warning(Unanswered, message, "Check whether its process hangs, and restart it.")
        .at([at])
}

/// A finding, unless there is exactly one master and at least one standby.
fn check_roles(topology: &Topology, managers: &[Manager]) -> Option<Finding> {
    let ports =
        |state| Vec::from_iter(managers.iter().filter(|it| it.state == state).map(|it| it.at));
    let (masters, standbys) = (ports(ManagerState::Master), ports(ManagerState::Standby));
    let names = Vec::from_iter(masters.iter().map(|&end| topology.name_port(end))).join(", ");
    let finding = match masters.len() {
        0 => Finding::critical(
            NoMaster,
            "no subnet manager is master, so new links stay inactive and paths are not resolved"
                .into(),
            "Start one: `rdma-fabric manage`, or opensm. A standby takes over after it has missed a few polls.",
        ),
        1 if standbys.is_empty() => Finding::warning(
            NoStandby,
            format!("no subnet manager stands by for the master on {names}"),
            "Start a second one on another host, with a lower priority.",
        ),
        1 => return None,
        count => Finding::critical(
            SeveralMasters,
            format!("{count} subnet managers are master: {names}"),
            "If it lasts, check that they have the same SM_Key, and stop all but one.",
        ),
    };
    Some(finding.at(masters))
}
