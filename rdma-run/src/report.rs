//! What `rdma-run` says on standard error.

use std::collections::BTreeSet;
use std::fmt::{Arguments, Display};
use std::io::{self, Write};
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

/// Of each kind. A program that fails in a loop must not bury its own output.
const MOST_LINES: usize = 200;

static QUIET: AtomicBool = AtomicBool::new(false);
static FAULTS: AtomicU64 = AtomicU64::new(0);

/// The lines of one kind that have been shown.
type Shown = Mutex<BTreeSet<String>>;

/// Prints a line in one write, since the program and other runs share the stream. Its being closed
/// must neither stop a model nor change the exit status.
pub fn say(line: impl Display) {
    _ = io::stderr().write_all(format!("rdma-run: {line}\n").as_bytes());
}

pub fn hide_refusals() {
    QUIET.store(true, Relaxed);
}

/// Explains an error that the program is told of. Programs probe, so this does not fail the run.
pub fn refusal(what: Arguments) {
    static SHOWN: Shown = Mutex::new(BTreeSet::new());
    if !QUIET.load(Relaxed) {
        show_once(&SHOWN, "refused", what);
    }
}

/// Reports something whose effect on an adapter is undefined, or not what was meant. It fails the run.
pub fn fault(what: Arguments) {
    static SHOWN: Shown = Mutex::new(BTreeSet::new());
    FAULTS.fetch_add(1, Relaxed);
    show_once(&SHOWN, "FAULT", what);
}

pub fn faults() -> u64 {
    FAULTS.load(Relaxed)
}

fn show_once(shown: &Shown, kind: &str, what: Arguments) {
    let Ok(mut shown) = shown.lock() else { return };
    let line = match shown.len() {
        ..MOST_LINES => format!("{kind}: {what}"),
        _ => format!("{kind}: no more of these are shown"),
    };
    if shown.insert(line.clone()) {
        say(line);
    }
}
