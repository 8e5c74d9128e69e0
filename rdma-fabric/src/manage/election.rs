//! Which subnet manager is master: the decision after a roll call, a standby's polls, and this
//! manager's own SMInfo.
//!
//! The rules are those that OpenSM follows in `opensm/osm_sminfo_rcv.c` and `opensm/osm_state_mgr.c`,
//! with one difference: a running master keeps the subnet against an equal priority. OpenSM would hand
//! it to the lower GUID unasked, but overlooks a manager that is not active. So that is what this one
//! claims to be, until it has seen who is master, and whenever only its GUID would win against a
//! master of another make.

use std::cmp::Reverse;
use std::time::Duration;

use rdma_wire::mad::smp::{self, Notice, SmInfo};
use rdma_wire::mad::status::INVALID_VALUE;

use super::roll_call::{Peer, Rank, RollCall};
use super::{Event, SM_KEY, Time};
use crate::fabric::query::{Queries, Reply};
use crate::{End, ManagerState};

/// How often a standby asks the master whether it is alive.
const POLL_INTERVAL: Duration = Duration::from_secs(1);
/// After how many polls a standby with a higher priority reminds the master of it again.
const POLLS_PER_REMINDER: u64 = 10;
/// How long to wait for a manager that should lead and does not. OpenSM can fall silent while it
/// routes, and its own standby waits 50 seconds.
const GRACE: Duration = Duration::from_secs(60);
/// How long a master keeps the subnet from a standby that has failed to take it.
const HANDOVER_PAUSE: Duration = Duration::from_secs(600);
/// In SMInfo's padding, this marks a master that keeps the subnet against an equal priority.
const KEEPS_TIES: [u8; 8] = *b"rdma-sm1";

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

/// The subnet when another manager was last seen to lead it.
struct Sighting {
    leader: End,
    name: String,
    /// The number of end ports.
    size: usize,
    /// The managers that did not answer even then.
    silent: Vec<End>,
}

/// What a sweep does after the roll call.
pub enum Verdict {
    Configure,
    /// Another manager is master too, and must give way first. It is named if that is overdue.
    Contested(Option<String>),
    SweepAgain,
    /// A master may be running, and a later sweep must tell.
    Wait,
    StandBy,
    NoLink,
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
    /// Since when the subnet has had no master, or two.
    waiting_since: Option<Time>,
    last_sighting: Option<Sighting>,
    /// The GUID of the manager that was left to take over, and when.
    heir: Option<(u64, Time)>,
}

