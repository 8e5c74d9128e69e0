//! Joins and leaves multicast groups through the subnet administrator, and checks the result with
//! `saquery`.

use std::process::Command;
use std::time::Duration;

use rdma::mad::Agent;
use rdma::{ErrorKind, Gid};
use rdma_fabric::{Fabric, Options};

const TIMEOUT: Duration = Duration::from_secs(30);

fn groups() -> String {
    String::from_utf8(Command::new("saquery").arg("-g").output().unwrap().stdout).unwrap()
}

#[test]
#[ignore = "needs a subnet with a manager, which `ci/test fabric` simulates"]
fn a_group_lasts_from_the_join_to_the_leave() -> Result<(), Box<dyn std::error::Error>> {
    let port = Fabric::discover(&Options::default())?.path_record("node1", "node2")?.source_gid();
    let (mut agent, group): (_, Gid) = (Agent::open(None, None)?, "ff01:0:2:c985::".parse()?);
    let lid = agent.join_multicast(group, port, 0x1111_1111, 0xffff, TIMEOUT)?;
    let listed = groups();
    let record = listed.split("MCMemberRecord").find(|it| it.contains("ff01:0:2:c985::"));
    assert!(record.is_some_and(|it| it.contains(&format!("{lid:#X}"))), "{lid:#x} in {listed}");

    let other_key = agent.join_multicast(group, port, 7, 0xffff, TIMEOUT);
    assert_eq!(other_key.unwrap_err().kind(), ErrorKind::Rejected);
    agent.leave_multicast(group, port, TIMEOUT)?;
    assert!(groups().contains("ff12:401b") && !groups().contains("ff01:0:2:c985::"));
    Ok(())
}

/// The membership stays, so that `ci/test manager` can trace the group's routes.
#[test]
#[ignore = "needs a subnet with a manager, which `ci/test fabric` simulates"]
fn the_host_joins_the_broadcast_group_of_ipoib() -> Result<(), Box<dyn std::error::Error>> {
    let host = std::env::var("SIM_HOST").unwrap_or("node1".into());
    let port = Fabric::discover(&Options::default())?.path_record(&host, &host)?.source_gid();
    let broadcast = "ff12:401b:ffff::ffff:ffff".parse()?;
    let lid = Agent::open(None, None)?.join_multicast(broadcast, port, 0x0b1b, 0xffff, TIMEOUT)?;
    assert_eq!(lid, 0xc000);
    Ok(())
}
