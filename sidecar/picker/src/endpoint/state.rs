//! An endpoint's state. A request changes it in three steps: `admit`, `first_token` and `release`.

use std::{net::SocketAddr, sync::Arc, time::Duration};

use xxhash_rust::xxh3::xxh3_64;

use super::{
    backlog::Backlog,
    cache::Cache,
    gauges::{Gauges, Tracked},
    health::Health,
    id::EndpointId,
    load::{ExternalLoad, Load, Reservation},
    models::ServedModels,
    placement::{FirstToken, Placement},
};
use crate::{
    Endpoint, EndpointView, Metrics, Prompt, Usage,
    clock::Moment,
    engine::{self, PoolEstimates, Slowness},
    size::Size,
    units::{Bytes, Millis, Tokens, Work},
};

/// How long an endpoint that joins a working pool is eased in.
const SLOW_START: Duration = Duration::from_secs(30);

#[derive(Debug)]
pub(crate) struct EndpointState {
    id: EndpointId,
    identity: Endpoint,
    key: u64,
    cache: Cache,
    load: Load,
    backlog: Backlog,
    reserved: Reservation,
    dirty: bool,
    gauges: Gauges,
    health: Health,
    models: ServedModels,
    avoided: bool,
    slowness: Slowness,
    warm_at: Moment,
}

/// What policies read.
impl EndpointState {
    pub fn id(&self) -> EndpointId {
        self.id
    }

    pub fn identity(&self) -> &Endpoint {
        &self.identity
    }

    pub fn address(&self) -> SocketAddr {
        self.identity.address
    }

    /// A hash of the address, the same on every replica.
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

    pub fn slowness(&self, estimates: &PoolEstimates) -> f64 {
        self.slowness.within(&estimates.slowness)
    }

    /// The KV cache that the tracked requests hold.
    pub fn in_flight_kv_tokens(&self, estimates: &PoolEstimates) -> Tokens {
        self.cache.pinned(self.load.opaque, estimates) + self.load.output
    }

