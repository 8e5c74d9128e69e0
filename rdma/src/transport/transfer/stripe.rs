use std::collections::VecDeque;
use std::net::SocketAddr;
use std::os::fd::AsFd;

use super::Transfer;
use super::shares::{
    SHARES_PER_RAIL, Share, Shares, flow_label, is_fault_of_transfer, no_rail_left,
};
use crate::transport::buffers::with_reclaim;
use crate::transport::channel::Dial;
use crate::transport::endpoint::{readable, sleep_on};
use crate::transport::errors::{invalid, lost};
use crate::transport::machine::Certainty;
use crate::transport::{Connection, Settings, TransferId, random};
use crate::{Context, Deadline, Error, Loss, OpaqueRegion, ProtectionDomain, Result};

/// Several connections to one peer, its *rails*, which share the work of each transfer.
///
/// A faster rail takes more. When one fails, the others move what it had not confirmed. The peer
/// accepts them as ordinary connections, and exports its memory to the domains of all. For tokio
/// there is `AsyncStripe`, which also dials a failed rail again.
#[derive(Debug)]
pub struct Stripe {
    rails: Vec<Connection>,
    failures: Vec<Error>,
}

impl Settings {
    /// Makes a rail over each pair of a local device and a peer's address, with a flow label of its
    /// own, and probes it. Name a pair several times for several queue pairs on it. Rails on one
    /// `Context` share a domain.
    ///
    /// # Errors
    ///
    /// Fails only if no rail works by the deadline. [`Stripe::failures`] tells of the others.
    pub fn stripe<'a>(
        &self,
        paths: impl IntoIterator<Item = (&'a Context, SocketAddr)>,
        deadline: impl Into<Deadline>,
    ) -> Result<Stripe> {
        let (deadline, seed) = (deadline.into(), random());
        let mut stripe = Stripe { rails: Vec::new(), failures: Vec::new() };
        let mut domains = Vec::from_iter(self.domain.clone());
        for (index, (context, address)) in paths.into_iter().enumerate() {
            let dialled = domain_on(context, &mut domains).and_then(|domain| {
                let mut endpoint = Box::new(self.clone().domain(&domain).endpoint(context, 1)?);
                let dial =
                    Dial { server: vec![address], flow_label: Some(flow_label(seed, index)) };
                Ok(Connection { id: endpoint.connect_by(dial, deadline)?, endpoint })
            });
            match dialled {
                Ok(rail) => stripe.rails.push(rail),
                Err(error) => stripe.failures.push(error),
            }
        }
        stripe.probe(deadline)?;
        Ok(stripe)
    }
}

fn domain_on(context: &Context, known: &mut Vec<ProtectionDomain>) -> Result<ProtectionDomain> {
    if let Some(domain) = known.iter().find(|domain| domain.context().as_raw() == context.as_raw())
    {
        return Ok(domain.clone());
    }
    known.push(context.protection_domain()?);
    Ok(known[known.len() - 1].clone())
}

impl Stripe {
    /// Makes a stripe of connections to one peer that were made some other way.
    ///
    /// # Errors
    ///
    /// Fails if there are none.
    pub fn new(rails: Vec<Connection>) -> Result<Self> {
        let stripe = Self { rails, failures: Vec::new() };
        stripe.require_rail()?;
        Ok(stripe)
    }

    /// The rails that have not failed, for messages and calls.
    pub fn rails(&mut self) -> &mut [Connection] {
        &mut self.rails
    }

    /// Why each of the others failed.
    pub fn failures(&self) -> &[Error] {
        &self.failures
    }

    /// Registers a local region, with the rights that it has, in the domain of every rail.
    ///
    /// # Errors
    ///
    /// Fails if a device cannot register it.
    pub fn register(&self, region: &OpaqueRegion) -> Result<()> {
        self.rails.iter().try_for_each(|rail| with_reclaim(|| region.register_in(rail.domain())))
    }

    /// Runs a transfer over all rails. Its notice goes over the first that is left.
    ///
    /// # Errors
    ///
    /// Fails as [`Connection::transfer`] does, but of lost connections only when the last is.
    pub fn transfer(&mut self, transfer: Transfer, deadline: impl Into<Deadline>) -> Result<()> {
        let (deadline, (shares, notice)) = (deadline.into(), Shares::of(transfer)?);
        let mut work = Work { shares, held: self.rails.iter().map(|_| VecDeque::new()).collect() };
        let moved = self.drive(deadline, "a transfer", |this| work.advance(this));
        for (rail, shares) in self.rails.iter_mut().zip(work.held) {
            shares.into_iter().for_each(|(id, _)| rail.nonblocking().cancel_transfer(id));
        }
        moved?;
        notice.map_or(Ok(()), |notice| self.rails[0].send(&notice, deadline))
    }

