//! The doctor's check of each port: its link state and GIDs, and on InfiniBand its IPoIB address
//! and partition.

use std::net::IpAddr;

use anyhow::Result;
use rdma::{Context, GidEntry, LinkLayer, PhysicalState, Port, PortState};

use super::Findings;
use crate::commands::devices::link_layer;
use crate::run::adapter::is_infiniband;

/// What keeps a port from working, and the lines of advice that fix it.
struct Fault(String, Vec<String>);

/// Returns the ports that can carry traffic. Spare ports are often unplugged, so a fault is a
/// problem only if none can.
pub fn check<'a>(
    findings: &mut Findings,
    contexts: &'a [Context],
    only: Option<u8>,
) -> Result<Vec<(&'a Context, u8)>> {
    let (mut usable, mut faults) = (Vec::new(), Vec::new());
    for context in contexts {
        for port in
            only.map_or_else(|| context.ports(), |number| Ok(vec![context.port(number)?]))?
        {
            let (name, gids) = (
                format!("{} port {}", context.device().name(), port.number()),
                context.gids(port.number())?,
            );
            let interface = gids.iter().find_map(GidEntry::interface).unwrap_or("INTERFACE".into());
            let needs_gid =
                port.link_layer() == LinkLayer::Ethernet && !context.device().is_iwarp();
            let add_address = format!("  sudo ip address add ADDRESS/PREFIX dev {interface}");
            if let Some(Fault(what, fix)) = link_fault(context, &port, &interface) {
                faults.push(Fault(format!("{name} {what}"), fix));
            } else if needs_gid && gids.is_empty() {
                let container = "In a container, the interface must be in its network namespace: try --network host.";
                faults.push(Fault(
                    format!("{name} has no usable GID"),
                    vec![add_address, container.into()],
                ));
            } else {
                findings.ok(format_args!(
                    "{name} is active: {}, MTU {}",
                    link_layer(context, &port),
                    port.active_mtu()
                ))?;
                if needs_gid && gids.iter().all(is_link_local) {
                    findings.warning(
                        format_args!(
                            "{name} has only link-local GIDs, which most peers will not use"
                        ),
                        &[&add_address],
                    )?;
                }
                if is_infiniband(context, &port) {
                    check_infiniband(findings, context, port.number(), &add_address)?;
                }
                usable.push((context, port.number()));
            }
        }
    }
    for Fault(what, fix) in faults {
        let fix: Vec<_> = fix.iter().map(String::as_str).collect();
        if usable.is_empty() {
            findings.problem(what, &fix)
        } else {
            findings.warning(what, &fix)
        }?;
    }
    Ok(usable)
}

/// Warns if an active InfiniBand port has no IP address, or its first P_Key is a limited member.
fn check_infiniband(
    findings: &mut Findings,
    context: &Context,
    port: u8,
    add_address: &str,
) -> Result<()> {
    const FULL_MEMBER: u16 = 0x8000;
    let name = format!("{} port {port}", context.device().name());
    if context.ip_addresses(port)?.is_empty() {
        findings.warning(
            format_args!("{name} has no IP address, so only programs that swap LIDs can use it"),
            &[
                "For the connection manager (-R), give its IPoIB interface one:",
                "  sudo modprobe ib_ipoib",
                add_address,
            ],
        )?;
    }
    let keys = context.partition_keys(port).unwrap_or_default();
    if let Some(key) = keys.first().filter(|&key| key & FULL_MEMBER == 0) {
        let fix = match keys.iter().position(|&key| key > FULL_MEMBER) {
            Some(index) => format!("Give perftest and rdma-bench --pkey_index {index}."),
            None => "Have the subnet manager make the port a full member of a partition.".into(),
        };
        findings.warning(
            format_args!("{name}: P_Key index 0 is {key:#06x}, a limited member, and two of those cannot talk"),
            &[&fix],
        )?;
    }
    Ok(())
}

fn is_link_local(entry: &GidEntry) -> bool {
    matches!(entry.gid().to_ip(), IpAddr::V6(address) if address.is_unicast_link_local())
}

/// Why the port is not active, if it is not.
fn link_fault(context: &Context, port: &Port, interface: &str) -> Option<Fault> {
    let fault = |what: &str, fix: &[&str]| {
        Some(Fault(what.into(), fix.iter().map(|&line| line.into()).collect()))
    };
    let (name, number) = (context.device().name(), port.number());
    let ibportstate =
        |action| format!("  sudo ibportstate -C {name} -P {number} -D 0 {number} {action}");
    match (port.state(), port.physical_state()) {
        (PortState::Active | PortState::ActiveDefer, _) => None,
        _ if !is_infiniband(context, port) => fault(
            "is down",
            &[
                &format!("  sudo ip link set {interface} up    # `rdma link` names the interface"),
                "If it is up and has no carrier, check the cable and the switch port.",
            ],
        ),
        (PortState::Init | PortState::Armed, _) => fault(
            "has a link, and is waiting for a subnet manager",
            &[
                "Enable the switch's, or start one on any host of the fabric, and leave it running:",
                &format!("  sudo rdma-fabric manage -d {name} -p {number}"),
                "For partitions or quality of service, use OpenSM instead:",
                "  sudo systemctl start opensm",
            ],
        ),
        (_, PhysicalState::Polling) => fault(
            "is polling: it hears nothing from the far end",
            &[
                "Check that the cable is seated at both ends, and that the switch port is enabled. Then:",
                &ibportstate("reset"),
            ],
        ),
        (_, PhysicalState::Training | PhysicalState::ErrorRecovery) => fault(
            "is stuck training: the two ends hear each other, but cannot agree on a link",
            &[
                "Try another cable, and check that both ends allow a common speed. Then:",
                &ibportstate("reset"),
            ],
        ),
        (_, state) => fault(&format!("is down ({state})"), &[&ibportstate("enable")]),
    }
}
