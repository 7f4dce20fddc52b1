//! Deciding requests: at once if possible, else from their pool's queue as soon as something has changed.

use super::{
    Picker,
    config::QueueLimits,
    effect::{Effect, Refusal, RefusalReason},
    pool::{Assignment, Pending, Verdict},
};
use crate::{
    base::{Millis, Moment, RankId, Request, RequestId, Role, WhenLate},
    policy::SLACK,
    queue::{ACUTE_FOR, Order, Waiter},
    server::Kind,
};

/// A pass looks at so many waiters from the front, and at fewer in a large pool, where each look costs more.
const MAX_WINDOW: usize = 32;
const MIN_WINDOW: usize = 2;
const SCORES_PER_PASS: usize = 1024;

/// `at` is always the index of a pool.
impl Picker {
    pub(super) fn arrive(&mut self, id: RequestId, mut request: Request, now: Moment) {
        let is_parked = self.lookup.parked.iter().any(|parked| parked.id == id);
        if self.requests.contains_key(&id) || self.queue_of(id).is_some() || is_parked {
            return;
        }
        request.model =
            self.pools.catalog.listed_name(request.model.as_deref(), request.adapter.as_ref()).or(request.model);
        self.fall_back(id, &mut request, now, now);
        let at = self.pools.for_request(&request);
        let kind = self.pools.all[at].kind_of(&request);
        // Such a request takes nothing from the engine, so neither the queue nor a server's load is a reason to wait.
        if kind != Kind::Inference
            && let Verdict::Route(assignment) =
                self.decide(at, Pending { kind, may_linger: false, ..Pending::new(&request, now) }, now)
        {
            return self.route(at, id, request, kind, assignment, now);
        }
        self.pools.all[at].note_arrival(&request, now);
        if let Some(request) = self.look_up(id, request, now) {
            self.admit(at, id, request, now, now);
        }
    }

    pub(super) fn queue_of(&self, id: RequestId) -> Option<usize> {
        self.pools.all.iter().position(|pool| pool.queue.get(id).is_some())
    }

    pub(super) fn decide(&self, at: usize, pending: Pending, now: Moment) -> Verdict {
        if pending.request.may_overflow && self.is_unserved(pending.request.model.as_deref(), now) {
            return Verdict::Overflow;
        }
        self.pools.all[at].decide(&self.config, &self.pools.catalog, pending, now)
    }

    /// While others wait, a request joins the queue even if it could go, so that it cannot take what is theirs.
    pub(super) fn admit(&mut self, at: usize, id: RequestId, request: Request, arrived: Moment, now: Moment) {
        let pool = &self.pools.all[at];
        let estimates = pool.fleet.estimates(Role::Decode);
        let prefill = match self.decide(at, Pending::new(&request, arrived), now) {
            Verdict::Refuse(reason) => return self.refuse(at, id, reason, now),
            Verdict::Route(assignment) if pool.queue.is_empty() => {
                return self.route(at, id, request, Kind::Inference, assignment, now);
            }
            Verdict::Route(Assignment { pick, .. }) => {
                let reader = pick.prefiller.as_ref().map_or(&pick.candidates[0], |prefiller| &prefiller.candidate);
                estimates
                    .fit
                    .timing
                    .prefill(pick.prompt_tokens.into(), reader.cached_tokens.min(pick.prompt_tokens).into())
            }
            Verdict::Late { .. } | Verdict::Overflow => Millis::ZERO,
            Verdict::Wait { reservation, .. } => reservation.map_or(Millis::ZERO, |(_, it)| it.prefill),
        };
        let order = pool.order(&self.config, &request, prefill, arrived, now);
        let tokens = estimates.size_of(&request).total_tokens().0 as u64;
        let waiter = Waiter { request, arrived, order, deadline: now, target: RankId::default(), tokens, reason: None };
        self.pools.all[at].queue.insert(id, waiter);
        self.pass(at, now);
        self.make_room(id, now);
    }

    /// Takes out a request that has not been decided.
    pub(super) fn withdraw(&mut self, id: RequestId, now: Moment) -> Option<Request> {
        let Some(at) = self.queue_of(id) else { return self.lookup.remove(id) };
        self.pools.all[at].next_pass = Some(now);
        self.pools.all[at].queue.remove(id).map(|waiter| waiter.request)
    }

