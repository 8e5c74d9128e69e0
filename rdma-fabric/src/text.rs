//! Names from the fabric, and words about it.

use std::cmp::Ordering;

/// A node description has 64 bytes, but a saved topology may bear longer names from a map.
const LONGEST_NAME: usize = 256;

/// A name that is harmless in a terminal and allowed in XML.
pub(crate) fn clean_name(raw: &str) -> String {
    let steers = |c: char| {
        c.is_control()
            || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}' | '\u{fffe}' | '\u{ffff}')
    };
    raw.trim().chars().take(LONGEST_NAME).map(|c| if steers(c) { '?' } else { c }).collect()
}

/// Puts `leaf2` before `leaf10`.
pub(crate) fn natural_order(a: &str, b: &str) -> Ordering {
    fn runs(text: &str) -> impl Iterator<Item = (usize, &[u8])> {
        let runs = text.as_bytes().chunk_by(|a, b| a.is_ascii_digit() == b.is_ascii_digit());
        runs.map(|run| (if run[0].is_ascii_digit() { run.len() } else { usize::MAX }, run))
    }
    runs(a).cmp(runs(b))
}

/// `1 port`, `2 ports`, `2 switches`.
pub(crate) fn counted(count: impl TryInto<u64>, noun: &str) -> String {
    match count.try_into().unwrap_or(u64::MAX) {
        1 => format!("1 {noun}"),
        count if noun.ends_with("ch") => format!("{count} {noun}es"),
        count => format!("{count} {noun}s"),
    }
}

/// The start of some input, fit for an error message.
pub(crate) fn quoted(input: &str) -> String {
    format!("{:?}", String::from_iter(input.chars().take(64)))
}
