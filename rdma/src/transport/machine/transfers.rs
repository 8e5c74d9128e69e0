//! The transfers of one connection: whose request comes next, and when each is done.
//!
//! Transfers take turns at the send queue, and little is posted ahead, so a short one never waits
//! long and a cancel soon takes effect. Those that are ordered share one turn, oldest first.

use std::collections::VecDeque;
use std::mem;
use std::ops::Range;

use super::{KEPT_ENTRIES, Pieces, prune};
use crate::transport::Plan;
use crate::transport::errors::{cancelled, invalid, lost};
use crate::{Error, Loss, Result};

/// A turn ends after so many requests or bytes. They are one list, with one completion.
const TURN_REQUESTS: usize = 16;
const TURN_LEN: usize = 1 << 20;
/// No piece is posted while the adapter has this much: 80 µs of a 400 Gbit/s link.
const IN_FLIGHT_LEN: usize = 4 << 20;

/// Names a transfer that has been started.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct TransferId {
    index: u32,
    serial: u64,
}

impl TransferId {
    /// What tells it from the connection's other transfers, past and present.
    #[cfg(feature = "tokio")]
    pub(in crate::transport) fn serial(self) -> u64 {
        self.serial
    }
}

/// A transfer that has been checked. One with no legs is a probe of the peer's adapter.
pub struct Job<R> {
    pub legs: Vec<Leg<R>>,
    pub notice: Option<Vec<u8>>,
    /// Whether it starts and finishes behind the ordered ones that were started earlier.
    pub is_ordered: bool,
    /// Whether its end is to be listed for the program.
    pub is_watched: bool,
}

/// The part of a transfer that lies between one pair of regions.
pub struct Leg<R> {
    pub regions: R,
    pub is_write: bool,
    pub plan: Plan,
    /// Those of the plan's pieces that have yet to be posted.
    pub pieces: Range<usize>,
}

pub enum Step<'a, R> {
    Pieces(&'a R, Pieces<'a>),
    /// For the transfer with this index.
    Probe(u32),
}

struct Entry<R> {
    serial: u64,
    moved: u64,
    stage: Stage<R>,
}

enum Stage<R> {
    Running(Running<R>),
    Finished(Result<()>),
}

struct Running<R> {
    job: Job<R>,
    /// The first leg that has pieces left.
    leg: usize,
    /// Whether a probe must follow the pieces, since on iWARP a WRITE completes as it leaves.
    needs_probe: bool,
    in_flight: usize,
    fate: Fate,
}

#[derive(Clone, Copy, PartialEq)]
enum Fate {
    Wanted,
    /// It has landed, and its notice waits for the window.
    Notifying,
    Cancelled,
    /// Cancelled, and the program will not ask how it ended.
    Forgotten,
}

impl<R> Running<R> {
    fn skip_posted_legs(&mut self) {
        while self.job.legs.get(self.leg).is_some_and(|leg| leg.pieces.is_empty()) {
            self.leg += 1;
        }
    }

    fn is_posted(&self) -> bool {
        self.leg == self.job.legs.len() && !self.needs_probe
    }
}

#[derive(Clone, Copy)]
enum Turn {
    /// That of the first in `unposted`.
    Ordered,
    Own(TransferId),
}

/// Ids stay in the queues when their transfers end, and are passed by.
pub struct Transfers<R> {
    table: Vec<Option<Entry<R>>>,
    vacant: Vec<u32>,
    running: usize,
    in_flight_len: usize,
    turns: VecDeque<Turn>,
    /// The ordered transfers that are not wholly posted, and those that have not finished.
    unposted: VecDeque<TransferId>,
    unfinished: VecDeque<TransferId>,
    has_ordered_turn: bool,
    notices: VecDeque<TransferId>,
    /// The one that the peer's adapter refused.
    refused: Option<u32>,
    /// The watched transfers that have finished.
    pub ended: Vec<TransferId>,
}

impl<R> Default for Transfers<R> {
    fn default() -> Self {
        Self {
            table: Vec::new(),
            vacant: Vec::new(),
            running: 0,
            in_flight_len: 0,
            turns: VecDeque::new(),
            unposted: VecDeque::new(),
            unfinished: VecDeque::new(),
            has_ordered_turn: false,
            notices: VecDeque::new(),
            refused: None,
            ended: Vec::new(),
        }
    }
}

fn entry<R>(table: &mut [Option<Entry<R>>], id: TransferId) -> Option<&mut Entry<R>> {
    table.get_mut(id.index as usize)?.as_mut().filter(|entry| entry.serial == id.serial)
}

fn running<R>(table: &mut [Option<Entry<R>>], id: TransferId) -> Option<&mut Running<R>> {
    match &mut entry(table, id)?.stage {
        Stage::Running(running) => Some(running),
        Stage::Finished(_) => None,
    }
}

