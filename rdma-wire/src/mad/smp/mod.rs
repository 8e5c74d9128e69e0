//! Subnet management packets (SMPs). Requests travel by directed route, and so need no LIDs.
//!
//! The packet is that of Linux's `include/rdma/ib_smi.h`. `attributes` has what it can carry.
//!
//! ```
//! use rdma_wire::mad::smp::{self, PortInfo, Route};
//!
//! let neighbour = Route::LOCAL.then(1).unwrap();
//! let request = smp::get::<PortInfo>(&neighbour, 7, 0);
//! assert_eq!(request[128..131], [0, 1, 0]);
//! ```

mod attributes;

use std::fmt;

pub use attributes::*;

use super::layout::{Field, Span, bytes};
use super::{Attribute, HEADER_SIZE, Header, Mad, attribute, method};

/// The management class of packets that travel by directed route.
pub const CLASS: u8 = 0x81;
/// The management class of packets that are routed by LID, such as traps.
pub const LID_ROUTED_CLASS: u8 = 0x01;
/// The version of both classes.
pub const CLASS_VERSION: u8 = 1;
/// The LID that any port accepts.
pub const PERMISSIVE_LID: u16 = 0xffff;

const METHOD: usize = 3;
const MANAGEMENT_KEY: Span = bytes(24, 8);

/// The port by which a packet leaves each node on its way. It shows as `0,1,7`, as in `smpquery -D`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Route {
    hops: u8,
    ports: [u8; 63],
}

impl Route {
    /// The route to the sender's own node.
    pub const LOCAL: Self = Self { hops: 0, ports: [0; 63] };

    /// This route and one more hop, unless it has the most already, which is 63.
    pub fn then(mut self, port: u8) -> Option<Self> {
        *self.ports.get_mut(usize::from(self.hops))? = port;
        self.hops += 1;
        Some(self)
    }

    /// The route that a packet names, unless it claims over 63 hops.
    pub fn of(mad: &Mad) -> Option<Self> {
        mad[129..].iter().take(mad[7].into()).try_fold(Self::LOCAL, |route, &port| route.then(port))
    }

    /// The port by which the packet leaves each node.
    pub fn ports(&self) -> &[u8] {
        &self.ports[..self.hops.into()]
    }
}

impl fmt::Display for Route {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("0")?;
        self.ports().iter().try_for_each(|port| write!(f, ",{port}"))
    }
}

impl fmt::Debug for Route {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Route({self})")
    }
}

/// A request for an attribute of the node at the end of `route`. The M_Key is 0 on most subnets.
pub fn get<A: Attribute>(route: &Route, modifier: u32, management_key: u64) -> Mad {
    let header = attribute::get(CLASS, CLASS_VERSION, A::ID);
    let mut mad = Header { class_specific: route.hops.into(), modifier, ..header }.emit();
    management_key.write(&mut mad, MANAGEMENT_KEY);
    PERMISSIVE_LID.write(&mut mad, bytes(32, 2));
    PERMISSIVE_LID.write(&mut mad, bytes(34, 2));
    route.ports.write(&mut mad, bytes(129, 63));
    mad
}

/// A request that writes an attribute of the node at the end of `route`.
pub fn set<A: Attribute>(route: &Route, modifier: u32, management_key: u64, value: &A) -> Mad {
    let mut mad = get::<A>(route, modifier, management_key);
    mad[METHOD] = method::SET;
    value.put(&mut mad);
    mad
}

/// A trap, which is routed by LID.
pub fn trap(notice: &Notice) -> Mad {
    let header = attribute::get(LID_ROUTED_CLASS, CLASS_VERSION, Notice::ID);
    let mut mad = Header { method: method::TRAP, ..header }.emit();
    notice.put(&mut mad);
    mad
}

/// The response to a request of either class. It keeps the request's route, which leads it back,
/// and its data, which [`Attribute::put`] replaces.
pub fn response(request: &Mad, status: u16) -> Mad {
    const RETURNING: u16 = 0x8000;
    let header = Header::of(request);
    let status = if header.class == CLASS { status | RETURNING } else { status };
    let mut mad = Header { method: method::response_to(header.method), status, ..header }.emit();
    mad[HEADER_SIZE..].copy_from_slice(&request[HEADER_SIZE..]);
    mad
}

/// The response to a trap, which stops its sender from repeating it.
pub fn trap_repress(trap: &Mad, management_key: u64) -> Mad {
    let mut mad = response(trap, 0);
    mad[MANAGEMENT_KEY.range()].copy_from_slice(&management_key.to_be_bytes());
    mad
}

/// The M_Key that a packet carries.
pub fn management_key(mad: &Mad) -> u64 {
    u64::read(mad, MANAGEMENT_KEY)
}