    /// None without fresh metrics.
    pub fn external_load(&self, estimates: &PoolEstimates, now: Moment) -> Option<ExternalLoad> {
        self.gauges.is_fresh(now).then(|| ExternalLoad {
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

    /// Leaves out the metrics and the models, which are slow to copy.
    pub fn brief_view(&self, estimates: &PoolEstimates, now: Moment) -> EndpointView {
        let per_second = |slowness| Millis(1e3) / engine::short_prefill(Tokens(1.0)).at(slowness);
        EndpointView {
            name: self.identity.name.clone(),
            address: self.identity.address,
            ejected: self.health.reason().map(str::to_owned),
            in_flight: self.load.requests,
            metrics: None,
            metrics_age: self.gauges.age(now),
            models: None,
            cache_hit_ratio: self.cache.hit_ratio(),
            indexed_tokens: self.cache.indexed(estimates).0 as u64,
            prefill_tokens_per_second: self.slowness.known().map(per_second),
        }
    }
}

/// A request's life on the endpoint.
impl EndpointState {
    /// Counts a request as load. If it is `answered`, its prefill is done already.
    pub fn admit(
        &mut self,
        prompt: Arc<Prompt>,
        size: Size,
        answered: bool,
        estimates: &mut PoolEstimates,
        now: Moment,
    ) -> Placement {
        let hit = self.cache.pin(&prompt, self.prompt_capacity(estimates), estimates, now);
        let (tokens, cached) = (estimates.tokens(prompt.bytes().into()), estimates.tokens(hit.bytes));
        estimates.hit_ratio.add(cached.0, tokens.0);
        if let Some(since) = hit.idle_since {
            estimates.reuse_gap.add(now.ms_since(since).0 * cached.0, cached.0);
        }

        let work = if answered { Work::ZERO } else { engine::prefill(tokens, cached) };
        let slowness = self.slowness(estimates);
        // The request waits for half of the step under way, and its own step carries the decodes too.
        let steps = engine::step(estimates.tokens(self.load.context)) * 1.5;
        let work_to_first_token = self.backlog.remaining(now).work_at(slowness) + work + steps;
        let prefill = self.backlog.push(work.at(slowness), now);

        let load = Load {
            requests: 1,
            context: size.bytes,
            opaque: size.bytes - prompt.bytes().into(),
            output: size.output,
            unanswered: 1,
            unanswered_bytes: size.bytes.saturating_sub(hit.bytes),
        };
        let load = if answered { load.answered() } else { load };
        self.load += load;
        self.gauges.note_requests(self.load.requests);
        Placement { endpoint: self.id, prompt, load, hit, prefill, work, work_to_first_token }
    }

    /// Keeps priorities below `priority` off the endpoint until the latest request's prefill is done.
    pub fn shield_latest(&mut self, priority: i32, streamed: bool) {
        self.backlog.shield_last(priority, streamed);
    }

    pub fn first_token(&mut self, placement: &mut Placement, when: FirstToken) {
        self.load -= placement.load;
        placement.load = placement.load.answered();
        self.load += placement.load;
        match when {
            FirstToken::At(moment) => self.backlog.done_at(placement.prefill, moment),
            FirstToken::By(moment) => self.backlog.done_by(placement.prefill, moment),
        }
    }

    /// Takes a request off. Its prompt stays in the index, and evicts others, only if it was `computed`.
    pub fn release(&mut self, placement: Placement, computed: bool, estimates: &PoolEstimates, now: Moment) {
        if computed {
            self.cache.trim(self.prompt_capacity(estimates));
        }
        self.cache.unpin(&placement.prompt, computed.then_some(now));
        self.gauges.slots.note_end();
        self.load -= placement.load;
        if placement.load.unanswered > 0 {
            self.backlog.cancel(placement.prefill, now);
        }
        if self.load.requests == 0 {
            self.backlog.clear();
            self.cache.check_unpinned();
        }
    }

    /// Learns from a served request's token counts. Returns whether its cache hit was about as predicted.
    pub fn learn_usage(&mut self, placement: &Placement, usage: Usage, estimates: &mut PoolEstimates) -> bool {
        if let Some(sample) = placement.tokens_per_byte(usage) {
            self.cache.learn_tokens_per_byte(sample.value, sample.weight, estimates);
            estimates.tokens_per_byte.add(sample.value, sample.weight);
        }
        self.cache.learn_hit(placement.hit, placement.load.context, usage)
    }

    /// Learns from how long a served request's first token took: `exactly` so long, or else no longer.
    pub fn learn_speed(
        &mut self,
        placement: &Placement,
        taken: Duration,
        exactly: bool,
        estimates: &mut PoolEstimates,
    ) {
        let is_news = |slowness| exactly || slowness < self.slowness(estimates);
        let Some(sample) = placement.slowness(taken).filter(|sample| is_news(sample.value)) else { return };
        if self.slowness.known().is_none() {
            self.slowness.start_from(&estimates.slowness);
        }
        self.slowness.add(sample.value, sample.weight);
        estimates.slowness.add(sample.value, sample.weight);
    }

    fn prompt_capacity(&self, estimates: &PoolEstimates) -> Bytes {
        self.cache.prompt_capacity(self.load.output, estimates)
    }
}

/// What the pool and the queue change.
impl EndpointState {
    pub fn new(id: EndpointId, identity: Endpoint, ease_in_from: Option<Moment>) -> Self {
        Self {
            id,
            key: xxh3_64(identity.address.to_string().as_bytes()),
            identity,
            cache: Cache::default(),
            load: Load::default(),
            backlog: Backlog::default(),
            reserved: Reservation::default(),
            dirty: false,
            gauges: Gauges::default(),
            health: Health::default(),
            models: ServedModels::default(),
            avoided: false,
            slowness: Slowness::default(),
            warm_at: ease_in_from.map_or(Moment::default(), |now| now + SLOW_START),
        }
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

    pub fn scraped(&mut self, scrape: Metrics, estimates: &PoolEstimates, now: Moment, staleness: Duration) {
        if let Some(tokens @ 1..) = scrape.kv_tokens {
            self.cache.set_capacity(Tokens(tokens as f64));
        }
        // The engine may yet reject a prompt that it has not answered, which then evicts nothing.
        self.cache.trim(self.prompt_capacity(estimates) + self.load.unanswered_bytes);
        let tracked = Tracked {
            requests: self.load.requests,
            kv_tokens: self.in_flight_kv_tokens(estimates),
            kv_capacity: self.cache.capacity(),
            prefilling: self.backlog.not_overdue(now),
        };
        self.gauges.update(scrape, tracked, now, staleness);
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
