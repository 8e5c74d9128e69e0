//! Finds which device on this host owns a port, and notices when that device closes.
//!
//! Connection-manager ports are not sockets, and each device has a loopback address of its own. So
//! that `127.0.0.1:7471` finds its listener, the owner of a port claims an abstract Unix socket
//! named for it. Whoever connects there trades one greeting with the owner: a version, then the
//! device's address. The newest such link to each device stays open, and its end tells both sides
//! that the other has gone, however it died.

#![forbid(unsafe_code)]

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::io::{Errno, Result};
use rustix::net::{
    self, AddressFamily, RecvFlags, SendFlags, SocketAddrUnix, SocketFlags, SocketType,
};

const VERSION: u8 = 1;
const GREETING_SIZE: usize = 5;
const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);
/// The most links that other devices may hold open to this one.
const MAX_LINKS: usize = 4096;
/// As long as a request is repeated.
const PATIENCE: Duration = Duration::from_secs(69);

/// Names a socket in the directory's epoll set. It is never 0.
pub(super) type Token = u64;

/// A port of one address, or of one family's wildcard.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Port {
    pub(super) space: u16,
    pub(super) address: SocketAddr,
}

impl Port {
    pub(super) fn at(self, address: impl Into<IpAddr>) -> Self {
        Self { address: SocketAddr::new(address.into(), self.address.port()), ..self }
    }

    pub(super) fn wildcard(self) -> Self {
        if self.address.is_ipv4() { self.at([0_u8; 4]) } else { self.at([0_u8; 16]) }
    }

    fn name(self) -> Result<SocketAddrUnix> {
        let Self { space, address } = self;
        let name =
            format!("rdma-soft/cm/{VERSION}/{space:04x}/{}/{}", address.ip(), address.port());
        SocketAddrUnix::new_abstract_name(name.as_bytes())
    }

    /// A link to the owner, if there is one.
    fn dial(self) -> Result<Option<OwnedFd>> {
        let socket = net::socket_with(AddressFamily::UNIX, SocketType::STREAM, FLAGS, None)?;
        match net::connect(&socket, &self.name()?) {
            Ok(()) => Ok(Some(socket)),
            Err(Errno::CONNREFUSED) => Ok(None),
            Err(error) => Err(error),
        }
    }

    pub(super) fn has_listener(self) -> Result<bool> {
        Ok(self.dial()?.is_some())
    }
}

/// How a look-up ended.
#[derive(Clone, Copy, Debug)]
pub(super) enum Owner {
    Device(IpAddr),
    Nobody,
    Silent,
}

#[derive(Debug)]
pub(super) enum News {
    Found(Port, Owner),
    Gone(IpAddr),
}

#[derive(Debug)]
struct Link {
    socket: OwnedFd,
    /// What we dialled; `None` if the peer did.
    dialled: Option<Port>,
    /// Known once the peer has greeted.
    peer: Option<IpAddr>,
    opened: Duration,
}

#[derive(Debug)]
pub(super) struct Directory {
    epoll: Arc<OwnedFd>,
    last_token: Token,
    claims: BTreeMap<Token, OwnedFd>,
    links: BTreeMap<Token, Link>,
    pub(super) news: Vec<News>,
}

impl Directory {
    pub(super) fn new(epoll: Arc<OwnedFd>) -> Self {
        let (claims, links) = Default::default();
        Self { epoll, last_token: 0, claims, links, news: Vec::new() }
    }

    /// Fails with `EADDRINUSE` if any process holds the port.
    pub(super) fn claim(&mut self, port: Port) -> Result<Token> {
        let socket = net::socket_with(AddressFamily::UNIX, SocketType::STREAM, FLAGS, None)?;
        net::bind(&socket, &port.name()?)?;
        self.last_token += 1;
        self.claims.insert(self.last_token, socket);
        Ok(self.last_token)
    }

    /// Lets other devices find a claim.
    pub(super) fn publish(&self, claim: Token) -> Result<()> {
        let socket = self.claims.get(&claim).ok_or(Errno::BADF)?;
        net::listen(socket, MAX_LINKS as i32)?;
        self.watch(socket, claim)
    }

    pub(super) fn release(&mut self, claim: Token) {
        self.claims.remove(&claim);
    }

