//! Event channels, and the protocol's events in `rdma_cm`'s terms.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::Arc;

use rdma_sys::{
    RDMA_CM_EVENT_CONNECT_REQUEST, RDMA_CM_EVENT_CONNECT_RESPONSE, RDMA_CM_EVENT_DISCONNECTED,
    RDMA_CM_EVENT_ESTABLISHED, RDMA_CM_EVENT_REJECTED, RDMA_CM_EVENT_TIMEWAIT_EXIT,
    RDMA_CM_EVENT_UNREACHABLE, rdma_cm_event_type,
};

use super::ids::{Id, Phase, View};
use super::{Key, State};
use crate::Device;
use crate::cm::machine::{ConnectionId, Endpoints, Event, Offer, Path, Route};
use crate::signal::Signal;
use crate::verbs::failure::{Failure, Outcome};

#[derive(Debug)]
pub(super) struct Channel {
    /// Raised while `notices` holds any.
    signal: Arc<Signal>,
    notices: BTreeMap<Key, Notice>,
}

/// What an address handle is made from.
#[derive(Clone, Copy, Debug)]
pub(in crate::cm) struct Address {
    pub(in crate::cm) destination: IpAddr,
    pub(in crate::cm) gid_index: u8,
    pub(in crate::cm) path: Path,
}

impl Address {
    pub(super) fn new(device: &Device, route: Route, path: Path) -> Self {
        let addresses = device.rail(route.local).addresses();
        let index = addresses.iter().position(|&address| address == route.local);
        Self { destination: route.remote, gid_index: index.unwrap_or(0) as u8, path }
    }
}

#[derive(Debug)]
pub(in crate::cm) enum Detail {
    None,
    Cause(Failure),
    Offer(Offer),
    Resolved { offer: Offer, qkey: u32, address: Address },
    Joined { address: Address, send_only: bool, context: usize },
}

/// An event that waits for the application.
#[derive(Debug)]
pub(in crate::cm) struct Notice {
    pub(in crate::cm) id: Key,
    pub(in crate::cm) kind: rdma_cm_event_type,
    pub(in crate::cm) status: i32,
    pub(in crate::cm) detail: Detail,
}

impl Notice {
    pub(super) fn new(id: Key, kind: rdma_cm_event_type, status: i32) -> Self {
        Self { id, kind, status, detail: Detail::None }
    }
}

/// An event as the application takes it.
#[derive(Debug)]
pub(in crate::cm) struct Delivery {
    pub(in crate::cm) notice: Notice,
    pub(in crate::cm) handle: usize,
    pub(in crate::cm) view: View,
    /// The listener's handle, for a request.
    pub(in crate::cm) listener: Option<usize>,
    /// The identifier that must outlive the event: for a request, the listener.
    pub(in crate::cm) debtor: Key,
}

impl State {
    pub(in crate::cm) fn create_channel(&mut self, signal: Arc<Signal>) -> Key {
        let key = self.new_key();
        self.channels.insert(key, Channel { signal, notices: BTreeMap::new() });
        key
    }

    /// Also ends the identifiers left on the channel, as closing the kernel's descriptor does.
    pub(in crate::cm) fn destroy_channel(&mut self, channel: Key) {
        self.members.of(channel).into_iter().for_each(|key| self.end(key));
        self.channels.remove(&channel);
    }

    /// Moves an identifier to another channel, with its waiting events and requests.
    pub(in crate::cm) fn migrate(&mut self, key: Key, to: Key) -> Outcome {
        let mut notices = BTreeMap::new();
        for key in self.backlogs.of(key).into_iter().chain([key]) {
            notices.extend(self.withdraw(key, |_| true));
            let from = std::mem::replace(&mut self.id(key)?.channel, to);
            self.members.remove(from, key);
            self.members.insert(to, key);
        }
        notices.into_values().for_each(|notice| self.notify(notice));
        Ok(())
    }

    /// Takes a channel's next event. For a request, `adopt` makes the new identifier's C object
    /// from the listener's, before any other thread can see one of its events.
    pub(in crate::cm) fn next_event(
        &mut self,
        channel: Key,
        adopt: impl FnOnce(usize, Key) -> usize,
    ) -> Option<Delivery> {
        let Channel { signal, notices } = self.channels.get_mut(&channel)?;
        let notice = notices.pop_first();
        // Waiting lowers the signal, so it is raised again for what is left.
        if notices.is_empty() {
            signal.lower()
        } else {
            signal.raise()
        }
        let (serial, notice) = notice?;
        self.waiting.remove(notice.id, serial);
        let parent = self.ids.get_mut(&notice.id)?.parent.take();
        parent.inspect(|&listener| self.backlogs.remove(listener, notice.id));
        let debtor = parent.unwrap_or(notice.id);
        let owner = self.ids.get_mut(&debtor)?;
        owner.unacknowledged += 1;
        let listener = parent.map(|_| owner.handle);

        let id = self.ids.get_mut(&notice.id)?;
        if let (Some(listener), Phase::Connected(connection)) = (listener, &id.phase) {
            id.handle = adopt(listener, notice.id);
            self.machine.take_from_backlog(*connection);
        }
        Some(Delivery { notice, handle: id.handle, view: id.view, listener, debtor })
    }

