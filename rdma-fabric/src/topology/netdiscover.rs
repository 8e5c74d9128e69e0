//! What `ibnetdiscover` prints, also with `--grouping` and `--full`:
//!
//! ```text
//! switchguid=0x200000(200000)
//! Switch  36 "S-0000000000200000"     # "leaf1" base port 0 lid 2 lmc 0
//! [1]  "H-0000000000100000"[1](100001)     # "node1" lid 1 4xEDR
//!
//! Ca  2 "H-0000000000100000"     # "node1"
//! [1](100001)  "S-0000000000200000"[1]     # lid 1 lmc 0 "leaf1" lid 2 4xEDR
//! ```

use std::str::FromStr;

use super::{End, Guid, MAX_NODES, Node, NodeKind, Port, Rate};
use crate::text::quoted;

/// Lines that tell nothing that is not said again or not kept.
const IGNORED: [&str; 10] = [
    "#",
    "vendid=",
    "devid=",
    "sysimgguid=",
    "switchguid=",
    "caguid=",
    "rtguid=",
    "Chassis ",
    "Non-Chassis Nodes",
    "Hostname:",
];

pub(super) fn parse(text: &str) -> Result<Vec<Node>, String> {
    let mut nodes = Vec::new();
    for (index, line) in text.lines().enumerate() {
        read_line(line.trim(), &mut nodes)
            .map_err(|cause| format!("line {}: {cause}", index + 1))?;
    }
    Ok(nodes)
}

fn read_line(line: &str, nodes: &mut Vec<Node>) -> Result<(), String> {
    if line.is_empty() || IGNORED.iter().any(|start| line.starts_with(start)) {
        return Ok(());
    }
    let (record, comment) = line.split_once('#').unwrap_or((line, ""));
    if line.starts_with('[') {
        let node = nodes.last_mut().ok_or("a port comes before any node")?;
        let port = read_port(record, comment, node.is_switch())?;
        if node.ports.len() > node.port_count.into() {
            return Err(format!("the node has only {} ports", node.port_count));
        }
        node.ports.push(port);
    } else if nodes.len() == MAX_NODES {
        return Err(format!("there are more than {MAX_NODES} nodes"));
    } else {
        nodes.push(read_node(record, comment)?);
    }
    Ok(())
}

fn read_node(record: &str, comment: &str) -> Result<Node, String> {
    let (kind, port_count, identifier) = match Vec::from_iter(record.split_whitespace().take(4))[..]
    {
        ["Switch", count, identifier] => (NodeKind::Switch, count, identifier),
        ["Ca", count, identifier] => (NodeKind::Adapter, count, identifier),
        ["Rt", count, identifier] => (NodeKind::Router, count, identifier),
        _ => {
            return Err(format!(
                "{} is not a line of a topology; save one with `discover --json`, or with \
                 `ibnetdiscover` and no list option",
                quoted(record)
            ));
        }
    };
    let mut node = Node::new(node_guid(identifier)?, kind, number(port_count, "number of ports")?);
    let (_, name, after) = around_name(comment)?;
    node.name = name.into();
    if node.is_switch() {
        let (lid, lmc) = addresses(after)?;
        node.ports.push(Port { guid: Some(node.guid), lid, lmc, ..Port::default() });
    }
    Ok(node)
}

fn read_port(record: &str, comment: &str, on_switch: bool) -> Result<Port, String> {
    let (near, identifier, far) = match Vec::from_iter(record.splitn(4, '"'))[..] {
        [near, identifier, far] => (near, identifier, far),
        _ => return Err("a port needs its peer, such as \"S-0002c9020040b1a8\"[1]".into()),
    };
    let ((own, guid), (port, _)) = (port_and_guid(near)?, port_and_guid(far)?);
    let (before, _, after) = around_name(comment)?;
    let (lid, lmc) = if on_switch { (None, 0) } else { addresses(before)? };
    let peer = Some(End { node: node_guid(identifier)?, port });
    Ok(Port { number: own, guid, lid, lmc, rate: rate(after)?, peer, ..Port::default() })
}

/// Reads `[1]`, `[1](100001)` and `[13][ext 6]`.
fn port_and_guid(text: &str) -> Result<(u8, Option<Guid>), String> {
    let brackets = text.trim().strip_prefix('[').and_then(|rest| rest.split_once(']'));
    let (port, rest) = brackets.ok_or("a port's number belongs in brackets")?;
    let guid = rest.split_once('(').map(|(_, rest)| {
        let guid = rest.split_once(')').and_then(|(digits, _)| Guid::from_digits(digits));
        guid.ok_or("a port's GUID is hexadecimal, and in parentheses")
    });
    Ok((number(port, "port number")?, guid.transpose()?))
}

fn node_guid(identifier: &str) -> Result<Guid, String> {
    let identifier = identifier.trim_matches('"');
    let digits = ["S-", "H-", "R-"].iter().find_map(|kind| identifier.strip_prefix(kind));
    digits.filter(|digits| digits.len() == 16).and_then(Guid::from_digits).ok_or_else(|| {
        let identifier = quoted(identifier);
        format!("{identifier} does not name a node by its GUID, as \"S-0002c9020040b1a8\" does")
    })
}

/// What comes before the quoted name, the name, and what follows. A name may contain quotes.
fn around_name(comment: &str) -> Result<(&str, &str, &str), String> {
    let parts = comment.split_once('"').and_then(|(before, rest)| {
        rest.rsplit_once('"').map(|(name, after)| (before, name, after))
    });
    parts.ok_or("the comment with the quoted name is missing; is the line cut short?".into())
}

fn value_of<T: FromStr>(key: &str, text: &str) -> Result<T, String> {
    let value = text.split_whitespace().skip_while(|word| *word != key).nth(1);
    number(value.ok_or_else(|| format!("the {key} is missing"))?, key)
}

fn addresses(text: &str) -> Result<(Option<u16>, u8), String> {
    Ok((Port::assigned(value_of("lid", text)?), value_of("lmc", text)?))
}

/// Reads `lid 2 4xEDR`. A rate that `ibnetdiscover` itself did not know has question marks.
fn rate(text: &str) -> Result<Option<Rate>, String> {
    let word = text.split_whitespace().nth(2).ok_or("the link's width and speed are missing")?;
    match Rate::parse(word) {
        None if !word.contains('?') => Err(format!("{} is no width and speed", quoted(word))),
        rate => Ok(rate),
    }
}

fn number<T: FromStr>(text: &str, what: &str) -> Result<T, String> {
    text.parse().map_err(|_| format!("{} is not a valid {what}", quoted(text)))
}
