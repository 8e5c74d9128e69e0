//! The threads on which one queue's commands wait for their stores. They start when needed.

use std::collections::VecDeque;
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::Duration;
use std::{io, mem};

use super::protocol::{Job, Registry};
use super::task::{Reply, Task};
use crate::lock;
use crate::wake::Bell;

/// The most calls that one queue has in its stores at once.
const MAX_THREADS: usize = 32;
const IDLE_LIFETIME: Duration = Duration::from_secs(10);

pub(super) struct Workers {
    shared: Arc<Shared>,
    threads: Vec<JoinHandle<()>>,
    outstanding: usize,
}

struct Shared {
    registry: Arc<Registry>,
    /// Rung for each reply.
    bell: Arc<Bell>,
    state: Mutex<State>,
    has_work: Condvar,
}

#[derive(Default)]
struct State {
    jobs: VecDeque<(Job, Task)>,
    replies: Vec<Reply>,
    threads: usize,
    running: usize,
    closed: bool,
}

impl Workers {
    pub(super) fn new(registry: Arc<Registry>, bell: Arc<Bell>) -> Self {
        let shared = Shared { registry, bell, state: Mutex::default(), has_work: Condvar::new() };
        Self { shared: Arc::new(shared), threads: Vec::new(), outstanding: 0 }
    }

    /// Fails only if there is no thread and none can be started.
    pub(super) fn submit(&mut self, job: Job, task: Task) -> io::Result<()> {
        let mut state = lock(&self.shared.state);
        state.jobs.push_back((job, task));
        self.outstanding += 1;
        if state.threads < MAX_THREADS.min(state.running + state.jobs.len()) {
            self.threads.retain(|thread| !thread.is_finished());
            let shared = self.shared.clone();
            match thread::Builder::new().name("nvme-worker".into()).spawn(move || shared.work()) {
                Ok(thread) => {
                    self.threads.push(thread);
                    state.threads += 1;
                }
                Err(error) if state.threads == 0 => return Err(error),
                Err(_) => {}
            }
        }
        drop(state);
        self.shared.has_work.notify_one();
        Ok(())
    }

    pub(super) fn collect(&mut self, replies: &mut VecDeque<Reply>) {
        if self.outstanding > 0 {
            let mut state = lock(&self.shared.state);
            self.outstanding -= state.replies.len();
            replies.extend(state.replies.drain(..));
        }
    }

    /// Drops the jobs that have not started, and tells whether any that have are still running.
    pub(super) fn close(&mut self) -> bool {
        let mut state = lock(&self.shared.state);
        state.closed = true;
        state.jobs.clear();
        self.shared.has_work.notify_all();
        state.running > 0
    }
}

impl Drop for Workers {
    fn drop(&mut self) {
        self.close();
        for thread in mem::take(&mut self.threads) {
            let _panic_was_printed = thread.join();
        }
    }
}

impl Shared {
    fn work(&self) {
        let mut state = lock(&self.state);
        loop {
            let idle = |state: &mut State| state.jobs.is_empty() && !state.closed;
            let woken = self.has_work.wait_timeout_while(state, IDLE_LIFETIME, idle);
            state = woken.unwrap_or_else(PoisonError::into_inner).0;
            let Some((job, task)) = state.jobs.pop_front() else { break };
            state.running += 1;
            drop(state);
            let reply = task.run(job, &self.registry);
            state = lock(&self.state);
            state.running -= 1;
            state.replies.push(reply);
            self.bell.ring();
        }
        state.threads -= 1;
    }
}
