//! All that the picker knows of one endpoint.

mod backlog;
mod gauges;
mod health;
mod slots;

use std::time::Duration;

pub(crate) use backlog::QueuedPrefill;
pub(crate) use health::Health;
use xxhash_rust::xxh3::xxh3_64;

use self::{
    backlog::Backlog,
    gauges::{Account, Gauges},
};
use crate::{
    Endpoint, EndpointView, Metrics, Prompt,
    catalog::ServedModels,
    clock::Moment,
    engine::{self, Mean, PoolEstimates, Ratio, Slowness},
    index::{Hit, Index},
};

/// How long an endpoint that joins a working pool is eased in.
const SLOW_START: Duration = Duration::from_secs(30);

/// How far into a cache, from its oldest end, its eviction edge lies.
const EDGE_SHARE: f64 = 0.05;

/// Names one incarnation of an endpoint, so that a late report cannot touch its successor.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct EndpointId(pub u64);

impl EndpointId {
    pub const NONE: Self = Self(0);
}

/// The sums of an endpoint's requests in the ledger.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Load {
    pub requests: u32,
    /// The size of their prompts, with a shared prefix counted each time.
    pub context_bytes: u64,
    /// The part of that which is not in the index.
    pub opaque_bytes: u64,
    pub output_tokens: u64,
    /// Those whose response has not begun, and the uncached part of their prompts.
    pub unanswered: u32,
    pub unanswered_bytes: u64,
}

/// What waiting requests mean to put on an endpoint, as seen by those behind them.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Reservation {
    pub requests: u32,
    pub prefill_ms: f64,
    pub kv_tokens: f64,
}

/// Load that is not in the ledger.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct ExternalLoad {
    pub requests: f64,
    pub kv_tokens: f64,
}

#[derive(Debug)]
pub(crate) struct EndpointState {
    pub id: EndpointId,
    pub identity: Endpoint,
    /// A hash of the address, the same on every replica.
    pub key: u64,
    pub index: Index,
    pub load: Load,
    pub backlog: Backlog,
    pub reserved: Reservation,
    /// Something has happened to it since the queue was last gone through.
    pub dirty: bool,
    pub gauges: Gauges,
    pub health: Health,
    pub models: ServedModels,
    pub avoided: bool,
    pub kv_capacity: Option<f64>,
    pub slowness: Slowness,
    /// Of the prompts that it has served lately, which are those in its cache.
    pub tokens_per_byte: Mean<16>,
    /// Whether it has ever reported a cache hit. Until then its "none cached" may only mean that it does not say.
    pub reports_hits: bool,
    pub hit_ratio: Ratio<64>,
    warm_at: Moment,
    /// When the prefixes that it will evict before long were last used. None while it has room to spare.
    pub eviction_edge: Option<Moment>,
    /// Bytes pinned since the edge was found.
    churn: u64,
}

impl EndpointState {
    pub fn new(id: EndpointId, identity: Endpoint, ease_in_from: Option<Moment>) -> Self {
        Self {
            id,
            key: xxh3_64(identity.address.to_string().as_bytes()),
            identity,
            index: Index::default(),
            load: Load::default(),
            backlog: Backlog::default(),
            reserved: Reservation::default(),
            gauges: Gauges::default(),
            health: Health::default(),
            models: ServedModels::default(),
            avoided: false,
            dirty: false,
            kv_capacity: None,
            slowness: Slowness::default(),
            tokens_per_byte: Mean::assuming(0.25),
            eviction_edge: None,
            churn: 0,
            reports_hits: false,
            hit_ratio: Ratio::default(),
            warm_at: ease_in_from.map_or(Moment::default(), |now| now + SLOW_START),
        }
    }

    pub fn capacity(&self) -> f64 {
        self.kv_capacity.unwrap_or(engine::ASSUMED_KV_TOKENS)
    }

    /// The size in tokens of so much of its index.
    pub fn tokens(&self, bytes: f64, estimates: &PoolEstimates) -> f64 {
        bytes * self.tokens_per_byte.known().unwrap_or(estimates.tokens_per_byte.get())
    }

    /// The KV cache that the ledger's requests hold.
    pub fn in_flight_kv_tokens(&self, estimates: &PoolEstimates) -> f64 {
        let bytes = self.index.pinned_bytes() + self.load.opaque_bytes;
        self.tokens(bytes as f64, estimates) + self.load.output_tokens as f64
    }

