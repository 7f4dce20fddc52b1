//! The reference engine, and what is learnt of how real ones differ from it.
//!
//! Work is measured in the milliseconds that an 8B model on one H100 would take. Only the proportions matter: each
//! endpoint's real speed is learnt as a multiple, its slowness.

use crate::units::{Bytes, Tokens, Work};

/// Prefill: the work for a token, and what each token of context before it adds.
const PREFILL_PER_TOKEN: Work = Work(0.025);
const ATTENTION_PER_TOKEN: Work = Work(1e-6);

/// A decoding step: its fixed work, and what each sequence and each token of context adds.
const STEP: Work = Work(7.0);
const STEP_PER_SEQUENCE: Work = Work(0.005);
const STEP_PER_TOKEN: Work = Work(6e-5);

/// The size of a KV cache until the endpoint's metrics give it.
pub(crate) const ASSUMED_KV_CAPACITY: Tokens = Tokens(500_000.0);

/// The work of prefilling a prompt of `tokens`, of which the first `cached` are there already.
pub(crate) fn prefill(tokens: Tokens, cached: Tokens) -> Work {
    (PREFILL_PER_TOKEN + ATTENTION_PER_TOKEN * (tokens + cached).0 * 0.5) * (tokens - cached).0
}

/// The work of prefilling `tokens` that have little context before them.
pub(crate) fn short_prefill(tokens: Tokens) -> Work {
    PREFILL_PER_TOKEN * tokens.0
}

/// The work of one decoding step over `context`.
pub(crate) fn step(context: Tokens) -> Work {
    STEP + STEP_PER_TOKEN * context.0
}

/// What `sequences` that have this much `context` in all add to each decoding step.
pub(crate) fn step_share(context: Tokens, sequences: f64) -> Work {
    STEP_PER_TOKEN * context.0 + STEP_PER_SEQUENCE * sequences
}

/// A running mean that follows its first samples quickly, and later about the last `MEMORY`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Mean<const MEMORY: u32> {
    value: f64,
    weight: f64,
}

impl<const MEMORY: u32> Mean<MEMORY> {
    pub fn assuming(value: f64) -> Self {
        Self { value, weight: 0.0 }
    }

    pub fn get(&self) -> f64 {
        self.value
    }

    pub fn known(&self) -> Option<f64> {
        (self.weight > 0.0).then_some(self.value)
    }

    /// `weight` is at most 1. The assumption counts as half a sample.
    pub fn add(&mut self, sample: f64, weight: f64) {
        self.weight = (self.weight + weight).min(f64::from(MEMORY));
        self.value += (sample - self.value) * weight / (self.weight + 0.5);
    }
}

/// The ratio of two running sums, so that large requests count for more.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Ratio<const MEMORY: u32> {
    part: f64,
    whole: f64,
}

impl<const MEMORY: u32> Ratio<MEMORY> {
    pub fn add(&mut self, part: f64, whole: f64) {
        let keep = 1.0 - 1.0 / f64::from(MEMORY);
        *self = Self { part: self.part * keep + part, whole: self.whole * keep + whole };
    }

    pub fn known(&self) -> Option<f64> {
        (self.whole > 0.0).then(|| self.part / self.whole)
    }
}

/// How many times longer than the reference an engine takes.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Slowness {
    log: Mean<24>,
    ratio: f64,
    /// Samples in a row that were several times slower than expected.
    surprises: f64,
}

impl Default for Slowness {
    fn default() -> Self {
        Self { log: Mean::assuming(0.0), ratio: 1.0, surprises: 0.0 }
    }
}

impl Slowness {
    /// Endpoints whose estimates are this close to the pool's are taken for the same hardware.
    const SAME: f64 = 1.4;
    /// No endpoint is believed to be further than this from the pool.
    const FURTHEST: f64 = 4.0;

    pub fn get(&self) -> f64 {
        self.ratio
    }

    pub fn known(&self) -> Option<f64> {
        self.log.known().map(|_| self.ratio)
    }

    pub fn start_from(&mut self, pool: &Self) {
        *self = Self { log: Mean::assuming(pool.log.get()), ratio: pool.ratio, surprises: 0.0 };
    }

    pub fn add(&mut self, ratio: f64, weight: f64) {
        // A stall or an unforeseen cache miss makes a wild sample, which must not move a settled estimate far. Such
        // accidents only add time, so a fast sample is believed more readily than a slow one, unless that is the rule.
        let error = ratio.max(1e-4).ln() - self.log.get();
        let reach = (4.0 / (1.0 + self.log.weight).powf(1.5)).max(0.25 * (1.0 + self.surprises));
        self.surprises = if error > 1.0 { self.surprises + 1.0 } else { 0.0 };
        self.log.add(self.log.get() + error.clamp(-2.0 * reach.max(0.5), reach), weight);
        self.ratio = self.log.get().exp();
    }

    /// An endpoint's slowness, given the pool's. Noise must not make one of several equal endpoints everybody's favourite.
    pub fn within(&self, pool: &Self) -> f64 {
        let same = self.ratio < pool.ratio * Self::SAME && self.ratio * Self::SAME > pool.ratio;
        if same || self.log.weight < 4.0 {
            return pool.ratio;
        }
        self.ratio.clamp(pool.ratio / Self::FURTHEST, pool.ratio * Self::FURTHEST)
    }
}

/// What is learnt of the pool and its traffic as a whole.
#[derive(Debug)]
pub(crate) struct PoolEstimates {
    pub slowness: Slowness,
    pub tokens_per_byte: Mean<64>,
    pub output_tokens: Mean<256>,
    /// The share of prompt tokens that are found in a cache.
    pub hit_ratio: Ratio<256>,
    /// How long a prefix lies idle before it is used again, in milliseconds.
    pub reuse_gap: Ratio<256>,
}

impl Default for PoolEstimates {
    fn default() -> Self {
        Self {
            slowness: Slowness::default(),
            tokens_per_byte: Mean::assuming(0.25),
            output_tokens: Mean::assuming(256.0),
            hit_ratio: Ratio::default(),
            reuse_gap: Ratio::default(),
        }
    }
}

impl PoolEstimates {
    pub fn tokens(&self, bytes: Bytes) -> Tokens {
        bytes.to_tokens(self.tokens_per_byte.get())
    }
}
