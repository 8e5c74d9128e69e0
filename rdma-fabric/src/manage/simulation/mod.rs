//! Subnet managers on a model of a subnet, in virtual time, for tests and the fuzz target.
//!
//! `network` has the nodes and cables, and `agent` answers management packets for them. The model has
//! what ibsim lacks: timeouts, links of different MTUs, ClientReregister, multicast delivery, and
//! responses of several packets.

#![allow(missing_docs, missing_debug_implementations, reason = "not an interface")]

mod agent;
mod fuzz;
mod network;

use std::collections::BTreeMap;
use std::mem;
use std::time::Duration;

use rdma_wire::mad::smp::{self, Notice, PortInfo, Route, SmInfo};
use rdma_wire::mad::{Attribute, Header, Mad, method};

pub use fuzz::fuzz_manager;
pub use network::{Network, Node, Port, Switch};

use super::machine::{Context, Machine};
use super::{Event, ManagerOptions, Time};
use crate::fabric::query::{Query, Reply};
use crate::{ManagerState, Options};

const ROUND_TRIP: Duration = Duration::from_micros(20);

struct Process {
    machine: Machine,
    started: Time,
    /// Each query, when its reply will come, and that reply.
    in_flight: Vec<(Time, Query<Context>, Reply)>,
    is_stopped: bool,
}

pub struct Simulation {
    pub network: Network,
    /// The share of management packets that are lost, each way.
    pub loss: f64,
    /// What the manager on each node has reported.
    pub events: BTreeMap<usize, Vec<Event>>,
    /// Managers of another make, which answer every request with this.
    strangers: BTreeMap<usize, SmInfo>,
    processes: BTreeMap<usize, Process>,
    now: Time,
    dice: fastrand::Rng,
}

impl Simulation {
    pub fn new(network: Network, seed: u64) -> Self {
        Self {
            network,
            loss: 0.0,
            events: BTreeMap::new(),
            strangers: BTreeMap::new(),
            processes: BTreeMap::new(),
            now: Time::ZERO,
            dice: fastrand::Rng::with_seed(seed),
        }
    }

    pub fn start(&mut self, node: usize, priority: u8) {
        let options = ManagerOptions { priority, ..ManagerOptions::default() };
        let machine = Machine::new(self.network.port_guid(node), 0, &options);
        let process =
            Process { machine, started: self.now, in_flight: Vec::new(), is_stopped: false };
        self.processes.insert(node, process);
        self.network.end_port(node).info.capabilities |= PortInfo::IS_MANAGER;
    }

    pub fn start_stranger(&mut self, node: usize, priority: u8, state: ManagerState) {
        let mut info = SmInfo::default();
        (info.guid, info.priority, info.state) =
            (self.network.port_guid(node), priority, state.code());
        self.strangers.insert(node, info);
        self.network.end_port(node).info.capabilities |= PortInfo::IS_MANAGER;
    }

    pub fn kill(&mut self, node: usize) {
        self.processes.remove(&node);
        self.strangers.remove(&node);
        self.network.end_port(node).info.capabilities &= !PortInfo::IS_MANAGER;
    }

    /// As with SIGSTOP and SIGCONT: the port still claims to have a manager.
    pub fn set_stopped(&mut self, node: usize, is_stopped: bool) {
        self.processes.entry(node).and_modify(|process| process.is_stopped = is_stopped);
    }

    /// The state that the manager on a node gives in its SMInfo.
    pub fn state(&mut self, node: usize) -> Option<ManagerState> {
        let request = smp::get::<SmInfo>(&Route::LOCAL, 0, 0);
        let response = Mad::try_from(self.request(node, smp::PERMISSIVE_LID, &request)?).ok()?;
        Some(ManagerState::from_code(SmInfo::parse(&response).ok()?.state))
    }

    /// Has a host send a datagram to the LID at which its port has been told the master is.
    pub fn ask_master(&mut self, host: usize, mad: &Mad) -> Option<Vec<u8>> {
        let PortInfo { lid, manager_lid, .. } = self.network.end_port(host).info;
        let (master, _) = self.network.trace(host, manager_lid)?;
        self.request(master, lid, mad)
    }

    /// Hands a datagram to the manager on a node.
    pub fn request(&mut self, node: usize, from: u16, mad: &Mad) -> Option<Vec<u8>> {
        let Header { method, attribute, .. } = Header::of(mad);
        if method == method::SET && attribute == SmInfo::ID {
            self.network.writes.push((node, attribute));
        }
        if let Some(info) = self.strangers.get(&node) {
            let mut response = smp::response(mad, 0);
            info.put(&mut response);
            return Some(response.to_vec());
        }
        let process = self.processes.get_mut(&node).filter(|process| !process.is_stopped)?;
        process.machine.handle_request(self.now - process.started, from, mad)
    }

    /// Lets that much virtual time pass.
    pub fn run(&mut self, time: Duration) {
        let end = self.now + time;
        while self.now < end {
            for switch in mem::take(&mut self.network.traps) {
                let mut notice = Notice::default();
                (notice.is_generic, notice.number) = (true, Notice::LINK_STATE);
                self.ask_master(switch, &smp::trap(&notice));
            }
            let nodes = Vec::from_iter(self.processes.keys().copied());
            nodes.into_iter().for_each(|node| self.step(node));
            let running = self.processes.values().filter(|process| !process.is_stopped);
            let times = running.flat_map(|process| {
                let deadline = process.machine.deadline().map(|time| process.started + time);
                process.in_flight.iter().map(|it| it.0).chain(deadline)
            });
            self.now = times.fold(end, Time::min).max(self.now + Duration::from_nanos(1));
        }
    }

    /// What the driver does, with the default window, timeout and retries.
    fn step(&mut self, node: usize) {
        let Some(mut process) = self.processes.remove(&node) else { return };
        if !process.is_stopped {
            let (now, options) = (self.now - process.started, Options::default());
            for (_, query, reply) in process.in_flight.extract_if(.., |it| it.0 <= self.now) {
                process.machine.handle_reply(now, query, &reply);
                process.machine.advance(now);
            }
            process.machine.advance(now);
            assert!(process.machine.deadline().is_none_or(|time| time > now), "it would spin");
            while process.in_flight.len() < options.window.into() {
                let Some(query) = process.machine.poll_query() else { break };
                let mut due = self.now + ROUND_TRIP;
                let response = (0..=options.retries).find_map(|_| {
                    let response = self.exchange(node, &query);
                    due += if response.is_none() { options.timeout } else { Duration::ZERO };
                    response
                });
                process.in_flight.push((due, query, Reply(response)));
            }
            let events = std::iter::from_fn(|| process.machine.poll_event());
            self.events.entry(node).or_default().extend(events);
        }
        self.processes.insert(node, process);
    }

    fn exchange(&mut self, from: usize, query: &Query<Context>) -> Option<Mad> {
        (self.dice.f64() >= self.loss).then_some(())?;
        let (node, port) = match query.lid {
            Some(lid) => (self.network.trace(from, lid)?.0, 0),
            None => self.network.follow(from, &Route::of(&query.request)?)?,
        };
        let response = match Header::of(&query.request).attribute {
            SmInfo::ID | Notice::ID => {
                self.request(node, smp::PERMISSIVE_LID, &query.request)?.try_into().ok()?
            }
            _ => agent::respond(&mut self.network, node, port, &query.request)?,
        };
        (self.dice.f64() >= self.loss).then_some(response)
    }
}
