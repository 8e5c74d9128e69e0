//! Where memory waits while the adapter has it.
//!
//! Each work queue has one ring, with one producer (whoever posts) and one consumer (whoever polls
//! its completion queue). They share no lock, and need only loads and stores.
//!
//! A slot belongs to the producer while its id is vacant. Storing a request's id gives it to the
//! consumer, which may act on it only once the provider has reported that id, or the queue is gone.

use std::cell::UnsafeCell;
use std::mem::MaybeUninit;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};

use crossbeam_utils::CachePadded;

use crate::completion::Path;
use crate::{Error, ErrorKind, Memory, OpaqueRegion, Operation, Result, Ticket};

/// A request's `wr_id`: from the top, a wrapping sequence number, then the ring's generation and its
/// index in the completion queue. No two rings of one completion queue ever share the last two.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct WorkId(pub(crate) u64);

impl WorkId {
    const FIELD_BITS: u32 = 20;
    const SEQUENCE_SHIFT: u32 = 2 * Self::FIELD_BITS;
    /// The most rings of one completion queue, and the most requests in one ring.
    pub(crate) const LIMIT: u32 = 1 << Self::FIELD_BITS;

    /// Generations count from 1, so that no id is vacant.
    pub(crate) fn first_of(index: usize) -> Self {
        Self(1 << Self::FIELD_BITS | index as u64)
    }

    /// The first id of the next ring at this index, until the generations run out.
    pub(crate) fn next_generation(self) -> Option<Self> {
        Some(Self(self.ring() + (1 << Self::FIELD_BITS))).filter(|next| next.sequence() == 0)
    }

    #[inline]
    pub(crate) fn index(self) -> usize {
        self.0 as usize % Self::LIMIT as usize
    }

    #[inline]
    pub(crate) fn ring(self) -> u64 {
        self.0 % (1 << Self::SEQUENCE_SHIFT)
    }

    #[inline]
    fn sequence(self) -> usize {
        (self.0 >> Self::SEQUENCE_SHIFT) as usize
    }

    #[inline]
    pub(crate) fn plus(self, count: u32) -> Self {
        Self(self.0.wrapping_add(u64::from(count) << Self::SEQUENCE_SHIFT))
    }

    /// How many requests after `earlier` this one is; negative if before.
    #[inline]
    pub(crate) fn since(self, earlier: Self) -> i64 {
        self.0.wrapping_sub(earlier.0) as i64 >> Self::SEQUENCE_SHIFT
    }
}

const VACANT: u64 = 0;

/// What is kept of a request until it completes.
pub(crate) struct Entry {
    pub(crate) memory: Memory,
    pub(crate) tag: u64,
    pub(crate) operation: Operation,
}

pub(crate) struct Slot {
    id: AtomicU64,
    /// Initialized unless the id is vacant.
    entry: UnsafeCell<MaybeUninit<Entry>>,
}

// SAFETY: the id hands the entry, which is `Send`, from one thread to the other.
unsafe impl Sync for Slot {}

impl Slot {
    pub(crate) fn vacant() -> Self {
        Self { id: AtomicU64::new(VACANT), entry: UnsafeCell::new(MaybeUninit::uninit()) }
    }

    #[inline]
    fn occupant(&self) -> Option<WorkId> {
        Some(self.id.load(Ordering::Acquire)).filter(|&id| id != VACANT).map(WorkId)
    }

    /// # Safety
    ///
    /// The slot must be vacant, and the caller its only producer.
    #[inline]
    pub(crate) unsafe fn fill(&self, id: WorkId, entry: Entry) {
        // SAFETY: the caller's contract.
        unsafe { (*self.entry.get()).write(entry) };
        self.id.store(id.0, Ordering::Release);
    }

    /// # Safety
    ///
    /// The slot must be occupied, by a request that the adapter does not have and that nothing else
    /// will take.
    #[inline]
    unsafe fn take(&self) -> Entry {
        // SAFETY: the caller's contract.
        let entry = unsafe { (*self.entry.get()).assume_init_read() };
        self.id.store(VACANT, Ordering::Release);
        entry
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        if self.occupant().is_some() {
            // SAFETY: a work queue holds its ring until it is destroyed, or leaks it.
            drop(unsafe { self.take() });
        }
    }
}

