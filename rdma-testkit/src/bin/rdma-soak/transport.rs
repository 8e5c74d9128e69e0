//! Traffic on `rdma::transport`. Both ends of a session run the same function, and draw the same
//! numbers from their seed. What only one end decides comes from the thread's own generator.

use fastrand::Rng;
use rdma::transport::{Block, Descriptor, Export, Plan, Transfer};
use rdma::{Access, OpaqueRegion, ProtectionDomain, Result};

use crate::data::{self, check, pattern};
use crate::sessions::Temper;
use crate::watch::Session;
use crate::wire::Wire;
use crate::{cancels, rails, reconnects, streams};

pub type Traffic = fn(Wire, &mut End<'_>) -> Result<()>;

pub const KINDS: [(&str, Traffic); 7] = [
    ("messages", messages),
    ("calls", calls),
    ("stream", streams::run),
    ("transfers", transfers),
    ("cancels", cancels::run),
    ("reconnects", reconnects::run),
    ("rails", rails::run),
];

#[derive(Debug)]
pub struct End<'a> {
    pub session: &'a Session<'a>,
    pub random: Rng,
    pub is_client: bool,
    pub temper: Temper,
}

impl End<'_> {
    pub fn rounds(&mut self) -> std::ops::Range<u32> {
        0..self.random.u32(1..8)
    }

    /// Whether this end leads the next round, for which it waits its turn.
    pub fn leads(&mut self) -> bool {
        let leads = self.random.bool() == self.is_client;
        if leads {
            self.session.pause();
        }
        leads
    }

    #[track_caller]
    pub fn check(&self, found: &[u8], expected: &[u8]) {
        check(found, expected);
        self.session.step(found.len());
    }

    /// Closes, drops, or waits for the client to do one of those.
    pub fn finish(&self, mut wire: Wire) -> Result<()> {
        if !self.is_client {
            assert!(wire.receive_or_end()?.is_none(), "a message after the last");
        }
        if fastrand::bool() { wire.close() } else { Ok(()) }
    }
}

/// A burst of messages, from whichever end `sends`.
pub fn burst(wire: &mut Wire, end: &mut End<'_>, sends: bool) -> Result<()> {
    let (count, bits) = [(1, 21), (6, 18), (40, 14), (100, 7)][end.random.usize(..4)];
    for left in (0..end.random.u32(1..=count)).rev() {
        let message = data::next(&mut end.random, bits);
        if !sends {
            end.check(&wire.receive()?, &message);
        } else if !message.is_empty() && fastrand::u8(..4) == 0 {
            let mut buffer = wire.buffer(message.len())?;
            buffer.copy_from_slice(&message);
            wire.send(buffer, left > 0)?;
        } else {
            wire.send(&message, left > 0)?;
        }
    }
    Ok(())
}

fn messages(mut wire: Wire, end: &mut End<'_>) -> Result<()> {
    for _ in end.rounds() {
        let leads = end.leads();
        burst(&mut wire, end, leads)?;
    }
    end.finish(wire)
}

fn calls(mut wire: Wire, end: &mut End<'_>) -> Result<()> {
    for _ in end.rounds() {
        // Calls overtake each other, so each starts with its number.
        let request = |number, random: &mut Rng| [vec![number], data::next(random, 17)].concat();
        let (requests, replies): (Vec<_>, Vec<_>) = (0..end.random.u8(1..16))
            .map(|number| (request(number, &mut end.random), data::next(&mut end.random, 17)))
            .unzip();
        if end.leads() {
            for (found, expected) in wire.call_all(requests)?.iter().zip(&replies) {
                end.check(found, expected);
            }
            // So that the next round's calls cannot mix with these.
            wire.send("answered", false)?;
        } else {
            let open = requests.iter().map(|_| wire.receive_request());
            let mut open = open.collect::<Result<Vec<_>>>()?;
            fastrand::shuffle(&mut open);
            for request in open {
                end.check(&request, &requests[usize::from(request[0])]);
                wire.reply(&request, &replies[usize::from(request[0])])?;
            }
            end.check(&wire.receive()?, b"answered");
        }
    }
    end.finish(wire)
}

pub fn contents(region: &OpaqueRegion) -> Result<Vec<u8>> {
    let mut bytes = vec![0; region.len()];
    region.read(0, &mut bytes).map(|()| bytes)
}

/// A region that holds these bytes, and that transfers can use in either direction.
pub fn region_of(domain: &ProtectionDomain, bytes: &[u8]) -> Result<OpaqueRegion> {
    let region = domain.region().read_target().allocate(bytes.len())?;
    region.write(0, bytes).map(|()| region)
}

/// Moves local bytes to `offset` at the peer, or back, with the blocks in reverse order. No two
/// merge, so a few bytes make more requests than a queue holds, and there is time to interfere.
pub fn reversal(count: usize, block: usize, offset: usize) -> Result<Plan> {
    Plan::new((0..count).map(|n| Block::new(n * block, offset + (count - 1 - n) * block, block)))
}

/// What a [`reversal`] makes of these bytes.
pub fn reversed(bytes: &[u8], block: usize) -> Vec<u8> {
    bytes.rchunks(block).collect::<Vec<_>>().concat()
}

/// One end writes shuffled blocks into the other's memory, and reads new ones back.
fn transfers(mut wire: Wire, end: &mut End<'_>) -> Result<()> {
    let (domain, access) = (wire.domain(), Access::READ | Access::WRITE);
    for _ in end.rounds() {
        let block = 1 + data::len(&mut end.random, 18);
        let count = end.random.usize(1..=((1 << 19) / block).min(200));
        let mut places: Vec<_> = (0..count).map(|place| place * block).collect();
        end.random.shuffle(&mut places);
        let [there, back] = [(); 2].map(|()| pattern(end.random.u64(..), count * block));
        let gathered =
            |all: &[u8]| places.iter().map(|&at| &all[at..][..block]).collect::<Vec<_>>().concat();

        if end.leads() {
            let local = domain.region().read_target().allocate(there.len())?;
            local.write(0, &gathered(&there))?;
            let theirs = Descriptor::from_bytes(&wire.receive()?)?;
            let blocks = places.iter().enumerate().map(|(n, &at)| Block::new(n * block, at, block));
            let plan = Plan::new(blocks)?;
            wire.transfer(Transfer::write(&local, &theirs, &plan).notify("written"))?;
            end.check(&wire.receive()?, b"refilled");
            wire.transfer(Transfer::read(&local, &theirs, &plan))?;
            end.check(&contents(&local)?, &gathered(&back));
            wire.send("read", false)?;
            continue;
        }
        // In shared memory, a region's own key takes another route than an export's.
        let region = domain.region().remote_read().remote_write().allocate(there.len())?;
        let export = fastrand::bool().then(|| Export::new(&region, .., access, [&domain]));
        let export = export.transpose()?;
        let descriptor = match &export {
            Some(export) => export.descriptor().to_bytes(),
            None => Descriptor::of_region(&region, access, [&domain])?.to_bytes(),
        };
        wire.send(&descriptor, false)?;
        end.check(&wire.receive()?, b"written");
        end.check(&contents(&region)?, &there);
        region.write(0, &back)?;
        wire.send("refilled", false)?;
        end.check(&wire.receive()?, b"read");
        export.map_or(Ok(()), Export::revoke)?;
        end.check(&region.revoke()?, &back);
    }
    end.finish(wire)
}
