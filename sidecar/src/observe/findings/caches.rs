//! Why prompts miss the cache.

use super::{capacity::NOTABLE_SHARE, finding::Finding, scope::Scope};
use crate::observe::telemetry::{Endpoint, Part, Surprises, Times, spoken};

const CACHING_OFF: &str = "prefix_caching_off";
/// A pod whose prompts repeat less than this, as those for embeddings do, has no use for a prefix cache.
const SOME_REUSE: f64 = 0.05;
/// Misses explain a slow pool if they make this share of its prefill.
const COSTLY_SHARE: f64 = 0.4;

pub fn find(scope: &Scope, surprises: &Surprises, divergence: &[Part]) -> Vec<Finding> {
    let size = caching_off(scope, surprises).or_else(|| too_small(scope));
    let parts = divergence.iter().copied().filter(|_| scope.endings.iter().any(|ending| ending.has_diverged));
    let events = [events_broken(scope), events_off(scope, surprises)];
    size.into_iter().chain(parts.map(diverging)).chain(events.into_iter().flatten()).collect()
}

/// Whether these `findings` may be why the pool is full.
pub fn are_costly(scope: &Scope, findings: &[Finding]) -> bool {
    let (times, diverged) = (scope.times(), scope.endings.iter().filter(|ending| ending.has_diverged).count());
    findings.iter().any(|finding| finding.code == CACHING_OFF)
        || is_short_of_room(&times)
        || times.cache_miss_ms > COSTLY_SHARE * times.prefill_ms
        || diverged as f64 > COSTLY_SHARE * scope.endings.len() as f64
}

fn caching_off(scope: &Scope, surprises: &Surprises) -> Option<Finding> {
    let reason = || "it caches no prefixes".into();
    let fix = "Start vLLM with --enable-prefix-caching, or SGLang without --disable-radix-cache.";
    let times = scope.times();
    let may_repeat = |pod: &Endpoint| {
        pod.cache_hit_ratio.is_none_or(|it| it >= SOME_REUSE) || times.cache_miss_ms > SOME_REUSE * times.prefill_ms
    };
    let says_so = |pod: &Endpoint| pod.prefix_caching == Some(false) && may_repeat(pod);
    let seems_so =
        |pod: &Endpoint| pod.prefix_caching.is_none() && pod.address.is_some_and(|it| surprises.never_hits(it));
    let is_off = |names| format!("Prefix caching is off on {names}, so each turn computes its whole prompt again.");
    let seems_off = |names| {
        format!("Prefix caching seems to be off on {names}: repeated prompts are reported as not cached at all.")
    };
    (scope.culprits(|pod| says_so(pod).then(reason)).warning(CACHING_OFF, is_off, fix))
        .or_else(|| scope.culprits(|pod| seems_so(pod).then(reason)).warning(CACHING_OFF, seems_off, fix))
}

/// Every cache forgets, so this counts only where it costs much.
fn too_small(scope: &Scope) -> Option<Finding> {
    let times = scope.times();
    (is_short_of_room(&times) && (times.cache_size_ms() > NOTABLE_SHARE * times.total_ms() || scope.harm().is_some())).then(|| {
        let each = spoken(times.cache_size_ms() / scope.endings.iter().filter(|it| it.times.is_some()).count() as f64);
        let problem = format!(
            "The caches{} are too small for the conversations. That costs each request {each}, in waiting for room and in \
             computing again what has left them.",
            scope.suffix,
        );
        let fix = "Give the engines a larger KV cache: more GPU memory, a cache in 8 bits, or offload to the CPU.";
        Finding::warning("cache_too_small", problem, fix)
    })
}

fn is_short_of_room(times: &Times) -> bool {
    times.evicted_ms > COSTLY_SHARE * times.prefill_ms
        || times.deferred_ms > COSTLY_SHARE * times.contention_ms().max(times.prefill_ms)
}

fn events_broken(scope: &Scope) -> Option<Finding> {
    let fix = "Check the engine's --kv-events-config, and that the gateway may reach its ports.";
    let headline = |names| format!("The KV events of {names} cannot be read");
    scope.culprits(|pod| pod.events_error.clone()).explained("kv_events_unreadable", headline, fix)
}

/// Inference is usually right, so a pool without events is healthy until it is seen to be wrong.
fn events_off(scope: &Scope, surprises: &Surprises) -> Option<Finding> {
    let is_known = |pod: &Endpoint| pod.cache.as_ref().is_some_and(|cache| cache.known);
    let known: Vec<_> = scope.serving().filter(|pod| is_known(pod)).collect();
    let inferred = |is_it: &dyn Fn(&Endpoint) -> bool| {
        let lacks_events = |pod: &Endpoint| !is_known(pod) && pod.events_error.is_none();
        scope.culprits(|pod| (lacks_events(pod) && is_it(pod)).then(|| "usher reads no KV events there".into()))
    };
    let fix =
        "Start vLLM or SGLang with a --kv-events-config whose endpoint is tcp://*:5557. usher finds it by itself.";
    let wrong = |names| format!("usher often guesses wrong what is cached on {names}, where it reads no KV events.");
    let odd = |names| format!("KV events are off on {names}, though other pods of the same model have them.");
    let is_odd = |pod: &Endpoint| pod.publishes_no_events() && known.iter().any(|it| it.role == pod.role);
    (inferred(&|pod| pod.address.is_some_and(|it| surprises.is_mispredicted(it))).warning("kv_events_off", wrong, fix))
        .or_else(|| inferred(&is_odd).warning("kv_events_off", odd, fix))
}

fn diverging(part: Part) -> Finding {
    let problem = format!("The turns of a conversation differ in {}, so follow-ups miss the cache.", part.name());
    let fix = match part {
        Part::Tools => "Have clients send the same tools in the same order.",
        Part::System => "Have clients move what changes, such as the time, to the last message.",
    };
    Finding::warning("prompts_diverge", problem, fix)
}
