//! How requests leave, and what becomes of them then.

use std::{net::SocketAddr, time::Duration};

use super::{
    Picker,
    effect::Effect,
    pool::{Assignment, ModelPool},
};
use crate::{
    base::{Ending, Handover, Moment, Outcome, Request, RequestId, Role},
    health::Failure,
    queue::FlowId,
    server::{InFlight, Kind, Source, Tie},
};

impl Picker {
    /// `at` is the index of the request's pool.
    pub(super) fn route(
        &mut self,
        at: usize,
        id: RequestId,
        request: Request,
        kind: Kind,
        assignment: Assignment,
        now: Moment,
    ) {
        let Assignment { mut pick, rank, prefiller, is_drawn_by_cache, is_late } = assignment;
        let has_list =
            || self.pools.all[at].fleet.member(pick.candidates[0].address).is_some_and(|it| it.models.has_list());
        let was_unlisted = self.is_unlisted(&request) && has_list();
        let pool = &mut self.pools.all[at];
        let size = pool.fleet.estimates(Role::Decode).size_of(&request);
        let is_pinned = request.subset.as_ref().is_some_and(|subset| subset.len() == 1) || request.rank.is_some();
        let repeated = pool.fleet.conversations.repeated(&request).share_of(size.bytes) * f64::from(pick.prompt_tokens);
        let seen_tokens = pick.candidates.iter().map(|it| it.cached_tokens).fold(repeated as u32, u32::max);
        let request = Request {
            rank: Some(rank.index),
            is_late: request.is_late || (is_late && request.slo.is_some()),
            ..request
        };
        let mut in_flight = InFlight::new(request, pick.candidates[0].address, Source::Picked(kind), size, now);
        in_flight.was_unlisted = was_unlisted;
        in_flight.waited = pick.waited.into();
        in_flight.tie = match (is_pinned, is_drawn_by_cache) {
            (true, _) => Tie::Pinned,
            (false, true) => Tie::Cache,
            (false, false) => Tie::None,
        };
        if let Some((rank, prefiller)) = prefiller.zip(pick.prefiller.as_mut()) {
            let prefill = in_flight.split(prefiller.candidate.address, rank, &mut pool.fleet, now);
            prefiller.expected = in_flight.handed_over.into();
            self.prefills.insert(id, prefill);
        }
        in_flight.place(&mut pool.fleet, now);
        if kind == Kind::Inference {
            pool.fleet.note_request(rank, now);
        }
        pick.pace = in_flight.pace(&mut pool.fleet);
        *pick.prediction = in_flight.prediction(self.prefills.get(&id), seen_tokens, &mut pool.fleet);
        pool.queue.charge(FlowId::of(&in_flight.request), size.total_tokens().0 as i64);
        pool.turn += 1;
        self.requests.insert(id, in_flight);
        self.effects.push(Effect::Route { id, pick });
    }

    pub(super) fn adopt(&mut self, id: RequestId, address: SocketAddr, told: Request, source: Source, now: Moment) {
        if self.requests.contains_key(&id) {
            return self.reassign(id, address, now);
        }
        // A request that failed open while it waited here is better known here than by whoever reports it.
        let Request { prompt, body_bytes, rank, conversation, priority, slo, is_late, .. } = told;
        let prompt = self.withdraw(id, now).filter(|_| prompt.blocks().is_empty()).map_or(prompt, |known| known.prompt);
        let request = Request { prompt, body_bytes, rank, conversation, priority, slo, is_late, ..Request::default() };
        let ModelPool { fleet, rivals, .. } = self.pools.at(address);
        if source == Source::Remote {
            rivals.note_replica(now);
        }
        let role = fleet.member(address).map(|server| server.endpoint.role).unwrap_or_default();
        let size = fleet.estimates(role).size_of(&request);
        let mut in_flight = InFlight::new(request, address, source, size, now);
        in_flight.place(fleet, now);
        self.requests.insert(id, in_flight);
    }

    /// `first` is why the first choice did not serve the request, if it did not.
    pub(super) fn served(&mut self, id: RequestId, address: SocketAddr, first: Failure, now: Moment) {
        let was_passed_over = |it: &&InFlight| it.address != address && matches!(it.source, Source::Picked(_));
        if let Some(in_flight) = self.requests.get(&id).filter(was_passed_over) {
            self.pools.fleet(in_flight.address).blame(in_flight, first, now);
        }
        self.reassign(id, address, now);
    }

    fn reassign(&mut self, id: RequestId, address: SocketAddr, now: Moment) {
        let Some(in_flight) = self.requests.get_mut(&id).filter(|it| it.address != address) else { return };
        let left = std::mem::replace(&mut in_flight.address, address);
        in_flight.release(self.pools.fleet(left), false, now);
        in_flight.place(self.pools.fleet(address), now);
        self.pools.at(left).mark_dirty(left, now);
    }

    pub(super) fn first_byte(&mut self, id: RequestId, after: Option<Duration>, now: Moment) {
        // The first token shows that the prefill is done. If the gateway made that call, it reports it.
        if self.has_handover(Handover::Delegated) {
            self.prefilled_unseen(id, &Ending::Served.into(), now);
        }
        let Some(in_flight) = self.requests.get_mut(&id) else { return };
        let pool = self.pools.at(in_flight.address);
        in_flight.answer(&mut pool.fleet, after, now);
        in_flight.rank_id.into_iter().for_each(|rank| pool.fleet.review(rank, now));
        pool.mark_dirty(in_flight.address, now);
    }

    pub(super) fn end(&mut self, id: RequestId, outcome: &Outcome, now: Moment) {
        let Some(in_flight) = self.requests.remove(&id) else {
            if let Some(pool) = self.queue_of(id).map(|at| &mut self.pools.all[at])
                && let Some(waiter) = pool.queue.get(id)
            {
                let waited = now.ms_since(waiter.arrived);
                pool.impatience.note_left(FlowId::of(&waiter.request), waited, waited, now);
            }
            return drop(self.withdraw(id, now));
        };
        let InFlight { address, ref request, waited, sent, size, .. } = in_flight;
        // A decoder that was never called has not fallen silent.
        let awaits_prefill = self.prefills.contains_key(&id) && !self.has_handover(Handover::Delegated);
        if outcome.ending != Ending::Abandoned || !awaits_prefill {
            self.pools.fleet(address).judge(&in_flight, outcome, now);
        }
        self.prefilled_unseen(id, outcome, now);
        if let Source::Picked(kind) = in_flight.source {
            let pool = self.pools.at(address);
            let flow = FlowId::of(request);
            if in_flight.has_missed(outcome) {
                pool.note_miss(request, now);
            }
            match outcome.ending {
                Ending::Served => pool.impatience.note_served(flow, now),
                Ending::Abandoned => pool.impatience.note_left(flow, waited, waited + now.ms_since(sent), now),
                _ => {}
            }
            if let Some(tokens) = in_flight.output_tokens(outcome) {
                pool.queue.charge(flow, i64::from(tokens) - size.output.0 as i64);
            }
            if let Some(model) =
                request.model.as_ref().filter(|_| kind != Kind::Auxiliary && in_flight.rank(&mut pool.fleet).is_some())
            {
                self.learn_model(&in_flight, model, outcome.ending, now);
            }
        }
        if request.is_background && outcome.ending == Ending::Served {
            return self.detach(in_flight, now);
        }
        in_flight.close(self.pools.fleet(address), outcome, self.config.lessons(), now);
        self.pools.at(address).mark_dirty(address, now);
    }
}