    pub(super) fn dispatch(&mut self, now: Moment) {
        // A waiter may move to a pool that has had its pass.
        while let Some(at) = self.pools.all.iter().position(|pool| pool.next_deadline().is_some_and(|due| due <= now)) {
            self.pass(at, now);
        }
    }

    /// Looks at the front of the queue, at the first waiters for each rank that has changed, and at the waiters that are
    /// due. Each waiter that stays reserves room on its rank, which those behind it must reckon with.
    fn pass(&mut self, at: usize, now: Moment) {
        let front = self.serve_front(at, now);
        let ranks: Vec<_> = self.pools.all[at].fleet.ranks().map(|rank| rank.id).collect();
        ranks.into_iter().for_each(|rank| self.serve_rank(at, rank, &front, now));
        while let Some((_, id)) = self.pools.all[at].queue.first_deadline().filter(|&(deadline, _)| deadline <= now) {
            self.reconsider(at, id, true, now);
        }
        let pool = &mut self.pools.all[at];
        pool.drop_reservations();
        pool.last_pass = now;
        pool.next_pass = pool.fleet.ranks().filter_map(|rank| rank.next_change(SLACK, now)).min();
    }

    /// Returns the waiters that it looked at last.
    fn serve_front(&mut self, at: usize, now: Moment) -> Vec<RequestId> {
        let window = (SCORES_PER_PASS / self.pools.all[at].fleet.ranks().count().max(1)).clamp(MIN_WINDOW, MAX_WINDOW);
        loop {
            let front = self.pools.all[at].queue.front(window);
            let waiting = self.pools.all[at].queue.len();
            front.iter().for_each(|&id| self.reconsider(at, id, true, now));
            if self.pools.all[at].queue.len() == waiting || waiting <= window {
                return front;
            }
            self.pools.all[at].drop_reservations();
        }
    }

    /// If the rank has changed, this keeps a long queue for other ranks from hiding those who wait for it.
    fn serve_rank(&mut self, at: usize, id: RankId, front: &[RequestId], now: Moment) {
        let pool = &mut self.pools.all[at];
        let Some((rank, _)) = pool.fleet.rank(id) else { return };
        if !std::mem::take(&mut rank.is_dirty) && rank.next_change(SLACK, pool.last_pass).is_none_or(|due| due > now) {
            return;
        }
        while let Some(first) = self.pools.all[at].queue.first_for(id).filter(|first| !front.contains(first)) {
            self.reconsider(at, first, true, now);
            let pool = &mut self.pools.all[at];
            if let Some((waiter, (rank, _))) = pool.queue.get(first).zip(pool.fleet.rank(id)) {
                // If it now waits for another rank, the next in line gets a look in the next pass.
                return rank.is_dirty = waiter.target != id;
            }
        }
    }

    fn reconsider(&mut self, at: usize, id: RequestId, may_linger: bool, now: Moment) {
        self.relocate(at, id, now);
        let Some(&Waiter { ref request, arrived, .. }) = self.pools.all[at].queue.get(id) else { return };
        let fallback_due = request.fallback.as_ref().and_then(|it| Some(arrived + it.after?)).filter(|&due| due > now);
        let is_starving = self.pools.all[at].queue.starving() == Some(id);
        match self.decide(at, Pending { may_linger, is_starving, ..Pending::new(request, arrived) }, now) {
            Verdict::Route(assignment) => {
                if let Some(waiter) = self.pools.all[at].queue.remove(id) {
                    self.route(at, id, waiter.request, Kind::Inference, assignment, now);
                }
            }
            Verdict::Refuse(reason) => self.refuse(at, id, reason, now),
            Verdict::Overflow => {
                self.pools.all[at].queue.remove(id);
                self.effects.push(Effect::Overflow { id });
            }
            Verdict::Late { busy_for, is_miss } => self.miss(at, id, busy_for, is_miss, now),
            Verdict::Wait { reason, reservation, until } => {
                let pool = &mut self.pools.all[at];
                self.effects.extend(pool.queue.note_reason(id, reason).then_some(Effect::Waiting { id, reason }));
                let (target, reservation) = reservation.unwrap_or_default();
                pool.fleet.rank(target).into_iter().for_each(|(rank, _)| rank.reserved += reservation);
                pool.queue.update(id, target, fallback_due.map_or(until, |due| due.min(until)));
            }
        }
    }