    /// Starts to look for the owner of a port or of its wildcard. The answer comes as news.
    pub(super) fn look_up(&mut self, port: Port, own: Ipv4Addr, now: Duration) -> Result<()> {
        if self.waiting().any(|link| link.dialled == Some(port)) {
            return Ok(());
        }
        let socket = match port.dial()? {
            None => port.wildcard().dial()?,
            found => found,
        };
        match socket.filter(|socket| greet(socket, own)) {
            Some(socket) => self.add_link(socket, Some(port), now)?,
            None => self.news.push(News::Found(port, Owner::Nobody)),
        }
        Ok(())
    }

    /// Serves a socket that epoll reported. `own` gives this device's loopback address.
    pub(super) fn serve(
        &mut self,
        token: Token,
        own: impl Fn() -> Option<Ipv4Addr>,
        now: Duration,
    ) {
        while let Some(claim) = self.claims.get(&token)
            && let Ok(socket) = net::accept_with(claim, FLAGS)
        {
            // A link that cannot be kept is closed, which the peer takes for a refusal.
            if self.links.len() < MAX_LINKS {
                _ = self.add_link(socket, None, now);
            }
        }
        // The greeting and the end of the link may come under one edge.
        while let Some(link) = self.links.get(&token) {
            let mut greeting = [0; GREETING_SIZE];
            match (net::recv(&link.socket, &mut greeting, RecvFlags::empty()), greeting) {
                (Err(Errno::AGAIN), _) => return,
                (Ok((GREETING_SIZE, _)), [VERSION, address @ ..])
                    if link.peer.is_none()
                        && Ipv4Addr::from(address).is_loopback()
                        && (link.dialled.is_some()
                            || own().is_some_and(|own| greet(&link.socket, own))) =>
                {
                    self.on_greeting(token, address.into());
                }
                _ => self.close(token, Owner::Nobody),
            }
        }
    }

    pub(super) fn deadline(&self) -> Option<Duration> {
        self.waiting().map(|link| link.opened + PATIENCE).min()
    }

    /// Closes the links whose peers have not greeted in time.
    pub(super) fn advance(&mut self, now: Duration) {
        let overdue = |link: &Link| link.peer.is_none() && link.opened + PATIENCE <= now;
        while let Some((&token, _)) = self.links.iter().find(|(_, link)| overdue(link)) {
            self.close(token, Owner::Silent);
        }
    }

    fn waiting(&self) -> impl Iterator<Item = &Link> {
        self.links.values().filter(|link| link.peer.is_none())
    }

    fn watch(&self, socket: &OwnedFd, token: Token) -> Result<()> {
        // Edge-triggered, so that a claim does not spin while the process has no descriptor left.
        let flags = EventFlags::IN | EventFlags::ET;
        epoll::add(&self.epoll, socket, EventData::new_u64(token), flags)
    }

    fn add_link(&mut self, socket: OwnedFd, dialled: Option<Port>, now: Duration) -> Result<()> {
        self.last_token += 1;
        self.watch(&socket, self.last_token)?;
        self.links.insert(self.last_token, Link { socket, dialled, peer: None, opened: now });
        Ok(())
    }

    fn on_greeting(&mut self, token: Token, peer: IpAddr) {
        let Some(mut link) = self.links.remove(&token) else { return };
        if let Some(port) = link.dialled {
            // Each side prunes only the links that it dialled, so one is always left.
            self.links.retain(|_, older| older.dialled.is_none() || older.peer != Some(peer));
            self.news.push(News::Found(port, Owner::Device(peer)));
        }
        link.peer = Some(peer);
        self.links.insert(token, link);
    }

    fn close(&mut self, token: Token, unanswered: Owner) {
        match self.links.remove(&token) {
            Some(Link { peer: Some(peer), .. })
                if self.links.values().all(|link| link.peer != Some(peer)) =>
            {
                self.news.push(News::Gone(peer));
            }
            Some(Link { peer: None, dialled: Some(port), .. }) => {
                self.news.push(News::Found(port, unanswered));
            }
            _ => {}
        }
    }
}

/// Whether the greeting went out. A fresh socket always has room for it.
fn greet(socket: &OwnedFd, own: Ipv4Addr) -> bool {
    let mut greeting = [VERSION; GREETING_SIZE];
    greeting[1..].copy_from_slice(&own.octets());
    net::send(socket, &greeting, SendFlags::NOSIGNAL) == Ok(GREETING_SIZE)
}
