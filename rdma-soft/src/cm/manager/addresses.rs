//! Binding, listening, resolving and multicast groups.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::ops::RangeInclusive;

use rdma_sys::{
    RDMA_CM_EVENT_ADDR_ERROR, RDMA_CM_EVENT_ADDR_RESOLVED, RDMA_CM_EVENT_MULTICAST_JOIN,
    RDMA_CM_EVENT_ROUTE_RESOLVED,
};
use rustix::io::Errno;

use super::ids::Phase;
use super::sources::{
    find_source, is_beyond_loopback, is_local, names_no_device, open_to_other_hosts, stand_in,
    take_address,
};
use super::{Address, Detail, Key, Notice, State};
use crate::cm::directory::Port;
use crate::cm::machine::{Path, Route, Service, Transport};
use crate::verbs::failure::{Failure, Outcome};
use crate::{Device, run};

/// Linux's default range.
const EPHEMERAL_PORTS: RangeInclusive<u16> = 32768..=60999;
const PORT_TRIES: usize = 256;
/// As on Linux.
const DEFAULT_BACKLOG: usize = 1024;
/// A request that finds no place is repeated only seconds later, so a burst should fit.
const MAX_BACKLOG: usize = 16_384;

impl State {
    pub(in crate::cm) fn bind(&mut self, device: &Device, key: Key, to: SocketAddr) -> Outcome {
        let id = self.id(key)?;
        if !matches!(id.phase, Phase::Idle) {
            return Err(Failure::invalid("the identifier already has an address"));
        }
        let mut port = Port { space: id.space, address: to };
        let shared = id.settings.reuse_address;
        let source = match to.ip() {
            address if names_no_device(device, address) => None,
            address => Some(stand_in(device, address)?.address),
        };
        match to.port() {
            0 => port = self.claim_any(device, key, port)?,
            // Identifiers that share a port claim it only to listen.
            _ if shared && !port.has_listener()? => {}
            _ => self.claim(device, key, port)?,
        }
        let id = self.id(key)?;
        (id.phase, id.view.local, id.view.source) = (Phase::Bound, Some(port.address), source);
        Ok(())
    }

    pub(in crate::cm) fn listen(&mut self, device: &Device, key: Key, backlog: i32) -> Outcome {
        if matches!(self.id(key)?.phase, Phase::Idle) {
            self.bind(device, key, (Ipv4Addr::UNSPECIFIED, 0).into())?;
        }
        let id = self.id(key)?;
        let (Phase::Bound | Phase::Listening, Some(address)) = (&id.phase, id.view.local) else {
            return Err(Failure::invalid("an identifier that connects cannot listen"));
        };
        let backlog = usize::try_from(backlog).ok().filter(|&places| places > 0);
        let service = Service {
            address,
            only_v6: id.settings.only_v6,
            space: id.space,
            transport: id.transport,
            backlog: backlog.unwrap_or(DEFAULT_BACKLOG).min(MAX_BACKLOG),
        };
        let (port, first) = (Port { space: id.space, address }, matches!(id.phase, Phase::Bound));
        if first && is_beyond_loopback(address.ip()) {
            id.view.source = open_to_other_hosts(device, address)?.or(id.view.source);
        }
        if id.claims.is_empty() {
            self.claim(device, key, port)?;
        }
        if first {
            self.publish(key, port)?;
        }
        self.machine.listen(key, service);
        self.id(key)?.phase = Phase::Listening;
        Ok(())
    }

    fn claim_any(&mut self, device: &Device, key: Key, mut port: Port) -> Outcome<Port> {
        for _ in 0..PORT_TRIES {
            port.address.set_port(self.random.u16(EPHEMERAL_PORTS));
            match self.claim(device, key, port) {
                Err(failure) if failure.errno() == libc::EADDRINUSE => {}
                outcome => return outcome.map(|()| port),
            }
        }
        Err(Failure::new(libc::EADDRNOTAVAIL, "no connection-manager port is free"))
    }

