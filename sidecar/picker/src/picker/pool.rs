//! The servers of one base model, the requests that wait for them, and the verdict on one request.

use std::{cmp::Reverse, net::SocketAddr, sync::Arc, time::Duration};

use super::{
    config::Config,
    effect::{CANDIDATES_KEPT, Pick, Prefiller, Refusal, RefusalReason},
};
use crate::{
    base::{Millis, Moment, RankId, Request, Role, WaitReason, WhenLate},
    capacity::Reservation,
    models::Catalog,
    policy::{self, Context, Mechanism, Ranking, mix},
    queue::{FlowId, Impatience, Misses, Order, Queue, Rivals},
    server::{Demand, Fleet, Kind},
};

/// A request with a negative priority may wait this many times less than others.
const SHED_SOONER: u32 = 10;
/// A millisecond of prefill puts a request back in the queue by this many, up to a limit.
const SHORT_FIRST: f64 = 33.0;
const MAX_SETBACK: Millis = Millis(10_000.0);
/// Conversations go quiet with no event, so a deferred request gets another look this often.
const DEFERRAL_STEP: Duration = Duration::from_millis(250);

/// Pools differ in speed and in traffic, and share only the limits on how much may wait.
#[derive(Debug, Default)]
pub(super) struct ModelPool {
    /// The names of the base model. A pool outlives its servers, so that what was learnt holds after scaling from zero.
    pub names: Vec<Arc<str>>,
    pub fleet: Fleet,
    pub queue: Queue,
    pub impatience: Impatience,
    pub rivals: Rivals,
    pub misses: Misses,
    pub demand: Demand,
    /// How many requests have been routed.
    pub turn: u64,
    /// When the queue was last gone through, and when time alone next makes that worthwhile.
    pub last_pass: Moment,
    pub next_pass: Option<Moment>,
}

/// A request that is up for a verdict.
#[derive(Clone, Copy)]
pub(super) struct Pending<'a> {
    pub request: &'a Request,
    pub kind: Kind,
    pub arrived: Moment,
    /// False if the queue needs its place, so that it must not wait merely for a better rank.
    pub may_linger: bool,
    /// Whether it has been passed over for so long that it yields to nobody.
    pub is_starving: bool,
}

impl<'a> Pending<'a> {
    pub fn new(request: &'a Request, arrived: Moment) -> Self {
        Self { request, kind: Kind::Inference, arrived, may_linger: true, is_starving: false }
    }
}

pub(super) enum Verdict {
    Route(Assignment),
    Refuse(RefusalReason),
    Overflow,
    /// It cannot be on time, and its best rank is busy for so long. It is a miss of the pool's unless no rank could have
    /// met its targets at any load.
    Late {
        busy_for: Millis,
        is_miss: bool,
    },
    /// A request that waits for no rank in particular reserves nothing, and holds up nobody.
    Wait {
        reason: WaitReason,
        reservation: Option<(RankId, Reservation)>,
        until: Moment,
    },
}

pub(super) struct Assignment {
    pub pick: Pick,
    /// The ranks of the first candidate, and of the prefiller.
    pub rank: RankId,
    pub prefiller: Option<RankId>,
    pub is_drawn_by_cache: bool,
    pub is_late: bool,
}

