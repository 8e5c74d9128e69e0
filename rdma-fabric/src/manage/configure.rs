//! From the subnet as it is to the subnet as it should be: its working part, LIDs and routes. The
//! audit of `rdma-fabric routes` then checks the result, before anything is written.

use std::collections::BTreeMap;

use rdma::{Error, ErrorKind, Result};

use super::lids::Lids;
use super::reach::reach;
use super::routing::{Router, Table};
use super::subnet::{LINK_LOCAL_PREFIX, Subnet};
use super::survey::Survey;
use super::trunks::Trunks;
use crate::fabric::routes::all_paths::PathCheck;
use crate::fabric::routes::forwarding::NO_PORT;
use crate::text::counted;
use crate::{End, Finding, FindingKind, Routes, Topology};

/// Returns the subnet and its audit. Ports that are left out become findings of the survey.
pub fn configure(
    survey: &mut Survey,
    lids: &mut Lids,
    trunks: &mut Trunks,
) -> Result<(Subnet, Routes)> {
    survey.drop_small_switches();
    trunks.observe(&survey.topology);
    let mut topology = working_part(survey, trunks);
    lids.assign(survey, &mut topology);
    survey.findings.extend(left_out(&survey.topology, &topology));

    let router = Router::new(&topology);
    let present = Vec::from_iter(topology.switches().iter().map(|it| survey.table(it.guid)));
    let tables = router.route(&topology, &present, |end| trunks.is_new(end));
    let routes = audit(&topology, &tables)?;
    Ok((Subnet::new(survey, topology, prefix(&survey.topology), router, tables), routes))
}

/// The nodes that working links join to the local port, with only those links. No port has a state,
/// since all will be Active.
fn working_part(survey: &Survey, trunks: &Trunks) -> Topology {
    let topology = &survey.topology;
    let peer =
        |end| survey.peer(end).filter(|&peer| !trunks.is_stuck(end) && !trunks.is_stuck(peer));
    let reached = reach(topology, survey.local, peer);
    let is_reached = |end: End| reached.contains(&topology[end.node].end_port(end.port));
    let nodes = topology.nodes().iter().filter_map(|node| {
        let mut kept = node.clone();
        kept.ports.retain(|port| is_reached(node.end(port.number)));
        for port in &mut kept.ports {
            port.peer = peer(node.end(port.number)).filter(|&peer| is_reached(peer));
            (port.state, port.physical_state) = (None, None);
        }
        (!kept.ports.is_empty()).then_some(kept)
    });
    Topology::new(nodes.collect())
}

/// A finding for the end ports that have no working link to the rest, and one for those without a LID.
fn left_out(found: &Topology, planned: &Topology) -> Vec<Finding> {
    let cabled = found.end_ports().map(|(end, _)| end).filter(|&end| found.has_link(end));
    let cut_off = cabled.filter(|&end| planned.port(end).is_none());
    let no_lid = planned.end_ports().filter(|(_, port)| port.lid.is_none()).map(|(end, _)| end);
    let finding = |ports: Vec<End>, why: &str, advice| {
        let (count, example) = (counted(ports.len(), "port"), found.name_port(*ports.first()?));
        let message = format!("{count} cannot be configured, such as {example}: {why}");
        let finding = Finding::critical(FindingKind::LeftOut, message, advice);
        Some(finding.counting(ports.len() as u64).at(ports))
    };
    let findings = [
        finding(
            cut_off.collect(),
            "no working path of up to 63 hops leads there",
            "Check the links and switches on the way.",
        ),
        finding(
            no_lid.collect(),
            "no LID is free",
            "Replace the switch with the smallest forwarding table.",
        ),
    ];
    findings.into_iter().flatten().collect()
}

/// The subnet prefix that most ports in service have, since a new one would change their GIDs.
fn prefix(topology: &Topology) -> u64 {
    let mut counts = BTreeMap::<u64, usize>::new();
    for (_, port) in topology.end_ports().filter(|(_, port)| port.is_active() && port.lid.is_some())
    {
        let prefix = port.live.info.as_ref().map_or(0, |info| info.subnet_prefix);
        *counts.entry(prefix).or_default() += 1;
    }
    counts.remove(&0);
    counts.into_iter().max_by_key(|&(_, count)| count).map_or(LINK_LOCAL_PREFIX, |it| it.0)
}

/// Fails unless every path arrives, and there is no credit loop.
fn audit(topology: &Topology, tables: &[Table]) -> Result<Routes> {
    let block =
        |part: &[u8]| Some(std::array::from_fn(|at| part.get(at).copied().unwrap_or(NO_PORT)));
    let blocks = Vec::from_iter(tables.iter().map(|table| table.chunks(64).map(block).collect()));
    let routes = PathCheck::run(topology, &blocks);
    match routes.findings.first() {
        None => Ok(routes),
        Some(Finding { message, .. }) => {
            let message = format!("the planned routes fail their audit, which is a bug: {message}");
            Err(Error::new(ErrorKind::Other, message))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_audit_refuses_tables_that_lose_packets() {
        let saved = Topology::parse(include_str!("../../tests/data/tree.ibnetdiscover")).unwrap();
        let mut survey = Survey::of_snapshot(saved).unwrap();
        let (mut subnet, routes) =
            configure(&mut survey, &mut Lids::default(), &mut Trunks::default()).unwrap();
        assert!(routes.paths > 0 && routes.arriving == routes.paths);

        subnet.tables[0].fill(NO_PORT);
        let refusal = audit(&subnet.topology, &subnet.tables).unwrap_err().to_string();
        assert!(refusal.contains("has no route"), "{refusal}");
    }
}
