//! Several tasks' transfers on an `AsyncStripe`, whose rails are ended under them.
//!
//! The session's own connection carries the addresses, the descriptors and the cues. The server's
//! rails are on blocking endpoints, since only those can abort a connection.

use std::net::SocketAddr;
use std::thread::sleep;
use std::time::Duration;

use fastrand::Rng;
use rdma::transport::{
    AsyncEndpoint, AsyncStripe, Descriptor, Endpoint, Event, Export, PeerId, Transfer,
};
use rdma::{Access, Deadline, ErrorKind, OpaqueRegion, Result};
use tokio::task::JoinHandle;

use crate::cancels::{check_partial, moment, reuse};
use crate::data::{self, pattern};
use crate::transport::{End, contents, region_of, reversal, reversed};
use crate::wire::{RUNTIME, Wire, ended_early, within};

const RAILS: usize = 2;
/// An endpoint's places: for its rail, and for those before it that are still closing.
const PLACES: usize = 16;
/// How long the server waits for a cue before it looks at its rails again.
const GLANCE: Duration = Duration::from_millis(2);
/// How many looks it gives a notice that its adapter has confirmed.
const MOST_GLANCES: u32 = 1000;

#[derive(Clone, Copy, PartialEq)]
enum Work {
    Write,
    Read,
    CancelledRead,
}

/// One task's transfer, which has a part of the server's region to itself.
struct Task {
    work: Work,
    count: usize,
    block: usize,
    offset: usize,
    /// What is to be moved, as the client has it, and what lies where it is to land.
    new: Vec<u8>,
    old: Vec<u8>,
}

fn tasks(random: &mut Rng) -> Vec<Task> {
    let (tasks, mut offset) = (random.usize(2..6), 0);
    let task = |_| {
        let work = [Work::Write, Work::Write, Work::Read, Work::CancelledRead][random.usize(..4)];
        let (count, block) = (random.usize(1..300), 1 + data::len(random, 9));
        let [new, old] = [(); 2].map(|()| pattern(random.u64(..), count * block));
        offset += new.len();
        Task { work, count, block, offset: offset - new.len(), new, old }
    };
    (0..tasks).map(task).collect()
}

pub fn run(mut wire: Wire, end: &mut End<'_>) -> Result<()> {
    let (settings, domain) = (end.temper.settings(), wire.domain());
    let endpoints = (0..RAILS).map(|_| settings.endpoint(domain.context(), PLACES));
    let endpoints = endpoints.collect::<Result<_>>()?;
    if end.is_client {
        visit(&mut wire, endpoints, end)
    } else {
        serve(&mut wire, endpoints, end)
    }?;
    end.finish(wire)
}

