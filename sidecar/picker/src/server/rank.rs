//! One data-parallel engine of a server: its cache, its load and its speed.

use std::{net::SocketAddr, time::Duration};

use xxhash_rust::xxh3::xxh3_64;

use super::estimates::Estimates;
use crate::{
    base::{Bytes, Metrics, Millis, Moment, RankId, Ratio, Tokens, Work},
    cache::Cache,
    capacity::{AverageLoad, ExternalLoad, Gauges, Load, Reservation, Tracked},
    latency::{Backlog, Lanes, OwnSpeed, Speed, engine},
};

/// The load is averaged over the time of so many requests.
const AVERAGE_OVER: f64 = 4.0;
/// A rank's own crowding counts as much as its pool's once it was measured beside so many requests.
const CROWDING_PRIOR: f64 = 50.0;
/// A process's start time is reckoned from the time of boot, which moves a little when the clock is adjusted.
const START_TOLERANCE_SECONDS: f64 = 2.0;

#[derive(Debug, Default)]
pub(crate) struct Rank {
    pub id: RankId,
    /// A hash of the address and the rank's index, the same on every replica.
    pub key: u64,
    pub cache: Cache,
    pub load: Load,
    pub(super) average_load: AverageLoad,
    pub gauges: Gauges,
    pub backlog: Backlog,
    pub lanes: Lanes,
    /// All the prefill that the rank has been given.
    pub(super) prefill_given: Work,
    /// The work of a token in the prefills that were served lately, which turns the engine's counters into work.
    pub(super) work_per_token: Ratio<16>,
    pub(super) speed: OwnSpeed,
    pub(super) crowding: Ratio<32>,
    /// When the engine last showed that it works.
    pub(super) alive_at: Moment,
    /// When the transfers that the rank has been given will be over.
    pub link_is_free: Moment,
    /// What the waiters that a pass over the queue has seen so far mean to put on the rank.
    pub reserved: Reservation,
    /// Whether the requests that wait for the rank need another look.
    pub is_dirty: bool,
}

impl Rank {
    pub(super) fn new(id: RankId, address: SocketAddr) -> Self {
        let name = if id.index == 0 { address.to_string() } else { format!("{address}#{}", id.index) };
        Self { id, key: xxh3_64(name.as_bytes()), ..Self::default() }
    }

    /// Above 1 where engines share a port and a request cannot choose among them.
    pub fn engines(&self) -> f64 {
        self.gauges.last.engines.max(1).into()
    }

    #[inline]
    pub fn speed(&self, estimates: &Estimates) -> Speed {
        self.speed.within(&estimates.speed, estimates.peers.rounds)
    }

    /// How long a prefill keeps the rank from others.
    pub fn occupancy(&self, work: Work, speed: Speed) -> Millis {
        work.at(speed.prefill / f64::from(self.lanes.count()))
    }

    /// How long a request would wait for the prefills that the rank has, and for those that are `also` on their way.
    #[inline]
    pub fn prefill_wait(&self, also: &Reservation, now: Moment) -> Millis {
        let lanes = self.lanes.count();
        let has_free_lane = lanes > 1 && self.backlog.prefills(now) + also.requests < lanes;
        if has_free_lane { Millis::ZERO } else { self.backlog.remaining(now) + also.prefill }
    }

    /// The work of one decoding step, if the rank's requests have this much `context`.
    pub(super) fn step(&self, context: Bytes, estimates: &Estimates) -> Work {
        engine::step(estimates.tokens(context) * self.engines().recip())
    }

    /// What each request in flight has been seen to cost a new one, beyond all that the model predicts.
    pub fn crowding(&self, estimates: &Estimates) -> Millis {
        Millis(self.crowding.towards(estimates.crowding.known().unwrap_or(0.0), CROWDING_PRIOR).max(0.0))
    }