    fn claim(&mut self, device: &Device, key: Key, port: Port) -> Outcome {
        let (mut names, rivals) = names_and_rivals(port, self.id(key)?.settings.only_v6);
        // A client that dials a rail must be answered by that rail.
        for (index, rail) in (1..).zip(device.rails()) {
            let own = rail.addresses().into_iter().filter(|&address| is_beyond_loopback(address));
            for name in own.chain([run::alias(index).into()]).map(|address| port.at(address)) {
                names.extend(names.contains(&name.wildcard()).then_some(name));
            }
        }
        no_listener(&rivals).map_err(|errno| refusal(port, errno))?;
        for name in names {
            let claim =
                self.directory.claim(name).map_err(|errno| self.unclaim(key, port, errno))?;
            self.id(key)?.claims.push(claim);
        }
        Ok(())
    }

    /// Shows the claims, and only then looks for rivals, so that two racing listeners cannot both win.
    fn publish(&mut self, key: Key, port: Port) -> Outcome {
        let id = self.id(key)?;
        let ((_, rivals), claims) =
            (names_and_rivals(port, id.settings.only_v6), id.claims.clone());
        (claims.into_iter().try_for_each(|claim| self.directory.publish(claim)))
            .and_then(|()| no_listener(&rivals))
            .map_err(|errno| self.unclaim(key, port, errno))
    }

    fn unclaim(&mut self, key: Key, port: Port, cause: Errno) -> Failure {
        let claims = self.ids.get_mut(&key).into_iter().flat_map(|id| id.claims.drain(..));
        claims.for_each(|claim| self.directory.release(claim));
        refusal(port, cause)
    }

    pub(in crate::cm) fn resolve_address(
        &mut self,
        device: &Device,
        key: Key,
        from: Option<SocketAddr>,
        mut to: SocketAddr,
    ) -> Outcome {
        let id = self.id(key)?;
        let mut local = match (&id.phase, id.view.local) {
            (Phase::Idle, _) => from.unwrap_or((Ipv4Addr::UNSPECIFIED, 0).into()),
            (Phase::Bound, Some(bound)) => bound,
            _ => return Err(Failure::invalid("the identifier is past resolving its address")),
        };
        if local.is_ipv4() != to.is_ipv4() && !local.ip().is_unspecified() {
            return Err(Failure::invalid(format!("{local} and {to} are of different families")));
        }
        // A port that nobody asked for is only a label, and costs no descriptor.
        match (&id.phase, local.port()) {
            (Phase::Idle, 0) => local.set_port(self.random.u16(EPHEMERAL_PORTS)),
            (Phase::Idle, _) => self.bind(device, key, local)?,
            _ => {}
        }
        if to.ip().is_unspecified() {
            let loopback: IpAddr =
                if to.is_ipv4() { Ipv4Addr::LOCALHOST.into() } else { Ipv6Addr::LOCALHOST.into() };
            to.set_ip(loopback);
        }
        let chosen = Some(local.ip()).filter(|address| !address.is_unspecified());
        let peer_is_local = is_local(to.ip())?;
        let own = chosen.map(|address| match peer_is_local {
            true => stand_in(device, address),
            false => take_address(device, address),
        });
        let rail = device.rail(chosen.unwrap_or(to.ip()));
        let source = match find_source(rail, own.transpose()?, to.ip(), peer_is_local) {
            Ok(source) => source,
            Err(failure) => {
                let notice = Notice::new(key, RDMA_CM_EVENT_ADDR_ERROR, -failure.errno());
                self.notify(Notice { detail: Detail::Cause(failure), ..notice });
                return Ok(());
            }
        };
        local.set_ip(chosen.unwrap_or(if peer_is_local { to.ip() } else { source.address }));
        let id = self.id(key)?;
        (id.view.local, id.view.remote) = (Some(local), Some(to));
        id.view.source = Some(source.address);
        // Until `connect` learns better, a port on this host is taken to be this device's.
        id.view.peer = Some(if peer_is_local { source.address } else { to.ip() });
        (id.phase, id.peer_is_local) = (Phase::AddressResolved, peer_is_local);
        self.notify(Notice::new(key, RDMA_CM_EVENT_ADDR_RESOLVED, 0));
        Ok(())
    }