impl<R> Transfers<R> {
    #[inline]
    pub fn running(&self) -> usize {
        self.running
    }

    pub fn in_flight_len(&self) -> usize {
        self.in_flight_len
    }

    /// How many ids the queues hold, of transfers that have ended too.
    #[cfg(test)]
    pub fn queued(&self) -> usize {
        self.turns.len() + self.unposted.len() + self.unfinished.len() + self.notices.len()
    }

    fn id_at(&self, index: u32) -> Option<TransferId> {
        Some(TransferId { index, serial: self.table.get(index as usize)?.as_ref()?.serial })
    }

    /// `is_acknowledged` is whether a WRITE's completion says that it has landed.
    pub fn start(&mut self, serial: u64, job: Job<R>, is_acknowledged: bool) -> TransferId {
        let index = self.vacant.pop().unwrap_or_else(|| {
            self.table.push(None);
            self.table.len() as u32 - 1
        });
        let id = TransferId { index, serial };
        if !job.is_ordered {
            self.turns.push_back(Turn::Own(id));
        } else {
            self.unposted.push_back(id);
            self.unfinished.push_back(id);
            if !mem::replace(&mut self.has_ordered_turn, true) {
                self.turns.push_back(Turn::Ordered);
            }
        }
        let needs_probe =
            job.legs.is_empty() || (!is_acknowledged && job.legs.iter().any(|leg| leg.is_write));
        let mut running = Running { job, leg: 0, needs_probe, in_flight: 0, fate: Fate::Wanted };
        running.skip_posted_legs();
        self.table[index as usize] =
            Some(Entry { serial, moved: 0, stage: Stage::Running(running) });
        self.running += 1;
        self.settle(id);
        id
    }

    /// The transfer whose turn it is, which has something to post.
    fn next_turn(&mut self) -> Option<TransferId> {
        let mut has_work = |id| running(&mut self.table, id).is_some_and(|it| !it.is_posted());
        loop {
            match *self.turns.front()? {
                Turn::Own(id) if has_work(id) => return Some(id),
                Turn::Own(_) => {}
                Turn::Ordered => {
                    while let Some(&id) = self.unposted.front() {
                        if has_work(id) {
                            return Some(id);
                        }
                        self.unposted.pop_front();
                    }
                    self.has_ordered_turn = false;
                }
            }
            self.turns.pop_front();
        }
    }

