//! What the default rule needs to know of the candidates as a whole, to judge one of them against the others.

use super::{
    context::{Context, Prospect},
    room::{self, PeerLimits},
};
use crate::{
    base::{Millis, Tokens},
    capacity::ExternalLoad,
    latency::{Speed, engine},
    server::Rank,
};

/// For how many decoding steps a request is slowed by those on its rank, and slows them. They are partly done.
const STEPS_SUFFERED: f64 = 90.0;
const STEPS_CAUSED: f64 = 30.0;
/// Loads differ this many times by chance. Only more is an imbalance.
const LOPSIDED: f64 = 1.5;
/// A rank may hold this many times the requests of its peers, and so many standard deviations more.
const BOUNDED_LOAD: f64 = 1.25;
const CHANCE: f64 = 2.0;
/// Other requests' prefills stall each step, so a slow prefill slows decoding too, by up to this many times.
const MAX_STALL: f64 = 2.0;

#[derive(Clone, Copy, Debug)]
pub(super) struct Survey {
    /// The mean external load. It stands in for the metrics of a rank that has none.
    pub typical: ExternalLoad,
    /// The mean share of requests that others sent.
    pub others_share: f64,
    pub limits: PeerLimits,
    /// The requests on all candidates, and their engines.
    requests: f64,
    engines: f64,
    /// What a turn costs on the rank where it costs least, now and lately.
    best_turn: Millis,
}

impl Survey {
    pub fn new(context: &Context, prospects: &[Prospect]) -> Self {
        let estimates = context.estimates;
        let now = context.now;
        let mut sum = ExternalLoad::default();
        let mut shares = 0.0;
        let mut count = 0.0_f64;
        let mut limits = Some(0.0);
        let mut proven = 0.0;
        let mut best_turn = Millis(f64::INFINITY);
        let mut slots = None;
        let mut requests = 0.0;
        let mut engines = 0.0;
        for prospect @ Prospect { rank, .. } in prospects {
            requests += f64::from(rank.load.requests);
            engines += rank.engines();
            if !prospect.server.health.is_in_doubt() {
                let speed = rank.speed(estimates);
                let [current, average] = load_costs(context, rank, speed);
                best_turn = best_turn.min(own_time(context, speed) + current.max(average));
            }
            if limits.is_some() && !room::is_unproven(prospect, now) {
                let slots = &rank.gauges.slots;
                limits = limits.zip(slots.current).map(|(sum, limit)| sum + f64::from(limit) + f64::from(slots.spare));
                proven += 1.0;
            }
            let Some(external) = rank.external_load(estimates, now) else { continue };
            slots = slots.max(rank.gauges.slots.confirmed());
            if external.requests > 0.0 {
                sum.requests += external.requests;
                shares += external.requests / (external.requests + f64::from(rank.load.requests));
            }
            sum.kv_tokens += external.kv_tokens.max(Tokens::ZERO);
            count += 1.0;
        }
        let count = count.max(1.0);
        Self {
            typical: ExternalLoad { requests: sum.requests / count, kv_tokens: sum.kv_tokens * count.recip() },
            others_share: shares / count,
            limits: PeerLimits { requests: limits.filter(|_| proven > 0.0).map(|sum| sum / proven), slots },
            requests: requests + sum.requests / count * prospects.len() as f64,
            engines,
            best_turn,
        }
    }

    /// How far a rank with so many `requests` and `engines` is beyond its bound, as a multiple of its peers' requests.
    /// No model has a say in this.
    #[inline]
    pub fn surplus(&self, requests: f64, engines: f64) -> f64 {
        if engines >= self.engines {
            return 0.0;
        }
        let fair = (self.requests - requests).max(0.0) / (self.engines - engines) * engines;
        (requests - fair * BOUNDED_LOAD - CHANCE * (fair.sqrt() + 1.0)).max(0.0) / (fair + 1.0)
    }

    /// What each turn would gain by a move from this rank to the best one, if the difference lasts.
    #[inline]
    pub fn imbalance(&self, context: &Context, rank: &Rank, speed: Speed) -> Millis {
        let [current, average] = load_costs(context, rank, speed);
        (own_time(context, speed) + current.min(average) * LOPSIDED.recip() - self.best_turn).max(Millis::ZERO)
    }
}

/// The fixed delay and the decoding of the response, on an idle rank.
#[inline]
pub(super) fn own_time(context: &Context, speed: Speed) -> Millis {
    speed.delay + (engine::step(context.size.tokens) * context.size.output.0).at(speed.decode)
}

/// How the request and so many `requests`, with so many `tokens` of context, slow each other's decoding.
#[inline]
pub(super) fn congestion(context: &Context, rank: &Rank, speed: Speed, requests: f64, tokens: Tokens) -> Millis {
    let suffered = engine::step_share(tokens, requests) * STEPS_SUFFERED;
    let caused = engine::step_share(context.size.tokens, 1.0) * STEPS_CAUSED * requests;
    (suffered + caused).at(speed.prefill.clamp(speed.decode, speed.decode * MAX_STALL) / rank.engines())
}

/// What the tracked requests cost another one: as they are now, and on average.
#[inline]
fn load_costs(context: &Context, rank: &Rank, speed: Speed) -> [Millis; 2] {
    let estimates = context.estimates;
    let load = &rank.load;
    let average = rank.average_load(estimates, context.now);
    let crowding = rank.crowding(estimates);
    [(f64::from(load.requests), load.context.0 as f64), (average.requests, average.context_bytes)].map(
        |(requests, bytes)| {
            let tokens = Tokens(bytes * estimates.reuse.tokens_per_byte.get());
            congestion(context, rank, speed, requests, tokens) + crowding * requests
        },
    )
}
