//! The loops of the end that measures messages, streams and calls.

use std::io::{self, Read, Write};

use anyhow::{Result, bail, ensure};
use rdma::transport::{Body, Connection, Stream};
use rdma::{Deadline, SharedBuffer};

use super::{Leader, Trial, in_time};
use crate::plan::Test;
use crate::stats::{Measurement, Meter, Samples, Ticks};
use crate::supervise::{Activity, Workload};

/// Longer messages are sent from registered memory, with no copy.
pub(super) const LONGEST_COPIED: u32 = 8192;

/// The longest counted run whose round trips are only stored until it is over, as perftest does.
const MOST_STORED: u64 = 1 << 20;

/// What the leader sends.
struct Source<'a> {
    trial: Trial<'a>,
    bytes: Vec<u8>,
    registered: Option<SharedBuffer>,
}

impl<'a> Source<'a> {
    fn new(trial: Trial<'a>, connection: &Connection) -> Result<Self> {
        let mut bytes = Vec::new();
        trial.pattern(0, &mut bytes);
        let registers = trial.size > LONGEST_COPIED && !trial.options.plan.verify;
        let registered = registers.then(|| connection.domain().buffer_from(&bytes)).transpose()?;
        Ok(Self { trial, bytes, registered: registered.map(rdma::Buffer::freeze) })
    }

    #[inline(always)]
    fn message(&mut self, number: u64) -> Body<'_> {
        if let Some(buffer) = &self.registered {
            return buffer.clone().into();
        }
        if self.trial.options.plan.verify {
            self.trial.pattern(number, &mut self.bytes);
        }
        (&self.bytes).into()
    }
}

/// How many messages to send between readings of the clock.
fn stride(size: u32) -> u64 {
    (65_536 / u64::from(size)).clamp(1, 256)
}

/// The times of round trips.
struct Trips {
    /// Those that are not yet among the samples. It never grows.
    stored: Vec<Ticks>,
    samples: Samples,
}

impl Trips {
    fn new(trial: Trial<'_>) -> Self {
        let count = trial.options.plan.length.iterations();
        // Written once, so that no round trip meets a page fault.
        let mut stored =
            vec![Ticks::MAX; count.filter(|&n| n <= MOST_STORED).unwrap_or(0) as usize];
        stored.clear();
        let kept = trial.options.output.samples.and(count);
        Self { stored, samples: Samples::new(kept.map(|n| n as usize)) }
    }

    #[inline(always)]
    fn record(&mut self, trip: Ticks) {
        match self.stored.len() < self.stored.capacity() {
            true => self.stored.push(trip),
            false => self.samples.record(trip),
        }
    }

    fn take(&mut self) -> Samples {
        self.stored.drain(..).for_each(|trip| self.samples.record(trip));
        std::mem::replace(&mut self.samples, Samples::new(None))
    }
}

/// `msg-lat` and `call-lat`.
pub struct PingPong<'a> {
    trial: Trial<'a>,
    connection: Connection,
    source: Source<'a>,
    done: u64,
    taken_at: u64,
    trips: Trips,
}

impl<'a> PingPong<'a> {
    pub(super) fn new(trial: Trial<'a>, connection: Connection) -> Result<Self> {
        let (source, trips) = (Source::new(trial, &connection)?, Trips::new(trial));
        Ok(Self { trial, connection, source, done: 0, taken_at: 0, trips })
    }
}

impl Workload for PingPong<'_> {
    fn advance(&mut self, until: Ticks) -> Result<bool> {
        let Self { trial, connection, source, trips, .. } = self;
        let (calls, limit, mut last) =
            (trial.options.plan.test == Test::CallLat, trial.limit(), None);
        while self.done < limit {
            let now = trial.clock.now();
            let trip = last.replace(now).map(|last| now.saturating_sub(last));
            if calls {
                trip.inspect(|&trip| trips.record(trip));
                let reply = connection.call(source.message(self.done), trial.patience)?;
                trial.check(self.done, &reply)?;
            } else {
                connection.send(source.message(self.done), trial.patience)?;
                // This is done while the message is on its way.
                trip.inspect(|&trip| trips.record(trip));
                match connection.receive(trial.patience) {
                    Ok(Some(ref answer)) => trial.check(self.done, answer)?,
                    Ok(None) => bail!("the peer closed too early"),
                    Err(error) => return Err(error.into()),
                }
            }
            self.done += 1;
            if now >= until {
                break;
            }
        }
        last.inspect(|last| trips.record(trial.clock.now().saturating_sub(*last)));
        Ok(self.done == limit)
    }

    fn progress(&self) -> (u64, u64) {
        (self.done, self.trial.limit())
    }

    fn take(&mut self) -> Measurement {
        let messages = self.done - std::mem::replace(&mut self.taken_at, self.done);
        Measurement { messages, samples: Some(self.trips.take()), ..Measurement::default() }
    }

    fn activity(&self) -> Activity {
        Activity::Working
    }
}

impl Leader for PingPong<'_> {
    fn finish(self: Box<Self>) -> Result<()> {
        Ok(self.connection.close(self.trial.patience)?)
    }
}

/// Implements the rest of `Workload` for a loop with a `meter` and a count of what is `done`.
macro_rules! metered {
    () => {
        fn progress(&self) -> (u64, u64) {
            (self.done, self.trial.limit())
        }

        fn take(&mut self) -> Measurement {
            self.meter.take()
        }

        fn activity(&self) -> Activity {
            Activity::Working
        }
    };
}
pub(super) use metered;

