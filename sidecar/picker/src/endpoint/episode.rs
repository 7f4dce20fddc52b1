//! An endpoint's failures, set against those of its peers over the same time.
//!
//! A status alone does not say whose fault it is: a broken pod may answer 404, and a sound one 500. But bad requests
//! fail on every endpoint alike, so what one endpoint fails beyond the others is its own doing.

use crate::estimates::Outcomes;

/// Past so many of the endpoint's requests, the older half is forgotten.
const MEMORY: f64 = 32.0;
/// The log odds against an endpoint's being at fault, before any evidence.
const PRESUMPTION: f64 = 4.0;
/// An outlier has failed so many requests, and this share of those that its peers would have served, with so much
/// evidence.
const OUTLIER_FAILURES: f64 = 3.0;
const OUTLIER_EXCESS: f64 = 0.5;
const OUTLIER_EVIDENCE: f64 = 7.0;
/// Failures end sooner than successes, so the peers are taken to have so many of those under way.
const UNFINISHED: f64 = 4.0;
/// All that the peers did before an episode counts as so many requests within it.
const PAST_WEIGHT: f64 = 16.0;
/// Below this excess an episode is over.
const NEGLIGIBLE: f64 = 0.03;

/// Begins with a failure.
#[derive(Clone, Copy, Debug)]
pub(super) struct Episode {
    own: Outcomes,
    pool_before: Outcomes,
    /// The share of requests that the peers had failed by the endpoint's last outcome. If they recover first, that is
    /// nothing against it.
    usual_then: f64,
    /// The same before the episode, since the few requests within it may all go well by chance.
    usual_before: f64,
}

#[derive(Clone, Copy, Debug, Default)]
struct Judgement {
    /// The share of the requests that peers serve which the endpoint fails.
    excess: f64,
    /// The log of how much likelier the outcomes are if it is worse than its peers than if it is like them.
    evidence: f64,
}

impl Episode {
    /// `pool` is always the count of all the pool's requests so far. `own` is the endpoint's part of that.
    pub fn new(pool: Outcomes, own: Outcomes) -> Self {
        let peers = pool - own;
        let usual_before = peers.failed / (peers.total() + PAST_WEIGHT);
        Self { own: Outcomes::default(), pool_before: pool, usual_then: 0.0, usual_before }
    }

    pub fn own(&self) -> Outcomes {
        self.own
    }

    /// `pool` includes the outcome already.
    pub fn add(&mut self, outcome: Outcomes, pool: Outcomes) {
        self.own += outcome;
        if self.own.total() > MEMORY {
            (self.own, self.pool_before) = (self.own * 0.5, pool - (pool - self.pool_before) * 0.5);
        }
        let peers = self.peers(pool);
        self.usual_then = peers.failed / (peers.total() + UNFINISHED);
    }

    pub fn take_back(&mut self, outcomes: Outcomes) {
        self.own = self.own - outcomes;
    }

    pub fn is_over(&self, pool: Outcomes) -> bool {
        self.judge(pool).excess < NEGLIGIBLE
    }

    pub fn is_outlier(&self, pool: Outcomes) -> bool {
        let Judgement { excess, evidence } = self.judge(pool);
        self.own.failed >= OUTLIER_FAILURES
            && self.peers(pool).served > 0.0
            && excess > OUTLIER_EXCESS
            && evidence >= OUTLIER_EVIDENCE
    }

    /// The chance that the endpoint fails a request which a peer would serve.
    pub fn risk(&self, pool: Outcomes) -> f64 {
        let Judgement { excess, evidence } = self.judge(pool);
        excess / (1.0 + (PRESUMPTION - evidence).exp())
    }

    fn peers(&self, pool: Outcomes) -> Outcomes {
        pool - self.pool_before - self.own
    }

    fn judge(&self, pool: Outcomes) -> Judgement {
        let (Outcomes { served, failed }, peers) = (self.own, self.peers(pool));
        let (rate, usual) = (failed / self.own.total().max(1.0), (peers.failed + 0.5) / (peers.total() + 1.0));
        let with_past = (peers.failed + self.usual_before * PAST_WEIGHT) / (peers.total() + PAST_WEIGHT);
        let usual = usual.max(self.usual_then).max(with_past);
        if rate <= usual {
            return Judgement::default();
        }
        let of_successes = if served > 0.0 { served * ((1.0 - rate) / (1.0 - usual)).ln() } else { 0.0 };
        Judgement { excess: (rate - usual) / (1.0 - usual), evidence: failed * (rate / usual).ln() + of_successes }
    }
}
