//! The verdict on one request, and carrying it out.

use std::time::{Duration, Instant};

use super::{Picker, pair::Plan};
use crate::{
    CANDIDATES_KEPT, Candidate, Directions, Effect, Explanation, Generation, Pick, Refusal, RefusalReason, Request,
    RequestId, WaitReason,
    clock::Moment,
    disaggregation::Part,
    endpoint::{EndpointState, Reservation},
    estimates::PoolEstimates,
    in_flight::{InFlight, Kind, Source, Tie},
    policy::{ScoringContext, mix, room},
    queue::FlowId,
    ranking::{Choice, Rankings},
    size::Size,
};

/// For how long after a priority was seen the lower ones leave room for it.
const PRIORITY_MEMORY: Duration = Duration::from_secs(60);
/// A request with a negative priority may wait this many times less than others.
const SHED_SOONER: u32 = 10;
/// Conversations go quiet with no event, so a deferred request gets another look this often.
const DEFERRAL_STEP: Duration = Duration::from_millis(250);

pub(super) struct Assignment {
    pub pick: Pick,
    /// That of the first candidate.
    pub position: usize,
    pub prefiller: Option<(usize, Candidate)>,
    /// See [`Tie::Cache`].
    pub is_drawn: bool,
}

pub(super) enum Verdict {
    Route(Assignment),
    Refuse(RefusalReason),
    Wait {
        reason: WaitReason,
        /// On the endpoint at a position. A request that waits for any endpoint reserves nothing, and holds up nobody.
        reservation: Option<(usize, Reservation)>,
        until: Moment,
    },
}

/// A request that is up for a verdict.
#[derive(Clone, Copy)]
pub(super) struct Pending<'a> {
    pub request: &'a Request,
    pub rank: Option<u16>,
    pub conversation: Option<u64>,
    pub kind: Kind,
    pub generation: Generation,
    pub arrived: Moment,
    /// False if the queue needs its place, so that it must not wait merely for a better endpoint.
    pub may_linger: bool,
}

impl<'a> Pending<'a> {
    pub fn new(request: &'a Request, arrived: Moment) -> Self {
        let Request { rank, conversation, generation, .. } = *request;
        Self { request, rank, conversation, generation, kind: Kind::Inference, arrived, may_linger: true }
    }
}

impl Picker {
    /// What would become of a request, were it first in the queue.
    pub fn explain(&self, request: &Request, now: Instant) -> Explanation {
        let now = self.clock.read(now);
        let model = self.pool.listed_name(request.model.as_deref(), request.adapter.as_ref());
        let request = &Request { model: model.or_else(|| request.model.clone()), ..request.clone() };
        let (pending, mut ranking) = (Pending::new(request, now), Rankings::default());
        let verdict = self.decide(&mut ranking, pending, now);
        let context = self.context(pending, now);
        ranking.whole.choose(self.config.policy, &context);
        Explanation {
            candidates: ranking.whole.candidates(&context, usize::MAX),
            would_wait: matches!(verdict, Verdict::Wait { .. }),
            refusal: if let Verdict::Refuse(reason) = verdict { Some(self.refusal(reason, now)) } else { None },
            prompt_tokens: context.size.tokens.whole(),
        }
    }

    pub(super) fn note_priority(&mut self, request: &Request, now: Moment) {
        let top = &mut self.pool.estimates_mut(self.pool.family_of(request.model.as_deref())).top_priority;
        if request.priority >= top.0 || now >= top.1 {
            *top = (request.priority, now + PRIORITY_MEMORY);
        }
    }

    pub(super) fn estimates_for(&self, request: &Request) -> &PoolEstimates {
        self.pool.estimates(self.pool.family_of(request.model.as_deref()))
    }

    /// Lends the picker's buffers to a look at the picker.
    pub(super) fn with_ranking<T>(&mut self, look: impl FnOnce(&Self, &mut Rankings) -> T) -> T {
        let mut ranking = std::mem::take(&mut self.ranking);
        let result = look(self, &mut ranking);
        self.ranking = ranking;
        result
    }