    /// What its metrics show beyond the ledger. The tokens are negative if the ledger overestimates.
    pub fn external(&self, estimates: &PoolEstimates, now: Moment) -> Option<ExternalLoad> {
        self.gauges.is_fresh(now).then(|| ExternalLoad {
            requests: f64::from(self.gauges.external_requests()),
            kv_tokens: self.gauges.kv_error(self.in_flight_kv_tokens(estimates)),
        })
    }

    pub fn reserve(&mut self, reservation: Reservation) -> EndpointId {
        self.reserved.requests += reservation.requests;
        self.reserved.prefill_ms += reservation.prefill_ms;
        self.reserved.kv_tokens += reservation.kv_tokens;
        self.id
    }

    /// When time alone may next open it to a waiter: its backlog falls below `slack_ms`, a shield lapses, or its
    /// metrics go stale.
    pub fn next_change(&self, slack_ms: f64, after: Moment) -> Option<Moment> {
        let changes = [self.backlog.falls_to(slack_ms - 1.0), self.backlog.shielded_until(), self.gauges.fresh_until()];
        changes.into_iter().filter(|&at| at > after).min()
    }

    /// Falls from 1 to 0 as a new endpoint is eased in.
    pub fn coldness(&self, now: Moment) -> f64 {
        self.warm_at.ms_since(now) * (1e-3 / SLOW_START.as_secs_f64())
    }

    /// The part of the cache that can hold prompts, in bytes.
    fn index_capacity(&self, estimates: &PoolEstimates) -> f64 {
        (self.capacity() - self.load.output_tokens as f64) / self.tokens(1.0, estimates)
    }

    /// Evicts what the engine has. That awaits a sign that a prompt was accepted: a rejected one evicts nothing.
    pub fn trim(&mut self, estimates: &PoolEstimates) {
        self.index.trim(self.index_capacity(estimates) as u64);
    }

    pub fn pin(&mut self, prompt: &Prompt, estimates: &PoolEstimates, now: Moment) -> Hit {
        let hit = self.index.pin(prompt);
        self.churn += u64::from(prompt.bytes());
        // Finding the edge is a walk, and it takes a good many small prompts to move it.
        if self.churn as f64 > self.index_capacity(estimates) * EDGE_SHARE / 8.0 {
            self.find_edge(estimates, now);
        }
        hit
    }

    fn find_edge(&mut self, estimates: &PoolEstimates, now: Moment) {
        let depth = self.index.bytes() as f64 - (1.0 - EDGE_SHARE) * self.index_capacity(estimates);
        self.eviction_edge = (depth > 0.0).then(|| self.index.last_use_at(depth as u64).unwrap_or(now));
        self.churn = 0;
    }

    pub fn scraped(&mut self, scrape: Metrics, estimates: &PoolEstimates, now: Moment, staleness: Duration) {
        self.kv_capacity =
            scrape.kv_tokens.filter(|&tokens| tokens > 0).map(|tokens| tokens as f64).or(self.kv_capacity);
        self.trim(estimates);
        let account = Account {
            requests: self.load.requests,
            kv_tokens: self.in_flight_kv_tokens(estimates),
            kv_capacity: self.capacity(),
            prefilling: self.backlog.not_overdue(now),
        };
        self.gauges.update(scrape, account, now, staleness);
    }

    /// How full it is, where 1 is saturated.
    pub fn saturation(&self, now: Moment) -> Option<f64> {
        let scrape = self.gauges.scrape(now)?;
        let requests = f64::from(self.load.requests) + f64::from(self.gauges.external_requests());
        let slots = self.gauges.slots.current().map(|slots| requests / f64::from(slots));
        [scrape.kv_usage, slots, scrape.waiting.map(|_| 0.0)].into_iter().flatten().reduce(f64::max)
    }

    pub fn view(&self, estimates: &PoolEstimates, now: Moment) -> EndpointView {
        EndpointView {
            name: self.identity.name.clone(),
            address: self.identity.address,
            ejected: self.health.reason().map(str::to_owned),
            in_flight: self.load.requests,
            metrics: self.gauges.scrape(now).cloned(),
            metrics_age: self.gauges.age(now),
            models: self.models.is_known().then(|| self.models.names().cloned().collect()),
            cache_hit_ratio: self.hit_ratio.known(),
            indexed_tokens: self.tokens(self.index.bytes() as f64, estimates) as u64,
            prefill_tokens_per_second: self.slowness.known().map(|slowness| 1e3 / (engine::PREFILL_MS * slowness)),
        }
    }
}
