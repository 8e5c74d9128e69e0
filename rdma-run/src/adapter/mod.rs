//! The adapter: its objects, and the work that it does on them.
//!
//! Requests run one at a time and whole, in the order of their queue unless that is SRD's. There are no
//! packets.

mod context;
mod datagram;
mod keys;
mod queue_pair;
mod queues;
mod requester;
mod responder;
mod srd;
mod table;
pub mod work;

use std::cell::RefCell;
use std::collections::{BTreeSet, HashMap};
use std::os::fd::OwnedFd;
use std::rc::Rc;

pub use context::{Context, Events};
pub use keys::{Backing, Domain, Key, Region, Role};
pub use queue_pair::QueuePair;
pub use queues::{CompletionQueue, SharedQueue};
use rdma_sys::IBV_EVENT_DEVICE_FATAL;
pub use srd::MAX_RDMA;
pub use table::Table;

use crate::host::{Device, Host, Path};
use crate::pipe::EventPipe;
use crate::process::Process;

pub struct AddressHandle {
    pub domain: Rc<Domain>,
    pub path: Path,
}

pub struct Adapter {
    pub host: Rc<Host>,
    contexts: Vec<Rc<Context>>,
    /// Completion channels, by inode.
    pub channels: HashMap<u64, Rc<EventPipe>>,
    pub domains: Table<Rc<Domain>>,
    pub keys: Table<Key>,
    pub handles: Table<AddressHandle>,
    pub completion_queues: Table<Rc<RefCell<CompletionQueue>>>,
    pub shared_queues: Table<Rc<RefCell<SharedQueue>>>,
    pub queue_pairs: Table<QueuePair>,
    /// The queue pairs that may have something to do.
    pub busy: BTreeSet<u32>,
    /// How many more requests the first device completes before it is unplugged.
    requests_left: Option<u64>,
    /// Orders SRD's requests. Its seed is fixed.
    random: fastrand::Rng,
}

impl Adapter {
    pub fn new(host: Rc<Host>, unplug_after: Option<u64>) -> Self {
        let limits = &host.profile.attributes;
        Self {
            contexts: Vec::new(),
            channels: HashMap::new(),
            domains: Table::new("protection domain", 1..limits.max_pd),
            // A key is its number and one more byte. mlx5 ends a list with key 0x100.
            keys: Table::new("memory key", 2..limits.max_mr.min(host.profile.key_numbers)),
            handles: Table::new("address handle", 1..limits.max_ah.min(0xffff)),
            completion_queues: Table::new("completion queue", 1..limits.max_cq),
            shared_queues: Table::new("shared receive queue", 1..limits.max_srq),
            queue_pairs: Table::new("queue pair", 2..limits.max_qp),
            busy: BTreeSet::new(),
            requests_left: unplug_after,
            random: fastrand::Rng::with_seed(1),
            host,
        }
    }

    pub fn is_open(&self) -> bool {
        !self.contexts.is_empty()
    }

    pub fn open(
        &mut self,
        device: Rc<Device>,
        process: &Rc<Process>,
        stores: OwnedFd,
    ) -> Rc<Context> {
        let context = Rc::new(Context::new(device, process, stores));
        self.contexts.push(context.clone());
        context
    }

    /// Destroys all that the context owns.
    pub fn close(&mut self, context: &Rc<Context>) {
        self.contexts.retain(|open| !Rc::ptr_eq(open, context));
        self.queue_pairs.remove_all(context);
        self.shared_queues.remove_all(context);
        self.completion_queues.remove_all(context);
        self.handles.remove_all(context);
        self.keys.remove_all(context);
        self.domains.remove_all(context);
    }

    /// Gives each queue a turn. True if any did something.
    pub fn run(&mut self) -> bool {
        self.run_where(|_| true)
    }

    /// Finishes what a process has posted. Hardware is far faster than a system call, and programs
    /// count on that.
    pub fn settle(&mut self, process: &Rc<Process>) {
        // Enough for the deepest queue. Another thread may be posting all the while.
        const MOST_TURNS: u32 = 0x1_0000 / requester::BURST;
        for _ in 0..MOST_TURNS {
            if !self.run_where(|context| Rc::ptr_eq(&context.process, process)) {
                break;
            }
        }
    }

    fn run_where(&mut self, chosen: impl Fn(&Context) -> bool) -> bool {
        for context in self.contexts.iter().filter(|context| context.take_doorbells()) {
            self.busy.extend(context.queue_pairs.borrow().iter());
            for &number in context.notifying_queues.borrow().iter() {
                if let Some(queue) = self.completion_queues.get(number) {
                    queue.borrow_mut().take_arm();
                }
            }
        }
        let mut worked = false;
        for number in self.busy.clone() {
            match self.queue_pairs.get(number) {
                Some(pair) if chosen(&pair.context) => worked |= self.take_turn(number),
                Some(_) => {}
                None => drop(self.busy.remove(&number)),
            }
        }
        worked
    }

    /// Unplugs the first device if its time has come. As in `ib_uverbs_free_hw_resources`, its
    /// objects end at once, and nothing is flushed.
    pub fn unplug_if_due(&mut self) -> Option<Rc<Device>> {
        self.requests_left.take_if(|left| *left == 0)?;
        let device = self.host.devices[0].clone();
        device.plugged_in.set(false);
        for context in self.contexts.clone() {
            if Rc::ptr_eq(&context.device, &device) {
                context.raise(0, IBV_EVENT_DEVICE_FATAL);
                context.async_events.take();
                self.close(&context);
            }
        }
        Some(device)
    }
}
