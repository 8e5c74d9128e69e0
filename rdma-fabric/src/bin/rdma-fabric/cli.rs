//! The command line.

use clap::{Parser, Subcommand};

/// Reads an InfiniBand fabric or a packet capture, and says what is wrong
#[derive(Debug, Parser)]
#[command(
    version,
    after_help = "\
Exit status: 0 nothing is wrong, 1 warnings, 2 something is broken, 3 the command failed."
)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Debug, Subcommand)]
pub enum Command {
    /// Check the CRCs in a pcap or pcapng file, and sum up each queue pair's traffic
    Capture(crate::capture::Options),
}
