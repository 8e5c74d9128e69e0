use std::collections::VecDeque;
use std::iter;
use std::net::{SocketAddr, ToSocketAddrs};
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use rustix::io::Errno;

use super::endpoint::{readable, sleep_on};
use super::errors::timed_out;
use super::wire::{Hello, Refusal};
use super::{Connection, Endpoint, PeerId, Settings, trace};
use crate::{Context, Deadline, Error, ErrorKind, Feature, Result, cm};

/// How long a client that was accepted keeps the next one waiting.
const HEAD_START: Duration = Duration::from_millis(100);
/// Each holds a connection's memory. One more pushes out the oldest.
const MAX_UNCONFIRMED: usize = 16;

/// Waits for clients at an IP address and port. Its descriptor is readable when one has come.
///
/// These ports are not those of TCP, except on iWARP.
#[derive(Debug)]
pub struct Listener {
    manager: cm::Listener,
    settings: Box<Settings>,
    /// The clients that `accept` has said yes to, oldest first.
    unconfirmed: VecDeque<Unconfirmed>,
}

#[derive(Debug)]
struct Unconfirmed {
    endpoint: Endpoint,
    id: PeerId,
    head_start: Deadline,
}

impl Unconfirmed {
    fn begin(client: Incoming) -> Result<Self> {
        let (mut endpoint, client) = client.with_own_endpoint()?;
        Ok(Self { id: endpoint.accept(client)?, endpoint, head_start: HEAD_START.into() })
    }

    fn has_confirmed(&mut self) -> Result<bool> {
        self.endpoint.progress()?;
        self.endpoint.peer(self.id)?.is_connected()
    }
}

impl Settings {
    /// Listens for connections, which get these settings.
    ///
    /// # Errors
    ///
    /// `AddressInUse` if the port is taken; `InvalidInput` if a setting is out of range; `Unsupported`
    /// on a device without reliable connections, such as EFA. It also fails if the address is not an
    /// RDMA device's.
    pub fn listen(&self, context: &Context, address: impl ToSocketAddrs) -> Result<Listener> {
        self.check()?;
        context.ensure(Feature::ReliableConnection)?;
        let mut manager = cm::Listener::bind(context, address)?;
        manager.set_exhausted_reply(&Refusal::OutOfDescriptors.to_bytes())?;
        Ok(Listener { manager, settings: Box::new(self.clone()), unconfirmed: VecDeque::new() })
    }
}

impl Listener {
    /// Listens with the default [`Settings`]. Port 0 picks a free one. On a wildcard address it serves
    /// the clients of every device, and on a loopback one those of this host.
    ///
    /// # Errors
    ///
    /// Fails if the address is in use, or is not an RDMA device's.
    pub fn bind(context: &Context, address: impl ToSocketAddrs) -> Result<Self> {
        Settings::new().listen(context, address)
    }

    /// The address that it listens on.
    pub fn local_addr(&self) -> SocketAddr {
        self.manager.local_addr()
    }

    /// Waits for the next new connection. Clients that fail on the way, or ask to resume a session,
    /// are passed over. One that is slow to confirm holds up the next for a tenth of a second, and is
    /// returned by a later call if it confirms in the end. At most 16 are kept so.
    ///
    /// # Errors
    ///
    /// Fails at the deadline, and if this end runs out of something.
    pub fn accept(&mut self, deadline: impl Into<Deadline>) -> Result<Connection> {
        let deadline = deadline.into();
        loop {
            if let Some(connection) = self.take_confirmed()? {
                return Ok(connection);
            }
            if self.head_start().is_none()
                && let Some(client) = self.try_next()?
            {
                self.say_yes(client)?;
            }
            if deadline.has_passed() {
                return Err(timed_out("a client"));
            }
            self.sleep(deadline)?;
        }
    }

    /// The outcomes of [`accept`](Self::accept), with no deadline and without end. An error is that
    /// of one client, or of a shortage that may pass, so a server can log it and go on.
    pub fn incoming(&mut self) -> impl Iterator<Item = Result<Connection>> {
        iter::repeat_with(|| self.accept(Deadline::NEVER))
    }

    fn say_yes(&mut self, client: Incoming) -> Result<()> {
        let Some(client) = client.if_new() else { return Ok(()) };
        self.unconfirmed.drain(..(self.unconfirmed.len() + 1).saturating_sub(MAX_UNCONFIRMED));
        match Unconfirmed::begin(client) {
            Ok(client) => self.unconfirmed.push_back(client),
            Err(error) if is_our_fault(error.kind()) => return Err(error),
            Err(_) => {}
        }
        Ok(())
    }

    fn take_confirmed(&mut self) -> Result<Option<Connection>> {
        let mut index = 0;
        while let Some(client) = self.unconfirmed.get_mut(index) {
            match client.has_confirmed() {
                Ok(false) => index += 1,
                outcome => match (self.unconfirmed.remove(index), outcome) {
                    (Some(Unconfirmed { endpoint, id, .. }), Ok(_)) => {
                        return Ok(Some(Connection { endpoint: Box::new(endpoint), id }));
                    }
                    (_, Err(error)) if is_our_fault(error.kind()) => return Err(error),
                    _ => {}
                },
            }
        }
        Ok(None)
    }

    /// When the latest client's head start ends, unless it has.
    fn head_start(&self) -> Option<Deadline> {
        self.unconfirmed.back().map(|client| client.head_start).filter(|end| !end.has_passed())
    }

