use std::collections::VecDeque;
use std::net::SocketAddr;
use std::ops::Range;
use std::os::fd::AsFd;

use super::super::errors::{invalid, lost};
use super::super::joining::random;
use super::super::waiting::{readable, sleep_on};
use super::super::{Connection, Settings};
use super::{Transfer, TransferId};
use crate::{Context, Deadline, Error, ErrorKind, OpaqueRegion, ProtectionDomain, Result};

/// A rail takes work in shares of up to so many bytes and requests, and holds so many at once.
const SHARE_LEN: usize = 2 << 20;
const SHARE_REQUESTS: usize = 64;
const SHARES_PER_RAIL: usize = 3;

/// Several connections to one peer, its *rails*, which share the work of each transfer.
///
/// A faster rail takes more. When one fails, the others move what it had not confirmed. The peer
/// accepts them as ordinary connections, and exports its memory to the domains of all.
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
        let (deadline, first_label) = (deadline.into(), random() as u32);
        let mut stripe = Stripe { rails: Vec::new(), failures: Vec::new() };
        let mut domains = Vec::from_iter(self.domain.clone());
        for (index, (context, address)) in (0u32..).zip(paths) {
            let label = 1 + (first_label % 0xf_0000 + index) % 0xf_ffff;
            let dialled = domain_on(context, &mut domains).and_then(|domain| {
                let settings =
                    self.clone().domain(&domain).queue_pairs(|pairs| pairs.flow_label(label));
                let mut endpoint = Box::new(settings.endpoint(context, 1)?);
                Ok(Connection { id: endpoint.connect(address, deadline)?, endpoint })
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
        self.rails.iter().try_for_each(|rail| region.register_in(rail.domain()))
    }

    /// Runs a transfer over all rails. Its notice goes over the first that is left.
    ///
    /// # Errors
    ///
    /// Fails as [`Connection::transfer`] does, but of lost connections only when the last is.
    pub fn transfer(
        &mut self,
        mut transfer: Transfer,
        deadline: impl Into<Deadline>,
    ) -> Result<()> {
        let deadline = deadline.into();
        let notice = transfer.notice.take();
        let held = self.rails.iter().map(|_| VecDeque::new()).collect();
        let mut work = Work { waiting: [transfer.pieces.clone()].into(), transfer, held };
        let moved = self.drive(deadline, "a transfer", |this| work.advance(this));
        for (rail, shares) in self.rails.iter_mut().zip(work.held) {
            shares.into_iter().for_each(|(id, _)| rail.nonblocking().cancel_transfer(id));
        }
        moved?;
        notice.map_or(Ok(()), |notice| self.rails[0].send(&notice, deadline))
    }

    /// Waits until every rail has carried a request there and back, or has failed.
    fn probe(&mut self, deadline: Deadline) -> Result<()> {
        let has_answered = |rail: &mut Connection| {
            let mut peer = rail.nonblocking();
            let (channel, common) = peer.parts();
            channel.prove(common)
        };
        let waited = self.drive(deadline, "a rail to answer", |this| {
            let mut all = true;
            for index in (0..this.rails.len()).rev() {
                match has_answered(&mut this.rails[index]) {
                    Ok(answered) => all &= answered,
                    Err(error) => this.give_up(index, error),
                }
            }
            this.require_rail().map(|()| all)
        });
        if let Err(error) = waited {
            for index in (0..self.rails.len()).rev() {
                if !has_answered(&mut self.rails[index]).unwrap_or(false) {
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
            Some(last) => {
                Err(Error::new(last.kind(), format!("no rail is left; of the last: {last}")))
            }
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
                    let (channel, common) = peer.parts();
                    channel.fail(lost(error), common);
                    channel.end(common);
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

/// A transfer that is being shared out.
struct Work {
    transfer: Transfer,
    /// The pieces that no rail has.
    waiting: VecDeque<Range<usize>>,
    /// By rail, the shares under way.
    held: Vec<VecDeque<(TransferId, Range<usize>)>>,
}

impl Work {
    /// Returns whether everything has landed.
    fn advance(&mut self, stripe: &mut Stripe) -> Result<bool> {
        let mut index = 0;
        while index < stripe.rails.len() {
            match self.feed(index, &mut stripe.rails[index]) {
                Ok(()) => index += 1,
                Err(error) if is_mistake(&error) => return Err(error),
                Err(error) => {
                    self.waiting
                        .extend(self.held.remove(index).into_iter().map(|(_, share)| share));
                    stripe.give_up(index, error);
                    index = 0;
                }
            }
        }
        stripe.require_rail()?;
        Ok(self.waiting.is_empty() && self.held.iter().all(VecDeque::is_empty))
    }

    fn feed(&mut self, index: usize, rail: &mut Connection) -> Result<()> {
        let mut peer = rail.nonblocking();
        while let Some(&(id, _)) = self.held[index].front()
            && peer.try_finish_transfer(id)?
        {
            self.held[index].pop_front();
        }
        while self.held[index].len() < SHARES_PER_RAIL
            && peer.parts().0.is_open()?
            && let Some(waiting) = self.waiting.front_mut()
        {
            let pieces = self.transfer.plan.pieces()[waiting.clone()].iter().take(SHARE_REQUESTS);
            let totals = pieces.scan(0, |len, piece| {
                *len += piece.len;
                Some(*len)
            });
            let count = totals.take_while(|&len| len <= SHARE_LEN).count();
            let share = waiting.start..waiting.start + count;
            let id =
                peer.start_transfer(Transfer { pieces: share.clone(), ..self.transfer.clone() })?;
            waiting.start = share.end;
            if share.end == waiting.end {
                self.waiting.pop_front();
            }
            self.held[index].push_back((id, share));
        }
        Ok(())
    }
}

/// Whether the transfer is at fault, and not the rail.
fn is_mistake(error: &Error) -> bool {
    use ErrorKind::*;
    matches!(error.kind(), InvalidInput | PermissionDenied | WrongDomain | Unsupported(_))
}
