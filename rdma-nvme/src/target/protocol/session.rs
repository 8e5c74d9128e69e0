//! One queue, from its Connect command on.

use std::net::SocketAddr;
use std::ops::Range;
use std::sync::Arc;
use std::task::Waker;
use std::time::{Duration, Instant};

use rdma::RemoteRegion;

use super::admin::{self, Admin};
use super::controller::Controller;
use super::{Job, MAX_IN_CAPSULE, Registry};
use crate::wire::{Command, ConnectData, Direction, QueueRequest, Response, Sgl, fabrics};
use crate::{Nqn, Status};

/// How long a new queue may take to connect.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(30);

/// A command that passed its checks.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Plan {
    command: Command,
    pub(crate) data: Data,
    /// The key that a successful response ends.
    pub(crate) invalidate: Option<u32>,
    /// Absent if the session itself executes the command.
    pub(crate) job: Option<Job>,
}

/// Exactly the bytes that a command moves.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Data {
    /// These bytes of the capsule, which may be none.
    InCapsule(Range<usize>),
    /// To be READ before the command executes.
    Fetch(RemoteRegion),
    /// To be WRITTEN after it has.
    Deliver(RemoteRegion),
}

impl Data {
    /// Where the bytes lie in the command's buffer.
    pub(crate) fn view(&self) -> Range<usize> {
        match self {
            Self::InCapsule(range) => range.clone(),
            Self::Fetch(remote) | Self::Deliver(remote) => 0..remote.len(),
        }
    }
}

/// What comes of executing a command.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Action {
    Respond(Status, u64),
    /// Respond with the job's outcome.
    Run(Job),
    /// An event request: it is answered when there is an event, and there never is.
    Hold,
}

#[derive(Debug)]
enum Role {
    Unconnected { until: Instant },
    Admin(Admin),
    Io(Arc<Controller>),
}

#[derive(Debug)]
pub(crate) struct Session {
    registry: Arc<Registry>,
    request: QueueRequest,
    /// The address that the host reached us at.
    address: SocketAddr,
    waker: Waker,
    head: u16,
    role: Role,
}

/// A status, and the result that says which field is at fault.
type Refusal = (Status, u64);

impl Session {
    /// `waker` is woken when the session [is over](Self::is_over) by another queue's doing.
    pub(crate) fn new(
        registry: Arc<Registry>,
        (request, address): (QueueRequest, SocketAddr),
        waker: Waker,
        now: Instant,
    ) -> Self {
        let role = Role::Unconnected { until: now + CONNECT_TIMEOUT };
        Self { registry, request, address, waker, head: 0, role }
    }

    fn controller(&self) -> Option<&Controller> {
        match &self.role {
            Role::Unconnected { .. } => None,
            Role::Admin(admin) => Some(&admin.controller),
            Role::Io(controller) => Some(controller),
        }
    }

    pub(crate) fn host(&self) -> Option<&Nqn> {
        self.controller().map(|controller| &controller.identity.host)
    }

    /// When the queue is to be closed, unless the host is heard from.
    pub(crate) fn deadline(&self) -> Option<Instant> {
        match &self.role {
            Role::Unconnected { until } => Some(*until),
            Role::Admin(admin) => admin.deadline(),
            Role::Io(_) => None,
        }
    }

    pub(crate) fn is_over(&self) -> bool {
        matches!(&self.role, Role::Io(controller) if controller.has_ended())
    }

    /// Takes a capsule off the queue and checks it.
    pub(crate) fn admit(&mut self, capsule: &[u8]) -> Result<Plan, Status> {
        self.head = if self.head + 1 == self.request.size { 0 } else { self.head + 1 };
        let (command, in_capsule) = Command::parse(capsule).ok_or(Status::INVALID_FIELD)?;
        if !command.has_plain_flags() || in_capsule.len() > MAX_IN_CAPSULE {
            return Err(Status::INVALID_FIELD);
        }
        let (len, job) = match (&self.role, command.fabrics_kind()) {
            (Role::Unconnected { .. }, Some(fabrics::CONNECT)) => (ConnectData::LEN, None),
            (Role::Unconnected { .. }, _) | (_, Some(fabrics::CONNECT)) => {
                return Err(Status::SEQUENCE_ERROR);
            }
            (Role::Admin(_), _) => (admin::data_len(&command)?, None),
            (Role::Io(_), _) => {
                Job::parse(&command, &self.registry).map(|job| (job.data_len(), Some(job)))?
            }
        };
        let (data, invalidate) = locate_data(&command, len, in_capsule.len())?;
        Ok(Plan { command, data, invalidate, job })
    }

