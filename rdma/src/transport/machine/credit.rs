//! The two kinds of flow control.
//!
//! *Credits* are posted receives: a frame needs one, so it never finds none. They come back whether or
//! not the program reads, so replies and updates always get through. The *window* bounds the
//! messages that the program has yet to take.

use crate::transport::wire::{Header, Malformed};

/// The fewest credits with which one update does not call for another in return.
pub const MIN_CREDITS: u16 = 4;
/// More than this many at once is no honest peer's offer.
const MAX_OFFERED: u16 = 4096;
/// Tells a note from the zero that a lane starts with.
const NOTED: u64 = 1 << 32;

/// Every count runs from the start of the connection, and wraps.
#[derive(Debug, Default)]
pub struct Credit {
    /// Our credits: those posted, those that the peer was told of, and those that it has filled.
    posted: u16,
    told: u16,
    filled: u16,
    /// How many to keep posted.
    pub target: u16,
    /// The peer's credits: those that it offered, and those that we have used.
    offered: u16,
    used: u16,

    pub window: u32,
    /// The cost of the peer's messages: those that arrived, were taken, and were reported taken.
    arrived: u32,
    consumed: u32,
    reported: u32,
    /// The cost of ours: those admitted, and those that the peer reported taken.
    admitted: u32,
    released: u32,
    /// Whether the peer has also reported by a lane's notes, which a frame can lag behind.
    has_notes: bool,
}

impl Credit {
    pub fn new(target: u16) -> Self {
        Self { target, ..Self::default() }
    }

    #[inline]
    pub fn available(&self) -> u16 {
        self.offered.wrapping_sub(self.used)
    }

    /// The last credit is only for a frame that brings new ones, or both ends could run dry.
    #[inline]
    pub fn can_send(&self) -> bool {
        self.available() >= if self.posted == self.told { 2 } else { 1 }
    }

    /// The number of frames sent.
    #[inline]
    pub fn used(&self) -> u16 {
        self.used
    }

    #[inline]
    pub fn posted(&self) -> u16 {
        self.posted
    }

    /// How many more receives should be posted.
    #[inline]
    pub fn shortfall(&self) -> u16 {
        self.target.saturating_sub(self.unfilled())
    }

    /// Receives are posted a quarter of the target at a time, since each call to the device costs.
    #[inline]
    pub fn wants_refill(&self) -> bool {
        self.unfilled() <= self.target - self.target / 4
    }

    #[inline]
    pub fn note_posted(&mut self) {
        self.posted = self.posted.wrapping_add(1);
    }

    /// Tells of every posted receive by other means than a frame.
    pub fn tell(&mut self) -> u16 {
        self.told = self.posted;
        self.told
    }

    /// Uses a credit, and gives the header of the frame that spends it.
    #[inline]
    pub fn stamp(&mut self, filler: bool) -> Header {
        self.used = self.used.wrapping_add(1);
        self.reported = self.consumed;
        Header { credits: self.tell(), filler, consumed: self.consumed }
    }

    #[inline]
    pub fn peer_is_short(&self) -> bool {
        self.told.wrapping_sub(self.filled) < self.target / 2
    }

    #[inline]
    pub fn window_update_is_due(&self) -> bool {
        self.consumed.wrapping_sub(self.reported) >= self.window / 4
    }

    /// Whether the peer should hear from us even if there is nothing else to say.
    #[inline]
    pub fn update_is_due(&self) -> bool {
        (self.peer_is_short() && self.posted != self.told) || self.window_update_is_due()
    }

    pub fn open(&mut self, offered: u8, window: u32) {
        (self.offered, self.window) = (offered.into(), window);
    }

    /// A header that is refused changes nothing.
    #[inline(always)]
    pub fn take_header(&mut self, header: Header) -> Result<(), Malformed> {
        if self.filled == self.told {
            return Err("sent a frame that it had no credit for");
        }
        if !(self.available()..=MAX_OFFERED).contains(&header.credits.wrapping_sub(self.used)) {
            return Err("gave an impossible number of credits");
        }
        if !self.release(header.consumed) && !self.has_notes {
            return Err("claimed to have read more than was sent");
        }
        (self.filled, self.offered) = (self.filled.wrapping_add(1), header.credits);
        Ok(())
    }

