//! Output helpers for the subcommands that read a fabric or a snapshot: JSON documents, text
//! tables, findings and the exit status.

use std::fmt::Display;
use std::io::{self, Write};

use anyhow::Result;
use rdma_fabric::{End, Finding, Severity, Topology};
use serde::Serialize;

use crate::Status;
use crate::cli::Common;

const JSON_VERSION: u32 = 1;

/// Prints `result` as a JSON document with `--json`, or else `text` and the findings. Returns the
/// exit status for the findings.
pub fn report(
    options: &Common,
    command: &str,
    result: &impl Serialize,
    text: &str,
    findings: &[Finding],
) -> Result<Status> {
    if options.json {
        print(&(serde_json::to_string_pretty(&document(command, result))? + "\n"))?;
    } else {
        print(&with_findings(text, findings))?;
    }
    Ok(status(findings))
}

/// `result` with the keys that name its format.
pub fn document(name: &str, result: &impl Serialize) -> impl Serialize {
    #[derive(Serialize)]
    struct Document<T> {
        format: String,
        version: u32,
        #[serde(flatten)]
        result: T,
    }
    Document { format: format!("rdma-fabric {name}"), version: JSON_VERSION, result }
}

/// The JSON result of a subcommand that reports only findings.
#[derive(Serialize)]
pub struct Findings<'a> {
    pub findings: &'a [Finding],
}

pub fn print(text: &str) -> io::Result<()> {
    io::stdout().lock().write_all(text.as_bytes())
}

/// `text`, and then the findings after a blank line.
pub fn with_findings(text: &str, findings: &[Finding]) -> String {
    let gap = if text.is_empty() || findings.is_empty() { "" } else { "\n" };
    findings.iter().fold(format!("{text}{gap}"), |all, finding| all + &finding.to_string() + "\n")
}

/// The exit status for the most severe finding.
pub fn status(findings: &[Finding]) -> Status {
    match findings.iter().map(|finding| finding.severity).max() {
        None => Status::Ok,
        Some(Severity::Warning) => Status::Warning,
        Some(_) => Status::Critical,
    }
}

/// Puts the walk's own findings before `findings`, since an incomplete walk casts doubt on any
/// result.
pub fn with_walk_findings(topology: &Topology, findings: Vec<Finding>) -> Vec<Finding> {
    topology.findings().iter().cloned().chain(findings).collect()
}

pub fn port_name(topology: &Topology, end: End) -> String {
    match end.port {
        0 => topology[end.node].to_string(),
        port => format!("{} port {port}", topology[end.node]),
    }
}

pub fn or_dash(value: Option<impl Display>) -> String {
    value.map_or("-".into(), |value| value.to_string())
}

/// Formats left-aligned columns, two spaces apart.
pub fn table<const N: usize>(
    headings: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> String {
    let rows: Vec<_> = [headings.map(String::from)].into_iter().chain(rows).collect();
    let widths: [_; N] = std::array::from_fn(|column| {
        rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0)
    });
    let mut text = String::new();
    for row in rows {
        for (cell, width) in row.iter().zip(widths) {
            text += cell;
            text.extend(std::iter::repeat_n(' ', width + 2 - cell.chars().count()));
        }
        text.truncate(text.trim_end().len());
        text.push('\n');
    }
    text
}
