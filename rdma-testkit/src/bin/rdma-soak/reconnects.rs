//! Messages in both directions, on a connection that is given up and made again in mid-stream.
//!
//! Each end sends again what the library says was undelivered, and expects every message of the
//! other's exactly once and in order.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Mutex;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::Duration;

use rdma::transport::Incoming;
use rdma::{Error, ErrorKind, Result};

use crate::data;
use crate::sessions::Temper;
use crate::transport::End;
use crate::wire::{Wire, ended_early};

/// How often the client gives a healthy connection up, at most.
const MOST_CUTS: usize = 3;
/// How many losses that nobody planned a session with a victim outlives.
const MOST_ACCIDENTS: usize = 2;
/// How often a waiting server looks for its client's return, which may be the first that it hears.
const GLANCE: Duration = Duration::from_millis(100);

static SERVERS: Mutex<BTreeMap<u64, Sender<Incoming>>> = Mutex::new(BTreeMap::new());

/// Gives a client to the server of the session that it resumes, or turns it down.
pub fn pass_on(session: u64, client: Incoming) {
    if let Some(server) = SERVERS.lock().unwrap().get(&session) {
        let _has_just_ended = server.send(client);
    }
}

/// Where a session's client arrives when it comes back.
struct Door(u64, Receiver<Incoming>);

impl Door {
    fn open(session: u64) -> Self {
        let (sender, receiver) = channel();
        SERVERS.lock().unwrap().insert(session, sender);
        Self(session, receiver)
    }
}

impl Drop for Door {
    fn drop(&mut self) {
        SERVERS.lock().unwrap().remove(&self.0);
    }
}

/// The messages of both ends, each with its place in the whole, and how far this end has got.
#[derive(Default)]
struct Script {
    ours: Vec<(usize, Vec<u8>)>,
    theirs: Vec<(usize, Vec<u8>)>,
    sent: usize,
    taken: usize,
    /// Whether a send has failed, which may have been after its message was counted.
    is_unsure: bool,
}

impl Script {
    fn new(end: &mut End<'_>) -> Self {
        let mut senders = Vec::new();
        for _ in end.rounds() {
            let (count, bits) = [(4, 18), (20, 14), (60, 7)][end.random.usize(..3)];
            senders.extend(vec![(end.random.bool(), bits); end.random.usize(1..=count)]);
        }
        // Once the client has the last of these, it knows that both ends have had everything.
        senders.extend([(true, 2), (false, 2)]);
        let mut script = Self::default();
        for (place, (is_client, bits)) in senders.into_iter().enumerate() {
            // The number tells even empty messages apart.
            let message = [&place.to_be_bytes()[..], &data::next(&mut end.random, bits)].concat();
            let list =
                if is_client == end.is_client { &mut script.ours } else { &mut script.theirs };
            list.push((place, message));
        }
        script
    }

    fn is_done(&self) -> bool {
        (self.sent, self.taken) == (self.ours.len(), self.theirs.len())
    }

    /// Sends or takes one message. Returns false once the peer has closed after the last.
    fn step(&mut self, wire: &mut Wire, end: &End<'_>, limit: Option<Duration>) -> Result<bool> {
        let due = self.theirs.get(self.taken);
        let is_next = |(place, _): &&(usize, _)| due.is_none_or(|(theirs, _)| place < theirs);
        if let Some((_, message)) = self.ours.get(self.sent).filter(is_next) {
            let sent = wire.send_within(message, limit);
            self.is_unsure |= sent.as_ref().is_err_and(|it| it.kind() != ErrorKind::TimedOut);
            return sent.map(|()| self.sent += 1).map(|()| true);
        }
        match (wire.receive_within(limit)?, due) {
            (Some(found), Some((_, expected))) => end.check(&found, expected),
            (Some(_), None) => panic!("a message after the last"),
            (None, Some(_)) => return Err(ended_early()),
            (None, None) => return Ok(false),
        }
        self.taken += 1;
        Ok(true)
    }

