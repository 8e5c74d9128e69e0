//! LID assignment. A port keeps the LIDs that it has, unless another port has a better claim. A port
//! without any gets those that it had last, or else the lowest that is free.

use std::cmp::Reverse;
use std::collections::{HashMap, HashSet};
use std::ops::Range;

use super::routing::entry;
use super::survey::{LAST_LID, Survey};
use crate::fabric::routes::forwarding::NO_PORT;
use crate::{End, Topology};

/// A port's LIDs: 2^`lmc` of them, from `first`.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Lease {
    first: u16,
    lmc: u8,
}

impl Lease {
    fn lids(self) -> Range<usize> {
        usize::from(self.first)..usize::from(self.first) + (1 << self.lmc)
    }
}

/// Which LIDs have been given out in one sweep. It has an entry for each that all switches can route.
struct Pool(Vec<bool>);

impl Pool {
    fn is_free(&self, lease: Lease) -> bool {
        let is_valid = lease.first != 0 && lease.first.trailing_zeros() >= lease.lmc.into();
        is_valid && self.0.get(lease.lids()).is_some_and(|taken| !taken.contains(&true))
    }

    fn take(&mut self, lease: Lease) -> bool {
        let is_free = self.is_free(lease);
        if is_free {
            self.0[lease.lids()].fill(true);
        }
        is_free
    }
}

/// The LIDs that each port had last, also of ports that are away. No two leases overlap.
#[derive(Default)]
pub struct Lids(HashMap<End, Lease>);

impl Lids {
    /// Gives the end ports of `planned` their LIDs. A port has none only if all are taken.
    pub fn assign(&mut self, survey: &Survey, planned: &mut Topology) {
        let switches = planned.switches().iter().filter_map(|it| survey.switches.get(&it.guid));
        let capacity =
            switches.map(|switch| switch.info.linear_capacity).fold(LAST_LID + 1, u16::min);
        let mut pool = Pool(vec![false; capacity.into()]);
        let mut leases = HashMap::new();

        let mut ports = Vec::from_iter(planned.end_ports().map(|(end, _)| end));
        ports.sort_by_key(|&end| end != survey.local);
        let present =
            |&end: &End| Some((end, Lease { first: planned[end].lid?, lmc: planned[end].lmc }));
        let mut claims = Vec::from_iter(ports.iter().filter_map(present));
        claims.sort_by_cached_key(|&(end, lease)| Reverse(self.strength(survey, end, lease)));
        let first_only = claims.iter().map(|&(end, lease)| (end, Lease { lmc: 0, ..lease }));
        let earlier = ports.iter().filter_map(|&end| Some((end, *self.0.get(&end)?)));
        for (end, lease) in claims.iter().copied().chain(first_only).chain(earlier) {
            if !leases.contains_key(&end) && pool.take(lease) {
                leases.insert(end, lease);
            }
        }

        // A port that is away or silent may still own a LID that is leased, or that a switch routes.
        let leased: HashSet<_> = self.0.values().flat_map(|lease| lease.lids()).collect();
        let is_unused = |&lid: &u16| {
            !leased.contains(&lid.into())
                && survey.switches.values().all(|switch| entry(&switch.table, lid) == NO_PORT)
        };
        let mut offers = (1..capacity).filter(is_unused).chain(1..capacity);
        for &end in &ports {
            if !leases.contains_key(&end) {
                let mut offers = offers.by_ref().map(|first| Lease { first, lmc: 0 });
                leases.extend(offers.find(|&lease| pool.take(lease)).map(|lease| (end, lease)));
            }
            let (port, lease) = (planned.port_mut(end), leases.get(&end));
            (port.lid, port.lmc) = (lease.map(|it| it.first), lease.map_or(0, |it| it.lmc));
        }
        self.0.retain(|_, lease| pool.is_free(*lease));
        self.0.extend(leases);
    }

    /// Decides between ports with the same LID: it stays with the one that was given it, or else the
    /// one to which the last switch delivers it, or else one that is Active.
    fn strength(&self, survey: &Survey, end: End, lease: Lease) -> (bool, bool, bool) {
        let port = &survey.topology[end];
        let last_hop = if end.port == 0 { Some(end) } else { port.peer };
        let is_delivered =
            last_hop.is_some_and(|it| entry(survey.table(it.node), lease.first) == it.port);
        (self.0.get(&end) == Some(&lease), is_delivered, port.is_active())
    }
}
