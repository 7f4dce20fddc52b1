//! Choosing between one server for a whole request, and a prefiller with a decoder.

use std::cmp::Ordering;

use super::{context::Context, name::Policy, ranking::Ranking, term::Term};
use crate::{
    base::{Disaggregation, Handover, Millis, Part, RemotePrefill, Tokens},
    server::Kind,
};

/// Dynamo prefills on a decoder that lacks fewer tokens than this, and less than this share of the prompt.
const DYNAMO_LOCAL_TOKENS: Tokens = Tokens(2048.0);
const DYNAMO_LOCAL_SHARE: f64 = 0.7;

/// The ranking that decides the request, and that of its prefiller if it can go now and has one. The first is of
/// prefillers only if the request must wait for one.
pub(crate) fn choose(
    policy: Policy,
    mode: Option<Disaggregation>,
    context: Context<'_>,
) -> (Ranking<'_>, Option<Ranking<'_>>) {
    let whole = Ranking::new(policy, context);
    let Some(mode) = mode.filter(|mode| mode.covers(context.request.generation) && whole.best.is_some()) else {
        return (whole, None);
    };
    let [prefill, decode] = best_pair(policy, context);
    let is_pair_closed = prefill.is_closed() || decode.is_closed();
    let is_better =
        || if is_pair_closed == whole.is_closed() { pays(policy, &whole, &prefill, &decode) } else { !is_pair_closed };
    let is_worth = prefill.best.zip(decode.best).is_some_and(|(prefiller, decoder)| {
        let is_probe = context.is_probe(&prefiller);
        // If only the decoder calls the prefiller, a failure counts against both. Two suspects must be tried apart.
        let can_be_judged = mode.handover != Handover::Delegated
            || [prefiller, decoder].iter().any(|it| !it.server.health.is_in_doubt());
        (is_probe || !prefiller.server.health.is_ejected())
            && can_be_judged
            && !context.has_failed_on(prefiller.server)
            && context.kind == Kind::Inference
            && prefiller.server.id() != decoder.server.id()
            && (mode.remote_prefill == RemotePrefill::Always || is_probe || is_better())
    });
    match (prefill.wait, decode.wait) {
        _ if mode.handover != Handover::AtOnce && !is_worth => (whole, None),
        (None, None) => (decode, Some(prefill)),
        (Some(_), decoder) if decoder.is_none() || prefill.is_closed() => (prefill, None),
        _ => (decode, None),
    }
}

/// The rankings of prefillers and of decoders, within the revision that has the best pair.
fn best_pair(policy: Policy, context: Context<'_>) -> [Ranking<'_>; 2] {
    let within = |revision| {
        [Part::Prefill, Part::Decode].map(|part| Ranking::new(policy, Context { revision, ..context.for_part(part) }))
    };
    let merit = |[prefill, decode]: &[Ranking; 2]| match prefill.merit().zip(decode.merit()) {
        Some((prefill, decode)) => (prefill.0 || decode.0, prefill.1 + decode.1),
        // The request must wait for what is missing, or do without a prefiller.
        None => (true, if decode.best.is_some() { f64::MAX } else { f64::INFINITY }),
    };
    let pairs = context.fleet.revisions.iter().map(|revision| within(Some(revision)));
    pairs.min_by(|a, b| merit(a).partial_cmp(&merit(b)).unwrap_or(Ordering::Equal)).unwrap_or_else(|| within(None))
}

fn pays(policy: Policy, whole: &Ranking, prefill: &Ranking, decode: &Ranking) -> bool {
    let context = &whole.context;
    match (policy, [whole, prefill, decode].map(delay)) {
        (_, [Some(whole), Some(prefill), Some(decode)]) => {
            prefill + context.estimates.transfer.of(Tokens::ZERO, context.now) + decode < whole
        }
        (Policy::Dynamo, _) => whole.best.is_some_and(|best| {
            context.uncached(&best) >= DYNAMO_LOCAL_TOKENS.min(context.size.tokens * DYNAMO_LOCAL_SHARE)
        }),
        _ => true,
    }
}

/// The delay that a request would suffer and cause on its best rank. The terms that only steer among equals are left out.
fn delay(ranking @ Ranking { context, best, .. }: &Ranking) -> Option<Millis> {
    let (costs, best) = ranking.best_costs().zip(*best)?;
    let decodes = best.server.endpoint.role.decodes();
    let counts = |term: Term| match term {
        Term::Prefill | Term::Rendezvous => false,
        Term::Eviction => decodes,
        _ => true,
    };
    let others: Millis = costs.iter().filter(|(term, _)| counts(*term)).map(|&(_, cost)| cost).sum();
    // Every response on the rank stands still for the whole prefill.
    let stalled = f64::from(decodes) * f64::from(best.rank.load.requests) / best.rank.engines();
    let own = context.prefill(&best) * (1.0 + stalled);
    Some(if context.part == Part::Decode { others } else { others + own })
}
