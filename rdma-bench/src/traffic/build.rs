//! Making the memory and the queue pairs of one end, and connecting them by their keys.

use std::ops::Range;

use anyhow::{Context, Result, ensure};
use rdma::{
    Address, CompletionQueue, Gid, GidEntry, Init, Interface, LinkLayer, Memory, Mtu, OpaqueRegion,
    ProtectionDomain, QueuePair, QueuePairBuilder, Rc, RemoteRegion, SharedBuffer,
    SharedReceiveQueue, Srd, Transport, Uc, Ud,
};

use super::layout::Layout;
use super::pair::{Action, Pair, Shared};
use super::rig::{Lane, Rig};
use super::stream::CREDIT_DEPTH;
use super::verify::{Checker, Filling, Message};
use crate::adapter::Adapter;
use crate::control::{Control, Keys, Terms};
use crate::options::Options;
use crate::plan::{Connection, Metric, Test, Verb};
use crate::tuning::Tuning;

/// The Q_Key of perftest's datagrams, when the connection manager does not choose it.
const QUEUE_KEY: u32 = 0x1111_1111;

/// What adapters give inline, such as Intel's E810 and X722, Broadcom's and EFA. No call tells.
const INLINE_LIMITS: [u32; 7] = [128, 101, 96, 64, 48, 32, 0];

/// What was chosen for this end once the peer was known.
#[derive(Clone, Copy, Debug)]
pub struct Choices {
    pub terms: Terms,
    pub gid: Option<GidEntry>,
    pub largest: u32,
    /// Unless `-I` gave it, the device may give less.
    pub inline_size: u32,
    pub outstanding_reads: u8,
    pub leads: bool,
}

impl Choices {
    pub fn new(
        adapter: &Adapter,
        options: &Options,
        terms: Terms,
        control: &Control,
        largest: u32,
        leads: bool,
    ) -> Result<Self> {
        let Options { plan, tuning, .. } = options;
        let most_reads = adapter.context.attributes().max_responder_depth();
        let most_reads = terms
            .peer_read_limit
            .map_or(most_reads, |limit| limit.clamp(1, most_reads.max(1).into()) as u8);
        let local = control.local_address().ip();
        adapter.reach(control.peer_address().ip(), local)?;
        Ok(Self {
            terms,
            gid: adapter.gid(tuning.ipv6_gid || plan.managed && local.is_ipv6(), Some(local))?,
            largest,
            inline_size: if plan.test.fetches() {
                0
            } else {
                tuning.inline_size.unwrap_or_else(|| adapter.default_inline(options))
            },
            outstanding_reads: if plan.test.fetches() {
                tuning.outstanding_reads.unwrap_or(most_reads).min(most_reads)
            } else {
                1
            },
            leads,
        })
    }
}

/// A queue pair on its way to becoming a [`Pair`].
pub(super) enum Fresh {
    Rc(QueuePair<Rc, Init>),
    Uc(QueuePair<Uc, Init>),
    Ud(QueuePair<Ud>),
    Srd(QueuePair<Srd>),
    /// The connection manager has connected it.
    Joined(Pair),
}

pub struct Unconnected<'a> {
    pub(super) adapter: &'a Adapter,
    pub(super) options: &'a Options,
    pub(super) choices: Choices,
    pub(super) pairs: Vec<Fresh>,
    pub(super) shared: Option<Shared>,
    pub(super) completions: CompletionQueue,
    domain: ProtectionDomain,
    layout: Layout,
    /// Each queue pair's region, and where in it its areas start.
    memory: Vec<(OpaqueRegion, usize)>,
    keys: Vec<Keys>,
}

/// What the queue pairs of one end are made from.
struct Mould<'a> {
    adapter: &'a Adapter,
    options: &'a Options,
    choices: &'a Choices,
    domain: &'a ProtectionDomain,
    send_depth: u32,
    receive_depth: u32,
}

