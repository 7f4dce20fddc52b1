//! Whether a rank should get a request now. What an engine has queued can be neither reordered nor moved, so the
//! default policy gives it little more than it needs to keep working.

use super::{
    context::{Context, Prospect},
    mechanism::Mechanism,
};
use crate::{
    base::{Millis, Part, Tokens, WaitReason},
    capacity::{ExternalLoad, Reservation},
    latency::Work,
    server::Rank,
};

/// The least prefill to keep queued on a rank, so that it does not idle while the next request is on its way.
pub(crate) const SLACK: Millis = Millis(50.0);
/// Prefills that share a step share what it costs whatever its size. So the slack is at least so many times that cost.
const OVERHEADS: f64 = 4.0;
/// A request accepts a millisecond more in an engine's queue for each that it has waited, up to this. So a wrong estimate
/// cannot keep an engine short of work for long. By then it no longer spares the first token of the one before it.
const MAX_SLACK: Millis = Millis(2500.0);
/// While priorities or tenants compete it is less, or their order would be lost: a couple of an engine's full batches.
const MAX_CONTENDED_SLACK: Millis = Millis(400.0);
/// A request with no more uncached tokens than this delays nobody, and is not held for a busy rank.
const SMALL_PREFILL: Tokens = Tokens(256.0);
/// The share of a rank that lower priorities may fill while a higher one is about.
const LOWER_PRIORITY_SHARE: f64 = 0.9;
/// While priorities or tenants compete, their order must not be lost in an engine's queue. So a request is held for
/// lack of cache although the gauge, which lags, shows this share more to be free.
const GAUGE_LAG: f64 = 0.25;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Room {
    /// Why the rank should not get the request yet.
    pub obstacle: Option<WaitReason>,
    /// The prefill that is ahead of the request, on the rank and in the picker.
    pub queue: Millis,
    /// How long the request would wait for a slot and for KV cache, here or in the engine.
    pub wait: Millis,
}

impl Room {
    #[inline]
    pub fn new(
        context: &Context,
        prospect: &Prospect,
        prefill: Millis,
        external: ExternalLoad,
        peers_slots: Option<u32>,
    ) -> Self {
        let rank = prospect.rank;
        let now = context.now;
        let queue = rank.prefill_wait(&rank.reserved, now);
        // To free a share of the slots or of the cache takes that share of a request's time.
        let timing = rank.timing(context.estimates);
        let service = prefill + timing.step(1.0, context.size.tokens) * context.size.output.0;
        let overflow = overflow(context, prospect, external);
        let requests = f64::from(rank.load.requests + rank.reserved.requests) + external.requests;
        // Requests free the cache whole, and the engine starts no other while one waits for it.
        let must_end = (overflow / rank.cache.capacity() * requests).ceil();
        let mut room = Self { obstacle: None, queue, wait: service * (2.0 * must_end / requests.max(1.0)) };
        // Whatever its metrics say, a rank that has nothing of ours gets a request. No estimate can stop all traffic.
        if rank.load.requests == 0 {
            return room;
        }

        let is_busy = is_busy(context, rank, prefill, queue) && context.uses(Mechanism::HoldForPrefills);
        if is_busy && context.part != Part::Decode && context.uncached(prospect) > SMALL_PREFILL {
            room.obstacle = Some(WaitReason::Prefills);
        }
        let is_live = rank.gauges.are_live(now);
        if is_live
            && ((is_busy && context.is_outranked)
                || (lacks_slot(context, rank, requests) && context.uses(Mechanism::HoldForSlot))
                || (overflow > Tokens::ZERO && lacks_cache(context, prospect) && context.uses(Mechanism::HoldForCache)))
        {
            room.obstacle = Some(WaitReason::Capacity);
        }

        let slots = &rank.gauges.slots;
        let likely = slots.likely().filter(|_| is_live).or(peers_slots.map(|usual| slots.assuming(usual)));
        if let Some(limit) = likely.map(f64::from) {
            // A request takes no slot while it is on its way in.
            let on_the_way = timing.of(Work::intake(Tokens::ZERO));
            let beyond = (requests * (service / (service + on_the_way)) + 1.0 - limit).max(0.0) / limit;
            // One that the picker holds has that way still to go, after a slot has come free.
            let held = if beyond > 0.0 { f64::from(rank.reserved.requests) / limit } else { 0.0 };
            room.wait += service * beyond + on_the_way * held;
            // Requests that are out of patience would all rush to a rank that has had no time to show its limit.
            if beyond > 1.0 && !context.is_patient && slots.current.is_none() && context.uses(Mechanism::BorrowedLimit)
            {
                room.obstacle = Some(WaitReason::Capacity);
            }
        }
        room
    }
}

