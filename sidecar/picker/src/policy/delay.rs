//! The default rule: the least total delay, suffered and caused. See docs/reference/routing.md.
//!
//! Each term is a predicted time with a weight, so a cost is in milliseconds and yet is no prediction.

use super::{
    admission::Outlook,
    context::{Context, Prospect, mix, share_of},
    eviction::Eviction,
    mechanism::Mechanism,
    room::Room,
    survey::Survey,
    term::Term,
};
use crate::{
    base::{Bytes, Millis, Part, RankId, Tokens, WaitReason},
    latency::Work,
    server::Rank,
};

/// A wait for the first token is felt more than the same time spread over a response.
const QUEUE_FACTOR: f64 = 2.0;
/// A late first token may be chance, so the next request is expected to be late by only this share of it.
const LATENESS_SHARE: f64 = 0.5;
/// A prefill stalls every response on its rank. Charging all of that would crowd long prompts onto few ranks.
const STALL_SHARE: f64 = 0.3;
/// Prefill that another rank's cache would have saved is taken from the whole pool. It counts so many times for this
/// request and for each that a usual engine has, up to a limit.
const REPEAT_FACTOR: f64 = 2.0;
const MAX_REPEAT_FACTOR: f64 = 30.0;
/// What the other terms believe may be wrong, and then they crowd one rank. Each multiple of its peers' requests
/// that it holds beyond a bound therefore costs so many whole requests.
const SURPLUS_FACTOR: f64 = 3.0;
/// A failure costs so many whole requests, each with a prefill from nothing.
const LOSS_FACTOR: f64 = 3.0;
/// While lower priorities wait, they take whatever room a request leaves, so its choice hardly changes who shares a
/// rank with whom. It goes for the earliest first token, and the requests in flight count only this much.
const OUTRANKING_SHARE: f64 = 0.1;
/// The most context that a request of another sender is taken to have, unless this one has more.
const OTHERS_CONTEXT: Tokens = Tokens(100_000.0);
/// Loading an adapter is taken to last as long as a prefill of this size.
const ADAPTER_LOAD: Tokens = Tokens(8000.0);
/// Ranks within this share of a request's prefill are equal, and a hash decides between them.
const NEAR_EQUAL: f64 = 0.02;
/// A prompt that is new here may have come through a replica that shares nothing with this one, which will have sent it
/// where the hash says. This is the pull of that rank if all traffic is others' and every prompt is a repeat. A
/// hash is blind to load, so the pull falls steeply with both shares.
const HOME_FACTOR: f64 = 3000.0;

pub(crate) type Costs = [(Term, Millis); 9];

/// The rule, with what it needs to know of the request and of the candidates as a whole.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Delay {
    /// The longest match on any rank, and the prefill there.
    longest: Tokens,
    least: Millis,
    /// The longest match that requests in flight are using. The more of them do, the sooner a copy of it is repaid, and
    /// so the smaller the share of its repetition that counts.
    hot: Tokens,
    hot_share: f64,
    repeat_factor: f64,
    survey: Survey,
    eviction: Eviction,
    /// What a failure costs.
    loss: Millis,
    /// The first block that is new here: the same for every turn of a conversation, on every replica that lacks it.
    key: u64,
    /// The rank that the key favours most, and what it costs to go elsewhere.
    home: Option<RankId>,
    away: Millis,
    /// The time for each token, if a prefiller sends the cache.
    transfer: Option<Millis>,
}

pub(crate) struct Assessment {
    pub costs: Costs,
    pub obstacle: Option<WaitReason>,
    pub outlook: Outlook,
    /// See [`Displacement::defers`](super::residence::Displacement::defers).
    pub defers: bool,
}

impl Delay {
    pub fn new(context: &Context, prospects: &[Prospect]) -> Self {
        let estimates = context.estimates;
        let timing = &estimates.fit.timing;
        let longest = prospects.iter().map(|prospect| prospect.overlap.cached).max().unwrap_or_default();
        let least = timing.prefill(context.size.tokens, context.tokens(longest));
        let overlaps = || prospects.iter().map(|prospect| prospect.overlap);
        let hot = overlaps().map(|overlap| overlap.pinned).max().unwrap_or_default();
        let users: u32 = overlaps().filter(|overlap| overlap.pinned == hot).map(|overlap| overlap.pins).sum();
        let blocks = context.request.prompt.blocks();
        let first_new = blocks.get(blocks.partition_point(|block| Bytes::from(block.end) <= longest));
        let key = first_new.map_or(context.salt, |block| block.hash);
        let hit_ratio = estimates.reuse.hit_ratio.known().unwrap_or(0.0);
        let survey = Survey::new(context, prospects);
        let maybe_elsewhere = survey.others_share > 0.0 && longest < Bytes(context.size.bytes.0 / 4);
        let home =
            || prospects.iter().min_by_key(|prospect| mix(key, prospect.rank.key)).map(|prospect| prospect.rank.id);
        Self {
            longest: context.tokens(longest),
            hot: context.tokens(hot),
            hot_share: f64::from(users.max(1)).powi(-2),
            repeat_factor: (REPEAT_FACTOR * (1.0 + survey.requests_per_engine())).min(MAX_REPEAT_FACTOR),
            least,
            survey,
            eviction: Eviction::new(context, prospects, survey.others_share),
            loss: (Millis(estimates.duration.get()) + timing.prefill(context.size.tokens, Tokens::ZERO)) * LOSS_FACTOR,
            key,
            home: maybe_elsewhere.then(home).flatten(),
            away: least * (HOME_FACTOR * survey.others_share.powi(2) * hit_ratio.powi(4)),
            transfer: (context.part == Part::Decode).then(|| estimates.transfer.per_token(context.now)),
        }
    }

