//! The model's one loop: it takes the shim's calls, sees descriptors close, and runs the adapter.

use std::collections::HashMap;
use std::io::{self, IoSlice, Read};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::rc::Rc;
use std::time::{Duration, Instant};

use rustix::buffer::spare_capacity;
use rustix::event::Timespec;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::fs::{OFlags, fcntl_setfl, fstat};
use rustix::io::Errno;
use rustix::net::sockopt::socket_peercred;
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags, sendmsg};
use rustix::pipe::{PipeFlags, pipe_with};
use zerocopy::IntoBytes;

use crate::adapter::{Adapter, Context};
use crate::call::{Call, Error, Result};
use crate::cm::Manager;
use crate::host::Host;
use crate::kernel::{self, Opened};
use crate::pipe::EventPipe;
use crate::process::Process;
use crate::protocol::{Message, Reply, Syscall};
use crate::report;
use crate::sysfs::Sysfs;

/// How often doorbells are looked at: this soon after work, and ever less often without.
const SHORTEST_NAP: Duration = Duration::from_micros(20);
const LONGEST_NAP: Duration = Duration::from_micros(500);
/// Linux, too, shows counters that are this old.
const COUNTER_AGE: Duration = Duration::from_millis(10);

/// The two keys that are no inode.
const LISTENER: u64 = 0;
const PROGRAM_ENDED: u64 = 1;
/// Sockets and pipes have their inodes in different file systems.
const SOCKET: u64 = 1 << 63;

enum Watched {
    Client(UnixStream, Rc<Process>),
    Verbs(Rc<Context>),
    CompletionChannel,
    ManagerChannel,
}

pub struct Server {
    adapter: Adapter,
    manager: Manager,
    sysfs: Sysfs,
    watched: HashMap<u64, Watched>,
    opened: bool,
    /// When the counters were last written, and the packets that they added up to.
    published: (Instant, u64),
}

impl Server {
    pub fn new(host: Host, sysfs: Sysfs, unplug_after: Option<u64>) -> Self {
        let host = Rc::new(host);
        Self {
            adapter: Adapter::new(host.clone(), unplug_after),
            manager: Manager::new(host, sysfs.listening()),
            sysfs,
            watched: HashMap::new(),
            opened: false,
            published: (Instant::now(), 0),
        }
    }

    /// Serves until `ended` is readable. Tells whether any device was opened.
    pub fn serve(mut self, listener: &UnixListener, ended: &impl AsFd) -> io::Result<bool> {
        let poll = epoll::create(CreateFlags::CLOEXEC)?;
        watch(&poll, listener, LISTENER)?;
        watch(&poll, ended, PROGRAM_ENDED)?;
        let (mut events, mut nap) = (Vec::with_capacity(1024), LONGEST_NAP);
        loop {
            let timeout = Timespec::try_from(nap).ok().filter(|_| self.adapter.is_open());
            events.clear();
            match epoll::wait(&poll, spare_capacity(&mut events), timeout.as_ref()) {
                Ok(_) | Err(Errno::INTR) => {}
                Err(error) => return Err(error.into()),
            }
            // A program rang its doorbells and closed its descriptors before it made its next call.
            events.sort_by_key(|event| event.data.u64() & SOCKET);
            for event in &events {
                match event.data.u64() {
                    PROGRAM_ENDED => return Ok(self.opened),
                    LISTENER => self.accept(&poll, listener)?,
                    key => self.attend(&poll, key),
                }
            }
            let worked = self.adapter.run();
            nap = if worked { Duration::ZERO } else { (2 * nap).clamp(SHORTEST_NAP, LONGEST_NAP) };
            self.keep_house()?;
        }
    }

    fn accept(&mut self, poll: &OwnedFd, listener: &UnixListener) -> io::Result<()> {
        let (stream, _) = listener.accept()?;
        let pid = socket_peercred(&stream)?.pid;
        match Process::attach(pid) {
            Ok(process) => {
                let key = fstat(&stream)?.st_ino | SOCKET;
                watch(poll, &stream, key)?;
                self.watched.insert(key, Watched::Client(stream, process));
            }
            Err(error) => {
                report::refusal(format_args!("cannot reach the memory of process {pid}: {error}"))
            }
        }
        Ok(())
    }

    fn attend(&mut self, poll: &OwnedFd, key: u64) {
        let Some(watched) = self.watched.remove(&key) else { return };
        let is_open = match &watched {
            Watched::Client(stream, process) => self.answer(poll, stream, process).is_ok(),
            Watched::Verbs(context) => {
                let is_open = context.take_stores();
                if !is_open {
                    self.adapter.close(context);
                }
                is_open
            }
            Watched::CompletionChannel => {
                self.adapter.channels.remove(&key);
                false
            }
            Watched::ManagerChannel => {
                self.manager.close(key);
                false
            }
        };
        if is_open {
            self.watched.insert(key, watched);
        }
    }

