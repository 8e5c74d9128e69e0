//! `rdma-run` runs a program on the real libibverbs, librdmacm and vendor provider, over a model of
//! the kernel and the adapter.
//!
//! A preloaded shim sends the program's calls on `/dev/infiniband` to [`server`]. [`kernel`] and
//! [`cm`] answer them, and [`adapter`] carries out what the provider writes into its rings, which
//! it reaches from outside through [`process`]. Only [`vendors`] knows any vendor's formats.

#[macro_use]
mod macros;

mod adapter;
mod call;
mod cm;
mod host;
mod kernel;
mod launch;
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

fn main() -> ExitCode {
    launch::run(&options::Options::parse()).unwrap_or_else(|error| {
        eprintln!("rdma-run: {error:#}");
        ExitCode::from(launch::OWN_FAILURE)
    })
}
