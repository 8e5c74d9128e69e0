//! The kernel's connection manager, as Linux's `core/ucma.c` and `core/cma.c` show it to librdmacm.
//!
//! Its messages arrive at once and are never lost, so it has no timers.

mod abi;
mod addresses;
mod connections;
mod queries;

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::fs;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::rc::Rc;

use rdma_sys::*;
use rustix::io::Errno;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use self::abi::{Connect, CreateId, Event, Header, Query, SetOption};
use crate::call::{Error, Result, padded};
use crate::host::{Device, Host};
use crate::pipe::EventPipe;
use crate::process::Process;

pub struct Manager {
    host: Rc<Host>,
    /// The folder that has a file for each listening port.
    listening: PathBuf,
    channels: HashMap<u64, Channel>,
    ids: BTreeMap<u32, Id>,
    last_number: u32,
    last_port: u16,
}

/// Its pipe holds one byte while there are events, so that `poll` works.
struct Channel {
    pipe: EventPipe,
    /// Each with the id that it counts against: for a request, the listener.
    events: VecDeque<(u32, Event)>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
enum State {
    #[default]
    Idle,
    Bound,
    Listening {
        backlog: u32,
    },
    AddressResolved,
    RouteResolved,
    RequestSent,
    RequestReceived,
    ReplySent,
    ReplyReceived,
    Established,
    DisconnectSent,
    DisconnectReceived,
    Closed,
}

#[derive(Clone, Default)]
struct Id {
    channel: u64,
    /// Zero until a request is accepted, and so long its events are dropped.
    user_id: u64,
    port_space: u16,
    is_datagram: bool,
    state: State,
    source: Option<SocketAddr>,
    destination: Option<SocketAddr>,
    /// False for the id of a request, which shares its listener's port.
    owns_port: bool,
    near: Option<End>,
    far: Option<End>,
    peer: Option<u32>,
    /// What this end has asked for, and what the peer has.
    offer: Connect,
    peers_offer: Connect,
    /// The PSNs that this end and the peer start to receive at.
    psns: [u32; 2],
    retry_count: u8,
    type_of_service: u8,
    ack_timeout: Option<u8>,
    reuse_address: bool,
    one_family: Option<bool>,
    events_read: u32,
}

/// A port, and the GID that is used on it.
#[derive(Clone)]
struct End {
    device: Rc<Device>,
    gid_index: u8,
}

/// One `write` of the program's.
struct Request<'a> {
    process: &'a Process,
    channel: u64,
    bytes: Vec<u8>,
    response_length: usize,
}

impl Request<'_> {
    fn parse<T: FromBytes + IntoBytes>(&self) -> T {
        padded(&self.bytes)
    }

    fn respond(&self, address: u64, response: &(impl IntoBytes + Immutable)) -> Result<()> {
        let bytes = response.as_bytes();
        Ok(self.process.write(address, &bytes[..bytes.len().min(self.response_length)])?)
    }
}

impl Manager {
    pub fn new(host: Rc<Host>, listening: PathBuf) -> Self {
        Self {
            host,
            listening,
            channels: HashMap::new(),
            ids: BTreeMap::new(),
            last_number: 0,
            last_port: 0,
        }
    }

    pub fn open(&mut self, pipe: EventPipe) {
        self.channels.insert(pipe.inode, Channel { pipe, events: VecDeque::new() });
    }

    pub fn close(&mut self, channel: u64) {
        self.channels.remove(&channel);
        for number in self.numbers_where(|id| id.channel == channel) {
            self.remove(number);
        }
    }

    pub fn remove_device(&mut self, device: &Rc<Device>) {
        let is_on_it =
            |id: &Id| id.near.as_ref().is_some_and(|end| Rc::ptr_eq(&end.device, device));
        let numbers = self.numbers_where(is_on_it);
        for &number in &numbers {
            self.notify(number, Event { kind: RDMA_CM_EVENT_DEVICE_REMOVAL, ..Event::default() });
        }
        for number in numbers {
            self.hang_up(number);
        }
    }

