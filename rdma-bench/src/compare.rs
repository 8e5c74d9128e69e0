//! `rdma-bench compare`: the change between two saved results.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Write;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde_json::Value;

use crate::cli::CompareFlags;
use crate::plan::Metric;
use crate::report::document::{self, Document};
use crate::report::{self, plot};
use crate::terminal::{printable, size_label, warn};

const LARGEST_FILE: u64 = 4 << 20;
/// Settings that differ from one run to the next, or that the table shows.
const INCIDENTAL: [&str; 3] = ["peer_address", "gid", "sizes"];

#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Regression(String);

pub fn run(flags: &CompareFlags) -> Result<()> {
    let read = |path: &Path| load(path).with_context(|| format!("cannot use {}", path.display()));
    let (before, after) = (read(&flags.before)?, read(&flags.after)?);
    let test = before.plan.test;
    ensure!(
        test == after.plan.test,
        "the results are of different tests: {} and {}",
        test.name(),
        after.plan.test.name()
    );
    let (old, new) = (headlines(&before), headlines(&after));
    ensure!(
        old.keys().any(|size| new.contains_key(size)),
        "the two results have no message size in common"
    );

    let (figure, worse) = match test.metric() {
        Metric::Bandwidth => ("average bandwidth in MiB/s", -1.0),
        Metric::Latency => ("median latency in us", 1.0),
    };
    let mut text = format!("{}, {figure}\n", test.name());
    for (name, old, new) in changed_settings(&before, &after)? {
        writeln!(text, "{name} changed from {old} to {new}")?;
    }
    writeln!(text, "{:>10} {:>13} {:>13} {:>9}", "size", "before", "after", "change")?;
    let mut failures = Vec::new();
    for &size in old.keys().chain(new.keys()).collect::<BTreeSet<_>>() {
        let (old, new, label) = (old.get(&size), new.get(&size), size_label(size.into()));
        let (change, failure) = match (old, new) {
            (Some(old), Some(new)) => {
                let percent = (new / old - 1.0) * 100.0;
                let failed = flags.fail_over.is_some_and(|limit| percent * worse > limit + 1e-9);
                (format!("{percent:+.1}%"), failed.then_some("worse"))
            }
            (Some(_), None) => ("-".into(), flags.fail_over.map(|_| "missing")),
            _ => ("-".into(), None),
        };
        let [old, new] = [old, new].map(|value| {
            value
                .map_or("-".into(), |&value| format!("{value:.*}", if value < 0.1 { 6 } else { 3 }))
        });
        let mark = failure.map(|word| format!("  {word}")).unwrap_or_default();
        writeln!(text, "{label:>10} {old:>13} {new:>13} {change:>9}{mark}")?;
        failures.extend(failure.map(|_| label));
    }
    report::print(text)?;

    if let Some(path) = &flags.plot {
        let names = [&flags.before, &flags.after].map(|path| path.display().to_string());
        report::save(path, plot::comparison([(&names[0], &before), (&names[1], &after)])?)?;
    }
    for (path, _) in [(&flags.before, &before), (&flags.after, &after)]
        .into_iter()
        .filter(|(_, run)| !run.complete)
    {
        warn(format_args!("the run in {} did not finish", path.display()));
    }
    match flags.fail_over {
        Some(limit) if !failures.is_empty() => bail!(Regression(format!(
            "missing or more than {limit}% worse: {}",
            failures.join(", ")
        ))),
        Some(_) if !after.complete => bail!(Regression("the new run did not finish".into())),
        _ => Ok(()),
    }
}

fn headlines(document: &Document) -> BTreeMap<u32, f64> {
    document
        .results
        .iter()
        .filter_map(|row| Some((row.size_bytes, row.headline(document.plan.test.metric())?)))
        .collect()
}

fn changed_settings(before: &Document, after: &Document) -> Result<Vec<(String, String, String)>> {
    fn names(group: &Value) -> impl Iterator<Item = &String> {
        group.as_object().into_iter().flat_map(|settings| settings.keys())
    }
    let (before, after) = (serde_json::to_value(before)?, serde_json::to_value(after)?);
    let shown = |value: &Value| {
        if value.is_null() { "none".into() } else { printable(&document::cell(value)) }
    };
    let mut changes = Vec::new();
    for group in ["plan", "tuning", "setup"] {
        let (were, are) = (&before[group], &after[group]);
        let added = names(are).filter(|name| were.get(name).is_none());
        for name in names(were).chain(added) {
            let (old, new) = (&were[name], &are[name]);
            if old != new && !INCIDENTAL.contains(&name.as_str()) {
                changes.push((name.clone(), shown(old), shown(new)));
            }
        }
    }
    Ok(changes)
}

fn load(path: &Path) -> Result<Document> {
    let mut bytes = Vec::new();
    File::open(path)?.take(LARGEST_FILE + 1).read_to_end(&mut bytes)?;
    ensure!(
        bytes.len() as u64 <= LARGEST_FILE,
        "it is larger than {}, which no result is",
        size_label(LARGEST_FILE)
    );
    let text = decode(&bytes).context("it is not text in UTF-8 or UTF-16")?;
    let text = text.trim_start_matches('\u{feff}');
    let unreadable =
        |what: &str, error: serde_json::Error| anyhow!("{what}: {}", printable(&error.to_string()));

    let value: Value = serde_json::from_str(text)
        .map_err(|error| unreadable("it is not JSON, as --json writes it", error))?;
    ensure!(
        value.get("test_info").is_none(),
        "it is in the format of --out_json, which names no unit; save the run with --json"
    );
    ensure!(value["format"] == document::FORMAT, "it was not written by rdma-bench --json");
    ensure!(
        (1..=document::VERSION).any(|version| value["version"] == version),
        "its format has version {}, and this release reads up to version {}",
        printable(&value["version"].to_string()),
        document::VERSION
    );
    // Reading the text again, not the value, catches repeated keys and gives errors a line number.
    let document: Document =
        serde_json::from_str(text).map_err(|error| unreadable("it is damaged", error))?;

    ensure!(
        !document.results.is_empty(),
        "it holds no results; save those of the end that measures"
    );
    let mut sizes = BTreeSet::new();
    for row in &document.results {
        let size = row.size_bytes;
        ensure!(size > 0, "it has a result for messages of 0 bytes");
        ensure!(sizes.insert(size), "it has two results for {size} bytes");
        let figure = row.headline(document.plan.test.metric());
        ensure!(
            figure.is_some_and(|figure| (1e-12..1e12).contains(&figure)),
            "its result for {size} bytes is missing, not above zero, or beyond belief"
        );
    }
    Ok(document)
}

/// Windows PowerShell saves what is redirected to a file as UTF-16.
fn decode(bytes: &[u8]) -> Option<String> {
    let unit: fn([u8; 2]) -> u16 = match bytes {
        [0xff, 0xfe, ..] => u16::from_le_bytes,
        [0xfe, 0xff, ..] => u16::from_be_bytes,
        _ => return String::from_utf8(bytes.to_vec()).ok(),
    };
    let (pairs, []) = bytes.as_chunks() else { return None };
    String::from_utf16(&pairs.iter().copied().map(unit).collect::<Vec<_>>()).ok()
}
