//! Deciding requests: at once if possible, else from the queue as soon as something has changed.

use std::{cmp::Reverse, net::SocketAddr};

use super::{
    Picker,
    verdict::{Assignment, Pending, Verdict},
};
use crate::{
    Effect, QueueLimits, RefusalReason, Request, RequestId,
    clock::Moment,
    endpoint::{EndpointId, EndpointState},
    engine,
    in_flight::Kind,
    policy::room::SLACK,
    queue::{FlowId, Rank, Waiter},
    size::Size,
    units::{Millis, Work},
};

/// A millisecond of prefill puts a request back in the queue by this many, up to a limit.
const SHORT_FIRST: f64 = 33.0;
const MAX_SETBACK: Millis = Millis(10_000.0);
/// A pass looks at so many waiters from the front, and at fewer in a large pool, where each look costs more.
const MAX_WINDOW: usize = 32;
const MIN_WINDOW: usize = 2;
const SCORES_PER_PASS: usize = 1024;

impl Picker {
    pub(super) fn arrive(&mut self, id: RequestId, mut request: Request, now: Moment) {
        if self.requests.contains_key(&id) || self.queue.get(id).is_some() || self.lookup.contains(id) {
            return;
        }
        request.model = self.pool.listed_name(request.model.as_deref(), request.adapter.as_ref()).or(request.model);
        self.fall_back(id, &mut request, now, now);
        let kind = if request.is_auxiliary { Kind::Auxiliary } else { self.kind_of(&request) };
        if kind != Kind::Inference {
            // The request takes nothing from the engine, so neither the queue nor a pod's load is a reason to wait.
            let pending = Pending { kind, may_linger: false, ..Pending::new(&request, now) };
            if let Verdict::Route(assignment) =
                self.with_ranking(|picker, ranking| picker.decide(ranking, pending, now))
            {
                return self.route(id, request, kind, assignment, now);
            }
        }
        self.note_priority(&request, now);
        if let Some(request) = self.look_up(id, request, now) {
            self.admit(id, request, now, now);
        }
    }

    fn kind_of(&self, request: &Request) -> Kind {
        let (bytes, estimates) = (request.prompt.bytes().into(), self.estimates_for(request));
        let fits = |endpoint: &EndpointState| endpoint.cache().may_hold(estimates.tokens(bytes));
        if self.pool.members().iter().any(fits) { Kind::Inference } else { Kind::Oversized }
    }

    /// While others wait, a request joins the queue even if it could go, so that it cannot take what is theirs.
    pub(super) fn admit(&mut self, id: RequestId, request: Request, arrived: Moment, now: Moment) {
        let pending = Pending::new(&request, arrived);
        let family = self.pool.family_of(request.model.as_deref());
        let slowness = self.pool.estimates(family).speed.speed().prefill;
        let work = match self.with_ranking(|picker, ranking| picker.decide(ranking, pending, now)) {
            Verdict::Refuse(reason) => return self.refuse(id, reason, now),
            Verdict::Route(assignment) if self.queue.is_empty() => {
                return self.route(id, request, Kind::Inference, assignment, now);
            }
            Verdict::Route(Assignment { pick, prefiller, .. }) => {
                let cached = prefiller.as_ref().map_or(&pick.candidates[0], |(_, prefiller)| prefiller).cached_tokens;
                engine::prefill(pick.prompt_tokens.into(), cached.min(pick.prompt_tokens).into())
            }
            Verdict::Wait { reservation: Some((_, reservation)), .. } => reservation.prefill.work_at(slowness),
            Verdict::Wait { reservation: None, .. } => Work::ZERO,
        };
        let rank = self.rank(work.at(slowness.min(1.0)), arrived, now);
        let tokens = Size::of(&request, self.pool.estimates(family)).total_tokens().0 as u64;
        let flow = FlowId::new(&request, family);
        self.queue.insert(
            id,
            Waiter { request, flow, arrived, rank, deadline: now, target: EndpointId::NONE, tokens, reason: None },
        );
        self.pass(now);
        self.make_room(id, now);
    }

    fn rank(&self, prefill: Millis, arrived: Moment, now: Moment) -> Rank {
        if self.impatience.wants_newest_first(now) {
            return Rank::NewestFirst(Reverse(arrived));
        }
        let setback = prefill * SHORT_FIRST;
        let bearable = self.impatience.bearable(now);
        Rank::OldestFirst(arrived + setback.min(MAX_SETBACK).min(bearable).min(self.config.late_binding.into()))
    }

    /// Takes out a request that has not been decided.
    pub(super) fn withdraw(&mut self, id: RequestId, now: Moment) -> Option<Request> {
        let Some(waiter) = self.queue.remove(id) else { return self.lookup.remove(id) };
        self.next_pass = Some(now);
        Some(waiter.request)
    }

    /// Something has changed on an endpoint that may let a waiter go.
    pub(super) fn mark_dirty(&mut self, address: SocketAddr, now: Moment) {
        if self.queue.is_empty() {
            return;
        }
        for position in self.pool.positions(address) {
            self.pool.with_estimates(position).map(|(endpoint, _)| endpoint.set_dirty(true));
            self.next_pass = Some(now);
        }
    }

    /// The pool has changed: the requests that waited for an endpoint that is gone, or for any at all, need another look.
    pub(super) fn reconsider_stranded(&mut self, now: Moment) {
        self.queue.expedite(|target| !self.pool.is_member(target), now);
        self.next_pass = Some(now);
    }

