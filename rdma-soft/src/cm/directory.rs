//! Finds which device on this host owns a port, and notices when that device closes.
//!
//! Connection-manager ports are not sockets, and each device has a loopback address of its own. So
//! that `127.0.0.1:7471` finds its listener, the owner of a port claims an abstract Unix socket
//! named for it. Whoever connects there trades one greeting with the owner: a version, then the
//! device's address. The newest such link to each device stays open, and its end tells both sides
//! that the other has gone, however it died.
//!
//! An owner that cannot keep a link answers on its reserve descriptor, and says so. The request
//! then reaches the listener by UDP as any other, and the program decides what to tell the client.

#![forbid(unsafe_code)]

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::{Errno, Result};
use rustix::net::{
    self, AddressFamily, RecvFlags, SendFlags, SocketAddrUnix, SocketFlags, SocketType,
};

const VERSION: u8 = 1;
/// In place of the version: this link is not kept, so its end means nothing. A caller that does not
/// know the value takes it for a refusal.
const UNLINKED: u8 = 0x80 | VERSION;
const GREETING_SIZE: usize = 5;
const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);
/// The most links that other devices may hold open to this one.
const MAX_LINKS: usize = 4096;
/// As long as a request is repeated.
const PATIENCE: Duration = Duration::from_secs(69);
const RETRY: Duration = Duration::from_millis(20);

/// Names a socket in the directory's epoll set. It is never 0.
pub(super) type Token = u64;

/// Gives the loopback address of the device that answers for a claimed address.
pub(super) trait Loopback: Fn(IpAddr) -> Option<Ipv4Addr> {}

impl<F: Fn(IpAddr) -> Option<Ipv4Addr>> Loopback for F {}

/// A port of one address, or of one family's wildcard.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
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
        let socket = new_socket()?;
        match net::connect(&socket, &self.name()?) {
            Ok(()) => Ok(Some(socket)),
            Err(Errno::CONNREFUSED) => Ok(None),
            Err(error) => Err(error),
        }
    }

    pub(super) fn has_listener(self) -> Result<bool> {
        match self.dial() {
            Err(Errno::AGAIN) => Ok(true),
            dialled => Ok(dialled?.is_some()),
        }
    }
}

/// How a look-up ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Owner {
    Device(IpAddr),
    /// It has no loopback address, and no descriptor to make one with.
    Exhausted,
    Nobody,
    /// The look-up failed here, or got no answer.
    Unreachable(Errno),
}

#[derive(Debug)]
pub(super) enum News {
    Found(Port, Owner),
    Gone(IpAddr),
}

#[derive(Debug)]
struct Link {
    socket: OwnedFd,
    /// The port that was dialled, and whether by this end.
    port: Port,
    is_outgoing: bool,
    /// Known once the peer has greeted.
    peer: Option<IpAddr>,
}

#[derive(Debug)]
pub(super) struct Directory {
    epoll: Arc<OwnedFd>,
    last_token: Token,
    claims: BTreeMap<Token, (OwnedFd, Port)>,
    links: BTreeMap<Token, Link>,
    /// When to give up on each link whose peer has not greeted. The first is the oldest.
    ungreeted: BTreeMap<Token, Duration>,
    by_peer: BTreeSet<(IpAddr, Token)>,
    /// The ports that are being looked up.
    wanted: HashSet<Port>,
    /// A descriptor to give up for a caller when the process has no other.
    reserve: Option<OwnedFd>,
    /// The claims whose callers could not be accepted even so.
    stalled: BTreeSet<Token>,
    /// The look-ups that found the owner's queue full: our address, and when to give up.
    redials: Vec<(Port, Ipv4Addr, Duration)>,
    /// When to try those two again.
    retry_at: Option<Duration>,
    news: Vec<News>,
}

impl Directory {
    pub(super) fn new(epoll: Arc<OwnedFd>) -> Self {
        let (claims, links, ungreeted, by_peer, wanted, stalled) = Default::default();
        Self {
            epoll,
            last_token: 0,
            claims,
            links,
            ungreeted,
            by_peer,
            wanted,
            reserve: None,
            stalled,
            redials: Vec::new(),
            retry_at: None,
            news: Vec::new(),
        }
    }

    /// Fails with `EADDRINUSE` if any process holds the port.
    pub(super) fn claim(&mut self, port: Port) -> Result<Token> {
        let socket = new_socket()?;
        net::bind(&socket, &port.name()?)?;
        self.last_token += 1;
        self.claims.insert(self.last_token, (socket, port));
        Ok(self.last_token)
    }

