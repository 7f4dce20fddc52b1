//! What a request is owed: its place among others, and how soon it should be answered.

use std::time::Duration;

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Objective {
    /// Higher goes first. Below zero is shed first.
    pub priority: i32,
    pub slo: Option<Slo>,
    pub when_late: WhenLate,
    /// The request waits no longer than this, if the queue's own limit is longer.
    pub max_wait: Option<Duration>,
}

/// When a response is on time.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Slo {
    /// The time to the first token, and what each 1,000 tokens of prompt add to it.
    pub ttft: Duration,
    pub ttft_per_1k: Duration,
    /// The time for each token of output, over a whole response.
    pub tpot: Duration,
}

/// What becomes of a request that cannot be on time.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum WhenLate {
    #[default]
    Wait,
    Refuse,
    /// If its model has no overflow that works, it waits.
    Overflow,
}

impl From<i32> for Objective {
    fn from(priority: i32) -> Self {
        Self { priority, ..Self::default() }
    }
}

impl Slo {
    /// What the tokens after the first may take in all, beside their own time: a short response may be stalled once.
    pub const STALL_ALLOWANCE: Duration = Duration::from_millis(500);
    /// Stands in for a target that is not set.
    pub const NO_LIMIT: Duration = Duration::from_hours(365 * 24);
    pub const LOOSEST: Self = Self { ttft: Self::NO_LIMIT, ttft_per_1k: Duration::ZERO, tpot: Self::NO_LIMIT };

    pub fn first_token(&self, prompt_tokens: u32) -> Duration {
        self.ttft.saturating_add(self.ttft_per_1k.saturating_mul(prompt_tokens) / 1000)
    }

    /// Both times count from the request's arrival. A response that came whole has the two targets' sum.
    pub fn is_met(&self, prompt_tokens: u32, output_tokens: u32, first_token: Option<Duration>, end: Duration) -> bool {
        let due = self.first_token(prompt_tokens);
        let first_token = first_token.unwrap_or(due);
        let later = Self::STALL_ALLOWANCE.saturating_add(self.tpot.saturating_mul(output_tokens));
        first_token <= due && end.saturating_sub(first_token) <= later
    }
}

/// What suits a chat with an 8B model.
impl Default for Slo {
    fn default() -> Self {
        Self {
            ttft: Duration::from_secs(1),
            ttft_per_1k: Duration::from_micros(62_500),
            tpot: Duration::from_millis(50),
        }
    }
}

impl std::str::FromStr for WhenLate {
    type Err = serde::de::value::Error;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        Self::deserialize(serde::de::value::StrDeserializer::new(name.trim()))
    }
}
