//! Making a queue pair, with the rings that go with it.

use std::sync::Arc;

use super::builder::Options;
use super::negotiate::create_handle;
use super::thread_domain::Parent;
use super::{Core, Handle, Local, SharedHandle};
use crate::completion::{self, Lease, NumberLease};
use crate::memory::MAX_MESSAGE_LEN;
use crate::work::{DATAGRAM_HEADER_LEN, Order, ReceiveTarget, Receiver, SendLimits, Sender};
use crate::{ProtectionDomain, Result, Srd, Transport, Ud};

/// All that a queue pair is made in, and keeps alive.
#[derive(Clone)]
pub(crate) struct Placement {
    pub(crate) domain: ProtectionDomain,
    pub(super) sends: Arc<completion::Handle>,
    pub(super) receives: Arc<completion::Handle>,
    pub(super) shared: Option<Arc<SharedHandle>>,
    pub(super) parent: Option<Arc<Parent>>,
}

impl Placement {
    pub(super) fn new(
        domain: &ProtectionDomain,
        sends: &Arc<completion::Handle>,
        receives: &Arc<completion::Handle>,
    ) -> Self {
        Self {
            domain: domain.clone(),
            sends: sends.clone(),
            receives: receives.clone(),
            shared: None,
            parent: None,
        }
    }

    pub(crate) fn has_shared_receives(&self) -> bool {
        self.shared.is_some()
    }
}

pub(super) fn create<T: Transport>(options: &Options, placement: Placement) -> Result<Box<Core>> {
    let context = placement.domain.context();
    require!(
        context.is(placement.sends.context()) && context.is(placement.receives.context()),
        "a queue pair's domain and completion queues must come from one `Context`"
    );
    options.check::<T>(context)?;
    let local = Local::choose(context, options)?;
    placement.sends.link(&placement.receives);

    // Queue pairs whose number is still taken are held, so that the provider must find another.
    let mut held = Vec::new();
    let (handle, mut limits) = loop {
        let (handle, limits) = create_handle::<T>(options, &placement)?;
        if placement.shared.is_some() {
            let Some(lease) = NumberLease::new(&placement.receives, handle.number, options.label)
            else {
                require!(
                    held.iter().all(|other: &Handle| other.number != handle.number),
                    "the device gave two queue pairs one number"
                );
                held.push(handle);
                continue;
            };
            handle.hold_number(lease);
        }
        break (Arc::new(handle), limits);
    };
    let longest = match local.port.max_message_len() {
        0 => MAX_MESSAGE_LEN,
        most => most.min(MAX_MESSAGE_LEN),
    };
    (limits.max_datagram, limits.max_message) = match T::RAW {
        Ud::RAW => (Some(local.mtu(options).bytes()), longest),
        Srd::RAW => {
            (Some(longest), context.max_datagram_rdma_len().clamp(longest, MAX_MESSAGE_LEN))
        }
        _ => (None, longest),
    };
    let (sender, receiver) = open_queues::<T>(&handle, options, limits)?;
    Ok(Box::new(Core { sender, receiver, options: options.clone(), local, initiator_depth: 0 }))
}

/// Gives a queue pair that is in the reset state new, empty rings.
pub(super) fn open_queues<T: Transport>(
    handle: &Arc<Handle>,
    options: &Options,
    limits: SendLimits,
) -> Result<(Sender, Receiver)> {
    let Placement { sends, receives, shared, .. } = &handle.placement;
    let quirks = handle.domain.context().quirks();
    let order = if quirks.completes_out_of_order || quirks.signaled_only {
        Order::Independent
    } else {
        Order::Cumulative
    };
    let (send_lease, send_producer) =
        Lease::new(sends, options.send_depth, order, Some(options.label))?;
    let receive_depth = if shared.is_some() { 0 } else { options.receive_depth };
    let (receive_lease, mut producer) =
        Lease::new(receives, receive_depth, Order::Independent, Some(options.label))?;
    if shared.is_some() {
        producer.close("this queue pair receives through a shared receive queue; post there");
    }
    let header_len = match T::RAW {
        Ud::RAW if receive_depth > 0 => Some(DATAGRAM_HEADER_LEN),
        Srd::RAW if receive_depth > 0 => Some(0),
        _ => None,
    };
    let receiver = Receiver::new(
        ReceiveTarget::QueuePair(handle.clone()),
        producer,
        options.receive_segments,
        header_len,
    )?;
    handle.hold_rings([send_lease, receive_lease]);
    Ok((Sender::new(handle.clone(), send_producer, limits), receiver))
}
