//! The data that a topology is made of: nodes, their ports, and GUIDs. The serde attributes here
//! define the JSON snapshot format.

use std::collections::{BTreeMap, HashMap};
use std::fmt;
use std::ops::RangeInclusive;
use std::str::FromStr;

use rdma::{Error, ErrorKind, PhysicalState, PortState};
use rdma_wire::mad::smp::{NodeInfo, PortInfo, Route};
use serde::{Deserialize, Serialize};

use super::link::{LinkMasks, Rate, optional_name};

/// The globally unique identifier of a node or port. As text it is `0x` and 16 hexadecimal digits.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Guid(pub u64);

impl fmt::Display for Guid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:#018x}", self.0)
    }
}

impl fmt::Debug for Guid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl FromStr for Guid {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        text.strip_prefix("0x").and_then(Self::from_digits).ok_or_else(|| {
            let message = format!(
                "{} is not a GUID, which is 0x and hexadecimal digits",
                crate::text::quoted(text)
            );
            Error::new(ErrorKind::InvalidInput, message)
        })
    }
}

impl Guid {
    /// Parses bare hexadecimal digits, with no `0x` and no sign.
    pub(crate) fn from_digits(digits: &str) -> Option<Self> {
        u64::from_str_radix(digits, 16).ok().filter(|_| !digits.starts_with('+')).map(Self)
    }
}

impl Serialize for Guid {
    fn serialize<S: serde::Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        to.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for Guid {
    fn deserialize<D: serde::Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        String::deserialize(from)?.parse().map_err(serde::de::Error::custom)
    }
}

/// Identifies one port of one node, such as an end of a cable.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub struct End {
    /// The node.
    pub node: Guid,
    /// The port's number. Port 0 of a switch is the switch itself.
    pub port: u8,
}

/// What a node does.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum NodeKind {
    /// It forwards by LID, within the subnet.
    Switch,
    /// It forwards by GID, to other subnets.
    Router,
    /// A channel adapter, which connects a host.
    Adapter,
}

impl NodeKind {
    fn name(self) -> &'static str {
        match self {
            Self::Switch => "switch",
            Self::Router => "router",
            Self::Adapter => "adapter",
        }
    }
}

impl fmt::Display for NodeKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// A switch, router or adapter. It displays as its name, followed by its GUID if another node has
/// the same name.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
#[doc(alias = "ibnd_node_t")]
pub struct Node {
    /// Its GUID.
    pub guid: Guid,
    /// What it does.
    pub kind: NodeKind,
    /// Its node description, with `?` for each control character.
    pub name: String,
    /// How many physical ports it has.
    pub port_count: u8,
    /// The ports that anything is known about, sorted by number. An adapter lists only its ports on
    /// this subnet.
    pub ports: Vec<Port>,
    /// Whether its device ID is an aggregation node's. Some reports give only the name.
    #[serde(default, rename = "aggregation", skip_serializing_if = "std::ops::Not::not")]
    pub(crate) aggregates: bool,
    /// Set by `Topology::new`.
    #[serde(skip)]
    pub(crate) has_unique_name: bool,
    /// The NodeDescription as a walk read it.
    #[serde(skip)]
    pub(crate) description: Option<[u8; 64]>,
}

impl Node {
    pub(crate) fn new(guid: Guid, kind: NodeKind, port_count: u8) -> Self {
        Self {
            guid,
            kind,
            name: String::new(),
            port_count,
            ports: Vec::new(),
            aggregates: false,
            has_unique_name: false,
            description: None,
        }
    }

    /// Whether this is the part of a switch that performs SHARP's in-network reductions. It appears
    /// as an adapter on an internal port of the switch, but is not a host.
    pub fn is_aggregation_node(&self) -> bool {
        self.kind == NodeKind::Adapter
            && (self.aggregates || self.name.ends_with("Aggregation Node"))
    }

