//! Management queries and their replies, as plain values. The code that asks, such as the walk,
//! fills a [`Queries`] and does no I/O. `pipeline` sends them.

use std::collections::VecDeque;

use rdma_wire::mad::smp::{self, Route};
use rdma_wire::mad::{Attribute, Mad};

pub(crate) struct Query<T> {
    /// Tells the asker what the reply is for.
    pub context: T,
    /// The destination, or `None` for a directed-route SMP.
    pub lid: Option<u16>,
    pub request: Mad,
}

impl<T> Query<T> {
    pub fn map<U>(self, wrap: impl FnOnce(T) -> U) -> Query<U> {
        Query { context: wrap(self.context), lid: self.lid, request: self.request }
    }
}

/// The response to a query, or `None` if every attempt timed out.
pub(crate) struct Reply(pub Option<Mad>);

impl Reply {
    /// The attribute, unless the node did not answer or refused the query.
    pub fn read<A: Attribute>(&self) -> Option<A> {
        A::parse(self.0.as_ref()?).ok()
    }
}

/// The queries that wait to be sent, in order.
pub(crate) struct Queries<T> {
    management_key: u64,
    queued: VecDeque<Query<T>>,
}

impl<T> Queries<T> {
    pub fn new(management_key: u64) -> Self {
        Self { management_key, queued: VecDeque::new() }
    }

    /// Queues a directed-route SMP Get of attribute `A`, with the attribute modifier `modifier`.
    pub fn get<A: Attribute>(&mut self, route: &Route, modifier: u32, context: T) {
        self.push(None, smp::get::<A>(route, modifier, self.management_key), context);
    }

    /// Queues a directed-route SMP Set.
    pub fn set<A: Attribute>(&mut self, route: &Route, modifier: u32, value: &A, context: T) {
        self.push(None, smp::set(route, modifier, self.management_key, value), context);
    }

    pub fn push(&mut self, lid: Option<u16>, request: Mad, context: T) {
        self.queued.push_back(Query { context, lid, request });
    }

    pub fn pop(&mut self) -> Option<Query<T>> {
        self.queued.pop_front()
    }

    pub fn clear(&mut self) {
        self.queued.clear();
    }

    pub fn len(&self) -> usize {
        self.queued.len()
    }

    pub fn is_empty(&self) -> bool {
        self.queued.is_empty()
    }
}