    /// Carries out the command at `address`. Their numbers are the header's `RDMA_USER_CM_CMD_`s.
    pub fn write(
        &mut self,
        process: &Process,
        channel: u64,
        address: u64,
        length: u64,
    ) -> Result<()> {
        require!(self.channels.contains_key(&channel), BADF, "the descriptor is not rdma_cm's");
        let header: Header = process.read(address)?;
        let mut bytes = vec![0; header.request_length.into()];
        require!(
            (size_of::<Header>() + bytes.len()) as u64 <= length,
            INVAL,
            "the command is cut short"
        );
        process.read_into(address + size_of::<Header>() as u64, &mut bytes)?;
        let (name, handler): (_, fn(&mut Self, &Request) -> Result<()>) = match header.command {
            0 => ("rdma_create_id", Self::create),
            1 => ("rdma_destroy_id", Self::destroy),
            4 => ("rdma_resolve_route", Self::resolve_route),
            6 => ("rdma_connect", Self::connect),
            7 => ("rdma_listen", Self::listen),
            8 => ("rdma_accept", Self::accept),
            9 => ("rdma_reject", Self::reject),
            10 => ("rdma_disconnect", Self::disconnect),
            11 => ("rdma_init_qp_attr", Self::queue_pair_attributes),
            12 => ("rdma_get_cm_event", Self::next_event),
            14 => ("rdma_set_option", Self::set_option),
            15 => ("rdma_notify", Self::force_established),
            17 => ("rdma_leave_multicast", Self::leave),
            18 => ("rdma_migrate_id", Self::migrate),
            19 => ("a query of an id", Self::query),
            20 => ("rdma_bind_addr", Self::bind),
            21 => ("rdma_resolve_addr", Self::resolve_address),
            22 => ("rdma_join_multicast", Self::join),
            other => {
                return Err(refusal!(NOSYS, "the model does not have rdma_cm command {other}"));
            }
        };
        let request =
            Request { process, channel, bytes, response_length: header.response_length.into() };
        handler(self, &request).map_err(|error| match error {
            Error::Refused(errno, why) => Error::Refused(errno, format!("{name}: {why}")),
            other => other,
        })
    }

    fn numbers_where(&self, holds: impl Fn(&Id) -> bool) -> Vec<u32> {
        self.ids.iter().filter(|(_, id)| holds(id)).map(|(&number, _)| number).collect()
    }

    /// The id that a command names, which must be of the channel that it came through.
    fn owned(&mut self, request: &Request, number: u32) -> Result<&mut Id> {
        let id = self.ids.get_mut(&number).filter(|id| id.channel == request.channel);
        let id = id.ok_or_else(|| refusal!(NOENT, "this channel has no id {number}"))?;
        let is_unplugged = id.near.as_ref().is_some_and(|end| !end.device.plugged_in.get());
        require!(!is_unplugged, NXIO, "the id's device has been removed");
        Ok(id)
    }

    fn id(&mut self, number: u32) -> &mut Id {
        self.ids.get_mut(&number).expect("a removed id is nobody's peer")
    }

    fn add(&mut self, id: Id) -> u32 {
        self.last_number += 1;
        self.ids.insert(self.last_number, id);
        self.last_number
    }

    fn create(&mut self, request: &Request) -> Result<()> {
        let CreateId { user_id, response, port_space, transport, .. } = request.parse();
        let is_datagram = match u32::from(port_space) {
            RDMA_PS_TCP => false,
            RDMA_PS_UDP | RDMA_PS_IPOIB => true,
            RDMA_PS_IB => u32::from(transport) == IBV_QPT_UD,
            other => return Err(refusal!(INVAL, "there is no port space {other:#x}")),
        };
        let number = self.add(Id {
            channel: request.channel,
            user_id,
            port_space,
            is_datagram,
            ..Id::default()
        });
        request.respond(response, &number)
    }

    fn destroy(&mut self, request: &Request) -> Result<()> {
        let Query { response, id: number, .. } = request.parse();
        let id = self.ids.get(&number).filter(|id| id.channel == request.channel);
        let read =
            id.ok_or_else(|| refusal!(NOENT, "this channel has no id {number}"))?.events_read;
        self.remove(number);
        request.respond(response, &read)
    }

    /// Its unread events go with it, and so do the requests among them.
    fn remove(&mut self, number: u32) {
        if !self.ids.contains_key(&number) {
            return;
        }
        self.hang_up(number);
        for (_, event) in self.take_events(number) {
            if event.kind == RDMA_CM_EVENT_CONNECT_REQUEST {
                self.remove(event.id);
            }
        }
        self.ids.remove(&number);
    }

