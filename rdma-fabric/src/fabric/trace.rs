//! The way from one port to another.

use std::collections::HashSet;

use rdma::mad::PathRecord;
use rdma::{Error, ErrorKind, Gid, Result};
use rdma_wire::mad::Attribute;
use rdma_wire::mad::smp::{ForwardingBlock, SlToVlTable, SwitchInfo};
use serde::Serialize;

use super::routes::forwarding::{NO_PORT, Next, next};
use super::{Fabric, unanswered};
use crate::{End, Finding, FindingKind, NodeKind, Rate};

/// One cable on the way.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Hop {
    /// The port that sends.
    pub from: End,
    /// The port that receives.
    pub to: End,
    /// The link's width and speed.
    pub rate: Option<Rate>,
    /// The virtual lane of the service level, if the sender tells.
    pub virtual_lane: Option<u8>,
}

/// The result of [`Fabric::trace`].
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Trace {
    /// Where packets start.
    pub source: End,
    /// The port that they are addressed to.
    pub destination: End,
    /// The LID that they bear.
    pub lid: u16,
    /// Their service level.
    pub service_level: u8,
    /// How far they get.
    pub hops: Vec<Hop>,
    /// The router that takes them over, and forwards them by GID beyond the sight of this subnet.
    pub router: Option<End>,
    /// Why they do not arrive.
    pub findings: Vec<Finding>,
}

impl Fabric {
    /// Follows the forwarding tables from one port to another.
    ///
    /// A port is given by its LID, its GID, its own or its node's GUID, its node's name or the first
    /// word of that, with `:PORT` after a node that has several. For a GID on another subnet, the
    /// subnet administrator names the router. The service level defaults to 0, or to that path's.
    ///
    /// # Errors
    ///
    /// Fails if the text fits no port or several, if the destination has no LID or no router, and
    /// if the service level is above 15.
    pub fn trace(&mut self, from: &str, to: &str, service_level: Option<u8>) -> Result<Trace> {
        if let Some(level @ 16..) = service_level {
            let message = format!("service levels go from 0 to 15, not to {level}");
            return Err(Error::new(ErrorKind::InvalidInput, message));
        }
        let (source, _) = self.topology.locate(from)?;
        let (destination, lid, usual_level) = match self.topology.locate(to) {
            Ok((end, lid)) => (end, lid.ok_or_else(|| self.not_set_up(end))?, 0),
            Err(_) if to.parse::<Gid>().is_ok() => {
                let path = self.path_record(from, to)?;
                let lid = path.destination_lid();
                (self.topology.locate(&lid.to_string())?.0, lid, path.service_level())
            }
            Err(error) => return Err(error),
        };
        let service_level = service_level.unwrap_or(usual_level);
        let (hops, findings) = (Vec::new(), Vec::new());
        let mut trace =
            Trace { source, destination, lid, service_level, hops, router: None, findings };
        let obstacle = self.follow(&mut trace)?;
        let is_router = self.topology[destination.node].kind == NodeKind::Router;
        trace.router = (is_router && obstacle.is_none()).then_some(destination);
        trace.findings.extend(obstacle);
        Ok(trace)
    }

    /// Asks the subnet administrator for the path between two ports, given as for
    /// [`trace`](Self::trace).
    ///
    /// # Errors
    ///
    /// Fails if the text fits no port or several, and as [`rdma::mad::Agent::path_record`] does.
    pub fn path_record(&mut self, from: &str, to: &str) -> Result<PathRecord> {
        let gid = |text: &str| {
            text.parse().or_else(|_| {
                let (end, _) = self.topology.locate(text)?;
                self.topology[end].gid().ok_or_else(|| self.not_set_up(end))
            })
        };
        let patience = self.options.timeout.saturating_mul(u32::from(self.options.retries) + 1);
        let (source, destination) = (gid(from)?, gid(to)?);
        self.agent.path_record(source, destination, patience)
    }

    fn not_set_up(&self, end: End) -> Error {
        let port = self.topology.name_port(end);
        Error::new(
            ErrorKind::NoPath,
            format!("{port} has no address; is a subnet manager running?"),
        )
    }

    /// Adds hops until the packet has arrived, or returns what stops it.
    fn follow(&mut self, trace: &mut Trace) -> Result<Option<Finding>> {
        let (mut at, mut passed) = (trace.source, HashSet::new());
        loop {
            let is_switch = self.topology[at.node].is_switch();
            let output = if is_switch {
                if !passed.insert(at.node) {
                    let message = format!(
                        "packets to LID {} come back to {}",
                        trace.lid, self.topology[at.node]
                    );
                    let ports =
                        trace.hops.iter().map(|hop| hop.from).skip_while(|end| end.node != at.node);
                    return Ok(Some(
                        Finding::critical(
                            FindingKind::RoutingLoop,
                            message,
                            super::routes::REROUTE,
                        )
                        .at(ports),
                    ));
                }
                match self.output_port(at, trace.lid)? {
                    Some(port) => port,
                    None => {
                        return Ok(Some(unanswered(
                            &self.topology,
                            End { port: 0, ..at },
                            "its forwarding table",
                        )));
                    }
                }
            } else if at == trace.destination {
                return Ok(None);
            } else {
                at.port
            };
            let from = End { port: output, ..at };
            let to = match next(&self.topology, from).towards(trace.destination) {
                Next::Port(to) | Next::Switch(to) => to,
                Next::Lost(loss) => {
                    return Ok(Some(loss.finding(
                        &self.topology,
                        from,
                        &format!("packets to LID {}", trace.lid),
                    )));
                }
            };
            if output == 0 {
                return Ok(None);
            }
            let modifier = if is_switch { u32::from(at.port) << 8 | u32::from(output) } else { 0 };
            let virtual_lane =
                self.ask::<SlToVlTable>(at, modifier)?.map(|table| table.lane(trace.service_level));
            trace.findings.extend(
                virtual_lane.and_then(|lane| self.check_lane(from, lane, trace.service_level)),
            );
            trace.hops.push(Hop { from, to, rate: self.topology[from].rate, virtual_lane });
            at = to;
        }
    }

    fn output_port(&mut self, switch: End, lid: u16) -> Result<Option<u8>> {
        Ok(match self.ask::<SwitchInfo>(switch, 0)? {
            None => None,
            Some(info) if lid > info.linear_top => Some(NO_PORT),
            Some(_) => self
                .ask::<ForwardingBlock>(switch, u32::from(lid / 64))?
                .map(|block| block.ports[usize::from(lid % 64)]),
        })
    }

    fn check_lane(&self, from: End, lane: u8, service_level: u8) -> Option<Finding> {
        let code = self.topology[from].live.info.as_ref()?.operational_lanes;
        let lanes = *[1, 2, 4, 8, 15].get(usize::from(code).checked_sub(1)?)?;
        (lane >= lanes).then(|| {
            let message = format!(
                "{}: service level {service_level} maps to virtual lane {lane}, and only those below {lanes} carry data",
                self.topology.name_cable(from)
            );
            let advice = "Use another service level, or check the subnet manager's SL-to-VL settings.";
            Finding::critical(FindingKind::UnusableLane, message, advice).at(self.topology.both_ends(from))
        })
    }

    fn ask<A: Attribute>(&mut self, end: End, modifier: u32) -> Result<Option<A>> {
        let (mut pipeline, topology) = self.pipeline();
        if let Some(route) =
            topology[end.node].addressed_port(end.port).and_then(|it| it.live.route)
        {
            pipeline.ask::<A>(&route, modifier, ());
        }
        Ok(pipeline.next()?.and_then(|((), reply)| reply.read()))
    }
}
