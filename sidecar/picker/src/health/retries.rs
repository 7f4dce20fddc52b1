//! The prompts that have failed lately, and where. A client's retry is known by its prompt.

use std::{collections::VecDeque, time::Duration};

use foldhash::HashMap;

use super::state::Failure;
use crate::base::{Moment, Prompt, RankId};

const MEMORY: Duration = Duration::from_secs(120);
const MAX_PROMPTS: usize = 4096;
const MAX_SERVERS: usize = 4;

/// A server, and how it failed.
pub(crate) type Attempt = (RankId, Failure);

#[derive(Debug, Default)]
pub(crate) struct Retries {
    failures: HashMap<u64, Vec<Attempt>>,
    /// In the order of their first failure.
    expiries: VecDeque<(Moment, u64)>,
}

impl Retries {
    /// Oldest first, with each server once.
    pub fn failures_of(&self, prompt: &Prompt) -> &[Attempt] {
        key(prompt).and_then(|key| self.failures.get(&key)).map_or(&[], Vec::as_slice)
    }

    pub fn note_failure(&mut self, prompt: &Prompt, attempt: Attempt, now: Moment) {
        let Some(key) = key(prompt) else { return };
        let failures = self.failures.entry(key).or_insert_with(|| {
            self.expiries.push_back((now + MEMORY, key));
            Vec::new()
        });
        if failures.len() < MAX_SERVERS && failures.iter().all(|earlier| earlier.0 != attempt.0) {
            failures.push(attempt);
        }
        self.expire(now);
    }

    /// The prompt has been served. Returns where it had failed.
    pub fn take(&mut self, prompt: &Prompt) -> Vec<Attempt> {
        key(prompt).and_then(|key| self.failures.get_mut(&key)).map(std::mem::take).unwrap_or_default()
    }

    pub fn expire(&mut self, now: Moment) {
        while let Some((_, key)) = self.expiries.pop_front_if(|(at, _)| *at <= now || self.failures.len() > MAX_PROMPTS)
        {
            self.failures.remove(&key);
        }
    }
}

fn key(prompt: &Prompt) -> Option<u64> {
    prompt.blocks().last().map(|block| block.hash)
}
