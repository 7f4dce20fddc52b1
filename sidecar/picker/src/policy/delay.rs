//! The default rule: the least total delay, suffered and caused, in milliseconds. See docs/reference/routing.md.

use super::{
    context::{Context, Prospect, mix},
    residence::Residence,
    room::Room,
    survey::{Survey, congestion, own_time},
    term::Term,
};
use crate::{
    base::{Bytes, Millis, Part, RankId, Tokens, WaitReason, Work},
    latency::engine,
    server::Rank,
};

/// A wait for the first token is felt more than the same time spread over a response.
const QUEUE_FACTOR: f64 = 2.5;
/// A wait for a slot is less sure.
const SLOT_WAIT_FACTOR: f64 = 2.0;
/// A prefill stalls every decode on its rank. Charging all of that would crowd long prompts onto few ranks.
const STALL_SHARE: f64 = 0.1;
/// Prefill that another rank's cache would have saved is taken from the whole pool, and delays later requests too.
const REPEAT_FACTOR: f64 = 10.0;
/// Evicting a live conversation makes it evict another when it returns, and so on: the charge must be heavy to keep an
/// rank out of that spiral. It falls with the square of the hit ratio, and halves for prefixes that have been idle
/// for so many times the usual gap between turns.
const EVICTION_FACTOR: f64 = 100.0;
const STALE_AFTER_GAPS: f64 = 5.0;
/// A request suffers crowding, and causes as much.
const CROWDING_FACTOR: f64 = 2.0;
/// If a share `h` of all prompts is cached, a prompt is used `h / (1 - h)` more times. That is believed up to this.
const MAX_TURNS_LEFT: f64 = 20.0;
/// A failure costs so many whole requests, and the prefill that is repeated elsewhere and on the way back.
const LOSS_FACTOR: f64 = 2.0;
/// What the other terms believe may be wrong, and then they crowd one rank. Each multiple of its peers' requests
/// that it holds beyond a bound therefore costs so many whole requests.
const SURPLUS_FACTOR: f64 = 3.0;
/// The `decode` term covers about this share of a response, so a faster rank's lead counts no further.
const SPEED_SHARE: f64 = 0.25;
/// A late first token may be chance, so the next request is expected to be late by only this share of it.
const LATENESS_SHARE: f64 = 0.5;
/// To be held in the picker costs this share of a whole request.
const HELD_SHARE: f64 = 0.1;
/// While lower priorities wait, they take whatever room a request leaves, so its choice hardly changes who shares an
/// rank with whom. It goes for the earliest first token, and the requests in flight count only this much.
const OUTRANKING_SHARE: f64 = 0.1;
/// What does not fit in the KV cache waits for other requests to end.
const OVERFLOW_FACTOR: f64 = 5.0;
/// The most context that a request of another sender is taken to have, unless this one has more.
const OTHERS_CONTEXT: Tokens = Tokens(100_000.0);
const ADAPTER_LOAD: Work = Work(200.0);
/// The load of a rank that has just joined counts this many more times.
const COLD_FACTOR: f64 = 3.0;
/// Endpoints within this share of a request's prefill are equal, and a hash decides between them.
const NEAR_EQUAL: f64 = 0.02;
/// A prompt that is new here may have come through a replica that shares nothing with this one, which will have sent it
/// where the hash says. This is the pull of that rank if all traffic is others' and every prompt is a repeat. A
/// hash is blind to load, so the pull falls steeply with both shares.
const HOME_FACTOR: f64 = 3000.0;

/// The rule, with what it needs to know of the request and of the candidates as a whole.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Delay {
    /// The prefill on the rank with the longest match.
    least_work: Work,
    /// The prefill beyond the longest prefix that requests in flight are using.
    work_beyond_hot: Work,
    survey: Survey,
    residence: Option<Residence>,
    /// How many more turns a conversation is expected to have.
    turns_left: f64,
    /// What a failure costs.
    loss: Millis,
    /// How many times its own prefill an evicted token costs, if it belongs to a live conversation.
    eviction_factor: f64,
    stale_after: Millis,
    /// How far the index and the learnt crowding are believed. What others send spoils both.
    trust: f64,
    /// The first block that is new here: the same for every turn of a conversation, on every replica that lacks it.
    key: u64,
    /// The rank that the key favours most, and what it costs to go elsewhere.
    home: Option<RankId>,
    away_work: Work,
    /// If a prefiller sends the cache: the time for each token, and the fewest tokens that any candidate lacks.
    transfer: Option<(Millis, Tokens)>,
}

