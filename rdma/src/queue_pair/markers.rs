//! The types that say what a queue pair is and what it may do.

use rdma_sys::{IBV_QPT_RC, IBV_QPT_UC, IBV_QPT_UD, ibv_qp_type};

use crate::op;
use crate::sealed::Sealed;

macro_rules! markers {
    ($($(#[$doc:meta])* $name:ident,)*) => {$(
        $(#[$doc])*
        #[derive(Debug)]
        pub enum $name {}

        impl Sealed for $name {}
    )*};
}

markers! {
    /// The reliable connection: every operation, acknowledged and in order.
    Rc,
    /// The unreliable connection: SEND and WRITE. A message that loses a packet is dropped.
    Uc,
    /// Unreliable datagrams: SENDs of one packet, to any number of peers.
    Ud,
    /// The state of a new queue pair. Nothing can be posted.
    Reset,
    /// The state in which receives can be posted, before there is a peer.
    Init,
    /// Ready to receive.
    Rtr,
    /// Ready to send.
    Rts,
    /// The error state: every request completes as flushed.
    Failed,
}

/// [`Rc`], [`Uc`] or [`Ud`].
pub trait Transport: Sealed + 'static {
    /// The C value.
    const RAW: ibv_qp_type;
}

impl Transport for Rc {
    const RAW: ibv_qp_type = IBV_QPT_RC;
}

impl Transport for Uc {
    const RAW: ibv_qp_type = IBV_QPT_UC;
}

impl Transport for Ud {
    const RAW: ibv_qp_type = IBV_QPT_UD;
}

/// The transports that have one peer.
pub trait Connected: Transport + Carries<op::Send> + Carries<op::Write> {}

impl Connected for Rc {}
impl Connected for Uc {}

/// The states in which receives can be posted.
#[diagnostic::on_unimplemented(message = "a queue pair in the `{Self}` state takes no receives")]
pub trait CanReceive: Sealed {}

impl CanReceive for Init {}
impl CanReceive for Rtr {}
impl CanReceive for Rts {}

/// Says that a transport can do requests of the [kind](op) `K`.
#[diagnostic::on_unimplemented(
    message = "a `{Self}` queue pair cannot post a `{K}` request",
    note = "only `Rc` can READ, use atomics and invalidate remotely; a SEND on `Ud` needs `.to(&address_handle)`"
)]
pub trait Carries<K>: Sealed {}

macro_rules! carries {
    ($($transport:ident: $($kind:ident)*;)*) => {$($(impl Carries<op::$kind> for $transport {})*)*};
}

carries! {
    Rc: Send SendInvalidate Write Read Atomic Invalidate;
    Uc: Send Write Invalidate;
    Ud: Datagram;
}
