//! More traffic than the pods can take, and what would help.

use usher_picker::RefusalReason;

use super::{
    finding::Finding,
    scope::{Scope, is_late},
};
use crate::observe::telemetry::{Ending, Fate, Times, spoken};

/// usher also holds requests back for a better pod, but seldom for this long.
const LONG_WAIT_MS: u64 = 5000;
/// A remedy is worth naming if it saves this share of a request's time, and so many milliseconds.
pub const NOTABLE_SHARE: f64 = 0.15;
const NOTABLE_MS: f64 = 100.0;
/// A tenant with this share of a model's tokens crowds out the others.
const HOG_SHARE: f64 = 0.6;

fn is_shed(fate: Fate) -> bool {
    fate == Fate::GaveUp || matches!(fate, Fate::Refused(Some(reason)) if reason != RefusalReason::NoEndpoints)
}

pub fn find(scope: &Scope) -> Option<Finding> {
    let Scope { queue, suffix, .. } = scope;
    let (queue_stands, sheds) = (queue.longest_wait_ms >= LONG_WAIT_MS, scope.loses(is_shed));
    if scope.decoders() == 0 || !(queue_stands || sheds || scope.is_late()) {
        return None;
    }
    let finding = if queue_stands {
        let (requests, seconds) = (queue.requests, queue.longest_wait_ms / 1000);
        let problem = format!("The pool is full{suffix}: the queue holds {requests}, the oldest for {seconds} s.");
        Finding::warning("queue_stands", problem, &relief(scope))
    } else if 2 * scope.count(|fate| fate == Fate::TooSlow) > scope.count(is_late) {
        out_of_reach(scope)
    } else {
        Finding::warning("pool_full", format!("The pool is full{suffix}."), &relief(scope))
    };
    Some(finding.error_if(sheds))
}

fn out_of_reach(scope: &Scope) -> Finding {
    let slow = || scope.endings.iter().filter(|it| it.fate == Fate::TooSlow).filter_map(|it| it.times);
    let mean = slow().sum::<Times>() * (slow().count() as f64).recip();
    let [prefill, decode] = [mean.prefill_ms - mean.cache_miss_ms, mean.decode_ms - mean.crowding_ms].map(spoken);
    let problem = format!(
        "The targets{} are out of reach. Alone on a pod, a late request would take {prefill} to its first token and \
         {decode} for the rest.",
        scope.suffix
    );
    Finding::warning(
        "targets_out_of_reach",
        problem,
        "Loosen the objective's targets, or use faster GPUs. More pods will not help.",
    )
}

/// What would shorten these `times`.
pub fn advice(times: &Times) -> Vec<String> {
    let mut savings = [
        (
            times.contention_ms(),
            "Waiting for other requests, and decoding beside them, took",
            "More pods would save up to that.",
        ),
        (
            times.cache_size_ms(),
            "Waiting for room in a cache, and computing what had left it, took",
            "A larger cache would save that.",
        ),
        (
            times.unforeseen_ms,
            "Cache misses that usher did not foresee took",
            "KV events would show it what is cached.",
        ),
    ];
    savings.sort_by(|a, b| b.0.total_cmp(&a.0));
    let is_notable = |ms: f64| ms >= NOTABLE_MS.max(NOTABLE_SHARE * times.total_ms());
    let sentences = savings.iter().filter(|(ms, ..)| is_notable(*ms));
    sentences.map(|(ms, cost, remedy)| format!("{cost} {}. {remedy}", spoken(*ms))).collect()
}

/// The same for the requests of a model, whose pool may be full.
pub fn advice_for(times: &Times, scope: Option<&Scope>) -> Vec<String> {
    advice(times).into_iter().chain(scope.and_then(find).map(|finding| finding.fix)).collect()
}

/// The ways to take the pressure off a full pool.
fn relief(scope: &Scope) -> String {
    let ready = scope.decoders() as f64;
    let served = scope.count(Fate::is_served) as f64;
    let unserved = (scope.count(is_shed) + scope.queue.requests) as f64;
    let by_count = if served > 0.0 { ready * (served + unserved) / served } else { 0.0 };
    let needed = scope.needed_pods.max(by_count).max(ready + 1.0).ceil();
    let pods = format!("Add pods: this traffic needs about {needed}, and has {ready}.");
    let target = (!scope.endings.iter().any(|ending| ending.has_targets)).then(|| {
        format!(
            "With a target in its objective, about {:.0}% of it could be on time without them.",
            100.0 * ready / needed
        )
    });
    [pods].into_iter().chain(limit(scope, ready / needed)).chain(target).collect::<Vec<_>>().join(" ")
}

/// The limit on one tenant that would bring the traffic down to this `share`.
fn limit(scope: &Scope, share: f64) -> Option<String> {
    let rate = |endings: &[&Ending]| endings.iter().map(|it| f64::from(it.tokens)).sum::<f64>() * 60.0 / scope.seconds;
    let (all, tenants) = (rate(&scope.endings), scope.tenants().count());
    let (name, own) = scope.tenants().map(|(name, own)| (name, rate(own))).find(|&(_, own)| own > HOG_SHARE * all)?;
    let limit = (own - all * (1.0 - share)).max(all * share / tenants as f64);
    (tenants > 1 && !name.is_empty()).then(|| {
        let percent = 100.0 * own / all;
        format!("Or give {name}, which has {percent:.0}% of the tokens, a tokensPerMinute of about {limit:.0}.")
    })
}
