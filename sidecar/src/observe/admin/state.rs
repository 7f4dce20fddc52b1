//! What the routes of both listeners read.

use std::sync::Arc;

use serde_json::Value;
use tokio::sync::watch;
use usher_picker::Policy;

use super::metrics_auth::MetricsAuth;
use crate::{
    base::readiness::Readiness,
    observe::{
        findings::Findings,
        telemetry::{Pool, Telemetry},
    },
    scheduler::Scheduler,
    sources::{accounting::Accounting, discovery::Listing, node_metrics, scrape::Scrapers},
};

#[derive(Debug)]
pub struct State {
    pub scheduler: Arc<Scheduler>,
    pub telemetry: Arc<Telemetry>,
    pub accounting: Accounting,
    pub findings: Findings,
    pub policy: Policy,
    pub scrapers: Arc<Scrapers>,
    /// The pool, as requests are being routed.
    pub listing: watch::Receiver<Listing>,
    pub readiness: Readiness,
    pub usage: watch::Receiver<node_metrics::Values>,
    /// The effective settings, without secrets.
    pub settings: Value,
    /// The config file that is in use.
    pub config: watch::Receiver<Value>,
    pub metrics_auth: Option<MetricsAuth>,
}

impl State {
    pub(super) fn settings(&self) -> Value {
        let mut settings = self.settings.clone();
        settings["file"] = self.config.borrow().clone();
        settings
    }

    pub(super) fn pool(&self) -> Pool {
        Pool::read(&self.scheduler, &self.listing.borrow(), &self.scrapers, &self.usage.borrow())
    }
}
