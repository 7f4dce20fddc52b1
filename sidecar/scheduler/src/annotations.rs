//! What the filter is told of a pick for Envoy's access log and its span.

use usher_picker::{Pick, RANKED};
use usher_wire::Annotations;

use crate::{reason::why_first, request::RequestState};

pub fn of(tracked: &RequestState, pick: &Pick) -> Annotations {
    let facts = [
        ("predicted_cached_tokens", Some(tracked.predicted_cached_tokens(pick).to_string())),
        ("prefill_pod", tracked.prefill.as_ref().map(|prefill| prefill.on.name.to_string())),
        ("priority", Some(tracked.request.priority.to_string())),
        ("reason", Some(why_first(&pick.candidates, pick.prompt_tokens))),
    ];
    Annotations {
        pods: pick.candidates.iter().take(RANKED).map(|candidate| candidate.name.to_string()).collect(),
        wait_ms: pick.waited.as_millis() as u64,
        facts: facts.into_iter().filter_map(|(name, value)| Some((name.into(), value?))).collect(),
    }
}

pub fn of_overflow(tracked: &RequestState) -> Annotations {
    let facts = vec![("pod".into(), "overflow".into()), ("priority".into(), tracked.request.priority.to_string())];
    Annotations { pods: Vec::new(), wait_ms: tracked.waited().as_millis() as u64, facts }
}
