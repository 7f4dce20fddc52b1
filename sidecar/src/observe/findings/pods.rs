//! Pods that are missing, failing, slow or unreadable.

use usher_picker::RefusalReason;

use super::{
    finding::{Culprits, Finding},
    scope::{Scope, count, has_share},
};
use crate::observe::telemetry::{Ending, Endpoint, Fate, State};

/// A pod is slow if its median peer is this many times as fast. No mix of GPUs explains twice that.
const SLOW: f64 = 2.0;
/// So many of a pod's requests show how it is now.
const LATEST: usize = 3;

/// The faults that cost requests, or pods.
pub fn faults(scope: &Scope) -> impl Iterator<Item = Finding> {
    [failing(scope), no_ready_pod(scope), throttling(scope), rejecting(scope)].into_iter().flatten()
}

/// What usher cannot see of them.
pub fn blind_spots(scope: &Scope) -> impl Iterator<Item = Finding> {
    let fix = "Turn the server's metrics on (SGLang: --enable-metrics, llama.cpp: --metrics), and check usher's \
               --model-server-metrics-* flags. Until then it cannot see that server's queue or KV cache.";
    let headline = |names| format!("The metrics of {names} cannot be read");
    let metrics = scope.culprits(|pod| pod.metrics_error.clone()).explained("metrics_unreadable", headline, fix);
    let fix = "Give usher the servers' API key with --model-server-api-key-file. Until then it cannot route by model.";
    let headline = |names| format!("The models of {names} cannot be listed");
    let models = scope.culprits(|pod| pod.models_error.clone()).explained("models_unreadable", headline, fix);
    metrics.into_iter().chain(models)
}

/// The pods that have lately given requests this `fate`, as many as their peers or not.
fn with_fate(scope: &Scope, fate: Fate, verb: &str) -> Culprits {
    let by_endpoint = &scope.by_endpoint;
    let culprit = |pod: &&Endpoint| {
        let own = by_endpoint.get(&pod.address?)?;
        let last = own.iter().rfind(|ending| ending.fate == fate)?;
        let how =
            last.status.filter(|&status| status >= 400).map_or("broke off".into(), |it| format!("had status {it}"));
        let share = format!("{} of its last {} requests", count(own, |it| it == fate), own.len());
        Some((pod.name.clone(), format!("{share} {verb}, and the latest {how}")))
    };
    scope.pods.iter().filter_map(culprit).collect()
}

fn failing(scope: &Scope) -> Option<Finding> {
    let has_failures = scope.loses(|fate| fate == Fate::Failed);
    let mut pods = if has_failures { with_fate(scope, Fate::Failed, "failed") } else { Culprits::default() };
    let out = scope.pods.iter().filter(|pod| matches!(pod.state, State::Failing | State::Ejected));
    pods.0.extend(out.filter_map(|pod| Some((pod.name.clone(), pod.reason.clone()?))));
    let is_error = has_failures || scope.decoders() == 0 || scope.pods.iter().any(|pod| pod.state == State::Failing);
    let headline = |names| format!("{} {names}", if is_error { "Requests fail on" } else { "usher has ejected" });
    let fix = "Read the model server's log. usher takes a pod back by itself once it serves again.";
    Some(pods.explained("pods_failing", headline, fix)?.error_if(is_error))
}

fn no_ready_pod(scope: &Scope) -> Option<Finding> {
    let has_refused = scope.loses(|fate| fate == Fate::Refused(Some(RefusalReason::NoEndpoints)));
    let is_unserved = scope.decoders() == 0 && (scope.model.is_some() || scope.is_whole_pool);
    let problem = match (is_unserved, scope.serving().next()) {
        (false, _) => has_refused.then(|| format!("No pod was ready{} for a while", scope.suffix))?,
        (true, None) => format!("No pod is ready{}", scope.suffix),
        (true, Some(_)) => format!("No pod is ready to decode{}", scope.suffix),
    };
    let excluded = scope.pods.iter().filter(|pod| pod.state == State::Excluded);
    let excluded: Culprits = excluded.filter_map(|pod| Some((pod.name.clone(), pod.reason.clone()?))).collect();
    let fix = "Start a model server, or mend the one that is out.";
    let finding = excluded.explained("no_ready_pod", |names| format!("{problem}. Discovery excludes {names}"), fix);
    // One model of several may have been scaled to zero on purpose.
    let is_missed = has_refused || scope.queue.requests > 0 || scope.is_whole_pool || !scope.pods.is_empty();
    Some(finding.unwrap_or_else(|| Finding::warning("no_ready_pod", problem + ".", fix)).error_if(is_missed))
}

fn throttling(scope: &Scope) -> Option<Finding> {
    let pods =
        scope.loses(|fate| fate == Fate::Throttled).then(|| with_fate(scope, Fate::Throttled, "were refused"))?;
    let fix = "Raise the limit on requests in the model server or in the proxy before it, or add pods.";
    Some(pods.explained("pods_refusing", |names| format!("Requests get 429 from {names}"), fix)?.error_if(true))
}

/// A few such requests are their clients' own fault.
fn rejecting(scope: &Scope) -> Option<Finding> {
    let latest = &scope.endings[scope.endings.len().saturating_sub(10 * LATEST)..];
    let are_most = has_share(latest, 0.5, |fate| fate == Fate::Rejected);
    let pods = are_most.then(|| with_fate(scope, Fate::Rejected, "were rejected"))?;
    let fix = "Send one such request yourself, and read the error. A 401 means that the servers want another API key.";
    let finding = pods.explained("pods_rejecting", |names| format!("Most requests are rejected by {names}"), fix)?;
    Some(finding.error_if(count(latest, Fate::is_served) == 0))
}

/// A pool may mix GPUs, so a somewhat slow pod counts only if it has just become so, or it alone makes requests late.
pub fn slow(scope: &Scope) -> Option<Finding> {
    let usual = median(scope.by_endpoint.values().filter_map(|own| slowness(own.iter().rev())))?.max(1.0);
    let is_late = |endings| has_share(endings, 0.5, |fate| fate == Fate::Delayed);
    let is_pool_late = is_late(&scope.endings);
    let reason = |pod: &Endpoint| {
        let own = scope.by_endpoint.get(&pod.address?)?;
        let (before, now) = (slowness(own.iter())?, slowness(own.iter().rev())?);
        let factor = Some(now / usual).filter(|&factor| factor >= SLOW)?;
        (factor >= 2.0 * SLOW || !is_pool_late && (now >= SLOW * before || is_late(own)))
            .then(|| format!("its requests take {factor:.0} times as long as on a usual pod"))
    };
    let fix = "Look for a GPU that is throttled or shared, or take the pod out.";
    scope.culprits(reason).explained("pods_slow", |names| format!("Requests are slow on {names}"), fix)
}

/// That of the first few. The picker avoids a slow pod, so it may have no more.
fn slowness<'a>(endings: impl Iterator<Item = &'a &'a Ending>) -> Option<f64> {
    let took = endings.filter_map(|ending| ending.took).take(LATEST).reduce(|a, b| a + b)?;
    Some(took.real.div_duration_f64(took.usual))
}

/// The lower one, of an even number.
fn median(values: impl Iterator<Item = f64>) -> Option<f64> {
    let mut values: Vec<_> = values.collect();
    let middle = values.len().checked_sub(1)? / 2;
    Some(*values.select_nth_unstable_by(middle, f64::total_cmp).1)
}
