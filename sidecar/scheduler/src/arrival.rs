//! A request that has been read, and the verdict that is drafted for it.

use std::{sync::Arc, time::Instant};

use bytes::Bytes;
use usher_api::{Account, Api, OVERFLOW_HEADER, RANK_HEADER, Refusal, SESSION_HEADER, request::Plan};
use usher_picker::{
    Abilities, Directions, Pick, Picker, Prefiller, PriorityOrder, RANKED,
    cache::{Tag, Tagging},
};
use usher_wire::{Route, Verdict};

use crate::{
    annotations,
    model_list::Substitute,
    pairing::{Pairing, Protocol},
    parcel::Parcel,
    request::{Prefill, RequestState},
};

#[derive(Debug)]
pub struct Arrival {
    pub tracked: RequestState,
    pub draft: Result<Draft, Refusal>,
}

/// All of a route that does not depend on the pick.
#[derive(Debug)]
pub struct Draft {
    pub plan: Plan,
    /// Kept if a compressed body may have to change.
    pub(crate) inflated: Option<Inflated>,
    pub parcel: Option<Parcel>,
    pub substitute: Option<Substitute>,
    pub(crate) annotate: bool,
    pub(crate) uses_engine: bool,
    pub(crate) pairing: Option<Arc<Pairing>>,
}

#[derive(Clone, Debug)]
pub struct Inflated {
    pub plain: Bytes,
    pub compressed_bytes: usize,
}

/// A verdict that may still lack a step which takes too long for the scheduler's lock.
#[derive(Clone, Debug)]
pub struct Decision {
    verdict: Verdict,
    inflated: Option<Inflated>,
}

impl From<Verdict> for Decision {
    fn from(verdict: Verdict) -> Self {
        Self { verdict, inflated: None }
    }
}

impl Decision {
    pub fn is_to_wait(&self) -> bool {
        self.verdict == Verdict::Wait
    }

    /// About how many bytes it takes to finish the verdict and to send it.
    pub fn bytes(&self) -> usize {
        let Verdict::Route(route) = &self.verdict else { return 0 };
        route.reply.as_ref().map_or(0, String::len) + self.inflated.as_ref().map_or(0, |body| body.plain.len())
    }

    pub fn into_verdict(mut self) -> Verdict {
        if let (Verdict::Route(route), Some(Inflated { plain, compressed_bytes })) = (&mut self.verdict, self.inflated)
        {
            route.send_inflated(plain.into(), compressed_bytes);
        }
        self.verdict
    }
}

impl Draft {
    /// Notes the pick in `tracked`.
    pub(crate) fn complete(mut self, tracked: &mut RequestState, mut pick: Pick, picker: &Picker) -> Decision {
        if self.plan.fallback.is_some() {
            self.plan.model = tracked.request.model.as_deref().map(String::from);
        }
        let mut route = Route { reading: self.plan.reading(), ..Route::default() };
        if let Some(Substitute { body, path }) = self.substitute.take() {
            route.reply = Some(body);
            path.into_iter().for_each(|path| route.set_header(":path", path));
        }
        self.address(tracked, &mut pick, picker, &mut route);
        self.pair(tracked, &mut pick, &mut route);
        self.direct(tracked, pick.directions, &mut route);
        route.account = self.account(tracked, &pick);
        route.annotations = self.annotate.then(|| annotations::of(tracked, &pick));
        tracked.rank = tracked.rank.or(pick.directions.rank);
        tracked.endpoint = pick.candidates.first().map(|best| best.address);
        tracked.pick = Some(pick);
        let inflated = self.inflated.filter(|_| !route.edits.is_empty() || route.prefill.is_some());
        Decision { verdict: Verdict::Route(route.into()), inflated }
    }

    /// The verdict on a request whose overflow has begun to answer.
    pub(crate) fn overflow(self, tracked: &mut RequestState, ticket: &str, now: Instant) -> Decision {
        tracked.overflowed_after = Some(now.saturating_duration_since(tracked.arrived));
        let mut route = Route { account: self.plan.account(), reading: self.plan.reading(), ..Route::default() };
        route.annotations = self.annotate.then(|| annotations::of_overflow(tracked));
        route.set_header(OVERFLOW_HEADER, ticket);
        Verdict::Route(route.into()).into()
    }

    fn address(&self, tracked: &RequestState, pick: &mut Pick, picker: &Picker, route: &mut Route) {
        let ranked = pick.candidates.iter().map(|candidate| candidate.address);
        let Some(reference) = tracked.reference.filter(|_| tracked.searches) else {
            route.destinations = usher_wire::destinations(ranked.take(RANKED));
            return;
        };
        let others = picker.addresses(self.plan.model.as_deref()).filter(|other| ranked.clone().all(|it| it != *other));
        route.search(reference.search(ranked.clone().chain(others).map(|address| address.to_string()).collect()));
        // The endpoints that a search goes on to may have fewer ranks.
        pick.directions.rank = None;
    }

    fn pair(&self, tracked: &mut RequestState, pick: &mut Pick, route: &mut Route) {
        let Some((pairing, prefiller)) = self.pairing.as_ref().zip(pick.prefiller.take()) else { return };
        if pairing.add(&prefiller, &self.plan, &tracked.request.prompt, route).is_some() {
            // llm-d's sidecar would pass the decoder's rank on to the prefiller.
            pick.directions.rank.take_if(|_| pairing.protocol == Protocol::LlmD);
            let Prefiller { candidate, directions, .. } = *prefiller;
            let prefill =
                Prefill { on: candidate, rank: directions.rank, is_reported: route.prefill.is_some(), outcome: None };
            tracked.prefill = Some(prefill.into());
        }
    }

    /// Pins the request to its rank, and gives it the tag by which the engine's events will name it.
    fn direct(&self, tracked: &RequestState, directions: Directions, route: &mut Route) {
        let Directions { tagging, abilities: Abilities { priority_order, rank_member, .. }, .. } = directions;
        let rank = directions.rank_number();
        rank.into_iter().for_each(|rank| route.set_header(RANK_HEADER, rank));
        let tag = |place| Tag::of(tagging.filter(|&tagging| tagging == place).map(|_| &tracked.request.prompt)?);
        tag(Tagging::Header).into_iter().for_each(|tag| route.set_header(SESSION_HEADER, tag));
        if self.inflated.is_some() || !tracked.is_compressed {
            let session = tag(Tagging::Body).map(|tag| ("session_id", format!(r#""{tag}""#)));
            let priority = self.plan.engine_priority.zip(priority_order).map(|(priority, order)| {
                let value = if order == PriorityOrder::LowFirst { priority.saturating_neg() } else { priority };
                ("priority", value.to_string())
            });
            let member = rank_member.filter(|_| self.plan.api == Api::Generate);
            let rank = member.zip(rank).map(|(member, rank)| (member, rank.to_string()));
            route.edits = self.plan.edits(route.first_destination(), [session, priority, rank].into_iter().flatten());
        }
        route.headers.extend(self.plan.headers(route.first_destination()));
    }

    fn account(&self, tracked: &RequestState, pick: &Pick) -> Account {
        let unread = self.plan.account();
        Account {
            prompt_tokens: if tracked.request.prompt.bytes() > 0 { pick.prompt_tokens } else { unread.prompt_tokens },
            cached_tokens: tracked.predicted_cached_tokens(pick),
            is_split: tracked.prefill.is_some(),
            pace: pick.pace.filter(|_| self.plan.api.generates() && !self.plan.streams),
            ..unread
        }
    }
}