    /// Lets other devices find a claim.
    pub(super) fn publish(&mut self, claim: Token) -> Result<()> {
        self.refill_reserve();
        let (socket, _) = self.claims.get(&claim).ok_or(Errno::BADF)?;
        net::listen(socket, MAX_LINKS as i32)?;
        self.watch(socket, claim)
    }

    pub(super) fn release(&mut self, claim: Token) {
        self.claims.remove(&claim);
        if self.claims.is_empty() {
            self.reserve = None;
        }
    }

    /// Starts to look for the owner of a port or of its wildcard. The answer comes as news.
    pub(super) fn look_up(&mut self, port: Port, own: Ipv4Addr, now: Duration) -> Result<()> {
        if !self.wanted.contains(&port) {
            self.dial(port, own, now + PATIENCE, now)?;
            self.wanted.insert(port);
        }
        Ok(())
    }

    /// Takes the news. A port that it names can be looked up anew.
    pub(super) fn take_news(&mut self) -> Vec<News> {
        for news in &self.news {
            if let News::Found(port, _) = news {
                self.wanted.remove(port);
            }
        }
        std::mem::take(&mut self.news)
    }

    fn dial(&mut self, port: Port, own: Ipv4Addr, until: Duration, now: Duration) -> Result<()> {
        let dialled = match port.dial() {
            Ok(None) => port.wildcard().dial(),
            found => found,
        };
        match dialled {
            Ok(Some(socket)) => {
                // If this fails the owner has hung up, and what it said before that is still read.
                greet(&socket, VERSION, own);
                self.watch(&socket, self.last_token + 1)?;
                self.add_link(socket, port, true, now);
            }
            Ok(None) => self.news.push(News::Found(port, Owner::Nobody)),
            Err(Errno::AGAIN) if now < until => {
                self.redials.push((port, own, until));
                self.retry_at.get_or_insert(now + RETRY);
            }
            Err(Errno::AGAIN) => return Err(Errno::TIMEDOUT),
            Err(errno) => return Err(errno),
        }
        Ok(())
    }

    /// Serves a socket that epoll reported.
    pub(super) fn serve(&mut self, token: Token, own: &impl Loopback, now: Duration) {
        self.accept(token, own, now);
        // The greeting and the end of the link may come under one edge.
        while let Some(link) = self.links.get(&token) {
            let mut greeting = [0; GREETING_SIZE];
            let received = net::recv(&link.socket, &mut greeting, RecvFlags::empty());
            let [kind, address @ ..] = greeting;
            let address = Ipv4Addr::from(address);
            let greets = matches!(received, Ok((GREETING_SIZE, _))) && link.peer.is_none();
            match kind {
                _ if received == Err(Errno::AGAIN) => return,
                VERSION if greets && address.is_loopback() => {
                    if link.is_outgoing
                        || answer(&link.socket, VERSION, own(link.port.address.ip()))
                    {
                        self.on_greeting(token, address.into());
                    } else {
                        self.close(token, Owner::Nobody);
                    }
                }
                UNLINKED if greets && address.is_loopback() => {
                    self.close(token, Owner::Device(address.into()));
                }
                UNLINKED if greets => self.close(token, Owner::Exhausted),
                _ => self.close(token, Owner::Nobody),
            }
        }
    }

    /// Takes every caller of a claim. One that cannot have a link is still told the address.
    fn accept(&mut self, token: Token, own: &impl Loopback, now: Duration) {
        while self.claims.get(&token).is_some_and(|(claim, _)| has_caller(claim)) {
            self.refill_reserve();
            let (ref claim, port) = self.claims[&token];
            let (accepted, on_reserve) = match net::accept_with(claim, FLAGS) {
                Err(Errno::MFILE | Errno::NFILE) if self.reserve.take().is_some() => {
                    (net::accept_with(claim, FLAGS), true)
                }
                accepted => (accepted, false),
            };
            let Ok(socket) = accepted else {
                // Another thread took the reserve's place. No edge will tell when there is room.
                self.stalled.insert(token);
                self.retry_at.get_or_insert(now + RETRY);
                return;
            };
            if !on_reserve
                && self.links.len() < MAX_LINKS
                && self.watch(&socket, self.last_token + 1).is_ok()
            {
                self.add_link(socket, port, false, now);
                continue;
            }
            trace!(
                WARN,
                "local client unwatched",
                cause = if on_reserve { "no file descriptor is left" } else { "too many links" },
            );
            answer(&socket, UNLINKED, own(port.address.ip()));
            if on_reserve {
                // Closing it and opening another would let some other thread in between.
                self.reserve = Some(socket);
            }
        }
    }

