//! One look at the pool on behalf of one request. It changes nothing.

use std::cmp::Ordering;

use crate::{
    Candidate, Policy, Request,
    clock::Moment,
    demand::Size,
    endpoint::EndpointState,
    index::Overlap,
    policy::{
        baselines::Baseline,
        delay::{self, Delay},
        room::Obstacle,
    },
    pool::Pool,
};

#[derive(Debug)]
pub(crate) struct ScoringContext<'a> {
    pub pool: &'a Pool,
    pub request: &'a Request,
    pub size: Size,
    pub now: Moment,
    pub waited_ms: f64,
    /// Whether it may still wait for the best endpoint, rather than take the best that has room.
    pub patient: bool,
    /// Whether a higher priority has been seen lately.
    pub outranked: bool,
    /// Whether a lower priority is waiting.
    pub outranks: bool,
    /// How many requests have been routed, and a random number that changes with it.
    pub turn: u64,
    pub salt: u64,
}

impl ScoringContext<'_> {
    pub fn endpoint(&self, score: &Score) -> &EndpointState {
        &self.pool.members()[score.position]
    }

    pub fn tokens(&self, bytes: u32) -> f64 {
        f64::from(bytes) * self.pool.estimates.tokens_per_byte.get()
    }
}

/// Outweighs the cost.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
enum Tier {
    Probe,
    #[default]
    Usual,
    LastResort,
}

/// What one endpoint can do for the request.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Score {
    /// The endpoint's position in the pool.
    pub position: usize,
    pub overlap: Overlap,
    obstacle: Obstacle,
    tier: Tier,
    cost: f64,
    lot: u64,
}

impl Score {
    fn order(&self, other: &Self) -> Ordering {
        self.tier.cmp(&other.tier).then(self.cost.total_cmp(&other.cost)).then(self.lot.cmp(&other.lot))
    }
}

#[derive(Clone, Copy, Debug)]
enum Rule {
    Delay(Delay),
    Baseline(Baseline),
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Choice {
    NoEndpoints,
    Go,
    Wait(Score),
}

/// The scores for the last context. Its buffers are reused, so that a look allocates nothing.
#[derive(Debug, Default)]
pub(crate) struct Ranking {
    eligible: Vec<usize>,
    scores: Vec<Score>,
    rule: Option<Rule>,
}

impl Ranking {
    pub fn choose(&mut self, policy: Policy, context: &ScoringContext) -> Choice {
        let endpoints = context.pool.members();
        context.pool.eligible(context.request, context.now, &mut self.eligible);
        self.scores.clear();
        self.scores.extend(self.eligible.iter().map(|&position| Score {
            position,
            overlap: endpoints[position].index.overlap(&context.request.prompt),
            ..Score::default()
        }));
        let rule = Baseline::new(policy, context, &self.scores)
            .map_or_else(|| Rule::Delay(Delay::new(context, &self.scores)), Rule::Baseline);
        for score in &mut self.scores {
            (score.cost, score.obstacle) = match &rule {
                Rule::Delay(delay) => {
                    let (terms, obstacle) = delay.assess(context, score);
                    (terms.iter().sum(), obstacle)
                }
                Rule::Baseline(baseline) => (baseline.terms(context, score).iter().sum(), Obstacle::None),
            };
            let endpoint = &endpoints[score.position];
            score.lot = mix(context.salt, endpoint.key);
            if endpoint.health.wants_probe(context.now) && score.obstacle == Obstacle::None {
                score.tier = Tier::Probe;
            } else if endpoint.health.is_ejected() || (score.obstacle == Obstacle::Saturated && !context.patient) {
                score.tier = Tier::LastResort;
            }
        }
        self.rule = Some(rule);
        match self.scores.iter().min_by(|a, b| a.order(b)) {
            None => Choice::NoEndpoints,
            Some(best) => match best.obstacle {
                Obstacle::Saturated => Choice::Wait(*best),
                Obstacle::Busy if context.patient => Choice::Wait(*best),
                Obstacle::Busy | Obstacle::None => Choice::Go,
            },
        }
    }

    /// The best `count` scores, with their reasons.
    pub fn candidates(&mut self, context: &ScoringContext, count: usize) -> Vec<Candidate> {
        if self.scores.len() > count {
            self.scores.select_nth_unstable_by(count, Score::order);
            self.scores.truncate(count);
        }
        self.scores.sort_unstable_by(Score::order);
        let candidate = |score: &Score| Candidate {
            name: context.endpoint(score).identity.name.clone(),
            address: context.endpoint(score).identity.address,
            cached_tokens: context.tokens(score.overlap.cached) as u32,
            cost: score.cost,
            terms: match &self.rule {
                Some(Rule::Delay(delay)) => delay::NAMES.into_iter().zip(delay.assess(context, score).0).collect(),
                Some(Rule::Baseline(baseline)) => {
                    baseline.names().iter().copied().zip(baseline.terms(context, score)).collect()
                }
                None => Vec::new(),
            },
        };
        self.scores.iter().map(candidate).collect()
    }
}

/// Hashes two hashes. Replicas must agree on it, so it has no random state.
pub(crate) fn mix(a: u64, b: u64) -> u64 {
    let product = u128::from(a ^ b) * 0x9e37_79b9_7f4a_7c15;
    (product as u64 ^ (product >> 64) as u64).wrapping_mul(0xbf58_476d_1ce4_e5b9)
}
