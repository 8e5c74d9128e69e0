//! How a large payload is written into a ring: through the cache, or streamed past it.
//!
//! Between cores that share a cache, the first is faster. Between those that do not, each line must
//! first be taken back from the reader, and streaming is over twice as fast. A hypervisor hides which
//! is the case, and the scheduler changes it, so the writer times both now and then.

use std::time::Instant;

use rdma_sys::dma;

/// Each period of so many payloads ends with a few trials of each way.
const PERIOD: u32 = 256;
const TRIALS: u32 = 3;

#[derive(Debug, Default)]
pub struct Stores {
    turn: u32,
    streams: bool,
    /// The best of this period's trials in bytes a microsecond: cached, and streamed.
    rates: [u64; 2],
    /// Whether the trial under way streams, and when it began.
    trial: Option<(bool, Instant)>,
}

impl Stores {
    /// A shorter payload is over too soon to time, or to gain much.
    pub const MIN_LEN: usize = 8 << 10;

    /// Whether to stream a payload of at least `MIN_LEN`. [`end`](Self::end) follows its copy.
    #[inline(never)]
    pub fn begin(&mut self) -> bool {
        self.trial = self.next_trial().map(|streams| (streams, Instant::now()));
        self.trial.map_or(self.streams, |(streams, _)| streams)
    }

    #[inline(never)]
    pub fn end(&mut self, len: usize) {
        if let Some((streamed, start)) = self.trial.take() {
            let nanoseconds = (start.elapsed().as_nanos() as u64).max(1);
            self.record(streamed, len as u64 * 1000 / nanoseconds);
        }
    }

    /// Counts a payload. If it is a trial, tells whether to stream it.
    fn next_trial(&mut self) -> Option<bool> {
        self.turn += 1;
        if self.turn > PERIOD {
            // Streaming costs the reader too, which cannot be seen from here, so it must win clearly.
            let [cached, streamed] = self.rates;
            *self = Self { turn: 1, streams: 2 * streamed > 3 * cached, ..Self::default() };
        }
        let left = PERIOD - self.turn;
        (left < 2 * TRIALS).then_some(left < TRIALS)
    }

    fn record(&mut self, streamed: bool, rate: u64) {
        let best = &mut self.rates[usize::from(streamed)];
        *best = rate.max(*best);
    }
}

/// [`dma::copy`], with stores that pass the cache by. All are visible when it returns.
///
/// # Safety
///
/// As for `dma::copy`.
#[cfg(target_arch = "x86_64")]
pub unsafe fn stream(source: *const u8, destination: *mut u8, len: usize) {
    use rdma_wire::ring::LINE;

    let head = (destination.addr().wrapping_neg() % LINE).min(len);
    let end = len - (len - head) % LINE;
    // SAFETY: the three parts lie within the caller's ranges. The middle one is whole lines of the
    // destination, and the fence orders its stores as ordinary ones would be.
    unsafe {
        dma::copy(source, destination, head);
        if head < end {
            std::arch::asm!(
                "2:",
                "movdqu {a}, [{from} + {at}]", "movdqu {b}, [{from} + {at} + 16]",
                "movntdq [{to} + {at}], {a}", "movntdq [{to} + {at} + 16], {b}",
                "add {at}, 32", "cmp {at}, {end}", "jb 2b",
                "sfence",
                from = in(reg) source, to = in(reg) destination,
                at = inout(reg) head => _, end = in(reg) end,
                a = out(xmm_reg) _, b = out(xmm_reg) _,
                options(nostack),
            );
        }
        dma::copy(source.add(end), destination.add(end), len - end);
    }
}

/// Arm's cores stream a long run of stores by themselves.
#[cfg(not(target_arch = "x86_64"))]
pub use dma::copy as stream;

#[cfg(test)]
mod tests {
    use super::*;
    use crate::shm::Span;

    #[test]
    fn streaming_copies_its_range_and_no_more() {
        let source: Vec<u8> = (1..=255).collect();
        for (offset, len) in (0..64).flat_map(|offset| (0..=250).map(move |len| (offset, len))) {
            let (mut found, mut expected) = ([0_u8; 400], [0; 400]);
            let from = &source[offset % 5..][..len];
            expected[offset..][..len].copy_from_slice(from);
            let to = Span::of_mut(&mut found[offset..][..len]).streaming(true);
            to.copy_from(Span::of(from)).unwrap();
            assert_eq!(found, expected, "{len} bytes at {offset}");
        }
    }

    #[test]
    fn the_choice_follows_the_last_trials() {
        let mut stores = Stores::default();
        for (rates, streams) in
            [([6, 15], true), ([22, 15], false), ([6, 15], true), ([9, 10], false)]
        {
            let mut trials = 0;
            while trials < 2 * TRIALS {
                if let Some(streamed) = stores.next_trial() {
                    // One trial of each way is interrupted.
                    let rate = if trials % TRIALS == 1 { 0 } else { rates[usize::from(streamed)] };
                    stores.record(streamed, rate);
                    trials += 1;
                }
            }
            assert_eq!((stores.next_trial(), stores.streams), (None, streams), "{rates:?}");
        }
    }
}
