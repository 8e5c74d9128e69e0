//! READs and WRITEs that are cancelled at any moment, and whose memory both ends reuse at once.

use std::time::Duration;

use fastrand::Rng;
use rdma::transport::{Descriptor, Export, Plan, Transfer};
use rdma::{Access, OpaqueRegion, Result};

use crate::data::{self, pattern};
use crate::transport::{End, contents, region_of, reversal, reversed};
use crate::wire::Wire;

/// How long a transfer runs before it is cancelled: up to 16 ms, and mostly far less.
pub fn moment() -> Duration {
    Duration::from_micros(data::len(&mut Rng::new(), 14) as u64)
}

/// Gives what a region held, and fills it with other bytes.
pub fn reuse(region: &OpaqueRegion, bytes: &[u8]) -> Result<Vec<u8>> {
    let held = contents(region)?;
    region.write(0, bytes).map(|()| held)
}

/// Checks that each byte is the old one or the new one. Returns whether only a part has landed.
#[track_caller]
pub fn check_partial(end: &End<'_>, found: &[u8], old: &[u8], new: &[u8]) -> bool {
    const CHUNK: usize = 256;
    let mut expected = new.to_vec();
    for ((expected, found), old) in
        expected.chunks_mut(CHUNK).zip(found.chunks(CHUNK)).zip(old.chunks(CHUNK))
    {
        if found == old {
            expected.copy_from_slice(old);
        } else if found != expected {
            (0..old.len()).filter(|&at| found[at] == old[at]).for_each(|at| expected[at] = old[at]);
        }
    }
    end.check(found, &expected);
    found != old && found != new
}

pub fn run(mut wire: Wire, end: &mut End<'_>) -> Result<()> {
    let domain = wire.domain();
    for _ in end.rounds() {
        let (count, block) = (end.random.usize(100..600), 1 + data::len(&mut end.random, 11));
        let [old, new, reused] = [(); 3].map(|()| pattern(end.random.u64(..), count * block));
        let (writes, leads) = (end.random.bool(), end.leads());
        let is_target = writes != leads;
        let first = if is_target { old.clone() } else { reversed(&new, block) };
        let region = region_of(&domain, &first)?;

        let (held, is_whole, style);
        if leads {
            let theirs = Descriptor::from_bytes(&wire.receive()?)?;
            let direction = if writes { Transfer::write } else { Transfer::read };
            let transfer = direction(&region, &theirs, &reversal(count, block, 0)?);
            wire.cancel_after(transfer.notify("whole"), moment())?;
            // A WRITE that went on would carry these bytes to the peer, and a READ would spoil them.
            held = reuse(&region, &reused)?;
            style = wire.style().to_owned();
            wire.send(style.as_bytes(), false)?;
            is_whole = *wire.receive()? == [1];
            // Whatever is left of the transfer lands before this does.
            let spare = region_of(&domain, &[0])?;
            wire.transfer(Transfer::read(&spare, &theirs, &Plan::whole(1)?).notify("settled"))?;
            end.check(&contents(&spare)?, &reused[..1]);
        } else {
            let export = Export::new(&region, .., Access::READ | Access::WRITE, [&domain])?;
            wire.send(&export.descriptor().to_bytes(), false)?;
            let mut message = wire.receive()?;
            is_whole = *message == *b"whole";
            if is_whole {
                message = wire.receive()?;
            }
            style = String::from_utf8_lossy(&message).into_owned();
            held = reuse(&region, &reused)?;
            wire.send(&[u8::from(is_whole)][..], false)?;
            end.check(&wire.receive()?, b"settled");
        }
        end.check(&contents(&region)?, &reused);
        if !is_target {
            end.check(&held, &first);
        } else if is_whole {
            end.check(&held, &new);
        } else {
            let event = format!("cut_short/{}/{style}", if writes { "write" } else { "read" });
            end.session.count(&event, check_partial(end, &held, &old, &new));
        }
    }
    end.finish(wire)
}