/// The queue pairs, their shared receive queue, and how much they send inline.
type Made<T> = (Vec<QueuePair<T, Init>>, Option<SharedReceiveQueue<T>>, u32);

impl Mould<'_> {
    fn builder<T: Transport>(&self) -> Result<QueuePairBuilder<T>> {
        let (Options { plan, tuning, place, .. }, choices) = (self.options, self.choices);
        let mut builder = QueuePairBuilder::new()
            .interface(if tuning.classic_post { Interface::Classic } else { Interface::Auto })
            .send_depth(self.send_depth)
            .receive_depth(self.receive_depth)
            .memory_windows(false)
            .direct_receives(self.receives_on_gpu())
            .port(self.adapter.port.number())
            .partition_index(tuning.pkey_index)
            .mtu(Mtu::new(choices.terms.mtu as usize).context("the MTU is not one of RDMA's")?)
            .hop_limit(tuning.hop_limit)
            .ack_timeout(tuning.ack_timeout)
            .retry_count(tuning.retry_count);
        // Only RC answers READs, and EFA refuses any depth for them.
        if plan.connection == Connection::Rc {
            builder = builder.responder_depth(choices.outstanding_reads);
        }
        // What the user left alone is the connection manager's to choose.
        if let Some(entry) = choices.gid.filter(|_| !plan.managed || place.gid_index.is_some()) {
            builder = builder.gid_index(entry.index());
        }
        if tuning.service_level != 0 {
            builder = builder.service_level(tuning.service_level);
        }
        if tuning.traffic_class != 0 {
            builder = builder.traffic_class(tuning.traffic_class);
        }
        if tuning.flow_label != 0 {
            builder = builder.flow_label(tuning.flow_label);
        }
        let most_reads = self.adapter.context.attributes().max_initiator_depth();
        Ok(if plan.managed {
            builder.initiator_depth(choices.outstanding_reads.min(most_reads))
        } else {
            builder.queue_key(QUEUE_KEY)
        })
    }

    fn receives_on_gpu(&self) -> bool {
        self.adapter.gpu.is_some()
            && self.options.plan.test.verb() == Verb::Send
            && self.receive_depth > 0
    }

    fn make<T: Transport>(&self, completions: &CompletionQueue) -> Result<Made<T>> {
        let shares = self.options.tuning.shared_receive_queue && self.receive_depth > 0;
        let shared = shares
            .then(|| {
                SharedReceiveQueue::builder(self.receive_depth)
                    .direct_receives(self.receives_on_gpu())
                    .build(self.domain, completions)
            })
            .transpose()?;
        let builder = self.builder()?;
        let credit =
            if needs_credit(self.adapter, self.options) { size_of::<u32>() as u32 } else { 0 };
        let build = |index: u32, inline: u32| {
            let builder = builder.clone().label(index.into()).max_inline(inline.max(credit));
            match &shared {
                Some(shared) => builder.build_on_shared(shared, completions),
                None => builder.build(self.domain, completions),
            }
        };
        let (mut inline, mut first) =
            (self.choices.inline_size, build(0, self.choices.inline_size));
        for limit in INLINE_LIMITS {
            if first.is_err() && limit < inline && self.options.tuning.inline_size.is_none() {
                (inline, first) = (limit, build(0, limit));
            }
        }
        let others = (1..self.options.plan.queue_pairs).map(|index| build(index, inline));
        let pairs = std::iter::once(first).chain(others).map(|pair| Ok(pair?.init()?));
        Ok((pairs.collect::<rdma::Result<_>>()?, shared, inline))
    }

    /// Peers get only the right that the test needs.
    fn memory(&self, layout: &Layout) -> Result<Vec<(OpaqueRegion, usize)>> {
        let Options { plan, tuning, .. } = self.options;
        let region = self.domain.region().opaque();
        let mut region = match plan.test.verb() {
            Verb::Write => region.remote_write(),
            Verb::Read => region.remote_read().read_target(),
            Verb::Atomic => region.remote_atomic(),
            Verb::Send if needs_credit(self.adapter, self.options) => region.remote_write(),
            Verb::Send => region,
        };
        if tuning.relaxed_ordering {
            region = region.relaxed_ordering();
        }
        if tuning.huge_pages {
            region = region.huge_pages();
        }
        let lanes = plan.queue_pairs as usize;
        let memory: Vec<_> = if tuning.region_per_queue_pair {
            (0..lanes)
                .map(|_| Ok((self.adapter.allocate(&region, layout.len())?, 0)))
                .collect::<Result<_>>()?
        } else {
            let region = self.adapter.allocate(&region, lanes * layout.len())?;
            (0..lanes).map(|lane| (region.clone(), lane * layout.len())).collect()
        };
        // Real bytes to move: a software device would otherwise read one shared page of zeros.
        let start = if plan.test.verb() == Verb::Read { layout.target() } else { 0 };
        let (slots, stride) = layout.slots.unwrap_or((1, layout.block));
        let mut checker = Checker::default();
        for (lane, (region, base)) in memory.iter().enumerate() {
            for slot in 0..slots {
                let message =
                    Message { from_leader: self.choices.leads, lane, number: slot.into() };
                checker.fill(
                    region,
                    base + start + slot as usize * stride,
                    stride,
                    Filling::Like(message),
                )?;
            }
        }
        Ok(memory)
    }
}

