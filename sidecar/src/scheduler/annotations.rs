//! What the filter is told of a pick for Envoy's access log and its span.

use usher_picker::{Pick, RANKED};
use usher_wire::{Annotations, HEADER_BYTES, Route, Steps};

use super::{reason::why_first, request::RequestState};

pub fn add(tracked: &RequestState, pick: &Pick, route: &mut Route, steps: &mut Steps) {
    let reader = tracked.prefill.as_ref().map(|prefill| &prefill.on).or(pick.candidates.first());
    route.note = Some(Annotations {
        pods: pick.candidates.iter().take(RANKED).map(|candidate| candidate.name.to_string()).collect(),
        wait_ms: pick.waited.as_millis() as u64,
        predicted_cached_tokens: reader.map_or(0, |reader| reader.cached_tokens),
    });
    steps.prompt_tokens = if tracked.request.prompt.bytes() > 0 { pick.prompt_tokens } else { 0 };
    let clipped = |text: &str| text[..text.floor_char_boundary(HEADER_BYTES)].to_owned();
    let facts = [
        ("tenant", tracked.tenant.as_deref().map(clipped)),
        ("model", tracked.request.model.as_deref().map(clipped)),
        ("prefill_pod", tracked.prefill.as_ref().map(|prefill| prefill.on.name.to_string())),
        ("priority", Some(tracked.request.priority.to_string())),
        ("reason", Some(why_first(&pick.candidates, pick.prompt_tokens))),
    ];
    steps.annotations.extend(facts.into_iter().filter_map(|(name, value)| Some((name.into(), value?))));
}
