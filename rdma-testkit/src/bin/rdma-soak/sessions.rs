//! Starting sessions, accepting them, and judging how they end.

use std::net::SocketAddr;
use std::thread;
use std::time::Duration;

use fastrand::Rng;
use rdma::transport::{AsyncConnection, AsyncEndpoint, Incoming, Settings};
use rdma::{
    Context, Deadline, ErrorKind, ProtectionDomain, QueuePairBuilder, Rc, Result, Status, cm,
};

use crate::transport::{self, End, KINDS};
use crate::watch::{Session, Watch};
use crate::wire::{RUNTIME, Wire, within};
use crate::{device, reconnects, verbs};

/// In place of a kind of traffic: the connection lasts as long as its nodes.
const LASTING: u8 = u8::MAX;
const WINDOW: usize = 4 << 20;

/// Has the connection and its seed, if it is to last.
type Served = Result<Option<(Wire, u64)>>;

/// What a session expects of its peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Temper {
    /// Between residents. It must succeed, so its time-outs outlast a busy machine.
    Trusting = 0,
    /// With a victim. It may fail, and soon gives a silent peer up.
    Wary = 1,
}

impl Temper {
    /// For raw verbs.
    pub fn queue_pairs(self) -> QueuePairBuilder<Rc> {
        match self {
            // 34 seconds for each of eight tries.
            Self::Trusting => QueuePairBuilder::new().ack_timeout(23),
            Self::Wary => QueuePairBuilder::new(),
        }
    }

    /// For the connection manager, which would try a dead peer for over a minute.
    pub fn limit(self) -> Option<Duration> {
        (self == Self::Wary).then_some(Duration::from_secs(2))
    }

    pub fn settings(self) -> Settings {
        let (peer_timeout, linger) = match self {
            Self::Trusting => (Duration::from_secs(240), Duration::from_secs(300)),
            Self::Wary => (Duration::from_millis(2400), Duration::from_millis(400)),
        };
        Settings::new().peer_timeout(peer_timeout).linger(linger)
    }
}

/// Where a node takes sessions of one temper.
#[derive(Clone, Copy, Debug)]
pub struct Doors {
    pub verbs: SocketAddr,
    pub listener: SocketAddr,
    pub endpoint: SocketAddr,
}

/// A node's means for sessions of one temper. They last as long as the process.
#[derive(Clone)]
pub struct Host {
    watch: &'static Watch,
    temper: Temper,
    domain: ProtectionDomain,
    endpoint: AsyncEndpoint,
}

impl Host {
    pub fn listen(
        context: &Context,
        watch: &'static Watch,
        temper: Temper,
    ) -> Result<(Self, Doors)> {
        let any_port = (device::facts().address, 0);
        let mut raw = cm::Listener::bind(context, any_port)?;
        let mut listener = temper.settings().listen(context, any_port)?;
        let mut endpoint = temper.settings().endpoint(context, 128)?;
        let (verbs, shared) = (raw.local_addr(), endpoint.listen(any_port)?);
        let doors = Doors { verbs, listener: listener.local_addr(), endpoint: shared };
        let endpoint = within(None, async { AsyncEndpoint::new(endpoint) })?;
        let host = Self { watch, temper, domain: context.protection_domain()?, endpoint };

        host.accept(
            move |_| raw.next(Deadline::NEVER),
            |host, client, session| {
                let seed = u64::from_be_bytes(*client.private_data().first_chunk().unwrap());
                session.describe(&format!("verbs {seed:#x}"));
                let mut end = End {
                    session,
                    random: Rng::with_seed(seed),
                    is_client: false,
                    temper: host.temper,
                };
                verbs::serve(&host.domain, client, host.temper, &mut end).map(|()| None)
            },
        );
        host.accept(
            move |_| next_new(|| listener.next(Deadline::NEVER)),
            |host, client, session| match fastrand::bool() {
                true => serve(
                    Wire::Blocking(client.accept(host.temper.limit())?.into()),
                    session,
                    host.temper,
                ),
                false => {
                    let connection = within(None, async { AsyncConnection::accept(client) })?;
                    host.serve_on_tokio(connection, session)
                }
            },
        );
        host.accept(
            |host| next_new(|| RUNTIME.block_on(host.endpoint.next())),
            |host, client, session| host.serve_on_tokio(host.endpoint.accept(client)?, session),
        );
        Ok((host, doors))
    }

    /// Gives each client a thread.
    fn accept<C: Send + 'static>(
        &self,
        mut next: impl FnMut(&Self) -> Result<C> + Send + 'static,
        serve: fn(&Self, C, &Session<'_>) -> Served,
    ) {
        let host = self.clone();
        thread::spawn(move || {
            loop {
                let (client, host) = (next(&host).expect("a listener failed"), host.clone());
                let session = host.watch.open(format!("serving, {:?}", host.temper));
                thread::spawn(move || {
                    if let Some(Some((wire, seed))) =
                        host.judge(serve(&host, client, &session), &session)
                    {
                        drop(session);
                        host.last(wire, seed, false);
                    }
                });
            }
        });
    }

    fn serve_on_tokio(&self, connection: AsyncConnection, session: &Session<'_>) -> Served {
        // Accepting did not wait for the client, so the limit on that goes here.
        let hello = within(self.temper.limit(), connection.receive())?;
        play(
            Wire::Tokio(connection),
            &hello.ok_or_else(crate::wire::ended_early)?,
            session,
            self.temper,
        )
    }

