//! An open device, and the events of its objects.

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::rc::Rc;
use std::{fmt, io};

use zerocopy::IntoBytes;

use crate::call::{Result, padded};
use crate::host::Device;
use crate::pages::Mappings;
use crate::pipe::EventPipe;
use crate::process::{Process, has_ended};
use crate::protocol::Store;
use crate::report;
use crate::vendors::Driver;

pub struct Context {
    pub device: Rc<Device>,
    pub process: Rc<Process>,
    /// Set by the command that gets the context.
    pub driver: RefCell<Option<Box<dyn Driver>>>,
    pub mappings: RefCell<Mappings>,
    pub async_events: RefCell<Option<EventPipe>>,
    /// What a doorbell may be about.
    pub queue_pairs: RefCell<BTreeSet<u32>>,
    pub notifying_queues: RefCell<BTreeSet<u32>>,
    /// The model's end of the program's descriptor. Trapped stores come through it.
    pub stores: OwnedFd,
    stored: Cell<bool>,
}

impl Context {
    pub fn new(device: Rc<Device>, process: &Rc<Process>, stores: OwnedFd) -> Self {
        Self {
            device,
            process: process.clone(),
            driver: RefCell::default(),
            mappings: RefCell::default(),
            async_events: RefCell::default(),
            queue_pairs: RefCell::default(),
            notifying_queues: RefCell::default(),
            stores,
            stored: Cell::new(false),
        }
    }

    /// Calls the vendor's part of a command.
    pub fn with_driver<T>(
        &self,
        call: impl FnOnce(&mut dyn Driver, &mut Mappings) -> Result<T>,
    ) -> Result<T> {
        let mut driver = self.driver.borrow_mut();
        let driver =
            driver.as_mut().ok_or_else(|| refusal!(INVAL, "no context has been got yet"))?;
        call(driver.as_mut(), &mut self.mappings.borrow_mut())
    }

    /// Gives the driver the trapped stores: all that a pipe can hold. False once the program has
    /// closed the device.
    pub fn take_stores(&self) -> bool {
        let mut space = [MaybeUninit::uninit(); 1 << 16];
        let Ok((bytes, _)) = rustix::io::read(&self.stores, &mut space) else { return true };
        if let Some(driver) = self.driver.borrow_mut().as_mut() {
            for [offset, value] in bytes.chunks(size_of::<Store>()).map(padded::<Store>) {
                driver.store(offset, value);
                self.stored.set(true);
            }
        }
        !bytes.is_empty()
    }

    /// Whether any doorbell has rung since the last call.
    pub fn take_doorbells(&self) -> bool {
        self.stored.take()
            | self.driver.borrow_mut().as_mut().is_some_and(|driver| driver.take_doorbells())
    }

    /// Raises an asynchronous event about the object that the program calls `user_handle`.
    pub fn raise(&self, user_handle: u64, event: u32) -> bool {
        let event = [user_handle, event.into()];
        self.async_events.borrow().as_ref().is_some_and(|pipe| pipe.push(event.as_bytes()))
    }

    /// Reports a failed access to a ring, unless its process has ended.
    pub fn report_ring(&self, queue: fmt::Arguments, error: &io::Error) {
        if !has_ended(error) {
            report::fault(format_args!("{self}: the ring of {queue} cannot be reached: {error}"));
        }
    }
}

impl fmt::Display for Context {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "process {}: {}", self.process.pid(), self.device.name)
    }
}

impl fmt::Debug for Context {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// The asynchronous events of one object. libibverbs destroys it only when each that was read has
/// been acknowledged, so they are counted.
#[derive(Debug)]
pub struct Events {
    pub user_handle: u64,
    raised: u32,
}

impl Events {
    pub fn new(user_handle: u64) -> Self {
        Self { user_handle, raised: 0 }
    }

    pub fn raise(&mut self, context: &Context, event: u32) {
        self.raised += u32::from(context.raise(self.user_handle, event));
    }

    /// Withdraws the unread events, and counts the others.
    pub fn finish(&self, context: &Context) -> u32 {
        match context.async_events.borrow().as_ref() {
            Some(pipe) if self.raised > 0 => {
                self.raised.saturating_sub(pipe.withdraw(self.user_handle, 16))
            }
            _ => self.raised,
        }
    }
}