    fn answer(
        &mut self,
        poll: &OwnedFd,
        mut stream: &UnixStream,
        process: &Rc<Process>,
    ) -> io::Result<()> {
        let mut message = Message::default();
        stream.read_exact(message.as_mut_bytes())?;
        let syscall = Syscall::decode(message).ok_or(io::ErrorKind::InvalidData)?;
        self.adapter.settle(process);
        self.keep_house()?;
        let (reply, fd) = self.carry_out(poll, syscall, process).unwrap_or_else(|error| {
            let reply = match error {
                Error::Unpinned { address, length, writable } => {
                    Reply::Pin { address, length, writable }
                }
                Error::Plain(errno) => Reply::Failed { errno: errno.raw_os_error() },
                Error::Refused(errno, reason) => {
                    report::refusal(format_args!("process {}: {reason}: {errno}", process.pid()));
                    Reply::Failed { errno: errno.raw_os_error() }
                }
            };
            (reply, None)
        });
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let (mut control, fd) =
            (SendAncillaryBuffer::new(&mut space), fd.as_ref().map(AsFd::as_fd));
        if fd.is_some() {
            control.push(SendAncillaryMessage::ScmRights(fd.as_slice()));
        }
        sendmsg(
            stream,
            &[IoSlice::new(reply.encode().as_bytes())],
            &mut control,
            SendFlags::NOSIGNAL,
        )?;
        Ok(())
    }

    fn carry_out(
        &mut self,
        poll: &OwnedFd,
        syscall: Syscall,
        process: &Rc<Process>,
    ) -> Result<(Reply, Option<OwnedFd>)> {
        match syscall {
            Syscall::OpenVerbs { device } => {
                let device = self.adapter.host.present().find(|it| u64::from(it.index) == device);
                let device = device.ok_or(Error::Plain(Errno::NOENT))?.clone();
                let (ours, theirs, inode) = doorbell_pipe()?;
                watch(poll, &ours, inode)?;
                self.watched
                    .insert(inode, Watched::Verbs(self.adapter.open(device, process, ours)));
                self.opened = true;
                Ok((Reply::Done, Some(theirs)))
            }
            Syscall::OpenManager => {
                let (pipe, theirs) = EventPipe::new()?;
                watch(poll, &pipe, pipe.inode)?;
                self.watched.insert(pipe.inode, Watched::ManagerChannel);
                self.manager.open(pipe);
                Ok((Reply::Done, Some(theirs)))
            }
            Syscall::Ioctl { fd, header, pinned } => {
                let (context, call) =
                    (self.context(process, fd)?, Call::read(process, header, pinned)?);
                let Some(Opened { channel, fd, address }) =
                    kernel::ioctl(&mut self.adapter, &context, &call)?
                else {
                    return Ok((Reply::Done, None));
                };
                if let Some(channel) = channel {
                    // Once, since a completion queue may keep the model's end after the program's is closed.
                    let key = EventData::new_u64(channel.inode);
                    epoll::add(poll, &channel, key, EventFlags::ONESHOT)
                        .map_err(io::Error::from)?;
                    self.watched.insert(channel.inode, Watched::CompletionChannel);
                }
                Ok((Reply::Install { address }, Some(fd)))
            }
            Syscall::Write { fd, address, length } => {
                self.manager.write(process, process.inode_of(fd)?, address, length)?;
                Ok((Reply::Done, None))
            }
            Syscall::Mmap { fd, offset, length } => {
                let pages = self.context(process, fd)?.mappings.borrow().get(offset);
                let pages = pages.filter(|pages| length <= pages.length() as u64);
                let pages = pages.ok_or_else(|| {
                    refusal!(INVAL, "mmap: nothing of {length} bytes is at {offset:#x}")
                })?;
                let reply = if pages.trapped { Reply::Trap } else { Reply::Done };
                Ok((reply, Some(pages.as_fd().try_clone_to_owned()?)))
            }
        }
    }

    fn context(&self, process: &Process, fd: i32) -> Result<Rc<Context>> {
        match self.watched.get(&process.inode_of(fd)?) {
            Some(Watched::Verbs(context)) if context.device.plugged_in.get() => Ok(context.clone()),
            Some(Watched::Verbs(_)) => Err(Error::Plain(Errno::IO)),
            _ => Err(Error::Plain(Errno::NOTTY)),
        }
    }

    /// Brings sysfs and the connection manager up to date with what the adapter has done.
    fn keep_house(&mut self) -> io::Result<()> {
        if let Some(device) = self.adapter.unplug_if_due() {
            self.manager.remove_device(&device);
            self.sysfs.remove(&device)?;
        }
        let (time, published) = &mut self.published;
        let devices = || self.adapter.host.present();
        let packets = devices().map(|it| it.sent.get().packets + it.received.get().packets).sum();
        if packets != *published && time.elapsed() >= COUNTER_AGE {
            devices().try_for_each(|device| self.sysfs.publish_counters(device))?;
            self.published = (Instant::now(), packets);
        }
        Ok(())
    }
}

fn watch(poll: &OwnedFd, fd: impl AsFd, key: u64) -> io::Result<()> {
    Ok(epoll::add(poll, fd, EventData::new_u64(key), EventFlags::IN)?)
}

/// The model's end, the program's, and their inode.
fn doorbell_pipe() -> io::Result<(OwnedFd, OwnedFd, u64)> {
    let (ours, theirs) = pipe_with(PipeFlags::CLOEXEC)?;
    fcntl_setfl(&ours, OFlags::NONBLOCK)?;
    let inode = fstat(&ours)?.st_ino;
    Ok((ours, theirs, inode))
}