    #[inline]
    pub fn average_load(&self, estimates: &Estimates, now: Moment) -> AverageLoad {
        self.average_load.at(&self.load, Millis(estimates.duration.get()) * AVERAGE_OVER, now)
    }

    /// The KV cache that the tracked requests hold.
    pub fn in_flight_kv_tokens(&self, estimates: &Estimates) -> Tokens {
        self.cache.tokens(self.cache.index.pinned_bytes() + self.load.opaque, &estimates.reuse) + self.load.output
    }

    /// None without live metrics.
    pub fn external_load(&self, estimates: &Estimates, now: Moment) -> Option<ExternalLoad> {
        self.gauges.are_live(now).then(|| ExternalLoad {
            requests: f64::from(self.gauges.external_requests),
            kv_tokens: self.gauges.kv_error(self.in_flight_kv_tokens(estimates)),
        })
    }

    /// When time alone may next open the rank to a waiting request: the backlog falls below `slack`, a shield lapses, or
    /// the metrics go stale.
    pub fn next_change(&self, slack: Millis, after: Moment) -> Option<Moment> {
        let drained = self.backlog.clear_at - (slack - Millis(1.0));
        [drained, self.backlog.shielded_until(), self.gauges.fresh_until].into_iter().filter(|&at| at > after).min()
    }

    /// How full the rank is, where 1 is saturated.
    pub fn saturation(&self, now: Moment) -> Option<f64> {
        let page = self.gauges.page(now)?;
        let requests = f64::from(self.load.requests) + f64::from(self.gauges.external_requests);
        let slots = self.gauges.slots.current.map(|slots| requests / f64::from(slots));
        [page.kv_usage, slots, page.waiting.map(|_| 0.0)].into_iter().flatten().reduce(f64::max)
    }

    /// Evicts what the engine has evicted. A prompt that it may yet reject evicts nothing.
    pub(super) fn trim_cache(&mut self, estimates: &Estimates) {
        let capacity = self.cache.prompt_capacity(self.load.output, &estimates.reuse);
        self.cache.index.trim(capacity + self.load.doubtful_bytes);
    }

    /// Whether the counters on this page are those of another process than on the last.
    pub(super) fn has_restarted(&self, page: &Metrics) -> bool {
        let last = &self.gauges.last;
        rise(page.generated_tokens, last.generated_tokens) < 0.0
            || rise(page.started, last.started) > START_TOLERANCE_SECONDS
    }

    pub(super) fn scraped(&mut self, page: Metrics, estimates: &mut Estimates, now: Moment, staleness: Duration) {
        let last = &self.gauges.last;
        if rise(page.generated_tokens, last.generated_tokens) > 0.0 {
            self.alive_at = now;
        }
        if let Some(((tokens, time), (tokens_before, time_before))) = page.prefilled.zip(last.prefilled)
            && let Some(work_per_token) =
                self.work_per_token.known().filter(|_| tokens > tokens_before && time > time_before)
        {
            let slowness = Millis::from(time - time_before).0 / ((tokens - tokens_before) * work_per_token);
            self.speed.fit.add_counted(slowness);
            estimates.speed.add_counted(slowness);
        }
        self.lanes.set_engines(page.engines);
        if let Some(tokens @ 1..) = page.kv_tokens {
            self.cache.known_capacity = Some(Tokens(tokens as f64));
        }
        self.trim_cache(estimates);
        let tracked = Tracked {
            requests: self.load.requests,
            kv_tokens: self.in_flight_kv_tokens(estimates),
            kv_capacity: self.cache.capacity(),
            prefilling: self.backlog.not_overdue(now),
        };
        self.gauges.update(page, tracked, now, staleness);
        self.speed.note_scrape(self.gauges.are_live(now) && self.gauges.external_requests > 0);
    }
}

fn rise(now: Option<f64>, before: Option<f64>) -> f64 {
    now.zip(before).map_or(0.0, |(now, before)| now - before)
}
