//! The tokens that a request is charged for.

use crate::Usage;

const BYTES_PER_TOKEN: u64 = 4;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Count {
    pub tokens: u32,
    /// Whether the response did not say.
    pub is_estimate: bool,
}

/// What is known of a request's tokens if its response has no counts.
#[derive(Clone, Copy, Debug, Default)]
pub struct Estimate {
    pub prompt_tokens: u32,
    pub cached_tokens: u32,
    pub streamed: bool,
    /// The events of a stream, each of which stands for a token.
    pub events: u32,
    pub response_bytes: u64,
}

pub const KINDS: [&str; 3] = ["input", "cached", "output"];

/// A count for each of [`KINDS`]. The cached tokens are a part of the input.
pub fn counts(usage: Usage, estimate: Estimate) -> [Count; 3] {
    let count =
        |reported: Option<u32>, guess| Count { tokens: reported.unwrap_or(guess), is_estimate: reported.is_none() };
    let input = count(usage.prompt_tokens, estimate.prompt_tokens);
    let output = match (estimate.streamed, usage.prompt_tokens) {
        (true, _) => count(usage.output_tokens, estimate.events),
        // An embedding has no output.
        (false, Some(_)) => count(usage.output_tokens.or(Some(0)), 0),
        (false, None) => {
            count(usage.output_tokens, (estimate.response_bytes / BYTES_PER_TOKEN).try_into().unwrap_or(u32::MAX))
        }
    };
    [input, count(usage.cached_tokens, estimate.cached_tokens.min(input.tokens)), output]
}
