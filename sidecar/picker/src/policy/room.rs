//! Whether a rank should get a request now. What an engine has queued can be neither reordered nor moved, so the
//! default policy gives it little more than it needs to keep working.

use super::context::{Context, Prospect};
use crate::{
    base::{Millis, Moment, Part, Tokens, WaitReason, Work},
    capacity::{ExternalLoad, Reservation},
    latency::engine,
    server::Rank,
};

/// The prefill to keep queued on a rank, so that it does not idle while the next request is on its way.
pub(crate) const SLACK: Millis = Millis(50.0);
/// A request accepts a millisecond more for each that it has waited, up to a couple of an engine's full batches. A
/// standing queue thus gets all of the engines' time.
const MAX_EXTRA_SLACK: Millis = Millis(400.0);
/// A request with no more uncached tokens than this delays nobody, and is not held for a busy rank.
const SMALL_PREFILL: Tokens = Tokens(256.0);
/// The share of a rank that lower priorities may fill while a higher one is about.
const LOWER_PRIORITY_SHARE: f64 = 0.9;
/// A request is held for lack of cache only if the gauge shows this share in use. While priorities or tenants compete,
/// their order must be kept here and not lost in the engine's queue, so less will do.
const NEARLY_FULL: f64 = 0.95;
const NEARLY_FULL_IF_CONTENDED: f64 = 0.7;

/// The limits that the candidates have shown, which stand in for those of a rank that has shown none.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct PeerLimits {
    /// The mean number of requests that a rank takes, if all that could show a limit do.
    pub requests: Option<f64>,
    /// The largest limit on running requests.
    pub slots: Option<u32>,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Room {
    /// Why the rank should not get the request yet.
    pub obstacle: Option<WaitReason>,
    /// The prefill that is ahead of the request, on the rank and in the picker.
    pub queue: Millis,
    /// By how many tokens the request would overfill the KV cache.
    pub overflow: Tokens,
    /// How long the request would wait for a slot, here or in the engine, as a share of a request's usual time.
    pub slot_wait: f64,
}

impl Room {
    #[inline]
    pub fn new(context: &Context, prospect: &Prospect, external: ExternalLoad, peers: PeerLimits) -> Self {
        let rank = prospect.rank;
        let now = context.now;
        let share = if context.is_outranked { LOWER_PRIORITY_SHARE } else { 1.0 };
        let queue = rank.prefill_wait(&rank.reserved, now);
        let own = rank.in_flight_kv_tokens(context.estimates);
        let capacity = rank.cache.capacity();
        let used = (own + external.kv_tokens).min(own.max(capacity)) + rank.reserved.kv_tokens;
        let overflow = (used + kv_needed(context, prospect) - capacity * share).max(Tokens::ZERO);
        let mut room = Self { obstacle: None, queue, overflow, slot_wait: 0.0 };
        // Whatever its metrics say, a rank that has nothing of ours gets a request. No estimate can stop all traffic.
        if rank.load.requests == 0 {
            return room;
        }

        let busy = is_busy(context, rank, queue);
        if busy && context.part != Part::Decode && context.uncached(prospect) > SMALL_PREFILL {
            room.obstacle = Some(WaitReason::Prefills);
        }
        let requests = f64::from(rank.load.requests + rank.reserved.requests) + external.requests;
        let is_live = rank.gauges.are_live(now);
        let slots = &rank.gauges.slots;
        if is_live {
            let at_limit = slots.fixed().is_some_and(|slots| requests >= share * f64::from(slots));
            let nearly_full = if context.is_contended { NEARLY_FULL_IF_CONTENDED } else { NEARLY_FULL };
            let lacks_cache = overflow > Tokens::ZERO && rank.gauges.sure_kv_usage(now) > Some(nearly_full);
            if lacks_cache || has_queue(rank, requests) || (context.is_outranked && (busy || at_limit)) {
                room.obstacle = Some(WaitReason::Capacity);
            }
        }
        let likely = slots.likely().filter(|_| is_live).or(peers.slots.map(|usual| slots.assuming(usual)));
        room.slot_wait = likely.map_or(0.0, |slots| wait_for_slot(requests, slots.into()));
        if let Some(limit) = peers.requests.filter(|_| is_unproven(prospect, now)) {
            let limit = borrowed(limit, context, prospect);
            room.slot_wait = wait_for_slot(requests, limit);
            if requests >= limit {
                room.obstacle = Some(WaitReason::Capacity);
            }
        }
        room
    }
}

/// Whether the `queue` of prefill is long, on a rank that has shown that prefills wait for each other.
#[inline]
fn is_busy(context: &Context, rank: &Rank, queue: Millis) -> bool {
    // A lapse in the proof must not let a whole queue of lower priorities in ahead of the next higher one.
    let (is_proven, extra_slack) = if context.is_outranked {
        (rank.lanes.were_proven, Millis::ZERO)
    } else {
        (rank.lanes.are_proven(), context.waited.min(MAX_EXTRA_SLACK))
    };
    is_proven && (queue > SLACK + extra_slack || rank.backlog.is_shielded_from(context.request.priority, context.now))
}

fn wait_for_slot(requests: f64, slots: f64) -> f64 {
    (requests + 1.0 - slots).max(0.0) / slots
}

/// Whether the rank has no limit only because it could not have shown one.
pub(crate) fn is_unproven(prospect @ Prospect { rank, .. }: &Prospect, now: Moment) -> bool {
    !rank.gauges.are_live(now) || (prospect.server.coldness(now) > 0.0 && rank.gauges.slots.current.is_none())
}

/// The limit of a rank that has shown none while its peers are full. It takes what they take and, once it is warm,
/// its share of the queue. Or twice what it is seen to run, so that a larger server ramps up.
fn borrowed(peers_limit: f64, context: &Context, prospect @ Prospect { rank, .. }: &Prospect) -> f64 {
    let queue_share = context.queued as f64 / context.estimates.peers.ranks.max(1) as f64;
    let running = match rank.gauges.page(context.now).filter(|_| rank.gauges.are_live(context.now)) {
        Some(scrape) => scrape.running.filter(|_| scrape.waiting == Some(0)).unwrap_or(0),
        None => rank.load.requests - rank.load.unanswered,
    };
    (peers_limit + queue_share * (1.0 - prospect.server.coldness(context.now))).max(2.0 * f64::from(running))
}

/// What a request that waits for a rank will put on it.
pub(crate) fn reservation(context: &Context, prospect: &Prospect) -> Reservation {
    let rank = prospect.rank;
    let work = engine::prefill(context.size.tokens, context.tokens(prospect.overlap.cached));
    let work = if context.part == Part::Decode { Work::ZERO } else { work };
    let prefill = rank.occupancy(work, rank.speed(context.estimates));
    Reservation { requests: 1, prefill, kv_tokens: kv_needed(context, prospect) }
}

fn kv_needed(context: &Context, prospect: &Prospect) -> Tokens {
    context.size.total_tokens() - context.tokens(prospect.overlap.pinned)
}

/// Whether enough requests wait in the engine. They must be ours, or another sender could starve us.
fn has_queue(rank: &Rank, requests: f64) -> bool {
    rank.gauges.slots.current.is_some_and(|slots| {
        let spare = f64::from(rank.gauges.slots.spare);
        requests >= f64::from(slots) + spare && f64::from(rank.load.unanswered + rank.reserved.requests) >= spare
    })
}
