//! One look at the pool on behalf of one request. It changes nothing.

use std::cmp::Ordering;

use crate::{
    Candidate, Policy, Request,
    clock::Moment,
    demand::Size,
    index::Overlap,
    pod::Pod,
    policy::{
        delay::{self, Delay},
        peers::Peer,
        room::Obstacle,
    },
    pool::Pool,
};

#[derive(Debug)]
pub(crate) struct Question<'a> {
    pub pool: &'a Pool,
    pub request: &'a Request,
    pub size: Size,
    pub now: Moment,
    pub waited_ms: f64,
    /// Whether it may still wait for the best pod, rather than take the best that has room.
    pub patient: bool,
    /// Whether a higher priority has been seen lately.
    pub outranked: bool,
    /// Whether a lower priority is waiting.
    pub outranks: bool,
    /// How many requests have been routed, and a random number that changes with it.
    pub turn: u64,
    pub salt: u64,
}

impl Question<'_> {
    pub fn pod(&self, offer: &Offer) -> &Pod {
        &self.pool.members()[offer.pod]
    }

    pub fn tokens(&self, bytes: u32) -> f64 {
        f64::from(bytes) * self.pool.norms.tokens_per_byte.get()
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

/// What one pod can do for the request.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Offer {
    /// The pod's position in the pool.
    pub pod: usize,
    pub overlap: Overlap,
    obstacle: Obstacle,
    tier: Tier,
    cost: f64,
    lot: u64,
}

impl Offer {
    fn order(&self, other: &Self) -> Ordering {
        self.tier.cmp(&other.tier).then(self.cost.total_cmp(&other.cost)).then(self.lot.cmp(&other.lot))
    }
}

#[derive(Clone, Copy, Debug)]
enum Rule {
    Delay(Delay),
    Peer(Peer),
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Choice {
    NoEndpoints,
    Go,
    Wait(Offer),
}

/// The offers for the last question. Its buffers are reused, so that a look allocates nothing.
#[derive(Debug, Default)]
pub(crate) struct Ranking {
    eligible: Vec<usize>,
    offers: Vec<Offer>,
    rule: Option<Rule>,
}

impl Ranking {
    pub fn choose(&mut self, policy: Policy, question: &Question) -> Choice {
        let pods = question.pool.members();
        question.pool.eligible(question.request, question.now, &mut self.eligible);
        self.offers.clear();
        self.offers.extend(self.eligible.iter().map(|&pod| Offer {
            pod,
            overlap: pods[pod].index.overlap(&question.request.prompt),
            ..Offer::default()
        }));
        let rule = Peer::new(policy, question, &self.offers)
            .map_or_else(|| Rule::Delay(Delay::new(question, &self.offers)), Rule::Peer);
        for offer in &mut self.offers {
            (offer.cost, offer.obstacle) = match &rule {
                Rule::Delay(delay) => {
                    let (terms, obstacle) = delay.assess(question, offer);
                    (terms.iter().sum(), obstacle)
                }
                Rule::Peer(peer) => (peer.terms(question, offer).iter().sum(), Obstacle::None),
            };
            let pod = &pods[offer.pod];
            offer.lot = mix(question.salt, pod.key);
            if pod.health.wants_probe(question.now) && offer.obstacle == Obstacle::None {
                offer.tier = Tier::Probe;
            } else if pod.health.is_ejected() || (offer.obstacle == Obstacle::Saturated && !question.patient) {
                offer.tier = Tier::LastResort;
            }
        }
        self.rule = Some(rule);
        match self.offers.iter().min_by(|a, b| a.order(b)) {
            None => Choice::NoEndpoints,
            Some(best) => match best.obstacle {
                Obstacle::Saturated => Choice::Wait(*best),
                Obstacle::Busy if question.patient => Choice::Wait(*best),
                Obstacle::Busy | Obstacle::None => Choice::Go,
            },
        }
    }

    /// The best `count` offers, with their reasons.
    pub fn candidates(&mut self, question: &Question, count: usize) -> Vec<Candidate> {
        if self.offers.len() > count {
            self.offers.select_nth_unstable_by(count, Offer::order);
            self.offers.truncate(count);
        }
        self.offers.sort_unstable_by(Offer::order);
        let candidate = |offer: &Offer| Candidate {
            name: question.pod(offer).endpoint.name.clone(),
            address: question.pod(offer).endpoint.address,
            cached_tokens: question.tokens(offer.overlap.cached) as u32,
            cost: offer.cost,
            terms: match &self.rule {
                Some(Rule::Delay(delay)) => delay::NAMES.into_iter().zip(delay.assess(question, offer).0).collect(),
                Some(Rule::Peer(peer)) => peer.names().iter().copied().zip(peer.terms(question, offer)).collect(),
                None => Vec::new(),
            },
        };
        self.offers.iter().map(candidate).collect()
    }
}

/// Hashes two hashes. Replicas must agree on it, so it has no random state.
pub(crate) fn mix(a: u64, b: u64) -> u64 {
    let product = u128::from(a ^ b) * 0x9e37_79b9_7f4a_7c15;
    (product as u64 ^ (product >> 64) as u64).wrapping_mul(0xbf58_476d_1ce4_e5b9)
}
