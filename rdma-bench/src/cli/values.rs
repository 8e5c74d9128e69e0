//! Parsers for the values of options.

use std::time::Duration;

use crate::plan::MAX_SECONDS;

/// A whole number, in decimal or with `0x` in hexadecimal.
pub fn integer<T: TryFrom<u64>>(text: &str) -> Result<T, String> {
    let value = match text.strip_prefix("0x").or_else(|| text.strip_prefix("0X")) {
        Some(digits) => u64::from_str_radix(digits, 16),
        None if text.len() > 1 && text.starts_with('0') => {
            return Err("perftest reads a leading zero as octal; leave it out".into());
        }
        None => text.parse(),
    };
    let value = value.map_err(|_| "expected a whole number, not negative")?;
    T::try_from(value)
        .map_err(|_| format!("the most that fits is {}", u64::MAX >> (64 - 8 * size_of::<T>())))
}

pub fn amount(text: &str) -> Result<f64, String> {
    let value = text.parse().ok().filter(|value: &f64| value.is_finite() && *value >= 0.0);
    value.ok_or_else(|| "expected a number, not negative".into())
}

pub fn percent(text: &str) -> Result<f64, String> {
    amount(text.strip_suffix('%').unwrap_or(text))
}

pub fn seconds(text: &str) -> Result<Duration, String> {
    match amount(text)? {
        seconds if (0.1..=f64::from(MAX_SECONDS)).contains(&seconds) => {
            Ok(Duration::from_secs_f64(seconds))
        }
        _ => Err(format!("expected from 0.1 to {MAX_SECONDS} seconds")),
    }
}

/// A size in bytes as the user typed it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Size {
    pub bytes: u64,
    /// What perftest makes of the same text: it knows only a final `K` or `M`.
    pub perftest_reads: u64,
    /// The unit is more than a letter.
    pub spelled_out: bool,
}

/// `4096`, `64K`, `64KiB`, `1.5M`, `1 GB`: every unit is a power of 1024, as in perftest.
pub fn size(text: &str) -> Result<Size, String> {
    const EXPECTED: &str = "expected a size such as 4096, 64K, 64KiB or 1M";
    let text = text.trim();
    if text.starts_with("0x") {
        return integer(text).map(|bytes| Size {
            bytes,
            perftest_reads: bytes,
            spelled_out: false,
        });
    }
    let (number, unit) =
        text.split_at(text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len()));
    let scale: u64 = match unit.trim().to_ascii_lowercase().as_str() {
        "" | "b" => 1,
        "k" | "kb" | "kib" => 1 << 10,
        "m" | "mb" | "mib" => 1 << 20,
        "g" | "gb" | "gib" => 1 << 30,
        _ => return Err(EXPECTED.into()),
    };
    let number: f64 = number.parse().map_err(|_| EXPECTED)?;
    let bytes = number * scale as f64;
    if bytes.fract() != 0.0 {
        return Err(format!("that is {bytes} bytes, not a whole number"));
    }
    let perftest_scale = if matches!(unit.trim(), "K" | "M") { scale } else { 1 };
    Ok(Size {
        bytes: bytes as u64,
        perftest_reads: (number as u64).saturating_mul(perftest_scale),
        spelled_out: unit.trim().len() > 1,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_read_as_people_type_them() {
        for (text, bytes, perftest_reads) in [
            ("4096", 4096, 4096),
            ("0x1000", 4096, 4096),
            ("64K", 65536, 65536),
            ("64k", 65536, 64),
            ("64KiB", 65536, 64),
            ("64 kB", 65536, 64),
            ("1.5M", 3 << 19, 1 << 20),
            ("1G", 1 << 30, 1),
        ] {
            assert_eq!(
                size(text).map(|size| (size.bytes, size.perftest_reads)),
                Ok((bytes, perftest_reads)),
                "{text}"
            );
        }
        for text in ["", "K", "-1", "1e3", "64Q", "0.3K", "1,024", "1..2"] {
            assert!(size(text).is_err(), "{text}");
        }
    }

    #[test]
    fn integers_are_never_cut_or_misread() {
        assert_eq!(integer::<u8>("0x60"), Ok(96));
        assert_eq!(integer::<u8>("0"), Ok(0));
        assert!(integer::<u8>("256").unwrap_err().contains("255"));
        assert!(integer::<u8>("010").unwrap_err().contains("octal"));
        assert!(integer::<u32>("10x").is_err());
    }
}
