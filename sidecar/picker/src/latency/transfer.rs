//! How long it takes to move a prompt's cache from a prefiller to a decoder.

use crate::base::{Millis, Moment, Tokens};

/// For posting the transfer, and for a second server to read the request.
const FIXED: Millis = Millis(25.0);
/// Until it is measured: 128 KiB a token at 12 GB a second. That counts as a sample of so many tokens.
const ASSUMED_PER_TOKEN: Millis = Millis(0.011);
const ASSUMED_WEIGHT: Tokens = Tokens(2000.0);
/// Samples fade, so that a link which was too slow to use is tried again.
const HALF_LIFE: Millis = Millis(20_000.0);

/// The fading sums of the samples.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct TransferCost {
    time: Millis,
    tokens: Tokens,
    sampled: Moment,
    /// When a transfer last began. Until its sample comes, no other needs to try the link.
    pub tried: Moment,
}

impl TransferCost {
    pub fn per_token(&self, now: Moment) -> Millis {
        let Self { time, tokens, .. } = self.faded(now.ms_since(self.tried.max(self.sampled)));
        (time.max(Millis::ZERO) + ASSUMED_PER_TOKEN * ASSUMED_WEIGHT.0) * (tokens + ASSUMED_WEIGHT).0.recip()
    }

    pub fn of(&self, tokens: Tokens, now: Moment) -> Millis {
        FIXED + self.per_token(now) * tokens.0
    }

    pub fn add(&mut self, moved: Tokens, took: Millis, now: Moment) {
        let Self { time, tokens, tried, .. } = self.faded(now.ms_since(self.sampled));
        *self = Self { time: time + took - FIXED, tokens: tokens + moved, sampled: now, tried };
    }

    fn faded(&self, age: Millis) -> Self {
        let kept = (-(age / HALF_LIFE)).exp2();
        Self { time: self.time * kept, tokens: self.tokens * kept, ..*self }
    }
}