/// `msg-bw`. A counted run ends when the peer says that it has taken every message.
pub struct Sender<'a> {
    trial: Trial<'a>,
    connection: Connection,
    source: Source<'a>,
    done: u64,
    meter: Meter,
    confirmed: bool,
}

impl<'a> Sender<'a> {
    pub(super) fn new(trial: Trial<'a>, connection: Connection) -> Result<Self> {
        let source = Source::new(trial, &connection)?;
        let meter = Meter::sender(trial.clock.now(), None);
        Ok(Self { trial, connection, source, done: 0, meter, confirmed: false })
    }

    fn confirm(&mut self) -> Result<()> {
        if !std::mem::replace(&mut self.confirmed, true) {
            self.connection.finish(self.trial.patience)?;
            let count = self.connection.receive(self.trial.patience)?;
            let all = count.is_some_and(|count| *count == self.done.to_le_bytes());
            ensure!(all, "the peer did not receive all {} messages", self.done);
        }
        Ok(())
    }
}

impl Workload for Sender<'_> {
    fn advance(&mut self, until: Ticks) -> Result<bool> {
        let (trial, limit) = (self.trial, self.trial.limit());
        while self.done < limit {
            let count = stride(trial.size).min(limit - self.done);
            for number in self.done..self.done + count {
                self.connection.enqueue(self.source.message(number), trial.patience)?;
            }
            self.done += count;
            let now = trial.clock.now();
            self.meter.completed(count, now);
            if now >= until {
                return Ok(false);
            }
        }
        self.confirm()?;
        self.meter.completed(0, trial.clock.now());
        Ok(true)
    }

    metered!();
}

impl Leader for Sender<'_> {
    fn finish(mut self: Box<Self>) -> Result<()> {
        self.confirm()?;
        Ok(self.connection.close(self.trial.patience)?)
    }
}

/// `stream-bw`, which ends likewise.
pub struct Writer<'a> {
    trial: Trial<'a>,
    stream: Stream,
    bytes: Vec<u8>,
    done: u64,
    meter: Meter,
    confirmed: bool,
}

impl<'a> Writer<'a> {
    pub(super) fn new(trial: Trial<'a>, connection: Connection) -> Self {
        let (mut stream, mut bytes) = (Stream::from(connection), Vec::new());
        stream.set_read_timeout(Some(trial.patience));
        stream.set_write_timeout(Some(trial.patience));
        trial.pattern(0, &mut bytes);
        Self {
            trial,
            stream,
            bytes,
            done: 0,
            meter: Meter::sender(trial.clock.now(), None),
            confirmed: false,
        }
    }

    fn confirm(&mut self) -> io::Result<()> {
        if !std::mem::replace(&mut self.confirmed, true) {
            let mut count = [0; 8];
            self.stream.shutdown()?;
            self.stream.read_exact(&mut count)?;
            if count != self.done.to_le_bytes() {
                return Err(io::Error::other("the peer did not receive all that was written"));
            }
        }
        Ok(())
    }
}

impl Workload for Writer<'_> {
    fn advance(&mut self, until: Ticks) -> Result<bool> {
        while self.done < self.trial.limit() {
            if self.trial.options.plan.verify {
                self.trial.pattern(self.done, &mut self.bytes);
            }
            self.stream.write_all(&self.bytes)?;
            self.done += 1;
            let now = self.trial.clock.now();
            self.meter.completed(1, now);
            if now >= until {
                return Ok(false);
            }
        }
        self.confirm()?;
        self.meter.completed(0, self.trial.clock.now());
        Ok(true)
    }

    metered!();
}

impl Leader for Writer<'_> {
    fn finish(mut self: Box<Self>) -> Result<()> {
        self.confirm()?;
        Ok(self.stream.close(self.trial.patience)?)
    }
}

/// `call-rate`: keeps `-t` calls open.
pub struct Caller<'a> {
    trial: Trial<'a>,
    connection: Connection,
    source: Source<'a>,
    started: u64,
    done: u64,
    meter: Meter,
}

impl<'a> Caller<'a> {
    pub(super) fn new(trial: Trial<'a>, connection: Connection) -> Result<Self> {
        let source = Source::new(trial, &connection)?;
        let meter = Meter::sender(trial.clock.now(), None);
        Ok(Self { trial, connection, source, started: 0, done: 0, meter })
    }
}

impl Workload for Caller<'_> {
    fn advance(&mut self, until: Ticks) -> Result<bool> {
        let (trial, stretch) = (self.trial, self.trial.deadline(until));
        while self.done < trial.limit() {
            while self.started < trial.limit() && self.connection.nonblocking().can_call()? {
                self.connection.start_call(self.source.message(self.started), Deadline::NEVER)?;
                self.started += 1;
            }
            let (before, mut next) = (self.done, in_time(self.connection.next_reply(stretch))?);
            // Our peer answers in order.
            while let Some((_, reply)) = next {
                trial.check(self.done, &reply?)?;
                self.done += 1;
                next = self.connection.nonblocking().try_next_reply();
            }
            let now = trial.clock.now();
            self.meter.completed(self.done - before, now);
            if now >= until {
                break;
            }
        }
        Ok(self.done == trial.limit())
    }

    metered!();
}

impl Leader for Caller<'_> {
    fn finish(mut self: Box<Self>) -> Result<()> {
        for _ in self.done..self.started {
            self.connection.next_reply(self.trial.patience)?.1?;
        }
        Ok(self.connection.close(self.trial.patience)?)
    }
}
