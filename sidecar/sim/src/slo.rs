//! When a response counts as in time.

use std::time::Duration;

use crate::Sample;

/// What the tokens after the first may take in all, beside their own time: a short response may be stalled once.
const STALL_ALLOWANCE: Duration = Duration::from_millis(500);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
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
    pub fn is_met_by(&self, sample: &Sample) -> bool {
        sample.response().is_some_and(|response| {
            response.first_token <= self.ttft + self.ttft_per_1k * sample.prompt_tokens / 1000
                && response.end - response.first_token <= STALL_ALLOWANCE + self.tpot * sample.output_tokens
        })
    }
}