    fn take_events(&mut self, number: u32) -> Vec<(u32, Event)> {
        let channel = self.id(number).channel;
        let Some(channel) = self.channels.get_mut(&channel) else { return Vec::new() };
        let (taken, kept): (Vec<_>, Vec<_>) =
            channel.events.drain(..).partition(|(owner, _)| *owner == number);
        channel.events = kept.into();
        if channel.events.is_empty() && !taken.is_empty() {
            channel.pipe.drain();
        }
        taken
    }

    /// Queues an event about the id.
    fn notify(&mut self, number: u32, event: Event) {
        let user_id = self.id(number).user_id;
        if user_id != 0 {
            self.enqueue(number, Event { user_id, id: number, ..event });
        }
    }

    fn enqueue(&mut self, owner: u32, event: Event) {
        let channel = self.id(owner).channel;
        if let Some(channel) = self.channels.get_mut(&channel) {
            if channel.events.is_empty() {
                channel.pipe.push(&[0]);
            }
            channel.events.push_back((owner, event));
        }
    }

    fn next_event(&mut self, request: &Request) -> Result<()> {
        let channel = self.channels.get_mut(&request.channel).ok_or(Error::Plain(Errno::BADF))?;
        let (owner, event) = channel.events.pop_front().ok_or(Error::Plain(Errno::AGAIN))?;
        if channel.events.is_empty() {
            channel.pipe.drain();
        }
        let owner = self.id(owner);
        // A group's events are counted apart, and librdmacm waits for them when it leaves.
        if event.kind != RDMA_CM_EVENT_MULTICAST_JOIN {
            owner.events_read += 1;
        }
        if let (State::Listening { backlog }, RDMA_CM_EVENT_CONNECT_REQUEST) =
            (&mut owner.state, event.kind)
        {
            *backlog += 1;
        }
        request.respond(request.parse(), &event)
    }

    /// The request comes through the new channel, and names the old one.
    fn migrate(&mut self, request: &Request) -> Result<()> {
        let Query { response, id: number, option: fd } = request.parse();
        let old = Request {
            channel: request.process.inode_of(fd as i32)?,
            bytes: Vec::new(),
            ..*request
        };
        let read = self.owned(&old, number)?.events_read;
        let events = self.take_events(number);
        self.id(number).channel = request.channel;
        for (owner, event) in events {
            if event.kind == RDMA_CM_EVENT_CONNECT_REQUEST {
                self.id(event.id).channel = request.channel;
            }
            self.enqueue(owner, event);
        }
        request.respond(response, &read)
    }

    fn set_option(&mut self, request: &Request) -> Result<()> {
        let SetOption { value, id, level, name, length } = request.parse();
        let id = self.owned(request, id)?;
        let (byte, flag) =
            (|| request.process.read::<u8>(value), || request.process.read::<u32>(value));
        match (level, name, length) {
            (RDMA_OPTION_ID, RDMA_OPTION_ID_TOS, 1) => id.type_of_service = byte()?,
            (RDMA_OPTION_ID, RDMA_OPTION_ID_REUSEADDR, 4) => id.reuse_address = flag()? != 0,
            (RDMA_OPTION_ID, RDMA_OPTION_ID_AFONLY, 4) => id.one_family = Some(flag()? != 0),
            (RDMA_OPTION_ID, RDMA_OPTION_ID_ACK_TIMEOUT, 1) if !id.is_datagram => {
                id.ack_timeout = Some(byte()?)
            }
            _ => {
                return Err(refusal!(
                    INVAL,
                    "this id has no option {name} of {length} bytes at level {level}"
                ));
            }
        }
        Ok(())
    }

    fn listen(&mut self, request: &Request) -> Result<()> {
        const MOST_BACKLOG: u32 = 1024;
        let [number, backlog] = request.parse::<[u32; 2]>();
        if self.owned(request, number)?.state == State::Idle {
            self.bind_to(number, ([0; 4], 0).into())?;
        }
        let id = self.id(number);
        require!(id.state == State::Bound, INVAL, "the id is {:?}", id.state);
        let id = Id { reuse_address: false, ..id.clone() };
        self.check_port(number, &id)?;
        let backlog = if (1..MOST_BACKLOG).contains(&backlog) { backlog } else { MOST_BACKLOG };
        fs::write(self.listening_file(&id), "")?;
        *self.id(number) = Id { state: State::Listening { backlog }, ..id };
        Ok(())
    }

    fn listening_file(&self, id: &Id) -> PathBuf {
        self.listening.join(id.source.map_or(0, |source| source.port()).to_string())
    }
}