    fn refill_reserve(&mut self) {
        self.reserve = self.reserve.take().or_else(|| new_socket().ok());
    }

    pub(super) fn deadline(&self) -> Option<Duration> {
        self.ungreeted.values().next().copied().into_iter().chain(self.retry_at).min()
    }

    /// Closes the links whose peers have not greeted in time, and retries what had to wait.
    pub(super) fn advance(&mut self, own: &impl Loopback, now: Duration) {
        while let Some((&token, _)) = self.ungreeted.first_key_value().filter(|it| *it.1 <= now) {
            self.close(token, Owner::Unreachable(Errno::TIMEDOUT));
        }
        if self.retry_at.take_if(|at| *at <= now).is_none() {
            return;
        }
        for claim in std::mem::take(&mut self.stalled) {
            self.accept(claim, own, now);
        }
        for (port, own, until) in std::mem::take(&mut self.redials) {
            if let Err(errno) = self.dial(port, own, until, now) {
                self.news.push(News::Found(port, Owner::Unreachable(errno)));
            }
        }
    }

    fn watch(&self, socket: &OwnedFd, token: Token) -> Result<()> {
        // Edge-triggered, so that a claim does not spin while the process has no descriptor left.
        let flags = EventFlags::IN | EventFlags::ET;
        epoll::add(&self.epoll, socket, EventData::new_u64(token), flags)
    }

    /// `socket` must be watched under the next token.
    fn add_link(&mut self, socket: OwnedFd, port: Port, is_outgoing: bool, now: Duration) {
        self.last_token += 1;
        self.links.insert(self.last_token, Link { socket, port, is_outgoing, peer: None });
        self.ungreeted.insert(self.last_token, now + PATIENCE);
    }

    fn links_to(&self, peer: IpAddr) -> impl Iterator<Item = Token> {
        self.by_peer.range((peer, 0)..=(peer, Token::MAX)).map(|&(_, token)| token)
    }

    fn on_greeting(&mut self, token: Token, peer: IpAddr) {
        let Some(link) = self.links.get_mut(&token) else { return };
        link.peer = Some(peer);
        self.ungreeted.remove(&token);
        self.by_peer.insert((peer, token));
        if let Link { port, is_outgoing: true, .. } = *link {
            // Each side prunes only the links that it dialled, so one is always left.
            let is_older = |other: &Token| *other != token && self.links[other].is_outgoing;
            for older in self.links_to(peer).filter(is_older).collect::<Vec<_>>() {
                self.close(older, Owner::Nobody);
            }
            self.news.push(News::Found(port, Owner::Device(peer)));
        }
    }

    fn close(&mut self, token: Token, unanswered: Owner) {
        self.ungreeted.remove(&token);
        match self.links.remove(&token) {
            Some(Link { peer: Some(peer), .. }) => {
                self.by_peer.remove(&(peer, token));
                if self.links_to(peer).next().is_none() {
                    self.news.push(News::Gone(peer));
                }
            }
            Some(Link { port, is_outgoing: true, .. }) => {
                self.news.push(News::Found(port, unanswered))
            }
            _ => {}
        }
    }
}

fn new_socket() -> Result<OwnedFd> {
    net::socket_with(AddressFamily::UNIX, SocketType::STREAM, FLAGS, None)
}

/// `accept` cannot tell: with no descriptor left it fails before it looks.
fn has_caller(claim: &OwnedFd) -> bool {
    let mut entry = [PollFd::new(claim, PollFlags::IN)];
    poll(&mut entry, Some(&Timespec::default())) != Ok(0)
}

/// Greets a caller, and returns whether that went out with an address.
fn answer(socket: &OwnedFd, kind: u8, own: Option<Ipv4Addr>) -> bool {
    let Some(own) = own else {
        trace!(WARN, "request refused", cause = "the device cannot open a loopback address");
        greet(socket, UNLINKED, Ipv4Addr::UNSPECIFIED);
        return false;
    };
    greet(socket, kind, own)
}

/// Whether the greeting went out. A fresh socket always has room for it.
fn greet(socket: &OwnedFd, kind: u8, own: Ipv4Addr) -> bool {
    let mut greeting = [kind; GREETING_SIZE];
    greeting[1..].copy_from_slice(&own.octets());
    net::send(socket, &greeting, SendFlags::NOSIGNAL) == Ok(GREETING_SIZE)
}
