//! Starting the program with the shim in it, and ending as it does.

use std::ffi::OsString;
use std::io::{self, ErrorKind};
use std::os::unix::net::UnixListener;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, ExitCode};
use std::{env, fs, thread};

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use rustix::fs::{StatVfsMountFlags, statvfs};
use rustix::process::{self, Pid, Resource, Rlimit, Signal, WaitOptions, WaitStatus};

use crate::host::{Host, prefix_of};
use crate::options::Options;
use crate::server::Server;
use crate::signals::Held;
use crate::sysfs::Sysfs;
use crate::{protocol, report};

const MISREAD: u8 = 123;
/// These three are `env`'s.
pub const OWN_FAILURE: u8 = 125;
const CANNOT_RUN: u8 = 126;
const NOT_FOUND: u8 = 127;

pub fn run(options: &Options) -> Result<ExitCode> {
    if options.quiet {
        report::hide_refusals();
    }
    let host = Host::new(options)?;
    let signals = Held::new();
    let folder = tempfile::tempdir().context("cannot make a temporary folder; check TMPDIR")?;
    let sysfs = Sysfs::create(folder.path(), &host).context("cannot write the model's sysfs")?;
    let listener = UnixListener::bind(folder.path().join(protocol::SOCKET))
        .context("cannot make the model's socket; set TMPDIR to a folder with a short path")?;
    let mut command = command(options, folder.path(), &sysfs, &host)?;
    signals.release_in(&mut command);

    // Yama lets a process reach only its descendants, so orphans must stay among them.
    process::set_child_subreaper(Some(process::getpid()))?;
    let child = match command.spawn() {
        Ok(child) => Pid::from_child(&child),
        Err(error) => {
            eprintln!("rdma-run: cannot run {:?}: {error}", options.command[0]);
            return Ok(
                if error.kind() == ErrorKind::NotFound { NOT_FOUND } else { CANNOT_RUN }.into()
            );
        }
    };
    signals.forward_to(child);
    // The model holds a descriptor for every one that it hands out, to all processes together.
    let most = process::getrlimit(Resource::Nofile).maximum;
    process::setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most })?;

    let (ended, running) = io::pipe()?;
    let waiter = thread::spawn(move || {
        let _closed_when_done = running;
        wait_for(child)
    });
    let opened = Server::new(host, sysfs, options.unplug_after).serve(&listener, &ended)?;
    let status = waiter.join().expect("waiting does not panic")?;
    drop(folder);
    Ok(exit_as(status, opened))
}

fn command(options: &Options, folder: &Path, sysfs: &Sysfs, host: &Host) -> Result<Command> {
    let shim = folder.join("shim.so");
    let is_usable = !shim.as_os_str().as_encoded_bytes().iter().any(|byte| b" :".contains(byte))
        && !statvfs(folder)?.f_flag.contains(StatVfsMountFlags::NOEXEC);
    ensure!(
        is_usable,
        "nothing can be preloaded from {folder:?}; set TMPDIR to a folder that is not mounted \
         noexec, and has no space or colon in its path"
    );
    fs::write(&shim, include_bytes!(concat!(env!("OUT_DIR"), "/shim.so")))?;
    // A sanitizer's library insists on being the first.
    let preloaded = env::var_os("LD_PRELOAD").into_iter().chain([shim.into()]);
    let interfaces =
        host.devices.iter().flat_map(|device| &device.interfaces).flat_map(|interface| {
            let (name, index) = (&interface.name, interface.index);
            interface
                .addresses
                .iter()
                .map(move |&ip| format!("{name},{index},{ip},{}", prefix_of(ip)))
        });

    let mut command = Command::new(&options.command[0]);
    command.args(&options.command[1..]);
    command.env("LD_PRELOAD", preloaded.collect::<Vec<OsString>>().join(" ".as_ref()));
    command.env("SYSFS_PATH", sysfs.root()).env(protocol::FOLDER, folder);
    command.env(protocol::INTERFACES, interfaces.collect::<Vec<_>>().join(" "));
    let model = options.model.to_possible_value().expect("no model is hidden");
    command.env("RDMA_RUN_MODEL", model.get_name());
    // With several devices the program's own choice is what is being tried.
    let first = &host.devices[0];
    match host.devices.len() {
        1 => command.env("RDMA_DEVICE", &first.name),
        _ => command.env_remove("RDMA_DEVICE"),
    };
    if let Some([_, ipv4, ipv6]) = first.interfaces.first().map(|own| &own.addresses[..]) {
        command.env("RDMA_TEST_ADDR", ipv4.to_string()).env("RDMA_TEST_ADDR6", ipv6.to_string());
    }
    let end_with_the_model = || Ok(process::set_parent_process_death_signal(Some(Signal::KILL))?);
    // SAFETY: the closure makes one system call.
    unsafe { command.pre_exec(end_with_the_model) };
    Ok(command)
}

/// Also reaps the orphans that end before it.
fn wait_for(child: Pid) -> io::Result<WaitStatus> {
    loop {
        match process::wait(WaitOptions::empty())? {
            Some((pid, status)) if pid == child => return Ok(status),
            _ => {}
        }
    }
}

fn exit_as(status: WaitStatus, opened: bool) -> ExitCode {
    if let Some(signal) = status.terminating_signal() {
        // The core to look at is the program's.
        _ = process::setrlimit(Resource::Core, Rlimit { current: Some(0), maximum: Some(0) });
        // SAFETY: this only ends the process.
        unsafe {
            libc::signal(signal, libc::SIG_DFL);
            libc::raise(signal);
        }
    }
    match status.exit_status().unwrap_or(OWN_FAILURE.into()) as u8 {
        0 if report::faults() > 0 => {
            eprintln!(
                "rdma-run: the program succeeded, but the model found {} faults",
                report::faults()
            );
            MISREAD
        }
        code @ 1.. if !opened => {
            eprintln!(
                "rdma-run: no device was opened; if the program found none, install the providers \
                 (ibverbs-providers), and check that it is linked dynamically"
            );
            code
        }
        code => code,
    }
    .into()
}
