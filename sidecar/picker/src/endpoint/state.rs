//! An endpoint's state, and what policies read of it. Requests and scrapes change it.

use std::{net::SocketAddr, sync::Arc, time::Duration};

use xxhash_rust::xxh3::xxh3_64;

use super::{
    backlog::Backlog,
    cache::Cache,
    counters::Counters,
    gauges::Gauges,
    health::Health,
    id::{EndpointId, FamilyId},
    lanes::Lanes,
    load::{AverageLoad, ExternalLoad, Load, Reservation},
    models::ServedModels,
    own_speed::OwnSpeed,
};
use crate::{
    Endpoint, Role,
    clock::Moment,
    estimates::PoolEstimates,
    speed::Speed,
    stats::Ratio,
    units::{Bytes, Millis, Tokens, Work},
};

/// How long an endpoint that joins a working pool is eased in.
const SLOW_START: Duration = Duration::from_secs(30);
/// The load is averaged over the time of so many requests.
const AVERAGE_OVER: f64 = 4.0;
/// An endpoint's own crowding counts as much as the pool's once it was measured beside so many requests.
const CROWDING_PRIOR: f64 = 50.0;
/// A request that has no answer stands in for a probe, for this long.
const PROBE_LIFE: Duration = Duration::from_secs(60);

#[derive(Debug)]
pub(crate) struct EndpointState {
    id: EndpointId,
    family: FamilyId,
    role: Role,
    identity: Endpoint,
    /// Which of the data-parallel engines behind the address this is, and how many there are.
    rank: u16,
    ranks: u16,
    key: u64,
    pub(super) cache: Cache,
    pub(super) load: Load,
    pub(super) average_load: AverageLoad,
    pub(super) backlog: Backlog,
    pub(super) prefill_given: Work,
    /// When the transfers that it has been given will be over.
    link_is_free: Moment,
    reserved: Reservation,
    dirty: bool,
    pub(super) gauges: Gauges,
    pub(super) counters: Counters,
    pub(super) health: Health,
    /// When the engine last showed that it works.
    pub(super) alive_at: Moment,
    models: ServedModels,
    avoided: bool,
    pub(super) speed: OwnSpeed,
    pub(super) lanes: Lanes,
    pub(super) crowding: Ratio<32>,
    warm_at: Moment,
}

/// What policies read.
impl EndpointState {
    pub fn id(&self) -> EndpointId {
        self.id
    }

    pub fn family(&self) -> FamilyId {
        self.family
    }

    pub fn role(&self) -> Role {
        self.role
    }

    pub fn identity(&self) -> &Endpoint {
        &self.identity
    }

    pub fn rank(&self) -> u16 {
        self.rank
    }

    pub fn ranks(&self) -> u16 {
        self.ranks
    }

    pub fn address(&self) -> SocketAddr {
        self.identity.address
    }

    /// A hash of the address and the rank, the same on every replica.
    pub fn key(&self) -> u64 {
        self.key
    }

    pub fn cache(&self) -> &Cache {
        &self.cache
    }

    pub fn load(&self) -> &Load {
        &self.load
    }

    pub fn backlog(&self) -> &Backlog {
        &self.backlog
    }

    pub fn reserved(&self) -> &Reservation {
        &self.reserved
    }

    pub fn gauges(&self) -> &Gauges {
        &self.gauges
    }

    pub fn health(&self) -> &Health {
        &self.health
    }

    pub fn models(&self) -> &ServedModels {
        &self.models
    }

    /// Whether the endpoint is over an operator's ceiling.
    pub fn is_avoided(&self) -> bool {
        self.avoided
    }

    pub fn lanes(&self) -> &Lanes {
        &self.lanes
    }

    pub fn engines(&self) -> f64 {
        self.counters.engines().into()
    }

    #[inline]
    pub fn speed(&self, estimates: &PoolEstimates) -> Speed {
        self.speed.within(estimates)
    }

    /// How long a prefill keeps the endpoint from others.
    pub fn occupancy(&self, work: Work, speed: Speed) -> Millis {
        work.at(speed.prefill / f64::from(self.lanes.count()))
    }

    /// How long a request would wait for the prefills that the endpoint has, and for so many that are `also` on their
    /// way there.
    #[inline]
    pub fn prefill_wait(&self, also: &Reservation, now: Moment) -> Millis {
        let lanes = self.lanes.count();
        let has_free_lane = lanes > 1 && self.backlog.prefills(now) + also.requests < lanes;
        if has_free_lane { Millis::ZERO } else { self.backlog.remaining(now) + also.prefill }
    }

    /// How long a transfer that could `start` then would wait for others.
    pub fn link_wait(&self, start: Moment) -> Millis {
        self.link_is_free.ms_since(start)
    }

    pub fn occupy_link(&mut self, until: Moment) {
        self.link_is_free = until;
    }

    /// What each request in flight has been seen to cost a new one, beyond all that the model predicts.
    pub fn crowding(&self, estimates: &PoolEstimates) -> Millis {
        Millis(self.crowding.towards(estimates.crowding.known().unwrap_or(0.0), CROWDING_PRIOR).max(0.0))
    }

    #[inline]
    pub fn average_load(&self, estimates: &PoolEstimates, now: Moment) -> AverageLoad {
        self.average_load.at(&self.load, Millis(estimates.duration.get()) * AVERAGE_OVER, now)
    }

    #[inline]
    pub fn wants_probe(&self, estimates: &PoolEstimates, now: Moment) -> bool {
        self.health.wants_probe(estimates, now)
            && self.backlog.last_unanswered().is_none_or(|sent| now >= sent + PROBE_LIFE)
    }

