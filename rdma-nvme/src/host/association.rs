//! The admin queue of one connection to a controller, and the steps that bring a controller up.

use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Duration;

use rdma::{Deadline, OpaqueRegion};

use super::domain::Domain;
use super::link::{Link, Patience};
use super::settings::derive_uuid;
use super::{ControllerInfo, DiscoveryEntry, Host, NamespaceInfo};
use crate::error::require;
use crate::wake::{Bell, sleep};
use crate::wire::{
    ADMIN_QUEUE_SIZE, Command, ConnectData, DiscoveryHeader, Fields, PAGE, QueueRequest, admin,
    fabrics, feature, log_page, property, structure,
};
use crate::{Error, Nqn, Result, Status};

const MAX_NAMESPACES: usize = 4096;
const MAX_DISCOVERY_ENTRIES: u64 = 4096;
const DISCOVERY_ATTEMPTS: usize = 10;
const STATUS_POLL_INTERVAL: Duration = Duration::from_millis(10);
/// Namespace lists came with NVMe 1.1, and descriptors with 1.3.
const HAS_DESCRIPTORS: (u16, u8) = (1, 3);

/// All that it takes to connect, and to connect again.
#[derive(Clone, Debug)]
pub(super) struct Origin {
    pub(super) host: Host,
    pub(super) domain: Domain,
    addresses: Vec<SocketAddr>,
    subsystem: Nqn,
}

impl Origin {
    pub(super) fn new(host: &Host, addresses: Vec<SocketAddr>, subsystem: Nqn) -> Result<Self> {
        Ok(Self { host: host.clone(), domain: Domain::new(host)?, addresses, subsystem })
    }
}

pub(super) struct Association {
    origin: Origin,
    admin: Link,
    /// The data of one command at a time.
    page: OpaqueRegion,
    /// Cuts every wait short.
    interrupt: Arc<Bell>,
    controller: u16,
    max_queue_size: u16,
}

impl Association {
    /// Connects an admin queue, and enables its controller.
    pub(super) fn establish(origin: &Origin, interrupt: Option<Arc<Bell>>) -> Result<Self> {
        let interrupt = interrupt.map_or_else(|| Bell::new().map(Arc::new), Ok)?;
        let request = QueueRequest { queue: 0, size: ADMIN_QUEUE_SIZE, controller: 0 };
        let patience =
            Patience { deadline: origin.host.connect_timeout.into(), interrupt: &interrupt };
        let admin = Link::dial(&origin.domain, &origin.addresses, (request, 0), patience)?;
        let mut this = Self {
            origin: Origin { addresses: vec![admin.peer()], ..origin.clone() },
            admin,
            page: origin.domain.region().allocate(PAGE)?,
            interrupt,
            controller: ConnectData::ANY_CONTROLLER,
            max_queue_size: 0,
        };
        this.controller = this.connect(None, request)?;
        let capabilities = this.property(property::CAPABILITIES)?;
        this.max_queue_size = (capabilities as u16).saturating_add(1);
        require!(this.max_queue_size >= 2, Protocol, "the target's queues hold no command");
        this.configure(0, property::READY)?;
        Ok(this)
    }

