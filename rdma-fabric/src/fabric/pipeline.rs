//! Many queries at once: a few are under way, the rest wait, and a lost one is sent again.

use std::collections::VecDeque;

use rdma::Result;
use rdma::mad::{Agent, QueryId};
use rdma_wire::mad::smp::{self, Route};
use rdma_wire::mad::{Attribute, Mad, performance};

use super::Options;

struct Query<T> {
    purpose: T,
    lid: Option<u16>,
    request: Mad,
    retries_left: u8,
}

/// What came back, if anything did.
pub(super) struct Reply(Option<Mad>);

impl Reply {
    /// The attribute, unless the node was silent or refused.
    pub fn read<A: Attribute>(&self) -> Option<A> {
        A::parse(self.0.as_ref()?).ok()
    }
}

/// `T` tells the caller what a reply is for.
pub(super) struct Pipeline<'a, T> {
    agent: &'a mut Agent,
    options: &'a Options,
    waiting: VecDeque<Query<T>>,
    under_way: Vec<(QueryId, Query<T>)>,
}

impl<'a, T> Pipeline<'a, T> {
    pub fn new(agent: &'a mut Agent, options: &'a Options) -> Self {
        Self { agent, options, waiting: VecDeque::new(), under_way: Vec::new() }
    }

    pub fn ask<A: Attribute>(&mut self, route: &Route, modifier: u32, purpose: T) {
        self.push(None, smp::get::<A>(route, modifier, self.options.management_key), purpose);
    }

    pub fn ask_counters<A: Attribute>(&mut self, lid: u16, port: u8, purpose: T) {
        self.push(Some(lid), performance::get::<A>(port), purpose);
    }

    fn push(&mut self, lid: Option<u16>, request: Mad, purpose: T) {
        self.waiting.push_back(Query { purpose, lid, request, retries_left: self.options.retries });
    }

    /// Waits until some query ends, unless none is left.
    pub fn next(&mut self) -> Result<Option<(T, Reply)>> {
        loop {
            while self.under_way.len() < self.options.window.max(1).into() {
                let Some(query) = self.waiting.pop_front() else { break };
                let id = self.agent.submit(query.lid, &query.request, self.options.timeout)?;
                self.under_way.push((id, query));
            }
            let Some(answer) = self.agent.next_answer()? else { return Ok(None) };
            // An earlier pipeline that failed may have left answers behind.
            let Some(index) = self.under_way.iter().position(|(id, _)| *id == answer.query())
            else {
                continue;
            };
            let (_, query) = self.under_way.swap_remove(index);
            match (answer.response().copied(), query.retries_left.checked_sub(1)) {
                (None, Some(retries_left)) => {
                    self.waiting.push_back(Query { retries_left, ..query })
                }
                (response, _) => return Ok(Some((query.purpose, Reply(response)))),
            }
        }
    }
}
