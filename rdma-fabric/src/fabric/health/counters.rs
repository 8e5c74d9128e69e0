//! Reading the counters of all ports.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::time::Instant;

use rdma::Result;
use rdma_wire::mad::performance::{ALL_PORTS, ClassPortInfo, PortCounters, PortCountersExtended};

use super::errors::ERRORS;
use super::links::duplicate_lids;
use crate::fabric::pipeline::Pipeline;
use crate::{End, Fabric, Topology};

/// A counter, which stops at its maximum.
#[derive(Clone, Copy, Debug, Default)]
pub struct Count {
    pub value: u64,
    pub is_full: bool,
}

impl Count {
    fn of(value: impl Into<u64>, bits: u32) -> Self {
        let value = value.into();
        Self { value, is_full: value == u64::MAX >> (64 - bits) }
    }

    /// A counter that is lower than before has been reset.
    pub fn since(self, earlier: Self) -> u64 {
        self.value.checked_sub(earlier.value).unwrap_or(self.value)
    }
}

#[derive(Clone, Debug)]
pub struct Reading {
    pub at: Instant,
    /// In the order of `ERRORS`.
    pub errors: [Count; ERRORS.len()],
    pub transmit_wait: Count,
    pub transmit_words: Count,
}

/// The same fields come in two sets of widths.
macro_rules! reading {
    ($counters:expr, $bits:expr) => {{
        let (it, bits) = ($counters, $bits);
        Reading {
            at: Instant::now(),
            errors: [
                Count::of(it.symbol_errors, bits(16)),
                Count::of(it.link_recoveries, bits(8)),
                Count::of(it.link_downed, bits(8)),
                Count::of(it.receive_errors, bits(16)),
                Count::of(it.remote_errors, bits(16)),
                Count::of(it.transmit_discards, bits(16)),
                Count::of(it.integrity_errors, bits(4)),
                Count::of(it.buffer_overruns, bits(4)),
            ],
            transmit_wait: Count::of(it.transmit_wait, bits(32)),
            transmit_words: Count::of(it.transmit_data, bits(32)),
        }
    }};
}

fn narrow(counters: PortCounters) -> Reading {
    reading!(counters, |bits| bits)
}

fn wide(counters: PortCountersExtended) -> Reading {
    reading!(counters, |_| 64)
}

/// The counters of all ports at one time, from [`Fabric::counters`].
#[derive(Clone, Debug, Default)]
pub struct Counters {
    pub(super) readings: HashMap<End, Reading>,
    /// The adapters' ports and the switches that left a query open.
    pub(super) silent: BTreeSet<End>,
}

/// A port with a LID, which answers for itself or for its whole switch.
#[derive(Clone, Copy)]
struct Source {
    end: End,
    lid: u16,
}

enum Step {
    Abilities,
    /// Do any of the switch's ports have errors?
    Sum,
    Narrow {
        port: u8,
        widen_data: bool,
    },
    WideData(u8),
    Wide(u8),
}

type Queries<'a> = Pipeline<'a, (Source, Step)>;

impl Source {
    fn ports(self, topology: &Topology) -> impl Iterator<Item = u8> {
        match self.end.port {
            0 => 1..=topology[self.end.node].port_count,
            port => port..=port,
        }
    }

    fn ask_narrow(self, pipeline: &mut Queries, topology: &Topology, widen_data: bool) {
        for port in self.ports(topology) {
            pipeline.ask_counters::<PortCounters>(
                self.lid,
                port,
                (self, Step::Narrow { port, widen_data }),
            );
        }
    }
}

impl Fabric {
    /// For totals, the narrow counters do, and a switch whose sum is clean is asked no more. Rates
    /// need each port, and counters that do not fill up.
    pub(super) fn read_counters(&mut self, for_rates: bool) -> Result<Counters> {
        let (origin, mut counters) = (self.origin, Counters::default());
        let (mut pipeline, topology) = self.pipeline();
        if !topology[origin].is_active() {
            return Ok(counters);
        }
        // There is no telling which of two ports with one LID would answer.
        let ambiguous: HashSet<_> =
            duplicate_lids(topology).iter().flat_map(|&(_, a, b)| [a, b]).collect();
        for (end, port) in topology.ports() {
            let is_reachable = (end.port == 0 || port.is_active()) && !ambiguous.contains(&end);
            let Some(lid) = port.lid.filter(|_| is_reachable) else { continue };
            let source = Source { end, lid };
            if for_rates || end.port == 0 {
                pipeline.ask_counters::<ClassPortInfo>(lid, 0, (source, Step::Abilities));
            } else {
                source.ask_narrow(&mut pipeline, topology, false);
            }
        }

        while let Some(((source, step), reply)) = pipeline.next()? {
            let (lid, end) = (source.lid, |port| End { port, ..source.end });
            let answered = match step {
                Step::Abilities => reply.read::<ClassPortInfo>().map(|has| {
                    if for_rates && has.has_extended_errors {
                        for port in source.ports(topology) {
                            pipeline.ask_counters::<PortCountersExtended>(
                                lid,
                                port,
                                (source, Step::Wide(port)),
                            );
                        }
                    } else if !for_rates && has.has_all_ports {
                        pipeline.ask_counters::<PortCounters>(lid, ALL_PORTS, (source, Step::Sum));
                    } else {
                        let has_wide_data = has.has_extended || has.has_extended_data_only;
                        source.ask_narrow(&mut pipeline, topology, for_rates && has_wide_data);
                    }
                }),
                Step::Sum => {
                    if reply
                        .read()
                        .map(narrow)
                        .is_none_or(|sum| sum.errors.iter().any(|it| it.value > 0))
                    {
                        source.ask_narrow(&mut pipeline, topology, false);
                    }
                    Some(())
                }
                Step::Narrow { port, widen_data } => reply.read().map(|it| {
                    counters.readings.insert(end(port), narrow(it));
                    if widen_data {
                        pipeline.ask_counters::<PortCountersExtended>(
                            lid,
                            port,
                            (source, Step::WideData(port)),
                        );
                    }
                }),
                Step::WideData(port) => {
                    reply.read().zip(counters.readings.get_mut(&end(port))).map(|(it, reading)| {
                        reading.transmit_words = wide(it).transmit_words;
                    })
                }
                Step::Wide(port) => {
                    reply.read().map(|it| _ = counters.readings.insert(end(port), wide(it)))
                }
            };
            if answered.is_none() {
                counters.silent.insert(source.end);
            }
        }
        Ok(counters)
    }
}

impl Counters {
    /// A port's earlier and present reading, and the seconds between them.
    pub(super) fn span<'a>(
        &'a self,
        earlier: &'a Self,
        end: End,
    ) -> Option<(&'a Reading, &'a Reading, f64)> {
        let (before, now) = (earlier.readings.get(&end)?, self.readings.get(&end)?);
        Some((before, now, now.at.duration_since(before.at).as_secs_f64().max(1e-6)))
    }
}
