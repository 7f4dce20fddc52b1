//! Whether a pod should get a request now. What an engine has queued can be neither reordered nor moved, so the
//! default policy gives it little more than it needs to keep working.

use crate::{
    choice::{Offer, Question},
    engine,
    pod::{Claims, Pod, Unbooked},
};

/// The prefill to keep queued on a pod, so that it does not idle while the next request is on its way.
pub(crate) const SLACK_MS: f64 = 50.0;
/// A request accepts a millisecond more for each that it has waited, up to a couple of an engine's full batches. A
/// standing queue thus gets all of the engines' time.
const MAX_EXTRA_SLACK_MS: f64 = 400.0;
/// A request with no more uncached tokens than this delays nobody, and is not held for a busy pod.
const SMALL_TOKENS: f64 = 256.0;
/// The share of a pod that lower priorities may fill while a higher one is about.
const LOWER_PRIORITY_SHARE: f64 = 0.9;
/// The share of its slots that may wait in an engine, so that they are refilled at once and the limit stays in sight.
const SPARE_SHARE: f64 = 1.0 / 16.0;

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

#[derive(Clone, Copy, Debug)]
pub(crate) struct Room {
    pub obstacle: Obstacle,
    /// The prefill that is ahead of the request, on the pod and in the picker.
    pub queue_ms: f64,
    /// By how many tokens it would overfill the KV cache.
    pub overflow: f64,
    /// Whether it would wait for a place, here or in the engine.
    pub full: bool,
}

impl Room {
    #[inline]
    pub fn new(question: &Question, offer: &Offer, unbooked: Unbooked) -> Self {
        let (pod, now) = (question.pod(offer), question.now);
        let share = if question.outranked { LOWER_PRIORITY_SHARE } else { 1.0 };
        let queue_ms = pod.backlog.ms(now) + pod.claims.prefill_ms;
        let needed = kv_needed(question, offer);
        let used = pod.booked_kv_tokens(&question.pool.norms) + unbooked.kv_tokens + pod.claims.kv_tokens;
        let overflow = (used + needed - share * pod.capacity()).max(0.0);
        let mut room = Self { obstacle: Obstacle::None, queue_ms, overflow, full: false };
        // Whatever its metrics say, a pod that has nothing of ours gets a request. No estimate can stop all traffic.
        if pod.load.requests == 0 {
            return room;
        }

        let extra_slack = if question.outranked { 0.0 } else { question.waited_ms.min(MAX_EXTRA_SLACK_MS) };
        let busy = queue_ms > SLACK_MS + extra_slack || pod.backlog.is_shielded_from(question.request.priority, now);
        if busy && question.size.tokens - question.tokens(offer.overlap.cached) > SMALL_TOKENS {
            room.obstacle = Obstacle::Busy;
        }
        if let Some(page) = pod.gauges.page(now) {
            let requests = f64::from(pod.load.requests) + f64::from(pod.claims.requests) + unbooked.requests;
            let at_limit = pod.gauges.slots.fixed().is_some_and(|slots| requests >= share * f64::from(slots));
            // A prompt that is larger than the whole cache is for the engine to reject.
            let lacks_cache = overflow > 0.0 && needed < pod.capacity() && page.kv_usage.is_some();
            if lacks_cache || has_queue(pod, requests) || (question.outranked && (busy || at_limit)) {
                room.obstacle = Obstacle::Saturated;
            }
            room.full = at_limit || room.obstacle == Obstacle::Saturated;
        }
        room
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

/// Whether enough requests wait in the engine. They must be ours, or another sender could starve us.
fn has_queue(pod: &Pod, requests: f64) -> bool {
    pod.gauges.slots.current().is_some_and(|slots| {
        let spare = (f64::from(slots) * SPARE_SHARE).ceil();
        requests >= f64::from(slots) + spare && f64::from(pod.load.unanswered + pod.claims.requests) >= spare
    })
}
