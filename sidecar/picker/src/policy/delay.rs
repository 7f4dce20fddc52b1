//! The default rule: the least total delay, suffered and caused, in milliseconds. docs/routing.md explains it.

use super::room::{Obstacle, Room};
use crate::{
    endpoint::{EndpointState, ExternalLoad},
    engine::{self, CONTEXT_MS, PREFILL_MS, SEQUENCE_MS},
    ranking::{Score, ScoringContext, mix},
};

/// A wait for the first token is felt more than the same time spread over a response.
const QUEUE_FACTOR: f64 = 2.0;
/// A prefill stalls every decode on its endpoint. Charging all of that would crowd the long prompts onto too few endpoints.
const STALL_SHARE: f64 = 0.1;
/// Prefill that another endpoint's cache would have saved is taken from the whole pool, and so delays later requests too.
const REPEAT_FACTOR: f64 = 10.0;
/// Evicting a live conversation makes it evict another when it returns, and so on: the charge must be heavy to keep a
/// endpoint out of that spiral. It falls with the square of the hit ratio, and halves for prefixes that have been idle for
/// so many times the usual gap between turns.
const EVICTION_FACTOR: f64 = 100.0;
const STALE_AFTER_GAPS: f64 = 5.0;
/// For how many decoding steps a request is slowed by those on its endpoint, and slows them. They are partly done already.
const STEPS_SUFFERED: f64 = 90.0;
const STEPS_CAUSED: f64 = 30.0;
/// While lower priorities wait, they take whatever room a request leaves, so its choice hardly changes who shares an endpoint
/// with whom. It goes for the earliest first token, and the requests in flight count only this much.
const OUTRANKING_SHARE: f64 = 0.1;
/// What does not fit in the KV cache waits for other requests to end.
const OVERFLOW_FACTOR: f64 = 5.0;
/// The wait for a place on a full endpoint. Only a long cached prefix is worth that.
const FULL_MS: f64 = 5_000.0;
const ADAPTER_LOAD_MS: f64 = 200.0;
/// The load of an endpoint that has just joined counts this many more times.
const COLD_FACTOR: f64 = 3.0;
/// Endpoints within this share of a request's prefill are equal, and a hash decides between them.
const NEAR_EQUAL: f64 = 0.02;
/// A prompt that is new here may have come through a replica that shares nothing with this one, which will have sent it
/// where the hash says. This is the pull of that endpoint if all traffic is others' and every prompt is a repeat.
const HOME_FACTOR: f64 = 20.0;

pub(crate) const NAMES: [&str; 9] =
    ["queue", "prefill", "repeat", "eviction", "decode", "saturation", "adapter", "slow_start", "rendezvous"];

/// The rule, with what it needs to know of the request and of the candidates as a whole.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Delay {
    /// The prefill on the endpoint with the longest match.
    least_work: f64,
    /// The prefill beyond the longest prefix that requests in flight are using.
    work_beyond_hot: f64,
    /// Stands in for the metrics of an endpoint that has none.
    typical: ExternalLoad,
    eviction_ms_per_token: f64,
    stale_after_ms: f64,
    is_adapter: bool,
    /// The first block that is new here: the same for every turn of a conversation, on every replica that lacks it.
    key: u64,
    /// The endpoint that the key favours most, and what it costs to go elsewhere.
    home: Option<usize>,
    away_work: f64,
}

impl Delay {
    pub fn new(context: &ScoringContext, scores: &[Score]) -> Self {
        let estimates = &context.pool.estimates;
        let longest = scores.iter().map(|score| score.overlap.cached).max().unwrap_or(0);
        let least_work = engine::prefill(context.size.tokens, context.tokens(longest));
        let hot = scores.iter().map(|score| score.overlap.pinned).max().unwrap_or(0);
        let blocks = context.request.prompt.blocks();
        let first_new = blocks.get(blocks.partition_point(|block| block.end <= longest));
        let key = first_new.map_or(context.salt, |block| block.hash);
        let entry = context.request.model.as_ref().and_then(|model| context.pool.catalog.get(model));
        let hit_ratio = estimates.hit_ratio.known().unwrap_or(0.0);
        let (typical, others_share) = survey(context, scores);
        let maybe_elsewhere = others_share > 0.0 && longest < context.size.bytes / 4;
        let home =
            || scores.iter().min_by_key(|score| mix(key, context.endpoint(score).key)).map(|score| score.position);
        Self {
            least_work,
            work_beyond_hot: engine::prefill(context.size.tokens, context.tokens(hot)),
            typical,
            eviction_ms_per_token: EVICTION_FACTOR * PREFILL_MS * hit_ratio * hit_ratio,
            stale_after_ms: STALE_AFTER_GAPS * estimates.reuse_gap.known().unwrap_or(0.0).max(1.0),
            is_adapter: entry.is_none_or(|entry| entry.is_adapter),
            key,
            home: maybe_elsewhere.then(home).flatten(),
            away_work: HOME_FACTOR * others_share * hit_ratio * least_work,
        }
    }

