//! [`RollCall`]: the stage of a sweep that asks the other subnet managers for their SMInfo.

use std::cmp::Reverse;

use rdma_wire::mad::smp::{Notice, PortInfo, Route, SmInfo};

use super::reach::in_service;
use crate::fabric::managers::{manager_ports, silent_manager};
use crate::fabric::query::{Queries, Reply};
use crate::{End, Finding, ManagerState, Topology};

/// Managers rank by priority, and then by the lower GUID.
pub type Rank = (u8, Reverse<u64>);

/// Another subnet manager.
#[derive(Clone)]
pub struct Peer {
    pub at: End,
    pub name: String,
    pub route: Route,
    pub lid: Option<u16>,
    pub info: SmInfo,
}

impl Peer {
    pub fn state(&self) -> ManagerState {
        ManagerState::from_code(self.info.state)
    }

    pub fn rank(&self) -> Rank {
        (self.info.priority, Reverse(self.info.guid))
    }
}

pub struct RollCall {
    pub queries: Queries<End>,
    pub topology: Topology,
    pub local: End,
    peers: Vec<Peer>,
    /// The ports that claim to have a manager, which has not answered.
    pub silent: Vec<End>,
    pub findings: Vec<Finding>,
}

impl RollCall {
    pub fn new(topology: Topology, local: End, management_key: u64) -> Self {
        let mut queries = Queries::new(management_key);
        for (end, route) in manager_ports(&topology).filter(|&(end, _)| end != local) {
            queries.get::<SmInfo>(&route, 0, end);
        }
        let findings = topology.findings().to_vec();
        Self { queries, topology, local, peers: Vec::new(), silent: Vec::new(), findings }
    }

    pub fn handle_reply(&mut self, at: End, reply: &Reply) {
        let (Some(info), Some(route)) = (reply.read(), self.topology.route_to(at)) else {
            self.silent.push(at);
            return self.findings.push(silent_manager(&self.topology, at));
        };
        let (name, lid) = (self.topology.name_port(at), self.topology[at].lid);
        self.peers.push(Peer { at, name, route, lid, info });
    }

    /// Whether the local port says that it has no manager.
    pub fn has_lost_claim(&self) -> bool {
        let info = self.topology[self.local].live.info.as_ref();
        info.is_some_and(|info| info.capabilities & PortInfo::IS_MANAGER == 0)
    }

    /// The manager of the highest rank among those in one of these states.
    pub fn best(&self, states: &[ManagerState]) -> Option<&Peer> {
        self.peers.iter().filter(|peer| states.contains(&peer.state())).max_by_key(|it| it.rank())
    }

    /// The number of end ports.
    pub fn size(&self) -> usize {
        self.topology.end_ports().count()
    }

    /// The number of end ports that take the manager on this port for their master. The LID alone does
    /// not tell, since the masters of two subnets may have the same.
    pub fn followers(&self, manager: End) -> usize {
        let ports = in_service(&self.topology, manager).into_iter();
        let infos = ports.filter_map(|end| self.topology[end].live.info.as_ref());
        infos.filter(|info| Some(info.manager_lid) == self.topology[manager].lid).count()
    }

    /// The trap by which the local manager has a master look at its priority.
    pub fn reminder(&self) -> Option<Notice> {
        const INFORMATION: u8 = 4;
        let (port, mut notice) = (&self.topology[self.local], Notice::default());
        (notice.is_generic, notice.urgency, notice.number) =
            (true, INFORMATION, Notice::LOCAL_CHANGE);
        notice.producer = port.live.node_info.as_ref()?.node_type.into();
        (notice.issuer, notice.lid) = (port.lid?, port.lid?);
        notice.capabilities = port.live.info.as_ref()?.capabilities | PortInfo::IS_MANAGER;
        (notice.has_changes, notice.changes) = (true, Notice::PRIORITY_CHANGED);
        Some(notice)
    }
}
