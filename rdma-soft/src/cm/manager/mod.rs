//! One device's identifiers and event queues, and the thread that keeps their time.

#![forbid(unsafe_code)]

mod addresses;
mod connections;
mod events;
mod ids;
mod reopening;
mod sources;

use std::collections::{BTreeSet, HashMap};
use std::net::{IpAddr, Ipv4Addr};
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, Weak};
use std::time::{Duration, Instant};

pub(super) use events::{Address, Delivery, Detail, Notice};
pub(super) use ids::{Setting, View};
use rustix::buffer::spare_capacity;
use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::event::{EventfdFlags, Timespec, eventfd};
use rustix::io::Errno;

use super::directory::{Directory, Port, Token};
use super::machine::{ConnectionId, Machine, Route, Transmit};
use crate::Device;
use crate::device::{Agent, spawn};
use crate::verbs::failure::Outcome;

/// Names an identifier, a channel or an event. Keys are never reused.
pub(super) type Key = u64;

const WAKE: Token = 0;

/// The keys that belong to a key, so that no call has to look at every identifier.
#[derive(Debug, Default)]
struct Index(BTreeSet<(Key, Key)>);

impl Index {
    fn insert(&mut self, owner: Key, key: Key) {
        self.0.insert((owner, key));
    }

    fn remove(&mut self, owner: Key, key: Key) {
        self.0.remove(&(owner, key));
    }

    /// Oldest first.
    fn of(&self, owner: Key) -> Vec<Key> {
        self.0.range((owner, 0)..=(owner, Key::MAX)).map(|&(_, key)| key).collect()
    }
}

#[derive(Debug)]
pub(super) struct Manager {
    /// The device owns its manager.
    device: Weak<Device>,
    state: Mutex<State>,
    acknowledged: Condvar,
    origin: Instant,
    epoll: Arc<OwnedFd>,
    wake: OwnedFd,
    stopped: AtomicBool,
}

#[derive(Debug)]
pub(super) struct State {
    machine: Machine,
    directory: Directory,
    ids: HashMap<Key, ids::Id>,
    channels: HashMap<Key, events::Channel>,
    owners: HashMap<ConnectionId, Key>,
    /// Each channel's identifiers.
    members: Index,
    /// Each listener's requests that the application has not taken.
    backlogs: Index,
    /// Each identifier's waiting events.
    waiting: Index,
    /// The identifiers that wait to learn who owns a port.
    locating: HashMap<Port, Vec<Key>>,
    reopening: reopening::Reopening,
    last_key: Key,
    random: fastrand::Rng,
    now: Duration,
    /// When the thread will next look at the deadlines.
    alarm: Option<Duration>,
}

impl Manager {
    pub(super) fn start(device: &Arc<Device>) -> Outcome<Arc<Self>> {
        let epoll = Arc::new(epoll::create(epoll::CreateFlags::CLOEXEC)?);
        let wake = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        epoll::add(&epoll, &wake, EventData::new_u64(WAKE), EventFlags::IN)?;
        let mut random = fastrand::Rng::with_seed(getrandom::u64().map_err(|_| Errno::IO)?);
        let state = State {
            machine: Machine::new(device.guid(), random.u64(..)),
            directory: Directory::new(Arc::clone(&epoll)),
            ids: HashMap::new(),
            channels: HashMap::new(),
            owners: HashMap::new(),
            members: Index::default(),
            backlogs: Index::default(),
            waiting: Index::default(),
            locating: HashMap::new(),
            reopening: Default::default(),
            last_key: 0,
            random,
            now: Duration::ZERO,
            alarm: None,
        };
        let manager = Arc::new(Self {
            device: Arc::downgrade(device),
            state: Mutex::new(state),
            acknowledged: Condvar::new(),
            origin: Instant::now(),
            epoll,
            wake,
            stopped: AtomicBool::new(false),
        });
        let own = Arc::clone(&manager);
        spawn("rdma-soft-cm", move || own.run())?;
        device.set_agent(Arc::<Self>::downgrade(&manager));
        Ok(manager)
    }

    /// Ends the thread. It takes no lock, as the device may be dropped on any thread.
    pub(super) fn stop(&self) {
        self.stopped.store(true, Ordering::Release);
        self.wake();
    }