    /// Evicts what the engine has evicted. A prompt that it may yet reject evicts nothing.
    pub(super) fn trim_cache(&mut self, estimates: &PoolEstimates) {
        self.cache.trim(self.prompt_capacity(estimates) + self.load.doubtful_bytes);
    }

    pub(super) fn prompt_capacity(&self, estimates: &PoolEstimates) -> Bytes {
        self.cache.prompt_capacity(self.load.output, estimates)
    }

    /// The KV cache that the tracked requests hold.
    pub fn in_flight_kv_tokens(&self, estimates: &PoolEstimates) -> Tokens {
        self.cache.pinned(self.load.opaque, estimates) + self.load.output
    }

    /// None without live metrics.
    pub fn external_load(&self, estimates: &PoolEstimates, now: Moment) -> Option<ExternalLoad> {
        self.gauges.are_live(now).then(|| ExternalLoad {
            requests: f64::from(self.gauges.external_requests()),
            kv_tokens: self.gauges.kv_error(self.in_flight_kv_tokens(estimates)),
        })
    }

    /// When time alone may next open the endpoint to a waiting request: the backlog falls below `slack`, a shield
    /// lapses, or the metrics go stale.
    pub fn next_change(&self, slack: Millis, after: Moment) -> Option<Moment> {
        let drained = self.backlog.falls_to(slack - Millis(1.0));
        [drained, self.backlog.shielded_until(), self.gauges.fresh_until()].into_iter().filter(|&at| at > after).min()
    }

    /// Falls from 1 to 0 as a new endpoint is eased in.
    pub fn coldness(&self, now: Moment) -> f64 {
        self.warm_at.ms_since(now) / SLOW_START.into()
    }

    /// How full the endpoint is, where 1 is saturated.
    pub fn saturation(&self, now: Moment) -> Option<f64> {
        let scrape = self.gauges.scrape(now)?;
        let requests = f64::from(self.load.requests) + f64::from(self.gauges.external_requests());
        let slots = self.gauges.slots.current().map(|slots| requests / f64::from(slots));
        [scrape.kv_usage, slots, scrape.waiting.map(|_| 0.0)].into_iter().flatten().reduce(f64::max)
    }
}

/// What the pool and the queue change.
impl EndpointState {
    pub fn new(id: EndpointId, identity: Endpoint, ease_in_from: Option<Moment>) -> Self {
        Self {
            id,
            family: FamilyId::default(),
            role: Role::default(),
            key: xxh3_64(identity.address.to_string().as_bytes()),
            identity,
            rank: 0,
            ranks: 1,
            cache: Cache::default(),
            load: Load::default(),
            backlog: Backlog::default(),
            link_is_free: Moment::default(),
            reserved: Reservation::default(),
            dirty: false,
            gauges: Gauges::default(),
            health: Health::default(),
            models: ServedModels::default(),
            avoided: false,
            average_load: AverageLoad::default(),
            prefill_given: Work::ZERO,
            counters: Counters::default(),
            alive_at: Moment::default(),
            speed: OwnSpeed::default(),
            lanes: Lanes::default(),
            crowding: Ratio::default(),
            warm_at: ease_in_from.map_or(Moment::default(), |now| now + SLOW_START),
        }
    }

    /// The server has turned out to have so many ranks, of which this is the first. Returns the others.
    pub fn split(&mut self, ranks: u16, mut new_id: impl FnMut() -> EndpointId, now: Moment) -> Vec<Self> {
        self.ranks = ranks;
        self.cache.forget(now);
        (self.gauges, self.counters) = Default::default();
        let sibling = |rank: u16| Self {
            rank,
            ranks,
            key: xxh3_64(format!("{}#{rank}", self.address()).as_bytes()),
            family: self.family,
            role: self.role,
            health: self.health.clone(),
            models: self.models.clone(),
            avoided: self.avoided,
            warm_at: self.warm_at,
            ..Self::new(new_id(), self.identity.clone(), None)
        };
        (1..ranks).map(sibling).collect()
    }

    pub fn cache_mut(&mut self) -> &mut Cache {
        &mut self.cache
    }

    /// What was found against the endpoint was measured by its old peers, and goes.
    pub fn join(&mut self, family: FamilyId) {
        let family = if self.role.decodes() { family.decoders() } else { family.prefillers() };
        if std::mem::replace(&mut self.family, family) != family {
            self.health.start_afresh();
        }
    }

    pub fn set_role(&mut self, role: Role) {
        self.role = role;
        self.join(self.family);
    }

    pub fn rename(&mut self, name: Arc<str>) {
        self.identity.name = name;
    }

    pub fn set_avoided(&mut self, avoided: bool) {
        self.avoided = avoided;
    }

    pub fn health_mut(&mut self) -> &mut Health {
        &mut self.health
    }

    /// Only the pool calls this, since its catalog must follow.
    pub fn models_mut(&mut self) -> &mut ServedModels {
        &mut self.models
    }

    pub fn reserve(&mut self, reservation: Reservation) -> EndpointId {
        self.reserved += reservation;
        self.id
    }

    pub fn drop_reservations(&mut self) {
        self.reserved = Reservation::default();
    }

    /// Says whether the requests that wait for this endpoint need another look, and returns whether they did.
    pub fn set_dirty(&mut self, dirty: bool) -> bool {
        std::mem::replace(&mut self.dirty, dirty)
    }
}