    pub(super) fn dispatch(&mut self, now: Moment) {
        if self.queue.is_empty() {
            self.next_pass = None;
        } else if self.next_pass.is_some_and(|at| at <= now) || self.due(now).is_some() {
            self.pass(now);
        }
    }

    fn due(&self, now: Moment) -> Option<RequestId> {
        self.queue.first_deadline().filter(|&(deadline, _)| deadline <= now).map(|(_, id)| id)
    }

    /// Looks at the front of the queue, at the first waiters for each endpoint that has changed, and at the waiters
    /// that are due. Each waiter that stays reserves room on its endpoint, which those behind it must reckon with.
    fn pass(&mut self, now: Moment) {
        let front = self.serve_front(now);
        for position in 0..self.pool.members().len() {
            let endpoint = &mut self.pool.members_mut()[position];
            let timed = endpoint.next_change(SLACK, self.last_pass).is_some_and(|at| at <= now);
            if endpoint.set_dirty(false) || timed {
                self.serve_endpoint(position, &front, now);
            }
        }
        while let Some(id) = self.due(now) {
            self.reconsider(id, true, now);
        }
        self.drop_reservations();
        self.last_pass = now;
        let changes = self.pool.members().iter().filter_map(|endpoint| endpoint.next_change(SLACK, now));
        self.next_pass = changes.min().filter(|_| !self.queue.is_empty());
    }

    /// Returns the waiters that it looked at last.
    fn serve_front(&mut self, now: Moment) -> Vec<RequestId> {
        let window = (SCORES_PER_PASS / self.pool.members().len().max(1)).clamp(MIN_WINDOW, MAX_WINDOW);
        loop {
            let (front, waiting) = (self.queue.front(window), self.queue.len());
            front.iter().for_each(|&id| self.reconsider(id, true, now));
            if self.queue.len() == waiting || waiting <= window {
                return front;
            }
            self.drop_reservations();
        }
    }

    /// Keeps a long queue for one model or endpoint from hiding those who wait for another.
    fn serve_endpoint(&mut self, position: usize, front: &[RequestId], now: Moment) {
        let endpoint = self.pool.members()[position].id();
        while let Some(id) = self.queue.first_for(endpoint).filter(|id| !front.contains(id)) {
            self.reconsider(id, true, now);
            if let Some(waiter) = self.queue.get(id) {
                // If it now waits for another endpoint, the next in line gets a look in the next pass.
                self.pool.members_mut()[position].set_dirty(waiter.target != endpoint);
                return;
            }
        }
    }

    fn drop_reservations(&mut self) {
        self.pool.members_mut().iter_mut().for_each(EndpointState::drop_reservations);
    }

    fn reconsider(&mut self, id: RequestId, may_linger: bool, now: Moment) {
        self.fall_back_in_queue(id, now);
        let verdict = self.with_ranking(|picker, ranking| {
            let Waiter { request, arrived, .. } = picker.queue.get(id)?;
            Some(picker.decide(ranking, Pending { may_linger, ..Pending::new(request, *arrived) }, now))
        });
        match verdict {
            None => {}
            Some(Verdict::Route(assignment)) => {
                if let Some(waiter) = self.queue.remove(id) {
                    self.route(id, waiter.request, Kind::Inference, assignment, now);
                }
            }
            Some(Verdict::Refuse(reason)) => self.refuse(id, reason, now),
            Some(Verdict::Wait { reason, reservation, until }) => {
                self.effects.extend(self.queue.note_reason(id, reason).then_some(Effect::Waiting { id, reason }));
                let target =
                    reservation.map(|(position, reservation)| self.pool.members_mut()[position].reserve(reservation));
                self.keep_waiting(id, target.unwrap_or(EndpointId::NONE), until, now);
            }
        }
    }

    fn keep_waiting(&mut self, id: RequestId, target: EndpointId, until: Moment, now: Moment) {
        let until = self.fallback_due(id).filter(|&due| due > now).map_or(until, |due| due.min(until));
        self.queue.update(id, target, until);
    }

    /// Brings the queue back within its bounds. A request that only waited for a better endpoint is sent, not refused.
    fn make_room(&mut self, newcomer: RequestId, now: Moment) {
        let Some(waiter) = self.queue.get(newcomer) else { return };
        let QueueLimits { max_requests, max_bytes, .. } = self.config.queue;
        let (priority, oversized) = (waiter.request.priority, waiter.bytes() > max_bytes);
        loop {
            let victim = match self.queue.get(newcomer) {
                Some(_) if oversized => Some(newcomer),
                _ if self.queue.bytes() > max_bytes => self.queue.largest_expendable(),
                _ if self.queue.len() > max_requests => self.queue.last_expendable(),
                _ => None,
            };
            let Some(id) = victim else { break };
            self.reconsider(id, false, now);
            if let Some(waiter) = self.queue.get(id) {
                let reason = match waiter.request.priority {
                    _ if waiter.target == EndpointId::NONE => RefusalReason::NoEndpoints,
                    own if own < priority.max(0) => RefusalReason::Shed,
                    _ => RefusalReason::QueueFull,
                };
                self.refuse(id, reason, now);
            }
            self.drop_reservations();
        }
    }
}