    /// `data` holds what the host sent, or takes what it is to get.
    pub(crate) fn execute(&mut self, plan: &Plan, data: &mut [u8], now: Instant) -> Action {
        if let Some(job) = plan.job {
            return Action::Run(job);
        }
        let outcome = match (&mut self.role, plan.command.fabrics_kind()) {
            (Role::Unconnected { .. }, _) => self.connect(&plan.command, data, now),
            // A second Connect can have been admitted while the first one's data was on its way.
            (Role::Io(_), _) | (_, Some(fabrics::CONNECT)) => Err((Status::SEQUENCE_ERROR, 0)),
            (Role::Admin(admin), _) => {
                admin.execute(&plan.command, data, now).map_err(|status| (status, 0))
            }
        };
        outcome.unwrap_or_else(|(status, result)| Action::Respond(status, result))
    }

    pub(crate) fn response(&self, id: u16, status: Status, result: u64) -> Response {
        Response { result, head: self.head, queue: self.request.queue, id, status }
    }

    fn connect(&mut self, command: &Command, data: &[u8], now: Instant) -> Result<Action, Refusal> {
        let in_command = |at| (Status::INVALID_PARAMETERS, at);
        let (format, queue) = (command.dword(10) as u16, (command.dword(10) >> 16) as u16);
        if format != 0 {
            return Err((Status::INCOMPATIBLE_FORMAT, 0));
        } else if queue != self.request.queue {
            return Err(in_command(42));
        } else if !(1..self.request.size).contains(&(command.dword(11) as u16)) {
            return Err(in_command(44));
        }
        let identity = ConnectData::parse(data).map_err(in_data)?;
        let subsystem = &self.registry.subsystem;
        if !identity.subsystem.is_discovery() {
            if identity.subsystem != subsystem.name {
                return Err(in_data(ConnectData::SUBSYSTEM_AT));
            } else if !subsystem.allows(&identity.host) {
                log::warn!("refused {}, which is not on the allow-list", identity.host);
                return Err((Status::HOST_NOT_ALLOWED, 0));
            }
        }
        self.role = match queue {
            0 => Role::Admin(self.found_controller(identity, command.dword(12), now)?),
            _ => Role::Io(self.join_controller(&identity)?),
        };
        let id = self.controller().map_or(0, |controller| controller.identity.controller);
        Ok(Action::Respond(Status::SUCCESS, id.into()))
    }

    fn found_controller(
        &self,
        identity: ConnectData,
        keep_alive_ms: u32,
        now: Instant,
    ) -> Result<Admin, Refusal> {
        if identity.controller != ConnectData::ANY_CONTROLLER {
            return Err(in_data(ConnectData::CONTROLLER_AT));
        }
        let controller = self.registry.add_controller(identity);
        let controller = controller.ok_or((Status::CONTROLLER_BUSY, 0))?;
        let ConnectData { host, subsystem, controller: id, .. } = &controller.identity;
        log::info!("{host} connected to {subsystem} as controller {id}");
        Ok(Admin::new(self.registry.clone(), controller, self.address, keep_alive_ms, now))
    }

    fn join_controller(&self, identity: &ConnectData) -> Result<Arc<Controller>, Refusal> {
        let controller = self.registry.controller(identity.controller);
        let controller = controller
            .filter(|found| found.identity == *identity && !identity.subsystem.is_discovery())
            .ok_or(in_data(ConnectData::CONTROLLER_AT))?;
        if self.registry.is_fenced(&identity.host) {
            return Err((Status::CONTROLLER_BUSY, 0));
        }
        controller.attach(self.request.queue, &self.waker).map_err(|status| (status, 0))?;
        Ok(controller)
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        match &self.role {
            Role::Unconnected { .. } => {}
            Role::Admin(admin) => admin.controller.end(),
            Role::Io(controller) => controller.detach(self.request.queue),
        }
    }
}

fn in_data(at: usize) -> Refusal {
    (Status::INVALID_PARAMETERS, ConnectData::blame(at))
}

/// An SGL may be longer than its data, as Linux's is for Deallocate.
fn locate_data(
    command: &Command,
    len: usize,
    in_capsule: usize,
) -> Result<(Data, Option<u32>), Status> {
    if len == 0 {
        return Ok((Data::InCapsule(0..0), None));
    }
    match (command.sgl()?, command.direction()) {
        (Sgl::Keyed { remote, invalidate }, direction) => {
            let part = remote.slice(..len).map_err(|_| Status::SGL_LENGTH_INVALID)?;
            part.address().checked_add(len as u64).ok_or(Status::SGL_LENGTH_INVALID)?;
            let data = match direction {
                Direction::ToTarget => Data::Fetch(part),
                Direction::ToHost => Data::Deliver(part),
            };
            Ok((data, invalidate.then_some(remote.key())))
        }
        (Sgl::InCapsule { .. }, Direction::ToHost) => Err(Status::SGL_TYPE_INVALID),
        (Sgl::InCapsule { offset, len: offered }, Direction::ToTarget) => {
            let room = (in_capsule as u64).checked_sub(offset).ok_or(Status::SGL_OFFSET_INVALID)?;
            if !(len as u64..=room).contains(&offered.into()) {
                return Err(Status::SGL_LENGTH_INVALID);
            }
            let start = Command::LEN + offset as usize;
            Ok((Data::InCapsule(start..start + len), None))
        }
    }
}
