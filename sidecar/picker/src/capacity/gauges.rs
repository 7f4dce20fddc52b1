//! What a rank's own metrics add to the requests that the picker tracks.
//!
//! A scrape is old by the time it is used, so it is never read as the load. It is compared with the tracked
//! requests as it arrives, and only the difference is kept. A gauge that does not follow those requests is stuck, and
//! counts as unknown until it moves.

use std::time::Duration;

use super::slots::{Sighting, Slots};
use crate::base::{Metrics, Moment, Tokens};

/// A gauge is stuck after so many scrapes on which it is the same and disagrees with the tracked requests. A scrape
/// counts for more if the number of those has changed.
const STUCK_SCRAPES: u32 = 60;
const IGNORED_CHANGE: u32 = 30;
/// The share of the cache by which the KV gauge may differ from the picker's estimate, and still agree with it.
const KV_TOLERANCE: f64 = 0.1;

/// What the picker tracks on a rank when a scrape arrives.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Tracked {
    pub requests: u32,
    pub kv_tokens: Tokens,
    pub kv_capacity: Tokens,
    /// The requests whose prefill is not overdue, which explains their being in the engine's queue.
    pub prefilling: u32,
}

#[derive(Debug, Default)]
pub(crate) struct Gauges {
    pub scraped_at: Option<Moment>,
    pub fresh_until: Moment,
    /// Requests that the engine has and the picker does not track.
    pub external_requests: u32,
    /// KV tokens in use beyond the picker's estimate. Negative if the estimate is too high.
    kv_error: Tokens,
    /// The estimate at the time, if the error is about tracked requests and so ends with them.
    kv_error_of: Option<Tokens>,
    pub slots: Slots,
    /// The requests tracked at the last scrape, and the most at once since, any of which the next scrape may show.
    last_requests: u32,
    peak_requests: u32,
    /// For how many scrapes the counts, and the KV gauge, have stood still when they should not have.
    counts_still: u32,
    kv_still: u32,
    /// The last page, however old. It is empty before the first.
    pub last: Metrics,
}

impl Gauges {
    pub fn note_requests(&mut self, requests: u32) {
        self.peak_requests = self.peak_requests.max(requests);
    }

    pub fn update(&mut self, mut scrape: Metrics, tracked: Tracked, now: Moment, staleness: Duration) {
        scrape.kv_usage = scrape.kv_usage.filter(|usage| usage.is_finite()).map(|usage| usage.clamp(0.0, 1.0));
        let waiting = scrape.waiting.unwrap_or(0);
        let running = scrape.running.unwrap_or(0);
        let requests = waiting.saturating_add(running);
        let kv_error = scrape.kv_usage.map_or(Tokens::ZERO, |usage| tracked.kv_capacity * usage - tracked.kv_tokens);

        let last = self.scraped_at.map(|_| &self.last);
        let weight = if last.is_none() || tracked.requests == self.last_requests { 1 } else { IGNORED_CHANGE };
        let still = |scrapes: u32, same: bool, agrees: bool| match (same, agrees) {
            (false, _) => 0,
            (true, true) => scrapes.saturating_sub(1),
            (true, false) => (scrapes + weight).min(2 * STUCK_SCRAPES),
        };
        let same_counts = last.is_some_and(|last| (last.waiting, last.running) == (scrape.waiting, scrape.running));
        let counts_agree = requests == tracked.requests;
        self.counts_still = still(self.counts_still, same_counts, counts_agree);
        let same_kv = last.is_none_or(|last| last.kv_usage == scrape.kv_usage);
        // Requests in the engine's queue hold no cache yet, but soon will.
        self.kv_error = if waiting > 0 { kv_error.max(Tokens::ZERO) } else { kv_error };
        self.kv_still = still(self.kv_still, same_kv, (self.kv_error / tracked.kv_capacity).abs() < KV_TOLERANCE);

        self.external_requests = requests.saturating_sub(self.peak_requests);
        self.kv_error_of =
            (self.external_requests == 0 && self.peak_requests > 0).then_some(tracked.kv_tokens.max(Tokens(1.0)));

        let Tracked { prefilling, .. } = tracked;
        let is_news = self.counts_still < STUCK_SCRAPES && (counts_agree || !same_counts);
        self.slots.observe(
            Sighting { running, waiting, prefilling, tracked: tracked.requests, engines: scrape.engines, is_news },
            now,
        );
        self.last_requests = tracked.requests;
        self.peak_requests = tracked.requests;
        self.fresh_until = now + staleness;
        self.scraped_at = Some(now);
        self.last = scrape;
    }

    /// Whether the counts of requests are fresh, and not stuck.
    pub fn are_live(&self, now: Moment) -> bool {
        now < self.fresh_until && self.counts_still < STUCK_SCRAPES
    }

    /// The KV gauge, unless the last scrapes gave a reason to doubt it.
    pub fn sure_kv_usage(&self, now: Moment) -> Option<f64> {
        self.page(now)?.kv_usage.filter(|_| self.kv_still == 0)
    }

    /// The last page, unless it is stale.
    pub fn page(&self, now: Moment) -> Option<&Metrics> {
        (now < self.fresh_until).then_some(&self.last)
    }

    /// The error of the picker's estimate, now that the estimate is `kv_tokens`.
    pub fn kv_error(&self, kv_tokens: Tokens) -> Tokens {
        if self.kv_still >= STUCK_SCRAPES {
            return Tokens::ZERO;
        }
        self.kv_error_of.map_or(self.kv_error, |then| self.kv_error * (kv_tokens / then).min(1.0))
    }
}
