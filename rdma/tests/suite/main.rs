//! The safe API on whichever device `RDMA_DEVICE` names.

/// Lists a module's tests, each with the features that it needs and, in brackets, anything else.
macro_rules! tests {
    ($($name:ident $(needs $($feature:ident)+)? $([$what:literal: $holds:path])?,)*) => {
        pub fn tests() -> Vec<rdma_testkit::Test> {
            vec![$(
                rdma_testkit::test!($name)
                    $($(.needs(rdma::Feature::$feature))+)?
                    $(.needs_that($what, $holds))?
            ),*]
        }
    };
}

#[path = "../common/mod.rs"]
mod common;
mod connections;
mod datagrams;
mod devices;
mod features;
mod foreign;
#[cfg(feature = "tokio")]
mod futures;
mod keys;
mod lifetimes;
mod memory;
mod operations;
mod processes;
mod refusals;
mod routes;
mod scopes;
mod shared_queues;
#[path = "../soundness/on_devices.rs"]
mod soundness;
mod states;
mod support;
mod threads;
mod waiting;

use std::process::ExitCode;

use rdma_testkit::Suite;

fn main() -> ExitCode {
    let skips = if support::guest_is_ours() {
        include_str!("skips.txt")
    } else {
        concat!(include_str!("skips.txt"), include_str!("skips-outside-guest.txt"))
    };
    let suite = Suite::new(skips)
        .tests(connections::tests())
        .tests(datagrams::tests())
        .tests(devices::tests())
        .tests(features::tests())
        .tests(foreign::tests())
        .tests(keys::tests())
        .tests(lifetimes::tests())
        .tests(memory::tests())
        .tests(operations::tests())
        .tests(processes::tests())
        .tests(refusals::tests())
        .tests(routes::tests())
        .tests(scopes::tests())
        .tests(shared_queues::tests())
        .tests(soundness::tests())
        .tests(states::tests())
        .tests(threads::tests())
        .tests(waiting::tests())
        .peer("target", processes::target)
        .peer("constrained", processes::constrained);
    #[cfg(feature = "tokio")]
    let suite = suite.tests(futures::tests());
    suite.run()
}
