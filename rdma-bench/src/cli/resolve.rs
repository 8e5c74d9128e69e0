//! From flags to [`Options`]: perftest's defaults, and the rules that tie one flag to another.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, ensure};
use rdma::gpu::Vendor;

use super::flags::{GpuFlags, MeetingFlags, PlaceFlags, RateUnit, TestFlags};
use crate::gpu::GpuChoice;
use crate::options::{Destination, Figure, Listing, Meeting, Options, Output, Peer, Place, Style};
use crate::plan::{Atomic, Connection, Length, MAX_DEPTH, Metric, Plan, Sizes, Test, Verb};
use crate::terminal::warn;
use crate::tuning::{Rate, Tuning};

impl TestFlags {
    pub fn resolve(&self, test: Test, as_perftest: bool) -> Result<Options> {
        self.check_flags_apply(test)?;
        let plan = self.plan(test, as_perftest);
        plan.check()?;
        let tuning = self.tuning(&plan);
        tuning.check(&plan)?;
        let peer = match &self.host {
            _ if self.second_end => Peer::Parent,
            _ if self.loopback => Peer::Child,
            Some(host) => Peer::Host(host.clone()),
            None => Peer::Client,
        };
        let output = if self.second_end {
            Output {
                style: Style::Nothing,
                quiet: true,
                peak: !self.output.no_peak && plan.has_peak(),
                ..Output::default()
            }
        } else {
            self.output(&plan, as_perftest)?
        };
        let meeting = self.meeting.resolve(peer, self.network.rdma_cm || self.network.comm_rdma_cm);
        let place =
            Place { any_partition: self.network.pkey_index.is_none(), ..self.place.resolve()? };
        place.gpu.iter().try_for_each(|gpu| gpu.check(&plan, &tuning))?;
        let names_size = self.traffic.size.is_some() && !self.traffic.all;
        Ok(Options { plan, tuning, names_size, place, meeting, output })
    }

    fn check_flags_apply(&self, test: Test) -> Result<()> {
        let Self { traffic, queues, output, .. } = self;
        let latency = (test.metric() == Metric::Latency, "latency tests");
        let bandwidth = (test.metric() == Metric::Bandwidth, "bandwidth tests");
        let receiving = test.verb() == Verb::Send || traffic.write_with_imm;
        let receiving = (receiving, "send tests and --write_with_imm");
        let raw = (!test.is_transport(), "the tests of raw verbs");
        let rules = [
            ("-A", traffic.atomic.is_some(), (test.verb() == Verb::Atomic, "atomic tests")),
            ("-I", queues.inline_size.is_some(), (!test.fetches(), "send and write tests")),
            ("-o", queues.outs.is_some(), (test.fetches(), "read and atomic tests")),
            ("-r", queues.rx_depth.is_some_and(|depth| depth != 1), receiving),
            ("--recv_post_list", queues.recv_post_list != 1, receiving),
            ("--recv_post_list", queues.recv_post_list != 1, bandwidth),
            ("--span", traffic.span.is_some(), (test == Test::TransferBw, "transfer-bw")),
            ("-r", queues.rx_depth.is_some(), raw),
            ("-Q", queues.cq_mod.is_some(), raw),
            ("-l", queues.post_list != 1, bandwidth),
            ("-N", output.no_peak, bandwidth),
            ("-w", output.limit_bw.is_some(), bandwidth),
            ("-y", output.limit_msgrate.is_some(), bandwidth),
            ("--rate_limit", traffic.rate_limit.is_some(), bandwidth),
            ("--output=bandwidth", output.figure == Some(Figure::Bandwidth), bandwidth),
            ("--output=message_rate", output.figure == Some(Figure::MessageRate), bandwidth),
            ("--output=latency", output.figure == Some(Figure::Latency), latency),
            ("--latency_gap", traffic.latency_gap.is_some(), latency),
            ("-H", output.histogram, latency),
            ("-U", output.unsorted, latency),
            ("-C", output.cycles, latency),
        ];
        for (flag, given, (applies, tests)) in rules {
            ensure!(!given || applies, "{flag} is for {tests}, not {}", test.name());
        }
        Ok(())
    }

    /// Warns, except in the child of `--loopback`, whose parent has done so.
    fn warn(&self, text: &str) {
        if !self.second_end {
            warn(text);
        }
    }

