use std::collections::VecDeque;
use std::net::{SocketAddr, ToSocketAddrs};
use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};
use std::{fmt, mem};

use rustix::event::{Timespec, epoll};
use rustix::io::Errno;
use rustix::time::{ClockId, clock_gettime};

use super::adapter::Adapter;
use super::channel::{Channel, Common};
use super::errors::{closed, invalid};
use super::joining::random;
use super::wire::FRAME_LEN;
use super::{Incoming, Listener, Peer, PeerId, Settings};
use crate::{Buffer, CompletionQueue, Context, Deadline, Error, ProtectionDomain, Result};

/// What the descriptors that are not a connection's are known by.
const COMPLETIONS: u64 = u64::MAX;
const LISTENER: u64 = u64::MAX - 1;
/// The most clients that wait for the program to look at them. More are turned away.
const MAX_INCOMING: usize = 4096;
/// Memory that nobody has wanted for this long is freed.
const TRIM_INTERVAL: Duration = Duration::from_secs(5);

/// News from an [`Endpoint`].
#[derive(Debug)]
#[non_exhaustive]
pub enum Event {
    /// A client asks to connect.
    Incoming(Incoming),
    /// Something may have changed on this connection: try what you were waiting for. It is not
    /// reported again until there is more news, so receive until nothing is left.
    Ready(PeerId),
}

/// Many connections on one thread, with one completion queue, one pool of receives and one
/// protection domain for each device. Only [`wait`](Self::wait) blocks.
///
/// It connects from the device that it was made on. Clients are served on whichever device they come
/// to, which on a wildcard address can be any: see [`Peer::domain`].
///
/// ```no_run
/// # use rdma::{Deadline, transport::{Endpoint, Event, Peer}};
/// fn answer(mut peer: Peer<'_>) -> rdma::Result<()> {
///     while let Some(request) = peer.try_receive_request()? {
///         peer.reply(&request, &request.to_ascii_uppercase())?;
///     }
///     Ok(())
/// }
///
/// # fn demo(context: rdma::Context) -> rdma::Result<()> {
/// let mut endpoint = Endpoint::new(&context, 1000)?;
/// endpoint.listen("0.0.0.0:7471")?;
/// loop {
///     match endpoint.wait(Deadline::NEVER)? {
///         Event::Incoming(client) => drop(endpoint.accept(client)),
///         Event::Ready(id) if endpoint.peer(id).and_then(answer).is_err() => endpoint.remove(id),
///         _ => {}
///     }
/// }
/// # }
/// ```
///
/// In an event loop of one's own, call [`progress`](Self::progress) and [`try_next`](Self::try_next)
/// until [`arm`](Self::arm) says yes. Then sleep until the descriptor is readable, or until
/// [`next_deadline`](Self::next_deadline).
///
/// Dropping it waits, for the [`linger`](Settings::linger) time at most, until the connections that
/// were [removed](Self::remove) have closed. It ends the others abruptly.
pub struct Endpoint {
    /// By the label of their queue pairs.
    pub(super) channels: Vec<Option<Box<Channel>>>,
    pub(super) vacant: Vec<usize>,
    pub(super) capacity: usize,
    pub(super) common: Common,
    /// One for each of the adapters in `common`.
    pub(super) completions: Vec<CompletionQueue>,
    listener: Option<Listener>,
    pub(super) incoming: VecDeque<Incoming>,
    /// The coarse clock when descriptors and timers were last looked at, unless we slept since.
    pub(super) tick: Option<Timespec>,
    next_trim: Instant,
}

