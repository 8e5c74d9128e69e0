//! `transfer-bw`: WRITEs a list of blocks, scattered over `--span` bytes at both ends.

use std::time::Duration;

use anyhow::{Context, Result};
use rdma::transport::{Block, Connection, Descriptor, Plan as List, Stripe, Transfer};
use rdma::{Access, OpaqueRegion};

use super::lead::metered;
use super::serve::unmetered;
use super::{Leader, Trial, in_time};
use crate::plan::Plan;
use crate::stats::{Measurement, Meter, Ticks};
use crate::supervise::{Activity, Workload};

/// A transfer may take the time limit, and this much more for each mebibyte.
const PER_MEBIBYTE: Duration = Duration::from_millis(100);

/// How many blocks one transfer has.
pub fn blocks(plan: &Plan, size: u32) -> usize {
    let fitting = plan.span / u64::from(size);
    fitting.min(plan.length.iterations().unwrap_or(u64::MAX)).clamp(1, List::MAX_BLOCKS as u64)
        as usize
}

/// For each place at the target, the local block that goes there. No two neighbours stay so.
fn scatter(count: usize) -> impl Iterator<Item = usize> {
    // A prime above any count, so that stepping by it visits every block once.
    let primes = [1_299_709, 1_299_721];
    let step = primes.into_iter().find(|prime| prime % count != 1).unwrap_or(primes[0]);
    (0..count).map(move |place| place * step % count)
}

fn allocate(trial: &Trial<'_>, connection: &Connection) -> Result<(OpaqueRegion, usize)> {
    let (tuning, count) = (&trial.options.tuning, blocks(&trial.options.plan, trial.size));
    let mut builder = connection.domain().region().remote_write();
    if tuning.relaxed_ordering {
        builder = builder.relaxed_ordering();
    }
    if tuning.huge_pages {
        builder = builder.huge_pages();
    }
    Ok((trial.adapter.allocate(&builder, count * trial.size as usize)?, count))
}

pub struct Mover<'a> {
    trial: Trial<'a>,
    stripe: Stripe,
    region: OpaqueRegion,
    target: Descriptor,
    count: usize,
    list: List,
    done: u64,
    meter: Meter,
}

impl<'a> Mover<'a> {
    pub(super) fn new(trial: Trial<'a>, mut rails: Vec<Connection>) -> Result<Self> {
        let ((region, count), mut bytes) = (allocate(&trial, &rails[0])?, Vec::new());
        for block in 0..count {
            if block == 0 || trial.options.plan.verify {
                trial.pattern(block as u64, &mut bytes);
            }
            region.write(block * bytes.len(), &bytes)?;
        }
        let target =
            rails[0].receive(patience(&trial, &region))?.context("the peer closed too early")?;
        let (target, list) = (Descriptor::from_bytes(&target)?, list(&trial, count, count)?);
        let meter = Meter::sender(0, None);
        let mut this = Self {
            trial,
            stripe: Stripe::new(rails)?,
            region,
            target,
            count,
            list,
            done: 0,
            meter,
        };
        // Once unmeasured, so that no page is touched for the first time while the clock runs.
        this.write(&this.list.clone())?;
        this.meter.start(trial.clock.now());
        Ok(this)
    }

    fn write(&mut self, list: &List) -> Result<()> {
        let transfer = Transfer::write(&self.region, &self.target, list).notify([]);
        Ok(self.stripe.transfer(transfer, patience(&self.trial, &self.region))?)
    }
}

fn patience(trial: &Trial<'_>, region: &OpaqueRegion) -> Duration {
    trial.patience + PER_MEBIBYTE * (region.len() >> 20) as u32
}

/// The first `wanted` of `count` scattered blocks.
fn list(trial: &Trial<'_>, count: usize, wanted: usize) -> Result<List> {
    let size = trial.size as usize;
    let blocks = scatter(count)
        .enumerate()
        .map(|(place, block)| Block::new(block * size, place * size, size));
    Ok(List::new(blocks.take(wanted))?)
}

impl Workload for Mover<'_> {
    fn advance(&mut self, until: Ticks) -> Result<bool> {
        while self.done < self.trial.limit() && self.trial.clock.now() < until {
            let count = (self.trial.limit() - self.done).min(self.count as u64);
            let list = match count as usize {
                all if all == self.count => self.list.clone(),
                rest => list(&self.trial, self.count, rest)?,
            };
            self.write(&list)?;
            self.done += count;
            self.meter.completed(count, self.trial.clock.now());
        }
        Ok(self.done == self.trial.limit())
    }

    metered!();
}

impl Leader for Mover<'_> {
    fn finish(mut self: Box<Self>) -> Result<()> {
        if let Some(error) = self.stripe.failures().first() {
            return Err(error.clone()).context("a rail failed, so the figure is of the others");
        }
        Ok(self.stripe.rails()[0].finish(self.trial.patience)?)
    }
}

/// The end that is written to. It hears only the notices.
pub struct Target<'a> {
    trial: Trial<'a>,
    rails: Vec<Connection>,
    region: OpaqueRegion,
    count: usize,
    done: u64,
}

impl<'a> Target<'a> {
    pub(super) fn new(trial: Trial<'a>, mut rails: Vec<Connection>) -> Result<Self> {
        let (region, count) = allocate(&trial, &rails[0])?;
        let descriptor = Descriptor::of_region(&region, Access::WRITE, [rails[0].domain()])?;
        rails[0].send(&descriptor.to_bytes(), trial.patience)?;
        Ok(Self { trial, rails, region, count, done: 0 })
    }

    fn verify(&self) -> Result<()> {
        let mut bytes = vec![0; self.trial.size as usize];
        scatter(self.count).enumerate().try_for_each(|(place, block)| {
            self.region.read(place * bytes.len(), &mut bytes)?;
            self.trial.check(block as u64, &bytes)
        })
    }
}

impl Workload for Target<'_> {
    fn advance(&mut self, until: Ticks) -> Result<bool> {
        let stretch = self.trial.deadline(until);
        while let Some(notice) = in_time(self.rails[0].receive(stretch))? {
            if notice.is_none() {
                return if self.trial.options.plan.verify { self.verify() } else { Ok(()) }
                    .map(|()| true);
            }
            self.done += self.count as u64;
            if stretch.has_passed() {
                break;
            }
        }
        self.rails.iter_mut().try_for_each(|rail| rail.progress().map(drop))?;
        Ok(false)
    }

    unmetered!();
}
