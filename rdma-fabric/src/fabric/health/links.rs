//! The health checks that need only what the walk recorded: port states, link widths and speeds,
//! and duplicate LIDs.

use rdma::PhysicalState;

use super::Checks;
use crate::FindingKind::*;
use crate::text::counted;
use crate::{End, Finding, Port, Rate, Topology};

pub const ADVICE_CHECK_CABLE: &str =
    "Check the cable, and that the other end is powered and enabled.";

pub fn check(topology: &Topology, local_port: End, checks: &Checks) -> Vec<Finding> {
    let ports = topology.ports().filter(|(end, _)| end.port != 0);
    let mut findings: Vec<_> = ports
        .filter_map(|(end, port)| check_state(topology, end, port, end == local_port, checks))
        .collect();
    findings.extend(inactive(topology));
    findings.extend(topology.cables().flat_map(|(near, far)| check_rate(topology, near, far)));
    findings.extend(duplicate_lids(topology).into_iter().map(|(lid, first, second)| {
        let (one, other) = (topology.name_cable(first), topology.name_cable(second));
        let advice = "Look for a second master or a stale guid2lid file, then have the subnet manager sweep.";
        Finding::critical(DuplicateLid, format!("LID {lid} belongs to both {one} and {other}"), advice).at([first, second])
    }));
    findings
}

/// A finding for a port that is stuck in training, or has no link although it should.
fn check_state(
    topology: &Topology,
    end: End,
    port: &Port,
    is_local: bool,
    checks: &Checks,
) -> Option<Finding> {
    let state = port.physical_state?;
    let message = || format!("{} has no link; its state is {state}", topology.name_cable(end));
    let finding = match state {
        PhysicalState::LinkUp => return None,
        PhysicalState::Training | PhysicalState::ErrorRecovery | PhysicalState::PhyTest => {
            let advice = "If it stays so, reseat or replace the cable, and check that both ends have a speed in common.";
            Finding::critical(PortTraining, message(), advice)
        }
        _ if is_local || checks.fully_cabled => {
            Finding::critical(PortDown, message(), ADVICE_CHECK_CABLE)
        }
        _ => return None,
    };
    Some(finding.at(topology.both_ends(end)))
}

/// A finding for each link that is up but not Active. If no link is Active, a single finding blames
/// the missing subnet manager.
fn inactive(topology: &Topology) -> Vec<Finding> {
    let stuck_end = |(near, far): (End, End)| {
        [near, far].into_iter().find_map(|end| {
            Some((end, topology[end].state.filter(|_| !topology[end].is_active())?))
        })
    };
    let stuck: Vec<_> = topology.cables().filter_map(stuck_end).collect();
    if !stuck.is_empty() && stuck.len() == topology.cables().count() {
        let message = format!(
            "no link is active: {} wait for a subnet manager",
            counted(stuck.len(), "cable")
        );
        return vec![
            Finding::critical(NoMaster, message, "Start one: `rdma-fabric manage`, or opensm.")
                .counting(stuck.len() as u64),
        ];
    }
    let finding = |(end, state)| {
        let message = format!("{}: the link is up, but stays in {state}", topology.name_cable(end));
        let advice = "Check that a subnet manager is master, and look for this port in its log.";
        Finding::critical(PortInactive, message, advice).at(topology.both_ends(end))
    };
    stuck.into_iter().map(finding).collect()
}

/// Findings for a link that is narrower or slower than both of its ends support.
fn check_rate(topology: &Topology, near: End, far: End) -> Vec<Finding> {
    let (ours, theirs) = (&topology[near].live, &topology[far].live);
    let supported = ours.supported.shared_with(theirs.supported).best();
    let (Some(rate), Some(supported)) = (topology[near].rate, supported) else { return Vec::new() };
    let enabled = ours.enabled.shared_with(theirs.enabled).best().unwrap_or(supported);
    // 8x and 12x take the lanes of further connectors, so they count only where they are enabled.
    let best = Rate { lanes: supported.lanes.min(enabled.lanes.max(4)), ..supported };
    let lane = |rate: Rate| Rate { lanes: 1, ..rate }.gbps();

    // The kind, its adjective, whether the link falls short, and whether the ports' enabled masks
    // explain that.
    let shortfalls = [
        (NarrowLink, "narrow", rate.lanes < best.lanes, enabled.lanes <= rate.lanes),
        (SlowLink, "slow", lane(rate) < lane(best), lane(enabled) <= lane(rate)),
    ];
    let finding = |(kind, adjective, _, is_configured)| {
        let message = format!(
            "{}: the link is {adjective}: {rate}, where both ends support {best}",
            topology.name_cable(near)
        );
        let advice = match is_configured {
            true => {
                "No more is enabled on one of the ports: check them with ibportstate, and the subnet manager's settings."
            }
            false => "Reseat or replace the cable, and check that it is rated for that speed.",
        };
        Finding::warning(kind, message, advice).at([near, far])
    };
    shortfalls.into_iter().filter(|&(_, _, falls_short, _)| falls_short).map(finding).collect()
}

/// Each overlap of two ports' LID ranges: the first shared LID, and the two ports.
pub fn duplicate_lids(topology: &Topology) -> Vec<(u16, End, End)> {
    let mut ranges: Vec<_> =
        topology.ports().filter_map(|(end, port)| Some((port.lids()?.into_inner(), end))).collect();
    ranges.sort_by_key(|&(range, _)| range);
    let (mut duplicates, mut highest) = (Vec::new(), None);
    for ((first, last), end) in ranges {
        if let Some((_, owner)) = highest.filter(|&(lid, _)| first <= lid) {
            duplicates.push((first, owner, end));
        }
        highest = highest.max(Some((last, end)));
    }
    duplicates
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The simulator has no port that stays in training.
    #[test]
    fn training_and_the_local_port_are_reported_but_unused_ports_are_not() {
        let snapshot = r#"{"format": "rdma-fabric topology", "version": 1, "nodes": [
            {"guid": "0x1", "kind": "switch", "name": "leaf", "port_count": 4, "ports": [
                {"number": 1, "physical_state": "polling"},
                {"number": 2, "physical_state": "training"},
                {"number": 3, "physical_state": "disabled"},
                {"number": 4, "physical_state": "polling"}]}]}"#;
        let topology = Topology::parse(snapshot).unwrap();
        let findings = check(&topology, topology.nodes()[0].end(4), &Checks::default());
        let seen = Vec::from_iter(findings.iter().map(|it| (it.kind, it.ports[0].port)));
        assert_eq!(seen, [(PortTraining, 2), (PortDown, 4)]);
    }
}