    /// The node's kind for messages, with an aggregation node told apart from an adapter.
    pub(crate) fn role(&self) -> &'static str {
        if self.is_aggregation_node() { "aggregation node" } else { self.kind.name() }
    }

    /// Whether paths start and end here: an adapter other than an aggregation node, or a router.
    pub(crate) fn is_host(&self) -> bool {
        !self.is_switch() && !self.is_aggregation_node()
    }

    /// Notes whether NodeInfo's device ID is that of an aggregation node.
    pub(crate) fn set_device_id(&mut self, id: Option<u16>) {
        const AGGREGATION_NODE: u16 = 0xcf09;
        self.aggregates = id == Some(AGGREGATION_NODE);
    }

    /// Replaces node GUIDs by the map `renamed`, in cable ends too, and merges the nodes that then
    /// share a GUID.
    pub(crate) fn regroup(nodes: Vec<Self>, renamed: &HashMap<Guid, Guid>) -> Vec<Self> {
        let rename = |guid: &mut Guid| *guid = renamed.get(guid).copied().unwrap_or(*guid);
        let mut merged = BTreeMap::<Guid, Self>::new();
        for mut node in nodes {
            rename(&mut node.guid);
            let (ports, port_count) = (std::mem::take(&mut node.ports), node.port_count);
            let node = merged.entry(node.guid).or_insert(node);
            node.port_count = node.port_count.max(port_count);
            for mut port in ports {
                port.peer.iter_mut().for_each(|peer| rename(&mut peer.node));
                let number = port.number;
                *node.port_mut(number) = port;
            }
        }
        merged.into_values().collect()
    }

    /// The port of this number.
    pub fn port(&self, number: u8) -> Option<&Port> {
        self.position(number).ok().map(|index| &self.ports[index])
    }

    /// The port of this number, which is added if it is new.
    pub(crate) fn port_mut(&mut self, number: u8) -> &mut Port {
        let index = self.position(number).unwrap_or_else(|index| {
            self.ports.insert(index, Port { number, ..Port::default() });
            index
        });
        &mut self.ports[index]
    }

    fn position(&self, number: u8) -> Result<usize, usize> {
        self.ports.binary_search_by_key(&number, |port| port.number)
    }

    pub(crate) fn is_switch(&self) -> bool {
        self.kind == NodeKind::Switch
    }

    pub(crate) fn end(&self, port: u8) -> End {
        End { node: self.guid, port }
    }

    /// The port that has the GUID and LID for port `number`, and answers queries about it: port 0
    /// on a switch, and otherwise that port itself.
    pub(crate) fn end_port(&self, number: u8) -> End {
        self.end(if self.is_switch() { 0 } else { number })
    }

    /// What is known of the [`end_port`](Self::end_port).
    pub(crate) fn addressed_port(&self, number: u8) -> Option<&Port> {
        self.port(self.end_port(number).port)
    }
}

impl fmt::Display for Node {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.name.as_str() {
            "" => self.guid.fmt(f),
            name if self.has_unique_name => f.write_str(name),
            name => write!(f, "{name} ({})", self.guid),
        }
    }
}

/// A port of a node. A field is `None` if it is unknown, or does not apply.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[non_exhaustive]
#[doc(alias = "ibnd_port_t")]
pub struct Port {
    /// Its number.
    pub number: u8,
    /// Its GUID. A switch has one on port 0.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub guid: Option<Guid>,
    /// Its first LID. A switch has one on port 0.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub lid: Option<u16>,
    /// The LID mask control: the port has 2^`lmc` consecutive LIDs.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub lmc: u8,
    /// Its logical state.
    #[serde(default, with = "optional_name", skip_serializing_if = "Option::is_none")]
    pub state: Option<PortState>,
    /// Its physical state.
    #[serde(default, with = "optional_name", skip_serializing_if = "Option::is_none")]
    pub physical_state: Option<PhysicalState>,
    /// The width and speed of its link.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rate: Option<Rate>,
    /// The other end of its cable.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub peer: Option<End>,
    #[serde(skip)]
    pub(crate) live: LiveInfo,
}

/// What a walk learns of a port, and a snapshot leaves out.
#[derive(Clone, Debug, Default)]
pub(crate) struct LiveInfo {
    /// The directed route from the local port. Only ports with a GUID have one.
    pub route: Option<Route>,
    /// What the node says through this port. It comes with the route.
    pub node_info: Option<NodeInfo>,
    pub info: Option<PortInfo>,
    /// The widths and speeds that the port supports.
    pub supported: LinkMasks,
    /// The widths and speeds that the port is configured to use.
    pub enabled: LinkMasks,
}

fn is_zero(value: &u8) -> bool {
    *value == 0
}

impl Port {
    /// `lid`, if it is a unicast LID. Until a subnet manager has configured them, ports report 0 or
    /// 65535.
    pub(crate) fn assigned(lid: u16) -> Option<u16> {
        (1..0xc000).contains(&lid).then_some(lid)
    }

    /// All LIDs of the port, by its LMC.
    pub(crate) fn lids(&self) -> Option<RangeInclusive<u16>> {
        self.lid.map(|first| first..=first.saturating_add((1 << self.lmc) - 1))
    }

    pub(crate) fn is_active(&self) -> bool {
        matches!(self.state, Some(PortState::Active | PortState::ActiveDefer))
    }
}
