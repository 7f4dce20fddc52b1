//! What is believed of a rank's KV cache: its size, its contents, and what it will evict next.

use super::{
    feed::Feed,
    index::{Hit, Index},
};
use crate::base::{Bytes, Mean, Moment, Prompt, Ratio, Tokens};

/// How far into a cache, from its oldest end, its eviction edge lies.
const EDGE_SHARE: f64 = 0.05;
const TIERED_SLACK: f64 = 1.05;
/// The size of a KV cache until the rank's metrics give it.
const ASSUMED_CAPACITY: Tokens = Tokens(500_000.0);

/// What is learnt of the prompts of a set of peers, and of how they are used again.
#[derive(Debug)]
pub(crate) struct Reuse {
    pub tokens_per_byte: Mean<64>,
    /// The share of prompt tokens that are found in a cache.
    pub hit_ratio: Ratio<256>,
    /// How many milliseconds a prefix lies idle before it is used again.
    pub gap: Ratio<256>,
    /// The share of a response that the next turn finds cached. Templates may drop or reword a response.
    pub of_responses: Ratio<32>,
    /// What it takes to restore a prefix from the CPU, and from disk, as a share of computing it.
    pub restore_prices: [Mean<16>; 2],
}

impl Default for Reuse {
    fn default() -> Self {
        Self {
            tokens_per_byte: Mean::assuming(0.25),
            hit_ratio: Ratio::default(),
            gap: Ratio::default(),
            of_responses: Ratio::default(),
            restore_prices: [0.25, 0.75].map(Mean::assuming),
        }
    }
}

impl Reuse {
    pub fn tokens(&self, bytes: Bytes) -> Tokens {
        bytes.to_tokens(self.tokens_per_byte.get())
    }
}

#[derive(Debug, Default)]
pub(crate) struct Cache {
    pub index: Index,
    pub feed: Feed,
    /// When the engine last lost its whole cache.
    pub lost_at: Moment,
    pub known_capacity: Option<Tokens>,
    /// The gap between the predicted and the reported cached tokens, as a share of the prompts.
    pub error: Ratio<64>,
    pub hit_ratio: Ratio<64>,
    /// When the prefixes that will be evicted before long were last used. None while there is room to spare.
    pub eviction_edge: Option<Moment>,
    /// How much has been pinned since the edge was found.
    churn: Bytes,
    /// Whether the engine has ever reported a hit. Until then "none cached" may only mean that it does not say.
    pub reports_hits: bool,
}

impl Cache {
    pub fn capacity(&self) -> Tokens {
        self.known_capacity.unwrap_or(ASSUMED_CAPACITY)
    }

    /// Whether the engine's hits are seen, or its contents from before the picker's time have been pushed out.
    pub fn is_known(&self) -> bool {
        self.reports_hits || self.feed.is_believed() || self.eviction_edge.is_some()
    }

    /// How much it can keep, if that is known. Only events show a lower tier.
    pub fn capacity_of_all_tiers(&self) -> Option<Tokens> {
        Some(self.known_capacity?.max(self.known_stored()))
    }

    pub fn tokens(&self, bytes: Bytes, reuse: &Reuse) -> Tokens {
        bytes.to_tokens(self.tokens_per_byte(reuse))
    }

    /// The part of the cache that can hold prompts while responses take `output`.
    pub fn prompt_capacity(&self, output: Tokens, reuse: &Reuse) -> Bytes {
        let room = self.capacity().max(self.known_stored());
        // Events tell of an eviction only once it is done, and the index foresees those that routed requests will cause.
        // With a lower tier those lose nothing, so the index keeps all that events may vouch for.
        let has_lower_tier = self.feed.is_believed() && self.feed.mirror.has_lower_tier();
        let room = if has_lower_tier { room * TIERED_SLACK } else { room - output };
        room.to_bytes(self.tokens_per_byte(reuse))
    }

    /// Adds a prompt of which so much is `cached`, beside responses that take `output`. It stays until it is unpinned.
    pub fn pin(
        &mut self,
        prompt: &Prompt,
        tokens_per_byte: f64,
        cached: Bytes,
        output: Tokens,
        reuse: &mut Reuse,
        now: Moment,
    ) -> Hit {
        let capacity = self.prompt_capacity(output, reuse);
        let hit = Hit { bytes: cached, ..self.index.pin(prompt, tokens_per_byte) };
        let cached = reuse.tokens(cached).0;
        let tokens = reuse.tokens(prompt.bytes().into()).0;
        self.hit_ratio.add(cached, tokens);
        reuse.hit_ratio.add(cached, tokens);
        hit.idle_since.into_iter().for_each(|since| reuse.gap.add(now.ms_since(since).0 * cached, cached));
        self.churn += prompt.bytes().into();
        // Finding the edge is a walk, and it takes a good many small prompts to move it.
        if self.churn.share_of(capacity) > EDGE_SHARE / 8.0 {
            let depth = self.index.bytes().saturating_sub(Bytes((capacity.0 as f64 * (1.0 - EDGE_SHARE)) as u64));
            self.eviction_edge = (depth > Bytes::ZERO).then(|| self.index.last_use_at(depth).unwrap_or(now));
            self.churn = Bytes::ZERO;
        }
        hit
    }

    /// The engine has lost its whole cache. The prompts of open requests go as those fail.
    pub fn forget(&mut self, now: Moment) {
        self.index.forget_until(now);
        self.lost_at = now;
        self.eviction_edge = None;
    }

    /// Corrects the index from the server's count of cached tokens, for a prompt of `size` that had this `hit`.
    pub fn learn_hit(&mut self, hit: Hit, size: Bytes, tokens: u32, cached: u32) {
        self.reports_hits |= cached > 0;
        let missed = hit.bytes.share_of(size) * f64::from(tokens) - f64::from(cached);
        // Bytes are a rough measure of tokens, and engines cache whole blocks only.
        let tolerance = f64::from(tokens / 4).max(256.0);
        if let Some(since) =
            hit.idle_since.filter(|_| missed > tolerance && self.reports_hits && !self.feed.is_believed())
        {
            self.index.forget_until(since);
        }
    }

    /// What events vouch for, in all tiers.
    fn known_stored(&self) -> Tokens {
        Tokens(if self.feed.is_believed() { self.feed.mirror.tokens() as f64 } else { 0.0 })
    }

    fn tokens_per_byte(&self, reuse: &Reuse) -> f64 {
        self.index.tokens_per_byte().unwrap_or(reuse.tokens_per_byte.get())
    }
}
