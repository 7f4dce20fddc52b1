//! What an endpoint's own metrics add to the requests that the picker tracks.
//!
//! A scrape is old by the time it is used, so it is never read as the load. It is compared with the tracked
//! requests as it arrives, and only the difference is kept.

use std::{sync::Arc, time::Duration};

use super::slots::Slots;
use crate::{Metrics, clock::Moment, units::Tokens};

/// What the picker tracks on an endpoint when a scrape arrives.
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
    fresh_until: Moment,
    /// Requests that the engine has and the picker does not track.
    external_requests: u32,
    /// KV tokens in use beyond the picker's estimate. Negative if the estimate is too high.
    kv_error: Tokens,
    /// The estimate at the time, if the error is about tracked requests and so ends with them.
    kv_error_of: Option<Tokens>,
    pub slots: Slots,
    /// The most requests tracked at once since the last scrape, any of which the next scrape may show.
    peak_requests: u32,
    scrape: Option<(Moment, Arc<Metrics>)>,
}

impl Gauges {
    pub fn note_requests(&mut self, requests: u32) {
        self.peak_requests = self.peak_requests.max(requests);
    }

    pub fn update(&mut self, mut scrape: Metrics, tracked: Tracked, now: Moment, staleness: Duration) {
        let waiting = scrape.waiting.unwrap_or(0);
        self.external_requests = waiting.saturating_add(scrape.running.unwrap_or(0)).saturating_sub(self.peak_requests);

        scrape.kv_usage = scrape.kv_usage.filter(|usage| usage.is_finite()).map(|usage| usage.clamp(0.0, 1.0));
        let error = scrape.kv_usage.map_or(Tokens::ZERO, |usage| tracked.kv_capacity * usage - tracked.kv_tokens);
        // Requests in the engine's queue hold no cache yet, but soon will.
        self.kv_error = if waiting > 0 { error.max(Tokens::ZERO) } else { error };
        self.kv_error_of =
            (self.external_requests == 0 && self.peak_requests > 0).then_some(tracked.kv_tokens.max(Tokens(1.0)));

        self.slots.observe(scrape.running.unwrap_or(0), waiting, tracked.prefilling, now);
        self.peak_requests = tracked.requests;
        self.fresh_until = now + staleness;
        self.scrape = Some((now, Arc::new(scrape)));
    }

    pub fn is_fresh(&self, now: Moment) -> bool {
        now < self.fresh_until
    }

    pub fn fresh_until(&self) -> Moment {
        self.fresh_until
    }

    pub fn scrape(&self, now: Moment) -> Option<&Arc<Metrics>> {
        self.scrape.as_ref().filter(|_| self.is_fresh(now)).map(|scrape| &scrape.1)
    }

    pub fn age(&self, now: Moment) -> Option<Duration> {
        self.scrape.as_ref().map(|scrape| now.since(scrape.0))
    }

    pub fn external_requests(&self) -> u32 {
        self.external_requests
    }

    /// The error of the picker's estimate, now that the estimate is `kv_tokens`.
    pub fn kv_error(&self, kv_tokens: Tokens) -> Tokens {
        self.kv_error_of.map_or(self.kv_error, |then| self.kv_error * (kv_tokens / then).min(1.0))
    }
}
