//! The default rule: the least total delay, suffered and caused, in milliseconds. docs/routing.md explains it.

use crate::{
    choice::{Offer, Question, mix},
    engine::{self, CONTEXT_MS, PREFILL_MS, SEQUENCE_MS},
    pod::{Claims, Pod, Unbooked},
};

/// A prefill stalls every decode on its pod. Not all of that counts, as a stalled pod then attracts less work.
const STALL_SHARE: f64 = 0.2;
/// Prefill that another pod's cache would have saved also evicts other prefixes, and delays all later requests.
const REPEAT_FACTOR: f64 = 10.0;
/// For how many steps two requests are taken to slow each other's decoding.
const SHARED_STEPS: f64 = 90.0;
/// What does not fit in the KV cache waits for other requests to end.
const OVERFLOW_FACTOR: f64 = 5.0;
/// The wait for a place on a saturated pod, and for an adapter to be loaded. Twice that if it must evict another.
const SATURATED_MS: f64 = 500.0;
const ADAPTER_LOAD_MS: f64 = 200.0;
/// The load of a pod that has just joined counts this many more times.
const COLD_FACTOR: f64 = 3.0;
/// Pods within this share of a request's prefill are equal, and a hash decides between them.
const NEAR_EQUAL: f64 = 0.05;

/// The prefill to keep queued on a pod, so that it does not idle while the next request is on its way.
pub(crate) const SLACK_MS: f64 = 50.0;
/// A request with no more uncached tokens than this delays nobody, and is not held for a busy pod.
const SMALL_TOKENS: f64 = 256.0;
/// The share of a pod that lower priorities may fill while a higher one is about.
const LOWER_PRIORITY_SHARE: f64 = 0.8;

pub(crate) const NAMES: [&str; 8] =
    ["queue", "prefill", "repeat", "decode", "saturation", "adapter", "slow_start", "rendezvous"];

/// Why a pod should not get a request yet.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Obstacle {
    #[default]
    None,
    /// The request would only stand behind other prefills.
    Busy,
    /// It would wait in the engine for other requests to end.
    Saturated,
}

/// The rule, with what it needs to know of the candidates as a whole.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Delay {
    /// The prefill on the pod with the longest match.
    least_work: f64,
    /// Stands in for the metrics of a pod that has none.
    typical: Unbooked,
    /// The same for every turn of a conversation and on every replica, as far as can be.
    key: u64,
    is_adapter: bool,
}

impl Delay {
    pub fn new(question: &Question, offers: &[Offer]) -> Self {
        let longest = offers.iter().map(|offer| offer.overlap.cached).max().unwrap_or(0);
        let blocks = question.request.prompt.blocks();
        let first_new = blocks.get(blocks.partition_point(|block| block.end <= longest));
        let entry = question.request.model.as_ref().and_then(|model| question.pool.catalog.get(model));
        Self {
            least_work: engine::prefill(question.size.tokens, question.tokens(longest)),
            typical: typical(question, offers),
            key: first_new.map_or(question.salt, |block| block.hash),
            is_adapter: entry.is_none_or(|entry| entry.is_adapter),
        }
    }