    pub(in crate::cm) fn resolve_route(&mut self, device: &Device, key: Key) -> Outcome {
        let flow_label = self.random.u32(1..1 << 20);
        let id = self.id(key)?;
        let (Phase::AddressResolved, Some(source)) = (&id.phase, id.view.source) else {
            return Err(Failure::invalid("resolve the address first, and the route once"));
        };
        let usual = Path::with_mtu(take_address(device, source)?.mtu.code());
        let traffic_class = id.settings.type_of_service.unwrap_or(0);
        let ack_timeout = id.settings.ack_timeout.unwrap_or(usual.ack_timeout);
        id.view.path = Some(Path { traffic_class, flow_label, ack_timeout, ..usual });
        id.phase = Phase::RouteResolved;
        self.notify(Notice::new(key, RDMA_CM_EVENT_ROUTE_RESOLVED, 0));
        Ok(())
    }

    /// RoCE has no subnet administrator to ask: a group's address is all there is to learn.
    pub(in crate::cm) fn join(
        &mut self,
        device: &Device,
        key: Key,
        group: IpAddr,
        send_only: bool,
        context: usize,
    ) -> Outcome {
        let id = self.id(key)?;
        let Some(local) = id.view.source.filter(|_| id.transport == Transport::Datagram) else {
            return Err(Failure::invalid("only a UD identifier with an address can join a group"));
        };
        if !group.is_multicast() {
            return Err(Failure::invalid(format!("{group} is not a multicast address")));
        }
        let bound = id.view.local.map(|local| local.ip()).filter(|&ip| is_beyond_loopback(ip));
        let source = take_address(device, bound.unwrap_or(local))?;
        let traffic_class = id.settings.type_of_service.unwrap_or(0);
        let path = Path { traffic_class, ..Path::with_mtu(source.mtu.code()) };
        let address = Address::new(device, Route { local: source.address, remote: group }, path);
        id.groups.push((group, send_only));
        let detail = Detail::Joined { address, send_only, context };
        self.notify(Notice { detail, ..Notice::new(key, RDMA_CM_EVENT_MULTICAST_JOIN, 0) });
        Ok(())
    }

    /// Returns whether the group was joined only for sending.
    pub(in crate::cm) fn leave(&mut self, key: Key, group: IpAddr) -> Outcome<bool> {
        let id = self.id(key)?;
        let Some(index) = id.groups.iter().position(|&(joined, _)| joined == group) else {
            return Err(Failure::new(libc::EADDRNOTAVAIL, format!("{group} was not joined")));
        };
        let (_, send_only) = id.groups.swap_remove(index);
        self.withdraw(key, |notice| {
            matches!(notice.detail, Detail::Joined { address, .. }
                if address.destination == group)
        });
        Ok(send_only)
    }
}

/// The names that a port needs, and those whose listeners it would shadow or be shadowed by.
fn names_and_rivals(port: Port, only_v6: bool) -> (Vec<Port>, Vec<Port>) {
    let (v4, v6) = (port.at(Ipv4Addr::LOCALHOST), port.at(Ipv6Addr::LOCALHOST));
    match port.address.ip() {
        address if !address.is_unspecified() => (vec![port], vec![port.wildcard()]),
        IpAddr::V4(_) => (vec![port], vec![v4]),
        IpAddr::V6(_) if only_v6 => (vec![port], vec![v6]),
        IpAddr::V6(_) => (vec![port, v4.wildcard()], vec![v6, v4]),
    }
}

fn no_listener(ports: &[Port]) -> rustix::io::Result<()> {
    ports
        .iter()
        .try_for_each(|port| if port.has_listener()? { Err(Errno::ADDRINUSE) } else { Ok(()) })
}

fn refusal(port: Port, cause: Errno) -> Failure {
    let message = format!("cannot take connection-manager port {}: {cause}", port.address);
    Failure::new(cause.raw_os_error(), message)
}
