//! Starting the program with a library preloaded, and ending as it does.

use std::ffi::{OsStr, OsString};
use std::io::{self, ErrorKind};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, ExitCode};
use std::{env, fmt, fs};

use anyhow::{Context, Result, ensure};
use rustix::fs::{StatVfsMountFlags, statvfs};
use rustix::process::{self, Pid, Resource, Rlimit, Signal, WaitOptions, WaitStatus};
use tempfile::TempDir;

use crate::signals::Held;

/// The program succeeded, but not at what the run was to show.
pub const CHECK_FAILED: u8 = 123;
/// These three are `env`'s.
pub const OWN_FAILURE: u8 = 125;
const CANNOT_RUN: u8 = 126;
const NOT_FOUND: u8 = 127;

/// The file name of the embedded device's library.
pub const PRELOAD: &str = "librdma_preload.so";

/// A program that is about to start, and a folder that lasts as long as this value.
pub struct Launch {
    pub command: Command,
    folder: TempDir,
    signals: Held,
}

#[derive(Debug)]
pub struct NotStarted(OsString, io::Error);

impl Launch {
    pub fn new(words: &[OsString]) -> Result<Self> {
        let signals = Held::new();
        let folder = TempDir::with_prefix("rdma-run.")
            .context("cannot make a temporary folder; check TMPDIR")?;
        let mut command = Command::new(&words[0]);
        command.args(&words[1..]);
        // An outer run's settings are not this one's.
        for (name, _) in env::vars_os().filter(|it| it.0.as_bytes().starts_with(b"RDMA_RUN_")) {
            command.env_remove(name);
        }
        Ok(Self { command, folder, signals })
    }

    pub fn folder(&self) -> &Path {
        self.folder.path()
    }

    pub fn preload(&mut self, name: &str, library: &[u8]) -> Result<()> {
        let (folder, file) = (self.folder(), self.folder().join(name));
        let is_separator = |byte: &u8| b" :".contains(byte);
        let is_usable = !file.as_os_str().as_bytes().iter().any(is_separator)
            && !statvfs(folder)?.f_flag.contains(StatVfsMountFlags::NOEXEC);
        ensure!(
            is_usable,
            "nothing can be preloaded from {folder:?}; set TMPDIR to a folder that is not mounted \
             noexec, and has no space or colon in its path"
        );
        fs::write(&file, library)
            .with_context(|| format!("cannot write {file:?}; check TMPDIR"))?;
        fs::set_permissions(&file, PermissionsExt::from_mode(0o644))?;

        // Ours comes last, as a sanitizer's library insists on being the first. Another copy of the
        // embedded device would hide it.
        let earlier = env::var_os("LD_PRELOAD").unwrap_or_default();
        let kept = (earlier.as_bytes().split(is_separator))
            .filter(|it| !it.is_empty() && !it.ends_with(PRELOAD.as_bytes()));
        let all = Vec::from_iter(kept.chain([file.as_os_str().as_bytes()])).join(&b' ');
        self.command.env("LD_PRELOAD", OsStr::from_bytes(&all));
        Ok(())
    }

    /// Starts the program, which from then on gets the signals that are sent to this process.
    pub fn start(&mut self) -> Result<Pid, NotStarted> {
        self.signals.release_in(&mut self.command);
        let end_with_us = || Ok(process::set_parent_process_death_signal(Some(Signal::KILL))?);
        // SAFETY: the closure makes one system call.
        let child = unsafe { self.command.pre_exec(end_with_us) }.spawn();
        let child = child.map_err(|error| NotStarted(self.command.get_program().into(), error))?;
        self.signals.forward_to(Pid::from_child(&child));
        Ok(Pid::from_child(&child))
    }

    /// Removes the folder, and then ends by the program's signal or returns its exit code.
    pub fn end(self, status: WaitStatus) -> u8 {
        drop(self);
        if let Some(signal) = status.terminating_signal() {
            // The core to look at is the program's.
            _ = process::setrlimit(Resource::Core, Rlimit { current: Some(0), maximum: Some(0) });
            // SAFETY: this only ends the process.
            unsafe {
                libc::signal(signal, libc::SIG_DFL);
                libc::raise(signal);
            }
            // A container's first process cannot signal itself.
            return 128 + signal as u8;
        }
        status.exit_status().map_or(OWN_FAILURE, |code| code as u8)
    }
}

/// Call it once the program has started, which must inherit the caller's limit.
pub fn raise_file_limit() -> io::Result<()> {
    let most = process::getrlimit(Resource::Nofile).maximum;
    Ok(process::setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most })?)
}

/// Also reaps the orphans that end before it.
pub fn wait_for(child: Pid) -> io::Result<WaitStatus> {
    loop {
        match process::wait(WaitOptions::empty())? {
            Some((pid, status)) if pid == child => return Ok(status),
            _ => {}
        }
    }
}

impl NotStarted {
    pub fn code(&self) -> ExitCode {
        if self.1.kind() == ErrorKind::NotFound { NOT_FOUND } else { CANNOT_RUN }.into()
    }
}

impl fmt::Display for NotStarted {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "cannot run {:?}: {}", self.0, self.1)
    }
}

impl std::error::Error for NotStarted {}