fn needs_credit(adapter: &Adapter, options: &Options) -> bool {
    options.plan.test == Test::SendBw && !options.plan.verify && adapter.context.device().is_iwarp()
}

impl<'a> Unconnected<'a> {
    pub fn new(adapter: &'a Adapter, options: &'a Options, choices: Choices) -> Result<Self> {
        let Options { plan, tuning, place, .. } = options;
        let Terms { page_size, cache_line, .. } = choices.terms;
        let mut layout =
            Layout::new(plan, tuning, choices.largest, page_size as usize, cache_line as usize);
        let both_ways = plan.bidirectional || plan.test.metric() == Metric::Latency;
        if choices.leads && !both_ways {
            layout.receives = 0;
        }
        let credits = if needs_credit(adapter, options) { CREDIT_DEPTH } else { 0 };
        let send_depth = credits + if choices.leads || both_ways { tuning.tx_depth } else { 1 };
        let receive_queues = if tuning.shared_receive_queue { 1 } else { plan.queue_pairs };
        let capacity = plan.queue_pairs * send_depth + receive_queues * layout.receives;
        let completions = CompletionQueue::builder(capacity)
            .vector(place.completion_vector)
            .build(&adapter.context);
        let completions =
            completions.context("cannot make one completion queue for these -q, -t, -r and -X")?;
        let domain = adapter.context.protection_domain()?;
        let mould = Mould {
            adapter,
            options,
            choices: &choices,
            domain: &domain,
            send_depth,
            receive_depth: layout.receives,
        };
        let memory = mould.memory(&layout)?;
        let (pairs, shared, inline_size): (Vec<(Address, Fresh)>, _, _) = match plan.connection {
            Connection::Rc => {
                let (pairs, shared, inline_size) = mould.make(&completions)?;
                (
                    pairs.into_iter().map(|pair| (pair.address(), Fresh::Rc(pair))).collect(),
                    shared.map(Shared::Rc),
                    inline_size,
                )
            }
            Connection::Uc => {
                let (pairs, shared, inline_size) = mould.make(&completions)?;
                (
                    pairs.into_iter().map(|pair| (pair.address(), Fresh::Uc(pair))).collect(),
                    shared.map(Shared::Uc),
                    inline_size,
                )
            }
            Connection::Ud => {
                let (pairs, shared, inline_size) = mould.make::<Ud>(&completions)?;
                let pairs =
                    pairs.into_iter().map(|pair| Ok((pair.address(), Fresh::Ud(pair.activate()?))));
                (pairs.collect::<rdma::Result<_>>()?, shared.map(Shared::Ud), inline_size)
            }
            Connection::Srd => {
                let (pairs, _, inline_size) = mould.make::<Srd>(&completions)?;
                let pairs = pairs
                    .into_iter()
                    .map(|pair| Ok((pair.address(), Fresh::Srd(pair.activate_srd()?))));
                (pairs.collect::<rdma::Result<_>>()?, None, inline_size)
            }
        };
        let keys = pairs.iter().zip(&memory).map(|((address, _), (region, base))| Keys {
            lid: address.lid(),
            outstanding_reads: choices.outstanding_reads.into(),
            queue_pair: address.queue_pair_number(),
            first_psn: address.first_psn(),
            remote_key: region.remote().key(),
            address: region.remote().address() + (base + layout.target()) as u64,
            gid: choices.gid.map_or([0; 16], |entry| entry.gid().octets()),
            gid_index: choices.gid.map_or(0, |entry| entry.index()),
        });
        let keys = keys.collect();
        let pairs = pairs.into_iter().map(|(_, pair)| pair).collect();
        let choices = Choices { inline_size, ..choices };
        Ok(Self {
            adapter,
            options,
            choices,
            pairs,
            shared,
            completions,
            domain,
            layout,
            memory,
            keys,
        })
    }

