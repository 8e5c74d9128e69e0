//! The two ends of the ring in a [`Lane`], as docs/transport-wire.md describes it.

use std::hint;
use std::sync::atomic::{Ordering, fence};

use rdma_wire::ring::{Consumer, FIRST_SLOT, LINE, Producer, Words};

use super::message::SHORT_LEN;
use crate::Lane;

const SLOT_LEN: usize = Shared::LINES * LINE;
/// The bytes that a slot holds behind its first word.
const INLINE_LEN: usize = SLOT_LEN - 8;
const FIRST_BYTE: usize = Lane::LEN - Shared::BYTES as usize;
/// What a slot is of the ring, as a share of its bytes.
const SLOT_WEIGHT: usize = (Shared::BYTES / Shared::SLOTS) as usize;
const QUARTER: usize = Shared::BYTES as usize / 4;

const _: () = assert!(8 * FIRST_SLOT + Shared::SLOTS as usize * SLOT_LEN <= FIRST_BYTE);
const _: () = assert!(SHORT_LEN <= INLINE_LEN);

/// What an item's bytes are.
pub mod kind {
    /// A whole message.
    pub const MESSAGE: u8 = 1;
    /// Records, as in a frame.
    pub const RECORDS: u8 = 2;
    /// What a `more` record would hold.
    pub const MORE: u8 = 3;
}

pub struct Shared(Lane);

impl Words for Shared {
    const SLOTS: u64 = 512;
    /// A line is taken back twice as fast once it has left the reader's own cache.
    const BYTES: u64 = 1 << 20;
    /// Processors fetch lines in pairs. With a slot in each line, a reader would take away the line that
    /// is being written.
    const LINES: usize = 2;

    #[inline(always)]
    fn load(&self, index: usize, order: Ordering) -> u64 {
        self.0.words()[index].load(order)
    }

    #[inline(always)]
    fn store(&self, index: usize, value: u64, order: Ordering) {
        self.0.words()[index].store(value, order);
    }

    #[inline(always)]
    fn swap(&self, index: usize, value: u64, order: Ordering) -> u64 {
        self.0.words()[index].swap(value, order)
    }

    #[inline(always)]
    fn fence(order: Ordering) {
        fence(order);
    }
}

pub struct Outgoing {
    pub ring: Producer<Shared>,
    /// The length of the last item, until [`prepare`](Self::prepare) has used it.
    last_len: Option<usize>,
}

impl Outgoing {
    pub fn new(lane: Lane) -> Self {
        Self { ring: Producer::new(Shared(lane)), last_len: None }
    }

    #[inline(always)]
    pub fn is_withdrawn(&self) -> bool {
        self.ring.words.0.is_withdrawn()
    }

    /// Publishes an item of these two parts, if there is room.
    #[inline(always)]
    pub fn put(&mut self, kind: u8, head: &[u8], body: &[u8]) -> bool {
        let (ring, len) = (&mut self.ring, head.len() + body.len());
        let Some(room) = ring.reserve(if len <= INLINE_LEN { 0 } else { len }, 0) else {
            return false;
        };
        let at =
            if len <= INLINE_LEN { 8 * (ring.next_slot() + 1) } else { FIRST_BYTE + room.offset };
        let lane = &ring.words.0;
        let is_written =
            (head.is_empty() || lane.write(at, head)) && lane.write(at + head.len(), body);
        debug_assert!(is_written, "the ring lies within the lane");
        ring.publish_head(room, u64::from(kind) << 16 | (len as u64) << 24 | (at as u64) << 40);
        self.last_len = Some(len);
        true
    }

    /// For an end that waits: fetches the lines that another item like the last would be written to,
    /// except the one that the reader watches. Returns true if such an item needs only that one.
    #[inline(always)]
    pub fn prepare(&mut self) -> bool {
        let Some(len) = self.last_len.take() else { return false };
        if len <= LINE - 8 {
            return true;
        }
        if len <= INLINE_LEN {
            self.ring.words.0.prefetch_for_write(self.ring.next_slot() + LINE / 8);
        } else if let Some(room) = self.ring.reserve(len, 0) {
            // The processor drops most of so many hints, so these are stores, into free room.
            for at in (room.offset..room.offset + len).step_by(LINE) {
                self.ring.words.store((FIRST_BYTE + at) / 8, 0, Ordering::Relaxed);
            }
        }
        false
    }

    /// Prefetches the next slot's first line, which the reader polls. That helps only just before a put.
    #[inline(always)]
    pub fn prefetch_slot(&self) {
        self.ring.words.0.prefetch_for_write(self.ring.next_slot());
    }

    /// Whether a ring that was full is worth another try.
    pub fn has_reopened(&mut self) -> bool {
        self.ring.reserve(QUARTER, Shared::SLOTS / 4).is_some()
    }
}

/// The next thing in a ring. The peer may be lying about all of it.
#[derive(Clone, Copy)]
pub struct Item {
    pub kind: u8,
    pub len: usize,
    offset: usize,
}

pub struct Incoming {
    pub ring: Consumer<Shared>,
    /// What has been released, and not yet given back.
    released: usize,
}

impl Incoming {
    pub const SLOTS: usize = Shared::SLOTS as usize;

    pub fn new(lane: Lane) -> Self {
        Self { ring: Consumer::new(Shared(lane)), released: 0 }
    }

    /// Looks up to so many times for an item, and says whether there is one.
    #[inline(always)]
    pub fn watch(&self, looks: u32) -> bool {
        for _ in 0..looks {
            if !self.ring.is_empty() {
                // The slot's second line is on its way while the first is being checked.
                self.ring.words.load(self.ring.next_slot() + LINE / 8, Ordering::Relaxed);
                return true;
            }
            // Without a pause the loads keep taking the line from the writer.
            hint::spin_loop();
        }
        false
    }

    #[inline(always)]
    pub fn peek(&self) -> Option<Item> {
        let head = self.ring.head()?;
        let (len, offset) = (usize::from((head >> 24) as u16), (head >> 40) as usize);
        Some(Item { kind: (head >> 16) as u8, len, offset })
    }

    /// The start of the bytes in the next slot.
    #[inline(always)]
    pub fn short(&self) -> [u8; SHORT_LEN] {
        let (mut bytes, first) = ([0; SHORT_LEN], self.ring.next_slot() + 1);
        for (index, word) in bytes.as_chunks_mut().0.iter_mut().enumerate() {
            *word = self.ring.words.load(first + index, Ordering::Relaxed).to_ne_bytes();
        }
        bytes
    }

    /// Fills `into` from the item. Returns false if it claims to lie outside the lane.
    #[inline(always)]
    pub fn read(&self, item: Item, into: &mut [u8]) -> bool {
        self.ring.words.0.read(item.offset, into)
    }

    /// Is done with the item. Returns whether the producer must be woken for its room.
    ///
    /// Room goes back a quarter of the ring at a time. A producer that waits for it keeps reading the
    /// count, so each store to that has to win the line back.
    #[inline(always)]
    pub fn release(&mut self, item: Item) -> bool {
        self.ring.step();
        self.released += item.len.max(SLOT_WEIGHT);
        self.released >= QUARTER && {
            self.released = 0;
            self.ring.give_back();
            self.ring.must_wake()
        }
    }
}
