//! The default rule: the least total delay, suffered and caused, in milliseconds. docs/routing.md explains it.

use super::room::{Obstacle, Room};
use crate::{
    choice::{Offer, Question, mix},
    engine::{self, CONTEXT_MS, PREFILL_MS, SEQUENCE_MS},
    pod::{Pod, Unbooked},
};

/// A wait for the first token is felt more than the same time spread over a reply.
const QUEUE_FACTOR: f64 = 2.0;
/// A prefill stalls every decode on its pod. Charging all of that would crowd the long prompts onto too few pods.
const STALL_SHARE: f64 = 0.1;
/// Prefill that another pod's cache would have saved is taken from the whole pool, and so delays later requests too.
const REPEAT_FACTOR: f64 = 10.0;
/// Evicting a live conversation makes it evict another when it returns, and so on: the charge must be heavy to keep a
/// pod out of that spiral. It falls with the square of the hit ratio, and halves for prefixes that have been idle for
/// so many times the usual gap between turns.
const EVICTION_FACTOR: f64 = 100.0;
const STALE_AFTER_GAPS: f64 = 5.0;
/// For how many decoding steps a request is slowed by those on its pod, and slows them. They are partly done already.
const STEPS_SUFFERED: f64 = 90.0;
const STEPS_CAUSED: f64 = 30.0;
/// While lower priorities wait, they take whatever room a request leaves, so its choice hardly changes who shares a pod
/// with whom. It goes for the earliest first token, and the requests in flight count only this much.
const OUTRANKING_SHARE: f64 = 0.1;
/// What does not fit in the KV cache waits for other requests to end.
const OVERFLOW_FACTOR: f64 = 5.0;
/// The wait for a place on a full pod. Only a long cached prefix is worth that.
const FULL_MS: f64 = 5_000.0;
const ADAPTER_LOAD_MS: f64 = 200.0;
/// The load of a pod that has just joined counts this many more times.
const COLD_FACTOR: f64 = 3.0;
/// Pods within this share of a request's prefill are equal, and a hash decides between them.
const NEAR_EQUAL: f64 = 0.02;
/// A prompt that is new here may have come through a replica that shares nothing with this one, which will have sent it
/// where the hash says. This is the pull of that pod if all traffic is others' and every prompt is a repeat.
const HOME_FACTOR: f64 = 20.0;

pub(crate) const NAMES: [&str; 9] =
    ["queue", "prefill", "repeat", "eviction", "decode", "saturation", "adapter", "slow_start", "rendezvous"];

/// The rule, with what it needs to know of the request and of the candidates as a whole.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Delay {
    /// The prefill on the pod with the longest match.
    least_work: f64,
    /// The prefill beyond the longest prefix that requests in flight are using.
    work_beyond_hot: f64,
    /// Stands in for the metrics of a pod that has none.
    typical: Unbooked,
    eviction_ms_per_token: f64,
    stale_after_ms: f64,
    is_adapter: bool,
    /// The first block that is new here: the same for every turn of a conversation, on every replica that lacks it.
    key: u64,
    /// The pod that the key favours most, and what it costs to go elsewhere.
    home: Option<usize>,
    away_work: f64,
}

impl Delay {
    pub fn new(question: &Question, offers: &[Offer]) -> Self {
        let norms = &question.pool.norms;
        let longest = offers.iter().map(|offer| offer.overlap.cached).max().unwrap_or(0);
        let least_work = engine::prefill(question.size.tokens, question.tokens(longest));
        let hot = offers.iter().map(|offer| offer.overlap.pinned).max().unwrap_or(0);
        let blocks = question.request.prompt.blocks();
        let first_new = blocks.get(blocks.partition_point(|block| block.end <= longest));
        let key = first_new.map_or(question.salt, |block| block.hash);
        let entry = question.request.model.as_ref().and_then(|model| question.pool.catalog.get(model));
        let hit_ratio = norms.hit_ratio.known().unwrap_or(0.0);
        let (typical, others_share) = survey(question, offers);
        let maybe_elsewhere = others_share > 0.0 && longest < question.size.bytes / 4;
        let home = || offers.iter().min_by_key(|offer| mix(key, question.pod(offer).key)).map(|offer| offer.pod);
        Self {
            least_work,
            work_beyond_hot: engine::prefill(question.size.tokens, question.tokens(hot)),
            typical,
            eviction_ms_per_token: EVICTION_FACTOR * PREFILL_MS * hit_ratio * hit_ratio,
            stale_after_ms: STALE_AFTER_GAPS * norms.reuse_gap.known().unwrap_or(0.0).max(1.0),
            is_adapter: entry.is_none_or(|entry| entry.is_adapter),
            key,
            home: maybe_elsewhere.then(home).flatten(),
            away_work: HOME_FACTOR * others_share * hit_ratio * least_work,
        }
    }