    pub fn keys(&self) -> Vec<Keys> {
        self.keys.clone()
    }

    pub fn inline_size(&self) -> u32 {
        self.choices.inline_size
    }

    /// Whether the queue pairs post with the `ibv_wr_*` calls.
    pub fn posts_extended(&self) -> bool {
        let interface = match &self.pairs[0] {
            Fresh::Rc(pair) => pair.interface(),
            Fresh::Uc(pair) => pair.interface(),
            Fresh::Ud(pair) => pair.interface(),
            Fresh::Srd(pair) => pair.interface(),
            Fresh::Joined(_) => Interface::Classic,
        };
        interface == Interface::Extended
    }

    pub fn connect(self, theirs: &[Keys]) -> Result<Rig> {
        let Self {
            adapter,
            options,
            choices,
            pairs,
            shared,
            completions,
            domain,
            layout,
            memory,
            ..
        } = self;
        if let Some(mine) = choices
            .gid
            .filter(|_| !options.plan.managed && adapter.port.link_layer() == LinkLayer::Ethernet)
        {
            check_families(mine.gid(), theirs[0].gid.into())?;
        }
        let mut lanes = Vec::new();
        for ((pair, (region, base)), keys) in pairs.into_iter().zip(memory).zip(theirs) {
            let mut peer = Address::new(keys.queue_pair, keys.first_psn).with_lid(keys.lid);
            peer = peer.with_responder_depth(keys.outstanding_reads.clamp(1, 255) as u8);
            if choices.gid.is_some() {
                peer = peer.with_gid(keys.gid.into());
            }
            if !options.plan.managed {
                peer = peer.with_queue_key(QUEUE_KEY);
            }
            let pair = match pair {
                Fresh::Rc(pair) => Pair::Rc(pair.connect(&peer).map_err(rdma::Error::from)?),
                Fresh::Uc(pair) => Pair::Uc(pair.connect(&peer).map_err(rdma::Error::from)?),
                Fresh::Ud(pair) => {
                    let handle = pair.address_handle(&peer)?;
                    Pair::Ud(pair, handle)
                }
                Fresh::Srd(pair) => {
                    let handle = pair.address_handle(&peer)?;
                    Pair::Srd(pair, handle)
                }
                Fresh::Joined(pair) => pair,
            };
            let receives = if shared.is_some() && !lanes.is_empty() { 0 } else { layout.receives };
            let used = (0..receives).map(|index| {
                let start = base + layout.receive(index);
                let memory = if layout.receive_len == 0 {
                    Memory::default()
                } else {
                    region.slice(start..start + layout.receive_len)?.into()
                };
                Ok((memory, start as u64))
            });
            let used = used.collect::<Result<_>>()?;
            let is_stream = options.plan.test.metric() == Metric::Bandwidth;
            let Options { plan, tuning, .. } = options;
            let sends = is_stream && (choices.leads || plan.bidirectional) && !plan.test.fetches();
            let source =
                (sends && !plan.verify && adapter.gpu.is_none() && pair.gathers_private_memory())
                    .then(|| private_copy(&domain, &region, base..base + layout.block, tuning))
                    .transpose()?;
            let idle = (0..if is_stream { 0 } else { options.tuning.tx_depth })
                .map(|_| region.slice(..1))
                .collect::<rdma::Result<_>>()?;
            let remote = RemoteRegion::new(keys.address, layout.block, keys.remote_key);
            lanes.push(Lane { pair, region, base, source, remote, idle, in_flight: 0, used });
        }
        let (action, needs_credit) = (Action::of(&options.plan), needs_credit(adapter, options));
        Ok(Rig {
            lanes,
            shared,
            completions,
            layout,
            action,
            inline_size: choices.inline_size,
            needs_credit,
        })
    }
}