    fn connect(
        &self,
        doors: Doors,
        window: usize,
        random: &mut Rng,
    ) -> Result<(Wire, &'static str)> {
        let (settings, context) = (self.temper.settings().window(window), self.domain.context());
        let (to, limit) =
            (if random.bool() { doors.listener } else { doors.endpoint }, self.temper.limit());
        Ok(match random.u8(..3) {
            0 => (Wire::Blocking(settings.connect(context, to, limit)?.into()), "blocking"),
            1 => (Wire::Tokio(within(limit, settings.connect_async(context, to))?), "tokio"),
            _ => (Wire::Tokio(within(limit, self.endpoint.connect(to))?), "tokio"),
        })
    }

    /// Runs one session as its client.
    pub fn visit(&self, doors: Doors, random: &mut Rng, session: &Session<'_>) {
        let (kind, seed) = (random.usize(..KINDS.len() + 2), random.u64(..));
        let mut end =
            End { session, random: Rng::with_seed(seed), is_client: true, temper: self.temper };
        let name = KINDS.get(kind).map_or("verbs", |(name, _)| name);
        session.describe(&format!("{:?}, to {}, {name} {seed:#x}", self.temper, doors.verbs.ip()));
        // A round of calls must fit the window, since none is answered until all have come.
        let window = if name == "calls" || random.bool() { WINDOW } else { 32 << 10 };
        let outcome = match KINDS.get(kind) {
            None => verbs::visit(&self.domain, doors.verbs, self.temper, &mut end),
            Some((_, traffic)) => {
                self.connect(doors, window, random).and_then(|(mut wire, style)| {
                    session.describe(style);
                    wire.send(&hello(kind as u8, seed), false)?;
                    traffic(wire, &mut end).map(|()| style)
                })
            }
        };
        if let Some(variant) = self.judge(outcome, session) {
            self.watch.count(&format!("{name}/{variant}"), 1);
            self.watch.count("sessions", 1);
        }
    }

    /// Keeps one connection in use for ever, for leaks that closing would hide.
    pub fn stay(&self, doors: Doors, random: &mut Rng) -> Result<()> {
        let session = self.watch.open("making the lasting connection".into());
        let ((mut wire, _), seed) = (self.connect(doors, WINDOW, random)?, random.u64(..));
        wire.send(&hello(LASTING, seed), false)?;
        drop(session);
        self.last(wire, seed, true)
    }

    fn last(&self, mut wire: Wire, seed: u64, is_client: bool) -> ! {
        let (mut random, what) = (Rng::with_seed(seed), || "the lasting connection".into());
        loop {
            let session = if is_client {
                let session = self.watch.open_in_turn(what());
                wire.send("more", true).map(|()| session)
            } else {
                wire.receive().map(|_| self.watch.open(what()))
            };
            let session = session.expect("the lasting connection failed");
            let mut end =
                End { session: &session, random: random.fork(), is_client, temper: self.temper };
            for sends in [is_client, !is_client] {
                transport::burst(&mut wire, &mut end, sends)
                    .expect("the lasting connection failed");
            }
            self.watch.count("lasting", is_client.into());
        }
    }

    /// Lets a session with a victim fail, in the ways that losing a peer explains.
    fn judge<T>(&self, outcome: Result<T>, session: &Session<'_>) -> Option<T> {
        use ErrorKind::*;
        let error = match outcome {
            Ok(value) => return Some(value),
            Err(error) => error,
        };
        let explained = matches!(
            error.kind(),
            ConnectionLost
                | Closed
                | TimedOut
                | Unreachable
                | ConnectionRefused
                | Rejected
                | QueuePairFailed
                | NoPath
                | Completion(Status::RetryExceeded | Status::Flushed)
        );
        let what = session.description();
        assert!(explained && self.temper == Temper::Wary, "{what}: {:?}: {error}", error.kind());
        self.watch.count("broken", 1);
        None
    }
}

fn hello(kind: u8, seed: u64) -> Vec<u8> {
    [&[kind][..], &seed.to_be_bytes()].concat()
}

/// The next client that starts a session. Those that resume one are passed on to it.
fn next_new(mut next: impl FnMut() -> Result<Incoming>) -> Result<Incoming> {
    loop {
        let client = next()?;
        match client.resumes() {
            Some(session) => reconnects::pass_on(session, client),
            None => return Ok(client),
        }
    }
}

fn serve(mut wire: Wire, session: &Session<'_>, temper: Temper) -> Served {
    let hello = wire.receive()?;
    play(wire, &hello, session, temper)
}

fn play(wire: Wire, hello: &[u8], session: &Session<'_>, temper: Temper) -> Served {
    let seed = u64::from_be_bytes(hello[1..].try_into().expect("a greeting of nine bytes"));
    if hello[0] == LASTING {
        return Ok(Some((wire, seed)));
    }
    let (name, traffic) = KINDS[usize::from(hello[0])];
    session.describe(&format!("{name} {seed:#x}, {}", wire.style()));
    traffic(wire, &mut End { session, random: Rng::with_seed(seed), is_client: false, temper })
        .map(|()| None)
}