    #[inline]
    pub fn assess(&self, question: &Question, offer: &Offer) -> ([f64; NAMES.len()], Obstacle) {
        let (pod, norms, now) = (question.pod(offer), &question.pool.norms, question.now);
        let (tokens, cached) = (question.size.tokens, question.tokens(offer.overlap.cached));
        let (slowness, pool_slowness) = (pod.slowness.within(&norms.slowness), norms.slowness.get());
        let unbooked = pod.unbooked(norms, now).unwrap_or(self.typical);
        let requests = f64::from(pod.load.requests) + unbooked.requests;
        let context = pod.load.context_bytes as f64 * norms.tokens_per_byte.get() + unbooked.kv_tokens.max(0.0);
        let room = Room::new(question, offer, unbooked);

        let queue = QUEUE_FACTOR * room.queue_ms;
        let work = engine::prefill(tokens, cached);
        // To copy a prefix that is in use to an idle pod delays nobody, and the requests that follow repay it.
        let repeated = if requests < 1.0 { work.min(self.work_beyond_hot) } else { work } - self.least_work;
        let sharing = if question.outranks { OUTRANKING_SHARE } else { 1.0 };
        let stall = sharing * STALL_SHARE * requests * work * slowness;
        let suffered = STEPS_SUFFERED * (CONTEXT_MS * context + SEQUENCE_MS * requests);
        let caused = STEPS_CAUSED * (CONTEXT_MS * tokens + SEQUENCE_MS) * requests;
        let decode = sharing * (suffered + caused) * slowness;
        let liveness = pod.eviction_edge.map_or(0.0, |used| {
            let (age, stale) = (now.ms_since(used), self.stale_after_ms);
            stale * stale / (stale * stale + age * age)
        });
        let draw = (mix(self.key, pod.key) >> 11) as f64 / (1u64 << 53) as f64;
        let away = if self.home.is_some_and(|home| home != offer.pod) { self.away_work } else { 0.0 };
        let terms = [
            queue,
            work * slowness + stall,
            REPEAT_FACTOR * repeated * pool_slowness,
            self.eviction_ms_per_token * (tokens - cached) * liveness * slowness,
            decode,
            (OVERFLOW_FACTOR * PREFILL_MS * room.overflow + if room.full { FULL_MS } else { 0.0 }) * slowness,
            if self.is_adapter { adapter_loads(question, pod) * ADAPTER_LOAD_MS * slowness } else { 0.0 },
            COLD_FACTOR * pod.coldness(now) * (queue + stall + decode),
            (draw * NEAR_EQUAL * self.least_work + away) * pool_slowness,
        ];
        (terms, room.obstacle)
    }
}

/// 0 if the request's adapter is loaded, 1 if there is a slot for it, and 2 if there is none.
fn adapter_loads(question: &Question, pod: &Pod) -> f64 {
    let adapters = pod.gauges.page(question.now).and_then(|page| page.adapters.as_ref());
    match (&question.request.model, adapters) {
        (None, _) => 0.0,
        (Some(model), Some(adapters)) if adapters.active.contains(model) => 0.0,
        (_, Some(adapters)) if adapters.active.len() >= adapters.slots as usize => 2.0,
        _ => 1.0,
    }
}

/// Of the pods with metrics: the mean load beyond the ledger, and the mean share of requests that others sent.
fn survey(question: &Question, offers: &[Offer]) -> (Unbooked, f64) {
    let (mut sum, mut shares, mut count) = (Unbooked::default(), 0.0, 0.0_f64);
    for pod in offers.iter().map(|offer| question.pod(offer)) {
        let Some(unbooked) = pod.unbooked(&question.pool.norms, question.now) else { continue };
        if unbooked.requests > 0.0 {
            sum.requests += unbooked.requests;
            shares += unbooked.requests / (unbooked.requests + f64::from(pod.load.requests));
        }
        sum.kv_tokens += unbooked.kv_tokens.max(0.0);
        count += 1.0;
    }
    let count = count.max(1.0);
    (Unbooked { requests: sum.requests / count, kv_tokens: sum.kv_tokens / count }, shares / count)
}
