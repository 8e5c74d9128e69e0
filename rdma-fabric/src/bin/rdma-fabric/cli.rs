//! The command line. The doc comments on the clap types are the `--help` text. The options of
//! `capture` are in that subcommand's own file.

use std::env;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, anyhow};
use clap::{Args, Parser, Subcommand, value_parser};
use rdma_fabric::{Checks, Fabric, ManagerOptions, Options};

/// Brings an InfiniBand fabric up, and says what is wrong with it or with a packet capture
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
    /// List the nodes and cables, or draw them; needs no subnet manager
    Discover(Discover),
    /// Show missing nodes and moved cables, against a snapshot
    Diff(Diff),
    /// List the subnet managers
    Sm(Common),
    /// Ask the subnet administrator for the path record between two ports
    Path(Between),
    /// Follow the forwarding tables from one port to another
    Trace(Trace),
    /// Check all routes for dead ends, loops and credit loops, and show the load on the links
    Routes(Common),
    /// Find degraded links, stuck ports, errors and congestion
    Health(Health),
    /// Be the subnet manager: assign LIDs, route, and keep the subnet up; the only command that writes
    Manage(Manage),
    /// Check the CRCs in a pcap or pcapng file, and sum up each queue pair's traffic
    Capture(crate::capture::Options),
}

#[derive(Debug, Args)]
pub struct Common {
    /// Print JSON
    #[arg(long)]
    pub json: bool,
    /// The local device [default: $RDMA_DEVICE, or one with an active InfiniBand port]
    #[arg(short, long, help_heading = ACCESS)]
    device: Option<String>,
    /// Its port
    #[arg(short, long, help_heading = ACCESS)]
    port: Option<u8>,
    /// Queries under way at once
    #[arg(long, help_heading = ACCESS, value_name = "N")]
    #[arg(default_value_t = Options::default().window, value_parser = value_parser!(u8).range(1..))]
    window: u8,
    /// How long to wait for each response
    #[arg(long, help_heading = ACCESS, value_name = "SECONDS", value_parser = seconds)]
    #[arg(default_value = "0.5")]
    timeout: Duration,
    /// How often to send a query again
    #[arg(long, help_heading = ACCESS, value_name = "N", default_value_t = Options::default().retries)]
    retries: u8,
    /// The M_Key of a protected subnet, in hexadecimal [default: $RDMA_FABRIC_M_KEY]
    #[arg(long, help_heading = ACCESS, value_name = "KEY", value_parser = hexadecimal)]
    m_key: Option<u64>,
}

const ACCESS: &str = "Access to the fabric";

impl Common {
    /// Discovers the subnet with these access options.
    pub fn discover(&self) -> Result<Fabric> {
        Ok(Fabric::discover(&self.access()?)?)
    }

    pub fn access(&self) -> Result<Options> {
        let mut options = Options::default();
        (options.device, options.port) = (self.device.clone(), self.port);
        (options.window, options.timeout, options.retries) =
            (self.window, self.timeout, self.retries);
        options.management_key = match (self.m_key, env::var("RDMA_FABRIC_M_KEY")) {
            (None, Ok(key)) => {
                hexadecimal(&key).map_err(|fix| anyhow!("RDMA_FABRIC_M_KEY: {fix}"))?
            }
            (key, _) => key.unwrap_or(0),
        };
        Ok(options)
    }
}

#[derive(Debug, Args)]
pub struct Discover {
    /// Print a graph for Graphviz
    #[arg(long, conflicts_with_all = ["json", "svg"])]
    pub dot: bool,
    /// Print a picture
    #[arg(long, conflicts_with = "json")]
    pub svg: bool,
    /// Read a snapshot instead of the fabric
    #[arg(long, value_name = "SNAPSHOT")]
    pub from: Option<PathBuf>,
    #[command(flatten)]
    pub common: Common,
}

#[derive(Debug, Args)]
pub struct Diff {
    /// The output of `discover --json`, of ibnetdiscover or of ibdiagnet
    pub snapshot: PathBuf,
    /// A later snapshot [default: the fabric as it is now]
    pub later: Option<PathBuf>,
    #[command(flatten)]
    pub common: Common,
}

#[derive(Debug, Args)]
pub struct Between {
    /// A LID, GUID, GID, node name or host name, with :PORT after a node that has several
    pub from: String,
    /// The same, or a GID on another subnet
    pub to: String,
    #[command(flatten)]
    pub common: Common,
}

#[derive(Debug, Args)]
pub struct Trace {
    /// The service level [default: 0, or that of the path to another subnet]
    #[arg(long, value_name = "LEVEL", value_parser = value_parser!(u8).range(..16))]
    pub sl: Option<u8>,
    #[command(flatten)]
    pub between: Between,
}

#[derive(Debug, Args)]
pub struct Health {
    /// Read the counters twice, this far apart; judge their rates, and look for congestion
    #[arg(short, long, value_name = "SECONDS", value_parser = seconds)]
    pub interval: Option<Duration>,
    /// Also report what differs from a snapshot, which names both ends of a pulled cable
    #[arg(long, value_name = "SNAPSHOT")]
    pub expect: Option<PathBuf>,
    /// Report every switch port that has no link
    #[arg(long)]
    pub fully_cabled: bool,
    /// Ignore error counts up to this
    #[arg(long, value_name = "N", default_value_t = Checks::default().tolerance)]
    pub tolerance: u64,
    /// The transmit-wait ticks a second from which a port is congested
    #[arg(long, value_name = "N", requires = "interval", default_value_t = Checks::default().congested_ticks)]
    pub congested_ticks: u64,
    #[command(flatten)]
    pub common: Common,
}

#[derive(Debug, Args)]
pub struct Manage {
    /// From 0 to 15; a running master gives way only to a higher priority
    #[arg(long, value_name = "N", value_parser = value_parser!(u8).range(0..=15))]
    #[arg(default_value_t = ManagerOptions::default().priority)]
    pub priority: u8,
    /// The time between sweeps when no trap arrives
    #[arg(short, long, value_name = "SECONDS", value_parser = seconds, default_value = "10")]
    pub interval: Duration,
    /// Print what would change, and write nothing
    #[arg(long)]
    pub dry_run: bool,
    /// Plan for a snapshot instead of the fabric; this implies --dry-run
    #[arg(long, value_name = "SNAPSHOT")]
    pub from: Option<PathBuf>,
    #[command(flatten)]
    pub common: Common,
}

fn seconds(text: &str) -> Result<Duration, &'static str> {
    let seconds = text.parse().ok().filter(|seconds| (0.001..=86_400.0).contains(seconds));
    seconds.map(Duration::from_secs_f64).ok_or("give a number of seconds from 0.001 to 86400")
}

fn hexadecimal(text: &str) -> Result<u64, &'static str> {
    u64::from_str_radix(text.trim_start_matches("0x"), 16)
        .map_err(|_| "give up to 16 hexadecimal digits")
}