fn visit(wire: &mut Wire, endpoints: Vec<Endpoint>, end: &mut End<'_>) -> Result<()> {
    let mut paths = Vec::new();
    for endpoint in endpoints {
        let address: SocketAddr =
            String::from_utf8_lossy(&wire.receive()?).parse().expect("an address");
        paths.push((within(None, async { AsyncEndpoint::new(endpoint) })?, address));
    }
    let stripe = within(None, AsyncStripe::connect(paths.iter().map(|(it, to)| (it, *to))))?;
    let (domain, limit) = (paths[0].0.domain(), end.temper.limit());
    let mut rails = within(limit, stripe.wait_for_rails(RAILS))?;
    wire.send("connected", false)?;

    for round in end.rounds() {
        end.session.pause();
        wire.send("more", false)?;
        let (tasks, theirs) = (tasks(&mut end.random), Descriptor::from_bytes(&wire.receive()?)?);
        let mut prepared = Vec::new();
        for (number, task) in tasks.iter().enumerate() {
            let writes = task.work == Work::Write;
            let local = region_of(&domain, if writes { &task.new } else { &task.old })?;
            stripe.register(&local)?;
            let plan = reversal(task.count, task.block, task.offset)?;
            let transfer = match writes {
                true => Transfer::write(&local, &theirs, &plan).notify([round as u8, number as u8]),
                false => Transfer::read(&local, &theirs, &plan),
            };
            prepared.push((transfer, local, task));
        }
        wire.send("cut", false)?;
        let spawn = |(transfer, local, task): &(Transfer, OpaqueRegion, &Task)| {
            let reused = (task.work == Work::CancelledRead).then(|| task.old.clone());
            RUNTIME.spawn(carry_out(stripe.clone(), transfer.clone(), local.clone(), reused))
        };
        let running: Vec<_> = prepared.iter().map(spawn).collect();
        if fastrand::u8(..3) == 0 {
            sleep(moment());
            let _the_server_may_abort_it = within(limit, rails[fastrand::usize(..RAILS)].close());
        }
        let outcomes = running.into_iter().map(|task| join(task, &paths, wire, end));
        let outcomes = outcomes.collect::<Result<Vec<_>>>()?;
        end.session.count("rails_lost", outcomes.iter().any(|it| it.lost_a_rail));

        let known: Vec<_> = rails.iter().map(|rail| rail.session()).collect();
        rails = within(limit, stripe.wait_for_rails(RAILS))?;
        for rail in &rails {
            end.session.count("rails_redialled", !known.contains(&rail.session()));
        }
        wire.send("moved", false)?;
        end.check(&wire.receive()?, b"checked");
        for ((_, local, task), Carried { held, .. }) in prepared.iter().zip(outcomes) {
            if task.work == Work::CancelledRead {
                end.session
                    .count("cut_short/stripe", check_partial(end, &held, &task.old, &task.new));
                end.check(&contents(local)?, &task.old);
            } else {
                end.check(&held, &task.new);
            }
        }
    }
    Ok(())
}

/// Waits for a task. On a lossy link and a busy machine that can take minutes, so both ends count it
/// as a step whenever bytes have moved.
fn join(
    mut task: JoinHandle<Result<Carried>>,
    paths: &[(AsyncEndpoint, SocketAddr)],
    wire: &mut Wire,
    end: &End<'_>,
) -> Result<Carried> {
    let moved = || -> u64 {
        let statistics = paths.iter().map(|(endpoint, _)| endpoint.statistics());
        statistics.map(|it| it.bytes_read + it.bytes_written).sum()
    };
    loop {
        let before = moved();
        if let Ok(outcome) = within(Some(Duration::from_secs(1)), async { Ok((&mut task).await) }) {
            return outcome.unwrap();
        }
        if moved() > before {
            end.session.step(0);
            wire.send("moving", false)?;
        }
    }
}

struct Carried {
    /// What the local region held as the transfer ended.
    held: Vec<u8>,
    /// Whether a rail ended while it ran.
    lost_a_rail: bool,
}

/// Runs a transfer, or cancels it if there are bytes with which its memory is to be `reused`.
async fn carry_out(
    stripe: AsyncStripe,
    transfer: Transfer,
    local: OpaqueRegion,
    reused: Option<Vec<u8>>,
) -> Result<Carried> {
    let (rails, mut transfer) = (stripe.rails(), stripe.start_transfer(transfer)?);
    let held = if let Some(bytes) = reused {
        tokio::time::sleep(moment()).await;
        match transfer.cancel().await {
            // A rail that has ended fails the cancel, and still nothing more may land here.
            Err(error)
                if !matches!(error.kind(), ErrorKind::ConnectionLost | ErrorKind::Closed) =>
            {
                return Err(error);
            }
            _ => reuse(&local, &bytes)?,
        }
    } else {
        (&mut transfer).await?;
        assert_eq!(transfer.transferred(), local.len() as u64, "the count of bytes moved");
        contents(&local)?
    };
    Ok(Carried { held, lost_a_rail: rails.iter().any(|rail| rail.is_closed()) })
}

/// The server's ends of the rails, each with the index of its endpoint.
struct Rails {
    endpoints: Vec<Endpoint>,
    peers: Vec<(usize, PeerId)>,
}

