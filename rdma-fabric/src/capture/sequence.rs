//! Telling new packets from resent ones by their PSNs, in constant memory.

use rdma_wire::{Psn, Reth};

/// A PSN further than this from the newest starts a new connection on a reused QP number.
const REACH: u32 = 1 << 16;
/// How many PSNs back it is known which have been seen.
const MEMORY: u32 = 1024;
/// No capture says which of these a connection has.
const MTUS: [u32; 5] = [256, 512, 1024, 2048, 4096];

/// How many PSNs a packet takes.
#[derive(Clone, Copy, Debug)]
pub enum Span {
    One,
    /// One for each packet of the response. The RETH may have been cut off.
    Read(Option<Reth>),
}

/// How a packet stands to those before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Arrival {
    Next,
    AfterGap,
    /// Behind the newest, and seen for the first time: it fills a gap.
    Late,
    Repeated,
    /// The first of a new connection.
    Restart,
}

#[derive(Clone, Debug, Default)]
pub struct Sequence {
    newest: Option<(Psn, Span)>,
    /// A bit for each PSN, modulo `MEMORY`.
    seen: [u64; MEMORY as usize / 64],
}

impl Sequence {
    pub fn see(&mut self, psn: Psn, span: Span) -> Arrival {
        let Some((newest, newest_span)) = self.newest else {
            self.start(psn, span);
            return Arrival::Next;
        };
        let ahead = psn.since(newest);
        let distance = ahead.unsigned_abs();
        if ahead > 0 && newest_span.has_tail(distance, span) {
            return Arrival::Repeated;
        }
        let follows = ahead > 0 && newest_span.may_take(distance);
        if !follows && distance > REACH {
            self.start(psn, span);
            return Arrival::Restart;
        }
        if ahead <= 0 {
            let repeated = distance >= MEMORY || self.mark(psn.get(), true);
            return if repeated { Arrival::Repeated } else { Arrival::Late };
        }
        // The PSNs in between are a READ's, or else are missing.
        if distance >= MEMORY {
            self.seen.fill(if follows { !0 } else { 0 });
        } else {
            for step in 1..distance {
                self.mark(newest.get() + step, follows);
            }
        }
        self.mark(psn.get(), true);
        self.newest = Some((psn, span));
        if follows { Arrival::Next } else { Arrival::AfterGap }
    }

    fn start(&mut self, psn: Psn, span: Span) {
        *self = Self { newest: Some((psn, span)), ..Self::default() };
        self.mark(psn.get(), true);
    }

    /// Sets whether a PSN has been seen, and returns whether it had been.
    fn mark(&mut self, psn: u32, seen: bool) -> bool {
        let (word, bit) = (&mut self.seen[(psn % MEMORY / 64) as usize], psn % 64);
        let before = *word >> bit & 1 != 0;
        *word = *word & !(1 << bit) | u64::from(seen) << bit;
        before
    }
}

impl Span {
    fn may_take(self, psns: u32) -> bool {
        match self {
            Self::One => psns == 1,
            Self::Read(None) => psns <= REACH,
            Self::Read(Some(read)) => MTUS.iter().any(|&mtu| read.len.div_ceil(mtu).max(1) == psns),
        }
    }

    /// Whether `later` asks again for the end of this READ, from `psns` packets into it.
    fn has_tail(self, psns: u32, later: Self) -> bool {
        let (Self::Read(Some(whole)), Self::Read(Some(tail))) = (self, later) else { return false };
        let skipped = tail.address.wrapping_sub(whole.address);
        tail.key == whole.key
            && tail.len > 0
            && whole.len.checked_sub(tail.len).map(u64::from) == Some(skipped)
            && MTUS.iter().any(|&mtu| u64::from(mtu) * u64::from(psns) == skipped)
    }
}

#[cfg(test)]
mod tests {
    use super::Arrival::*;
    use super::*;

    fn read(address: u64, len: u32) -> Span {
        Span::Read(Some(Reth { address, key: 7, len }))
    }

    fn arrivals<const N: usize>(packets: [(u32, Span); N]) -> [Arrival; N] {
        let mut sequence = Sequence::default();
        packets.map(|(psn, span)| sequence.see(Psn::new(psn), span))
    }

    #[test]
    fn going_back_across_the_wrap() {
        let psns = [0xFF_FFFE, 0xFF_FFFF, 1, 2, 0, 1, 2, 3, 0x40_0000, 0x40_0001];
        assert_eq!(
            arrivals(psns.map(|psn| (psn, Span::One))),
            [Next, Next, AfterGap, Next, Late, Repeated, Repeated, Next, Restart, Next]
        );
    }

    #[test]
    fn a_gap_is_not_hidden_by_older_psns() {
        let psns = [5, 5 + MEMORY - 1, 5 + MEMORY + 1, 5 + MEMORY, 5];
        let expected = [Next, AfterGap, AfterGap, Late, Repeated];
        assert_eq!(arrivals(psns.map(|psn| (psn, Span::One))), expected);
    }

    #[test]
    fn a_read_takes_the_psns_of_its_response() {
        let packets = [
            (10, read(0, 8192)),
            (13, read(3072, 5120)),
            (18, read(8192, 1 << 30)),
            (14, read(4096, 4096)),
            (18 + (1 << 20), read(0, 100)),
            (20 + (1 << 20), Span::One),
        ];
        assert_eq!(arrivals(packets), [Next, Repeated, Next, Repeated, Next, AfterGap]);
    }
}