    /// Does with a waiter that cannot be on time what its objective says.
    fn miss(&mut self, at: usize, id: RequestId, busy_for: Millis, is_miss: bool, now: Moment) {
        let pool = &mut self.pools.all[at];
        let Some(mut waiter) = pool.queue.remove(id) else { return };
        if is_miss {
            pool.note_miss(&waiter.request, now);
        }
        match waiter.request.when_late {
            WhenLate::Refuse => {
                let retry_after =
                    busy_for.max(Millis::from(ACUTE_FOR) * f64::from(pool.misses.pressure(now).is_acute)).into();
                self.effects.push(Effect::Refuse { id, refusal: Refusal { reason: RefusalReason::Late, retry_after } });
            }
            WhenLate::Overflow if waiter.request.may_overflow => self.effects.push(Effect::Overflow { id }),
            WhenLate::Overflow | WhenLate::Wait => {
                waiter.request.is_late = true;
                waiter.request.when_late = WhenLate::Wait;
                pool.queue.insert(id, Waiter { order: Order::OldestFirst(waiter.arrived), deadline: now, ..waiter });
            }
        }
    }

    /// Moves a waiter to another queue, if it has fallen back to another model or its servers are now in another pool.
    fn relocate(&mut self, at: usize, id: RequestId, now: Moment) {
        let pool = &self.pools.all[at];
        let is_stranded = |waiter: &Waiter| self.pools.all.len() > 1 && !pool.fleet.is_member(waiter.target);
        if pool.queue.get(id).is_some_and(|waiter| waiter.request.fallback.is_some() || is_stranded(waiter))
            && let Some(mut waiter) = self.pools.all[at].queue.remove(id)
        {
            self.fall_back(id, &mut waiter.request, waiter.arrived, now);
            let home = self.pools.for_request(&waiter.request);
            self.pools.all[home].queue.insert(id, Waiter { deadline: now, ..waiter });
        }
    }

    pub(super) fn refuse(&mut self, at: usize, id: RequestId, reason: RefusalReason, now: Moment) {
        self.effects.push(Effect::Refuse { id, refusal: self.pools.all[at].refusal(reason, now) });
        self.pools.all[at].queue.remove(id);
    }

    /// Brings the queues back within their bounds. A request that only waited for a better rank is sent, not refused.
    fn make_room(&mut self, newcomer: RequestId, now: Moment) {
        let QueueLimits { max_requests, max_bytes, .. } = self.config.queue;
        let Some(waiter) = self.queue_of(newcomer).and_then(|at| self.pools.all[at].queue.get(newcomer)) else {
            return;
        };
        let priority = waiter.request.priority;
        let mut oversized = (waiter.bytes() > max_bytes).then_some(newcomer);
        loop {
            let queues = || self.pools.all.iter().map(|pool| &pool.queue);
            let expendable = if queues().map(|queue| queue.bytes).sum::<u64>() > max_bytes {
                queues().filter_map(|queue| queue.largest_expendable()).min()
            } else if queues().map(|queue| queue.len()).sum::<usize>() > max_requests {
                queues().filter_map(|queue| queue.last_expendable()).min()
            } else {
                None
            };
            let Some(id) = oversized.take().or(expendable.map(|(.., id)| id)) else { return };
            let Some(at) = self.queue_of(id) else { return };
            self.reconsider(at, id, false, now);
            if let Some(waiter) = self.pools.all[at].queue.get(id) {
                let reason = match waiter.request.priority {
                    _ if waiter.target == RankId::default() => RefusalReason::NoEndpoints,
                    own if own < priority.max(0) => RefusalReason::Shed,
                    _ => RefusalReason::QueueFull,
                };
                self.refuse(at, id, reason, now);
            }
            self.pools.all[at].drop_reservations();
        }
    }
}