    fn plan(&self, test: Test, as_perftest: bool) -> Plan {
        let traffic = &self.traffic;
        let sizes = match traffic.size {
            _ if traffic.all => Sizes::All,
            Some(size) => {
                // A unit that is spelled out can have come from an old script only under perftest's name.
                if size.bytes != size.perftest_reads && (as_perftest || !size.spelled_out) {
                    self.warn(&format!(
                        "-s is read as {} bytes; perftest would read the same text as {} bytes",
                        size.bytes, size.perftest_reads
                    ));
                }
                Sizes::Bytes(size.bytes.try_into().unwrap_or(u32::MAX))
            }
            None if test.verb() == Verb::Atomic => Sizes::Bytes(8),
            None if test.metric() == Metric::Latency => Sizes::Bytes(2),
            None => Sizes::Bytes(64 << 10),
        };
        let length = match traffic.duration {
            seconds if traffic.run_infinitely => Length::Endless { seconds: seconds.unwrap_or(5) },
            Some(seconds) => {
                Length::Timed { seconds, margin: traffic.margin.unwrap_or(seconds / 4) }
            }
            None => Length::Iterations(traffic.iters.unwrap_or(if test == Test::WriteBw {
                5000
            } else {
                1000
            })),
        };
        Plan {
            test,
            connection: traffic.connection,
            sizes,
            length,
            queue_pairs: traffic.queue_pairs,
            bidirectional: traffic.bidirectional,
            reversed: traffic.reversed,
            atomic: traffic.atomic.unwrap_or(Atomic::FetchAndAdd),
            immediate: traffic.write_with_imm,
            managed: self.network.rdma_cm,
            verify: self.verify,
            span: traffic.span.map_or(256 << 20, |span| span.bytes),
        }
    }

    fn tuning(&self, plan: &Plan) -> Tuning {
        let Self { traffic, queues, network, .. } = self;
        let iterations = plan.length.iterations().map(|count| count.min(u32::MAX.into()) as u32);
        let bandwidth = plan.test.metric() == Metric::Bandwidth;
        let tx_depth = queues
            .tx_depth
            .unwrap_or(if bandwidth { 128 } else { 1 })
            .min(iterations.unwrap_or(u32::MAX));
        let rx_depth = match (queues.rx_depth, iterations) {
            _ if !plan.consumes_receives() => 1,
            (Some(depth), _) => depth,
            // Nothing holds back an unreliable sender, so its receiver wants room for everything.
            (None, Some(count)) if !plan.connection.is_reliable() && bandwidth => count.min(16_000),
            (None, _) => 512,
        };
        // A shared queue serves every queue pair's iterations.
        let sharers = if queues.use_srq { plan.queue_pairs } else { 1 };
        let rx_depth =
            rx_depth.min(iterations.map_or(MAX_DEPTH + 1, |count| count.saturating_mul(sharers)));
        let large = matches!(plan.sizes, Sizes::Bytes(8193..))
            && !queues.events
            && plan.connection != Connection::Ud;
        let cq_moderation = match queues.cq_mod {
            // As in perftest: EFA signals every request.
            _ if plan.connection == Connection::Srd => 1,
            Some(moderation) => moderation,
            None if queues.post_list > 1 => queues.post_list,
            None if large => 1,
            None => 100,
        };
        Tuning {
            tx_depth,
            rx_depth,
            cq_moderation: cq_moderation.min(tx_depth),
            post_list: queues.post_list,
            receive_post_list: queues.recv_post_list,
            inline_size: queues.inline_size,
            outstanding_reads: queues.outs,
            shared_receive_queue: queues.use_srq,
            events: queues.events,
            classic_post: queues.use_old_post_send,
            warm_up: traffic.warm_up,
            rate_limit: traffic.rate_limit.map(|rate| match traffic.rate_units {
                RateUnit::Mebibytes => Rate::BytesPerSecond(rate * f64::from(1 << 20)),
                RateUnit::Gigabits => Rate::BytesPerSecond(rate * 1e9 / 8.0),
                RateUnit::Messages => Rate::MessagesPerSecond(rate),
            }),
            burst_size: traffic.burst_size.unwrap_or(tx_depth),
            latency_gap_us: traffic.latency_gap.unwrap_or(0),
            mtu: network.mtu.filter(|mtu| {
                let valid = mtu.is_power_of_two() && (256..=4096).contains(mtu);
                if !valid {
                    self.warn(&format!(
                        "-m {mtu} is not 256, 512, 1024, 2048 or 4096; using the port's MTU"
                    ));
                }
                valid
            }),
            ipv6_gid: network.ipv6,
            service_level: network.service_level,
            traffic_class: network.tclass,
            type_of_service: network.tos,
            flow_label: network.flow_label,
            hop_limit: network.hop_limit,
            pkey_index: network.pkey_index.unwrap_or(0),
            ack_timeout: network.qp_timeout,
            retry_count: network.retry_count,
            huge_pages: queues.use_hugepages,
            // write-lat watches a message's last byte, which relaxed ordering may deliver early.
            relaxed_ordering: !queues.disable_pcie_relaxed
                && (plan.test != Test::WriteLat || plan.immediate),
            region_per_queue_pair: queues.mr_per_qp,
        }
    }

