use std::mem;
use std::ops::Deref;
use std::os::fd::{AsFd, OwnedFd};

use ::tokio::io::unix::AsyncFd;

use crate::Result;
use crate::transport::Creator;

/// A descriptor's registration with the runtime. A forked child forgets it, since the two processes
/// share the runtime's epoll set.
#[derive(Debug)]
pub struct Watch {
    /// Taken only by the drop.
    fd: Option<AsyncFd<OwnedFd>>,
    creator: Creator,
}

impl Watch {
    pub fn new(source: impl AsFd) -> Result<Self> {
        Ok(Self { fd: Some(crate::watch(source)?), creator: Creator::current() })
    }
}

impl Deref for Watch {
    type Target = AsyncFd<OwnedFd>;

    fn deref(&self) -> &Self::Target {
        self.fd.as_ref().expect("it is not yet dropped")
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        mem::forget(self.fd.take_if(|_| self.creator.is_another()));
    }
}
