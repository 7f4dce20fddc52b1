//! Why prompts miss the cache.

use super::finding::{Finding, faulty, names};
use crate::observe::telemetry::{Endpoint, Part, Pool, Surprises};

/// A pod whose prompts repeat less than this, as those for embeddings do, has no use for a prefix cache.
const SOME_REUSE: f64 = 0.05;

pub fn find(pool: &Pool, surprises: &Surprises, divergence: &[Part]) -> Vec<Finding> {
    let engines = [caching_off(pool, surprises), events_broken(pool), events_off(pool, surprises)];
    engines.into_iter().flatten().chain(divergence.iter().copied().map(diverging)).collect()
}

fn caching_off(pool: &Pool, surprises: &Surprises) -> Option<Finding> {
    let fix = "Start vLLM with --enable-prefix-caching, or SGLang without --disable-radix-cache.";
    let says_so =
        |pod: &&Endpoint| pod.prefix_caching == Some(false) && pod.cache_hit_ratio.is_none_or(|it| it >= SOME_REUSE);
    let seems_so =
        |pod: &&Endpoint| pod.prefix_caching.is_none() && pod.address.is_some_and(|it| surprises.never_hits(it));
    let problem = match names(pool.serving().filter(says_so)) {
        Some(names) => format!("Prefix caching is off on {names}, so each turn computes its whole prompt again."),
        None => {
            let names = names(pool.serving().filter(seems_so))?;
            format!("Prefix caching seems to be off on {names}: repeated prompts are reported as not cached at all.")
        }
    };
    Some(Finding::warning("prefix_caching_off", problem, fix))
}

fn events_broken(pool: &Pool) -> Option<Finding> {
    let (names, cause) = faulty(pool.serving(), |pod| pod.events_error.as_deref())?;
    let fix = "Check the engine's --kv-events-config, and that the gateway may reach its ports.";
    Some(Finding::warning("kv_events_unreadable", format!("The KV events of {names} cannot be read: {cause}"), fix))
}

/// Inference is usually right, so a pool without events is healthy until it is seen to be wrong.
fn events_off(pool: &Pool, surprises: &Surprises) -> Option<Finding> {
    let is_known = |pod: &&Endpoint| pod.cache.as_ref().is_some_and(|cache| cache.known);
    let inferred = || pool.serving().filter(|pod| !is_known(pod) && pod.events_error.is_none());
    let mispredicted = inferred().filter(|pod| pod.address.is_some_and(|it| surprises.is_mispredicted(it)));
    let known: Vec<_> = pool.serving().filter(is_known).collect();
    let odd_ones = inferred().filter(|pod| pod.publishes_no_events() && known.iter().any(|it| it.is_peer_of(pod)));
    let problem = match names(mispredicted) {
        Some(names) => format!("usher often guesses wrong what is cached on {names}, where it reads no KV events."),
        None => format!("KV events are off on {}, though other pods of the same model have them.", names(odd_ones)?),
    };
    let fix =
        "Start vLLM or SGLang with a --kv-events-config whose endpoint is tcp://*:5557. usher finds it by itself.";
    Some(Finding::warning("kv_events_off", problem, fix))
}

fn diverging(part: Part) -> Finding {
    let problem = format!("The turns of a conversation differ in {}, so follow-ups miss the cache.", part.name());
    let fix = match part {
        Part::Tools => "Have clients send the same tools in the same order.",
        Part::System => "Have clients move what changes, such as the time, to the last message.",
    };
    Finding::warning("prompts_diverge", problem, fix)
}
