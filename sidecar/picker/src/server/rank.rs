//! One data-parallel engine of a server: its cache, its load and its speed.

use std::{net::SocketAddr, time::Duration};

use xxhash_rust::xxh3::xxh3_64;

use super::estimates::Estimates;
use crate::{
    base::{Metrics, Millis, Moment, RankId, Tokens},
    cache::Cache,
    capacity::{ExternalLoad, Gauges, Load, Reservation, Tracked},
    latency::{Backlog, Decoding, Promises, Timing, Waits, Work},
};

/// A process's start time is reckoned from the time of boot, which moves a little when the clock is adjusted.
const START_TOLERANCE_SECONDS: f64 = 2.0;
const MAX_SILENCE: Millis = Millis(10_000.0);

#[derive(Debug, Default)]
pub(crate) struct Rank {
    pub id: RankId,
    /// A hash of the address and the rank's index, the same on every replica.
    pub key: u64,
    pub cache: Cache,
    pub load: Load,
    pub gauges: Gauges,
    pub backlog: Backlog,
    pub waits: Waits,
    pub promises: Promises,
    /// All the prefill that the rank has been given.
    pub(super) prefill_given: Work,
    /// The work of a step, summed over each millisecond up to a moment. Two readings give its mean between them.
    pub(super) steps_seen: (Work, Moment),
    /// That of its server, if that is not the pool's.
    pub(super) own_timing: Option<Timing>,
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

    pub fn keeps_prefixes(&self) -> bool {
        self.gauges.last.prefix_caching != Some(false)
    }

    /// Above 1 where engines share a port and a request cannot choose among them.
    pub fn engines(&self) -> f64 {
        self.gauges.last.engines.max(1).into()
    }

    #[inline]
    pub fn timing<'a>(&'a self, estimates: &'a Estimates) -> &'a Timing {
        self.own_timing.as_ref().unwrap_or(&estimates.fit.timing)
    }

    /// How long a prefill that takes this `time` keeps the rank from others.
    pub fn occupancy(&self, time: Millis) -> Millis {
        time * self.engines().recip()
    }

    /// How long a request would wait for the prefills that the rank has, and for those that are `also` on their way.
    #[inline]
    pub fn prefill_wait(&self, also: &Reservation, now: Moment) -> Millis {
        let engines = self.gauges.last.engines;
        let has_free_engine = engines > 1 && self.backlog.prefills(now) + also.requests < engines;
        if has_free_engine { Millis::ZERO } else { self.backlog.remaining(now) + also.prefill }
    }

    /// One step for the requests that the rank has. Those of other senders are taken to be like the tracked ones.
    pub fn step(&self, estimates: &Estimates) -> Work {
        let tracked = f64::from(self.load.requests);
        let all = (tracked + f64::from(self.gauges.external_requests)) / self.engines();
        let running = self.gauges.slots.likely().map_or(all, |slots| all.min(f64::from(slots) / self.engines()));
        Work::step(running, estimates.tokens(self.load.context) * (running / tracked.max(1.0)))
    }

    pub fn decoding(&self, estimates: &Estimates) -> Decoding {
        Decoding { step: self.timing(estimates).of(self.step(estimates)), free: self.backlog.clear_at }
    }

    pub(super) fn steps_seen(&self, estimates: &Estimates, now: Moment) -> Work {
        self.steps_seen.0 + self.step(estimates) * now.ms_since(self.steps_seen.1).0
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

    /// When time alone may next open the rank to a waiting request: the backlog falls below `slack`, it is settled, or
    /// the metrics go stale.
    pub fn next_change(&self, slack: Millis, after: Moment) -> Option<Moment> {
        let drained = self.backlog.clear_at - (slack - Millis(1.0));
        [drained, self.backlog.settled_at(), self.gauges.fresh_until].into_iter().filter(|&at| at > after).min()
    }

    /// How full the rank is, where 1 is saturated.
    pub fn saturation(&self, now: Moment) -> Option<f64> {
        let page = self.gauges.page(now)?;
        let requests = f64::from(self.load.requests) + f64::from(self.gauges.external_requests);
        let slots = self.gauges.slots.current.map(|slots| requests / f64::from(slots));
        [page.kv_usage, slots, page.waiting.map(|_| 0.0)].into_iter().flatten().reduce(f64::max)
    }

    /// How long the engine has had work and shown no token for it, if that is too long. Only a stream or a count of
    /// tokens can show that.
    pub(super) fn silence(&self, now: Moment) -> Option<Duration> {
        let page = self.gauges.page(now).filter(|page| page.generated_tokens.is_some());
        let (since, expected) = match self.backlog.first_unanswered() {
            Some(first) if first.streamed || page.is_some() => (first.sent.max(self.alive_at), first.late_after),
            None if self.load.requests > 0 && page?.running > Some(0) => (self.alive_at, Millis::ZERO),
            _ => return None,
        };
        (now.ms_since(since) > MAX_SILENCE.max(expected * 2.0)).then(|| now.since(since))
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

    pub(super) fn scraped(&mut self, page: Metrics, estimates: &Estimates, now: Moment, staleness: Duration) {
        let last = &self.gauges.last;
        if rise(page.generated_tokens, last.generated_tokens) > 0.0 {
            self.alive_at = now;
        }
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
    }
}

fn rise(now: Option<f64>, before: Option<f64>) -> f64 {
    now.zip(before).map_or(0.0, |(now, before)| now - before)
}
