//! Plans for saved topologies.

use std::fs;

use rdma::ErrorKind;
use rdma_fabric::{FindingKind, Topology};

const SAMPLES: [&str; 7] = [
    "tree.ibnetdiscover",
    "tree-v1.json",
    "field/ports-report.txt",
    "field/sharp-management-leaf.topo",
    "field/sharp-nonblocking.topo",
    "field/simulator-names.net",
    "field/terminal-log.topo",
];

#[test]
fn every_format_of_snapshot_can_be_planned_for() {
    for name in SAMPLES {
        let text = fs::read_to_string(format!("{}/tests/data/{name}", env!("CARGO_MANIFEST_DIR")))
            .unwrap();
        let plan = Topology::parse(&text).unwrap().plan().unwrap();
        assert!(plan.routes.paths > 0 && plan.routes.arriving == plan.routes.paths, "{name}");
        assert_eq!((plan.findings, plan.routes.findings), (vec![], vec![]), "{name}");
        assert!(plan.changes.lids.iter().all(|it| it.from.is_none()), "{name}");
    }
}

/// Switches that have a host each, all with LID 7. Each of the first `chained` is cabled to the next.
fn switches(count: usize, chained: usize) -> Topology {
    let switch = |it: usize| {
        let next = if it < chained {
            format!("[2] \"S-{:016x}\"[3]\n", 2 * it + 4)
        } else {
            String::new()
        };
        let last = if (1..=chained).contains(&it) {
            format!("[3] \"S-{:016x}\"[2]\n", 2 * it)
        } else {
            String::new()
        };
        let (own, host) = (2 * it + 2, 2 * it + 3);
        format!(
            "Switch 3 \"S-{own:016x}\"\n[1] \"H-{host:016x}\"[1]\n{next}{last}\n\
             Ca 1 \"H-{host:016x}\"\n[1] \"S-{own:016x}\"[1] # lid 7 lmc 0 \"\" lid 0 4xEDR\n\n"
        )
    };
    Topology::parse(&String::from_iter((0..count).map(switch))).unwrap()
}

#[test]
fn duplicate_lids_are_resolved_and_an_island_is_left_out() {
    let plan = switches(3, 1).plan().unwrap();
    assert_eq!(plan.changes.lids.iter().filter(|it| it.from == Some(7)).count(), 1);
    assert_eq!((plan.routes.paths, plan.routes.arriving), (2, 2));
    assert_eq!((plan.findings[0].kind, plan.findings[0].count), (FindingKind::LeftOut, Some(2)));
}

#[test]
fn what_no_directed_route_can_reach_is_left_out() {
    // The manager is on the second switch. The host of the 65th is the first to be 64 hops away.
    let plan = switches(70, 69).plan().unwrap();
    assert_eq!((plan.routes.arriving, plan.findings[0].count), (64 * 63, Some(11)));
}

#[test]
fn too_large_a_subnet_is_refused() {
    let error = switches(2049, 0).plan().unwrap_err();
    assert!(
        error.kind() == ErrorKind::InvalidInput && error.to_string().contains("at most 2048"),
        "{error}"
    );
}
