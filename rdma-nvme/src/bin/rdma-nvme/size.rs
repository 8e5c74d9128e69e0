/// Reads a number of bytes, such as `4096`, `4k` or `2GiB`. The suffixes are powers of 1024.
pub fn parse(text: &str) -> Result<u64, String> {
    let (digits, suffix) =
        text.split_at(text.find(|c: char| !c.is_ascii_digit()).unwrap_or(text.len()));
    let shift = match suffix.to_ascii_lowercase().as_str() {
        "" | "b" => Some(0),
        "k" | "kb" | "kib" => Some(10),
        "m" | "mb" | "mib" => Some(20),
        "g" | "gb" | "gib" => Some(30),
        "t" | "tb" | "tib" => Some(40),
        _ => None,
    };
    let size =
        digits.parse::<u64>().ok().zip(shift).and_then(|(n, shift)| n.checked_mul(1 << shift));
    size.ok_or_else(|| "expected a number of bytes, such as 4096, 128k or 2G".into())
}

#[cfg(test)]
mod tests {
    #[test]
    fn sizes() {
        assert_eq!(["0", "512", "4k", "3MiB"].map(super::parse), [0, 512, 4096, 3 << 20].map(Ok));
        for bad in ["", "k", "-1", "1.5G", "4x", "99999999999T"] {
            assert!(super::parse(bad).is_err(), "{bad}");
        }
    }
}
