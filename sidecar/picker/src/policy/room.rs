//! Whether an endpoint should get a request now. What an engine has queued can be neither reordered nor moved, so the
//! default policy gives it little more than it needs to keep working.

use super::{Prospect, ScoringContext};
use crate::{
    endpoint::{EndpointState, ExternalLoad, Reservation},
    engine,
    units::{Millis, Tokens},
};

/// The prefill to keep queued on an endpoint, so that it does not idle while the next request is on its way.
pub(crate) const SLACK: Millis = Millis(50.0);
/// A request accepts a millisecond more for each that it has waited, up to a couple of an engine's full batches. A
/// standing queue thus gets all of the engines' time.
const MAX_EXTRA_SLACK: Millis = Millis(400.0);
/// A request with no more uncached tokens than this delays nobody, and is not held for a busy endpoint.
const SMALL_PREFILL: Tokens = Tokens(256.0);
/// The share of an endpoint that lower priorities may fill while a higher one is about.
const LOWER_PRIORITY_SHARE: f64 = 0.9;
/// The share of its slots that may wait in an engine, so that they are refilled at once and the limit stays in sight.
const SPARE_SHARE: f64 = 1.0 / 16.0;

/// Why an endpoint should not get a request yet.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Obstacle {
    #[default]
    None,
    /// The request would only stand behind other prefills.
    Busy,
    /// The request would wait in the engine for other requests to end.
    Saturated,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Room {
    pub obstacle: Obstacle,
    /// The prefill that is ahead of the request, on the endpoint and in the picker.
    pub queue: Millis,
    /// By how many tokens the request would overfill the KV cache.
    pub overflow: Tokens,
    /// Whether the request would wait for a slot, here or in the engine.
    pub full: bool,
}

impl Room {
    #[inline]
    pub fn new(context: &ScoringContext, prospect: &Prospect, external: ExternalLoad) -> Self {
        let (endpoint, now) = (context.endpoint(prospect), context.now);
        let share = if context.outranked { LOWER_PRIORITY_SHARE } else { 1.0 };
        let queue = endpoint.backlog().remaining(now) + endpoint.reserved().prefill;
        let needed = kv_needed(context, prospect);
        let used =
            endpoint.in_flight_kv_tokens(&context.pool.estimates) + external.kv_tokens + endpoint.reserved().kv_tokens;
        let overflow = (used + needed - endpoint.cache().capacity() * share).max(Tokens::ZERO);
        let mut room = Self { obstacle: Obstacle::None, queue, overflow, full: false };
        // Whatever its metrics say, an endpoint that has nothing of ours gets a request. No estimate can stop all traffic.
        if endpoint.load().requests == 0 {
            return room;
        }

        let extra_slack = if context.outranked { Millis::ZERO } else { context.waited.min(MAX_EXTRA_SLACK) };
        let busy = queue > SLACK + extra_slack || endpoint.backlog().is_shielded_from(context.request.priority, now);
        if busy && context.uncached(prospect) > SMALL_PREFILL {
            room.obstacle = Obstacle::Busy;
        }
        if let Some(scrape) = endpoint.gauges().scrape(now) {
            let requests =
                f64::from(endpoint.load().requests) + f64::from(endpoint.reserved().requests) + external.requests;
            let at_limit = endpoint.gauges().slots.fixed().is_some_and(|slots| requests >= share * f64::from(slots));
            // A prompt that is larger than the whole cache is for the engine to reject.
            let lacks_cache =
                overflow > Tokens::ZERO && needed < endpoint.cache().capacity() && scrape.kv_usage.is_some();
            if lacks_cache || has_queue(endpoint, requests) || (context.outranked && (busy || at_limit)) {
                room.obstacle = Obstacle::Saturated;
            }
            room.full = at_limit || room.obstacle == Obstacle::Saturated;
        }
        room
    }
}

/// What a request that waits for an endpoint will put on it.
pub(crate) fn reservation(context: &ScoringContext, prospect: &Prospect) -> Reservation {
    let work = engine::prefill(context.size.tokens, context.tokens(prospect.overlap.cached));
    let slowness = context.endpoint(prospect).slowness(&context.pool.estimates);
    Reservation { requests: 1, prefill: work.at(slowness), kv_tokens: kv_needed(context, prospect) }
}

fn kv_needed(context: &ScoringContext, prospect: &Prospect) -> Tokens {
    context.size.total_tokens() - context.tokens(prospect.overlap.pinned)
}

/// Whether enough requests wait in the engine. They must be ours, or another sender could starve us.
fn has_queue(endpoint: &EndpointState, requests: f64) -> bool {
    endpoint.gauges().slots.current().is_some_and(|slots| {
        let spare = (f64::from(slots) * SPARE_SHARE).ceil();
        requests >= f64::from(slots) + spare
            && f64::from(endpoint.load().unanswered + endpoint.reserved().requests) >= spare
    })
}
