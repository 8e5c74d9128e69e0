//! The safe API on tables of our own: devices that are not at hand, and providers at their worst.

mod adapters;
mod choices;
#[path = "../common/mod.rs"]
mod common;
mod efa;
mod failing;
mod failures;
mod fake;
mod formats;
mod paths;
mod quirks;
mod routes;
mod sequences;
mod shortcuts;
