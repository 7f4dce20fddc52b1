//! Keeps each rank's live conversations within its cache.
//!
//! With one too many, each that returns evicts the next to return, and all of them miss. It costs less to send the
//! newcomer elsewhere or, if every cache is that full, to make it wait for a conversation to go quiet.

use super::{
    context::{Context, Prospect},
    mechanism::Mechanism,
};
use crate::{
    base::{Millis, Tokens},
    latency::Work,
    server::Kind,
};

/// The rule holds only for traffic that is mostly the turns of live conversations.
const MIN_RETURNING: f64 = 0.5;
/// A cache that holds more conversations than this overflows by degrees, and the age of what it evicts says more.
const FEW_CONVERSATIONS: f64 = 24.0;
/// Conversations grow, so a cache that they only just fit will overflow with this chance.
const GROWTH_RISK: f64 = 0.5;
/// One miss leads to as many more as a conversation has turns. That is believed up to this.
const MAX_MISSES: f64 = 8.0;
/// A prompt that takes less than this share of a cache goes anywhere.
const NEGLIGIBLE_SHARE: f64 = 1.0 / 128.0;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Residence {
    /// The anchor of the request's own conversation, which does not stand in its way.
    own: Option<u64>,
    /// What the misses cost that a newcomer would set off, and the size of the conversations that suffer them.
    spiral: Millis,
    usual_size: Tokens,
    patience: Millis,
}

/// What a request would do to the conversations on one rank.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Displacement {
    pub cost: Millis,
    /// Whether it should rather wait, unless another rank has room.
    pub defers: bool,
}

impl Residence {
    /// None until the traffic has shown that conversations return.
    pub fn new(context: &Context, prospects: &[Prospect]) -> Option<Self> {
        let habits = &context.fleet.conversations.habits;
        let returning = habits.returning_share();
        let usual_size = context.tokens(habits.usual_size());
        let holds_few = |Prospect { rank, .. }: &Prospect| {
            let capacity = rank.cache.capacity_of_all_tiers().filter(|_| rank.keeps_prefixes());
            capacity.is_some_and(|capacity| capacity < usual_size * FEW_CONVERSATIONS)
        };
        // A conversation that pairs serve has its cache on two ranks, and a miss on one costs little.
        let applies = context.kind == Kind::Inference && !context.fleet.has_prefillers();
        let applies = applies && returning >= MIN_RETURNING && context.uses(Mechanism::Conversations);
        let miss = |tokens| context.estimates.fit.timing.prefill(tokens, Tokens::ZERO);
        // An engine that keeps no prefixes and does not say so takes as long over a hit, which passes for intake.
        let misses_cost = || miss(usual_size) > context.estimates.fit.timing.of(Work::intake(usual_size));
        if !(applies && prospects.iter().any(holds_few) && misses_cost()) {
            return None;
        }
        let spiral = miss(usual_size) * (returning / (1.0 - returning)).min(MAX_MISSES);
        Some(Self {
            own: context.fleet.conversations.find(context.request),
            spiral,
            usual_size,
            // A long prompt has the latest first token as it is, so it waits less.
            patience: (spiral - miss(context.size.tokens)).min(context.may_defer),
        })
    }

    #[inline]
    pub fn displacement(&self, context: &Context, prospect: &Prospect) -> Displacement {
        let Some(overflow) = self.overflow(context, prospect) else { return Displacement::default() };
        let displaced = overflow / self.usual_size;
        let defers = displaced > 0.0 && context.is_patient && context.waited < self.patience;
        let tightness = (1.0 + displaced).clamp(0.0, 1.0);
        let spirals = GROWTH_RISK * tightness * tightness + displaced.max(0.0) + f64::from(defers);
        Displacement { cost: self.spiral * spirals, defers }
    }

    /// By how much the live conversations would overflow the cache with this one, which is negative if they fit. None if
    /// the request takes up no new room to speak of.
    #[inline]
    fn overflow(&self, context: &Context, prospect: &Prospect) -> Option<Tokens> {
        let rank = prospect.rank;
        let estimates = context.estimates;
        let tokens = context.size.tokens;
        let cache = &rank.cache;
        let takes_room = |&all: &Tokens| !context.is_at_home(prospect) && tokens >= all * NEGLIGIBLE_SHARE;
        let capacity = cache.capacity_of_all_tiers().filter(takes_room)?;
        let idle = context.fleet.conversations.live_bytes(
            rank.id,
            cache.lost_at..context.now,
            context.request.priority,
            self.own,
        );
        let live = rank.in_flight_kv_tokens(estimates) + cache.tokens(idle, &estimates.reuse);
        Some(live + tokens - context.tokens(prospect.overlap.pinned) - capacity)
    }
}