impl Settings {
    /// Makes an endpoint for up to `capacity` connections at a time.
    ///
    /// # Errors
    ///
    /// `InvalidInput` if a setting is out of range, or the device's completion queues are too small;
    /// `Unsupported` on a device without reliable connections, such as EFA.
    pub fn endpoint(&self, context: &Context, capacity: usize) -> Result<Endpoint> {
        self.check()?;
        let domain = self.domain.clone().map_or_else(|| context.protection_domain(), Ok)?;
        let (name, theirs) = (context.device().name(), domain.context().device().name());
        if name != theirs {
            return Err(invalid(format!("the settings' domain is on {theirs}, not on {name}")));
        }
        let (adapter, completions) = Adapter::new(domain, self, capacity)?;
        let common = Common {
            settings: self.clone(),
            adapters: vec![adapter],
            lendable: self.pool_len / FRAME_LEN,
            serial: random(),
            epoll: epoll::create(epoll::CreateFlags::CLOEXEC).map_err(watch_error)?,
            next_timer: Deadline::NEVER,
            ready: VecDeque::new(),
            urgent: Vec::new(),
            deferred: Vec::new(),
            doomed: Vec::new(),
        };
        let endpoint = Endpoint {
            channels: Vec::new(),
            vacant: Vec::new(),
            capacity,
            common,
            completions: vec![completions],
            listener: None,
            incoming: VecDeque::new(),
            tick: None,
            next_trim: Instant::now(),
        };
        endpoint.watch(&endpoint.completions[0], COMPLETIONS)?;
        Ok(endpoint)
    }
}

fn watch_error(errno: Errno) -> Error {
    Error::os("watch an endpoint's descriptors", errno)
}

impl Endpoint {
    /// Makes an endpoint for up to `capacity` connections at a time, with the default [`Settings`].
    ///
    /// # Errors
    ///
    /// Fails as [`Settings::endpoint`] does.
    pub fn new(context: &Context, capacity: usize) -> Result<Self> {
        Settings::new().endpoint(context, capacity)
    }

    fn watch(&self, source: impl AsFd, known_as: u64) -> Result<()> {
        let data = epoll::EventData::new_u64(known_as);
        epoll::add(&self.common.epoll, source, data, epoll::EventFlags::IN).map_err(watch_error)
    }

    /// The index of the adapter that a client came to, which is set up for the first to do so.
    pub(super) fn adapter_of(&mut self, client: &Incoming) -> Result<usize> {
        let Common { adapters, settings, .. } = &self.common;
        if let Some(index) = adapters.iter().position(|it| it.device_name() == client.device_name())
        {
            return Ok(index);
        }
        let domain = client.context()?.protection_domain()?;
        let (adapter, completions) = Adapter::new(domain, settings, self.capacity)?;
        self.watch(&completions, COMPLETIONS)?;
        self.common.adapters.push(adapter);
        self.completions.push(completions);
        Ok(self.completions.len() - 1)
    }

    /// Reports clients at this address as [`Event::Incoming`], and returns the address bound.
    /// They are turned away while 4,096 wait, or the process has no descriptor left.
    ///
    /// # Errors
    ///
    /// Fails as [`Listener::bind`] does, and if the endpoint already listens.
    pub fn listen(&mut self, address: impl ToSocketAddrs) -> Result<SocketAddr> {
        if let Some(listener) = &self.listener {
            return Err(invalid(format!(
                "the endpoint already listens on {}",
                listener.local_addr()
            )));
        }
        let listener = self.common.settings.listen(self.domain().context(), address)?;
        self.watch(&listener, LISTENER)?;
        Ok(self.listener.insert(listener).local_addr())
    }

    /// Stops listening, and turns down the clients that wait.
    pub fn stop_listening(&mut self) {
        if let Some(listener) = self.listener.take() {
            let _closed_next_anyway = epoll::delete(&self.common.epoll, &listener);
        }
        self.incoming.clear();
    }

    /// The domain of all its connections on its own device. For any other, see [`Peer::domain`].
    pub fn domain(&self) -> &ProtectionDomain {
        &self.common.adapters[0].buffers.domain
    }

    /// `id` must be a connection that has not been removed.
    pub(super) fn domain_of(&self, id: PeerId) -> &ProtectionDomain {
        &self.common.adapters[self.channel(id).adapter].buffers.domain
    }