    pub(super) fn notify(&mut self, notice: Notice) {
        let serial = self.new_key();
        let id = self.ids.get(&notice.id);
        if let Some(channel) = id.and_then(|id| self.channels.get_mut(&id.channel)) {
            self.waiting.insert(notice.id, serial);
            channel.notices.insert(serial, notice);
            channel.signal.raise();
        }
    }

    /// Removes and returns those of an identifier's waiting events that `unwanted` picks.
    pub(super) fn withdraw(
        &mut self,
        key: Key,
        unwanted: impl Fn(&Notice) -> bool,
    ) -> Vec<(Key, Notice)> {
        let channel = self.ids.get(&key).and_then(|id| self.channels.get_mut(&id.channel));
        let Some(Channel { signal, notices }) = channel else { return Vec::new() };
        let mut withdrawn = Vec::new();
        for serial in self.waiting.of(key) {
            if notices.get(&serial).is_some_and(&unwanted) {
                self.waiting.remove(key, serial);
                withdrawn.extend(notices.remove_entry(&serial));
            }
        }
        if notices.is_empty() {
            signal.lower();
        }
        withdrawn
    }

    pub(super) fn collect_events(&mut self, device: &Device) {
        while let Some((connection, event)) = self.machine.poll_event() {
            if let Event::Requested { listener, endpoints, .. } = event {
                self.create_request(listener, connection, endpoints);
            }
            if let Some(&key) = self.owners.get(&connection)
                && !self.forgives(key, connection, &event)
                && let Some(id) = self.ids.get_mut(&key)
            {
                if let Some(agreement) = self.machine.agreement(connection) {
                    id.view.source = Some(agreement.route.local);
                    id.view.peer = Some(agreement.route.remote);
                    id.view.path = Some(agreement.path);
                }
                let (kind, status, detail) = translate(device, id, event);
                self.notify(Notice { id: key, kind, status, detail });
            }
        }
    }

    fn create_request(&mut self, listener: Key, connection: ConnectionId, endpoints: Endpoints) {
        let key = self.new_key();
        let Some(parent) = self.ids.get(&listener) else { return self.machine.release(connection) };
        let (local, remote) = (Some(endpoints.local), Some(endpoints.remote));
        let request = Id {
            parent: Some(listener),
            phase: Phase::Connected(connection),
            view: View { local, remote, ..View::default() },
            settings: parent.settings,
            ..Id::new(0, parent.channel, parent.space, parent.transport)
        };
        self.members.insert(request.channel, key);
        self.backlogs.insert(listener, key);
        self.ids.insert(key, request);
        self.owners.insert(connection, key);
    }
}

fn translate(device: &Device, id: &Id, event: Event) -> (rdma_cm_event_type, i32, Detail) {
    let only_data = |private_data| Detail::Offer(Offer { private_data, ..Offer::default() });
    match event {
        Event::Requested { offer, .. } => (RDMA_CM_EVENT_CONNECT_REQUEST, 0, Detail::Offer(offer)),
        Event::Accepted(offer) => (RDMA_CM_EVENT_CONNECT_RESPONSE, 0, Detail::Offer(offer)),
        Event::Established => (RDMA_CM_EVENT_ESTABLISHED, 0, Detail::None),
        Event::Resolved { offer, qkey } => {
            let address = id.target().map(|to| Address::new(device, to.route, to.path));
            let detail = address.map(|address| Detail::Resolved { offer, qkey, address });
            (RDMA_CM_EVENT_ESTABLISHED, 0, detail.unwrap_or(Detail::None))
        }
        Event::Unresolved { status, private_data } => {
            (RDMA_CM_EVENT_UNREACHABLE, status.into(), only_data(private_data))
        }
        Event::Rejected { reason, private_data } => {
            (RDMA_CM_EVENT_REJECTED, reason.into(), only_data(private_data))
        }
        Event::Unreachable => (RDMA_CM_EVENT_UNREACHABLE, -libc::ETIMEDOUT, Detail::None),
        Event::Disconnected { timed_out } => {
            (RDMA_CM_EVENT_DISCONNECTED, if timed_out { -libc::ETIMEDOUT } else { 0 }, Detail::None)
        }
        Event::TimeWaitOver => (RDMA_CM_EVENT_TIMEWAIT_EXIT, 0, Detail::None),
    }
}