/// What one completion says about the requests before it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Order {
    /// They are complete too.
    Cumulative,
    /// Nothing.
    Independent,
}

pub(crate) struct Ring {
    /// At least twice the depth: room is returned a whole run at a time, before the run has left
    /// its slots, and a producer that must step over late requests soon finds a vacancy.
    slots: Box<[Slot]>,
    /// How many requests the consumer has seen complete. It wraps.
    retired: CachePadded<AtomicU32>,
    pub(crate) first: WorkId,
    pub(crate) depth: u32,
    pub(crate) order: Order,
    /// Absent for a shared receive queue, whose completions bear their queue pair's label.
    pub(crate) label: Option<u64>,
    /// On a datagram receive queue, where each slot's 40-byte header lands.
    pub(crate) headers: OnceLock<OpaqueRegion>,
    /// For explaining failures.
    pub(crate) path: OnceLock<Path>,
}

impl Ring {
    pub(crate) fn new(first: WorkId, depth: u32, order: Order, label: Option<u64>) -> Self {
        let slots = (0..(2 * depth).next_power_of_two()).map(|_| Slot::vacant()).collect();
        let (headers, path) = (OnceLock::new(), OnceLock::new());
        Self { slots, retired: CachePadded::default(), first, depth, order, label, headers, path }
    }

    pub(crate) fn slot_count(&self) -> usize {
        self.slots.len()
    }

    #[inline]
    pub(crate) fn position(&self, id: WorkId) -> usize {
        id.sequence() & (self.slots.len() - 1)
    }

    #[inline]
    fn slot(&self, id: WorkId) -> &Slot {
        // SAFETY: the number of slots is a power of two, and the position is masked by it.
        unsafe { self.slots.get_unchecked(self.position(id)) }
    }

    #[inline]
    pub(crate) fn holds(&self, id: WorkId) -> bool {
        self.slot(id).id.load(Ordering::Acquire) == id.0
    }

    /// The requests in the ring, oldest first.
    pub(crate) fn occupants(&self) -> Vec<WorkId> {
        let mut ids: Vec<_> = self.slots.iter().filter_map(Slot::occupant).collect();
        if let Some(&any) = ids.first() {
            ids.sort_unstable_by_key(|id| id.since(any));
        }
        ids
    }

    /// Returns the room of `count` requests from `first` to the producer, and their entries to the
    /// caller.
    ///
    /// # Safety
    ///
    /// The caller must be the only consumer, with its last run used up. The ring must hold these
    /// requests and outlive the run, and the adapter must be done with them.
    #[inline]
    pub(crate) unsafe fn retire(&self, first: WorkId, count: u32) -> Run {
        self.retired
            .store(self.retired.load(Ordering::Relaxed).wrapping_add(count), Ordering::Release);
        Run {
            slots: self.slots.as_ptr(),
            mask: self.slots.len() - 1,
            next: first,
            end: first.plus(count),
        }
    }
}

/// Consecutive requests that have completed, and are still in their slots.
pub(crate) struct Run {
    slots: *const Slot,
    mask: usize,
    next: WorkId,
    end: WorkId,
}

// SAFETY: it is the consumer's claim on some slots, which are `Sync`.
unsafe impl Send for Run {}
// SAFETY: `&Run` reaches no slot.
unsafe impl Sync for Run {}

impl Run {
    pub(crate) const EMPTY: Self =
        Self { slots: std::ptr::null(), mask: 0, next: WorkId(0), end: WorkId(0) };

    /// # Safety
    ///
    /// `slot` must hold `id`, be the caller's alone, and stay in place while the run lasts.
    pub(crate) unsafe fn of_one(slot: &Slot, id: WorkId) -> Self {
        Self { slots: slot, mask: 0, next: id, end: id.plus(1) }
    }

    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.next == self.end
    }

    /// # Safety
    ///
    /// The run must not be empty.
    #[inline]
    unsafe fn front(&self) -> &Slot {
        // SAFETY: the slots outlive the run, and the position is masked by their number.
        unsafe { &*self.slots.add(self.next.sequence() & self.mask) }
    }

    #[inline]
    pub(crate) fn peek(&mut self) -> Option<&mut Entry> {
        // SAFETY: the run's slots are occupied, and its alone.
        (!self.is_empty()).then(|| unsafe { (*self.front().entry.get()).assume_init_mut() })
    }

    /// # Safety
    ///
    /// The run must not be empty.
    #[inline]
    pub(crate) unsafe fn pop(&mut self) -> (WorkId, Entry) {
        // SAFETY: the run's slots are occupied, and its alone.
        let popped = (self.next, unsafe { self.front().take() });
        self.next = self.next.plus(1);
        popped
    }
}