impl ModelPool {
    pub fn decide(&self, config: &Config, catalog: &Catalog, pending: Pending, now: Moment) -> Verdict {
        let context = self.context(config, catalog, pending, now);
        let (mut ranking, prefill) = policy::choose(config.policy, config.disaggregation, context);
        let Some(reason) = ranking.wait else {
            let waited = now.since(pending.arrived);
            return assign(&mut ranking, prefill, waited)
                .map_or(Verdict::Refuse(RefusalReason::NoEndpoints), Verdict::Route);
        };
        if let Some(late) = lateness(&ranking) {
            return late;
        }
        let next_change = ranking.next_change();
        let until = match reason {
            WaitReason::CacheRoom => {
                let until = (now + DEFERRAL_STEP).min(next_change).min(patient_until(config, pending));
                return Verdict::Wait { reason, reservation: None, until };
            }
            // Only the request's subset stands in its way, which no new server will be in.
            WaitReason::Endpoint if ranking.context.servers().next().is_some() => now,
            WaitReason::Endpoint => pending.arrived + config.queue.empty_pool_wait,
            WaitReason::Prefills | WaitReason::Capacity if context.is_patient => patient_until(config, pending),
            _ => give_up_at(config, pending),
        };
        let reserved = |best| {
            if ranking.is_closed() { Reservation::default() } else { policy::reservation(&ranking.context, &best) }
        };
        match ranking.best.map(|best| (best.rank.id, reserved(best))) {
            reservation if now < until => Verdict::Wait { reason, reservation, until: until.min(next_change) },
            None => Verdict::Refuse(RefusalReason::NoEndpoints),
            Some(_) if pending.request.priority < 0 => Verdict::Refuse(RefusalReason::Shed),
            Some(_) => Verdict::Refuse(RefusalReason::QueueTimeout),
        }
    }

    pub fn context<'a>(
        &'a self,
        config: &Config,
        catalog: &'a Catalog,
        pending: Pending<'a>,
        now: Moment,
    ) -> Context<'a> {
        let Pending { request, kind, arrived, may_linger, is_starving } = pending;
        let estimates = self.fleet.estimates(Role::Decode);
        Context {
            fleet: &self.fleet,
            estimates,
            request,
            serving: catalog.serving(request.model.as_deref()),
            is_adapter: request.model.as_ref().is_some_and(|model| catalog.may_be_adapter(model)),
            kind,
            part: Default::default(),
            revision: None,
            size: estimates.size_of(request),
            failed: self.fleet.retries.failures_of(&request.prompt),
            queued: self.queue.len(),
            is_contended: request.slo.is_some() || self.rivals.compete(now) || self.queue.has_several_flows(),
            is_outranked: (request.is_late || self.rivals.outrank(request.priority, now))
                && !is_starving
                && config.uses(Mechanism::Headroom),
            outranks: self.queue.has_lower_than(request.priority),
            deprives: self.misses.is_deprived_by(FlowId::of(request), &self.queue, now),
            has_replicas: self.rivals.include_replicas(now),
            pressure: self.misses.pressure(now),
            now,
            waited: now.ms_since(arrived),
            is_patient: may_linger && now < patient_until(config, pending),
            may_defer: self.impatience.bearable(FlowId::of(request), now),
            turn: self.turn,
            salt: mix(config.seed, self.turn),
            without: config.without,
        }
    }

    /// The place in its flow of a request that needs so much `prefill`.
    pub fn order(&self, config: &Config, request: &Request, prefill: Millis, arrived: Moment, now: Moment) -> Order {
        let flow = FlowId::of(request);
        let setback = prefill * SHORT_FIRST * f64::from(config.uses(Mechanism::ShortFirst));
        if request.open_slo().is_some() {
            // Its target bounds its wait. A conversation that is under way goes before a new one that costs as much.
            let is_under_way = self.fleet.conversations.find(request).is_some();
            Order::OldestFirst(arrived + if is_under_way { setback * 0.5 } else { setback })
        } else if self.impatience.wants_newest_first(flow, now) && config.uses(Mechanism::NewestFirst) {
            Order::NewestFirst(Reverse(arrived))
        } else {
            let longest = MAX_SETBACK.min(config.late_binding.into()).min(self.impatience.bearable(flow, now));
            Order::OldestFirst(arrived + setback.min(longest))
        }
    }

    pub fn kind_of(&self, request: &Request) -> Kind {
        let tokens = self.fleet.estimates(Role::Decode).tokens(request.prompt.bytes());
        let fits =
            || self.fleet.ranks().any(|rank| rank.cache.known_capacity.is_none_or(|capacity| tokens <= capacity));
        match request.is_auxiliary {
            true => Kind::Auxiliary,
            false if fits() => Kind::Inference,
            false => Kind::Oversized,
        }
    }

    pub fn note_arrival(&mut self, request: &Request, now: Moment) {
        self.rivals.note(FlowId::of(request), now);
        // A retry has been counted at its first attempt.
        if !request.is_late {
            self.demand.add(self.fleet.estimates(Role::Decode).size_of(request), &self.fleet, now);
        }
        if request.open_slo().is_some() {
            self.misses.note_request(now);
        }
    }

    pub fn note_miss(&mut self, request: &Request, now: Moment) {
        self.misses.note_miss(FlowId::of(request), &self.queue, now);
    }

    /// The longer the queue has stood, the less use there is in coming back soon.
    pub fn refusal(&self, reason: RefusalReason, now: Moment) -> Refusal {
        let longest_wait = now.since(self.queue.first_arrival().unwrap_or(now));
        Refusal { reason, retry_after: Duration::from_secs((longest_wait.as_secs() / 2).clamp(1, 30)) }
    }

    /// Something has changed on a server that may let a waiter go.
    pub fn mark_dirty(&mut self, address: SocketAddr, now: Moment) {
        if !self.queue.is_empty() {
            self.fleet
                .member_mut(address)
                .into_iter()
                .flat_map(|server| &mut server.ranks)
                .for_each(|rank| rank.is_dirty = true);
            self.next_pass = Some(now);
        }
    }

    /// When the queue next needs a pass.
    pub fn next_deadline(&self) -> Option<Moment> {
        self.queue.first_deadline().map(|(deadline, _)| deadline.min(self.next_pass.unwrap_or(deadline)))
    }

    pub fn drop_reservations(&mut self) {
        self.fleet.ranks_mut().for_each(|rank| rank.reserved = Reservation::default());
    }
}