    #[inline]
    pub fn assess(&self, context: &ScoringContext, score: &Score) -> ([f64; NAMES.len()], Obstacle) {
        let (endpoint, estimates, now) = (context.endpoint(score), &context.pool.estimates, context.now);
        let (tokens, cached) = (context.size.tokens, context.tokens(score.overlap.cached));
        let (slowness, pool_slowness) = (endpoint.slowness.within(&estimates.slowness), estimates.slowness.get());
        let external = endpoint.external(estimates, now).unwrap_or(self.typical);
        let requests = f64::from(endpoint.load.requests) + external.requests;
        let context_tokens =
            endpoint.load.context_bytes as f64 * estimates.tokens_per_byte.get() + external.kv_tokens.max(0.0);
        let room = Room::new(context, score, external);

        let queue = QUEUE_FACTOR * room.queue_ms;
        let work = engine::prefill(tokens, cached);
        // To copy a prefix that is in use to an idle endpoint delays nobody, and the requests that follow repay it.
        let repeated = if requests < 1.0 { work.min(self.work_beyond_hot) } else { work } - self.least_work;
        let sharing = if context.outranks { OUTRANKING_SHARE } else { 1.0 };
        let stall = sharing * STALL_SHARE * requests * work * slowness;
        let suffered = STEPS_SUFFERED * (CONTEXT_MS * context_tokens + SEQUENCE_MS * requests);
        let caused = STEPS_CAUSED * (CONTEXT_MS * tokens + SEQUENCE_MS) * requests;
        let decode = sharing * (suffered + caused) * slowness;
        let liveness = endpoint.eviction_edge.map_or(0.0, |used| {
            let (age, stale) = (now.ms_since(used), self.stale_after_ms);
            stale * stale / (stale * stale + age * age)
        });
        let draw = (mix(self.key, endpoint.key) >> 11) as f64 / (1u64 << 53) as f64;
        let away = if self.home.is_some_and(|home| home != score.position) { self.away_work } else { 0.0 };
        let terms = [
            queue,
            work * slowness + stall,
            REPEAT_FACTOR * repeated * pool_slowness,
            self.eviction_ms_per_token * (tokens - cached) * liveness * slowness,
            decode,
            (OVERFLOW_FACTOR * PREFILL_MS * room.overflow + if room.full { FULL_MS } else { 0.0 }) * slowness,
            if self.is_adapter { adapter_loads(context, endpoint) * ADAPTER_LOAD_MS * slowness } else { 0.0 },
            COLD_FACTOR * endpoint.coldness(now) * (queue + stall + decode),
            (draw * NEAR_EQUAL * self.least_work + away) * pool_slowness,
        ];
        (terms, room.obstacle)
    }
}

/// 0 if the request's adapter is loaded, 1 if there is a slot for it, and 2 if there is none.
fn adapter_loads(context: &ScoringContext, endpoint: &EndpointState) -> f64 {
    let adapters = endpoint.gauges.scrape(context.now).and_then(|scrape| scrape.adapters.as_ref());
    match (&context.request.model, adapters) {
        (None, _) => 0.0,
        (Some(model), Some(adapters)) if adapters.active.contains(model) => 0.0,
        (_, Some(adapters)) if adapters.active.len() >= adapters.slots as usize => 2.0,
        _ => 1.0,
    }
}

/// Of the endpoints with metrics: the mean load beyond the ledger, and the mean share of requests that others sent.
fn survey(context: &ScoringContext, scores: &[Score]) -> (ExternalLoad, f64) {
    let (mut sum, mut shares, mut count) = (ExternalLoad::default(), 0.0, 0.0_f64);
    for endpoint in scores.iter().map(|score| context.endpoint(score)) {
        let Some(external) = endpoint.external(&context.pool.estimates, context.now) else { continue };
        if external.requests > 0.0 {
            sum.requests += external.requests;
            shares += external.requests / (external.requests + f64::from(endpoint.load.requests));
        }
        sum.kv_tokens += external.kv_tokens.max(0.0);
        count += 1.0;
    }
    let count = count.max(1.0);
    (ExternalLoad { requests: sum.requests / count, kv_tokens: sum.kv_tokens / count }, shares / count)
}