    /// Lends a registered buffer with `len` bytes in view, to fill and send without a copy. It holds
    /// what its last user left in it, and returns to the endpoint's pool when it is dropped.
    ///
    /// # Errors
    ///
    /// Fails for more than 1 GiB, and if the memory cannot be registered.
    pub fn buffer(&mut self, len: usize) -> Result<Buffer> {
        self.common.adapters[0].buffers.take(len)
    }

    /// The operations of one connection.
    ///
    /// # Errors
    ///
    /// Fails if the connection was removed, or is another endpoint's.
    #[inline]
    pub fn peer(&mut self, id: PeerId) -> Result<Peer<'_>> {
        match self.channels.get(id.index) {
            Some(Some(channel)) if channel.id == id && !channel.released => Ok(Peer::new(self, id)),
            _ => Err(invalid("the endpoint has no such connection; it may have been removed")),
        }
    }

    /// Lets go of a connection. If it stands, it closes in good order as the endpoint makes
    /// progress, within the [`linger`](Settings::linger) time. Every connection holds its place
    /// until this is called, also one that has failed.
    pub fn remove(&mut self, id: PeerId) {
        let linger = self.common.settings.linger;
        let Ok(mut peer) = self.peer(id) else { return };
        let (channel, common) = peer.parts();
        channel.released = true;
        match channel.pair {
            Some(_) => channel.begin_close(linger.into(), common),
            None => channel.fail(closed("this end gave the connection up"), common),
        }
        self.vacate_if_done(id.index);
    }

    fn vacate_if_done(&mut self, index: usize) {
        if self.channels[index].take_if(|channel| channel.released && channel.ended).is_some() {
            self.vacant.push(index);
        }
    }

    /// Sends what is queued, takes in what has arrived and runs the timers, without blocking.
    /// Returns whether the device had anything.
    ///
    /// # Errors
    ///
    /// Fails if the device or the listener does. A connection's failure is that connection's news.
    #[inline]
    pub fn progress(&mut self) -> Result<bool> {
        self.catch_up();
        // A system call for each poll would be too dear, and so would the fine clock.
        let tick = Some(clock_gettime(ClockId::MonotonicCoarse));
        if tick != self.tick {
            self.tick = tick;
            self.look_around()?;
        }
        self.poll()
    }

    #[inline]
    pub(super) fn catch_up(&mut self) {
        while let Some(index) = self.common.deferred.pop() {
            if let Some(channel) = &mut self.channels[index] {
                // Still marked, so that it cannot list itself again meanwhile.
                channel.catch_up(&mut self.common);
                channel.is_deferred = false;
            }
        }
    }

    /// Handles a batch of completions, and posts what cannot wait.
    #[inline(never)]
    pub(super) fn poll(&mut self) -> Result<bool> {
        let any = self.take_completions()?;
        while let Some(index) = self.common.urgent.pop() {
            if let Some(channel) = &mut self.channels[index] {
                channel.is_urgent = false;
                channel.transmit(&mut self.common);
            }
        }
        if self.common.doomed.is_empty() { Ok(any) } else { self.bury().map(|()| true) }
    }

    #[inline(always)]
    fn take_completions(&mut self) -> Result<bool> {
        let mut any = false;
        for queue in &mut self.completions {
            for completion in queue.poll()? {
                any = true;
                if let Some(Some(channel)) = self.channels.get_mut(completion.label() as usize) {
                    channel.complete(completion, &mut self.common);
                }
            }
        }
        Ok(any)
    }

    /// Destroys the queue pairs of failed connections, and collects their memory.
    #[cold]
    pub(super) fn bury(&mut self) -> Result<()> {
        // Some adapters discard a destroyed queue pair's completions, good messages among them.
        let doomed = mem::take(&mut self.common.doomed);
        self.drain()?;
        let indexes: Vec<usize> = doomed.into_iter().map(|(index, ..)| index).collect();
        self.drain()?;
        for index in indexes {
            let Some(channel) = &mut self.channels[index] else { continue };
            channel.end(&mut self.common);
            // If the device refused to destroy the queue pair, its label must never be used again.
            if !channel.holds_requests() {
                self.vacate_if_done(index);
            }
        }
        // The polls may have left work, of which no descriptor will tell.
        if self.common.doomed.is_empty() && self.common.urgent.is_empty() {
            Ok(())
        } else {
            self.poll().map(drop)
        }
    }

    /// Nothing is posted meanwhile, so this ends. One empty poll may only have settled a departure.
    fn drain(&mut self) -> Result<()> {
        while self.take_completions()? || self.take_completions()? {}
        Ok(())
    }

    /// Looks at the descriptors and the timers.
    #[inline(never)]
    fn look_around(&mut self) -> Result<()> {
        let mut events = [const { mem::MaybeUninit::uninit() }; 64];
        loop {
            let found = epoll::wait(&self.common.epoll, &mut events, Some(&Timespec::default()));
            let (found, unused) = match found {
                Err(Errno::INTR) => continue,
                found => found.map_err(watch_error)?,
            };
            for event in &*found {
                match event.data.u64() {
                    COMPLETIONS => {}
                    LISTENER => self.take_clients()?,
                    index => {
                        if let Some(Some(channel)) = self.channels.get_mut(index as usize) {
                            channel.hear_manager(&mut self.common);
                        }
                    }
                }
            }
            if !unused.is_empty() {
                break;
            }
        }
        if self.common.next_timer.has_passed() {
            self.run_timers(Instant::now());
        }
        Ok(())
    }

    fn take_clients(&mut self) -> Result<()> {
        let Some(listener) = &mut self.listener else { return Ok(()) };
        let lacks_descriptors = |error: &Error| {
            let errno = error.raw_os_error().map(Errno::from_raw_os_error);
            matches!(errno, Some(Errno::MFILE | Errno::NFILE))
        };
        while let Some(client) = listener.try_next().transpose() {
            match client {
                Ok(client) if self.incoming.len() < MAX_INCOMING => self.incoming.push_back(client),
                Err(error) if !lacks_descriptors(&error) => return Err(error),
                // That client is turned away, which must not stop those that are connected.
                _ => {}
            }
        }
        Ok(())
    }

    fn run_timers(&mut self, now: Instant) {
        self.common.next_timer = Deadline::NEVER;
        for channel in self.channels.iter_mut().flatten() {
            let next = channel.check_timers(now, &mut self.common);
            self.common.wake_at(next);
        }
        if now >= self.next_trim {
            self.next_trim = now + TRIM_INTERVAL;
            self.common.adapters.iter_mut().for_each(|adapter| adapter.buffers.trim());
        }
    }

    /// Takes the next piece of news that [`progress`](Self::progress) has found.
    #[inline]
    pub fn try_next(&mut self) -> Option<Event> {
        match self.incoming.pop_front() {
            Some(client) => Some(Event::Incoming(client)),
            None => self.next_ready().map(Event::Ready),
        }
    }

    #[inline]
    pub(super) fn next_ready(&mut self) -> Option<PeerId> {
        while let Some(id) = self.common.ready.pop_front() {
            if let Ok(mut peer) = self.peer(id) {
                peer.parts().0.is_ready = false;
                return Some(id);
            }
        }
        None
    }

    /// When [`progress`](Self::progress) is next due, even if the descriptor stays quiet.
    pub fn next_deadline(&self) -> Deadline {
        self.common.next_timer
    }
}

impl AsFd for Endpoint {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.common.epoll.as_fd()
    }
}

impl fmt::Debug for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Endpoint")
            .field("connections", &(self.channels.len() - self.vacant.len()))
            .field("capacity", &self.capacity)
            .finish_non_exhaustive()
    }
}