    pub(super) fn decide(&self, rankings: &mut Rankings, pending: Pending, now: Moment) -> Verdict {
        let context = self.context(pending, now);
        let Plan { part, choice, prefiller } = self.plan(rankings, &context, pending.generation);
        let context = context.for_part(part);
        let (reason, reservation, until) = match choice {
            Choice::Go(best) => {
                let ranking = if part == Part::Whole { &mut rankings.whole } else { &mut rankings.decode };
                let (candidates, waited) = (ranking.candidates(&context, CANDIDATES_KEPT), now.since(pending.arrived));
                let (_, prompt_tokens) = ranking.tokens(&context, &best);
                return Verdict::Route(Assignment {
                    pick: Pick { candidates, waited, prompt_tokens, ..Pick::default() },
                    position: best.position,
                    prefiller,
                    is_drawn: ranking.has_colder_than(&best),
                });
            }
            Choice::Wait(prospect, reason) => {
                let until = if context.patient { self.patient_until(pending) } else { self.give_up_at(pending) };
                (reason, Some((prospect.position, room::reservation(&context, &prospect))), until)
            }
            Choice::Defer(_) => {
                let until = (now + DEFERRAL_STEP).min(self.patient_until(pending));
                return Verdict::Wait { reason: WaitReason::CacheRoom, reservation: None, until };
            }
            Choice::Asleep => (WaitReason::Waking, None, self.give_up_at(pending)),
            Choice::NoEndpoints if self.awaits_a_pod(pending.request.model.as_deref(), part) => {
                (WaitReason::Endpoint, None, pending.arrived + self.config.queue.empty_pool_wait)
            }
            Choice::NoEndpoints => (WaitReason::Endpoint, None, now),
        };
        match reservation {
            _ if now < until => Verdict::Wait { reason, reservation, until },
            None => Verdict::Refuse(RefusalReason::NoEndpoints),
            Some(_) if pending.request.priority < 0 => Verdict::Refuse(RefusalReason::Shed),
            Some(_) => Verdict::Refuse(RefusalReason::QueueTimeout),
        }
    }

    fn awaits_a_pod(&self, model: Option<&str>, part: Part) -> bool {
        self.pool.lacks(part, model) || model.is_some_and(|model| self.pool.is_absent(model))
    }

    fn context<'a>(&'a self, pending: Pending<'a>, now: Moment) -> ScoringContext<'a> {
        let estimates = self.estimates_for(pending.request);
        let outranked = pending.request.priority < estimates.top_priority.0 && now < estimates.top_priority.1;
        ScoringContext {
            pool: &self.pool,
            estimates,
            request: pending.request,
            rank: pending.rank,
            conversation: pending.conversation,
            kind: pending.kind,
            part: Part::Whole,
            failed: self.retries.failures_of(&pending.request.prompt),
            queued: self.queue.len(),
            contended: outranked || self.queue.has_several_flows(),
            size: Size::of(pending.request, estimates),
            now,
            waited: now.ms_since(pending.arrived),
            patient: pending.may_linger && now < self.patient_until(pending),
            may_defer: self.impatience.bearable(now),
            outranked,
            outranks: self.queue.has_lower_than(pending.request.priority),
            turn: self.turn,
            salt: mix(self.seed, self.turn),
        }
    }

    fn patient_until(&self, pending: Pending) -> Moment {
        (pending.arrived + self.config.late_binding).min(self.give_up_at(pending))
    }

    fn give_up_at(&self, pending: Pending) -> Moment {
        let max_wait = self.config.queue.max_wait;
        pending.arrived + if pending.request.priority < 0 { max_wait / SHED_SOONER } else { max_wait }
    }

    pub(super) fn route(&mut self, id: RequestId, request: Request, kind: Kind, assignment: Assignment, now: Moment) {
        let Assignment { mut pick, position, prefiller, is_drawn } = assignment;
        let outranks = self.queue.has_lower_than(request.priority);
        let family = self.pool.family_of(request.model.as_deref());
        let (flow, size) = (FlowId::new(&request, family), Size::of(&request, self.pool.estimates(family)));
        let tie = if request.subset.as_ref().is_some_and(|subset| subset.len() == 1) || request.rank.is_some() {
            Tie::Pinned
        } else if is_drawn {
            Tie::Cache
        } else {
            Tie::None
        };
        let waited = pick.waited.into();
        let source = Source::Picked { flow, model: request.model, streamed: request.streamed, kind, tie, waited };
        let mut in_flight = InFlight::new(pick.candidates[0].address, source, request.prompt, size, now);
        let endpoint = &self.pool.members()[position];
        let (endpoint_id, is_inference) = (endpoint.id(), kind != Kind::Auxiliary);
        let mut directions = if is_inference { directions(endpoint, request.session) } else { Directions::default() };
        directions.rank.take_if(|_| request.rank.is_some());
        (in_flight.rank, in_flight.session, in_flight.background) =
            (Some(endpoint.rank()), request.session, request.is_background);
        in_flight.lineage = crate::pool::Lineage { session: request.conversation, priority: request.priority };
        if let Some((position, candidate)) = prefiller {
            let directions = self::directions(&self.pool.members()[position], request.session);
            pick.prefiller = Some(self.begin_prefill(id, &mut in_flight, (position, candidate), directions, now));
        }
        in_flight.place(&mut self.pool, now);
        if kind == Kind::Inference {
            self.pool.note_request(endpoint_id, now);
            if outranks && in_flight.part == Part::Whole {
                self.pool.members_mut()[position].shield_latest(request.priority, request.streamed);
            }
        }
        pick.directions = directions;
        pick.pace = in_flight.pace(&mut self.pool);
        self.requests.insert(id, in_flight);
        self.queue.charge(flow, size.total_tokens().0 as i64);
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

/// A client's own `session` leaves no place for a tag.
fn directions(endpoint: &EndpointState, session: Option<u64>) -> Directions {
    Directions {
        rank: (endpoint.ranks() > 1).then(|| endpoint.rank()),
        tagging: endpoint.cache().feed.tagging().filter(|_| session.is_none()),
    }
}
