//! One look at the pool on behalf of one request. It changes nothing.

use std::cmp::Ordering;

use crate::{
    Candidate, Policy, WaitReason,
    endpoint::Match,
    in_flight::Kind,
    policy::{
        Prospect, ScoringContext,
        baselines::Baseline,
        delay::{Assessment, Delay},
        mix,
        pairing::Offer,
        room::Obstacle,
    },
};

/// Endpoints are ranked by tier first, and by cost only within a tier.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Tier {
    Probe,
    Usual,
    LastResort,
}

/// What the policy makes of one endpoint.
#[derive(Clone, Copy, Debug)]
struct Score {
    prospect: Prospect,
    obstacle: Obstacle,
    defers: bool,
    tier: Tier,
    cost: f64,
    /// A random number, which breaks ties.
    lot: u64,
}

impl Score {
    fn order(&self, other: &Self) -> Ordering {
        self.tier.cmp(&other.tier).then(self.cost.total_cmp(&other.cost)).then(self.lot.cmp(&other.lot))
    }
}

#[derive(Clone, Copy, Debug)]
#[expect(clippy::large_enum_variant, reason = "a look at the pool must not allocate")]
enum Rule {
    Delay(Delay),
    Baseline(Baseline),
}

impl Rule {
    #[inline]
    fn score(&self, context: &ScoringContext, prospect: &Prospect) -> Score {
        let (cost, obstacle, defers) = match self {
            Self::Delay(delay) => {
                let Assessment { costs, obstacle, defers } = delay.assess(context, prospect);
                (costs.into_iter().map(|(_, cost)| cost.0).sum(), obstacle, defers)
            }
            Self::Baseline(baseline) => (baseline.costs(context, prospect).iter().sum(), Obstacle::None, false),
        };
        let endpoint = context.endpoint(prospect);
        let obstacle = if context.kind == Kind::Inference { obstacle } else { Obstacle::None };
        let tier = if endpoint.wants_probe(context.pool.estimates(endpoint.family()), context.now)
            && context.may_probe()
            && obstacle == Obstacle::None
        {
            Tier::Probe
        } else if endpoint.health().is_ejected() || (obstacle == Obstacle::Saturated && !context.patient) {
            Tier::LastResort
        } else {
            Tier::Usual
        };
        Score { prospect: *prospect, obstacle, defers, tier, cost, lot: mix(context.salt, endpoint.key()) }
    }

