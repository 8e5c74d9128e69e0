//! The output ports of all switches, and which of them need credits from which.

use super::forwarding::{Next, next};
use crate::{End, Topology};

/// An output port of a switch.
pub struct Channel {
    pub from: End,
    pub next: Next,
    /// The position of the switch that it leads to, if it does.
    pub next_switch: usize,
    pub paths: u64,
    /// A bit for each port of the next switch by which some path goes on.
    pub onward: [u64; 4],
}

pub struct Channels {
    /// For each switch, those of its ports, and last one for every number that is no port.
    pub of_switch: Vec<Vec<Channel>>,
}

impl Channel {
    fn onward_port(&self, least: usize) -> Option<usize> {
        (least..256).find(|port| self.onward[port / 64] >> (port % 64) & 1 == 1)
    }
}

impl Channels {
    pub fn new(topology: &Topology) -> Self {
        let channel = |from| {
            let next = next(topology, from);
            let next_switch =
                if let Next::Switch(to) = next { topology.position(to.node) } else { 0 };
            Channel { from, next, next_switch, paths: 0, onward: [0; 4] }
        };
        let of_switch = topology.switches().iter().map(|switch| {
            (0..=switch.port_count.saturating_add(1))
                .map(|port| channel(switch.end(port)))
                .collect()
        });
        Self { of_switch: of_switch.collect() }
    }

    pub fn get(&mut self, switch: usize, port: u8) -> &mut Channel {
        let channels = &mut self.of_switch[switch];
        let index = usize::from(port).min(channels.len() - 1);
        &mut channels[index]
    }

    /// Ports of which each needs the next to drain, and the last the first.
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
            // A channel, and the first onward port that is still to be tried.
            let mut stack = vec![(switch, port, 0)];
            while let Some((switch, port, least)) = stack.pop() {
                let channel = &self.of_switch[switch][port];
                let Some(onward) = channel.onward_port(least) else {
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
