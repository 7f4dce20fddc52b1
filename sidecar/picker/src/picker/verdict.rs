//! The verdict on one request, and carrying it out.

use std::time::{Duration, Instant};

use super::Picker;
use crate::{
    CANDIDATES_KEPT, Effect, Explanation, Pick, Refusal, RefusalReason, Request, RequestId,
    choice::{Choice, Question, Ranking, mix},
    clock::Moment,
    demand::Size,
    ledger::{Booking, Source},
    pod::Claims,
    policy::room,
    queue::LaneId,
};

/// For how long after a priority was seen the lower ones leave room for it.
const PRIORITY_MEMORY: Duration = Duration::from_secs(60);
/// A request with a negative priority may wait this many times less than others.
const SHED_SOONER: u32 = 10;

pub(super) enum Verdict {
    Route(Pick),
    Refuse(RefusalReason),
    /// For the pod at a position, or for there to be one.
    Wait {
        claim: Option<(usize, Claims)>,
        until: Moment,
    },
}

/// A request that is up for a verdict.
#[derive(Clone, Copy)]
pub(super) struct Case<'a> {
    pub request: &'a Request,
    pub arrived: Moment,
    /// False if the queue needs its place, so that it must not wait merely for a better pod.
    pub may_linger: bool,
}

impl Picker {
    /// What would become of a request, were it first in the queue.
    pub fn explain(&self, request: &Request, now: Instant) -> Explanation {
        let now = self.clock.read(now);
        let (case, mut ranking) = (Case { request, arrived: now, may_linger: true }, Ranking::default());
        let verdict = self.decide(&mut ranking, case, now);
        let question = self.question(case, now);
        ranking.choose(self.config.policy, &question);
        Explanation {
            candidates: ranking.candidates(&question, usize::MAX),
            would_wait: matches!(verdict, Verdict::Wait { .. }),
            refusal: if let Verdict::Refuse(reason) = verdict { Some(self.refusal(reason, now)) } else { None },
            prompt_tokens: question.size.tokens as u32,
        }
    }

    pub(super) fn note_priority(&mut self, priority: i32, now: Moment) {
        if priority >= self.top_priority.0 || now >= self.top_priority.1 {
            self.top_priority = (priority, now + PRIORITY_MEMORY);
        }
    }

    /// Lends the picker's buffers to a look at the picker.
    pub(super) fn with_ranking<T>(&mut self, look: impl FnOnce(&Self, &mut Ranking) -> T) -> T {
        let mut ranking = std::mem::take(&mut self.ranking);
        let result = look(self, &mut ranking);
        self.ranking = ranking;
        result
    }

    pub(super) fn decide(&self, ranking: &mut Ranking, case: Case, now: Moment) -> Verdict {
        let question = self.question(case, now);
        let (claim, until, reason) = match ranking.choose(self.config.policy, &question) {
            Choice::Go => {
                return Verdict::Route(Pick {
                    candidates: ranking.candidates(&question, CANDIDATES_KEPT),
                    waited: now.since(case.arrived),
                    prompt_tokens: question.size.tokens as u32,
                });
            }
            Choice::Wait(offer) => {
                let until = if question.patient { self.patient_until(case) } else { self.give_up_at(case) };
                let reason = if case.request.priority < 0 { RefusalReason::Shed } else { RefusalReason::QueueTimeout };
                (Some((offer.pod, room::claim(&question, &offer))), until, reason)
            }
            Choice::NoEndpoints if self.pool.members().is_empty() => {
                (None, case.arrived + self.config.queue.empty_pool_wait, RefusalReason::NoEndpoints)
            }
            Choice::NoEndpoints => (None, now, RefusalReason::NoEndpoints),
        };
        if now < until { Verdict::Wait { claim, until } } else { Verdict::Refuse(reason) }
    }

    fn question<'a>(&'a self, case: Case<'a>, now: Moment) -> Question<'a> {
        Question {
            pool: &self.pool,
            request: case.request,
            size: Size::of(case.request, &self.pool.norms),
            now,
            waited_ms: now.ms_since(case.arrived),
            patient: case.may_linger && now < self.patient_until(case),
            outranked: case.request.priority < self.top_priority.0 && now < self.top_priority.1,
            outranks: self.queue.has_lower_than(case.request.priority),
            turn: self.turn,
            salt: mix(self.seed, self.turn),
        }
    }

    fn patient_until(&self, case: Case) -> Moment {
        (case.arrived + self.config.late_binding).min(self.give_up_at(case))
    }

    fn give_up_at(&self, case: Case) -> Moment {
        let max_wait = self.config.queue.max_wait;
        case.arrived + if case.request.priority < 0 { max_wait / SHED_SOONER } else { max_wait }
    }

    pub(super) fn route(&mut self, id: RequestId, request: Request, pick: Pick, now: Moment) {
        let outranks = self.queue.has_lower_than(request.priority);
        let (lane, size) = (LaneId::of(&request), Size::of(&request, &self.pool.norms));
        let source = Source::Picked { lane, model: request.model, streamed: request.streamed };
        let mut booking = Booking::new(pick.candidates[0].address, source, request.prompt, size, now);
        booking.seat(&mut self.pool, now);
        if let Some((pod, _)) = booking.pod(&mut self.pool) {
            pod.health.note_request(now);
            if outranks {
                pod.backlog.shield_last(request.priority, request.streamed);
            }
        }
        self.ledger.insert(id, booking);
        self.queue.charge(lane, size.total_tokens() as i64);
        self.turn += 1;
        self.effects.push(Effect::Route { id, pick });
    }

    pub(super) fn refuse(&mut self, id: RequestId, reason: RefusalReason, now: Moment) {
        self.effects.push(Effect::Refuse { id, refusal: self.refusal(reason, now) });
        self.queue.remove(id);
    }

    /// The longer the queue has stood, the less use there is in coming back soon.
    fn refusal(&self, reason: RefusalReason, now: Moment) -> Refusal {
        let longest_wait = now.since(self.queue.first_arrival().unwrap_or(now));
        Refusal { reason, retry_after: Duration::from_secs((longest_wait.as_secs() / 2).clamp(1, 30)) }
    }
}
