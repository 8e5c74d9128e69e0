use std::net::{SocketAddr, ToSocketAddrs};
use std::os::fd::{AsFd, BorrowedFd};

use super::errors::timed_out;
use super::waiting::{readable, sleep_on};
use super::wire::{Hello, Refusal};
use super::{Connection, Settings};
use crate::{Context, Deadline, ErrorKind, Result, cm};

/// Waits for clients at an IP address and port. Its descriptor is readable when one has come.
///
/// These ports are not those of TCP, except on iWARP.
#[derive(Debug)]
pub struct Listener {
    manager: cm::Listener,
    context: Context,
    settings: Settings,
}

impl Settings {
    /// Listens for connections, which get these settings.
    ///
    /// # Errors
    ///
    /// Fails as [`Listener::bind`] does, and if a setting is out of range.
    pub fn listen(&self, context: &Context, address: impl ToSocketAddrs) -> Result<Listener> {
        self.check()?;
        let manager = cm::Listener::bind(context, address)?;
        Ok(Listener { manager, context: context.clone(), settings: self.clone() })
    }
}

impl Listener {
    /// Listens with the default [`Settings`]. Port 0 picks a free one.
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
    /// are passed over. One that falls silent holds up the rest for 30 seconds at most; to avoid
    /// that, take each with [`next`](Self::next) and accept it on its own thread.
    ///
    /// # Errors
    ///
    /// Fails at the deadline, and if this end runs out of something.
    pub fn accept(&mut self, deadline: impl Into<Deadline>) -> Result<Connection> {
        let deadline = deadline.into();
        loop {
            let Some(client) = self.next(deadline)?.if_new() else { continue };
            match client.accept(deadline) {
                Err(error) if !is_our_fault(error.kind()) && !deadline.has_passed() => {}
                outcome => return outcome,
            }
        }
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
                    let (context, settings) = (self.context.clone(), self.settings.clone());
                    return Ok(Some(Incoming {
                        hello,
                        rest: Box::new(Rest { request, context, settings }),
                    }));
                }
                Err(refusal) => drop(request.reject(&refusal.to_bytes())),
            }
        }
        Ok(None)
    }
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
    request: cm::Incoming,
    context: Context,
    settings: Settings,
}

impl Incoming {
    /// The address that the client asked for.
    pub fn local_addr(&self) -> SocketAddr {
        self.rest.request.local_addr()
    }

    /// The client's address, as it claims.
    pub fn peer_addr(&self) -> SocketAddr {
        self.rest.request.peer_addr()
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
        let mut endpoint = self.own_endpoint()?;
        let id = endpoint.accept(self)?;
        Connection::establish(endpoint, id, deadline.into())
    }

    /// Says no.
    pub fn reject(self) {
        self.refuse(Refusal::Unwanted);
    }

    /// A wildcard address hears clients on every device.
    pub(super) fn own_endpoint(&self) -> Result<super::Endpoint> {
        let Rest { request, context, settings } = &*self.rest;
        match request.device_name() {
            name if name == context.device().name() => settings.endpoint(context, 1),
            name => settings.endpoint(&Context::open(name)?, 1),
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
        let _client_may_be_gone = self.into_request().reject(&refusal.to_bytes());
    }

    pub(super) fn into_request(self) -> cm::Incoming {
        self.rest.request
    }
}
