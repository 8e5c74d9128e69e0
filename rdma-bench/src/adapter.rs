//! The device and port under test.

use std::net::{IpAddr, Ipv4Addr};

use anyhow::{Context as _, Result, bail, ensure};
use rdma::{Context, Feature, GidEntry, GidKind, LinkLayer, Port, PortState};

use crate::host::affinity;
use crate::options::{Options, Place};
use crate::plan::{Connection, Metric, Verb};
use crate::terminal::note;

/// Makers whose adapters send small messages faster inline: Mellanox, Chelsio, Broadcom, Intel,
/// QLogic and Huawei. On other devices perftest sends nothing inline unless asked to.
const INLINING_VENDORS: [u32; 7] = [0x02c9, 0x15b3, 0x1425, 0x14e4, 0x8086, 0x1077, 0x19e5];

pub struct Adapter {
    pub context: Context,
    pub port: Port,
    chosen_gid: Option<u8>,
}

impl Adapter {
    /// Opens the device, and moves this thread to the CPUs that the test is to run on.
    /// `loopback` allows the embedded device on a machine that has no other.
    pub fn open(place: &Place, loopback: bool) -> Result<Self> {
        // First, so that the embedded device's thread is pinned too.
        affinity::place(place.cpus.as_ref(), None)?;
        let context = match &place.device {
            Some(name) => Context::open(name)?,
            None if loopback => Context::open_default_or_soft()?,
            None => Context::open_default()?,
        };
        affinity::place(place.cpus.as_ref(), context.device().numa_node())?;
        let named = place.device.is_some()
            || std::env::var_os("RDMA_DEVICE").is_some_and(|name| !name.is_empty());
        if context.device().is_embedded() && !named {
            note(
                "This machine has no RDMA device, so the test runs on the embedded software device, \"soft\".",
            );
        }
        let is_active =
            |port: &Port| matches!(port.state(), PortState::Active | PortState::ActiveDefer);
        let port = match place.port {
            Some(number) => context.port(number)?,
            None => {
                context.ports()?.into_iter().find(is_active).map_or_else(|| context.port(1), Ok)?
            }
        };
        ensure!(
            is_active(&port),
            "port {} of {} is {} ({}); `rdma-bench devices` lists the others",
            port.number(),
            context.device().name(),
            port.state(),
            port.physical_state()
        );
        Ok(Self { context, port, chosen_gid: place.gid_index })
    }

    pub fn name(&self) -> &str {
        self.context.device().name()
    }

    /// Refuses a test that this device cannot run, before any peer is kept waiting.
    pub fn check(&self, options: &Options) -> Result<()> {
        let Options { plan, tuning, .. } = options;
        let name = self.name();
        ensure!(
            plan.managed || self.context.supports(Feature::DirectConnect),
            "{name} is an iWARP device, which connects only through the connection manager; add -R"
        );
        for (needed, feature) in [
            (plan.connection == Connection::Uc, Feature::UnreliableConnection),
            (plan.connection == Connection::Ud, Feature::UnreliableDatagram),
            (plan.test.verb() == Verb::Atomic, Feature::Atomics),
            (plan.immediate, Feature::ImmediateData),
            (tuning.shared_receive_queue, Feature::SharedReceiveQueue),
            (options.meeting.over_rdma, Feature::ConnectionManager),
        ] {
            ensure!(!needed || self.context.supports(feature), "{name} does not support {feature}");
        }
        let longest = self.port.max_message_len();
        ensure!(
            plan.connection == Connection::Ud
                || longest == 0
                || plan.sizes.largest() as usize <= longest,
            "{name} carries messages of up to {longest} bytes; lower -s"
        );
        self.gid(tuning.ipv6_gid, None).map(drop)
    }

    /// The embedded device listens only on loopback, until a peer on another host needs more.
    pub fn reach(&self, peer: IpAddr, local: IpAddr) -> Result<()> {
        if self.context.device().is_embedded() && !peer.is_loopback() && peer != local {
            rdma::soft::route_to(&self.context, peer)?;
        }
        Ok(())
    }

    /// The GID that `-x` names, or else the best one. Within an InfiniBand subnet none is needed.
    ///
    /// The control connection may use another network, so its address only breaks ties.
    pub fn gid(&self, ipv6: bool, control: Option<IpAddr>) -> Result<Option<GidEntry>> {
        let (name, number) = (self.name(), self.port.number());
        let entries = self.context.gids(number)?;
        if let Some(index) = self.chosen_gid {
            let Some(entry) = entries.iter().find(|entry| entry.index() == index) else {
                let used: Vec<_> = entries
                    .iter()
                    .map(|entry| format!("{} ({})", entry.index(), entry.gid()))
                    .collect();
                bail!(
                    "-x {index}: that GID of {name} port {number} is empty; in use are: {}",
                    used.join(", ")
                );
            };
            return Ok(Some(*entry));
        }
        if self.port.link_layer() == LinkLayer::InfiniBand {
            return Ok(None);
        }
        let best = entries.into_iter().min_by_key(|entry| {
            let ip = entry.gid().to_ip();
            let link_local = matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local());
            let other_scope =
                control.is_some_and(|control| control.is_loopback() != ip.is_loopback());
            (
                entry.kind() != GidKind::RoceV2,
                other_scope,
                ip.is_ipv6() != ipv6,
                link_local,
                Some(ip) != control,
            )
        });
        best.map(Some).with_context(|| {
            format!("{name} port {number} has no GID; give its network interface an IP address")
        })
    }

    /// An address at which the connection manager reaches this device from this host.
    pub fn own_address(&self, ipv6: bool) -> Result<IpAddr> {
        if self.context.device().is_embedded() {
            return Ok(Ipv4Addr::LOCALHOST.into());
        }
        let by_gid = self.gid(ipv6, None)?.filter(|entry| entry.kind() != GidKind::InfiniBand);
        let interface = || self.context.gids(self.port.number()).ok()?.first()?.interface();
        let by_interface = || crate::host::interface_address(&interface()?, ipv6);
        let address = by_gid.map(|entry| entry.gid().to_ip()).or_else(by_interface);
        address.with_context(|| format!("cannot tell the IP address of {}; run the two ends yourself, and give the client that address", self.name()))
    }

    /// The MTU to offer the peer.
    pub fn mtu(&self, options: &Options) -> u32 {
        let active = self.port.active_mtu().bytes() as u32;
        if let Some(asked) =
            options.tuning.mtu.filter(|&asked| asked > active && !options.output.quiet)
        {
            crate::terminal::warn(format_args!(
                "-m {asked} is more than the port's MTU; using {active}"
            ));
        }
        options.tuning.mtu.unwrap_or(active).min(active)
    }

    /// How much to send inline when the user did not say.
    pub fn default_inline(&self, options: &Options) -> u32 {
        let plan = &options.plan;
        let helps = plan.test.metric() == Metric::Latency
            && INLINING_VENDORS.contains(&self.context.attributes().vendor_id());
        match plan.test.verb() {
            Verb::Write if helps => 220,
            Verb::Send if helps && plan.connection == Connection::Ud => 188,
            Verb::Send if helps => 236,
            _ => 0,
        }
    }
}