    fn patience(&self, timeout: Duration) -> Patience<'_> {
        Patience { deadline: timeout.into(), interrupt: &self.interrupt }
    }

    /// Runs a command that moves the first `len` bytes of the page, on `link` or the admin queue.
    fn run_on(
        &mut self,
        link: Option<&mut Link>,
        action: &'static str,
        (command, len): (Command, usize),
    ) -> Result<u64> {
        let host = &self.origin.host;
        let is_keep_alive = command.opcode() == admin::KEEP_ALIVE;
        let timeout = if is_keep_alive { host.keep_alive } else { host.connect_timeout };
        let patience = Patience { deadline: timeout.into(), interrupt: &self.interrupt };
        let data = (len > 0).then(|| self.page.slice(..len)).transpose()?;
        let response = link.unwrap_or(&mut self.admin).execute(command, data.as_ref(), patience)?;
        match response.status {
            Status::SUCCESS => Ok(response.result),
            Status::INVALID_PARAMETERS
                if response.result as u32 as u64
                    == ConnectData::blame(ConnectData::SUBSYSTEM_AT) =>
            {
                let name = &self.origin.subsystem;
                Err(Error::Rejected(format!(
                    "it has no subsystem {name}; discovery lists its names"
                )))
            }
            status => Err(Error::Command { action, status }),
        }
    }

    fn run(&mut self, action: &'static str, command: Command) -> Result<u64> {
        self.run_on(None, action, (command, 0))
    }

    fn fetch<const N: usize>(&mut self, action: &'static str, command: Command) -> Result<[u8; N]> {
        let mut bytes = [0; N];
        self.page.write(0, &bytes)?;
        self.run_on(None, action, (command, N))?;
        self.page.read(0, &mut bytes)?;
        Ok(bytes)
    }

    /// Gives the controller's identifier.
    fn connect(&mut self, link: Option<&mut Link>, request: QueueRequest) -> Result<u16> {
        let Origin { host, subsystem, .. } = &self.origin;
        let data = ConnectData {
            host_id: derive_uuid(host.name.as_str()),
            controller: self.controller,
            subsystem: subsystem.clone(),
            host: host.name.clone(),
        };
        self.page.write(0, &data.to_bytes())?;
        let keep_alive = if request.queue == 0 { host.keep_alive } else { Duration::ZERO };
        let command = Command::fabrics(fabrics::CONNECT)
            .with_dword(10, u32::from(request.queue) << 16)
            .with_dword(11, u32::from(request.size - 1))
            .with_dword(12, keep_alive.as_millis().try_into().unwrap_or(u32::MAX));
        let result = self.run_on(link, "connect", (command, ConnectData::LEN))?;
        let asks_for_authentication = result >> 17 & 3 != 0;
        require!(!asks_for_authentication, Rejected, "it wants authentication, which we lack");
        Ok(result as u16)
    }

    fn property(&mut self, offset: u32) -> Result<u64> {
        let is_wide = offset == property::CAPABILITIES;
        let get = Command::fabrics(fabrics::PROPERTY_GET);
        self.run("report its state", get.with_dword(10, is_wide.into()).with_dword(11, offset))
    }

    /// Writes the configuration, and waits for the bits of `outcome` in the status.
    fn configure(&mut self, request: u32, outcome: u32) -> Result<()> {
        let value = property::ENTRY_SIZES | property::ENABLE | request;
        let set = Command::fabrics(fabrics::PROPERTY_SET).with_dword(11, property::CONFIGURATION);
        self.run("change its state", set.with_dword(12, value))?;
        let deadline = Deadline::from(self.origin.host.connect_timeout);
        loop {
            let status = self.property(property::STATUS)? as u32;
            require!(status & property::FATAL == 0, Protocol, "the controller has failed");
            if status & outcome == outcome {
                return Ok(());
            }
            Patience { deadline, interrupt: &self.interrupt }.check("the controller's state")?;
            sleep([self.interrupt.as_fd()], STATUS_POLL_INTERVAL.into())?;
        }
    }

    /// Lets the controller put its cache away, as a courtesy.
    pub(super) fn shut_down(mut self) {
        if let Err(error) = self.configure(property::SHUT_DOWN, property::SHUTDOWN_DONE) {
            log::debug!("the controller did not shut down: {error}");
        }
    }

    pub(super) fn keep_alive(&mut self) -> Result<()> {
        self.run("stay alive", Command::new(admin::KEEP_ALIVE)).map(drop)
    }

    /// Waits for the interrupt or the deadline, and fails if the target disconnects first.
    pub(super) fn idle(&mut self, deadline: Deadline) -> Result<()> {
        while !deadline.has_passed() && !self.interrupt.has_rung() {
            self.admin.poll()?;
            if self.admin.sleep(self.interrupt.as_fd(), deadline)? {
                break;
            }
        }
        Ok(())
    }

    fn identify(&mut self, what: u8, namespace: u32) -> Result<[u8; PAGE]> {
        let command = Command::new(admin::IDENTIFY).with_namespace(namespace);
        self.fetch("identify itself", command.with_dword(10, what.into()))
    }

    pub(super) fn identify_all(&mut self) -> Result<(ControllerInfo, Vec<NamespaceInfo>)> {
        let page = self.identify(structure::CONTROLLER, 0)?;
        let controller = ControllerInfo::parse(&page, &self.origin.subsystem);
        let mut namespaces = Vec::new();
        for id in self.namespace_ids()? {
            let page = self.identify(structure::NAMESPACE, id)?;
            let Some(mut namespace) = NamespaceInfo::parse(id, &page) else {
                log::warn!("leaving out namespace {id}, which does not hold plain blocks");
                continue;
            };
            if controller.version() >= HAS_DESCRIPTORS {
                let descriptors = self.identify(structure::DESCRIPTORS, id)?;
                namespace.uuid = NamespaceInfo::parse_uuid(&descriptors);
            }
            namespaces.push(namespace);
        }
        Ok((controller, namespaces))
    }

    fn namespace_ids(&mut self) -> Result<Vec<u32>> {
        let mut ids = Vec::new();
        loop {
            let page =
                self.identify(structure::NAMESPACE_LIST, ids.last().copied().unwrap_or(0))?;
            ids.extend(page.chunks_exact(4).map(|id| id.u32_at(0)).take_while(|&id| id != 0));
            require!(
                ids.len() <= MAX_NAMESPACES,
                Protocol,
                "the target lists more than {MAX_NAMESPACES} namespaces"
            );
            if page.chunks_exact(4).any(|id| id == [0; 4]) {
                return Ok(ids);
            }
        }
    }

    /// Connects as many of `wanted` I/O queues as the target grants.
    pub(super) fn open_queues(&mut self, wanted: u16, info: &ControllerInfo) -> Result<Vec<Link>> {
        let ask = Command::new(admin::SET_FEATURES)
            .with_dword(10, feature::QUEUE_COUNT.into())
            .with_dword(11, u32::from(wanted - 1) * 0x1_0001);
        let granted = self.run("grant queues", ask)?;
        let count = (granted as u16).min((granted >> 16) as u16).min(wanted - 1) + 1;
        let most_commands = Some(info.max_commands).filter(|&most| most > 0).unwrap_or(u16::MAX);
        let size = (self.origin.host.depth.min(most_commands) + 1).min(self.max_queue_size);
        let open = |queue| {
            let request = QueueRequest { queue, size, controller: self.controller };
            let Origin { domain, addresses, host, .. } = &self.origin;
            let patience = self.patience(host.connect_timeout);
            let mut link = Link::dial(domain, addresses, (request, info.max_in_capsule), patience)?;
            self.connect(Some(&mut link), request)?;
            // Many queues can take longer to connect than the target waits for a sign of life.
            if !self.origin.host.keep_alive.is_zero() {
                self.keep_alive()?;
            }
            Ok(link)
        };
        (1..=count).map(open).collect()
    }

    fn read_discovery_log<const N: usize>(&mut self, offset: u64) -> Result<[u8; N]> {
        let what = (N as u32 / 4 - 1) << 16 | u32::from(log_page::DISCOVERY);
        let command = Command::new(admin::GET_LOG_PAGE).with_dword(10, what).with_qword(12, offset);
        self.fetch("list its subsystems", command)
    }

    pub(super) fn discover(&mut self) -> Result<Vec<DiscoveryEntry>> {
        for _ in 0..DISCOVERY_ATTEMPTS {
            let header = DiscoveryHeader::parse(&self.read_discovery_log(0)?);
            require!(
                header.entries <= MAX_DISCOVERY_ENTRIES,
                Protocol,
                "the target lists more than {MAX_DISCOVERY_ENTRIES} subsystems"
            );
            let mut entries = Vec::new();
            for index in 0..header.entries {
                let offset = DiscoveryHeader::LEN as u64 + index * DiscoveryEntry::LEN as u64;
                entries.extend(DiscoveryEntry::parse(&self.read_discovery_log(offset)?));
            }
            if DiscoveryHeader::parse(&self.read_discovery_log(0)?) == header {
                return Ok(entries);
            }
        }
        Err(Error::Protocol("the list of subsystems keeps changing; try again later".into()))
    }
}
