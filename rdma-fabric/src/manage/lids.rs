//! LID assignment. A port keeps the LIDs that it has, unless another port has a better claim. A port
//! without any gets those that it had last, or else the lowest that is free.

use std::cmp::Reverse;
use std::collections::{HashMap, HashSet};
use std::ops::Range;

use super::routing::entry;
use super::survey::{LAST_LID, Survey};
use crate::fabric::routes::forwarding::NO_PORT;
use crate::{End, Port, Topology};

/// A port's LIDs: 2^`lmc` of them, from `first`.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Lease {
    first: u16,
    lmc: u8,
}

impl Lease {
    fn of(port: &Port) -> Option<Self> {
        Some(Self { first: port.lid?, lmc: port.lmc })
    }

    fn single(lid: u16) -> Self {
        Self { first: lid, lmc: 0 }
    }

    fn lids(self) -> Range<usize> {
        usize::from(self.first)..usize::from(self.first) + (1 << self.lmc)
    }
}

/// The LIDs that are given out in one sweep.
struct Round {
    /// An entry for each LID that all switches can route.
    taken: Vec<bool>,
    leases: HashMap<End, Lease>,
}

impl Round {
    fn new(capacity: u16) -> Self {
        Self { taken: vec![false; capacity.into()], leases: HashMap::new() }
    }

    fn is_free(&self, lease: Lease) -> bool {
        let is_valid = lease.first != 0 && lease.first.trailing_zeros() >= lease.lmc.into();
        is_valid && self.taken.get(lease.lids()).is_some_and(|taken| !taken.contains(&true))
    }

    /// Gives a port these LIDs, if it has none yet and they are free.
    fn offer(&mut self, end: End, lease: Option<Lease>) {
        if let Some(lease) = lease.filter(|&it| !self.leases.contains_key(&end) && self.is_free(it))
        {
            self.taken[lease.lids()].fill(true);
            self.leases.insert(end, lease);
        }
    }
}

/// The LIDs that each port had last, also of ports that are away. No two leases overlap.
#[derive(Default)]
pub struct Lids(HashMap<End, Lease>);

impl Lids {
    /// Notes the LIDs that another master has given out. A LID that two ports have shows no owner.
    pub fn observe(&mut self, topology: &Topology) {
        let leases =
            || topology.end_ports().filter_map(|(end, port)| Some((end, Lease::of(port)?)));
        let mut claims = HashMap::<usize, usize>::new();
        leases()
            .flat_map(|(_, lease)| lease.lids())
            .for_each(|lid| *claims.entry(lid).or_default() += 1);
        let mut round = Round::new(LAST_LID + 1);
        for (end, lease) in leases().filter(|(_, lease)| lease.lids().all(|lid| claims[&lid] == 1))
        {
            round.offer(end, Some(lease));
        }
        self.remember(round);
    }

    /// Gives the end ports of `planned` their LIDs. A port has none only if all are taken.
    pub fn assign(&mut self, survey: &Survey, planned: &mut Topology) {
        let switches = planned.switches().iter().filter_map(|it| survey.switches.get(&it.guid));
        let capacity =
            switches.map(|switch| switch.info.linear_capacity).fold(LAST_LID + 1, u16::min);
        let mut round = Round::new(capacity);
        let mut ports =
            Vec::from_iter(planned.end_ports().map(|(end, port)| (end, Lease::of(port))));
        ports.sort_by_cached_key(|&(end, lease)| {
            (Reverse(self.claim(survey, end, lease)), end != survey.local)
        });

        // In turn: what a port has, only the first LID of that, and what it had before.
        ports.iter().for_each(|&(end, lease)| round.offer(end, lease));
        ports
            .iter()
            .for_each(|&(end, lease)| round.offer(end, lease.map(|it| Lease::single(it.first))));
        ports.iter().for_each(|&(end, _)| round.offer(end, self.0.get(&end).copied()));

        // A port that is away or silent may still own a LID that is leased, or that a switch routes.
        let leased: HashSet<_> = self.0.values().flat_map(|lease| lease.lids()).collect();
        let is_unused = |&lid: &u16| {
            !leased.contains(&lid.into())
                && survey.switches.values().all(|switch| entry(&switch.table, lid) == NO_PORT)
        };
        let mut new = (1..capacity).filter(is_unused).chain(1..capacity).map(Lease::single);
        for &(end, _) in &ports {
            if !round.leases.contains_key(&end) {
                round.offer(end, new.find(|&lease| round.is_free(lease)));
            }
            let (port, lease) = (planned.port_mut(end), round.leases.get(&end));
            (port.lid, port.lmc) = (lease.map(|it| it.first), lease.map_or(0, |it| it.lmc));
        }
        self.remember(round);
    }

    /// Decides between ports with the same LID: it stays with the one that was given it, or else the
    /// one to which the last switch delivers it, or else one that is Active.
    fn claim(&self, survey: &Survey, end: End, lease: Option<Lease>) -> Option<[bool; 3]> {
        let is_delivered = survey.delivers(end, lease?.first);
        Some([self.0.get(&end) == lease.as_ref(), is_delivered, survey.topology[end].is_active()])
    }

    /// An old lease stands unless its LIDs have just gone to some port.
    fn remember(&mut self, round: Round) {
        self.0.retain(|_, lease| round.is_free(*lease));
        self.0.extend(round.leases);
    }
}
