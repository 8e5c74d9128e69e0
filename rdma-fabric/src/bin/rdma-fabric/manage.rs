//! The `manage` subcommand: runs the subnet manager and logs its events, or prints its plan.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::{Context, Result};
use rdma_fabric::{ManagerOptions, ManagerState, Plan, SubnetManager, Topology};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};

use crate::cli::Manage;
use crate::output::{self, or_dash, port_name, table};
use crate::{Status, paths, topology};

/// How soon the manager notices a signal.
const SIGNAL_CHECK: Duration = Duration::from_millis(200);

pub fn run(options: &Manage) -> Result<Status> {
    if let Some(path) = &options.from {
        let saved = topology::load(path)?;
        let plan = saved.plan().with_context(|| format!("cannot plan for {}", path.display()))?;
        return show(options, &saved, &plan, "");
    }
    if options.dry_run { dry_run(options) } else { serve(options) }
}

fn serve(options: &Manage) -> Result<Status> {
    let [stop, sweep] = [(); 2].map(|()| Arc::new(AtomicBool::new(false)));
    for (signal, flag) in [(SIGINT, &stop), (SIGTERM, &stop), (SIGHUP, &sweep)] {
        signal_hook::flag::register(signal, flag.clone())?;
    }
    let mut settings = ManagerOptions::default();
    (settings.priority, settings.interval) = (options.priority, options.interval);
    let mut manager = SubnetManager::start(&options.common.access()?, &settings)?;
    while !stop.load(Ordering::Relaxed) {
        if sweep.swap(false, Ordering::Relaxed) {
            manager.sweep();
        }
        let Some(event) = manager.next_event(SIGNAL_CHECK)? else { continue };
        let line = match options.common.json {
            true => serde_json::to_string(&output::document("manage", &event))?,
            false => event.to_string(),
        };
        // The subnet matters more than the log.
        let _unlogged = output::print(&(line + "\n"));
    }
    Ok(Status::Ok)
}

fn dry_run(options: &Manage) -> Result<Status> {
    let mut fabric = options.common.discover()?;
    let (managers, plan) = (fabric.managers()?.managers, fabric.plan()?);
    let master = managers.iter().find(|it| it.state == ManagerState::Master);
    let note = master.filter(|it| it.priority >= options.priority).map_or(String::new(), |it| {
        let (name, priority) = (port_name(fabric.topology(), it.at), it.priority);
        format!(
            "The master on {name} has priority {priority}, so this applies only once it stops.\n"
        )
    });
    show(options, fabric.topology(), &plan, &note)
}

/// Prints a table for each kind of change, the audit of the planned routes, and a summary.
fn show(options: &Manage, topology: &Topology, plan: &Plan, note: &str) -> Result<Status> {
    let changes = &plan.changes;
    let name = |end| port_name(topology, end);
    let lids = changes.lids.iter().map(|it| [name(it.port), or_dash(it.from), it.to.to_string()]);
    let links = changes.links.iter().map(|&end| [name(end), or_dash(topology[end].peer.map(name))]);
    let tables = changes.tables.iter().map(|it| {
        let [added, moved, removed] = [it.added, it.moved, it.removed].map(|it| it.to_string());
        [topology[it.switch].to_string(), added, moved, removed]
    });
    let parts = [
        (changes.lids.len(), table(["PORT", "LID", "NEW LID"], lids)),
        (changes.links.len(), table(["LINK TO ACTIVATE", "TO"], links)),
        (changes.tables.len(), table(["FORWARDING TABLE", "ADDED", "MOVED", "REMOVED"], tables)),
    ];
    let parts = parts.into_iter().filter(|part| part.0 > 0).map(|part| part.1 + "\n");
    let audit = paths::audit(topology, &plan.routes);
    let text = format!("{}{audit}\nwould change {changes}\n{note}", String::from_iter(parts));
    output::report(&options.common, "plan", plan, &text, &plan.findings)
}
