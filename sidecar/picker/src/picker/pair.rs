//! Choosing between one endpoint for a whole request, and a prefiller with a decoder.

use super::Picker;
use crate::{
    Candidate, Generation, Handover, RemotePrefill,
    disaggregation::Part,
    in_flight::Kind,
    policy::{Prospect, ScoringContext, pairing},
    ranking::{Choice, Rankings},
};

pub(super) struct Plan {
    /// The part that the `choice` is for. That is the prefill only if the request cannot go for want of a prefiller.
    pub part: Part,
    pub choice: Choice,
    /// With its position.
    pub prefiller: Option<(usize, Candidate)>,
}

impl Picker {
    pub(super) fn plan(&self, rankings: &mut Rankings, context: &ScoringContext, generation: Generation) -> Plan {
        let policy = self.config.policy;
        let alone = |part, choice| Plan { part, choice, prefiller: None };
        let whole = rankings.whole.choose(policy, context);
        let Some((mode, local)) =
            self.config.disaggregation.filter(|mode| mode.covers(generation)).zip(whole.prospect())
        else {
            return alone(Part::Whole, whole);
        };

        let (for_prefill, for_decode) = (context.for_part(Part::Prefill), context.for_part(Part::Decode));
        let (prefill, decode) =
            (rankings.prefill.choose(policy, &for_prefill), rankings.decode.choose(policy, &for_decode));
        let is_worth = |(prefiller, decoder): (Prospect, Prospect)| {
            let (endpoint, pool) = (context.endpoint(&prefiller), context.pool);
            let is_probe = context.may_probe() && endpoint.wants_probe(pool.estimates(endpoint.family()), context.now);
            let has_failed = context.failed.iter().any(|&(id, _)| id == pool.server_of(endpoint.id()));
            let is_usable = (is_probe || !endpoint.health().is_ejected()) && !has_failed;
            let pays = || {
                let (whole, prefill) =
                    (rankings.whole.offer(context, local), rankings.prefill.offer(&for_prefill, prefiller));
                pairing::pays(policy, &whole, &prefill, &rankings.decode.offer(&for_decode, decoder))
            };
            is_usable
                && context.kind == Kind::Inference
                && endpoint.address() != context.endpoint(&decoder).address()
                && (mode.remote_prefill == RemotePrefill::Always || is_probe || pays())
        };
        if mode.handover != Handover::AtOnce && !prefill.prospect().zip(decode.prospect()).is_some_and(is_worth) {
            return alone(Part::Whole, whole);
        }
        match (prefill, decode) {
            (Choice::Go(prefiller), Choice::Go(_)) => {
                let candidate = rankings.prefill.candidates(&for_prefill, 1).pop();
                Plan { part: Part::Decode, choice: decode, prefiller: candidate.map(|it| (prefiller.position, it)) }
            }
            (_, Choice::Go(_)) => alone(Part::Prefill, prefill),
            _ => alone(Part::Decode, decode),
        }
    }
}
