//! The command line.

use std::ffi::OsString;

use clap::{Parser, ValueEnum};

/// Runs a program on the real libibverbs, librdmacm and vendor provider, over a model of the
/// kernel and the adapter. The program and its children share the adapter.
///
/// Exits as the program does, or with 123 if it succeeded but posted something that the adapter
/// would misread.
#[derive(Debug, Parser)]
#[command(version)]
pub struct Options {
    /// The adapter
    #[arg(long, value_enum)]
    pub model: Model,

    /// How many devices, as the ports of one card are, on one switch and one subnet
    #[arg(long, value_name = "COUNT", default_value_t = 1, value_parser = clap::value_parser!(u8).range(1..=8))]
    pub devices: u8,

    /// RoCE: other namespaces' addresses, holes and a VLAN come first in the GID table
    #[arg(long)]
    pub crowded_gids: bool,

    /// InfiniBand: the first P_Key is a limited membership
    #[arg(long)]
    pub limited_pkey: bool,

    /// InfiniBand: the last device is a virtual function, which needs a GRH
    #[arg(long)]
    pub virtual_function: bool,

    /// EFA: completion queues cannot notify, as on its first generation
    #[arg(long)]
    pub no_cq_notifications: bool,

    /// The vendor id that the devices report, in hexadecimal, such as 0x119f
    #[arg(long, value_name = "ID", value_parser = hexadecimal)]
    pub vendor_id: Option<u32>,

    /// Unplug the first device when it has completed this many send requests
    #[arg(long, value_name = "COUNT", value_parser = clap::value_parser!(u64).range(1..))]
    pub unplug_after: Option<u64>,

    /// Report only what the adapter would misread, not what it or the kernel refuses
    #[arg(long, short)]
    pub quiet: bool,

    /// The program and its arguments
    #[arg(value_name = "PROGRAM", required = true, trailing_var_arg = true)]
    pub command: Vec<OsString>,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
pub enum Model {
    /// NVIDIA ConnectX-6, InfiniBand
    Mlx5Ib,
    /// NVIDIA ConnectX-6, RoCE
    Mlx5Roce,
    /// Amazon Elastic Fabric Adapter
    Efa,
    /// Broadcom BCM57508, RoCE
    Bnxt,
    /// Intel E810, RoCE
    Irdma,
}

fn hexadecimal(text: &str) -> Result<u32, std::num::ParseIntError> {
    u32::from_str_radix(text.trim_start_matches("0x"), 16)
}
