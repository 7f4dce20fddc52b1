//! What is learnt of a set of peers and of their traffic as a whole, and the size of a request that follows from it.

use crate::{
    base::{Bytes, Mean, Millis, Ratio, Request, Tokens},
    cache::Reuse,
    health::Peers,
    latency::{Fit, TransferCost},
};

/// A body that was not understood may be a prompt or an hour of sound, so it counts for no more than this.
const MAX_OPAQUE: Bytes = Bytes(256 << 10);

#[derive(Debug)]
pub(crate) struct Estimates {
    pub peers: Peers,
    pub reuse: Reuse,
    pub fit: Fit<256>,
    pub transfer: TransferCost,
    /// How many times longer responses take than their steps, since prefills stall them.
    pub stretch: Ratio<64>,
    /// The milliseconds that a served request takes in all.
    pub duration: Mean<64>,
    /// The milliseconds to the first byte of a response that is not streamed, and of one that is.
    pub time_to_answer: [Mean<64>; 2],
    pub output_tokens: Mean<256>,
    /// A larger prompt may be more than the engines take.
    pub largest_served: Bytes,
}

impl Default for Estimates {
    fn default() -> Self {
        Self {
            peers: Peers::default(),
            reuse: Reuse::default(),
            fit: Fit::default(),
            transfer: TransferCost::default(),
            stretch: Ratio::default(),
            duration: Mean::assuming(1000.0),
            time_to_answer: Default::default(),
            output_tokens: Mean::assuming(256.0),
            largest_served: Bytes::ZERO,
        }
    }
}

/// What a served request may teach. Only measurements leave anything out.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Lessons {
    pub usage: bool,
    pub timing: bool,
    pub own_timing: bool,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Size {
    /// The size of the prompt, or of the body if that is all that is known.
    pub bytes: Bytes,
    pub tokens: Tokens,
    /// How long the response is expected to be. A whole number, so that sums of it stay exact.
    pub output: Tokens,
}

impl Size {
    pub fn tokens_per_byte(&self) -> f64 {
        self.tokens.0 / self.bytes.0.max(1) as f64
    }

    pub fn total_tokens(&self) -> Tokens {
        self.tokens + self.output
    }
}

impl Estimates {
    pub fn tokens(&self, bytes: impl Into<Bytes>) -> Tokens {
        self.reuse.tokens(bytes.into())
    }

    pub fn size_of(&self, request: &Request) -> Size {
        let known = Bytes::from(request.prompt.bytes()) + request.prompt.unindexed.into();
        let bytes = if known == Bytes::ZERO { Bytes(request.body_bytes).min(MAX_OPAQUE) } else { known };
        let output = (self.output_tokens.get() as u32).min(request.max_output_tokens.unwrap_or(u32::MAX));
        Size { bytes, tokens: self.tokens(bytes), output: output.into() }
    }

    pub fn usual_time_to_answer(&self, streamed: bool) -> Option<Millis> {
        self.time_to_answer[usize::from(streamed)].known().map(Millis)
    }

    /// How many times longer than a usual response one of so many `tokens` is, or 1.
    pub fn length_factor(&self, tokens: Option<u32>) -> f64 {
        (f64::from(tokens.unwrap_or(0)) / self.output_tokens.get().max(1.0)).max(1.0)
    }
}
