//! From IP addresses to devices: binding, resolving, and multicast groups.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};

use rdma_sys::*;
use rustix::io::Errno;
use zerocopy::IntoBytes;

use super::abi::{AF_IB, Bind, DatagramParameters, Event, Join, Query, ResolveAddress};
use super::{End, Id, Manager, Request, State};
use crate::call::{Result, padded};
use crate::host::{gid_of, prefix_of};
use crate::kernel::abi::HandlePath;
use crate::vendors::Link;

/// The Q_Key of the UDP port space.
pub const QUEUE_KEY: u32 = 0x0123_4567;

/// To the kernel's `cma_any_addr`, loopback is as good as the wildcard.
pub fn is_any(address: SocketAddr) -> bool {
    address.ip().is_unspecified() || address.ip().is_loopback()
}

impl Id {
    pub(super) fn is_of_one_family(&self) -> bool {
        self.one_family.unwrap_or(self.source.is_some_and(|source| source.is_ipv4()))
    }
}

impl Manager {
    /// The port that has an address. On RoCE the GID is the address, of version 2.
    fn owner_of(&self, address: SocketAddr) -> Option<End> {
        self.host.present().find_map(|device| {
            let interface =
                device.interfaces.iter().find(|it| it.addresses.contains(&address.ip()))?;
            let is_it = |index: &u8| {
                device.gid(*index).is_some_and(|entry| match &entry.interface {
                    Some(it) => {
                        (it.index, entry.gid, entry.kind)
                            == (interface.index, gid_of(address.ip()), IBV_GID_TYPE_ROCE_V2)
                    }
                    None => true,
                })
            };
            Some(End { device: device.clone(), gid_index: (0..=u8::MAX).find(is_it)? })
        })
    }

    fn first_port(&self) -> Option<End> {
        let device =
            self.host.present().next().filter(|device| device.profile.link != Link::Efa)?;
        Some(End { device: device.clone(), gid_index: 0 })
    }

    pub(super) fn bind(&mut self, request: &Request) -> Result<()> {
        let Bind { id, address, .. } = request.parse();
        let bound = self.owned(request, id)?;
        // librdmacm tries this at its start, and uses the newer commands if it works.
        if address.family == AF_IB && address.rest[4..20] == [0; 16] {
            bound.state = State::Closed;
            return Ok(());
        }
        self.bind_to(id, address.parse()?)
    }

    pub(super) fn bind_to(&mut self, number: u32, mut address: SocketAddr) -> Result<()> {
        let state = self.id(number).state;
        require!(state == State::Idle, INVAL, "the id is {state:?} already");
        let lacks_scope = matches!(address, SocketAddr::V6(v6) if v6.ip().is_unicast_link_local() && v6.scope_id() == 0);
        require!(!lacks_scope, INVAL, "{address} is link-local, and has no scope");
        let near = self.owner_of(address);
        if near.is_none() && !is_any(address) {
            let is_the_hosts = UdpSocket::bind((address.ip(), 0)).is_ok();
            require!(is_the_hosts, ADDRNOTAVAIL, "{address} is not an address of this host");
            return Err(refusal!(NODEV, "no RDMA device has {address}"));
        }
        if address.port() == 0 {
            address.set_port(self.free_port()?);
        }
        let id = Id {
            state: State::Bound,
            source: Some(address),
            owns_port: true,
            near,
            ..self.id(number).clone()
        };
        self.check_port(number, &id)?;
        *self.id(number) = id;
        Ok(())
    }

    fn free_port(&mut self) -> Result<u16> {
        const EPHEMERAL: std::ops::Range<u16> = 32768..61000;
        let is_free = |port: &u16| {
            !self.ids.values().any(|id| id.source.is_some_and(|it| it.port() == *port))
        };
        let port =
            (self.last_port.max(EPHEMERAL.start) + 1..EPHEMERAL.end).chain(EPHEMERAL).find(is_free);
        self.last_port = port.ok_or_else(|| refusal!(ADDRNOTAVAIL, "every port is in use"))?;
        Ok(self.last_port)
    }

    /// As `cma_check_port`, which has another error for a clash with the wildcard.
    pub(super) fn check_port(&self, number: u32, id: &Id) -> Result<()> {
        let Some(address) = id.source else { return Ok(()) };
        for (_, other) in self.ids.iter().filter(|&(&other, id)| other != number && id.owns_port) {
            let Some(taken) = other.source.filter(|taken| taken.port() == address.port()) else {
                continue;
            };
            let is_apart = other.port_space != id.port_space
                || id.reuse_address && other.reuse_address
                || id.is_of_one_family()
                    && other.is_of_one_family()
                    && taken.is_ipv4() != address.is_ipv4();
            require!(
                is_apart || !is_any(address) && !is_any(taken),
                ADDRNOTAVAIL,
                "{address} clashes with {taken}"
            );
            require!(is_apart || address.ip() != taken.ip(), ADDRINUSE, "{address} is taken");
        }
        Ok(())
    }

