//! usher's own Prometheus metrics.

use std::sync::Arc;

use prometheus::{IntCounter, Registry};
use usher_picker::RequestId;

use crate::hub::{Finish, Journey, Observer};

#[derive(Debug)]
pub struct Telemetry {
    pub registry: Registry,
    requests: IntCounter,
    scrape_failures: IntCounter,
}

impl Telemetry {
    pub fn new() -> anyhow::Result<Arc<Self>> {
        let registry = Registry::new();
        let counter = |name: &str, help: &str| {
            let counter = IntCounter::new(name, help)?;
            registry.register(Box::new(counter.clone())).map(|()| counter)
        };
        let requests = counter("usher_requests_total", "Requests that have ended.")?;
        let scrape_failures = counter("usher_scrape_failures_total", "Scrapes of a model server that failed.")?;
        Ok(Arc::new(Self { registry, requests, scrape_failures }))
    }

    pub fn scrape_failed(&self) {
        self.scrape_failures.inc();
    }
}

impl Observer for Telemetry {
    fn finished(&self, _: RequestId, _: &Journey, _: &Finish) {
        self.requests.inc();
    }
}
