//! Making the C queue pair, and the rings that go with it.

use std::ptr::{null_mut, without_provenance_mut};
use std::sync::Arc;

use rdma_sys::*;

use super::builder::Options;
use super::thread_domain::Parent;
use super::{Core, Handle, Local, SharedHandle};
use crate::completion::{self, Lease, NumberLease};
use crate::work::{Order, ReceiveTarget, Receiver, SendLimits, Sender};
use crate::{Context, Error, Feature, Interface, ProtectionDomain, Result, Transport};

const DEFAULT_INLINE: u32 = 64;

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
    limits.max_datagram = (T::RAW == IBV_QPT_UD).then(|| local.mtu(options).bytes());
    let (sender, receiver) = open_queues(&handle, options, limits)?;
    Ok(Box::new(Core { sender, receiver, options: options.clone(), local, initiator_depth: 0 }))
}

/// Gives a queue pair that is in the reset state new, empty rings.
pub(super) fn open_queues(
    handle: &Arc<Handle>,
    options: &Options,
    limits: SendLimits,
) -> Result<(Sender, Receiver)> {
    let Placement { sends, receives, shared, .. } = &handle.placement;
    let order = if handle.domain.context().quirks().completes_out_of_order {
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
    let has_headers = limits.max_datagram.is_some() && receive_depth > 0;
    let receiver = Receiver::new(
        ReceiveTarget::QueuePair(handle.clone()),
        producer,
        options.receive_segments,
        has_headers,
    )?;
    handle.hold_rings([send_lease, receive_lease]);
    Ok((Sender::new(handle.clone(), send_producer, limits), receiver))
}

/// Tries what the options prefer, then what they settle for.
pub(super) fn create_handle<T: Transport>(
    options: &Options,
    placement: &Placement,
) -> Result<(Handle, SendLimits)> {
    let quirks = placement.domain.context().quirks();
    let interfaces: &[bool] = match options.interface {
        Interface::Auto if quirks.fast_extended_post => &[true, false],
        Interface::Auto | Interface::Classic => &[false],
        Interface::Extended => &[true],
    };
    let inline_sizes = options.max_inline.map_or(vec![DEFAULT_INLINE, 0], |asked| vec![asked]);
    let mut outcome = Err(Error::invalid("nothing to try"));
    for &extended in interfaces {
        for &inline in &inline_sizes {
            outcome = try_create::<T>(options, placement, extended, inline);
            match &outcome {
                Err(error)
                    if matches!(
                        error.raw_os_error(),
                        Some(libc::EINVAL | libc::EOPNOTSUPP | libc::ENOSYS)
                    ) => {}
                _ => return outcome,
            }
        }
    }
    outcome.map_err(|error| match (options.interface, T::RAW) {
        _ if error.raw_os_error() == Some(libc::EINVAL) => error.with_advice(
            "`max_inline` may be too large, or the depths and segments too many in combination",
        ),
        (Interface::Extended, _) => error.or_lacking(Feature::ExtendedPost),
        (_, IBV_QPT_UC) => error.or_lacking(Feature::UnreliableConnection),
        (_, IBV_QPT_UD) => error.or_lacking(Feature::UnreliableDatagram),
        _ => error,
    })
}

fn try_create<T: Transport>(
    options: &Options,
    placement: &Placement,
    extended: bool,
    inline: u32,
) -> Result<(Handle, SendLimits)> {
    let (context, provider) = (placement.domain.context(), placement.domain.provider());
    let own_receives = u32::from(placement.shared.is_none());
    let mut attributes = ibv_qp_init_attr_ex {
        qp_context: without_provenance_mut(options.label as usize),
        send_cq: placement.sends.raw.get(),
        recv_cq: placement.receives.raw.get(),
        srq: placement.shared.as_ref().map_or(null_mut(), |shared| shared.raw.get()),
        cap: ibv_qp_cap {
            max_send_wr: options.send_depth,
            max_recv_wr: own_receives * options.receive_depth.max(1),
            max_send_sge: options.send_segments,
            max_recv_sge: own_receives
                * (options.receive_segments + u32::from(T::RAW == IBV_QPT_UD)),
            max_inline_data: inline,
        },
        qp_type: T::RAW,
        comp_mask: IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS,
        pd: placement.parent.as_ref().map_or(placement.domain.as_raw(), |parent| parent.as_raw()),
        send_ops_flags: operations::<T>(context).into(),
        ..Default::default()
    };
    // SAFETY: the placement keeps each object alive. The extended attributes begin as the plain ones.
    let raw = unsafe {
        match extended {
            true => ibv_create_qp_ex(context.as_raw(), &mut attributes),
            false => (provider.ibv_create_qp)(attributes.pd, (&raw mut attributes).cast()),
        }
    };
    let action = format!(
        "make a queue pair of depths {} and {}, with {inline} bytes inline",
        options.send_depth, options.receive_depth
    );
    let raw = provider.created(raw, action).map_err(Error::or_locked_memory)?;
    // SAFETY: the queue pair was just made there.
    let handle = unsafe { Handle::adopt(raw, placement.clone()) };
    // SAFETY: the queue pair is alive.
    if extended && unsafe { (provider.ibv_qp_to_qp_ex)(handle.as_raw()) }.is_null() {
        return Err(provider
            .error(std::io::Error::from_raw_os_error(libc::EOPNOTSUPP), "extend the queue pair"));
    }
    // Providers round up, each in its own way; a program that asked gets just what it asked for.
    let max_inline = inline.min(attributes.cap.max_inline_data);
    require!(
        options.max_inline.is_none() || max_inline == inline,
        "`max_inline` is {inline}, but the device gives {max_inline}"
    );
    Ok((
        handle,
        SendLimits {
            max_inline,
            max_segments: options.send_segments,
            max_datagram: None,
            extended,
        },
    ))
}

/// Every operation that a request can reach the extended calls with.
fn operations<T: Transport>(context: &Context) -> u32 {
    let (connected, reliable) = (T::RAW != IBV_QPT_UD, T::RAW == IBV_QPT_RC);
    let has = |feature| context.advertises(feature);
    let operations = [
        (IBV_QP_EX_WITH_SEND, true),
        (IBV_QP_EX_WITH_SEND_WITH_IMM, has(Feature::ImmediateData)),
        (IBV_QP_EX_WITH_RDMA_WRITE, connected),
        (IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM, connected && has(Feature::ImmediateData)),
        (
            IBV_QP_EX_WITH_BIND_MW | IBV_QP_EX_WITH_LOCAL_INV,
            connected && has(Feature::MemoryWindows) && !context.quirks().partial_extended_post,
        ),
        (IBV_QP_EX_WITH_RDMA_READ, reliable),
        (IBV_QP_EX_WITH_SEND_WITH_INV, reliable && has(Feature::SendWithInvalidate)),
        (
            IBV_QP_EX_WITH_ATOMIC_CMP_AND_SWP | IBV_QP_EX_WITH_ATOMIC_FETCH_AND_ADD,
            reliable && has(Feature::Atomics),
        ),
    ];
    operations.into_iter().filter(|&(_, wanted)| wanted).fold(0, |all, (flags, _)| all | flags)
}
