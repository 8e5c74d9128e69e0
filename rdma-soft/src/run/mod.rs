//! What `rdma-run` asks of the devices in its program's processes, and what they leave for it.
//!
//! The variables are not named `RDMA_SOFT_`, because a program with an older copy of the device
//! refuses such a name if it does not know it.

mod counters;

use std::net::{IpAddr, Ipv4Addr};
use std::path::PathBuf;
use std::sync::{Arc, LazyLock};
use std::{env, fs};

pub(crate) use self::counters::LiveCounters;
pub use self::counters::read_counters;
pub use crate::link::PCAP_HEADER;
use crate::{Device, Error, Settings};

/// How many devices a process lists.
pub const DEVICES: &str = "RDMA_RUN_DEVICES";
/// Addresses with commas between. Each device takes the first that is free.
pub const ADDRESSES: &str = "RDMA_RUN_ADDRESSES";
/// With a device's name after it: that device's faults, in place of `RDMA_SOFT_FAULTS`.
pub const FAULTS_OF: &str = "RDMA_RUN_FAULTS_";
/// A folder in which each device keeps its counters, in `NAME.GUID`.
pub const COUNTERS: &str = "RDMA_RUN_COUNTERS";
/// A folder in which each device writes a capture, `GUID@ADDRESS`.
pub const CAPTURES: &str = "RDMA_RUN_CAPTURES";
/// A folder for the preload library's own files, which `rdma-run` removes.
pub const SCRATCH: &str = "RDMA_RUN_SCRATCH";

/// The length of the longest device list.
pub const MAX_DEVICES: usize = NAMES.len();
/// The listed devices' names.
pub const NAMES: [&str; 8] =
    ["soft", "soft1", "soft2", "soft3", "soft4", "soft5", "soft6", "soft7"];

/// How many devices this process lists.
pub fn device_count() -> usize {
    static COUNT: LazyLock<usize> =
        LazyLock::new(|| env::var(DEVICES).ok().and_then(|count| count.parse().ok()).unwrap_or(1));
    (*COUNT).clamp(1, MAX_DEVICES)
}

/// The address that stands for a listed device to the connection manager, in every process.
pub fn alias(index: usize) -> Ipv4Addr {
    Ipv4Addr::new(127, 0, 0, 10 + index as u8)
}

/// Starts a listed device as the environment says.
pub(crate) fn start(
    index: usize,
    guid: u64,
    start: impl Fn(Settings) -> Result<Arc<Device>, Error>,
) -> Result<Arc<Device>, Error> {
    let (mut settings, name) = (Settings::from_env()?, NAMES[index]);
    if index > 0 {
        // These can have only one owner.
        settings.addresses.clear();
        settings.capture = settings.capture.map(|path| path.with_extension(format!("{name}.pcap")));
    }
    if let Ok(faults) = env::var(format!("{FAULTS_OF}{name}")) {
        settings.faults = faults.parse()?;
    }
    // The folders go when the run ends, and a process that outlives it must still work.
    let file_in = |variable, name| {
        let folder = PathBuf::from(env::var_os(variable)?);
        folder.is_dir().then(|| folder.join(name))
    };
    let capture = file_in(CAPTURES, format!("{guid:x}"));
    settings.capture = capture.clone().or(settings.capture);

    let device = match env::var(ADDRESSES) {
        Ok(pool) => start_in_pool(&pool, &settings, start)?,
        Err(_) => start(settings)?,
    };
    if let Some(file) = capture {
        let address = device.addresses()[0];
        _ = fs::rename(&file, file.with_file_name(format!("{guid:x}@{address}")));
    }
    if let Some(file) = file_in(COUNTERS, format!("{name}.{guid:x}")) {
        _ = device.driver.lock().engine.common.counters.move_to(&file);
    }
    Ok(device)
}

fn start_in_pool(
    pool: &str,
    settings: &Settings,
    start: impl Fn(Settings) -> Result<Arc<Device>, Error>,
) -> Result<Arc<Device>, Error> {
    let mut is_any_local = false;
    // One list can name the addresses of all hosts.
    for address in pool.split(',').filter_map(|text| text.parse::<IpAddr>().ok()) {
        let addresses = vec![address.to_canonical()];
        match start(Settings { addresses, is_pooled: true, ..settings.clone() }) {
            Err(Error::AddressInUse(_)) => is_any_local = true,
            Err(Error::NotLocal(_)) => {}
            started => return started,
        }
    }
    let problem = match is_any_local {
        true => {
            "each is taken, by another device or by the kernel's rxe; name one for each device of each process"
        }
        false => "none is an address of this host; name those that `ip address` lists",
    };
    Err(Error::Setting { name: format!("rdma-run --address {pool:?}"), problem: problem.into() })
}
