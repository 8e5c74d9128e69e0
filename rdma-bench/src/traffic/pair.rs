//! A connected queue pair of whichever type the user chose.

use anyhow::{Result, bail};
use rdma::{
    AddressHandle, Memory, OpaqueSlice, Payload, PreparedList, QueuePair, Rc, RemoteRegion,
    Request, SharedBuffer, SharedReceiveQueue, Srd, Uc, Ud,
};

use crate::plan::{Atomic, Plan, Verb};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Action {
    Send,
    Write,
    WriteWithImmediate,
    Read,
    FetchAdd,
    CompareSwap,
}

impl Action {
    pub fn of(plan: &Plan) -> Self {
        match (plan.test.verb(), plan.atomic) {
            (Verb::Send, _) => Self::Send,
            (Verb::Write, _) if plan.immediate => Self::WriteWithImmediate,
            (Verb::Write, _) => Self::Write,
            (Verb::Read, _) => Self::Read,
            (Verb::Atomic, Atomic::FetchAndAdd) => Self::FetchAdd,
            (Verb::Atomic, Atomic::CmpAndSwap) => Self::CompareSwap,
        }
    }

    pub fn is_atomic(self) -> bool {
        matches!(self, Self::FetchAdd | Self::CompareSwap)
    }

    pub fn fetches(self) -> bool {
        self.is_atomic() || self == Self::Read
    }
}

/// The local side of a request.
#[derive(Debug)]
pub enum Local<'a> {
    Registered(OpaqueSlice),
    Private(SharedBuffer),
    Inline(&'a [u8]),
}

impl<'a> From<Local<'a>> for Payload<'a> {
    #[inline(always)]
    fn from(local: Local<'a>) -> Self {
        match local {
            Local::Registered(slice) => slice.into(),
            Local::Private(buffer) => buffer.into(),
            Local::Inline(bytes) => bytes.into(),
        }
    }
}

/// All of a request but its local side.
#[derive(Clone, Copy)]
pub struct Order {
    pub action: Action,
    pub remote: RemoteRegion,
    pub tag: u64,
    pub signaled: bool,
    /// What a compare-and-swap expects, and what it stores.
    pub operands: (u64, u64),
    /// With `--verify`, the message's place in its round. A SEND on SRD bears it, as it may overtake others.
    pub place: Option<u32>,
}

pub enum Pair {
    Rc(QueuePair<Rc>),
    Uc(QueuePair<Uc>),
    Ud(QueuePair<Ud>, AddressHandle),
    Srd(QueuePair<Srd>, AddressHandle),
}

pub enum Shared {
    Rc(SharedReceiveQueue<Rc>),
    Uc(SharedReceiveQueue<Uc>),
    Ud(SharedReceiveQueue<Ud>),
}

impl Shared {
    #[inline]
    pub fn post_receives(&mut self, list: &mut Vec<(Memory, u64)>) -> Result<()> {
        match self {
            Self::Rc(queue) => queue.post_receives(list),
            Self::Uc(queue) => queue.post_receives(list),
            Self::Ud(queue) => queue.post_receives(list),
        }?;
        Ok(())
    }
}

/// Makes the request that an order stands for, and hands it to a method of the typed queue pair.
macro_rules! with_request {
    ($this:ident.$method:ident($($list:ident,)? [$local:ident, $order:ident])) => {{
        let Order { action, remote, tag, signaled, operands: (expected, new), place } = $order;
        macro_rules! hand {
            ($pair:ident, $request:expr) => {
                $pair.$method($($list,)? $request.tag(tag).signaled(signaled)).map(drop)
            };
        }
        match ($this, action, $local) {
            (Self::Rc(pair), Action::Write, local) => hand!(pair, Request::write(local, remote)),
            (Self::Rc(pair), Action::Send, local) => hand!(pair, Request::send(local)),
            (Self::Rc(pair), Action::WriteWithImmediate, local) => {
                hand!(pair, Request::write(local, remote).immediate(0))
            }
            (Self::Rc(pair), Action::Read, Local::Registered(into)) => {
                hand!(pair, Request::read(into, remote))
            }
            (Self::Rc(pair), Action::FetchAdd, Local::Registered(old)) => {
                hand!(pair, Request::fetch_add(old, remote, 1))
            }
            (Self::Rc(pair), Action::CompareSwap, Local::Registered(old)) => {
                hand!(pair, Request::compare_swap(old, remote, expected, new))
            }
            (Self::Uc(pair), Action::Write, local) => hand!(pair, Request::write(local, remote)),
            (Self::Uc(pair), Action::Send, local) => hand!(pair, Request::send(local)),
            (Self::Uc(pair), Action::WriteWithImmediate, local) => {
                hand!(pair, Request::write(local, remote).immediate(0))
            }
            (Self::Ud(pair, peer), Action::Send, local) => {
                hand!(pair, Request::send(local).to(peer))
            }
            (Self::Srd(pair, peer), Action::Send, local) => match place {
                Some(place) => hand!(pair, Request::send(local).to(peer).immediate(place)),
                None => hand!(pair, Request::send(local).to(peer)),
            },
            (Self::Srd(pair, peer), Action::Write, local) => {
                hand!(pair, Request::write(local, remote).to(peer))
            }
            (Self::Srd(pair, peer), Action::WriteWithImmediate, local) => {
                hand!(pair, Request::write(local, remote).to(peer).immediate(0))
            }
            (Self::Srd(pair, peer), Action::Read, Local::Registered(into)) => {
                hand!(pair, Request::read(into, remote).to(peer))
            }
            _ => bail!("this type of queue pair cannot carry {action:?}"),
        }?;
        Ok(())
    }};
}

impl Pair {
    #[inline(always)]
    pub fn post(&mut self, local: Local<'_>, order: Order) -> Result<()> {
        with_request!(self.post([local, order]))
    }

    /// Whether it is on the embedded device's UDP link, which copies a long payload unless it is private.
    pub fn gathers_private_memory(&self) -> bool {
        match self {
            Self::Rc(pair) => pair.link_name() == Some("udp"),
            Self::Uc(pair) => pair.link_name() == Some("udp"),
            Self::Ud(..) | Self::Srd(..) => false,
        }
    }

    pub fn prepare(
        &mut self,
        list: &mut PreparedList,
        local: Local<'_>,
        order: Order,
    ) -> Result<()> {
        with_request!(self.prepare(list, [local, order]))
    }

    #[inline]
    pub fn post_receives(&mut self, list: &mut Vec<(Memory, u64)>) -> Result<()> {
        match self {
            Self::Rc(pair) => pair.post_receives(list),
            Self::Uc(pair) => pair.post_receives(list),
            Self::Ud(pair, _) => pair.post_receives(list),
            Self::Srd(pair, _) => pair.post_receives(list),
        }?;
        Ok(())
    }
}