    /// Whether there are credits and window to spare, so that no send is waiting for the peer's update.
    #[inline(always)]
    pub fn is_ample(&self) -> bool {
        self.available() > 1 && self.window_is_open()
    }

    /// Takes the peer's report, unless it is older than the last or covers more than was sent.
    #[inline]
    fn release(&mut self, consumed: u32) -> bool {
        let is_new =
            consumed.wrapping_sub(self.released) <= self.admitted.wrapping_sub(self.released);
        if is_new {
            self.released = consumed;
        }
        is_new
    }

    /// Reports by a lane what the program has taken.
    pub fn make_note(&mut self) -> u64 {
        self.reported = self.consumed;
        NOTED | u64::from(self.consumed)
    }

    pub fn take_note(&mut self, note: u64) {
        self.has_notes |= note & NOTED != 0 && self.release(note as u32);
    }

    /// A message of any size may start while the window is not full.
    #[inline]
    pub fn window_is_open(&self) -> bool {
        self.admitted.wrapping_sub(self.released) < self.window
    }

    #[inline]
    pub fn admit(&mut self, cost: u32) {
        self.admitted = self.admitted.wrapping_add(cost);
    }

    #[inline]
    pub fn may_arrive(&self) -> bool {
        self.arrived.wrapping_sub(self.reported) < self.window
    }

    #[inline]
    pub fn arrive(&mut self, cost: u32) {
        self.arrived = self.arrived.wrapping_add(cost);
    }

    /// How many receives are posted for frames.
    #[inline]
    pub fn unfilled(&self) -> u16 {
        self.posted.wrapping_sub(self.filled)
    }

    #[inline]
    pub fn consume(&mut self, cost: u32) {
        self.consumed = self.consumed.wrapping_add(cost);
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use super::*;

    struct End {
        credit: Credit,
        to_send: u32,
        in_flight: VecDeque<Header>,
    }

    impl End {
        fn new(to_send: u32) -> Self {
            let mut end = Self { credit: Credit::new(MIN_CREDITS), to_send, in_flight: [].into() };
            end.repost();
            end.credit.tell();
            end.credit.open(MIN_CREDITS as u8, 1 << 20);
            end
        }

        fn repost(&mut self) -> bool {
            let missing = self.credit.shortfall();
            (0..missing).for_each(|_| self.credit.note_posted());
            missing > 0
        }

        fn send(&mut self) -> bool {
            let sends = self.credit.can_send() && (self.to_send > 0 || self.credit.update_is_due());
            if sends {
                self.to_send = self.to_send.saturating_sub(1);
                self.in_flight.push_back(self.credit.stamp(false));
            }
            sends
        }
    }

    fn step(ends: &mut [End; 2], choice: usize) -> bool {
        let (this, other) = (choice % 2, 1 - choice % 2);
        match choice / 2 {
            0 => ends[this].send(),
            1 => ends[this].repost(),
            _ => match ends[other].in_flight.pop_front() {
                Some(header) => ends[this].credit.take_header(header).map(|()| true).unwrap(),
                None => false,
            },
        }
    }

    #[test]
    fn in_any_order_of_events_all_is_sent_and_then_the_credits_fall_silent() {
        for seed in 0..300 {
            let mut random = fastrand::Rng::with_seed(seed);
            let most = if seed == 0 { 100_000 } else { 50 };
            let mut ends = [End::new(most), End::new(random.u32(..most))];
            let settled = (0..most * 100).any(|_| {
                let first = random.usize(..6);
                !(0..6).any(|offset| step(&mut ends, (first + offset) % 6))
            });
            assert!(settled, "seed {seed}: the credits go back and forth for ever");
            assert_eq!(ends.map(|end| end.to_send), [0, 0], "seed {seed}: deadlock");
        }
    }
}
