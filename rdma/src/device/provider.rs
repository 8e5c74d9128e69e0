use std::ffi::c_int;
use std::ops::Deref;
use std::{fmt, io};

use rdma_sys::{RegionMemory, Senders, Table};
use rustix::process::{Resource, getrlimit};

use crate::os::{Object, errno_of};
use crate::{Context, Error, ErrorKind, Feature, Result};

/// A table of entry points, and the reading of their failures.
#[derive(Clone, Copy)]
pub(crate) struct Provider(pub(super) &'static Table);

impl Provider {
    /// Judges a call that returns zero on success.
    pub(crate) fn check(self, result: c_int, action: impl fmt::Display) -> Result<()> {
        if result == 0 { Ok(()) } else { Err(self.error(errno_of(result), action)) }
    }

    /// Judges a call that returns null on failure.
    pub(crate) fn created<T>(self, object: *mut T, action: impl fmt::Display) -> Result<Object<T>> {
        Object::new(object).ok_or_else(|| self.error(io::Error::last_os_error(), action))
    }

    pub(crate) fn region_memory(self) -> Option<&'static RegionMemory> {
        self.0.extensions.region_memory.as_ref()
    }

    #[cold]
    pub(crate) fn error(self, cause: io::Error, action: impl fmt::Display) -> Error {
        let error = Error::os(&action.to_string(), cause);
        match self.extensions.take_error_message.and_then(|take| take()) {
            Some(message) => error.with_advice(message),
            None => error,
        }
    }
}

impl Context {
    /// The entries that tell who sent a datagram, where no header does.
    pub(crate) fn senders(&self) -> Option<&'static Senders> {
        self.provider().0.extensions.senders.as_ref().filter(|_| self.quirks().no_datagram_header)
    }
}

impl Deref for Provider {
    type Target = Table;

    fn deref(&self) -> &Table {
        self.0
    }
}

impl Error {
    /// Blames `feature` if the provider said that it cannot do the call.
    pub(crate) fn or_lacking(self, feature: Feature) -> Self {
        match self.raw_os_error() {
            Some(libc::EOPNOTSUPP | libc::ENOSYS | libc::EPROTONOSUPPORT) => self
                .with_kind(ErrorKind::Unsupported(feature))
                .with_advice(format_args!("the device does not support {feature}")),
            _ => self,
        }
    }

    /// Blames the locked-memory limit, if there is one, for a failed call that pins memory.
    pub(crate) fn or_locked_memory(self) -> Self {
        match (self.raw_os_error(), getrlimit(Resource::Memlock).current) {
            (Some(libc::ENOMEM | libc::EPERM), Some(limit)) => {
                self.with_kind(ErrorKind::LockedMemoryLimit).with_advice(format_args!(
                    "this process may lock {limit} bytes in all; raise the limit with `ulimit -l \
                     unlimited`, with `--ulimit memlock=-1` for a container, or with \
                     `LimitMEMLOCK=infinity` in containerd's unit for a pod"
                ))
            }
            _ => self,
        }
    }
}
