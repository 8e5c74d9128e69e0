//! Which subnet manager is master: the roll call of a sweep, the decision that follows, a standby's
//! polls, and this manager's own SMInfo.
//!
//! Managers rank by priority, and then by the lower GUID. The rules are those that OpenSM follows in
//! `opensm/osm_sminfo_rcv.c` and `opensm/osm_state_mgr.c`, with one difference: a running master
//! keeps the subnet against an equal priority. OpenSM would hand it to the lower GUID unasked, but
//! overlooks a manager that is not active. So that is what this one claims to be, until it has seen
//! who is master, and whenever only its GUID would win against a master of another make.

use std::cmp::Reverse;
use std::time::Duration;

use rdma_wire::mad::smp::{self, Notice, PortInfo, Route, SmInfo};
use rdma_wire::mad::status::INVALID_VALUE;

use super::{Event, SM_KEY, Time};
use crate::fabric::managers::{manager_ports, silent_manager};
use crate::fabric::query::{Queries, Reply};
use crate::{End, Finding, ManagerState, Topology};

/// How often a standby asks the master whether it is alive.
const POLL_INTERVAL: Duration = Duration::from_secs(1);
/// After how many polls a standby with a higher priority reminds the master of it again.
const POLLS_PER_REMINDER: u64 = 10;
/// In SMInfo's padding, this marks a master that keeps the subnet against an equal priority.
const KEEPS_TIES: [u8; 8] = *b"rdma-sm1";

/// Another subnet manager.
#[derive(Clone)]
pub struct Peer {
    name: String,
    route: Route,
    lid: Option<u16>,
    info: SmInfo,
}

impl Peer {
    fn state(&self) -> ManagerState {
        ManagerState::from_code(self.info.state)
    }

    fn rank(&self) -> Rank {
        (self.info.priority, Reverse(self.info.guid))
    }
}

type Rank = (u8, Reverse<u64>);

/// The stage of a sweep that asks the other managers for their SMInfo.
pub struct RollCall {
    pub queries: Queries<End>,
    pub topology: Topology,
    pub local: End,
    peers: Vec<Peer>,
    pub findings: Vec<Finding>,
}

impl RollCall {
    pub fn new(topology: Topology, local: End, management_key: u64) -> Self {
        let mut queries = Queries::new(management_key);
        for (end, route) in manager_ports(&topology).filter(|&(end, _)| end != local) {
            queries.get::<SmInfo>(&route, 0, end);
        }
        let findings = topology.findings().to_vec();
        Self { queries, topology, local, peers: Vec::new(), findings }
    }

    pub fn handle_reply(&mut self, at: End, reply: &Reply) {
        let (Some(info), Some(route)) = (reply.read(), self.topology.route_to(at)) else {
            return self.findings.push(silent_manager(&self.topology, at));
        };
        let (name, lid) = (self.topology.name_port(at), self.topology[at].lid);
        self.peers.push(Peer { name, route, lid, info });
    }

    /// The manager of the highest rank among those in one of these states.
    fn best(&self, states: &[ManagerState]) -> Option<&Peer> {
        self.peers.iter().filter(|peer| states.contains(&peer.state())).max_by_key(|it| it.rank())
    }

    /// The trap by which this manager has the master look at its priority.
    fn reminder(&self) -> Option<Notice> {
        let (port, mut notice) = (&self.topology[self.local], Notice::default());
        (notice.is_generic, notice.urgency, notice.number) = (true, 4, Notice::LOCAL_CHANGE);
        notice.producer = port.live.node_info.as_ref()?.node_type.into();
        (notice.issuer, notice.lid) = (port.lid?, port.lid?);
        notice.capabilities = port.live.info.as_ref()?.capabilities | PortInfo::IS_MANAGER;
        (notice.has_changes, notice.changes) = (true, Notice::PRIORITY_CHANGED);
        Some(notice)
    }
}

enum Role {
    /// It has not seen the subnet yet, or has lost its link.
    Starting,
    /// It has seen no master, and looks once more now that the others can see it.
    Discovering,
    Standby(Box<Watch>),
    Master,
    /// The master has told it to do nothing.
    Disabled,
}

