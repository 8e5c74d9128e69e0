//! The subcommands about routing: `path` prints a path record, `trace` the hops of one path, and
//! `routes` the check of all paths.

use std::collections::{BTreeMap, HashMap};

use anyhow::Result;
use rdma_fabric::{LinkLoad, Routes, Topology};
use serde_json::json;

use crate::Status;
use crate::cli::{Between, Common, Trace};
use crate::output::{self, or_dash, port_name, table};

pub fn path(options: &Between) -> Result<Status> {
    let path = options.common.discover()?.path_record(&options.from, &options.to)?;
    let (source, destination) = (path.source_gid(), path.destination_gid());
    let text = format!(
        "from {source}, LID {}\nto   {destination}, LID {}\n\
         service level {}, partition {:#06x}, MTU {}, {} Gb/s, hop limit {}, packet lifetime {:.1?}\n",
        path.source_lid(),
        path.destination_lid(),
        path.service_level(),
        path.partition_key(),
        path.mtu().bytes(),
        or_dash(path.rate_gbps()),
        path.hop_limit(),
        path.packet_lifetime(),
    );
    let result = json!({
        "source_gid": source.to_string(),
        "source_lid": path.source_lid(),
        "destination_gid": destination.to_string(),
        "destination_lid": path.destination_lid(),
        "service_level": path.service_level(),
        "partition_key": path.partition_key(),
        "mtu": path.mtu().bytes(),
        "rate_gbps": path.rate_gbps(),
        "hop_limit": path.hop_limit(),
        "packet_lifetime_s": path.packet_lifetime().as_secs_f64(),
    });
    output::report(&options.common, "path", &result, &text, &[])
}

pub fn trace(Trace { sl, between: Between { from, to, common } }: &Trace) -> Result<Status> {
    let mut fabric = common.discover()?;
    let (trace, topology) = (fabric.trace(from, to, *sl)?, fabric.topology());
    let name = |end| port_name(topology, end);
    let hops = trace
        .hops
        .iter()
        .map(|hop| [name(hop.from), name(hop.to), or_dash(hop.rate), or_dash(hop.virtual_lane)]);
    let mut text = format!(
        "from {} to {}, LID {}, at service level {}\n\n{}",
        name(trace.source),
        name(trace.destination),
        trace.lid,
        trace.service_level,
        table(["FROM", "TO", "RATE", "VL"], hops)
    );
    if let Some(router) = trace.router {
        text += &format!("\nThe router {} takes over here, and forwards by GID.\n", name(router));
    }
    output::report(common, "trace", &trace, &text, &trace.findings)
}

pub fn routes(options: &Common) -> Result<Status> {
    let mut fabric = options.discover()?;
    let (mut routes, topology) = (fabric.routes()?, fabric.topology());
    routes.findings = output::with_walk_findings(topology, routes.findings);
    output::report(options, "routes", &routes, &audit(topology, &routes), &routes.findings)
}

/// How many paths arrive, and the load on the links.
pub fn audit(topology: &Topology, routes: &Routes) -> String {
    let (arriving, paths, longest) = (routes.arriving, routes.paths, routes.longest);
    let text = format!("{arriving} of {paths} paths arrive; the most cables on one is {longest}\n");
    if routes.links.is_empty() { text } else { text + "\n" + &loads(topology, &routes.links) }
}

/// A table of the number of paths per link. Links are grouped by the tiers that they lead from and
/// to, since in a fat tree only those should carry equal loads.
fn loads(topology: &Topology, links: &[LinkLoad]) -> String {
    let tiers = topology.tiers().into_iter().zip(1..);
    let tier_of: HashMap<_, u32> = tiers
        .flat_map(|(tier, number)| tier.switches.into_iter().map(move |it| (it, number)))
        .collect();
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    for link in links {
        groups
            .entry(tier_of.get(&link.from.node).zip(tier_of.get(&link.to.node)))
            .or_default()
            .push(link);
    }
    let rows = groups.into_iter().map(|(tiers, mut links)| {
        links.sort_by_key(|link| link.paths);
        let (least, busiest) = (links[0].paths, links[links.len() - 1]);
        let mean = links.iter().map(|link| link.paths).sum::<u64>() as f64 / links.len() as f64;
        [
            tiers.map_or("between switches".into(), |(from, to)| format!("tier {from} to {to}")),
            links.len().to_string(),
            least.to_string(),
            format!("{mean:.1}"),
            busiest.paths.to_string(),
            or_dash((least < busiest.paths).then(|| port_name(topology, busiest.from))),
        ]
    });
    table(["LINKS", "COUNT", "LEAST PATHS", "MEAN", "MOST", "BUSIEST"], rows)
}