/// The posting end of a ring.
pub(crate) struct Producer {
    pub(crate) ring: Arc<Ring>,
    queue: u64,
    next: WorkId,
    /// How many more requests are known to fit.
    room: u32,
    /// The ring's `retired`, when `room` last took account of it.
    retired: u32,
    /// Why nothing more may be posted.
    closed: Option<&'static str>,
}

impl Producer {
    /// `ring` must be new: it has one producer.
    pub(crate) fn new(ring: Arc<Ring>, queue: u64) -> Self {
        Self { next: ring.first, room: ring.depth, retired: 0, closed: None, queue, ring }
    }

    #[inline]
    pub(crate) fn has_room(&mut self) -> bool {
        if self.room == 0 && self.closed.is_none() {
            let retired = self.ring.retired.load(Ordering::Acquire);
            self.room = retired.wrapping_sub(self.retired);
            self.retired = retired;
        }
        self.room != 0
    }

    #[inline]
    pub(crate) fn room(&self) -> usize {
        let returned = self.ring.retired.load(Ordering::Acquire).wrapping_sub(self.retired);
        if self.closed.is_some() { 0 } else { (self.room + returned) as usize }
    }

    #[inline]
    pub(crate) fn require_room(&mut self) -> Result<()> {
        if self.has_room() { Ok(()) } else { Err(self.no_room()) }
    }

    #[cold]
    fn no_room(&self) -> Error {
        match self.closed {
            Some(reason) => Error::new(ErrorKind::QueuePairFailed, reason),
            None => {
                let depth = self.ring.depth;
                let message = format!(
                    "the queue holds its {depth} requests; poll for completions to make room"
                );
                Error::new(ErrorKind::QueueFull, message)
            }
        }
    }

    /// Takes in a request.
    ///
    /// # Safety
    ///
    /// [`has_room`](Self::has_room) must have said yes since the last push.
    #[inline]
    pub(crate) unsafe fn push(&mut self, entry: Entry) -> WorkId {
        let ring = &*self.ring;
        let mut id = self.next;
        // In a cumulative ring the slot is always vacant: the room proves that its last run is over.
        while ring.slot(id).occupant().is_some() {
            id = id.plus(1);
        }
        // SAFETY: the slot is vacant, and this is the ring's one producer.
        unsafe { ring.slot(id).fill(id, entry) };
        self.next = id.plus(1);
        self.room -= 1;
        id
    }

    /// Undoes the latest push.
    ///
    /// # Safety
    ///
    /// `id` must be the latest request still in the ring, and the provider must not have taken it.
    pub(crate) unsafe fn take_back(&mut self, id: WorkId) -> Entry {
        self.next = id;
        self.room += u32::from(self.closed.is_none());
        // SAFETY: the consumer never hears of this id, and the queue outlives its producer's use.
        unsafe { self.ring.slot(id).take() }
    }

    pub(crate) fn close(&mut self, reason: &'static str) {
        (self.room, self.closed) = (0, Some(reason));
    }

    #[inline]
    pub(crate) fn ticket(&self, id: WorkId) -> Ticket {
        Ticket { queue: self.queue, id }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sequence_numbers_wrap_without_touching_the_ring() {
        let last = WorkId::first_of(7).plus((1 << 24) - 1);
        assert_eq!(last.plus(1), WorkId::first_of(7));
        assert_eq!((last.plus(3).since(last), last.since(last.plus(3))), (3, -3));
    }

    #[test]
    fn an_index_is_retired_when_its_generations_run_out() {
        let generations =
            std::iter::successors(Some(WorkId::first_of(7)), |id| id.next_generation());
        let indexes: Vec<_> = generations.map(WorkId::index).collect();
        assert_eq!(indexes, vec![7; WorkId::LIMIT as usize - 1]);
    }
}
