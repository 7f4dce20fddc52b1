//! When a response counts as in time.

use std::time::Duration;

/// What the tokens after the first may take in all, beside their own time: a short response may be stalled once.
const STALL_ALLOWANCE: Duration = Duration::from_millis(500);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Slo {
    /// The time to the first token, and what each 1,000 tokens of prompt add to it.
    pub ttft: Duration,
    pub ttft_per_1k: Duration,
    /// The time for each token of output, over a whole response.
    pub tpot: Duration,
}

impl Default for Slo {
    fn default() -> Self {
        Self {
            ttft: Duration::from_secs(1),
            ttft_per_1k: Duration::from_micros(62_500),
            tpot: Duration::from_millis(50),
        }
    }
}

impl Slo {
    pub(crate) fn first_token(&self, prompt_tokens: u32) -> Duration {
        self.ttft + self.ttft_per_1k * prompt_tokens / 1000
    }

    pub(crate) fn later_tokens(&self, output_tokens: u32) -> Duration {
        STALL_ALLOWANCE + self.tpot * output_tokens
    }
}
