//! Bytes that both ends can work out from a seed.

use std::sync::atomic::{AtomicBool, Ordering};

use fastrand::Rng;

static SPOIL: AtomicBool = AtomicBool::new(false);

/// From now on, flips a bit in each long pattern.
pub fn spoil() {
    SPOIL.store(true, Ordering::Relaxed);
}

/// A length below `2^bits`. Each power of two is about as likely as the next.
pub fn len(random: &mut Rng, bits: u32) -> usize {
    let bits = random.u32(2..=bits);
    random.usize(..1 << bits)
}

/// Bytes that differ with `seed` and with their place.
pub fn pattern(seed: u64, len: usize) -> Vec<u8> {
    // Repeated, so that the time goes to the code under test. The period is a prime.
    const PERIOD: usize = 251;
    let mut period = vec![0; len.min(PERIOD)];
    Rng::with_seed(seed).fill(&mut period);
    let mut bytes = period.repeat(len.div_ceil(PERIOD));
    bytes.truncate(len);
    if len > PERIOD && SPOIL.load(Ordering::Relaxed) {
        bytes[len / 2] ^= 1;
    }
    bytes
}

/// The next bytes of a series, fewer than `2^bits`.
pub fn next(random: &mut Rng, bits: u32) -> Vec<u8> {
    pattern(random.u64(..), len(random, bits))
}

/// Ends the process unless the two are the same. No fault excuses a wrong byte.
#[track_caller]
pub fn check(found: &[u8], expected: &[u8]) {
    if found != expected {
        let at = found.iter().zip(expected).take_while(|(a, b)| a == b).count();
        let [found, expected] = [found, expected]
            .map(|all| format!("{:02x?} of {} bytes", &all[at..all.len().min(at + 8)], all.len()));
        panic!("wrong bytes at offset {at}: found {found}, and expected {expected}");
    }
}
