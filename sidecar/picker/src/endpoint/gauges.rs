//! What an endpoint's own metrics add to the ledger.
//!
//! A scrape is old by the time it is used, so it is never read as the load. It is compared with the ledger as it
//! arrives, and only the difference is kept.

use std::time::Duration;

use super::slots::Slots;
use crate::{Metrics, clock::Moment};

/// The ledger's account of an endpoint when a scrape arrives.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Account {
    pub requests: u32,
    pub kv_tokens: f64,
    pub kv_capacity: f64,
    /// Those whose prefill is not overdue, which explains their being in the engine's queue.
    pub prefilling: u32,
}

#[derive(Debug, Default)]
pub(crate) struct Gauges {
    fresh_until: Moment,
    /// Requests that the engine has and the ledger has not.
    external_requests: u32,
    /// KV tokens in use beyond the ledger's estimate, which may be too high.
    kv_error: f64,
    /// The ledger's estimate at the time, if the error is about its own requests and so ends with them.
    kv_error_of: Option<f64>,
    pub slots: Slots,
    /// The most requests that the ledger has had since the last scrape, any of which the next may show.
    peak_requests: u32,
    scrape: Option<Box<(Moment, Metrics)>>,
}

impl Gauges {
    pub fn note_requests(&mut self, requests: u32) {
        self.peak_requests = self.peak_requests.max(requests);
    }

    pub fn update(&mut self, mut scrape: Metrics, account: Account, now: Moment, staleness: Duration) {
        let waiting = scrape.waiting.unwrap_or(0);
        self.external_requests = waiting.saturating_add(scrape.running.unwrap_or(0)).saturating_sub(self.peak_requests);

        scrape.kv_usage = scrape.kv_usage.filter(|usage| usage.is_finite()).map(|usage| usage.clamp(0.0, 1.0));
        let error = scrape.kv_usage.map_or(0.0, |usage| usage * account.kv_capacity - account.kv_tokens);
        // Requests in the engine's queue hold no cache yet, but soon will.
        self.kv_error = if waiting > 0 { error.max(0.0) } else { error };
        self.kv_error_of =
            (self.external_requests == 0 && self.peak_requests > 0).then_some(account.kv_tokens.max(1.0));

        self.slots.observe(scrape.running.unwrap_or(0), waiting, account.prefilling, now);
        self.peak_requests = account.requests;
        self.fresh_until = now + staleness;
        self.scrape = Some(Box::new((now, scrape)));
    }

    pub fn is_fresh(&self, now: Moment) -> bool {
        now < self.fresh_until
    }

    pub fn fresh_until(&self) -> Moment {
        self.fresh_until
    }

    pub fn scrape(&self, now: Moment) -> Option<&Metrics> {
        self.scrape.as_ref().filter(|_| self.is_fresh(now)).map(|scrape| &scrape.1)
    }

    pub fn age(&self, now: Moment) -> Option<Duration> {
        self.scrape.as_ref().map(|scrape| now.since(scrape.0))
    }

    pub fn external_requests(&self) -> u32 {
        self.external_requests
    }

    /// The error of the ledger's estimate, now that this is `kv_tokens`.
    pub fn kv_error(&self, kv_tokens: f64) -> f64 {
        self.kv_error_of.map_or(self.kv_error, |then| self.kv_error * (kv_tokens / then).min(1.0))
    }
}
