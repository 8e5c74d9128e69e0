//! An identifier's state and lifetime.

use std::net::{IpAddr, SocketAddr};

use super::reopening::Attempt;
use super::{Key, State};
use crate::cm::directory::Token;
use crate::cm::machine::{ConnectionId, Endpoints, Offer, Path, Route, Target, Transport};
use crate::verbs::failure::{Failure, Outcome};

#[derive(Debug)]
pub(super) enum Phase {
    Idle,
    Bound,
    Listening,
    AddressResolved,
    RouteResolved,
    /// Connecting, as soon as the device that owns the port is known.
    Locating(Offer),
    /// Connecting, and about to repeat a refused request.
    Paused,
    Connected(ConnectionId),
    Ended,
}

/// The part of an identifier that its C object shows.
#[derive(Clone, Copy, Debug, Default)]
pub(in crate::cm) struct View {
    pub(in crate::cm) local: Option<SocketAddr>,
    pub(in crate::cm) remote: Option<SocketAddr>,
    /// The device's own address, once the identifier is tied to one.
    pub(in crate::cm) source: Option<IpAddr>,
    /// The address of the peer's device.
    pub(in crate::cm) peer: Option<IpAddr>,
    pub(in crate::cm) path: Option<Path>,
}

/// What `rdma_set_option` changes.
#[derive(Clone, Copy, Debug)]
pub(in crate::cm) enum Setting {
    TypeOfService(u8),
    ReuseAddress(bool),
    OnlyV6(bool),
    AckTimeout(u8),
}

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Settings {
    pub(super) type_of_service: Option<u8>,
    pub(super) reuse_address: bool,
    pub(super) only_v6: bool,
    pub(super) ack_timeout: Option<u8>,
}

#[derive(Debug)]
pub(super) struct Id {
    /// The address of the C object; 0 for a request that the application has not taken yet.
    pub(super) handle: usize,
    /// The listener that answers for such a request.
    pub(super) parent: Option<Key>,
    pub(super) channel: Key,
    pub(super) space: u16,
    pub(super) transport: Transport,
    pub(super) phase: Phase,
    pub(super) view: View,
    pub(super) settings: Settings,
    pub(super) claims: Vec<Token>,
    /// Whether the peer is a process on this host.
    pub(super) peer_is_local: bool,
    /// The multicast groups joined, and whether each only for sending.
    pub(super) groups: Vec<(IpAddr, bool)>,
    pub(super) attempt: Option<Attempt>,
    pub(super) unacknowledged: usize,
}

impl Id {
    pub(super) fn new(handle: usize, channel: Key, space: u16, transport: Transport) -> Self {
        Self {
            handle,
            parent: None,
            channel,
            space,
            transport,
            phase: Phase::Idle,
            view: View::default(),
            settings: Settings::default(),
            claims: Vec::new(),
            peer_is_local: false,
            groups: Vec::new(),
            attempt: None,
            unacknowledged: 0,
        }
    }

    pub(super) fn connection(&self) -> Outcome<ConnectionId> {
        match self.phase {
            Phase::Connected(connection) => Ok(connection),
            _ => Err(Failure::invalid("the identifier has no connection")),
        }
    }

    pub(super) fn route(&self) -> Option<Route> {
        Some(Route { local: self.view.source?, remote: self.view.peer? })
    }

    pub(super) fn target(&self) -> Option<Target> {
        let endpoints = Endpoints { local: self.view.local?, remote: self.view.remote? };
        let (space, transport) = (self.space, self.transport);
        Some(Target { route: self.route()?, endpoints, space, transport, path: self.view.path? })
    }
}

impl State {
    pub(super) fn id(&mut self, key: Key) -> Outcome<&mut Id> {
        self.ids.get_mut(&key).ok_or_else(|| Failure::invalid("the identifier is destroyed"))
    }

    pub(in crate::cm) fn create_id(
        &mut self,
        handle: usize,
        channel: Key,
        space: u16,
        transport: Transport,
    ) -> Key {
        let key = self.new_key();
        self.ids.insert(key, Id::new(handle, channel, space, transport));
        self.members.insert(channel, key);
        key
    }

    pub(in crate::cm) fn view(&mut self, key: Key) -> Outcome<View> {
        Ok(self.id(key)?.view)
    }

    /// Frees the port, ends the connection and drops the waiting events. None will follow.
    pub(in crate::cm) fn end(&mut self, key: Key) {
        let Some(id) = self.ids.get_mut(&key) else { return };
        id.claims.drain(..).for_each(|claim| self.directory.release(claim));
        match std::mem::replace(&mut id.phase, Phase::Ended) {
            Phase::Connected(connection) => {
                self.owners.remove(&connection);
                self.machine.release(connection);
            }
            Phase::Listening => {
                self.machine.unlisten(key);
                self.backlogs.of(key).into_iter().for_each(|request| self.destroy_id(request));
            }
            _ => {}
        }
        self.withdraw(key, |_| true);
    }

    pub(in crate::cm) fn destroy_id(&mut self, key: Key) {
        self.end(key);
        if let Some(id) = self.ids.remove(&key) {
            self.members.remove(id.channel, key);
            id.parent.inspect(|&listener| self.backlogs.remove(listener, key));
        }
    }

    pub(in crate::cm) fn set(&mut self, key: Key, setting: Setting) -> Outcome {
        let Id { settings, phase, transport, .. } = self.id(key)?;
        match (setting, phase) {
            (Setting::TypeOfService(value), _) => settings.type_of_service = Some(value),
            (Setting::AckTimeout(code @ ..32), _) if *transport == Transport::Reliable => {
                settings.ack_timeout = Some(code);
            }
            (Setting::AckTimeout(_), _) => {
                return Err(Failure::invalid("only RC has an ACK time-out, of code 0 to 31"));
            }
            (Setting::ReuseAddress(_) | Setting::OnlyV6(_), Phase::Listening)
            | (Setting::OnlyV6(_), Phase::Connected(_)) => {
                return Err(Failure::invalid("set this option before listening or connecting"));
            }
            (Setting::ReuseAddress(on), _) => settings.reuse_address = on,
            (Setting::OnlyV6(on), _) => settings.only_v6 = on,
        }
        Ok(())
    }
}
