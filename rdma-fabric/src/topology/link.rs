//! The widths, speeds and states of links: their codes in PortInfo, and their names in snapshots.

use std::fmt;

use rdma::{PhysicalState, PortState, Speed};
use serde::{Deserialize, Serialize};

/// An enum with a fixed name for each value in snapshots.
pub(crate) trait Named: Copy + PartialEq + 'static {
    /// Each value with its name, in the order of their PortInfo codes. Speeds go from slowest to
    /// fastest.
    const ALL: &[(Self, &str)];

    fn nth(index: usize) -> Option<Self> {
        Self::ALL.get(index).map(|&(value, _)| value)
    }

    /// Decodes PortInfo's PortState or PortPhysicalState, whose codes start at 1.
    fn from_code(code: u8) -> Option<Self> {
        Self::nth(usize::from(code).checked_sub(1)?)
    }

    fn from_name(name: &str) -> Option<Self> {
        Self::ALL.iter().find(|(_, known)| *known == name).map(|&(value, _)| value)
    }

    fn name(self) -> &'static str {
        Self::ALL.iter().find(|(value, _)| *value == self).map_or("unknown", |&(_, name)| name)
    }
}

impl Named for PortState {
    const ALL: &[(Self, &str)] = &[
        (Self::Down, "down"),
        (Self::Init, "init"),
        (Self::Armed, "armed"),
        (Self::Active, "active"),
        (Self::ActiveDefer, "active_defer"),
    ];
}

impl Named for PhysicalState {
    const ALL: &[(Self, &str)] = &[
        (Self::Sleep, "sleep"),
        (Self::Polling, "polling"),
        (Self::Disabled, "disabled"),
        (Self::Training, "training"),
        (Self::LinkUp, "link_up"),
        (Self::ErrorRecovery, "error_recovery"),
        (Self::PhyTest, "phy_test"),
    ];
}

impl Named for Speed {
    const ALL: &[(Self, &str)] = &[
        (Self::Sdr, "SDR"),
        (Self::Ddr, "DDR"),
        (Self::Qdr, "QDR"),
        (Self::Fdr10, "FDR10"),
        (Self::Fdr, "FDR"),
        (Self::Edr, "EDR"),
        (Self::Hdr, "HDR"),
        (Self::Ndr, "NDR"),
        (Self::Xdr, "XDR"),
    ];
}

/// For `#[serde(with)]`: a `Named` value as its name.
mod name {
    use serde::de::Error;
    use serde::{Deserialize, Deserializer, Serializer};

    use super::Named;

    pub fn serialize<T: Named, S: Serializer>(value: &T, to: S) -> Result<S::Ok, S::Error> {
        to.serialize_str(value.name())
    }

    pub fn deserialize<'de, T: Named, D: Deserializer<'de>>(from: D) -> Result<T, D::Error> {
        parse(&String::deserialize(from)?)
    }

    pub fn parse<T: Named, E: Error>(name: &str) -> Result<T, E> {
        T::from_name(name).ok_or_else(|| {
            let known: Vec<_> = T::ALL.iter().map(|&(_, name)| name).collect();
            E::custom(format!("{} is none of {}", crate::text::quoted(name), known.join(", ")))
        })
    }
}

/// For `#[serde(with)]`: an optional `Named` value as its name.
pub(crate) mod optional_name {
    use serde::{Deserialize, Deserializer, Serialize, Serializer};

    use super::Named;

    pub fn serialize<T: Named, S: Serializer>(value: &Option<T>, to: S) -> Result<S::Ok, S::Error> {
        value.map(T::name).serialize(to)
    }

    pub fn deserialize<'de, T: Named, D: Deserializer<'de>>(
        from: D,
    ) -> Result<Option<T>, D::Error> {
        Option::<String>::deserialize(from)?.as_deref().map(super::name::parse).transpose()
    }
}