fn private_copy(
    domain: &ProtectionDomain,
    region: &OpaqueRegion,
    range: Range<usize>,
    tuning: &Tuning,
) -> Result<SharedBuffer> {
    let builder = domain.region();
    let builder = if tuning.huge_pages { builder.huge_pages() } else { builder };
    let mut copy = builder.allocate(range.len())?.into_buffer()?;
    region.read(range.start, &mut copy)?;
    Ok(copy.freeze())
}

fn check_families(mine: Gid, theirs: Gid) -> Result<()> {
    let (mine, theirs) = (mine.to_ip(), theirs.to_ip());
    ensure!(mine.is_ipv4() == theirs.is_ipv4(), FamilyMismatch { mine, theirs });
    Ok(())
}

#[derive(Debug, thiserror::Error)]
#[error(
    "this end's GID is {mine} and the peer's {theirs}, of another IP family; give both ends --ipv6 or neither, or choose with -x (see `rdma-bench devices`)"
)]
pub struct FamilyMismatch {
    mine: std::net::IpAddr,
    theirs: std::net::IpAddr,
}

#[cfg(test)]
mod tests {
    use std::ffi::OsString;

    use rdma::soft::{self, Limits, Settings};

    use super::*;
    use crate::cli::{self, Job};

    /// What `send-lat` sends inline when it wants 236 bytes and the device gives `limit`.
    fn inline_size(limit: u32, flags: &[&str]) -> Result<u32> {
        let words = ["rdma-bench", "send-lat"].iter().chain(flags).map(OsString::from);
        let Job::Test(options) = cli::parse(&words.collect::<Vec<_>>())? else { panic!() };
        let context = soft::open(Settings::default().limits(Limits::default().inline(limit)))?;
        let adapter = Adapter::on(context, &options.place, None)?;
        let terms = Terms { page_size: 4096, cache_line: 64, mtu: 1024, peer_read_limit: None };
        let choices = Choices {
            terms,
            gid: None,
            largest: 2,
            inline_size: 236,
            outstanding_reads: 1,
            leads: true,
        };
        Ok(Unconnected::new(&adapter, &options, choices)?.inline_size())
    }

    #[test]
    fn only_the_default_inline_size_steps_down() {
        let given = [1024, 101, 96, 48, 32, 8].map(|limit| inline_size(limit, &[]).unwrap());
        assert_eq!(given, [236, 101, 96, 48, 32, 0]);
        let message = format!("{:#}", inline_size(96, &["-I", "236"]).unwrap_err());
        assert!(message.contains("236"), "{message}");
    }
}
