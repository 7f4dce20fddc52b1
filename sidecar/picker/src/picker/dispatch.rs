//! Deciding requests: at once if possible, else from the queue as soon as something has changed.

use std::{
    net::SocketAddr,
    time::{Duration, Instant},
};

use super::Picker;
use crate::{
    CANDIDATES_KEPT, Effect, Explanation, Pick, Refusal, RefusalReason, Request, RequestId,
    choice::{Choice, Question, Ranking, mix},
    clock::{Moment, ms},
    demand::Size,
    ledger::{Booking, Source},
    pod::{Claims, PodId},
    policy::delay::{self, SLACK_MS},
    queue::{LaneId, Waiter},
};

/// A millisecond of prefill puts a request back in the queue by this many.
const SHORT_FIRST: f64 = 33.0;
/// For how long after a priority was seen the lower ones leave room for it.
const PRIORITY_MEMORY: Duration = Duration::from_secs(60);
/// A pass looks at so many waiters from the front, and at fewer in a large pool, where each look costs more.
const MAX_WINDOW: usize = 32;
const MIN_WINDOW: usize = 2;
const OFFERS_PER_PASS: usize = 1024;

enum Verdict {
    Route(Pick, Size),
    Refuse(RefusalReason),
    /// For the pod at a position, or for there to be one.
    Wait {
        claim: Option<(usize, Claims)>,
        until: Moment,
    },
}

impl Picker {
    /// What would become of a request, were it first in the queue.
    pub fn explain(&self, request: &Request, now: Instant) -> Explanation {
        let now = self.clock.read(now);
        let mut ranking = Ranking::default();
        let (would_wait, refusal) = match self.decide(&mut ranking, request, now, true, now) {
            Verdict::Route(..) => (false, None),
            Verdict::Refuse(reason) => (false, Some(self.refusal(reason, now))),
            Verdict::Wait { .. } => (true, None),
        };
        let question = self.question(request, !self.config.late_binding.is_zero(), now);
        ranking.choose(self.config.policy, &question);
        let candidates = ranking.candidates(&question, usize::MAX);
        Explanation { candidates, would_wait, refusal, prompt_tokens: question.size.tokens as u32 }
    }

    pub(super) fn arrive(&mut self, id: RequestId, request: Request, now: Moment) {
        if self.ledger.contains_key(&id) || self.queue.get(id).is_some() || self.lookup.contains(id) {
            return;
        }
        if request.priority >= self.top_priority.0 || now >= self.top_priority.1 {
            self.top_priority = (request.priority, now + PRIORITY_MEMORY);
        }
        if let Some(request) = self.look_up(id, request, now) {
            self.admit(id, request, now, now);
        }
    }

    pub(super) fn admit(&mut self, id: RequestId, request: Request, arrived: Moment, now: Moment) {
        let verdict = self.with_ranking(|picker, ranking| picker.decide(ranking, &request, arrived, true, now));
        let size = Size::of(&request, &self.pool.norms);
        let work = match verdict {
            Verdict::Refuse(reason) => return self.refuse(id, reason, now),
            Verdict::Route(pick, size) if self.queue.is_empty() => return self.route(id, request, pick, size, now),
            Verdict::Route(pick, _) => crate::engine::prefill(size.tokens, pick.candidates[0].cached_tokens.into()),
            Verdict::Wait { claim, .. } => {
                claim.map_or(0.0, |(_, claim)| claim.prefill_ms / self.pool.norms.slowness.get())
            }
        };
        let rank = arrived.plus_ms((SHORT_FIRST * work).min(ms(self.config.late_binding)));
        let tokens = size.total_tokens() as u64;
        self.queue.insert(id, Waiter { request, arrived, rank, deadline: now, target: PodId::default(), tokens });
        self.pass(now);
        self.make_room(id, now);
    }