/// Whether the rank has enough prefill in its `queue`. A long `prefill` also lets the one before it end, since the two
/// would share a step and the first one's token be late. It does so only if the first may have a higher priority, or
/// if that costs little: the engine has responses to write meanwhile, and the request is not pressed.
#[inline]
fn is_busy(context: &Context, rank: &Rank, prefill: Millis, queue: Millis) -> bool {
    let Context { now, waited, .. } = *context;
    let is_unsettled = now < rank.backlog.settled_at();
    let is_presumed = context.is_outranked || context.slo().is_some();
    let lacks_proof = if is_presumed { rank.waits.are_refuted() } else { !rank.waits.are_proven() };
    let lacks_proof = lacks_proof && context.uses(Mechanism::ProofOfWaits);
    if lacks_proof || (!is_unsettled && queue <= SLACK) {
        return false;
    }
    let timing = rank.timing(context.estimates);
    let overhead = timing.of(Work::intake(Tokens::ZERO) + Work::prefill(Tokens::ZERO, Tokens::ZERO));
    let slack = SLACK.max(overhead * OVERHEADS);
    let extra = timing.step(0.0, Tokens::ZERO) * OVERHEADS
        + waited.min(if context.is_contended { MAX_CONTENDED_SLACK } else { MAX_SLACK });
    let can_afford = waited < MAX_SLACK && !context.outranks && rank.load.requests > rank.backlog.prefills(now);
    queue > slack + if context.is_outranked { Millis::ZERO } else { extra }
        || (prefill > slack && is_unsettled && (can_afford || context.is_outranked))
}

/// Whether enough requests wait in the engine. They must be ours, or another sender could starve us. A lower priority
/// also leaves some slots free, if they come to at least one.
#[inline]
fn lacks_slot(context: &Context, rank: &Rank, requests: f64) -> bool {
    let slots = &rank.gauges.slots;
    let spare = f64::from(slots.spare);
    let more = if context.is_contended { 0.0 } else { slots.freed_in(context.waited.min(MAX_SLACK)).floor() };
    let has_queue = |limit| {
        requests >= f64::from(limit) + spare + more && f64::from(rank.load.unanswered + rank.reserved.requests) >= spare
    };
    let takes_reserve = |limit| {
        let reserve = f64::from(limit) - (f64::from(limit) * LOWER_PRIORITY_SHARE).ceil();
        reserve > 0.0 && requests - f64::from(slots.in_transit) >= f64::from(limit) - reserve
    };
    slots.current.is_some_and(has_queue) || (context.is_outranked && slots.fixed().is_some_and(takes_reserve))
}

/// By how much the request would overfill the rank's KV cache.
#[inline]
fn overflow(context: &Context, prospect @ Prospect { rank, .. }: &Prospect, external: ExternalLoad) -> Tokens {
    let own = rank.in_flight_kv_tokens(context.estimates);
    let used = (own + external.kv_tokens).min(own.max(rank.cache.capacity()));
    (used - room_for_others(context, prospect)).max(Tokens::ZERO)
}

/// Whether the gauge shows that too. A request that has run out of patience goes to an engine that has its prompt
/// even so, since anywhere else it would take longer.
fn lacks_cache(context: &Context, prospect @ Prospect { rank, .. }: &Prospect) -> bool {
    let is_full = |usage| {
        rank.cache.capacity() * (usage + GAUGE_LAG * f64::from(context.is_contended))
            > room_for_others(context, prospect)
    };
    rank.gauges.sure_kv_usage(context.now).is_some_and(is_full)
        && (context.is_patient || context.is_outranked || !context.is_at_home(prospect))
}

/// The KV cache that the request, and those that wait ahead of it, would leave.
#[inline]
fn room_for_others(context: &Context, prospect @ Prospect { rank, .. }: &Prospect) -> Tokens {
    let share = if context.is_outranked { LOWER_PRIORITY_SHARE } else { 1.0 };
    rank.cache.capacity() * share - rank.reserved.kv_tokens - kv_needed(context, prospect)
}

/// What a request that waits for a rank will put on it.
pub(crate) fn reservation(context: &Context, prospect: &Prospect) -> Reservation {
    let rank = prospect.rank;
    let prefill = if context.part == Part::Decode { Millis::ZERO } else { rank.occupancy(context.prefill(prospect)) };
    Reservation { requests: 1, prefill, kv_tokens: kv_needed(context, prospect) }
}

fn kv_needed(context: &Context, prospect: &Prospect) -> Tokens {
    context.size.total_tokens() - context.tokens(prospect.overlap.pinned)
}
