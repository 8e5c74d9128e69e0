//! `rdma-run` with no model, and the preload library inside it.

mod launcher;
mod options;
mod preloaded;
#[allow(dead_code, reason = "the models use the rest")]
#[path = "../models/rig.rs"]
mod rig;