    /// Takes out a request that has not been decided.
    pub(super) fn withdraw(&mut self, id: RequestId, now: Moment) -> Option<Request> {
        let Some(waiter) = self.queue.remove(id) else { return self.lookup.remove(id) };
        self.next_pass = Some(now);
        Some(waiter.request)
    }

    /// Something has changed on a pod that may let a waiter go.
    pub(super) fn stir(&mut self, address: SocketAddr, now: Moment) {
        if !self.queue.is_empty()
            && let Some((pod, _)) = self.pool.at(address)
        {
            pod.stirred = true;
            self.next_pass = Some(now);
        }
    }

    /// The pool has changed: those who waited for a pod that is gone, or for any at all, need another look.
    pub(super) fn reconsider_all(&mut self, now: Moment) {
        self.queue.hasten(|target| self.pool.members().iter().all(|pod| pod.id != target), now);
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

    /// Looks at the front of the queue, at the first waiters for each pod that has changed, and at those that are due.
    fn pass(&mut self, now: Moment) {
        let window = (OFFERS_PER_PASS / self.pool.members().len().max(1)).clamp(MIN_WINDOW, MAX_WINDOW);
        let front = loop {
            let (front, waiting) = (self.queue.front(window), self.queue.len());
            front.iter().for_each(|&id| self.reconsider(id, true, now));
            if self.queue.len() == waiting || waiting <= window {
                break front;
            }
            self.drop_claims();
        };
        for position in 0..self.pool.members().len() {
            let pod = &mut self.pool.members_mut()[position];
            if std::mem::take(&mut pod.stirred) || pod.next_change(SLACK_MS, self.last_pass).is_some_and(|at| at <= now)
            {
                let pod = pod.id;
                let mut last = None;
                while let Some(id) = self.queue.first_for(pod).filter(|id| last != Some(*id) && !front.contains(id)) {
                    self.reconsider(id, true, now);
                    // One that stays in the queue ends the search, so that it costs no more in a long queue.
                    if self.queue.get(id).is_some_and(|waiter| waiter.target != pod) {
                        self.pool.members_mut()[position].stirred = true;
                        break;
                    }
                    last = Some(id);
                }
            }
        }
        while let Some(id) = self.due(now) {
            self.reconsider(id, true, now);
        }
        self.drop_claims();
        self.last_pass = now;
        let changes = self.pool.members().iter().filter_map(|pod| pod.next_change(SLACK_MS, now));
        self.next_pass = changes.min().filter(|_| !self.queue.is_empty());
    }

    fn drop_claims(&mut self) {
        self.pool.members_mut().iter_mut().for_each(|pod| pod.claims = Claims::default());
    }

    fn reconsider(&mut self, id: RequestId, may_linger: bool, now: Moment) {
        let verdict = self.with_ranking(|picker, ranking| {
            let waiter = picker.queue.get(id)?;
            Some(picker.decide(ranking, &waiter.request, waiter.arrived, may_linger, now))
        });
        match verdict {
            None => {}
            Some(Verdict::Route(pick, size)) => {
                if let Some(waiter) = self.queue.remove(id) {
                    self.route(id, waiter.request, pick, size, now);
                }
            }
            Some(Verdict::Refuse(reason)) => self.refuse(id, reason, now),
            Some(Verdict::Wait { claim, until }) => {
                let target = claim.map(|(position, claim)| self.pool.members_mut()[position].claim(claim));
                self.queue.update(id, target.unwrap_or_default(), until);
            }
        }
    }

    /// Brings the queue back within its bounds. A request that only waited for a better pod is sent, not refused.
    fn make_room(&mut self, newcomer: RequestId, now: Moment) {
        let Some(request) = self.queue.get(newcomer).map(|waiter| &waiter.request) else { return };
        let (priority, oversized) = (request.priority, request.body_bytes > self.config.queue.max_bytes);
        while self.queue.len() > self.config.queue.max_requests || self.queue.bytes() > self.config.queue.max_bytes {
            let Some(id) = self.queue.most_expendable().map(|id| if oversized { newcomer } else { id }) else { break };
            self.reconsider(id, false, now);
            if let Some(waiter) = self.queue.get(id) {
                let reason = match waiter.request.priority {
                    _ if waiter.target == PodId::default() => RefusalReason::NoEndpoints,
                    own if own < priority.max(0) => RefusalReason::Shed,
                    _ => RefusalReason::QueueFull,
                };
                self.refuse(id, reason, now);
            }
            self.drop_claims();
        }
    }

    fn with_ranking<T>(&mut self, look: impl FnOnce(&Self, &mut Ranking) -> T) -> T {
        let mut ranking = std::mem::take(&mut self.ranking);
        let result = look(self, &mut ranking);
        self.ranking = ranking;
        result
    }

    fn question<'a>(&'a self, request: &'a Request, patient: bool, now: Moment) -> Question<'a> {
        Question {
            pool: &self.pool,
            request,
            size: Size::of(request, &self.pool.norms),
            now,
            patient,
            outranked: request.priority < self.top_priority.0 && now < self.top_priority.1,
            turn: self.turn,
            salt: mix(self.seed, self.turn),
        }
    }

    fn decide(
        &self,
        ranking: &mut Ranking,
        request: &Request,
        arrived: Moment,
        may_linger: bool,
        now: Moment,
    ) -> Verdict {
        let limits = &self.config.queue;
        let (max_wait, timeout) = match request.priority {
            ..0 => (limits.max_wait / 10, RefusalReason::Shed),
            0.. => (limits.max_wait, RefusalReason::QueueTimeout),
        };
        let patient_until = arrived + self.config.late_binding.min(max_wait);
        let question = self.question(request, may_linger && now < patient_until, now);
        let (claim, until, reason) = match ranking.choose(self.config.policy, &question) {
            Choice::Go => {
                let candidates = ranking.candidates(&question, CANDIDATES_KEPT);
                let pick = Pick { candidates, waited: now.since(arrived), prompt_tokens: question.size.tokens as u32 };
                return Verdict::Route(pick, question.size);
            }
            Choice::Wait(offer) => {
                let until = if question.patient { patient_until } else { arrived + max_wait };
                (Some((offer.pod, delay::claim(&question, &offer))), until, timeout)
            }
            Choice::NoEndpoints if self.pool.members().is_empty() => {
                (None, arrived + limits.empty_pool_wait, RefusalReason::NoEndpoints)
            }
            Choice::NoEndpoints => (None, now, RefusalReason::NoEndpoints),
        };
        if now < until { Verdict::Wait { claim, until } } else { Verdict::Refuse(reason) }
    }

    fn route(&mut self, id: RequestId, request: Request, pick: Pick, size: Size, now: Moment) {
        let lane = LaneId::of(&request);
        let source = Source::Picked { lane, model: request.model, streamed: request.streamed };
        let mut booking = Booking::new(pick.candidates[0].address, source, request.prompt, size, now);
        booking.seat(&mut self.pool, now);
        if let Some((pod, _)) = booking.pod(&mut self.pool) {
            pod.health.note_request(now);
        }
        self.ledger.insert(id, booking);
        self.queue.charge(lane, size.total_tokens() as i64);
        self.turn += 1;
        self.effects.push(Effect::Route { id, pick });
    }

    fn refuse(&mut self, id: RequestId, reason: RefusalReason, now: Moment) {
        self.effects.push(Effect::Refuse { id, refusal: self.refusal(reason, now) });
        self.queue.remove(id);
    }

    /// The longer the queue has stood, the less use there is in coming back soon.
    fn refusal(&self, reason: RefusalReason, now: Moment) -> Refusal {
        let longest_wait = now.since(self.queue.first_arrival().unwrap_or(now));
        Refusal { reason, retry_after: Duration::from_secs((longest_wait.as_secs() / 2).clamp(1, 30)) }
    }
}