/// What a standby knows of the manager that is master, or is about to be.
struct Watch {
    peer: Peer,
    reminder: Option<Notice>,
    next_poll: Time,
    polls: u64,
}

/// What a sweep does after the roll call.
pub enum Verdict {
    Configure,
    /// Another manager is master too, and must give way first.
    Contested,
    SweepAgain,
    StandBy,
}

/// The context of a query to another manager.
pub enum Message {
    /// A poll of the manager with this GUID.
    Poll(u64),
    /// The reply does not matter, since the polls show the outcome.
    Notification,
}

pub struct Election {
    pub queries: Queries<Message>,
    guid: u64,
    priority: u8,
    activity: u32,
    role: Role,
    /// Why it has its role. Empty while that is not worth reporting.
    reason: String,
}

impl Election {
    pub fn new(guid: u64, priority: u8, management_key: u64) -> Self {
        let queries = Queries::new(management_key);
        Self { queries, guid, priority, activity: 0, role: Role::Starting, reason: String::new() }
    }

    fn rank(&self) -> Rank {
        (self.priority, Reverse(self.guid))
    }

    pub fn is_master(&self) -> bool {
        matches!(self.role, Role::Master)
    }

    /// The state that other managers are told.
    fn state(&self) -> ManagerState {
        match &self.role {
            Role::Starting | Role::Disabled => ManagerState::Inactive,
            Role::Standby(watch) if self.must_hide_from(&watch.peer) => ManagerState::Inactive,
            Role::Standby(_) => ManagerState::Standby,
            Role::Discovering => ManagerState::Discovering,
            Role::Master => ManagerState::Master,
        }
    }

    fn must_hide_from(&self, peer: &Peer) -> bool {
        peer.state() == ManagerState::Master
            && peer.info.padding != KEEPS_TIES
            && peer.info.priority == self.priority
            && peer.rank() < self.rank()
    }

    /// The present role, if it is worth reporting.
    pub fn report(&self) -> Option<Event> {
        let (state, reason) = (self.state(), self.reason.clone());
        (!reason.is_empty()).then_some(Event::Role { state, reason })
    }

    /// This manager's SMInfo. The activity count rises with each call.
    pub fn info(&mut self) -> SmInfo {
        self.activity = self.activity.wrapping_add(1);
        let mut info = SmInfo::default();
        (info.guid, info.key, info.activity) = (self.guid, SM_KEY, self.activity);
        (info.priority, info.state, info.padding) =
            (self.priority, self.state().code(), KEEPS_TIES);
        info
    }

    fn assume(&mut self, role: Role, reason: impl Into<String>) {
        (self.role, self.reason) = (role, reason.into());
    }

    /// A manager that is cut off must not come back as a second master.
    pub fn lose_link(&mut self) {
        self.assume(Role::Starting, "the local port has no link, or nothing answers behind it");
    }

    pub fn decide(&mut self, now: Time, call: &RollCall) -> Verdict {
        use ManagerState::{Discovering, Inactive, Master, Standby};
        let master = call.best(&[Master]);
        match (&self.role, master) {
            (Role::Disabled, _) => Verdict::StandBy,
            // Two subnets have been joined, or a master that seemed dead is back.
            (Role::Master, Some(rival)) if rival.rank() > self.rank() => {
                self.hand_over(now, call, rival)
            }
            (Role::Master, Some(rival)) => {
                self.reason = format!("waiting for the master on {} to give way", rival.name);
                self.remind(rival, call.reminder());
                Verdict::Contested
            }
            (Role::Master, None) => match call.best(&[Standby]) {
                Some(heir) if heir.info.priority > self.priority => self.hand_over(now, call, heir),
                _ => self.lead(),
            },
            (_, Some(master)) => self.stand_by(now, call, master),
            // Two managers that start together must not both conclude that they are alone.
            _ if self.state() == Inactive && !call.peers.is_empty() => {
                self.assume(Role::Discovering, "");
                Verdict::SweepAgain
            }
            _ => match call.best(&[Standby, Discovering]) {
                Some(better) if better.rank() > self.rank() => self.stand_by(now, call, better),
                _ => self.lead(),
            },
        }
    }

