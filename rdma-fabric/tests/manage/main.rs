//! The subnet manager on the model of `rdma_fabric::simulation`, in virtual time. `ci/test manager`
//! runs it on ibsim, against OpenSM and the stock tools.

mod administrator;
mod bring_up;
mod changes;
mod failover;
mod judge;
mod multicast;
mod shapes;
mod snapshots;
mod storm;

use std::time::Duration;

use rdma_fabric::simulation::{Network, Simulation};
use rdma_fabric::{Event, FindingKind};

/// Long enough for a sweep and the one that checks it, and well short of the interval.
const MOMENT: Duration = Duration::from_secs(1);
/// A little over the interval between sweeps.
const INTERVAL: Duration = Duration::from_secs(12);

/// The subnet after a manager on its first host has had a moment.
fn managed(network: Network) -> Simulation {
    let mut simulation = Simulation::new(network, 1);
    simulation.start(judge::hosts(&simulation.network)[0], 0);
    simulation.run(MOMENT);
    simulation
}

/// The kinds of the faults that the managers have reported.
fn faults(simulation: &Simulation) -> Vec<FindingKind> {
    let events = simulation.events.values().flatten();
    events
        .filter_map(|event| if let Event::Fault(it) = event { Some(it.kind) } else { None })
        .collect()
}
