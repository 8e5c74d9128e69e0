//! A device's board: words that its peers can read, which say what still stands.
//!
//! A queue pair or a region that a peer may touch by itself has a ticket there, and the peer looks
//! at it around each copy. Ending one is a single store, so it never waits for the peer.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU64, fence};
use std::sync::{Arc, Mutex};

use super::mapping::Mapping;
use crate::lock;

/// A ticket's number is its place in these low bits, under a serial number.
const PLACE_BITS: u32 = 20;
const PLACES: usize = 1 << PLACE_BITS;
/// The word whose first four bytes are a robust futex of the device's thread.
const LIFE: usize = 0;
/// A random word, by which a peer tells that it can read this process.
const IDENTITY: usize = 1;
const FIRST_PLACE: usize = 8;

const fn life_word(futex: u32) -> u64 {
    let [a, b, c, d] = futex.to_ne_bytes();
    u64::from_ne_bytes([a, b, c, d, 0, 0, 0, 0])
}
const DEAD: u64 = life_word(libc::FUTEX_OWNER_DIED);

#[derive(Debug)]
struct Places {
    free: Vec<usize>,
    unused: usize,
    serial: u64,
}

#[derive(Debug)]
pub struct Board {
    mapping: Mapping,
    file: OwnedFd,
    places: Mutex<Places>,
}

/// Stands on the board until it is dropped.
#[derive(Debug)]
pub struct Ticket {
    board: Arc<Board>,
    number: u64,
}

impl Board {
    pub fn new() -> io::Result<Arc<Self>> {
        let (mapping, file) = Mapping::create(c"rdma-soft board", PLACES * 8, false)?;
        // No ticket of an earlier device at the same address should stand on this board.
        let serial = getrandom::u64().map_err(|error| io::Error::other(error.to_string()))?;
        mapping.words()[IDENTITY].store(serial, Relaxed);
        let places = Mutex::new(Places { free: Vec::new(), unused: FIRST_PLACE, serial });
        Ok(Arc::new(Self { mapping, file, places }))
    }

    pub(super) fn file(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }

    pub(super) fn identity_address(&self) -> u64 {
        self.mapping.words()[IDENTITY].as_ptr().expose_provenance() as u64
    }

    /// A new ticket, unless the board is full.
    pub fn issue(self: &Arc<Self>) -> Option<Ticket> {
        let mut places = lock(&self.places);
        let place = places.free.pop().or((places.unused < PLACES).then_some(places.unused))?;
        places.unused = places.unused.max(place + 1);
        places.serial = places.serial.wrapping_add(1);
        let number = places.serial << PLACE_BITS | place as u64;
        self.mapping.words()[place].store(number, SeqCst);
        Some(Ticket { board: self.clone(), number })
    }

    /// Runs `work`, and then voids every ticket. Should the process die first, the kernel does that,
    /// before the process can be reaped. The thread must take no robust mutex meanwhile.
    pub fn stand_during(&self, work: impl FnOnce()) {
        let life = &self.mapping.words()[LIFE];
        life.store(life_word(rustix::thread::gettid().as_raw_nonzero().get() as u32), SeqCst);
        let mut list = [0; 4];
        let _watch = DeathWatch::start(&mut list, life);
        work();
    }
}

/// Has the kernel mark a futex if this thread dies.
struct DeathWatch<'a> {
    life: &'a AtomicU64,
    _list: &'a [usize; 4],
    previous: usize,
}

impl<'a> DeathWatch<'a> {
    const HEAD_LEN: usize = 3 * size_of::<usize>();

    fn start(list: &'a mut [usize; 4], life: &'a AtomicU64) -> Self {
        // A `robust_list_head`, and then the one entry of its circular list.
        let head = list.as_ptr().expose_provenance();
        let entry = head + Self::HEAD_LEN;
        *list = [entry, life.as_ptr().expose_provenance().wrapping_sub(entry), 0, head];
        let (mut previous, mut len) = (0_usize, 0_usize);
        // SAFETY: the first call fills in two locals. The list and the futex outlive the watch, which
        // puts the C library's list back. Where the calls fail, peers learn of a death by its socket.
        unsafe {
            libc::syscall(libc::SYS_get_robust_list, 0_usize, &raw mut previous, &raw mut len);
            libc::syscall(libc::SYS_set_robust_list, list.as_ptr(), Self::HEAD_LEN);
        }
        Self { life, _list: list, previous }
    }
}

impl Drop for DeathWatch<'_> {
    fn drop(&mut self) {
        self.life.store(DEAD, SeqCst);
        // SAFETY: this is the list that the thread had before, or none.
        unsafe { libc::syscall(libc::SYS_set_robust_list, self.previous, Self::HEAD_LEN) };
    }
}

impl Ticket {
    pub fn number(&self) -> u64 {
        self.number
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        let place = self.number as usize % PLACES;
        self.board.mapping.words()[place].store(0, Relaxed);
        // A peer that copies, fences and still finds the ticket, copied before all that follows.
        fence(SeqCst);
        lock(&self.board.places).free.push(place);
    }
}

/// A peer's board.
#[derive(Debug)]
pub struct BoardView(Mapping);

impl BoardView {
    pub fn open(file: &OwnedFd) -> io::Result<Self> {
        Mapping::open(file, PLACES * 8, false).map(Self)
    }

    pub fn identity(&self) -> u64 {
        self.0.words()[IDENTITY].load(Relaxed)
    }

    #[inline]
    pub fn is_alive(&self) -> bool {
        self.0.words()[LIFE].load(Relaxed) & DEAD == 0
    }

    #[inline]
    pub fn shows(&self, ticket: u64) -> bool {
        self.0.words()[ticket as usize % PLACES].load(Relaxed) == ticket
    }
}
