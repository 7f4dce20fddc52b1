//! Whether a request is better off with a prefiller.

use super::{Policy, Prospect, ScoringContext, Term};
use crate::{
    engine,
    units::{Millis, Tokens},
};

/// Dynamo prefills on a decoder that lacks fewer tokens than this, and less than this share of the prompt.
const DYNAMO_LOCAL: (Tokens, f64) = (Tokens(2048.0), 0.7);

/// The best endpoint for one part of a request.
pub(crate) struct Offer<'a> {
    pub context: &'a ScoringContext<'a>,
    pub prospect: Prospect,
    /// Empty under any policy but the default.
    pub costs: Vec<(Term, Millis)>,
}

impl Offer<'_> {
    fn cost(&self, term: Term) -> Millis {
        self.costs.iter().find(|(own, _)| *own == term).map_or(Millis::ZERO, |&(_, cost)| cost)
    }

    /// The delay that the request would suffer and cause. The terms that only steer among equals are left out.
    fn delay(&self) -> Millis {
        let (context, endpoint) = (self.context, self.context.endpoint(&self.prospect));
        let counts = |term: Term| match term {
            Term::Prefill | Term::Repeat | Term::Rendezvous => false,
            Term::Eviction => endpoint.role().decodes(),
            _ => true,
        };
        let others: Millis = self.costs.iter().filter(|(term, _)| counts(*term)).map(|&(_, cost)| cost).sum();
        if self.cost(Term::Prefill) == Millis::ZERO {
            return others;
        }
        // Every response on the endpoint stands still for the whole prefill.
        let stalled = f64::from(endpoint.role().decodes()) * f64::from(endpoint.load().requests) / endpoint.engines();
        let work = engine::prefill(context.size.tokens, context.tokens(self.prospect.overlap.cached));
        others + work.at(endpoint.speed(context.estimates).prefill) * (1.0 + stalled)
    }
}

pub(crate) fn pays(policy: Policy, whole: &Offer, prefill: &Offer, decode: &Offer) -> bool {
    match policy {
        Policy::Usher => {
            let fixed = decode.context.estimates.transfer.of(Tokens::ZERO, decode.context.now);
            prefill.delay() + fixed + decode.delay() < whole.delay()
        }
        Policy::Dynamo => {
            let lacking = whole.context.uncached(&whole.prospect);
            lacking >= DYNAMO_LOCAL.0 || lacking >= whole.context.size.tokens * DYNAMO_LOCAL.1
        }
        _ => true,
    }
}
