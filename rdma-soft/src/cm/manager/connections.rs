//! Connecting, accepting and disconnecting.

use std::net::IpAddr;

use rdma_sys::{RDMA_CM_EVENT_REJECTED, RDMA_CM_EVENT_UNREACHABLE};

use super::ids::{Id, Phase};
use super::{Address, Key, Notice, State, loopback};
use crate::Device;
use crate::cm::directory::{News, Owner, Port};
use crate::cm::machine::{Agreement, ConnectionId, Machine, Offer};
use crate::verbs::failure::{Failure, Outcome};

impl Id {
    fn remote_port(&self) -> Option<Port> {
        Some(Port { space: self.space, address: self.view.remote? })
    }
}

impl State {
    pub(in crate::cm) fn connect(&mut self, device: &Device, key: Key, offer: Offer) -> Outcome {
        let id = self.id(key)?;
        let (Phase::RouteResolved, Some(to)) = (&id.phase, id.view.remote) else {
            return Err(Failure::invalid("resolve the route first, and connect once"));
        };
        self.id(key)?.attempt = self.reopening.attempt(to, &offer, self.now);
        self.ask(device, key, offer)
    }

    pub(super) fn ask(&mut self, device: &Device, key: Key, offer: Offer) -> Outcome {
        let id = self.id(key)?;
        let Some(port) = id.remote_port().filter(|_| id.peer_is_local) else {
            return self.request(key, &offer);
        };
        id.view.peer = id.view.source;
        offer.fits_request(id.transport)?;
        let rail = id.view.source.map_or(device, |source| device.rail(source));
        self.directory.look_up(port, loopback(rail)?, self.now)?;
        self.id(key)?.phase = Phase::Locating(offer);
        self.locating.entry(port).or_default().push(key);
        Ok(())
    }

    fn request(&mut self, key: Key, offer: &Offer) -> Outcome {
        let target = self.id(key)?.target().ok_or_else(|| Failure::invalid("there is no route"))?;
        let connection = self.machine.connect(&target, offer)?;
        self.owners.insert(connection, key);
        self.id(key)?.phase = Phase::Connected(connection);
        Ok(())
    }

    pub(super) fn collect_news(&mut self) {
        for news in self.directory.take_news() {
            match news {
                News::Gone(address) => self.machine.peer_gone(address),
                News::Found(port, Owner::Device(address)) => self.on_found(port, Some(address)),
                // The request goes to this device, which refuses it as any other would.
                News::Found(port, Owner::Nobody) => self.on_found(port, None),
                News::Found(port, Owner::Exhausted) => {
                    let cause = "the listener's process has no file descriptor left";
                    trace!(INFO, "connection rejected", peer = port.address, cause = cause);
                    for (key, _) in self.take_locating(port) {
                        self.notify(Notice::new(key, RDMA_CM_EVENT_REJECTED, -libc::EMFILE));
                    }
                }
                News::Found(port, Owner::Unreachable(errno)) => {
                    trace!(WARN, "peer unreachable", peer = port.address, cause = errno);
                    for (key, _) in self.take_locating(port) {
                        self.unreachable(key, errno.raw_os_error());
                    }
                }
            }
        }
    }

    pub(super) fn unreachable(&mut self, key: Key, errno: i32) {
        self.notify(Notice::new(key, RDMA_CM_EVENT_UNREACHABLE, -errno));
    }

    fn on_found(&mut self, port: Port, owner: Option<IpAddr>) {
        for (key, offer) in self.take_locating(port) {
            if let Ok(id) = self.id(key) {
                id.view.peer = owner.or(id.view.peer);
            }
            if let Err(failure) = self.request(key, &offer) {
                self.unreachable(key, failure.errno());
            }
        }
    }

    /// The identifiers that wait to learn the owner of `port`, in the order of their calls.
    fn take_locating(&mut self, port: Port) -> Vec<(Key, Offer)> {
        let mut waiting = Vec::new();
        for key in self.locating.remove(&port).unwrap_or_default() {
            if let Some(id) = self.ids.get_mut(&key)
                && let Phase::Locating(offer) = &mut id.phase
            {
                waiting.push((key, std::mem::take(offer)));
                id.phase = Phase::Ended;
            }
        }
        waiting
    }

    /// The protocol, and an identifier's connection in it.
    pub(in crate::cm) fn protocol(&mut self, key: Key) -> Outcome<(&mut Machine, ConnectionId)> {
        let connection = self.id(key)?.connection()?;
        Ok((&mut self.machine, connection))
    }

    pub(in crate::cm) fn disconnect(&mut self, key: Key) -> Outcome {
        // Like any request under way, one that still looks for its peer is left alone.
        if !matches!(self.id(key)?.phase, Phase::Locating(_) | Phase::Paused) {
            let (machine, connection) = self.protocol(key)?;
            machine.disconnect(connection);
        }
        Ok(())
    }

    /// The attributes of an identifier's queue pair, if the peer's is known.
    pub(in crate::cm) fn agreement(
        &mut self,
        device: &Device,
        key: Key,
    ) -> Option<(Agreement, Address)> {
        let id = self.ids.get(&key)?;
        let mut agreement = *self.machine.agreement(id.connection().ok()?)?;
        let path = &mut agreement.path;
        path.ack_timeout = id.settings.ack_timeout.unwrap_or(path.ack_timeout);
        path.traffic_class = id.settings.type_of_service.unwrap_or(path.traffic_class);
        Some((agreement, Address::new(device, agreement.route, agreement.path)))
    }
}