    fn rewind(&mut self, undelivered: Range<u64>, end: &End<'_>) {
        // The client's first message was its greeting.
        let number = |count: u64| (count - u64::from(end.is_client)) as usize;
        let (first, last) = (number(undelivered.start), number(undelivered.end));
        let counted = self.sent..=self.sent + usize::from(self.is_unsure);
        assert!(
            first <= last && counted.contains(&last),
            "{undelivered:?} are undelivered, of {counted:?} messages sent"
        );
        (self.sent, self.is_unsure) = (first, false);
        end.session.count("resent", first < last);
        end.session.step(0);
    }
}

pub fn run(mut wire: Wire, end: &mut End<'_>) -> Result<()> {
    let script = Script::new(end);
    let server_aborts = end.random.bool();
    let losses =
        usize::from(server_aborts) + if end.temper == Temper::Wary { MOST_ACCIDENTS } else { 0 };
    if end.is_client {
        end.check(&wire.call_all(vec![Vec::new()])?[0], b"door open");
        visit(&mut wire, script, losses, end)?;
    } else {
        let door = Door::open(wire.session());
        // A call, since those are not counted among the messages.
        let request = wire.receive_request()?;
        wire.reply(&request, b"door open")?;
        serve(&mut wire, script, &door, server_aborts, end)?;
    }
    if fastrand::bool() { wire.close() } else { Ok(()) }
}

/// Outlives so many `losses`, beside the connections that it gives up itself.
fn visit(wire: &mut Wire, mut script: Script, mut losses: usize, end: &End<'_>) -> Result<()> {
    let (mut cuts, steps) = (MOST_CUTS, script.ours.len() + script.theirs.len());
    while !script.is_done() {
        end.session.pause();
        match script.step(wire, end, None) {
            Ok(_) if cuts > 0 && !script.is_done() && fastrand::usize(..steps) < 2 => cuts -= 1,
            Ok(_) => continue,
            Err(error) if losses > 0 && error.kind() == ErrorKind::ConnectionLost => losses -= 1,
            Err(error) => return Err(error),
        }
        script.rewind(wire.reconnect(end.temper.limit())?, end);
        end.session.count("reconnects", true);
    }
    Ok(())
}

fn serve(
    wire: &mut Wire,
    mut script: Script,
    door: &Door,
    aborts: bool,
    end: &End<'_>,
) -> Result<()> {
    let mut abort_at = aborts.then(|| fastrand::usize(1..=script.theirs.len()));
    let (mut returned, mut failure) = (None, None::<Error>);
    for _ in 0..=MOST_CUTS + MOST_ACCIDENTS + 1 {
        while returned.is_none() && failure.is_none() {
            match script.step(wire, end, Some(GLANCE)) {
                Ok(true) => {}
                Ok(false) => return Ok(()),
                Err(error) if error.kind() == ErrorKind::TimedOut => {}
                Err(error) => failure = Some(error),
            }
            // Tokio's connections have no abort.
            if let (Some(_), Wire::Blocking(it)) =
                (abort_at.take_if(|at| *at == script.taken), &mut *wire)
            {
                it.nonblocking().abort();
                failure = failure.or(Some(Error::new(ErrorKind::Closed, "aborted on purpose")));
            }
            returned = door.1.try_recv().ok();
        }
        let client = match (returned.take(), failure.take()) {
            (_, Some(error)) if !is_loss(&error) => return Err(error),
            (Some(client), _) => client,
            (None, error) => {
                let limit = end.temper.limit().unwrap_or(Duration::MAX);
                door.1.recv_timeout(limit).map_err(|_| error.unwrap_or_else(ended_early))?
            }
        };
        // The client may give this one up too, before its confirmation has come.
        match wire.resume(client, end.temper.limit()) {
            Ok(undelivered) => script.rewind(undelivered, end),
            Err(error) => failure = Some(error),
        }
    }
    panic!("the client came back more often than it can have");
}

fn is_loss(error: &Error) -> bool {
    use ErrorKind::*;
    matches!(error.kind(), ConnectionLost | Closed | Rejected | TimedOut)
}
