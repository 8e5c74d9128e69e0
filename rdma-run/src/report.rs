//! What the model says on standard error.

use std::fmt::Arguments;
use std::io::{self, Write};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

/// Of each kind. A program that fails in a loop must not bury its own output.
const MOST_LINES: u64 = 200;

static QUIET: AtomicBool = AtomicBool::new(false);
static REFUSALS: AtomicU64 = AtomicU64::new(0);
static FAULTS: AtomicU64 = AtomicU64::new(0);

pub fn hide_refusals() {
    QUIET.store(true, Relaxed);
}

/// Explains an error that the program is told of. Programs probe, so this does not fail the run.
pub fn refusal(what: Arguments) {
    if !QUIET.load(Relaxed) {
        print(&REFUSALS, "refused", what);
    }
}

/// Reports something whose effect on an adapter is undefined, or not what was meant. It fails the run.
pub fn fault(what: Arguments) {
    print(&FAULTS, "FAULT", what);
}

pub fn faults() -> u64 {
    FAULTS.load(Relaxed)
}

fn print(count: &AtomicU64, kind: &str, what: Arguments) {
    let line = match count.fetch_add(1, Relaxed) {
        ..MOST_LINES => format!("rdma-run: {kind}: {what}\n"),
        MOST_LINES => format!("rdma-run: {kind}: no more of these are shown\n"),
        _ => return,
    };
    // In one write, since the program shares the stream. Its being closed must not stop the model.
    _ = io::stderr().write_all(line.as_bytes());
}