    /// Waits until every rail has carried a request there and back, or has failed.
    fn probe(&mut self, deadline: Deadline) -> Result<()> {
        let mut probes = vec![Probe::Connecting; self.rails.len()];
        let waited = self.drive(deadline, "a rail to answer", |this| {
            for index in (0..this.rails.len()).rev() {
                if let Err(error) = probes[index].advance(&mut this.rails[index]) {
                    probes.remove(index);
                    this.give_up(index, error);
                }
            }
            this.require_rail().map(|()| probes.iter().all(|&probe| probe == Probe::Answered))
        });
        if let Err(error) = waited {
            for index in (0..self.rails.len()).rev() {
                if probes[index] != Probe::Answered {
                    self.give_up(index, error.clone());
                }
            }
        }
        self.require_rail()
    }

    fn give_up(&mut self, index: usize, error: Error) {
        self.rails.remove(index).nonblocking().abort();
        self.failures.push(error);
    }

    fn require_rail(&self) -> Result<()> {
        match self.failures.last() {
            _ if !self.rails.is_empty() => Ok(()),
            Some(last) => Err(no_rail_left(last)),
            None => Err(invalid("a stripe needs at least one rail")),
        }
    }

    /// Makes progress on every rail until `is_done`.
    fn drive(
        &mut self,
        deadline: Deadline,
        waiting_for: &str,
        mut is_done: impl FnMut(&mut Self) -> Result<bool>,
    ) -> Result<()> {
        self.require_rail()?;
        let mut pacer = self.rails[0].endpoint.pacer(deadline);
        let mut busy = true;
        while !is_done(self)? {
            if pacer.should_sleep(busy, waiting_for)? {
                self.sleep(deadline)?;
            }
            busy = false;
            for rail in &mut self.rails {
                // A device that fails takes only its own rails along.
                busy |= rail.progress().unwrap_or_else(|error| {
                    let mut peer = rail.nonblocking();
                    let (machine, verbs) = &mut peer.parts();
                    machine.fail(lost(Loss::Other, error), Certainty::Cause, verbs);
                    machine.end(verbs);
                    true
                });
            }
        }
        Ok(())
    }

    fn sleep(&mut self, mut deadline: Deadline) -> Result<()> {
        for rail in &mut self.rails {
            if !rail.endpoint.arm_device().unwrap_or(false) {
                return Ok(());
            }
            deadline = deadline.earliest(rail.endpoint.next_deadline());
        }
        let mut fds: Vec<_> =
            self.rails.iter().map(|rail| readable(rail.endpoint.as_fd())).collect();
        sleep_on(&mut fds, deadline)
    }
}

/// How far a new rail has got.
#[derive(Clone, Copy, PartialEq)]
enum Probe {
    Connecting,
    Sent(TransferId),
    Answered,
}

impl Probe {
    fn advance(&mut self, rail: &mut Connection) -> Result<()> {
        let mut peer = rail.nonblocking();
        *self = match *self {
            Self::Connecting if peer.is_connected()? => {
                Self::Sent(peer.start_transfer(Transfer::probe())?)
            }
            Self::Sent(id) if peer.try_finish_transfer(id)? => Self::Answered,
            unchanged => unchanged,
        };
        Ok(())
    }
}

/// A transfer that is being shared out.
struct Work {
    shares: Shares,
    /// By rail, the shares under way.
    held: Vec<VecDeque<(TransferId, Share)>>,
}

impl Work {
    /// Returns whether everything has landed.
    fn advance(&mut self, stripe: &mut Stripe) -> Result<bool> {
        let mut index = 0;
        while index < stripe.rails.len() {
            match self.feed(index, &mut stripe.rails[index]) {
                Ok(()) => index += 1,
                Err(error) if is_fault_of_transfer(&error) => return Err(error),
                Err(error) => {
                    let held = self.held.remove(index);
                    held.into_iter().for_each(|(_, share)| self.shares.put_back(share));
                    stripe.give_up(index, error);
                    index = 0;
                }
            }
        }
        stripe.require_rail()?;
        Ok(self.shares.is_empty() && self.held.iter().all(VecDeque::is_empty))
    }

    fn feed(&mut self, index: usize, rail: &mut Connection) -> Result<()> {
        let (mut peer, held) = (rail.nonblocking(), &mut self.held[index]);
        while let Some(&(id, _)) = held.front()
            && peer.try_finish_transfer(id)?
        {
            held.pop_front();
        }
        while held.len() < SHARES_PER_RAIL
            && peer.machine().is_open()?
            && let Some(started) = self.shares.start_next(|share| peer.start_transfer(share))?
        {
            held.push_back(started);
        }
        Ok(())
    }
}
