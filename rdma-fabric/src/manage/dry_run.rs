//! [`Plan`]: the first sweep of a new master, up to the point where it would write.

use std::collections::{HashMap, HashSet};

use rdma::{Error, ErrorKind, Result};
use serde::Serialize;

use super::configure::configure;
use super::lids::Lids;
use super::survey::Survey;
use super::trunks::Trunks;
use super::{Changes, ports};
use crate::fabric::pipeline::Window;
use crate::{Fabric, Finding, Routes, Topology};

/// What a [`SubnetManager`](crate::SubnetManager) would do on becoming master.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Plan {
    /// What it would change.
    pub changes: Changes,
    /// The audit of the routes that the subnet would then have.
    pub routes: Routes,
    /// The nodes that did not answer, and the ports that it would leave out.
    pub findings: Vec<Finding>,
}

impl Plan {
    fn of(mut survey: Survey) -> Result<Self> {
        let (subnet, routes) =
            configure(&mut survey, &mut Lids::default(), &mut Trunks::default())?;
        let ports = ports::changes(&survey, &subnet, &HashSet::new());
        Ok(Self {
            changes: Changes::new(&survey, &subnet, &ports),
            routes,
            findings: survey.findings,
        })
    }
}

impl Fabric {
    /// Reads the forwarding tables, and plans for a subnet manager on the local port. Nothing is
    /// written.
    ///
    /// # Errors
    ///
    /// - [`ErrorKind::NoPath`] if the local port has no link.
    /// - [`ErrorKind::InvalidInput`] if the subnet has over 2,048 switches, or over 16,384 ports that
    ///   need a LID.
    /// - [`ErrorKind::Other`], or the kind for the `errno`, if the kernel fails to send or receive a
    ///   datagram.
    pub fn plan(&mut self) -> Result<Plan> {
        let (topology, local) = (self.topology().clone(), self.local_port);
        if !topology.has_link(local) {
            let message =
                "the local port has no link, or nothing answers behind it; check its cable";
            return Err(Error::new(ErrorKind::NoPath, message));
        }
        let mut survey = Survey::new(topology, local, HashMap::new(), self.options.management_key)?;
        survey.findings = survey.topology.findings().to_vec();
        let mut window = Window::new(&self.options);
        while let Some((reading, reply)) = window.next(&mut self.agent, &mut survey.queries)? {
            survey.handle_reply(reading, &reply);
        }
        Plan::of(survey)
    }
}

impl Topology {
    /// Plans for a subnet that is cabled like this, and has these LIDs and empty forwarding tables.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::InvalidInput`] if it has no switch and no cable, over 2,048 switches, or over
    /// 16,384 ports that need a LID.
    pub fn plan(&self) -> Result<Plan> {
        Plan::of(Survey::of_snapshot(self.clone())?)
    }
}
