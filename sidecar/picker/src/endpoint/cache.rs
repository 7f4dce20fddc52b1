//! What is believed of an endpoint's KV cache: its size, its contents, and what it will evict next.

use super::residents::Residents;
use crate::{
    Prompt, Usage,
    clock::Moment,
    engine,
    estimates::PoolEstimates,
    index::{Hit, Index},
    kv::Feed,
    stats::{Mean, Ratio},
    units::{Bytes, Tokens},
};

/// How far into a cache, from its oldest end, its eviction edge lies.
const EDGE_SHARE: f64 = 0.05;
const TIERED_SLACK: f64 = 1.05;

#[derive(Debug)]
pub(crate) struct Cache {
    pub(super) index: Index,
    pub feed: Feed,
    pub residents: Residents,
    /// The gap between the predicted and the reported cached tokens, as a share of the prompts.
    pub(super) error: Ratio<64>,
    capacity: Option<Tokens>,
    /// Measured on the prompts that the endpoint has served lately, which are those in its cache.
    tokens_per_byte: Mean<16>,
    /// Whether the endpoint has ever reported a hit. Until then "none cached" may only mean that it does not say.
    reports_hits: bool,
    hit_ratio: Ratio<64>,
    eviction_edge: Option<Moment>,
    /// How much has been pinned since the edge was found.
    churn: Bytes,
}

impl Default for Cache {
    fn default() -> Self {
        Self {
            index: Index::default(),
            feed: Feed::default(),
            residents: Residents::default(),
            error: Ratio::default(),
            capacity: None,
            tokens_per_byte: Mean::assuming(0.25),
            reports_hits: false,
            hit_ratio: Ratio::default(),
            eviction_edge: None,
            churn: Bytes::ZERO,
        }
    }
}

impl Cache {
    pub fn capacity(&self) -> Tokens {
        self.capacity.unwrap_or(engine::ASSUMED_KV_CAPACITY)
    }

    pub fn known_capacity(&self) -> Option<Tokens> {
        self.capacity
    }

    /// How much it can keep, if that is known. Only events show a lower tier.
    pub fn capacity_of_all_tiers(&self) -> Option<Tokens> {
        Some(self.capacity?.max(self.known_stored()))
    }

    /// False if the cache is known to be smaller than a prompt.
    pub fn may_hold(&self, tokens: Tokens) -> bool {
        self.capacity.is_none_or(|capacity| tokens <= capacity)
    }

    /// When the prefixes that will be evicted before long were last used. None while there is room to spare.
    pub fn eviction_edge(&self) -> Option<Moment> {
        self.eviction_edge
    }

    pub fn hit_ratio(&self) -> Option<f64> {
        self.hit_ratio.known()
    }

    pub fn indexed(&self, estimates: &PoolEstimates) -> Tokens {
        self.tokens(self.index.bytes(), estimates)
    }

    pub fn tokens(&self, bytes: Bytes, estimates: &PoolEstimates) -> Tokens {
        bytes.to_tokens(self.tokens_per_byte(estimates))
    }

    /// The size of the pinned prompts, and of `opaque` bytes that are not in the index.
    pub fn pinned(&self, opaque: Bytes, estimates: &PoolEstimates) -> Tokens {
        self.tokens(self.index.pinned_bytes() + opaque, estimates)
    }

    /// The part of the cache that can hold prompts while responses take `output`.
    pub(super) fn prompt_capacity(&self, output: Tokens, estimates: &PoolEstimates) -> Bytes {
        let room = self.capacity().max(self.known_stored());
        // Events tell of an eviction only once it is done, and the index foresees those that routed requests will cause.
        // With a lower tier those lose nothing, so the index keeps all that events may vouch for.
        let has_lower_tier = self.feed.is_believed() && self.feed.has_lower_tier();
        let room = if has_lower_tier { room * TIERED_SLACK } else { room - output };
        room.to_bytes(self.tokens_per_byte(estimates))
    }

    pub(super) fn set_capacity(&mut self, capacity: Tokens) {
        self.capacity = Some(capacity);
    }

    /// Adds a prompt of which so much is `cached`, and keeps it until [`Self::unpin`].
    pub(super) fn pin(
        &mut self,
        prompt: &Prompt,
        cached: Bytes,
        capacity: Bytes,
        estimates: &PoolEstimates,
        now: Moment,
    ) -> Hit {
        let hit = Hit { bytes: cached, ..self.index.pin(prompt) };
        self.hit_ratio.add(estimates.tokens(hit.bytes).0, estimates.tokens(prompt.bytes().into()).0);
        self.churn += prompt.bytes().into();
        // Finding the edge is a walk, and it takes a good many small prompts to move it.
        if self.churn.share_of(capacity) > EDGE_SHARE / 8.0 {
            let depth = self.index.bytes().saturating_sub(Bytes((capacity.0 as f64 * (1.0 - EDGE_SHARE)) as u64));
            self.eviction_edge = (depth > Bytes::ZERO).then(|| self.index.last_use_at(depth).unwrap_or(now));
            self.churn = Bytes::ZERO;
        }
        hit
    }

    /// Without a time at which the prompt was `computed`, what it alone brought is removed.
    pub(super) fn unpin(&mut self, prompt: &Prompt, computed: Option<Moment>) {
        self.index.unpin(prompt, computed);
    }

    /// The endpoint's last request has ended.
    pub(super) fn check_unpinned(&mut self) {
        self.index.check_unpinned();
    }

    /// The engine has lost its whole cache. The prompts of open requests go as those fail.
    pub(super) fn forget(&mut self, now: Moment) {
        self.index.forget_until(now);
        self.residents.clear();
        self.eviction_edge = None;
    }

    /// Evicts what the engine has evicted.
    pub(super) fn trim(&mut self, capacity: Bytes) {
        self.index.trim(capacity);
    }

    /// Corrects the index from the server's count of cached tokens, for a prompt of `size` that had this `hit`. Returns
    /// whether the index was about right.
    pub(super) fn learn_hit(&mut self, hit: Hit, size: Bytes, usage: Usage) -> bool {
        let (Some(tokens @ 1..), Some(cached)) = (usage.prompt_tokens, usage.cached_tokens) else { return true };
        self.reports_hits |= cached > 0;
        let missed = hit.bytes.share_of(size) * f64::from(tokens) - f64::from(cached);
        // Bytes are a rough measure of tokens, and engines cache whole blocks only.
        let tolerance = f64::from(tokens / 4).max(256.0);
        if let Some(since) =
            hit.idle_since.filter(|_| missed > tolerance && self.reports_hits && !self.feed.is_believed())
        {
            self.index.forget_until(since);
        }
        missed.abs() <= tolerance || !self.reports_hits
    }

    pub(super) fn learn_tokens_per_byte(&mut self, ratio: f64, weight: f64, estimates: &PoolEstimates) {
        if self.tokens_per_byte.known().is_none() {
            self.tokens_per_byte = Mean::assuming(estimates.tokens_per_byte.get());
        }
        self.tokens_per_byte.add(ratio, weight);
    }

    /// What events vouch for, in all tiers.
    fn known_stored(&self) -> Tokens {
        Tokens(if self.feed.is_believed() { self.feed.stored_tokens() as f64 } else { 0.0 })
    }

    fn tokens_per_byte(&self, estimates: &PoolEstimates) -> f64 {
        self.tokens_per_byte.known().unwrap_or(estimates.tokens_per_byte.get())
    }
}
