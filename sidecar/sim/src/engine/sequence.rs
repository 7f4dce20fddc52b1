//! A request, as it waits for an engine and as it runs there.

use std::time::Duration;

use super::cache::{Cache, Lease};
use crate::Content;

#[derive(Clone, Debug)]
pub struct Job {
    pub id: u64,
    pub prompt: Content,
    pub output_tokens: u32,
}

impl Job {
    /// The most room that the job takes in the KV cache.
    pub fn kv_tokens(&self) -> u64 {
        u64::from(self.prompt.tokens()) + u64::from(self.output_tokens)
    }
}

/// All of a request that outlasts a preemption.
#[derive(Debug)]
pub(super) struct Task {
    pub job: Job,
    /// The output so far. While the request decodes, the engine's count of steps says this instead.
    pub generated: u32,
    /// Until its first token: how much of the prompt was not computed, and how long the rest took.
    pub cached_tokens: u32,
    pub prefill_time: Duration,
}

impl From<Job> for Task {
    fn from(job: Job) -> Self {
        Self { job, generated: 0, cached_tokens: 0, prefill_time: Duration::ZERO }
    }
}

impl Task {
    pub fn context(&self) -> u32 {
        self.job.prompt.tokens() + self.generated
    }
}

/// A request that has room in the cache.
#[derive(Debug)]
pub(super) struct Sequence {
    pub task: Task,
    pub lease: Lease,
    /// How much of the context is computed once the step under way ends.
    pub computed: u32,
    /// The room that its output holds, with the token that a prefill will yield.
    pub output_room: u32,
    /// Its place in the order of admission.
    pub serial: u64,
}

impl Sequence {
    /// So many tokens need no computing. The last always does, since that yields the next.
    pub fn skip(&mut self, tokens: u32) {
        self.computed = tokens.min(self.task.context() - 1);
        if self.task.generated == 0 {
            self.task.cached_tokens = self.computed;
        }
    }

    pub fn release(self, cache: &mut Cache) -> Task {
        cache.shrink(self.output_room);
        cache.release(self.lease, self.task.job.prompt.tokens().saturating_sub(self.computed));
        self.task
    }
}
