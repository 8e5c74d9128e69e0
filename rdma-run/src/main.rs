//! `rdma-run` runs a program with no RDMA hardware. [`launch`] starts it with a library preloaded.
//!
//! By default that is the [`embedded`] device. With a [`model`] it is a shim under the real
//! libibverbs, librdmacm and vendor provider, which sends the program's calls on `/dev/infiniband` to
//! [`server`]. [`kernel`] and [`cm`] answer them, and [`adapter`] carries out what the provider writes
//! into its rings, which it reaches from outside through [`process`]. Only [`vendors`] knows any
//! vendor's formats.

#[macro_use]
mod macros;

mod adapter;
mod call;
mod cm;
mod embedded;
mod host;
mod kernel;
mod launch;
mod model;
mod options;
mod pages;
mod pipe;
mod process;
#[path = "../shim/protocol.rs"]
mod protocol;
mod report;
mod server;
mod signals;
mod sysfs;
mod vendors;

use std::process::ExitCode;

use clap::Parser;

use crate::launch::{NotStarted, OWN_FAILURE};
use crate::options::Options;

fn main() -> ExitCode {
    let options = match Options::try_parse() {
        Ok(options) => options,
        Err(error) => {
            _ = error.print();
            return if error.use_stderr() { OWN_FAILURE } else { 0 }.into();
        }
    };
    let ended = match options.model {
        Some(model) => model::run(model, &options),
        None => embedded::run(&options),
    };
    ended.map_or_else(
        |error| {
            report::say(format_args!("{error:#}"));
            error.downcast_ref().map_or(OWN_FAILURE.into(), NotStarted::code)
        },
        ExitCode::from,
    )
}
