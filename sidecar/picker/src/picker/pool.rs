//! The servers of one base model, the requests that wait for them, and the verdict on one request.

use std::{net::SocketAddr, sync::Arc, time::Duration};

use super::{
    config::Config,
    effect::{CANDIDATES_KEPT, Pick, Prefiller, Refusal, RefusalReason},
};
use crate::{
    base::{Moment, RankId, Request, Role, WaitReason},
    capacity::Reservation,
    models::Catalog,
    policy::{self, Context, Mechanism, Ranking, mix},
    queue::{FlowId, Impatience, Queue, Rivals},
    server::{Fleet, Kind},
};

/// A request with a negative priority may wait this many times less than others.
const SHED_SOONER: u32 = 10;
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
}

pub(super) enum Verdict {
    Route(Assignment),
    Refuse(RefusalReason),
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
        let until = match reason {
            WaitReason::CacheRoom => {
                let until = (now + DEFERRAL_STEP).min(patient_until(config, pending));
                return Verdict::Wait { reason, reservation: None, until };
            }
            WaitReason::Prefills | WaitReason::Capacity if context.is_patient => patient_until(config, pending),
            WaitReason::Prefills | WaitReason::Capacity | WaitReason::Waking => give_up_at(config, pending),
            // Only the request's subset stands in its way, which no new server will be in.
            WaitReason::Endpoint if ranking.context.servers().next().is_some() => now,
            WaitReason::Endpoint => pending.arrived + config.queue.empty_pool_wait,
        };
        let reservation = ranking.best.map(|best| (best.rank.id, policy::reservation(&ranking.context, &best)));
        match reservation {
            _ if now < until => Verdict::Wait { reason, reservation, until },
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
        let Pending { request, kind, arrived, may_linger } = pending;
        let estimates = self.fleet.estimates(Role::Decode);
        Context {
            fleet: &self.fleet,
            estimates,
            request,
            serving: catalog.serving(request.model.as_deref()),
            is_adapter: request.model.as_ref().is_some_and(|model| catalog.may_be_adapter(model)),
            kind,
            part: Default::default(),
            size: estimates.size_of(request),
            failed: self.fleet.retries.failures_of(&request.prompt),
            queued: self.queue.len(),
            is_contended: self.rivals.compete(now) || self.queue.has_several_flows(),
            is_outranked: self.rivals.outrank(request.priority, now) && config.uses(Mechanism::Headroom),
            outranks: self.queue.has_lower_than(request.priority),
            now,
            waited: now.ms_since(arrived),
            is_patient: may_linger && now < patient_until(config, pending),
            may_defer: self.impatience.bearable(FlowId::of(request), now),
            turn: self.turn,
            salt: mix(config.seed, self.turn),
            without: config.without,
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
        candidates: ranking.candidates(CANDIDATES_KEPT),
        directions: ranking.directions(&best),
        prefiller,
        waited,
        prompt_tokens: ranking.tokens(&best).1,
        pace: None,
    };
    Some(Assignment {
        pick,
        rank: best.rank.id,
        prefiller: prefiller_rank,
        is_drawn_by_cache: ranking.is_drawn_by_cache(),
    })
}

fn patient_until(config: &Config, pending: Pending) -> Moment {
    (pending.arrived + config.late_binding).min(give_up_at(config, pending))
}

fn give_up_at(config: &Config, pending: Pending) -> Moment {
    pending.arrived + config.queue.max_wait / if pending.request.priority < 0 { SHED_SOONER } else { 1 }
}
