//! Which end ports can be reached from one of them. Only switches pass packets on.

use std::collections::HashSet;

use crate::{End, Topology};

/// The length of the longest directed route.
const MAX_HOPS: usize = 63;

/// The end ports within a directed route's length of `start`. `cross` gives the far end of each link
/// that counts.
pub fn reach(topology: &Topology, start: End, cross: impl Fn(End) -> Option<End>) -> HashSet<End> {
    let end_port = |end: End| topology[end.node].end_port(end.port);
    let exits = |at: End| {
        let node = &topology[at.node];
        node.ports.iter().map(|port| node.end(port.number)).filter(move |&it| end_port(it) == at)
    };
    let (mut reached, mut ring) = (HashSet::from([start]), vec![start]);
    for _ in 0..MAX_HOPS {
        let next = ring.into_iter().flat_map(exits).filter_map(&cross).map(end_port);
        ring = next.filter(|&end| reached.insert(end)).collect();
    }
    reached
}

/// The part of the subnet in service that `start` is cabled to. Another part that has just been joined
/// to it lies behind a link in Init.
pub fn in_service(topology: &Topology, start: End) -> HashSet<End> {
    reach(topology, start, |end| {
        topology[end].peer.filter(|_| end == start || topology[end].is_active())
    })
}
