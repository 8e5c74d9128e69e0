//! Runs many management queries concurrently. At most `Options::window` are outstanding, the rest
//! wait their turn, and a query that times out is sent again. Callers queue queries, then loop on
//! `Pipeline::next`, and may queue more as replies arrive.

use std::time::Duration;

use rdma::Result;
use rdma::mad::{Agent, Answer, QueryId};
use rdma_wire::mad::smp::Route;
use rdma_wire::mad::{Attribute, performance};

use super::Options;
use super::query::{Queries, Query, Reply};

/// The queries that are outstanding.
pub(crate) struct Window<T> {
    size: usize,
    timeout: Duration,
    retries: u8,
    /// Each with the retries that it has left.
    outstanding: Vec<(QueryId, Query<T>, u8)>,
}

impl<T> Window<T> {
    pub fn new(&Options { window, timeout, retries, .. }: &Options) -> Self {
        Self { size: window.max(1).into(), timeout, retries, outstanding: Vec::new() }
    }

    /// Sends queries from `source` while there is room.
    pub fn fill(
        &mut self,
        agent: &mut Agent,
        source: impl FnMut() -> Option<Query<T>>,
    ) -> Result<()> {
        let room = self.size - self.outstanding.len();
        std::iter::from_fn(source).take(room).try_for_each(|it| self.send(agent, it, self.retries))
    }

    fn send(&mut self, agent: &mut Agent, query: Query<T>, retries_left: u8) -> Result<()> {
        let id = agent.submit(query.lid, &query.request, self.timeout)?;
        self.outstanding.push((id, query, retries_left));
        Ok(())
    }

    /// Returns the query that an answer ends, unless it is sent again.
    pub fn settle(
        &mut self,
        agent: &mut Agent,
        answer: &Answer,
    ) -> Result<Option<(Query<T>, Reply)>> {
        // An earlier pipeline that failed may have left answers behind.
        let Some(index) = self.outstanding.iter().position(|it| it.0 == answer.query()) else {
            return Ok(None);
        };
        let (_, query, retries_left) = self.outstanding.swap_remove(index);
        match (answer.response().copied(), retries_left.checked_sub(1)) {
            (None, Some(retries_left)) => self.send(agent, query, retries_left).map(|()| None),
            (response, _) => Ok(Some((query, Reply(response)))),
        }
    }

    /// Sends queued queries, and waits until one is answered or runs out of retries. `None` once no
    /// query is left.
    pub fn next(
        &mut self,
        agent: &mut Agent,
        queries: &mut Queries<T>,
    ) -> Result<Option<(T, Reply)>> {
        self.fill(agent, || queries.pop())?;
        while let Some(answer) = agent.next_answer()? {
            if let Some((query, reply)) = self.settle(agent, &answer)? {
                return Ok(Some((query.context, reply)));
            }
        }
        Ok(None)
    }
}

/// A queue and a window together, for code that waits for its replies. Each query carries a `T`
/// that tells the caller what its reply is for.
pub(super) struct Pipeline<'a, T> {
    agent: &'a mut Agent,
    queries: Queries<T>,
    window: Window<T>,
}

impl<'a, T> Pipeline<'a, T> {
    pub fn new(agent: &'a mut Agent, options: &Options) -> Self {
        Self { agent, queries: Queries::new(options.management_key), window: Window::new(options) }
    }

    /// Queues a directed-route SMP Get of attribute `A`, with the attribute modifier `modifier`.
    pub fn query<A: Attribute>(&mut self, route: &Route, modifier: u32, context: T) {
        self.queries.get::<A>(route, modifier, context);
    }

    /// Queues a performance management Get of attribute `A`, for `port` of the node at `lid`.
    pub fn query_counters<A: Attribute>(&mut self, lid: u16, port: u8, context: T) {
        self.queries.push(Some(lid), performance::get::<A>(port), context);
    }

    /// As [`Window::next`].
    pub fn next(&mut self) -> Result<Option<(T, Reply)>> {
        self.window.next(self.agent, &mut self.queries)
    }
}
