//! `rdma-fabric`: brings an InfiniBand fabric up, and says what is wrong with it or with a packet
//! capture.
//!
//! `cli` defines the command line. `topology`, `managers`, `paths`, `health`, `manage` and `capture`
//! run the subcommands by calling the library. Results are printed through `output`, and messages
//! through `terminal`.

#![forbid(unsafe_code)]

mod capture;
mod cli;
mod health;
mod manage;
mod managers;
mod output;
mod paths;
mod terminal;
mod topology;

use std::io;
use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;

use crate::cli::{Cli, Command};

/// The exit statuses, which are those of a monitoring plugin.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Status {
    /// Nothing is wrong.
    Ok = 0,
    /// Something deserves a look.
    Warning = 1,
    /// Something is broken.
    Critical = 2,
    /// The command could not find out.
    Unknown = 3,
}

fn run(command: Command) -> Result<Status> {
    match command {
        Command::Discover(options) => topology::discover(&options),
        Command::Diff(options) => topology::diff(&options),
        Command::Sm(options) => managers::run(&options),
        Command::Path(options) => paths::path(&options),
        Command::Trace(options) => paths::trace(&options),
        Command::Routes(options) => paths::routes(&options),
        Command::Health(options) => health::run(&options),
        Command::Manage(options) => manage::run(&options),
        Command::Capture(options) => capture::run(&options),
    }
}

fn main() -> ExitCode {
    let status = match Cli::try_parse() {
        Ok(cli) => run(cli.command).unwrap_or_else(|error| {
            let kind = error.downcast_ref::<io::Error>().map(io::Error::kind);
            if kind != Some(io::ErrorKind::BrokenPipe) {
                terminal::note(format_args!("error: {error:#}"));
            }
            Status::Unknown
        }),
        // clap's own status for a bad command line would read as critical.
        Err(usage) => {
            let _nowhere_to_say_so = usage.print();
            if usage.use_stderr() { Status::Unknown } else { Status::Ok }
        }
    };
    ExitCode::from(status as u8)
}
