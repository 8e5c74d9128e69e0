//! What a device has done by itself in a peer's regions, for both ports' counters.
//!
//! The initiator keeps its totals in the ring, and the peer reads them only when asked for its
//! counters. They are the initiator's word, so they wrap around and decide nothing.

#![forbid(unsafe_code)]

use rdma_wire::Mtu;

/// The packets and payload bytes that a ring would have carried, as the initiator sees them.
#[derive(Clone, Copy, Debug, Default)]
pub struct Tally {
    pub sent_packets: u64,
    pub sent_bytes: u64,
    pub received_packets: u64,
    pub received_bytes: u64,
}

impl Tally {
    #[inline]
    pub fn write(mtu: Mtu, len: u32) -> Self {
        Self { sent_packets: mtu.packets(len).into(), sent_bytes: len.into(), ..Self::default() }
    }

    /// A request and its response. An atomic's has no payload.
    #[inline]
    pub fn fetch(mtu: Mtu, len: u32) -> Self {
        Self { sent_packets: 1, ..Self::write(mtu, len).reversed() }
    }

    /// As the other end sees it.
    #[inline]
    pub fn reversed(self) -> Self {
        let [packets, bytes, other_packets, other_bytes] = self.words();
        Self::from_words([other_packets, other_bytes, packets, bytes])
    }

    #[inline]
    pub fn add(&mut self, other: Self) {
        let (ours, theirs) = (self.words(), other.words());
        *self = Self::from_words(std::array::from_fn(|at| ours[at].wrapping_add(theirs[at])));
    }

    #[inline]
    pub(super) fn words(self) -> [u64; 4] {
        [self.sent_packets, self.sent_bytes, self.received_packets, self.received_bytes]
    }

    #[inline]
    pub(super) fn from_words(words: [u64; 4]) -> Self {
        let [sent_packets, sent_bytes, received_packets, received_bytes] = words;
        Self { sent_packets, sent_bytes, received_packets, received_bytes }
    }
}
