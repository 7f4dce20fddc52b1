//! The size of a request.

use crate::{
    Prompt, Request,
    estimates::PoolEstimates,
    units::{Bytes, Tokens},
};

/// A body that was not understood may be a prompt or an hour of sound, so it counts for no more than this.
const MAX_OPAQUE: Bytes = Bytes(256 << 10);

#[derive(Clone, Copy, Debug)]
pub(crate) struct Size {
    /// The size of the prompt, or of the body if that is all that is known.
    pub bytes: Bytes,
    pub tokens: Tokens,
    /// How long the response is expected to be. A whole number, so that sums of it stay exact.
    pub output: Tokens,
    pub max_output_tokens: Option<u32>,
}

impl Size {
    pub fn new(prompt: &Prompt, body_bytes: u64, max_output_tokens: Option<u32>, estimates: &PoolEstimates) -> Self {
        let known = Bytes::from(prompt.bytes()) + prompt.unindexed_bytes().into();
        let bytes = if known == Bytes::ZERO { Bytes(body_bytes).min(MAX_OPAQUE) } else { known };
        let output = (estimates.output_tokens.get() as u32).min(max_output_tokens.unwrap_or(u32::MAX));
        Self { bytes, tokens: estimates.tokens(bytes), output: output.into(), max_output_tokens }
    }

    pub fn of(request: &Request, estimates: &PoolEstimates) -> Self {
        Self::new(&request.prompt, request.body_bytes, request.max_output_tokens, estimates)
    }

    /// How many times longer than a usual one the response may be, as far as its request says.
    pub fn length_factor(&self, estimates: &PoolEstimates) -> f64 {
        self.max_output_tokens.map_or(1.0, |most| length_factor(most, estimates))
    }

    pub fn total_tokens(&self) -> Tokens {
        self.tokens + self.output
    }
}

/// How many times longer than a usual response one of so many `tokens` is, or 1.
pub(crate) fn length_factor(tokens: u32, estimates: &PoolEstimates) -> f64 {
    (f64::from(tokens) / estimates.output_tokens.get().max(1.0)).max(1.0)
}