    #[inline(always)]
    pub fn assess(&self, context: &Context, prospect @ Prospect { server, rank, .. }: &Prospect) -> Assessment {
        let Context { estimates, now, size, .. } = *context;
        let timing = rank.timing(estimates);
        let cached = context.tokens(prospect.overlap.cached);
        let prefill = timing.prefill(size.tokens, cached);
        let external = rank.external_load(estimates, now).unwrap_or(self.survey.typical);
        let room = Room::new(context, prospect, prefill, external, self.survey.slots);
        let requests = f64::from(rank.load.requests) + external.requests;
        // Only requests slow decoding, so a KV gauge counts no further than they could account for.
        let accountable = size.total_tokens().max(OTHERS_CONTEXT) * external.requests;
        let others = estimates.tokens(rank.load.context) + external.kv_tokens.max(Tokens::ZERO).min(accountable);
        let sharing = match server.endpoint.role.decodes() {
            true if context.outranks => OUTRANKING_SHARE,
            decodes => f64::from(decodes),
        } / rank.engines();

        let link_wait = match context.part {
            Part::Whole => Millis::ZERO,
            Part::Prefill => rank.link_is_free.ms_since(now + room.queue + prefill),
            Part::Decode => rank.link_is_free.ms_since(now),
        };
        let outlook = Outlook::new(context, prospect, prefill, room.queue + link_wait);
        let queue =
            (room.queue + outlook.pause + link_wait + rank.backlog.lateness(now) * LATENESS_SHARE) * QUEUE_FACTOR;
        let prompt = match self.transfer {
            None => {
                let stalled = STALL_SHARE * sharing * requests;
                (Term::Prefill, prefill * (1.0 + stalled) + self.repeated(context, cached) * self.repeat_factor)
            }
            Some(per_token) => {
                (Term::Transfer, per_token * (size.tokens - cached + (self.longest - cached) * self.repeat_factor).0)
            }
        };
        let step = timing.step(1.0 + requests * sharing, size.tokens + others * sharing);
        let decode = timing.of(Work::intake(size.tokens)) + step * size.output.0;
        let eviction = self.eviction.of(context, prospect, self.transfer);
        let surplus = if context.outranks { 0.0 } else { self.survey.surplus(requests, rank.engines()) };
        let risk = server.health.risk(&context.fleet.estimates(server.endpoint.role).peers);
        let adapter = if context.is_adapter { adapter_wait(context, rank) } else { Millis::ZERO };
        let draw = share_of(mix(self.key, rank.key));
        let away = if self.home.is_some_and(|home| home != rank.id) { self.away } else { Millis::ZERO };

        let mut costs = [
            (Term::Queue, queue),
            prompt,
            (Term::Decode, decode),
            (Term::Saturation, room.wait),
            (Term::Eviction, eviction.cost),
            (Term::Surplus, Millis(estimates.duration.get()) * (SURPLUS_FACTOR * surplus)),
            (Term::Failures, self.loss * risk),
            (Term::Adapter, adapter),
            (Term::Rendezvous, self.least * (draw * NEAR_EQUAL) + away),
        ];
        if let Some(Mechanism::Term(left_out)) = context.without {
            costs.iter_mut().filter(|(term, _)| *term == left_out).for_each(|(_, cost)| *cost = Millis::ZERO);
        }
        Assessment { costs, obstacle: room.obstacle, outlook, defers: eviction.defers }
    }

    /// Whether the request is drawn to a rank on which all replicas agree.
    pub fn has_home(&self) -> bool {
        self.home.is_some() && self.away > self.least * NEAR_EQUAL
    }

    /// The prefill that a rank with so much `cached` would do and the one with the longest match would not.
    #[inline]
    fn repeated(&self, context: &Context, cached: Tokens) -> Millis {
        let after = |cached| context.estimates.fit.timing.prefill(context.size.tokens, cached);
        let beyond_hot = after(cached.max(self.hot));
        beyond_hot - self.least + (after(cached) - beyond_hot) * self.hot_share
    }
}

/// Nothing if the request's adapter is loaded, one load if there is a slot for it, and two if there is none.
fn adapter_wait(context: &Context, rank: &Rank) -> Millis {
    let adapters = rank.gauges.page(context.now).and_then(|scrape| scrape.adapters.as_ref());
    let loads = match (&context.request.model, adapters) {
        (None, _) => 0.0,
        (Some(model), Some(adapters)) if adapters.active.contains(model) => 0.0,
        (_, Some(adapters)) if adapters.active.len() >= adapters.slots as usize => 2.0,
        _ => 1.0,
    };
    rank.timing(context.estimates).prefill(ADAPTER_LOAD, Tokens::ZERO) * loads
}