    fn lead(&mut self) -> Verdict {
        self.assume(Role::Master, "no other subnet manager is master");
        Verdict::Configure
    }

    /// Steps down at once, as OpenSM does. If the command is lost, the heir's next poll finds no
    /// master, which has the same effect.
    fn hand_over(&mut self, now: Time, call: &RollCall, heir: &Peer) -> Verdict {
        let info = self.info();
        self.queries.set(&heir.route, SmInfo::HAND_OVER, &info, Message::Notification);
        self.stand_by(now, call, heir)
    }

    fn stand_by(&mut self, now: Time, call: &RollCall, peer: &Peer) -> Verdict {
        let mut reason =
            format!("watching the manager on {}, of priority {}", peer.name, peer.info.priority);
        if self.must_hide_from(peer) {
            reason += ", which would hand over to a standby with this GUID";
        }
        let watch =
            Watch { peer: peer.clone(), reminder: call.reminder(), next_poll: now, polls: 0 };
        self.assume(Role::Standby(Box::new(watch)), reason);
        Verdict::StandBy
    }

    fn remind(&mut self, master: &Peer, reminder: Option<Notice>) {
        if let (Some(lid), Some(notice)) = (master.lid, reminder) {
            self.queries.push(Some(lid), smp::trap(&notice), Message::Notification);
        }
    }

    pub fn next_poll(&self) -> Option<Time> {
        if let Role::Standby(watch) = &self.role { Some(watch.next_poll) } else { None }
    }

    /// Polls the watched manager, if that is due.
    pub fn poll(&mut self, now: Time) {
        let Role::Standby(watch) = &mut self.role else { return };
        if watch.next_poll <= now {
            watch.next_poll = now + POLL_INTERVAL;
            self.queries.get::<SmInfo>(&watch.peer.route, 0, Message::Poll(watch.peer.info.guid));
        }
    }

    /// Returns true if the watched manager no longer leads, and a sweep must find out who does.
    pub fn handle_reply(&mut self, message: Message, reply: &Reply) -> bool {
        let rank = self.rank();
        let (Role::Standby(watch), Message::Poll(guid)) = (&mut self.role, message) else {
            return false;
        };
        if guid != watch.peer.info.guid {
            return false;
        }
        let Some(info) = reply.read::<SmInfo>().filter(|info| info.guid == guid) else {
            return true;
        };
        let was_master = watch.peer.state() == ManagerState::Master;
        watch.peer.info = info;
        match watch.peer.state() {
            ManagerState::Master => {
                watch.polls += 1;
                if watch.peer.info.priority < rank.0 && watch.polls % POLLS_PER_REMINDER == 1 {
                    let (master, reminder) = (watch.peer.clone(), watch.reminder.clone());
                    self.remind(&master, reminder);
                }
                false
            }
            ManagerState::Inactive => true,
            _ => was_master || watch.peer.rank() < rank,
        }
    }

    /// Carries out the command in a Set of SMInfo. Returns whether it calls for a sweep, or the status
    /// with which it is refused.
    pub fn command(&mut self, command: u32, sender: &SmInfo) -> Result<bool, u16> {
        let from_master = ManagerState::from_code(sender.state) == ManagerState::Master;
        match (command, &self.role) {
            (SmInfo::ACKNOWLEDGE, Role::Standby(_)) => Ok(false),
            _ if !from_master => Err(INVALID_VALUE),
            (SmInfo::STAND_BY, Role::Disabled) => {
                self.assume(Role::Starting, "");
                Ok(true)
            }
            (SmInfo::DISABLE, Role::Standby(_)) => {
                self.assume(Role::Disabled, "the master has disabled this manager");
                Ok(false)
            }
            (_, Role::Disabled) => Err(INVALID_VALUE),
            // The sweep makes it master only if the sender has really stepped down.
            (SmInfo::HAND_OVER, _) | (SmInfo::DISCOVER, Role::Standby(_)) => Ok(true),
            _ => Err(INVALID_VALUE),
        }
    }
}
