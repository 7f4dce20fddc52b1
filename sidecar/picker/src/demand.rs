//! A request, in the units that the picker reckons in.

use crate::{Prompt, Request, engine::PoolEstimates};

/// A body that was not understood may be a prompt or an hour of sound, so it counts for no more than this.
const MAX_OPAQUE_BYTES: u64 = 256 << 10;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Size {
    /// The size of the prompt, or of the body if that is all that is known.
    pub bytes: u32,
    pub tokens: f64,
    /// How long the response is expected to be.
    pub output_tokens: u32,
}

impl Size {
    pub fn new(prompt: &Prompt, body_bytes: u64, max_output_tokens: Option<u32>, estimates: &PoolEstimates) -> Self {
        let bytes = if prompt.blocks().is_empty() { body_bytes.min(MAX_OPAQUE_BYTES) as u32 } else { prompt.bytes() };
        Self {
            bytes,
            tokens: f64::from(bytes) * estimates.tokens_per_byte.get(),
            output_tokens: (estimates.output_tokens.get() as u32).min(max_output_tokens.unwrap_or(u32::MAX)),
        }
    }

    pub fn of(request: &Request, estimates: &PoolEstimates) -> Self {
        Self::new(&request.prompt, request.body_bytes, request.max_output_tokens, estimates)
    }

    pub fn total_tokens(&self) -> f64 {
        self.tokens + f64::from(self.output_tokens)
    }
}