    fn terms(&self, context: &ScoringContext, prospect: &Prospect) -> Vec<(crate::Term, f64)> {
        match self {
            Self::Delay(delay) => delay.assess(context, prospect).costs.map(|(term, cost)| (term, cost.0)).into(),
            Self::Baseline(baseline) => {
                baseline.terms().iter().copied().zip(baseline.costs(context, prospect)).collect()
            }
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Choice {
    NoEndpoints,
    /// Every endpoint that could serve the request sleeps.
    Asleep,
    Go(Prospect),
    Wait(Prospect, WaitReason),
    /// No endpoint has room for the request's conversation. This is the best of them.
    Defer(Prospect),
}

impl Choice {
    pub fn prospect(self) -> Option<Prospect> {
        match self {
            Self::Go(prospect) | Self::Wait(prospect, _) | Self::Defer(prospect) => Some(prospect),
            Self::NoEndpoints | Self::Asleep => None,
        }
    }
}

/// A ranking for a whole request, and one for each part.
#[derive(Debug, Default)]
pub(crate) struct Rankings {
    pub whole: Ranking,
    pub prefill: Ranking,
    pub decode: Ranking,
}

/// The scores for the last context. Its buffers are reused, so that a look allocates nothing.
#[derive(Debug, Default)]
pub(crate) struct Ranking {
    eligible: Vec<usize>,
    prospects: Vec<Prospect>,
    /// [`Match::known`], by position.
    known: Vec<(usize, (u32, u32))>,
    scores: Vec<Score>,
    rule: Option<Rule>,
}

impl Ranking {
    pub fn choose(&mut self, policy: Policy, context: &ScoringContext) -> Choice {
        let search = context.pool.search(&context.request.prompt);
        context.pool.eligible(context.wanted(), context.now, &mut self.eligible);
        self.known.clear();
        self.prospects.clear();
        for &position in &self.eligible {
            let Match { overlap, known, .. } = search.on(position);
            self.known.extend(known.map(|known| (position, known)));
            self.prospects.push(Prospect { position, overlap });
        }
        let rule = Baseline::new(policy, context, &self.prospects)
            .map_or_else(|| Rule::Delay(Delay::new(context, &self.prospects)), Rule::Baseline);
        self.scores.clear();
        self.scores.extend(self.prospects.iter().map(|prospect| rule.score(context, prospect)));
        self.rule = Some(rule);
        match self.scores.iter().min_by(|a, b| a.order(b)) {
            None => Choice::NoEndpoints,
            Some(best) if context.endpoint(&best.prospect).health().is_asleep() && context.kind != Kind::Auxiliary => {
                Choice::Asleep
            }
            Some(best)
                if best.tier == Tier::Usual && self.scores.iter().all(|it| it.defers || it.tier > Tier::Usual) =>
            {
                Choice::Defer(best.prospect)
            }
            Some(best) => match best.obstacle {
                Obstacle::Saturated => Choice::Wait(best.prospect, WaitReason::Capacity),
                Obstacle::Busy if context.patient => Choice::Wait(best.prospect, WaitReason::Prefills),
                Obstacle::Busy | Obstacle::None => Choice::Go(best.prospect),
            },
        }
    }

    /// Whether some endpoint has less of the prompt cached than this one.
    pub fn has_colder_than(&self, best: &Prospect) -> bool {
        self.prospects.iter().any(|prospect| prospect.overlap.cached < best.overlap.cached)
    }

    pub fn offer<'a>(&self, context: &'a ScoringContext<'a>, prospect: Prospect) -> Offer<'a> {
        let costs = match &self.rule {
            Some(Rule::Delay(delay)) => delay.assess(context, &prospect).costs.into(),
            _ => Vec::new(),
        };
        Offer { context, prospect, costs }
    }

    /// The best `count` servers, with their reasons. A retry keeps the rank of the first, so the others have that rank too.
    pub fn candidates(&mut self, context: &ScoringContext, count: usize) -> Vec<Candidate> {
        let endpoint = |score: &Score| context.endpoint(&score.prospect);
        if self.scores.iter().any(|score| endpoint(score).ranks() > 1) {
            let rank = self.scores.iter().min_by(|a, b| a.order(b)).map(|best| endpoint(best).rank());
            self.scores.retain(|score| Some(endpoint(score).rank()) == rank);
        }
        if self.scores.len() > count {
            self.scores.select_nth_unstable_by(count, Score::order);
            self.scores.truncate(count);
        }
        self.scores.sort_unstable_by(Score::order);
        let Some(rule) = &self.rule else { return Vec::new() };
        let candidate = |Score { prospect, cost, .. }: &Score| Candidate {
            name: context.endpoint(prospect).identity().name.clone(),
            address: context.endpoint(prospect).address(),
            cached_tokens: self.tokens(context, prospect).0,
            cost: *cost,
            terms: rule.terms(context, prospect),
        };
        self.scores.iter().map(candidate).collect()
    }

    /// The prompt's tokens that an endpoint has cached, and all of them. Events may have shown the engine's own counts.
    pub fn tokens(&self, context: &ScoringContext, prospect: &Prospect) -> (u32, u32) {
        let known = self
            .known
            .binary_search_by_key(&prospect.position, |&(position, _)| position)
            .ok()
            .map(|at| self.known[at].1);
        Match { overlap: prospect.overlap, known, ..Match::default() }.tokens(context.size.bytes, context.estimates)
    }
}
