//! Path MTUs.

/// The most payload that one packet carries, headers excluded.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Mtu(u8);

impl Mtu {
    /// 256 bytes.
    pub const MIN: Self = Self(1);
    /// 4096 bytes.
    pub const MAX: Self = Self(5);

    /// The MTU with this code, from 1 to 5, as in the verbs and in management datagrams.
    pub const fn from_code(code: u8) -> Option<Self> {
        if let 1..=5 = code { Some(Self(code)) } else { None }
    }

    /// The largest MTU whose RoCE v2 packets fit an interface with this IP MTU, over IPv6 too.
    pub fn fitting(interface_mtu: usize) -> Option<Self> {
        // IPv6, UDP, BTH, RETH, immediate data and ICRC.
        const OVERHEAD: usize = 40 + 8 + 12 + 16 + 4 + 4;
        (1..=5).rev().map(Self).find(|mtu| mtu.bytes() + OVERHEAD <= interface_mtu)
    }

    /// The code, from 1 to 5.
    pub const fn code(self) -> u8 {
        self.0
    }

    /// The size in bytes.
    #[inline]
    pub const fn bytes(self) -> usize {
        128 << self.0
    }

    /// How many packets a message of `len` bytes takes. An empty one takes one.
    #[inline]
    pub const fn packets(self, len: u32) -> u32 {
        (len.saturating_sub(1) >> (7 + self.0)) + 1
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ethernet_sizes_give_the_usual_mtus() {
        let fitting = [300, 1500, 9000].map(|size| Mtu::fitting(size).map(Mtu::bytes));
        assert_eq!(fitting, [None, Some(1024), Some(4096)]);
        assert_eq!([0, 256, 257].map(|len| Mtu::MIN.packets(len)), [1, 1, 2]);
    }
}