    pub(super) fn resolve_address(&mut self, request: &Request) -> Result<()> {
        let ResolveAddress { id: number, source, destination, .. } = request.parse();
        let destination = destination.parse()?;
        if self.owned(request, number)?.state != State::Bound {
            let any = if destination.is_ipv4() {
                Ipv4Addr::UNSPECIFIED.into()
            } else {
                IpAddr::from(Ipv6Addr::UNSPECIFIED)
            };
            self.bind_to(
                number,
                if source.family == 0 { (any, 0).into() } else { source.parse()? },
            )?;
        }
        let (mut source, bound) =
            (self.id(number).source.unwrap_or(destination), self.id(number).near.clone());
        require!(
            source.is_ipv4() == destination.is_ipv4(),
            INVAL,
            "{source} and {destination} differ in family"
        );
        let event = match self.find_ends(source, bound, destination) {
            Ok((ip, near, far)) => {
                source.set_ip(ip);
                let id = self.id(number);
                (id.source, id.destination) = (Some(source), Some(destination));
                (id.near, id.far, id.state) = (Some(near), far, State::AddressResolved);
                Event { kind: RDMA_CM_EVENT_ADDR_RESOLVED, ..Event::default() }
            }
            Err(errno) => Event {
                kind: RDMA_CM_EVENT_ADDR_ERROR,
                status: -errno.raw_os_error(),
                ..Event::default()
            },
        };
        self.notify(number, event);
        Ok(())
    }

    /// The source address and the two ends. Every destination is on this host, so unless the source
    /// is bound the route is that of the destination's own interface.
    fn find_ends(
        &self,
        source: SocketAddr,
        bound: Option<End>,
        destination: SocketAddr,
    ) -> std::result::Result<(IpAddr, End, Option<End>), Errno> {
        if is_any(destination) || destination.ip().is_multicast() {
            let near = bound.or_else(|| self.first_port()).ok_or(Errno::NODEV)?;
            // On RoCE the GID would be the loopback address, which no port has.
            let far = (!self.host.profile.link.is_roce()).then(|| near.clone());
            let ip =
                if is_any(source) && is_any(destination) { destination.ip() } else { source.ip() };
            return Ok((ip, near, far));
        }
        let network = |ip: IpAddr| {
            u128::from(gid_of(ip)) >> (if ip.is_ipv4() { 32 } else { 128 } - prefix_of(ip))
        };
        let Some(far) = self.owner_of(destination) else {
            let mut addresses =
                self.host.present().flat_map(|it| &it.interfaces).flat_map(|it| &it.addresses);
            let is_on_link = addresses.any(|&ip| network(ip) == network(destination.ip()));
            return Err(if is_on_link { Errno::TIMEDOUT } else { Errno::NODEV });
        };
        match bound {
            Some(_) if network(source.ip()) != network(destination.ip()) => Err(Errno::NETUNREACH),
            Some(near) => Ok((source.ip(), near, Some(far))),
            None => Ok((destination.ip(), far.clone(), Some(far))),
        }
    }

    pub(super) fn resolve_route(&mut self, request: &Request) -> Result<()> {
        let (number, is_roce) = (request.parse(), self.host.profile.link.is_roce());
        let id = self.owned(request, number)?;
        require!(id.state == State::AddressResolved, INVAL, "the id is {:?}", id.state);
        require!(
            !(is_roce && id.source.is_some_and(is_any)),
            NODEV,
            "on RoCE, loopback has no interface"
        );
        id.state = State::RouteResolved;
        self.notify(number, Event { kind: RDMA_CM_EVENT_ROUTE_RESOLVED, ..Event::default() });
        Ok(())
    }

    /// A membership is nothing but its event here, since the switch floods.
    pub(super) fn join(&mut self, request: &Request) -> Result<()> {
        let Join { response, user_id, id: number, address, .. } = request.parse();
        let (group, id) = (address.parse()?.ip(), self.owned(request, number)?);
        let near =
            id.near.as_ref().filter(|_| matches!(id.state, State::Bound | State::AddressResolved));
        let near = near
            .filter(|_| id.is_datagram)
            .ok_or_else(|| refusal!(INVAL, "the id is not a UD one on a device"))?;
        let mut path = HandlePath {
            dgid: gid_of(group).octets(),
            hop_limit: 64,
            is_global: 1,
            ..near.path_to(near, 0)
        };
        if near.device.profile.link.is_roce() {
            require!(group.is_ipv4(), OPNOTSUPP, "Linux joins no IPv6 group on RoCE v2");
        } else {
            // RFC 4391's mapping, with the connection manager's signature.
            let low = u128::from(gid_of(group))
                & if group.is_ipv4() { 0x0fff_ffff } else { (1 << 80) - 1 };
            path.dgid = (0xff12_4001_ffff << 80 | low).to_be_bytes();
            path.dlid = 0xc001 + (low % 0x3000) as u16;
        }
        let parameters = DatagramParameters {
            queue_pair: 0xff_ffff,
            queue_key: QUEUE_KEY,
            path,
            ..Default::default()
        };
        let parameters = padded(parameters.as_bytes());
        self.enqueue(
            number,
            Event {
                user_id,
                id: number,
                kind: RDMA_CM_EVENT_MULTICAST_JOIN,
                parameters,
                ..Event::default()
            },
        );
        request.respond(response, &number)
    }

    pub(super) fn leave(&mut self, request: &Request) -> Result<()> {
        let Query { response, id, .. } = request.parse();
        self.owned(request, id)?;
        request.respond(response, &0u32)
    }
}