    /// The next turn, for a queue that has `room` for so many requests.
    pub fn next_step(&mut self, room: usize) -> Option<Step<'_, R>> {
        if self.in_flight_len >= IN_FLIGHT_LEN {
            return None;
        }
        let id = self.next_turn()?;
        let running = running(&mut self.table, id)?;
        running.in_flight += 1;
        let leg = running.leg;
        let Some(Leg { plan, pieces, .. }) = running.job.legs.get_mut(leg) else {
            running.needs_probe = false;
            return Some(Step::Probe(id.index));
        };
        let (first, mut len) = (pieces.start, 0);
        let most = TURN_LEN.min(IN_FLIGHT_LEN - self.in_flight_len);
        while len < most
            && pieces.start - first < TURN_REQUESTS.min(room)
            && let Some(index) = pieces.next()
        {
            len += plan.pieces()[index].len;
        }
        let taken = first..pieces.start;
        running.skip_posted_legs();
        self.in_flight_len += len;
        self.turns.rotate_left(1);
        let Leg { regions, plan, is_write, .. } = &running.job.legs[leg];
        let blocks = &plan.pieces()[taken];
        Some(Step::Pieces(regions, Pieces { transfer: id.index, blocks, is_write: *is_write }))
    }

    /// Takes in a step that succeeded. Returns whether a transfer has finished.
    pub fn complete(&mut self, index: u32, len: usize) -> bool {
        let Some(Some(Entry { serial, moved, stage: Stage::Running(running) })) =
            self.table.get_mut(index as usize)
        else {
            return false;
        };
        let id = TransferId { index, serial: *serial };
        running.in_flight -= 1;
        *moved += len as u64;
        self.in_flight_len -= len;
        running.in_flight == 0 && self.settle(id)
    }

    /// Finishes a transfer if it can be, and those that waited for it. Returns whether it could be.
    fn settle(&mut self, id: TransferId) -> bool {
        let before = self.running;
        self.settle_one(id, false);
        self.settle_ordered();
        self.running < before
    }

    fn settle_ordered(&mut self) {
        while let Some(&first) = self.unfinished.front() {
            self.settle_one(first, true);
            if running(&mut self.table, first).is_some() {
                break;
            }
            self.unfinished.pop_front();
        }
    }

    fn settle_one(&mut self, id: TransferId, is_first: bool) {
        let has_landed = |running: &&mut Running<R>| running.is_posted() && running.in_flight == 0;
        let Some(running) = running(&mut self.table, id).filter(has_landed) else { return };
        match running.fate {
            Fate::Cancelled | Fate::Forgotten => self.finish_one(id, Err(cancelled())),
            Fate::Notifying => {}
            Fate::Wanted if running.job.is_ordered && !is_first => {}
            Fate::Wanted if running.job.notice.is_none() => self.finish_one(id, Ok(())),
            Fate::Wanted => {
                running.fate = Fate::Notifying;
                self.notices.push_back(id);
            }
        }
    }

    fn finish_one(&mut self, id: TransferId, outcome: Result<()>) {
        let Some(entry) = entry(&mut self.table, id) else { return };
        let Stage::Running(running) = &entry.stage else { return };
        let (fate, is_watched) = (running.fate, running.job.is_watched);
        entry.stage = Stage::Finished(outcome);
        self.running -= 1;
        if fate == Fate::Forgotten {
            self.remove(id);
        } else if is_watched {
            self.ended.push(id);
        }
        let mut is_running = |&id: &TransferId| self::running(&mut self.table, id).is_some();
        for queue in [&mut self.unposted, &mut self.notices] {
            prune(queue, self.running, &mut is_running);
        }
        prune(&mut self.turns, self.running, |turn| match turn {
            Turn::Own(id) => is_running(id),
            Turn::Ordered => true,
        });
    }

    fn remove(&mut self, id: TransferId) -> Option<Stage<R>> {
        self.vacant.push(id.index);
        let stage = self.table[id.index as usize].take().map(|entry| entry.stage);
        if self.table.len() > KEPT_ENTRIES && self.vacant.len() == self.table.len() {
            *self = Self::default();
        }
        stage
    }

    /// Takes a notice that is due. Its transfer must then be [finished](Self::finish).
    pub fn next_notice(&mut self) -> Option<(TransferId, Vec<u8>)> {
        loop {
            let id = self.notices.pop_front()?;
            if let Some(notice) = running(&mut self.table, id).and_then(|it| it.job.notice.take()) {
                return Some((id, notice));
            }
        }
    }

    pub fn finish(&mut self, id: TransferId, outcome: Result<()>) {
        self.finish_one(id, outcome);
        self.settle_ordered();
    }

    fn known(&self, id: TransferId) -> Option<&Entry<R>> {
        let entry = self.table.get(id.index as usize)?.as_ref()?;
        let is_forgotten = matches!(&entry.stage, Stage::Running(it) if it.fate == Fate::Forgotten);
        (entry.serial == id.serial && !is_forgotten).then_some(entry)
    }

    pub fn moved(&self, id: TransferId) -> Option<u64> {
        self.known(id).map(|entry| entry.moved)
    }

    pub fn try_finish(&mut self, id: TransferId) -> Result<bool> {
        let unknown =
            || invalid("the connection has no such transfer; it may have finished already");
        match self.known(id).ok_or_else(unknown)?.stage {
            Stage::Running(_) => Ok(false),
            Stage::Finished(_) => match self.remove(id) {
                Some(Stage::Finished(Err(error))) => Err(error),
                _ => Ok(true),
            },
        }
    }

    /// Returns whether any transfer has finished.
    pub fn cancel(&mut self, id: TransferId, forget: bool) -> bool {
        match entry(&mut self.table, id).map(|entry| &mut entry.stage) {
            Some(Stage::Running(running)) if running.fate != Fate::Forgotten => {
                (running.leg, running.job.notice) = (running.job.legs.len(), None);
                running.fate = if forget { Fate::Forgotten } else { Fate::Cancelled };
                running.needs_probe &= !forget;
            }
            Some(Stage::Finished(_)) if forget => drop(self.remove(id)),
            _ => {}
        }
        let any = self.settle(id);
        prune(&mut self.unfinished, self.running, |&id| running(&mut self.table, id).is_some());
        any
    }

    /// The peer's adapter has refused a request of the transfer with this index.
    pub fn note_refused(&mut self, index: u32) {
        self.refused = Some(index);
    }

    pub fn fail_all(&mut self, error: &Error) {
        let refused = self.refused.take();
        for index in 0..self.table.len() as u32 {
            let error = || match refused {
                Some(refused) if refused != index => {
                    lost(Loss::Other, "the peer's adapter refused another transfer on it")
                }
                _ => error.clone(),
            };
            if let Some(id) = self.id_at(index) {
                self.finish_one(id, Err(error()));
            }
        }
        let (table, vacant, ended) =
            (mem::take(&mut self.table), mem::take(&mut self.vacant), mem::take(&mut self.ended));
        *self = Self { table, vacant, ended, ..Self::default() };
    }
}