    fn output(&self, plan: &Plan, as_perftest: bool) -> Result<Output> {
        let flags = &self.output;
        let destination = |path: &PathBuf| match path.to_str() {
            Some("-") => Destination::Stdout,
            _ => Destination::File(path.clone()),
        };
        let (json, csv) =
            (flags.json.as_ref().map(destination), flags.csv.as_ref().map(destination));
        let on_stdout =
            [&json, &csv].into_iter().filter(|to| **to == Some(Destination::Stdout)).count();
        ensure!(
            on_stdout + usize::from(flags.figure.is_some()) <= 1,
            "only one of --json, --csv and --output can have standard output; use --json=FILE or --csv=FILE"
        );
        let counted = plan.length.iterations().is_some();
        let samples = match (flags.unsorted, flags.histogram) {
            (true, _) => Some(Listing::Unsorted),
            (_, true) => Some(Listing::Sorted),
            _ => None,
        };
        if samples.is_some() && !counted {
            self.warn("-H and -U list the samples of counted runs only");
        }
        if flags.cpu_util && counted {
            self.warn("--cpu_util needs -D; the column will show 0");
        }
        Ok(Output {
            style: if on_stdout > 0 {
                Style::Nothing
            } else {
                flags.figure.map_or(Style::Table, Style::Only)
            },
            as_perftest,
            quiet: false,
            gigabits: flags.report_gbits,
            peak: !flags.no_peak && plan.has_peak(),
            cycles: flags.cycles,
            both_directions: flags.report_both,
            cpu_usage: flags.cpu_util,
            samples: samples.filter(|_| counted),
            counters: flags.counters.clone(),
            perftest_json: flags.out_json.then(|| flags.out_json_file.clone()),
            json,
            csv,
            plot: flags.plot.clone(),
            least_bandwidth: flags.limit_bw,
            least_message_rate: flags.limit_msgrate,
        })
    }
}

impl PlaceFlags {
    pub fn resolve(&self) -> Result<Place> {
        Ok(Place {
            device: self.device.clone(),
            port: self.ib_port,
            gid_index: self.gid_index,
            any_partition: false,
            completion_vector: self.vector,
            cpus: self.pin.clone(),
            gpu: self.gpu.resolve()?,
            linger: Duration::from_secs(self.wait_destroy.into()),
        })
    }
}

impl GpuFlags {
    /// The refusals begin with perftest's words.
    fn resolve(&self) -> Result<Option<GpuChoice>> {
        let has_cuda = self.cuda.is_some() || self.cuda_bus_id.is_some();
        ensure!(
            !has_cuda || self.rocm.is_none(),
            "Can't use multiple memory types; give --use_cuda or --use_rocm"
        );
        ensure!(
            has_cuda || !self.cuda_dmabuf,
            "CUDA DMA-BUF cannot be used without CUDA; add --use_cuda"
        );
        ensure!(
            self.rocm.is_some() || !self.rocm_dmabuf,
            "ROCm DMA-BUF cannot be used without ROCm; add --use_rocm"
        );
        Ok((has_cuda || self.rocm.is_some()).then(|| GpuChoice {
            vendor: if has_cuda { Vendor::Cuda } else { Vendor::Rocm },
            index: self.cuda.or(self.rocm).unwrap_or(0),
            pci_address: self.cuda_bus_id.clone(),
            dmabuf: self.cuda_dmabuf || self.rocm_dmabuf,
        }))
    }
}

impl MeetingFlags {
    pub fn resolve(&self, peer: Peer, over_rdma: bool) -> Meeting {
        Meeting {
            peer,
            port: self.port,
            source: self.source_ip,
            prefer_ipv6: self.ipv6_address,
            over_rdma,
            by_address: false,
            announce: self.announce,
            timeout: self.timeout,
        }
    }
}
