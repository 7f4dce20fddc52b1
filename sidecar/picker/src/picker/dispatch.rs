//! Deciding requests: at once if possible, else from the queue as soon as something has changed.

use std::net::SocketAddr;

use super::{
    Picker,
    verdict::{Case, Verdict},
};
use crate::{
    RefusalReason, Request, RequestId,
    clock::{Moment, ms},
    demand::Size,
    engine,
    pod::{Claims, PodId},
    policy::room::SLACK_MS,
    queue::Waiter,
};

/// A millisecond of prefill puts a request back in the queue by this many, up to a limit.
const SHORT_FIRST: f64 = 33.0;
const MAX_SETBACK_MS: f64 = 10_000.0;
/// A pass looks at so many waiters from the front, and at fewer in a large pool, where each look costs more.
const MAX_WINDOW: usize = 32;
const MIN_WINDOW: usize = 2;
const OFFERS_PER_PASS: usize = 1024;

impl Picker {
    pub(super) fn arrive(&mut self, id: RequestId, request: Request, now: Moment) {
        if self.ledger.contains_key(&id) || self.queue.get(id).is_some() || self.lookup.contains(id) {
            return;
        }
        self.note_priority(request.priority, now);
        if let Some(request) = self.look_up(id, request, now) {
            self.admit(id, request, now, now);
        }
    }

    /// While others wait, a request joins the queue even if it could go, so that it cannot take what is theirs.
    pub(super) fn admit(&mut self, id: RequestId, request: Request, arrived: Moment, now: Moment) {
        let case = Case { request: &request, arrived, may_linger: true };
        let work = match self.with_ranking(|picker, ranking| picker.decide(ranking, case, now)) {
            Verdict::Refuse(reason) => return self.refuse(id, reason, now),
            Verdict::Route(pick) if self.queue.is_empty() => return self.route(id, request, pick, now),
            Verdict::Route(pick) => engine::prefill(pick.prompt_tokens.into(), pick.candidates[0].cached_tokens.into()),
            Verdict::Wait { claim: Some((_, claim)), .. } => claim.prefill_ms / self.pool.norms.slowness.get(),
            Verdict::Wait { claim: None, .. } => 0.0,
        };
        let rank = arrived.plus_ms((SHORT_FIRST * work).min(MAX_SETBACK_MS).min(ms(self.config.late_binding)));
        let tokens = Size::of(&request, &self.pool.norms).total_tokens() as u64;
        self.queue.insert(id, Waiter { request, arrived, rank, deadline: now, target: PodId::NONE, tokens });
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
    pub(super) fn reconsider_stranded(&mut self, now: Moment) {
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
    /// Each that stays lays claim to its pod, which those behind it must reckon with.
    fn pass(&mut self, now: Moment) {
        let front = self.serve_front(now);
        for position in 0..self.pool.members().len() {
            let pod = &mut self.pool.members_mut()[position];
            let timed = pod.next_change(SLACK_MS, self.last_pass).is_some_and(|at| at <= now);
            if std::mem::take(&mut pod.stirred) || timed {
                self.serve_pod(position, &front, now);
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

    /// Returns those that it looked at last.
    fn serve_front(&mut self, now: Moment) -> Vec<RequestId> {
        let window = (OFFERS_PER_PASS / self.pool.members().len().max(1)).clamp(MIN_WINDOW, MAX_WINDOW);
        loop {
            let (front, waiting) = (self.queue.front(window), self.queue.len());
            front.iter().for_each(|&id| self.reconsider(id, true, now));
            if self.queue.len() == waiting || waiting <= window {
                return front;
            }
            self.drop_claims();
        }
    }

    /// Keeps a long queue for one model or pod from hiding those who wait for another.
    fn serve_pod(&mut self, position: usize, front: &[RequestId], now: Moment) {
        let pod = self.pool.members()[position].id;
        while let Some(id) = self.queue.first_for(pod).filter(|id| !front.contains(id)) {
            self.reconsider(id, true, now);
            if let Some(waiter) = self.queue.get(id) {
                // If it now waits for another pod, the next in line gets a look in the next pass.
                self.pool.members_mut()[position].stirred = waiter.target != pod;
                return;
            }
        }
    }

    fn drop_claims(&mut self) {
        self.pool.members_mut().iter_mut().for_each(|pod| pod.claims = Claims::default());
    }

    fn reconsider(&mut self, id: RequestId, may_linger: bool, now: Moment) {
        let verdict = self.with_ranking(|picker, ranking| {
            let Waiter { request, arrived, .. } = picker.queue.get(id)?;
            Some(picker.decide(ranking, Case { request, arrived: *arrived, may_linger }, now))
        });
        match verdict {
            None => {}
            Some(Verdict::Route(pick)) => {
                if let Some(waiter) = self.queue.remove(id) {
                    self.route(id, waiter.request, pick, now);
                }
            }
            Some(Verdict::Refuse(reason)) => self.refuse(id, reason, now),
            Some(Verdict::Wait { claim, until }) => {
                let target = claim.map(|(position, claim)| self.pool.members_mut()[position].claim(claim));
                self.queue.update(id, target.unwrap_or(PodId::NONE), until);
            }
        }
    }

    /// Brings the queue back within its bounds. A request that only waited for a better pod is sent, not refused.
    fn make_room(&mut self, newcomer: RequestId, now: Moment) {
        let Some(request) = self.queue.get(newcomer).map(|waiter| &waiter.request) else { return };
        let (priority, oversized) = (request.priority, request.body_bytes > self.config.queue.max_bytes);
        while self.queue.len() > self.config.queue.max_requests || self.queue.bytes() > self.config.queue.max_bytes {
            let victim = self.queue.get(newcomer).filter(|_| oversized).map(|_| newcomer);
            let Some(id) = victim.or_else(|| self.queue.most_expendable()) else { break };
            self.reconsider(id, false, now);
            if let Some(waiter) = self.queue.get(id) {
                let reason = match waiter.request.priority {
                    _ if waiter.target == PodId::NONE => RefusalReason::NoEndpoints,
                    own if own < priority.max(0) => RefusalReason::Shed,
                    _ => RefusalReason::QueueFull,
                };
                self.refuse(id, reason, now);
            }
            self.drop_claims();
        }
    }
}