/// The verdict on a request that cannot go now, if its objective has one. A request that is late already has none, unless
/// it is a retry of one that does not wait.
fn lateness(ranking: &Ranking) -> Option<Verdict> {
    let context = &ranking.context;
    let is_retry = context.request.is_late && context.request.when_late != WhenLate::Wait;
    (ranking.is_closed() && (context.slo().is_some() || is_retry)).then(|| Verdict::Late {
        busy_for: ranking.best.map_or(Millis::ZERO, |best| best.rank.backlog.remaining(context.now)),
        is_miss: ranking.best.is_some_and(|best| policy::is_attainable(context, &best)),
    })
}

fn assign(ranking: &mut Ranking, prefill: Option<Ranking>, waited: Duration) -> Option<Assignment> {
    let best = ranking.best?;
    let prefiller_rank = prefill.as_ref().and_then(|prefill| prefill.best).map(|best| best.rank.id);
    let prefiller = prefill.and_then(|mut prefill| {
        let best = prefill.best?;
        let candidate = prefill.candidates(1).pop()?;
        let ranks = best.server.ranks.len() as u16;
        Some(Box::new(Prefiller { candidate, directions: prefill.directions(&best), ranks, expected: Duration::ZERO }))
    });
    let pick = Pick {
        other_rank: ranking.other_rank().map(Box::new),
        candidates: ranking.candidates(CANDIDATES_KEPT),
        directions: ranking.directions(&best),
        prefiller,
        waited,
        prompt_tokens: ranking.tokens(&best).1,
        ..Pick::default()
    };
    Some(Assignment {
        pick,
        rank: best.rank.id,
        prefiller: prefiller_rank,
        is_drawn_by_cache: ranking.is_drawn_by_cache(),
        is_late: ranking.is_closed(),
    })
}

/// A request with targets keeps most of its time for a rank that has room.
fn patient_until(config: &Config, pending: Pending) -> Moment {
    let share_of_target = pending.request.open_slo().map_or(Duration::MAX, |slo| slo.ttft / 3);
    (pending.arrived + config.late_binding.min(share_of_target)).min(give_up_at(config, pending))
}

fn give_up_at(config: &Config, pending: Pending) -> Moment {
    let Request { priority, max_wait, .. } = *pending.request;
    let limit = config.queue.max_wait / if priority < 0 { SHED_SOONER } else { 1 };
    pending.arrived + limit.min(max_wait.unwrap_or(limit))
}