pub(crate) struct Assessment {
    pub costs: [(Term, Millis); 15],
    pub obstacle: Option<WaitReason>,
    /// See [`Displacement::defers`](super::residence::Displacement::defers).
    pub defers: bool,
}

impl Delay {
    pub fn new(context: &Context, prospects: &[Prospect]) -> Self {
        let estimates = context.estimates;
        let longest = prospects.iter().map(|prospect| prospect.overlap.cached).max().unwrap_or_default();
        let least_work = engine::prefill(context.size.tokens, context.tokens(longest));
        // A next turn may come before the report that the last has ended. Nobody else is using that prefix.
        let hot = prospects
            .iter()
            .filter(|prospect| !prospect.overlap.continues)
            .map(|prospect| prospect.overlap.pinned)
            .max()
            .unwrap_or_default();
        let blocks = context.request.prompt.blocks();
        let first_new = blocks.get(blocks.partition_point(|block| Bytes::from(block.end) <= longest));
        let key = first_new.map_or(context.salt, |block| block.hash);
        let hit_ratio = estimates.reuse.hit_ratio.known().unwrap_or(0.0);
        let survey = Survey::new(context, prospects);
        let residence = Residence::new(context, prospects);
        let others_share = survey.others_share;
        let maybe_elsewhere = others_share > 0.0 && longest < Bytes(context.size.bytes.0 / 4);
        let trust = (1.0 - others_share).powi(2);
        let home =
            || prospects.iter().min_by_key(|prospect| mix(key, prospect.rank.key)).map(|prospect| prospect.rank.id);
        Self {
            least_work,
            work_beyond_hot: engine::prefill(context.size.tokens, context.tokens(hot)),
            survey,
            residence,
            turns_left: (hit_ratio / (1.0 - hit_ratio)).min(MAX_TURNS_LEFT),
            loss: Millis(estimates.duration.get()) * LOSS_FACTOR
                + (engine::prefill(context.size.tokens, Tokens::ZERO) * (2.0 * LOSS_FACTOR * REPEAT_FACTOR))
                    .at(estimates.speed.speed().prefill),
            // Where live conversations are counted, there is no need to guess at them.
            eviction_factor: if residence.is_some() { 0.0 } else { EVICTION_FACTOR * hit_ratio * hit_ratio * trust },
            stale_after: Millis(estimates.reuse.gap.known().unwrap_or(0.0).max(1.0)) * STALE_AFTER_GAPS,
            trust,
            key,
            home: maybe_elsewhere.then(home).flatten(),
            away_work: least_work * (HOME_FACTOR * others_share.powi(2) * hit_ratio.powi(4)),
            transfer: (context.part == Part::Decode)
                .then(|| (estimates.transfer.per_token(context.now), context.size.tokens - context.tokens(longest))),
        }
    }