    /// Sleeps until `accept` has something to do.
    fn sleep(&mut self, mut deadline: Deadline) -> Result<()> {
        for client in &mut self.unconfirmed {
            if !client.endpoint.arm_device()? {
                return Ok(());
            }
            deadline = deadline.earliest(client.endpoint.next_deadline());
        }
        let mut fds: Vec<_> =
            self.unconfirmed.iter().map(|client| readable(client.endpoint.as_fd())).collect();
        match self.head_start() {
            Some(end) => deadline = deadline.earliest(end),
            None => fds.push(readable(self.as_fd())),
        }
        sleep_on(&mut fds, deadline)
    }

    /// Waits for the next client, and leaves the answer to the caller, or to another thread.
    ///
    /// # Errors
    ///
    /// Fails as [`try_next`](Self::try_next) does, and at the deadline.
    pub fn next(&mut self, deadline: impl Into<Deadline>) -> Result<Incoming> {
        let deadline = deadline.into();
        loop {
            if let Some(client) = self.try_next()? {
                return Ok(client);
            }
            if deadline.has_passed() {
                return Err(timed_out("a client"));
            }
            sleep_on(&mut [readable(self.as_fd())], deadline)?;
        }
    }

    /// Takes the next client, if there is one. Those that speak something else are turned down.
    ///
    /// # Errors
    ///
    /// Fails if the device is removed, or the process has no descriptor left.
    pub fn try_next(&mut self) -> Result<Option<Incoming>> {
        while let Some(request) = self.manager.try_next()? {
            match Hello::parse(request.private_data()) {
                Ok(hello) => {
                    let rest = Box::new(Rest {
                        addresses: (request.local_addr(), request.peer_addr()),
                        device_name: request.device_name().into(),
                        request: Some(request),
                        settings: self.settings.clone(),
                    });
                    return Ok(Some(Incoming { hello, rest }));
                }
                Err(refusal) => refuse(request, refusal),
            }
        }
        Ok(None)
    }
}

fn refuse(request: cm::Incoming, refusal: Refusal) {
    trace::refused(request.peer_addr(), refusal);
    let _client_may_be_gone = request.reject(&refusal.to_bytes());
}

pub(super) fn lacks_descriptors(error: &Error) -> bool {
    matches!(error.raw_os_error().map(Errno::from_raw_os_error), Some(Errno::MFILE | Errno::NFILE))
}

/// Whether an error in accepting would strike the next client too.
pub(super) fn is_our_fault(kind: ErrorKind) -> bool {
    use ErrorKind::*;
    matches!(kind, LockedMemoryLimit | OutOfResources | PermissionDenied | NoDevice | InvalidInput)
}

impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.manager.as_fd()
    }
}

/// A client that waits for an answer. It can go to any thread, and dropping it turns it down.
#[derive(Debug)]
pub struct Incoming {
    pub(super) hello: Hello,
    rest: Box<Rest>,
}

#[derive(Debug)]
struct Rest {
    /// Taken by the answer.
    request: Option<cm::Incoming>,
    addresses: (SocketAddr, SocketAddr),
    device_name: String,
    settings: Box<Settings>,
}

impl Drop for Rest {
    fn drop(&mut self) {
        if let Some(request) = self.request.take() {
            refuse(request, Refusal::Unwanted);
        }
    }
}

impl Incoming {
    /// The address that the client asked for.
    pub fn local_addr(&self) -> SocketAddr {
        self.rest.addresses.0
    }

    /// The client's address, as it claims.
    pub fn peer_addr(&self) -> SocketAddr {
        self.rest.addresses.1
    }

    /// The [session](Connection::session) that the client asks to go on with, if it is reconnecting.
    pub fn resumes(&self) -> Option<u64> {
        self.hello.resumes.then_some(self.hello.session)
    }

    /// Says yes, with the listener's settings, and waits for the client to confirm.
    ///
    /// # Errors
    ///
    /// Fails at the deadline, if the client gives up, or if it [resumes](Connection::resume).
    pub fn accept(self, deadline: impl Into<Deadline>) -> Result<Connection> {
        let (mut endpoint, client) = self.with_own_endpoint()?;
        let id = endpoint.accept(client)?;
        Connection::establish(endpoint, id, deadline.into())
    }

    /// Says no.
    pub fn reject(self) {
        self.refuse(Refusal::Unwanted);
    }

    pub(super) fn device_name(&self) -> &str {
        &self.rest.device_name
    }

    pub(super) fn context(&self) -> Result<Context> {
        self.rest.request.as_ref().expect("only an answer takes the request").context()
    }

    /// An endpoint for this client alone, on the device that it came to.
    pub(super) fn with_own_endpoint(self) -> Result<(Endpoint, Self)> {
        let mut settings = Settings::clone(&self.rest.settings);
        settings.domain.take_if(|domain| domain.context().device().name() != self.device_name());
        match self.context().and_then(|context| settings.endpoint(&context, 1)) {
            Ok(endpoint) => Ok((endpoint, self)),
            Err(error) => {
                self.refuse_for(&error);
                Err(error)
            }
        }
    }

    pub(super) fn if_new(self) -> Option<Self> {
        if self.hello.resumes {
            self.refuse(Refusal::UnknownSession);
            return None;
        }
        Some(self)
    }

    pub(super) fn refuse(self, refusal: Refusal) {
        self.into_request().into_iter().for_each(|request| refuse(request, refusal));
    }

    /// Says no because this end failed to make the connection.
    pub(super) fn refuse_for(self, error: &Error) {
        self.refuse(match lacks_descriptors(error) {
            true => Refusal::OutOfDescriptors,
            false => Refusal::OutOfResources,
        });
    }

    pub(super) fn into_request(mut self) -> Option<cm::Incoming> {
        self.rest.request.take()
    }
}