impl Rails {
    /// Accepts new rails, lets go of those that have ended, and gives the notices that have come.
    fn tend(&mut self) -> Result<Vec<Vec<u8>>> {
        for (index, endpoint) in self.endpoints.iter_mut().enumerate() {
            endpoint.progress()?;
            while let Some(event) = endpoint.try_next() {
                if let Event::Incoming(client) = event {
                    self.peers.push((index, endpoint.accept(client)?));
                }
            }
        }
        let mut notices = Vec::new();
        self.peers.retain(|&(index, id)| {
            let mut peer = self.endpoints[index].peer(id).expect("a rail that was not removed");
            let stands = loop {
                match peer.try_receive() {
                    Ok(Some(notice)) => notices.push(notice.to_vec()),
                    outcome => break outcome.is_ok(),
                }
            };
            if !stands {
                self.endpoints[index].remove(id);
            }
            stands
        });
        Ok(notices)
    }

    /// Tends the rails until the client has given this cue.
    fn until(
        &mut self,
        cue: &str,
        wire: &mut Wire,
        end: &End<'_>,
        mut notice: impl FnMut(&[u8]) -> Result<()>,
    ) -> Result<()> {
        loop {
            self.tend()?.iter().try_for_each(|it| notice(it))?;
            match wire.receive_within(Some(GLANCE)) {
                Err(error) if error.kind() == ErrorKind::TimedOut => {}
                Ok(Some(message)) if *message == *b"moving" => end.session.step(0),
                found => {
                    end.check(&found?.ok_or_else(ended_early)?, cue.as_bytes());
                    return Ok(());
                }
            }
        }
    }

    /// Aborts or closes one, or by chance none.
    fn cut(&mut self) -> Result<()> {
        let Some(&(index, id)) = fastrand::choice(&self.peers) else { return Ok(()) };
        let mut peer = self.endpoints[index].peer(id)?;
        match fastrand::u8(..4) {
            0 | 1 => peer.abort(),
            2 => peer.start_close(Deadline::NEVER),
            _ => {}
        }
        Ok(())
    }
}

fn serve(wire: &mut Wire, mut endpoints: Vec<Endpoint>, end: &mut End<'_>) -> Result<()> {
    let any_port = (crate::device::facts().address, 0);
    for endpoint in &mut endpoints {
        wire.send(endpoint.listen(any_port)?.to_string().as_bytes(), false)?;
    }
    let domains: Vec<_> = endpoints.iter().map(|it| it.domain().clone()).collect();
    let mut rails = Rails { endpoints, peers: Vec::new() };
    rails.until("connected", wire, end, |_| panic!("a notice before any transfer"))?;

    for round in end.rounds() {
        // The client may be on hold, and tending the rails meanwhile would use the processor.
        end.check(&wire.receive()?, b"more");
        let tasks = tasks(&mut end.random);
        let last: Vec<_> = tasks.iter().map(|task| reversed(&task.new, task.block)).collect();
        let first = tasks.iter().zip(&last);
        let first =
            first.map(|(task, last)| if task.work == Work::Write { &task.old[..] } else { last });
        // A new region each round, since WRITEs of a lost rail may land at any later time.
        let region = region_of(&domains[0], &first.collect::<Vec<_>>().concat())?;
        let export = Export::new(&region, .., Access::READ | Access::WRITE, &domains)?;
        wire.send(&export.descriptor().to_bytes(), false)?;

        let mut awaited: Vec<_> = tasks.iter().map(|task| task.work == Work::Write).collect();
        let notice = |awaited: &mut [bool], notice: &[u8]| {
            // One may come twice, and then as late as the next round.
            if notice[0] == round as u8 {
                let number = usize::from(notice[1]);
                awaited[number] = false;
                end.check(
                    &contents(&region)?[tasks[number].offset..][..last[number].len()],
                    &last[number],
                );
            }
            Ok(())
        };
        end.check(&wire.receive()?, b"cut");
        sleep(moment());
        rails.cut()?;
        rails.until("moved", wire, end, |it| notice(&mut awaited, it))?;
        for glance in 0.. {
            rails.tend()?.iter().try_for_each(|it| notice(&mut awaited, it))?;
            if !awaited.contains(&true) {
                break;
            }
            assert!(glance < MOST_GLANCES, "{}: a notice never came", end.session.description());
            sleep(GLANCE);
        }
        end.check(&contents(&region)?, &last.concat());
        wire.send("checked", false)?;
    }
    Ok(())
}
