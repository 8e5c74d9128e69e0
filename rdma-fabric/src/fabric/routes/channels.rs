//! The channel dependency graph, for finding credit loops.
//!
//! A channel is an output port of a switch. It depends on each channel by which its packets leave
//! the next switch, because it gets credits only as those drain. A cycle of dependencies can
//! deadlock.

use std::iter::successors;

use super::forwarding::{NextHop, next_hop};
use crate::{End, Topology};

/// An output port of a switch.
pub struct Channel {
    pub from: End,
    pub next: NextHop,
    /// The index of the switch that the port leads to. Meaningful only if `next` is a switch.
    pub next_switch: usize,
    /// How many paths leave by this port for another switch.
    pub paths: u64,
    /// The dependencies: the ports by which some of those paths leave the next switch for a further
    /// one.
    pub onward: PortSet,
}

pub struct Channels {
    /// By switch index and port number. Each switch has a last, extra channel that stands for every
    /// invalid port number.
    pub of_switch: Vec<Vec<Channel>>,
}

/// A set of a switch's ports.
#[derive(Clone, Copy, Default)]
pub struct PortSet([u64; 4]);

impl PortSet {
    /// Returns whether the port is new to the set.
    pub fn insert(&mut self, port: u8) -> bool {
        let is_new = !self.contains(port);
        self.0[usize::from(port / 64)] |= 1 << (port % 64);
        is_new
    }

    pub fn contains(&self, port: u8) -> bool {
        self.0[usize::from(port / 64)] >> (port % 64) & 1 == 1
    }

    /// The lowest port that is at least `least`.
    fn first_from(&self, least: usize) -> Option<usize> {
        (least / 64..self.0.len()).find_map(|word| {
            let bits = self.0[word] & u64::MAX << least.saturating_sub(64 * word);
            (bits != 0).then(|| 64 * word + bits.trailing_zeros() as usize)
        })
    }

    pub fn iter(self) -> impl Iterator<Item = u8> {
        successors(self.first_from(0), move |port| self.first_from(port + 1)).map(|port| port as u8)
    }
}

impl Channels {
    pub fn new(topology: &Topology) -> Self {
        let channel = |from| {
            let next = next_hop(topology, from);
            let next_switch =
                if let NextHop::Switch(to) = next { topology.position(to.node) } else { 0 };
            Channel { from, next, next_switch, paths: 0, onward: PortSet::default() }
        };
        let of_switch = topology.switches().iter().map(|switch| {
            (0..=switch.port_count.saturating_add(1))
                .map(|port| channel(switch.end(port)))
                .collect()
        });
        Self { of_switch: of_switch.collect() }
    }

    /// The channel that a forwarding entry of `port` selects on the switch with this index.
    pub fn get(&mut self, switch: usize, port: u8) -> &mut Channel {
        let channels = &mut self.of_switch[switch];
        let index = usize::from(port).min(channels.len() - 1);
        &mut channels[index]
    }

    /// The ports of one dependency cycle, in order, if there is any. This is a depth-first search
    /// with an explicit stack.
    pub fn credit_loop(&self) -> Option<Vec<End>> {
        #[derive(Clone, Copy, PartialEq)]
        enum Mark {
            New,
            OnStack,
            Cleared,
        }
        let mut marks = Vec::from_iter(self.of_switch.iter().map(|all| vec![Mark::New; all.len()]));
        let all = self.of_switch.iter().enumerate();
        for (switch, port) in
            all.flat_map(|(switch, all)| (0..all.len()).map(move |port| (switch, port)))
        {
            // Each entry is a channel, and the lowest of its onward ports that is still to be
            // tried.
            let mut stack = vec![(switch, port, 0)];
            while let Some((switch, port, least)) = stack.pop() {
                let channel = &self.of_switch[switch][port];
                let Some(onward) = channel.onward.first_from(least) else {
                    marks[switch][port] = Mark::Cleared;
                    continue;
                };
                marks[switch][port] = Mark::OnStack;
                stack.push((switch, port, onward + 1));
                match marks[channel.next_switch][onward] {
                    Mark::New => stack.push((channel.next_switch, onward, 0)),
                    Mark::Cleared => {}
                    Mark::OnStack => {
                        let circle = stack
                            .iter()
                            .skip_while(|it| (it.0, it.1) != (channel.next_switch, onward));
                        return Some(circle.map(|it| self.of_switch[it.0][it.1].from).collect());
                    }
                }
            }
        }
        None
    }
}
