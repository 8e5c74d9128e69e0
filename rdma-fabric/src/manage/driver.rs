//! [`SubnetManager`]: connects the `machine` to a port and to the clock.

use std::fmt;
use std::time::Instant;

use rdma::mad::{Agent, Incoming, ManagerAgent};
use rdma::{Deadline, Error, ErrorKind, Result};

use super::machine::{Context, Machine};
use super::{Event, ManagerOptions};
use crate::Options;
use crate::fabric::pipeline::Window;

/// A subnet manager on one local port. It has run only on a simulator.
///
/// It works only inside [`next_event`](Self::next_event), so call that in a loop. Dropping it leaves
/// the subnet as it is, and lets a standby take over.
///
/// ```no_run
/// use rdma::Deadline;
/// use rdma_fabric::{ManagerOptions, Options, SubnetManager};
///
/// let mut manager = SubnetManager::start(&Options::default(), &ManagerOptions::default())?;
/// while let Some(event) = manager.next_event(Deadline::NEVER)? {
///     println!("{event}");
/// }
/// # Ok::<(), rdma::Error>(())
/// ```
#[doc(alias = "opensm")]
pub struct SubnetManager {
    port: ManagerAgent,
    window: Window<Context>,
    machine: Machine,
    started: Instant,
}

impl fmt::Debug for SubnetManager {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SubnetManager").field("port", &self.port).finish_non_exhaustive()
    }
}

impl SubnetManager {
    /// Opens the local port, and marks it as having a subnet manager. Nothing is sent yet.
    ///
    /// # Errors
    ///
    /// - [`ErrorKind::InvalidInput`] if the priority is above 15.
    /// - [`ErrorKind::AddressInUse`] if another subnet manager runs on the port.
    /// - [`ErrorKind::PermissionDenied`] without access to the port's umad and issm devices.
    /// - Those of [`Agent::open`].
    pub fn start(access: &Options, options: &ManagerOptions) -> Result<Self> {
        if options.priority > 15 {
            let message = format!("a priority is from 0 to 15, not {}", options.priority);
            return Err(Error::new(ErrorKind::InvalidInput, message));
        }
        let port = ManagerAgent::new(Agent::open(access.device.as_deref(), access.port)?)?;
        let machine = Machine::new(port.guid(), access.management_key, options);
        Ok(Self { port, window: Window::new(access), machine, started: Instant::now() })
    }

    /// Has the next sweep start as soon as it can.
    pub fn sweep(&mut self) {
        self.machine.request_sweep(self.started.elapsed());
    }

    /// Manages the subnet until there is something to report. Returns `None` at the deadline.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::Other`], or the kind for the `errno`, if the kernel fails to send or receive a
    /// datagram, as it does when the device is removed. A fault in the subnet is an [`Event`].
    pub fn next_event(&mut self, deadline: impl Into<Deadline>) -> Result<Option<Event>> {
        let deadline = deadline.into();
        loop {
            if let Some(event) = self.machine.poll_event() {
                return Ok(Some(event));
            }
            self.step(deadline)?;
            if deadline.has_passed() {
                return Ok(self.machine.poll_event());
            }
        }
    }

    /// Sends what is due, and handles one thing that arrives.
    fn step(&mut self, deadline: Deadline) -> Result<()> {
        if self.machine.poll_lost_claim() {
            self.port.claim_anew()?;
        }
        self.window.fill(self.port.agent(), || self.machine.poll_query())?;
        let due = self.machine.deadline().and_then(|time| self.started.checked_add(time));
        let incoming = self.port.receive(due.map_or(deadline, |due| deadline.earliest(due)))?;
        let now = self.started.elapsed();
        match incoming {
            Some(Incoming::Answer(answer)) => {
                if let Some((query, reply)) = self.window.settle(self.port.agent(), &answer)? {
                    self.machine.handle_reply(now, query, &reply);
                }
            }
            Some(Incoming::Request(request)) => {
                let response = self.machine.handle_request(now, request.lid(), request.datagram());
                if let Some(response) = response {
                    // A host can make this fail, by repeating a request. It will ask again.
                    let _lost = self.port.respond(&request, &response);
                }
            }
            None => {}
        }
        self.machine.advance(now);
        Ok(())
    }
}
