//! The token counts that a response gives.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

/// The running counts of so many choices are kept.
const MAX_CHOICES: u32 = 1024;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Usage {
    /// The whole prompt, cached tokens included.
    pub prompt_tokens: Option<u32>,
    pub cached_tokens: Option<u32>,
    pub output_tokens: Option<u32>,
}

impl Usage {
    /// These counts, and where it has none those of an `earlier` report on the same work.
    pub(super) fn or(self, earlier: Self) -> Self {
        Self {
            prompt_tokens: self.prompt_tokens.or(earlier.prompt_tokens),
            cached_tokens: self.cached_tokens.or(earlier.cached_tokens),
            output_tokens: self.output_tokens.or(earlier.output_tokens),
        }
    }

    pub(super) fn plus(self, other: Self) -> Self {
        Self {
            prompt_tokens: sum(self.prompt_tokens, other.prompt_tokens),
            cached_tokens: sum(self.cached_tokens, other.cached_tokens),
            output_tokens: sum(self.output_tokens, other.output_tokens),
        }
    }
}

pub(super) fn sum(a: Option<u32>, b: Option<u32>) -> Option<u32> {
    a.zip(b).map(|(a, b)| a.saturating_add(b)).or(a).or(b)
}

/// The counts that the events of a stream have given so far.
#[derive(Clone, Debug, Default)]
pub(super) struct Tally {
    /// For the whole request.
    total: Usage,
    /// An event with a choice counts only that choice.
    by_choice: BTreeMap<u32, Usage>,
    /// An estimate of the output since the last count of it.
    uncounted: u32,
}

impl Tally {
    /// Adds an event that has this `usage`, and about so many `tokens` of output.
    pub fn add(&mut self, choice: Option<u32>, usage: Usage, tokens: u32) {
        self.uncounted = if usage.output_tokens.is_some() { 0 } else { self.uncounted.saturating_add(tokens) };
        if usage != Usage::default() {
            let counts = match choice {
                Some(index) => self.by_choice.entry(index.min(MAX_CHOICES)).or_default(),
                None => &mut self.total,
            };
            *counts = usage.or(*counts);
        }
    }

    /// The counts that are up to date, and an estimate of the output. So many `choices` in a row share a prompt.
    pub fn counts(&self, choices: u32) -> (Usage, u32) {
        let own_part = |(index, usage): (&u32, &Usage)| match index.checked_rem(choices) {
            Some(1..) => Usage { output_tokens: usage.output_tokens, ..Usage::default() },
            _ => *usage,
        };
        let usage = self.total.or(self.by_choice.iter().map(own_part).fold(Usage::default(), Usage::plus));
        let estimate = usage.output_tokens.unwrap_or(0).saturating_add(self.uncounted);
        (Usage { output_tokens: usage.output_tokens.filter(|_| self.uncounted == 0), ..usage }, estimate)
    }
}
