//! [`Sweeper`]: runs the queries of one stage of a sweep after another, and copes with lost ones.
//!
//! A node that a sweep misses loses its routes, and a master that it misses loses the subnet. So a
//! query that runs out of retries is tried for several more rounds. If it still fails, a cable may
//! have been pulled under the sweep, and thousands of queries may be about to fail as slowly. The
//! sweep then starts again, and finds routes that work.

use std::collections::{HashSet, VecDeque};
use std::mem;

use rdma_wire::mad::Mad;

use super::roll_call::RollCall;
use super::schedule::Outcome;
use super::survey::{Reading, Survey};
use super::writer::{Write, Writer};
use crate::fabric::query::{Query, Reply};
use crate::fabric::walk::{Walk, WalkQuery};
use crate::{End, Finding};

/// How many times a query goes through its retries.
const ROUNDS: u8 = 4;
/// How often one sweep may start again. After that it runs to its end, whatever happens.
const RESTARTS: u8 = 3;

pub enum Stage {
    Walk(Walk),
    RollCall(RollCall),
    Survey(Survey),
    Write(Writer),
}

/// What follows a stage.
#[expect(clippy::large_enum_variant, reason = "there is one at a time, for a moment")]
pub enum Next {
    Stage(Stage),
    End(Outcome, Vec<Finding>),
}

/// What a query of each stage is for.
enum Step {
    Walk(WalkQuery),
    RollCall(End),
    Survey(Reading),
    Write(Write),
}

/// The context of a sweep's query.
pub struct Attempt {
    /// The `Sweeper::run` that asked.
    run: u64,
    /// Whether silence would be a surprise.
    expects_answer: bool,
    rounds: u8,
    step: Step,
}

pub struct Sweeper {
    management_key: u64,
    /// `None` between sweeps.
    stage: Option<Stage>,
    /// Counts starts, so that the replies to an abandoned one are ignored.
    run: u64,
    restarts: u8,
    outstanding: usize,
    /// The writes that are still being retried, also those of an abandoned run.
    writes_in_flight: usize,
    repeats: VecDeque<Query<Attempt>>,
    /// The requests that have had no answer in this sweep.
    silent: HashSet<Mad>,
    /// Those of the sweep before.
    was_silent: HashSet<Mad>,
}

impl Sweeper {
    pub fn new(management_key: u64) -> Self {
        Self {
            management_key,
            stage: None,
            run: 0,
            restarts: 0,
            outstanding: 0,
            writes_in_flight: 0,
            repeats: VecDeque::new(),
            silent: HashSet::new(),
            was_silent: HashSet::new(),
        }
    }

    pub fn is_idle(&self) -> bool {
        self.stage.is_none()
    }

    pub fn start(&mut self) {
        self.was_silent = mem::take(&mut self.silent);
        self.restarts = 0;
        self.walk_anew();
    }

    /// Starts the sweep again if it is still reading, since what it has read is out of date.
    pub fn restart_reading(&mut self) {
        if !matches!(self.stage, None | Some(Stage::Write(_))) {
            self.restart();
        }
    }

    /// Returns false if the sweep has started again too often.
    fn restart(&mut self) -> bool {
        let may = self.restarts < RESTARTS;
        if may {
            self.restarts += 1;
            self.walk_anew();
        }
        may
    }

    fn walk_anew(&mut self) {
        (self.run, self.outstanding) = (self.run + 1, 0);
        self.repeats.clear();
        self.enter(Stage::Walk(Walk::new(self.management_key)));
    }

    pub fn enter(&mut self, stage: Stage) {
        self.stage = Some(stage);
    }

    /// Takes the stage if all its queries have had replies. The sweep ends unless the caller enters
    /// another.
    pub fn take_finished(&mut self) -> Option<Stage> {
        self.stage.take_if(|stage| self.outstanding == 0 && !stage.has_queries())
    }

    pub fn poll_query(&mut self) -> Option<Query<Attempt>> {
        // A late write would make what is read now untrue.
        if self.writes_in_flight > 0 && !matches!(self.stage, Some(Stage::Write(_))) {
            return None;
        }
        let query = self.repeats.pop_front().or_else(|| self.first_attempt())?;
        self.writes_in_flight += usize::from(matches!(query.context.step, Step::Write(_)));
        Some(query)
    }

    fn first_attempt(&mut self) -> Option<Query<Attempt>> {
        let stage = self.stage.as_mut()?;
        let query = stage.pop()?;
        let may_be_silent = self.silent.contains(&query.request)
            || self.was_silent.contains(&query.request)
            || matches!((&*stage, &query.context),
                (Stage::Walk(walk), Step::Walk(probe)) if walk.probes_new_link(probe));
        self.outstanding += 1;
        Some(query.map(|step| Attempt {
            run: self.run,
            expects_answer: !may_be_silent,
            rounds: 1,
            step,
        }))
    }

    pub fn handle_reply(&mut self, mut query: Query<Attempt>, reply: &Reply) {
        self.writes_in_flight -= usize::from(matches!(query.context.step, Step::Write(_)));
        if query.context.run != self.run {
            return;
        }
        if reply.0.is_none() {
            if query.context.expects_answer && query.context.rounds < ROUNDS {
                query.context.rounds += 1;
                return self.repeats.push_back(query);
            }
            self.silent.insert(query.request);
            if query.context.expects_answer && self.restart() {
                return;
            }
        }
        self.outstanding -= 1;
        match (&mut self.stage, query.context.step) {
            (Some(Stage::Walk(walk)), Step::Walk(query)) => walk.handle_reply(query, reply),
            (Some(Stage::RollCall(call)), Step::RollCall(end)) => call.handle_reply(end, reply),
            (Some(Stage::Survey(survey)), Step::Survey(it)) => survey.handle_reply(it, reply),
            (Some(Stage::Write(writer)), Step::Write(write)) => writer.handle_reply(write, reply),
            _ => debug_assert!(false, "a stage ends only after its last reply"),
        }
    }
}

impl Stage {
    fn has_queries(&self) -> bool {
        !match self {
            Self::Walk(walk) => walk.queries.is_empty(),
            Self::RollCall(call) => call.queries.is_empty(),
            Self::Survey(survey) => survey.queries.is_empty(),
            Self::Write(writer) => writer.queries.is_empty(),
        }
    }

    fn pop(&mut self) -> Option<Query<Step>> {
        Some(match self {
            Self::Walk(walk) => walk.queries.pop()?.map(Step::Walk),
            Self::RollCall(call) => call.queries.pop()?.map(Step::RollCall),
            Self::Survey(survey) => survey.queries.pop()?.map(Step::Survey),
            Self::Write(writer) => writer.queries.pop()?.map(Step::Write),
        })
    }
}
