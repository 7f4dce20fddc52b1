//! A request that has been read, and the verdict that is drafted for it.

use std::{net::SocketAddr, sync::Arc};

use usher_picker::{Directions, Pick, Prefiller, RANKED, RequestDetails};
use usher_wire::{Route, Steps, Verdict};

use super::{
    annotations, directions,
    model_field::ModelField,
    pairing::{Pairing, Protocol},
    request::{Decision, Prefill, RequestState},
    stored,
};

#[derive(Debug)]
pub struct Arrival {
    pub tracked: RequestState,
    pub details: RequestDetails,
    /// None if the request names a host in a way that cannot be undone.
    pub(super) draft: Option<Draft>,
}

/// All of a route that does not depend on the pick, and what the picker has said before its pick.
#[derive(Debug, Default)]
pub(super) struct Draft {
    pub route: Route,
    pub steps: Steps,
    /// Known if the model may have to be renamed.
    pub model_field: Option<ModelField>,
    /// Where its JSON object opens, if a tag may have to be put there.
    pub opening: Option<usize>,
    pub annotate: bool,
    pub pairing: Option<Arc<Pairing>>,
    pub directions: Directions,
    pub prefiller: Option<Prefiller>,
}

impl Arrival {
    /// Whether the verdict may change the request's body.
    pub fn may_be_edited(&self) -> bool {
        self.draft.as_ref().is_some_and(|draft| {
            draft.model_field.is_some()
                || draft.opening.is_some()
                || draft.route.edit.is_some()
                || !draft.steps.members.is_empty()
        })
    }
}

impl Draft {
    /// Notes the pick in `tracked`. `pool` is every endpoint that may hold a stored response.
    pub fn complete(self, tracked: &mut RequestState, pick: Pick, pool: impl Iterator<Item = SocketAddr>) -> Decision {
        let Self { mut route, mut steps, model_field, opening, annotate, pairing, mut directions, prefiller } = self;
        let ranked = pick.candidates.iter().take(RANKED);
        route.destinations = usher_wire::destinations(ranked.map(|candidate| candidate.address));
        (steps.reports_id, steps.streams) = (tracked.storage.creates, tracked.request.streamed);
        if tracked.searches {
            let first: Vec<_> = pick.candidates.iter().map(|candidate| candidate.address).collect();
            stored::search(&first, pool, &mut route, &mut steps);
        }
        let renamed = tracked.request.model.as_ref().filter(|_| tracked.request.model != tracked.asked_model);
        if let Some((field, model)) = model_field.zip(renamed) {
            field.rename(model, &mut route, &mut steps);
        }
        if let Some((pairing, prefiller)) = pairing.zip(prefiller)
            && pairing.add(&prefiller, &tracked.path, &tracked.request.prompt, &mut steps).is_some()
        {
            // llm-d's sidecar would pass the decoder's rank on to the prefiller.
            directions.rank.take_if(|_| pairing.protocol == Protocol::LlmD);
            let is_reported = steps.prefill.is_some();
            tracked.prefill = Some(
                Prefill { on: prefiller.candidate, rank: prefiller.directions.rank, is_reported, outcome: None }.into(),
            );
        }
        // The endpoints that a search goes on to may have fewer ranks.
        directions.rank.take_if(|_| tracked.searches);
        directions::follow(directions, &tracked.request.prompt, opening, &mut route, &mut steps);
        if annotate {
            annotations::add(tracked, &pick, &mut route, &mut steps);
        }
        tracked.rank = tracked.rank.or(directions.rank);
        (tracked.endpoint, tracked.pick) = (pick.candidates.first().map(|best| best.address), Some(pick));
        Decision { verdict: Verdict::Route(route), steps }
    }
}