impl Election {
    pub fn new(guid: u64, priority: u8, management_key: u64) -> Self {
        Self {
            queries: Queries::new(management_key),
            guid,
            priority,
            activity: 0,
            role: Role::Starting,
            reason: String::new(),
            waiting_since: None,
            last_sighting: None,
            heir: None,
        }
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

    /// Leaves the election until the next roll call.
    pub fn withdraw(&mut self, reason: &str) {
        self.assume(Role::Starting, reason);
        self.waiting_since = None;
    }

    pub fn decide(&mut self, now: Time, call: &RollCall) -> Verdict {
        let master = call.best(&[ManagerState::Master]);
        match (&self.role, master) {
            (Role::Disabled, _) => Verdict::StandBy,
            // A manager that is cut off must not come back as a second master.
            _ if !call.topology.has_link(call.local) => {
                self.withdraw("the local port has no link, or nothing answers behind it");
                Verdict::NoLink
            }
            (Role::Master, Some(rival)) => self.meet_rival(now, call, rival),
            (Role::Master, None) => match call.best(&[ManagerState::Standby]) {
                Some(heir) if heir.info.priority > self.priority && !self.has_failed(now, heir) => {
                    self.hand_over(now, call, heir)
                }
                _ => self.lead(),
            },
            (_, Some(master)) => {
                (self.waiting_since, self.heir) = (None, None);
                self.stand_by(now, call, master)
            }
            (_, None) => self.fill_vacancy(now, call),
        }
    }

    /// Starts or goes on waiting, and returns whether the grace has run out.
    fn has_waited(&mut self, now: Time) -> bool {
        now >= *self.waiting_since.get_or_insert(now) + GRACE
    }

    /// Two subnets have been joined, or a master that seemed dead is back. At equal priorities, the one
    /// that has fewer ports gives way.
    fn meet_rival(&mut self, now: Time, call: &RollCall, rival: &Peer) -> Verdict {
        let claim = |(priority, guid): Rank, at| (priority, call.followers(at), guid);
        let is_weaker = claim(self.rank(), call.local) < claim(rival.rank(), rival.at);
        // Another make of manager gives way only by rank.
        if is_weaker || rival.info.padding != KEEPS_TIES && rival.rank() > self.rank() {
            return self.hand_over(now, call, rival);
        }
        self.reason = format!("waiting for the master on {} to give way", rival.name);
        self.remind(rival, call.reminder());
        Verdict::Contested(self.has_waited(now).then(|| rival.name.clone()))
    }

    /// No manager has answered as master.
    fn fill_vacancy(&mut self, now: Time, call: &RollCall) -> Verdict {
        let has_waited = self.has_waited(now);
        if let Some(doubt) = self.doubt(call).filter(|_| !has_waited) {
            self.reason = format!("{doubt}; taking over after {} s", GRACE.as_secs());
            return Verdict::Wait;
        }
        // Two managers that start together must not both conclude that they are alone.
        if self.state() == ManagerState::Inactive {
            self.assume(Role::Discovering, "");
            return Verdict::SweepAgain;
        }
        let others = call.best(&[ManagerState::Standby, ManagerState::Discovering]);
        match others.filter(|other| other.rank() > self.rank()) {
            Some(better) if !self.has_failed(now, better) => self.defer(now, call, better),
            _ => self.lead(),
        }
    }

    /// Why a master may be running after all. One whose process has ended leaves no such doubt, since
    /// its port no longer claims to have a manager.
    fn doubt(&self, call: &RollCall) -> Option<String> {
        let last = self.last_sighting.as_ref();
        let was_silent = |at: &End| last.is_some_and(|last| last.silent.contains(at));
        if let Some(&at) = call.silent.iter().find(|at| !was_silent(at)) {
            return Some(format!("the manager on {} does not answer", call.topology.name_port(at)));
        }
        let is_cut_off = |last: &&Sighting| {
            call.topology.port(last.leader).is_none() && 2 * call.size() < last.size
        };
        last.filter(is_cut_off).map(|_| "cut off from the master and most of the subnet".into())
    }

    /// Whether a peer has lately been left to take over, and has not.
    fn has_failed(&self, now: Time, peer: &Peer) -> bool {
        let since = self.heir.filter(|&(guid, _)| guid == peer.info.guid).map(|(_, since)| since);
        since.is_some_and(|since| (GRACE..GRACE + HANDOVER_PAUSE).contains(&(now - since)))
    }

    /// Stands by for a manager that is to take over.
    fn defer(&mut self, now: Time, call: &RollCall, heir: &Peer) -> Verdict {
        let is_awaited =
            |&(guid, since): &(u64, Time)| guid == heir.info.guid && now < since + GRACE;
        self.heir = self.heir.filter(is_awaited).or(Some((heir.info.guid, now)));
        self.stand_by(now, call, heir)
    }

    fn lead(&mut self) -> Verdict {
        let reason = match &self.last_sighting {
            Some(last) => format!("taking over from the manager on {}", last.name),
            None if !self.is_master() => "no other subnet manager is master".into(),
            None if self.waiting_since.is_some() => "the other master has given way".into(),
            None => self.reason.clone(),
        };
        self.assume(Role::Master, reason);
        (self.waiting_since, self.last_sighting) = (None, None);
        Verdict::Configure
    }

    /// Steps down at once, as OpenSM does. If the command is lost, the heir's next poll finds no
    /// master, which has the same effect.
    fn hand_over(&mut self, now: Time, call: &RollCall, heir: &Peer) -> Verdict {
        let info = self.info();
        self.queries.set(&heir.route, SmInfo::HAND_OVER, &info, Message::Notification);
        self.waiting_since = None;
        self.defer(now, call, heir)
    }

    fn stand_by(&mut self, now: Time, call: &RollCall, peer: &Peer) -> Verdict {
        let mut reason =
            format!("watching the manager on {}, of priority {}", peer.name, peer.info.priority);
        if self.must_hide_from(peer) {
            reason += ", which would hand over to a standby with this GUID";
        }
        self.last_sighting = Some(Sighting {
            leader: peer.at,
            name: peer.name.clone(),
            size: call.size(),
            silent: call.silent.clone(),
        });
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
                (watch.polls, self.waiting_since, self.heir) = (watch.polls + 1, None, None);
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
            // `sminfo` sends no key.
            _ if ![0, SM_KEY].contains(&sender.key) => Err(INVALID_VALUE),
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