/// A link's width and speed. It displays as, for example, `4xEDR`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Rate {
    /// The width: the number of physical lanes.
    pub lanes: u8,
    /// The speed of each lane.
    #[serde(with = "name")]
    pub speed: Speed,
}

impl Rate {
    /// The data rate in Gb/s, after line encoding.
    pub fn gbps(self) -> f64 {
        f64::from(self.lanes) * self.speed.lane_gbps().unwrap_or(0.0)
    }

    /// The rate in Gb/s by which the subnet administrator knows the link, before line encoding.
    pub(crate) fn nominal_gbps(self) -> f64 {
        const BY_SPEED: [f64; 9] = [2.5, 5., 10., 10., 14., 25., 50., 100., 200.];
        let index = Speed::ALL.iter().position(|&(speed, _)| speed == self.speed);
        f64::from(self.lanes) * BY_SPEED[index.unwrap_or(0)]
    }

    pub(crate) fn parse(text: &str) -> Option<Self> {
        let (lanes, speed) = text.split_once('x')?;
        Some(Self { lanes: lanes.parse().ok()?, speed: Speed::from_name(speed)? })
    }

    pub(crate) fn is_valid(self) -> bool {
        LANES.contains(&self.lanes)
    }
}

impl fmt::Display for Rate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}x{}", self.lanes, self.speed.name())
    }
}

/// Turns a lane speed in Gb/s, as some tools print it, into its name: `25` gives `EDR`. Any other
/// text is returned unchanged.
pub(crate) fn speed_name(lane_gbps: &str) -> &str {
    const SIGNALLING: [&str; 9] = ["2.5", "5", "10", "FDR10", "14", "25", "50", "100", "200"];
    let index = SIGNALLING.iter().position(|known| *known == lane_gbps.trim_end_matches(".0"));
    index.and_then(Speed::nth).map_or(lane_gbps, |speed| speed.name())
}

/// The width that each bit of PortInfo's link width masks stands for, from bit 0.
const LANES: [u8; 5] = [1, 4, 8, 12, 2];

/// A set of widths and a set of speeds: those that a port supports, has enabled, or runs at.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct LinkMasks {
    /// A bit for each of `LANES`.
    widths: u8,
    /// A bit for each of `Speed::ALL`.
    speeds: u16,
}

impl LinkMasks {
    /// Merges the four fields that hold speeds: LinkSpeed (SDR to QDR), Mellanox's FDR10 bit,
    /// LinkSpeedExt (FDR to NDR) and LinkSpeedExt2 (XDR).
    pub fn new(widths: u8, basic: u8, fdr10: bool, extended: u8, extended2: u8) -> Self {
        let low = basic & 7 | u8::from(fdr10) << 3 | extended << 4;
        Self { widths, speeds: u16::from(low) | u16::from(extended2 & 2) << 7 }
    }

    pub fn shared_with(self, other: Self) -> Self {
        Self { widths: self.widths & other.widths, speeds: self.speeds & other.speeds }
    }

    /// The greatest width at the highest speed, unless either set is empty.
    pub fn best(self) -> Option<Rate> {
        let lanes = (0..).zip(LANES).filter(|(bit, _)| self.widths >> bit & 1 == 1);
        let speed = Speed::nth(self.speeds.checked_ilog2()? as usize)?;
        Some(Rate { lanes: lanes.map(|(_, lanes)| lanes).max()?, speed })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_best_of_all_four_masks_wins() {
        let best = |widths, fdr10, extended, extended2| {
            LinkMasks::new(widths, 7, fdr10, extended, extended2).best().unwrap().to_string()
        };
        assert_eq!(best(0b10011, false, 0, 0), "4xQDR");
        assert_eq!(best(0b10001, true, 0, 0), "2xFDR10");
        assert_eq!(best(0b01010, true, 0b1111, 0), "12xNDR");
        assert_eq!(best(0b00001, false, 0b1000, 2), "1xXDR");
        assert_eq!(LinkMasks::default().best(), None);
    }
}