    #[inline]
    pub fn assess(&self, question: &Question, offer: &Offer) -> ([f64; NAMES.len()], Obstacle) {
        let (pod, norms, now) = (question.pod(offer), &question.pool.norms, question.now);
        let (tokens, cached) = (question.size.tokens, question.tokens(offer.overlap.cached));
        let slowness = pod.slowness.within(&norms.slowness);
        let measured = pod.unbooked(norms, now);
        let unbooked = measured.unwrap_or(self.typical);
        let requests = f64::from(pod.load.requests) + unbooked.requests;
        let context = pod.load.context_bytes as f64 * norms.tokens_per_byte.get() + unbooked.kv_tokens.max(0.0);

        let work = engine::prefill(tokens, cached);
        let queue = pod.backlog.ms(now) + pod.claims.prefill_ms;
        let prefill = work * (1.0 + STALL_SHARE * requests) * slowness;
        let repeat = REPEAT_FACTOR * (work - self.least_work) * norms.slowness.get();
        let step = CONTEXT_MS * (context + tokens * requests) + 2.0 * SEQUENCE_MS * requests;
        let decode = SHARED_STEPS * step * slowness;

        let share = if question.outranked { LOWER_PRIORITY_SHARE } else { 1.0 };
        let needed = kv_needed(question, offer);
        let used = pod.booked_kv_tokens(norms) + unbooked.kv_tokens + pod.claims.kv_tokens;
        let overflow = (used + needed - share * pod.capacity()).max(0.0);
        let busy = queue > SLACK_MS && pod.load.requests > 0;
        // An idle pod takes anything, and so does one that will reject the request as too long.
        let saturated = measured.is_some()
            && pod.load.requests > 0
            && ((overflow > 0.0 && needed < pod.capacity() && shows_kv_usage(question, pod))
                || lacks_slot(question, pod, requests, share)
                || (busy && question.outranked));
        let wait = OVERFLOW_FACTOR * PREFILL_MS * overflow + if saturated { SATURATED_MS } else { 0.0 };

        let draw = (mix(self.key, pod.key) >> 11) as f64 / (1u64 << 53) as f64;
        let terms = [
            queue,
            prefill,
            repeat,
            decode,
            wait * slowness,
            if self.is_adapter { adapter_loads(question, pod) * ADAPTER_LOAD_MS * slowness } else { 0.0 },
            COLD_FACTOR * pod.coldness(now) * (queue + decode + prefill - work * slowness),
            draw * (NEAR_EQUAL * self.least_work + 1e-6) * norms.slowness.get(),
        ];
        let obstacle = match (saturated, busy && tokens - cached > SMALL_TOKENS) {
            (true, _) => Obstacle::Saturated,
            (false, true) => Obstacle::Busy,
            (false, false) => Obstacle::None,
        };
        (terms, obstacle)
    }
}

/// What a request that waits for a pod will put on it.
pub(crate) fn claim(question: &Question, offer: &Offer) -> Claims {
    let work = engine::prefill(question.size.tokens, question.tokens(offer.overlap.cached));
    let slowness = question.pod(offer).slowness.within(&question.pool.norms.slowness);
    Claims { requests: 1, prefill_ms: work * slowness, kv_tokens: kv_needed(question, offer) }
}

fn kv_needed(question: &Question, offer: &Offer) -> f64 {
    question.size.total_tokens() - question.tokens(offer.overlap.pinned)
}

fn shows_kv_usage(question: &Question, pod: &Pod) -> bool {
    pod.gauges.page(question.now).is_some_and(|page| page.kv_usage.is_some())
}

/// A few requests are left to wait in the engine, so that a slot is refilled at once and the limit stays in sight.
fn lacks_slot(question: &Question, pod: &Pod, requests: f64, share: f64) -> bool {
    pod.gauges.slots(question.now).is_some_and(|slots| {
        let spare = (f64::from(slots) * share / 16.0).ceil();
        let claimed = f64::from(pod.claims.requests);
        requests + claimed >= f64::from(slots) + spare && f64::from(pod.load.unanswered) + claimed >= spare
    })
}

/// 0 if the request's adapter is loaded, 1 if there is a slot for it, and 2 if there is none.
fn adapter_loads(question: &Question, pod: &Pod) -> f64 {
    let Some(model) = &question.request.model else { return 0.0 };
    match pod.gauges.page(question.now).and_then(|page| page.adapters.as_ref()) {
        Some(adapters) if adapters.active.contains(model) => 0.0,
        Some(adapters) if adapters.active.len() >= adapters.slots as usize => 2.0,
        _ => 1.0,
    }
}

/// The mean of the load that the pods with metrics have beyond the ledger.
fn typical(question: &Question, offers: &[Offer]) -> Unbooked {
    let pods = || offers.iter().map(|offer| question.pod(offer));
    if pods().all(|pod| pod.gauges.is_fresh(question.now)) {
        return Unbooked::default();
    }
    let (mut sum, mut count) = (Unbooked::default(), 0.0_f64);
    for unbooked in pods().filter_map(|pod| pod.unbooked(&question.pool.norms, question.now)) {
        sum.requests += unbooked.requests;
        sum.kv_tokens += unbooked.kv_tokens.max(0.0);
        count += 1.0;
    }
    Unbooked { requests: sum.requests / count.max(1.0), kv_tokens: sum.kv_tokens / count.max(1.0) }
}
