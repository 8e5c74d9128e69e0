//! What becomes of a packet that a node sends out of a port.

use rdma::PhysicalState;

use super::REROUTE;
use crate::{End, Finding, FindingKind, Topology};

/// In a forwarding table: drop the packet.
pub const NO_PORT: u8 = 255;

#[derive(Clone, Copy)]
pub enum Next {
    /// It enters a switch by this port.
    Switch(End),
    /// It ends at this port of an adapter or router, or at the switch's own port 0.
    Port(End),
    Lost(Loss),
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Loss {
    NoEntry,
    NoLink,
    Inactive,
    /// The link is up, and the walk could not see its far end.
    Unseen,
    WrongPort,
}

pub fn next(topology: &Topology, from: End) -> Next {
    let Some(port) = topology.port(from) else {
        let exists = from.port <= topology[from.node].port_count && from.port != NO_PORT;
        return Next::Lost(if exists { Loss::Unseen } else { Loss::NoEntry });
    };
    match port.peer {
        _ if from.port == 0 => Next::Port(from),
        None if port.physical_state == Some(PhysicalState::LinkUp) => Next::Lost(Loss::Unseen),
        None => Next::Lost(Loss::NoLink),
        Some(_) if port.state.is_some() && !port.is_active() => Next::Lost(Loss::Inactive),
        Some(peer) if topology[peer.node].is_switch() => Next::Switch(peer),
        Some(peer) => Next::Port(peer),
    }
}

impl Next {
    pub fn towards(self, destination: End) -> Self {
        match self {
            Self::Port(end) if end != destination => Self::Lost(Loss::WrongPort),
            other => other,
        }
    }
}

impl Loss {
    /// `packets` says which are lost as they leave by `from`.
    pub fn finding(self, topology: &Topology, from: End, packets: &str) -> Finding {
        let (node, port) = (&topology[from.node], from.port);
        let sends = format!("{node} sends {packets} out of port {port}");
        let (message, advice) = match self {
            Self::NoEntry => {
                let message = format!("{node} has no route for {packets}");
                return Finding::critical(FindingKind::DeadEnd, message, REROUTE).at([node.end(0)]);
            }
            Self::Unseen => {
                let message = format!("{sends}, behind which nothing answers");
                let advice = "They may well arrive. Check the node behind that port.";
                return Finding::warning(FindingKind::Unanswered, message, advice).at([from]);
            }
            Self::NoLink => (
                format!("{sends}, which has no link"),
                "Check that cable, and why the subnet manager has not routed around it.",
            ),
            Self::Inactive => (format!("{sends}, which is not active"), REROUTE),
            Self::WrongPort => {
                let receiver = topology.both_ends(from).last().unwrap_or(from);
                (
                    format!("{sends} to the wrong receiver, {}", topology.name_port(receiver)),
                    REROUTE,
                )
            }
        };
        Finding::critical(FindingKind::DeadEnd, message, advice).at(topology.both_ends(from))
    }
}
