//! The health of links and ports.

mod congestion;
mod counters;
mod errors;
mod links;

use std::cmp::Reverse;

use rdma::Result;

pub use counters::Counters;

use super::Fabric;
use crate::Finding;

/// What counts as a fault.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Checks {
    /// An error counter may reach, or rise by, this much; 0 by default.
    pub tolerance: u64,
    /// Every port of every switch should have a link. Otherwise a port without one is taken to be
    /// unused, unless its counters show that it lost one.
    pub fully_cabled: bool,
    /// From how many `PortXmitWait` ticks a second a port is congested; ten million by default.
    pub congested_ticks: u64,
}

impl Default for Checks {
    fn default() -> Self {
        Self { tolerance: 0, fully_cabled: false, congested_ticks: 10_000_000 }
    }
}

impl Fabric {
    /// Finds degraded links, stuck ports, duplicate LIDs, and the errors since the counters were last
    /// reset. The worst come first.
    ///
    /// # Errors
    ///
    /// Fails if the local port does.
    pub fn health(&mut self, checks: &Checks) -> Result<Vec<Finding>> {
        let totals = self.read_counters(false)?;
        Ok(self.judge(None, totals, checks))
    }

    /// Reads the counters of all ports, for [`health_since`](Self::health_since).
    ///
    /// # Errors
    ///
    /// Fails if the local port does.
    pub fn counters(&mut self) -> Result<Counters> {
        self.read_counters(true)
    }

    /// Like [`health`](Self::health), but counts only the errors since `earlier`, and also finds the
    /// roots of congestion. Links and ports are judged as the walk saw them.
    ///
    /// # Errors
    ///
    /// Fails if the local port does.
    pub fn health_since(&mut self, earlier: &Counters, checks: &Checks) -> Result<Vec<Finding>> {
        let now = self.counters()?;
        Ok(self.judge(Some(earlier), now, checks))
    }

    fn judge(&self, earlier: Option<&Counters>, now: Counters, checks: &Checks) -> Vec<Finding> {
        let topology = &self.topology;
        let mut findings = links::check(topology, self.origin, checks);
        findings.extend(errors::check(topology, self.origin, earlier, &now, checks));
        let mut silent = now.silent.clone();
        if let Some(earlier) = earlier {
            findings.extend(congestion::check(topology, earlier, &now, checks));
            silent.extend(earlier.silent.iter().filter(|&&end| topology.port(end).is_some()));
        }
        findings
            .extend(silent.into_iter().map(|end| super::unanswered(topology, end, "its counters")));
        findings.sort_by_key(|finding| Reverse(finding.severity));
        findings
    }
}