    #[inline(always)]
    pub fn assess(&self, context: &Context, prospect: &Prospect) -> Assessment {
        let rank = prospect.rank;
        let estimates = context.estimates;
        let now = context.now;
        let tokens = context.size.tokens;
        let cached = context.tokens(prospect.overlap.cached);
        let speed = rank.speed(estimates);
        let slowness = speed.prefill;
        let pool_slowness = estimates.speed.speed().prefill;
        let external = rank.external_load(estimates, now).unwrap_or(self.survey.typical);
        let requests = f64::from(rank.load.requests) + external.requests;
        // Only requests slow decoding, so a KV gauge counts no further than they could account for.
        let own_tokens = estimates.tokens(rank.load.context);
        let accountable = own_tokens + context.size.total_tokens().max(OTHERS_CONTEXT) * external.requests;
        let context_tokens = own_tokens + external.kv_tokens.max(Tokens::ZERO).min(accountable);
        let room = Room::new(context, prospect, external, self.survey.limits);

        let queue = (room.queue + rank.backlog.lateness(now) * LATENESS_SHARE) * QUEUE_FACTOR;
        let work = engine::prefill(tokens, cached);
        // To copy a prefix that is in use to an idle rank delays nobody, and the requests that follow repay it.
        let repeated = if requests < 1.0 { work.min(self.work_beyond_hot) } else { work } - self.least_work;
        let sharing = match prospect.server.endpoint.role.decodes() {
            true if context.outranks => OUTRANKING_SHARE,
            decodes => f64::from(decodes),
        };
        let stall = (work * (sharing * STALL_SHARE * requests / rank.engines())).at(slowness);
        let decode = congestion(context, rank, speed, requests, context_tokens) * sharing;
        let crowding = rank.crowding(estimates) * (CROWDING_FACTOR * self.trust * sharing * requests);
        let imbalance = self.survey.imbalance(context, rank, speed) * (sharing * self.turns_left);
        let surplus = if context.outranks { 0.0 } else { self.survey.surplus(requests, rank.engines()) };
        let liveness = rank.cache.eviction_edge.map_or(0.0, |used| {
            let staleness = now.ms_since(used) / self.stale_after;
            1.0 / (1.0 + staleness * staleness)
        });
        let evicted = engine::short_prefill(tokens - cached) * (self.eviction_factor * liveness);
        let duration = Millis(estimates.duration.get());
        let is_held = f64::from(room.obstacle == Some(WaitReason::Capacity));
        let wait_for_room = engine::short_prefill(room.overflow).at(slowness) * OVERFLOW_FACTOR
            + duration * (room.slot_wait * SLOT_WAIT_FACTOR + is_held * HELD_SHARE);
        let adapter = if context.is_adapter { ADAPTER_LOAD * adapter_loads(context, rank) } else { Work::ZERO };
        let draw = (mix(self.key, rank.key) >> 11) as f64 / (1u64 << 53) as f64;
        let away = if self.home.is_some_and(|home| home != prospect.rank.id) { self.away_work } else { Work::ZERO };
        let link_wait = match context.part {
            Part::Whole => Millis::ZERO,
            Part::Prefill => rank.link_is_free.ms_since(now + room.queue + work.at(slowness)),
            Part::Decode => rank.link_is_free.ms_since(now),
        };
        let queue = queue + link_wait * QUEUE_FACTOR;
        let (own, repeated, evicted) = match self.transfer {
            None => ((Term::Prefill, work.at(slowness) + stall), repeated.at(pool_slowness), evicted.at(slowness)),
            Some((per_token, least)) => {
                // What a decoder evicts comes back by the cheaper of a transfer and a prefill.
                let transfer = per_token * (tokens - cached).0;
                let evicted = evicted.at(slowness).min(transfer * (self.eviction_factor * liveness));
                ((Term::Transfer, transfer), per_token * (tokens - cached - least).0, evicted)
            }
        };
        let displacement = self.residence.map(|it| it.displacement(context, prospect)).unwrap_or_default();
        let costs = [
            (Term::Queue, queue),
            own,
            (Term::Repeat, repeated * REPEAT_FACTOR),
            (Term::Eviction, evicted),
            (Term::Displacement, displacement.cost),
            (Term::Decode, decode),
            (Term::Saturation, wait_for_room),
            (Term::Speed, own_time(context, speed) * SPEED_SHARE),
            (Term::Crowding, crowding),
            (Term::Surplus, duration * (SURPLUS_FACTOR * surplus)),
            (Term::Imbalance, imbalance),
            (
                Term::Failures,
                self.loss * prospect.server.health.risk(&context.fleet.estimates(prospect.server.endpoint.role).peers),
            ),
            (Term::Adapter, adapter.at(slowness)),
            (Term::SlowStart, (queue + stall + decode) * (COLD_FACTOR * prospect.server.coldness(now))),
            (Term::Rendezvous, (self.least_work * (draw * NEAR_EQUAL) + away).at(pool_slowness)),
        ];
        Assessment { costs, obstacle: room.obstacle, defers: displacement.defers }
    }
}

/// 0 if the request's adapter is loaded, 1 if there is a slot for it, and 2 if there is none.
fn adapter_loads(context: &Context, rank: &Rank) -> f64 {
    let adapters = rank.gauges.page(context.now).and_then(|scrape| scrape.adapters.as_ref());
    match (&context.request.model, adapters) {
        (None, _) => 0.0,
        (Some(model), Some(adapters)) if adapters.active.contains(model) => 0.0,
        (_, Some(adapters)) if adapters.active.len() >= adapters.slots as usize => 2.0,
        _ => 1.0,
    }
}
