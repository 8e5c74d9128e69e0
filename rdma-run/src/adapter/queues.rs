//! Completion queues and shared receive queues.

use std::io;
use std::rc::Rc;

use rdma_sys::{IBV_EVENT_CQ_ERR, IBV_EVENT_SRQ_LIMIT_REACHED};

use super::work::{CompletionRing, Entry, Receive, ReceiveQueue};
use super::{Context, Domain, Events};
use crate::pipe::EventPipe;
use crate::report;

pub struct CompletionQueue {
    context: Rc<Context>,
    number: u32,
    /// `None` once it has overrun, or cannot be reached.
    ring: Option<Box<dyn CompletionRing>>,
    channel: Option<Rc<EventPipe>>,
    events: Events,
    notifications: u32,
    /// If it is armed, whether only for solicited completions.
    armed: Option<bool>,
    /// How many completions have followed the last that was solicited or failed.
    since_solicited: u32,
}

impl CompletionQueue {
    pub fn new(
        context: &Rc<Context>,
        number: u32,
        ring: Box<dyn CompletionRing>,
        channel: Option<Rc<EventPipe>>,
        user_handle: u64,
    ) -> Self {
        let (context, ring, events) = (context.clone(), Some(ring), Events::new(user_handle));
        Self {
            context,
            number,
            ring,
            channel,
            events,
            notifications: 0,
            armed: None,
            since_solicited: u32::MAX,
        }
    }

    /// `solicited` is also true of a failure.
    pub fn push(&mut self, entry: Entry, solicited: bool) {
        let mut pushed = self.use_ring(|ring| ring.push(entry.clone()));
        if pushed == Some(false) {
            // The doorbell that made room may still be on its way.
            self.context.take_stores();
            pushed = self.use_ring(|ring| ring.push(entry));
        }
        match pushed {
            Some(true) => {
                self.since_solicited =
                    if solicited { 0 } else { self.since_solicited.saturating_add(1) };
                if self.armed.is_some_and(|solicited_only| solicited || !solicited_only) {
                    self.notify();
                }
            }
            Some(false) => {
                report::fault(format_args!(
                    "{}: completion queue {} has overrun",
                    self.context, self.number
                ));
                self.ring = None;
                self.events.raise(&self.context, IBV_EVENT_CQ_ERR);
            }
            None => {}
        }
    }

    /// Completions that the program has not read count as new, so none can slip past an arm.
    pub fn take_arm(&mut self) {
        let Some(Some(arm)) = self.use_ring(|ring| ring.take_arm()) else { return };
        let solicited_only = arm.solicited_only && self.armed != Some(false);
        self.armed = Some(solicited_only);
        if arm.unread > if solicited_only { self.since_solicited } else { 0 } {
            self.notify();
        }
    }

    /// Withdraws the unread events. Gives the counts of those read: notifications, and the others.
    pub fn finish(&self) -> [u32; 2] {
        let channel = self.channel.as_ref().filter(|_| self.notifications > 0);
        let unread = channel.map_or(0, |channel| channel.withdraw(self.events.user_handle, 8));
        [self.notifications.wrapping_sub(unread), self.events.finish(&self.context)]
    }

    fn notify(&mut self) {
        self.armed = None;
        if let (Some(ring), Some(channel)) = (&mut self.ring, &self.channel) {
            ring.event_raised();
            let pushed = channel.push(&self.events.user_handle.to_ne_bytes());
            self.notifications = self.notifications.wrapping_add(pushed.into());
        }
    }

    fn use_ring<T>(
        &mut self,
        action: impl FnOnce(&mut dyn CompletionRing) -> io::Result<T>,
    ) -> Option<T> {
        let result = action(self.ring.as_deref_mut()?);
        let lose_ring = |error| {
            self.context.report_ring(format_args!("completion queue {}", self.number), &error);
            self.ring = None;
        };
        result.map_err(lose_ring).ok()
    }
}

pub struct SharedQueue {
    pub domain: Rc<Domain>,
    pub ring: Box<dyn ReceiveQueue>,
    pub events: Events,
    pub max_wr: u32,
    pub max_sge: u32,
    /// Zero unless it is armed.
    pub limit: u32,
}

impl SharedQueue {
    pub fn next_receive(&mut self, context: &Context) -> io::Result<Option<Receive>> {
        let receive = self.ring.next_receive()?;
        if receive.is_some() && self.limit > 0 && self.ring.posted()? < self.limit {
            self.limit = 0;
            self.events.raise(context, IBV_EVENT_SRQ_LIMIT_REACHED);
        }
        Ok(receive)
    }
}
