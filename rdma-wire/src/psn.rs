//! Packet sequence numbers.

/// A 24-bit packet sequence number, which wraps around.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Psn(u32);

impl Psn {
    /// Keeps the low 24 bits of `value`.
    #[inline]
    pub const fn new(value: u32) -> Self {
        Self(value & 0xFF_FFFF)
    }

    /// The number, below 2²⁴.
    #[inline]
    pub const fn get(self) -> u32 {
        self.0
    }

    /// How far this is ahead of `other`, the shorter way round: negative if it is behind.
    #[inline]
    pub const fn since(self, other: Self) -> i32 {
        (self.0.wrapping_sub(other.0) << 8) as i32 >> 8
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn order_holds_across_the_wrap() {
        let (before, after) = (Psn::new(0xFF_FFFE), Psn::new(0x100_0001));
        assert_eq!((after.get(), after.since(before), before.since(after)), (1, 3, -3));
    }
}
