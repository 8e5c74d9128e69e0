//! A request's limit on an MTU, a rate or a packet lifetime, and the best value within it.

use rdma_wire::mad::sa::{Components, Selector, rate_gbps};

use crate::manage::PACKET_LIFE;

/// The selector in every response.
pub const EXACTLY: u8 = Selector::Exactly as u8;
/// The codes have six bits.
const CODES: std::ops::Range<u8> = 0..64;

#[derive(Clone, Copy)]
pub struct Limit {
    selector: Selector,
    code: u8,
}

impl Limit {
    /// From the bit of the value's field, and the request's selector and value.
    pub fn new(components: Components, field: u64, selector: u8, code: u8) -> Self {
        Self { selector: components.selector(field, selector), code }
    }

    /// `size` gives what a code stands for, if it is valid.
    fn admits_by<T: PartialOrd>(self, code: u8, size: impl Fn(u8) -> Option<T>) -> bool {
        match (self.selector, size(code), size(self.code)) {
            (Selector::Best, Some(_), _) => true,
            (Selector::Above, Some(value), Some(limit)) => value > limit,
            (Selector::Below, Some(value), Some(limit)) => value < limit,
            (Selector::Exactly, Some(value), Some(limit)) => value == limit,
            _ => false,
        }
    }

    /// For an MTU or a lifetime, whose codes are in order.
    pub fn admits(self, code: u8) -> bool {
        self.admits_by(code, Some)
    }

    pub fn admits_rate(self, code: u8) -> bool {
        self.admits_by(code, rate_gbps)
    }

    /// The largest MTU up to `most`.
    pub fn mtu(self, most: u8) -> Option<u8> {
        (1..=most).rfind(|&code| self.admits(code))
    }

    /// The highest rate up to `most` Gb/s.
    pub fn rate(self, most: f64) -> Option<u8> {
        let rates = CODES.filter_map(|code| Some((code, rate_gbps(code)?)));
        let possible = rates.filter(|&(code, gbps)| gbps <= most && self.admits_rate(code));
        possible.max_by(|a, b| a.1.total_cmp(&b.1)).map(|(code, _)| code)
    }

    /// The shortest lifetime that can be promised. A packet that stays in its port takes no time.
    pub fn packet_life(self, leaves_port: bool) -> Option<u8> {
        let least = if leaves_port { PACKET_LIFE } else { 0 };
        (least..CODES.end).find(|&code| self.admits(code))
    }
}
