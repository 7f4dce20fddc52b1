//! What a request's time is expected to go on, for those who explain it afterwards.

use std::time::Duration;

use usher_api::request::Slo;

use super::timing::{Timing, Work};
use crate::base::Tokens;

/// Times count from leaving the gateway.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Prediction {
    /// For the prefills that are ahead of it.
    pub wait: Duration,
    /// From then to its first token.
    pub own_time: Duration,
    /// For each later token, beside its server's other requests, if that server is as fast as the pool's usual one.
    pub usual_per_token: Duration,
    /// How much of its prompt the pool has computed before, whether or not a cache still has that.
    pub seen_tokens: u32,
    /// Whether the pool's `timing` has been learnt, and is not merely assumed.
    pub is_timed: bool,
    pub(crate) timing: Timing,
}

impl Prediction {
    pub fn prefill(&self, tokens: f64, cached: f64) -> Duration {
        self.timing.of(Work::intake(Tokens(tokens)) + Work::prefill(Tokens(tokens), Tokens(cached))).into()
    }

    /// The time for so many tokens of `output`, with a usual server of the pool to itself.
    pub fn decode_alone(&self, tokens: f64, output: f64) -> Duration {
        (self.timing.step(1.0, Tokens(tokens)) * output).into()
    }

    /// For a request without targets: the usual ones, stretched by as much as the pool's engines are slower than usual.
    pub fn usual_slo(&self, tokens: f64) -> Option<Slo> {
        let (timing, usual) = (self.is_timed.then_some(self.timing)?, Slo::default());
        let stretch = |work| (timing.of(work) / Timing::default().of(work)).max(1.0);
        let prefill = stretch(Work::intake(Tokens(tokens)) + Work::prefill(Tokens(tokens), Tokens::ZERO));
        let scaled = |time: Duration, factor| Duration::try_from_secs_f64(time.as_secs_f64() * factor).ok();
        Some(Slo {
            ttft: scaled(usual.ttft, prefill)?,
            ttft_per_1k: scaled(usual.ttft_per_1k, prefill)?,
            tpot: scaled(usual.tpot, stretch(Work::step(1.0, Tokens(tokens))))?,
        })
    }
}
