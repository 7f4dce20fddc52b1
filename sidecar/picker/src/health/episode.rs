//! A server's failures, set against those of its peers over the same time.
//!
//! A status alone does not say whose fault it is: a broken pod may answer 404, and a sound one 500. But bad requests
//! fail on every server alike, so what one server fails beyond the others is its own doing.
//!
//! That holds only for requests that any server might have got. A client whose prompts are cached on one server
//! takes its bad key or its impatience there alone. Such doubtful failures send requests elsewhere, and count towards an
//! ejection only once that has shown that they do not follow the client.

use std::ops::Sub;

use derive_more::{AddAssign, Mul};

/// Past so many of the server's requests, the older half is forgotten.
const MEMORY: f64 = 32.0;
/// The log odds against a server's being at fault, before any evidence.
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
/// So many rounds of requests must have been sent elsewhere, and none have failed, for doubtful failures to count.
const TRIAL_ROUNDS: f64 = 32.0;
/// Below this excess an episode is over.
const NEGLIGIBLE: f64 = 0.03;

/// The servers that are there for the same requests, as a whole.
#[derive(Debug, Default)]
pub(crate) struct Peers {
    pub(super) outcomes: Outcomes,
    /// A clock that runs with the traffic: it gains 1 when there has been a pick for each of the `ranks`.
    pub rounds: f64,
    pub ranks: usize,
}

/// Counts of requests. They may be fractions, where old ones count for less.
#[derive(Clone, Copy, Debug, Default, AddAssign, Mul)]
pub(super) struct Outcomes {
    pub served: f64,
    pub failed: f64,
}

impl Outcomes {
    pub const SERVED: Self = Self { served: 1.0, failed: 0.0 };
    pub const FAILED: Self = Self { served: 0.0, failed: 1.0 };

    pub fn total(self) -> f64 {
        self.served + self.failed
    }
}

/// No count falls below zero.
impl Sub for Outcomes {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        Self { served: (self.served - other.served).max(0.0), failed: (self.failed - other.failed).max(0.0) }
    }
}

/// Begins with a failure.
#[derive(Clone, Copy, Debug)]
pub(super) struct Episode {
    pub own: Outcomes,
    /// How many of those failures may be one client's own.
    pub doubtful: f64,
    first_round: f64,
    pool_before: Outcomes,
    /// The share of requests that the peers had failed by the server's last outcome. If they recover first, that is
    /// nothing against it.
    usual_then: f64,
    /// The same before the episode, since the few requests within it may all go well by chance.
    usual_before: f64,
}

#[derive(Clone, Copy, Debug, Default)]
struct Judgement {
    /// The share of the requests that peers serve which the server fails.
    excess: f64,
    /// The log of how much likelier the outcomes are if it is worse than its peers than if it is like them.
    evidence: f64,
}

impl Episode {
    /// `pool` is always the count of all the pool's requests so far. `own` is the server's part of that.
    pub fn new(pool: Outcomes, own: Outcomes, first_round: f64) -> Self {
        let peers = pool - own;
        let usual_before = peers.failed / (peers.total() + PAST_WEIGHT);
        Self { own: Outcomes::default(), doubtful: 0.0, first_round, pool_before: pool, usual_then: 0.0, usual_before }
    }

    /// `pool` includes the outcome already.
    pub fn add(&mut self, outcome: Outcomes, pool: Outcomes) {
        self.own += outcome;
        if self.own.total() > MEMORY {
            self.own = self.own * 0.5;
            self.pool_before = pool - (pool - self.pool_before) * 0.5;
            self.doubtful *= 0.5;
        }
        let peers = self.peers(pool);
        self.usual_then = peers.failed / (peers.total() + UNFINISHED);
    }

    pub fn take_back(&mut self, outcomes: Outcomes) {
        self.own = self.own - outcomes;
        self.doubtful = self.doubtful.min(self.own.failed);
    }

    pub fn is_over(&self, pool: Outcomes) -> bool {
        self.judge(self.own, pool).excess < NEGLIGIBLE
    }

    pub fn is_outlier(&self, pool: Outcomes, round: f64) -> bool {
        let peers = self.peers(pool);
        let is_confirmed = round - self.first_round >= TRIAL_ROUNDS && self.own.served + peers.failed < 1.0;
        let own = if is_confirmed { self.own } else { self.own - Outcomes::FAILED * self.doubtful };
        let Judgement { excess, evidence } = self.judge(own, pool);
        own.failed >= OUTLIER_FAILURES && peers.served > 0.0 && excess > OUTLIER_EXCESS && evidence >= OUTLIER_EVIDENCE
    }

    /// The chance that the server fails a request which a peer would serve.
    pub fn risk(&self, pool: Outcomes) -> f64 {
        let Judgement { excess, evidence } = self.judge(self.own, pool);
        excess / (1.0 + (PRESUMPTION - evidence).exp())
    }

    fn peers(&self, pool: Outcomes) -> Outcomes {
        pool - self.pool_before - self.own
    }

    fn judge(&self, own: Outcomes, pool: Outcomes) -> Judgement {
        let Outcomes { served, failed } = own;
        let peers = self.peers(pool);
        let rate = failed / own.total().max(1.0);
        let usual = (peers.failed + 0.5) / (peers.total() + 1.0);
        let with_past = (peers.failed + self.usual_before * PAST_WEIGHT) / (peers.total() + PAST_WEIGHT);
        let usual = usual.max(self.usual_then).max(with_past);
        if rate <= usual {
            return Judgement::default();
        }
        let of_successes = if served > 0.0 { served * ((1.0 - rate) / (1.0 - usual)).ln() } else { 0.0 };
        Judgement { excess: (rate - usual) / (1.0 - usual), evidence: failed * (rate / usual).ln() + of_successes }
    }
}