    /// Runs `call` on the state, then sends the datagrams and queues the events that it caused.
    pub(super) fn with<T>(&self, device: &Device, call: impl FnOnce(&mut State) -> T) -> T {
        let mut state = self.lock();
        state.now = self.origin.elapsed();
        let now = state.now;
        state.machine.advance(now);
        state.collect_events(device);
        let output = call(&mut state);
        state.collect_news();
        state.collect_events(device);
        while let Some(Transmit { route, mad }) = state.machine.poll_transmit() {
            device.rail(route.local).send_mad(route.local, route.remote, &mad);
        }
        if state.deadline().is_some_and(|due| state.alarm.is_none_or(|alarm| due < alarm)) {
            state.alarm = state.deadline();
            self.wake();
        }
        output
    }

    /// Notes that the application has finished with an event.
    pub(super) fn acknowledge(&self, key: Key) {
        if let Some(id) = self.lock().ids.get_mut(&key) {
            id.unacknowledged = id.unacknowledged.saturating_sub(1);
        }
        self.acknowledged.notify_all();
    }

    /// Blocks until the application has finished with an identifier's events, as librdmacm does.
    pub(super) fn await_acknowledgements(&self, key: Key) {
        let busy = |state: &mut State| state.ids.get(&key).is_some_and(|id| id.unacknowledged > 0);
        drop(self.acknowledged.wait_while(self.lock(), busy));
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        crate::lock(&self.state)
    }

    fn wake(&self) {
        // It fails only when the counter is full, and so already wakes the thread.
        _ = rustix::io::write(&self.wake, &1_u64.to_ne_bytes());
    }

    fn run(&self) {
        let mut ready = Vec::<epoll::Event>::with_capacity(64);
        while !self.stopped.load(Ordering::Acquire)
            && let Some(device) = self.device.upgrade()
        {
            let alarm = self.with(&device, |state| {
                let own = |claimed| loopback(device.rail(claimed)).ok();
                for event in ready.drain(..) {
                    match event.data.u64() {
                        WAKE => drop(rustix::io::read(&self.wake, &mut [0; 8])),
                        token => state.directory.serve(token, &own, state.now),
                    }
                }
                state.directory.advance(&own, state.now);
                state.ask_again(&device);
                state.alarm = state.deadline();
                state.alarm
            });
            drop(device);
            if self.stopped.load(Ordering::Acquire) {
                return;
            }
            let left = alarm.map(|alarm| alarm.saturating_sub(self.origin.elapsed()));
            let left = left.and_then(|left| Timespec::try_from(left).ok());
            match epoll::wait(&self.epoll, spare_capacity(&mut ready), left.as_ref()) {
                Ok(_) | Err(Errno::INTR) => {}
                // The program has closed our descriptor.
                Err(_) => return,
            }
        }
    }
}

impl Agent for Manager {
    fn mad(&self, from: IpAddr, to: IpAddr, mad: &[u8; 256]) {
        if let Some(device) = self.device.upgrade()
            && device.rail(to).addresses().contains(&to)
            && let Ok(source) = device.rail(to).add_address(to)
        {
            let route = Route { local: to, remote: from };
            self.with(&device, |state| state.machine.receive(route, source.mtu.code(), mad));
        }
    }

    /// Tells each peer what a kernel would when it cleans up after a process.
    fn try_farewell(&self) -> bool {
        let free = self.state.try_lock().is_ok();
        if free && let Some(device) = self.device.upgrade() {
            self.with(&device, |State { owners, machine, .. }| {
                owners.keys().for_each(|&connection| machine.release(connection));
            });
        }
        free
    }
}

impl State {
    fn new_key(&mut self) -> Key {
        self.last_key += 1;
        self.last_key
    }

    fn deadline(&self) -> Option<Duration> {
        let all = [self.machine.deadline(), self.directory.deadline(), self.reopening.deadline()];
        all.into_iter().flatten().min()
    }
}

/// The address at which other devices on this host reach this one.
fn loopback(device: &Device) -> Outcome<Ipv4Addr> {
    match device.add_address(Ipv4Addr::LOCALHOST.into())?.address {
        IpAddr::V4(address) => Ok(address),
        IpAddr::V6(_) => Err(Errno::ADDRNOTAVAIL.into()),
    }
}
