//! The pool and the gateways of one run.

use std::time::Duration;

use usher_picker::{Config, Policy};

use crate::engine::Hardware;

#[derive(Clone, Debug)]
pub struct Setup {
    pub picker: Config,
    /// Never empty.
    pub pods: Vec<Hardware>,
    /// The share of requests whose response comes whole, so that the picker never sees their first token.
    pub non_streamed: f64,
    /// Whether responses say how many tokens they used.
    pub usage: bool,
    /// How many gateways share the requests, at random. At least one.
    pub replicas: usize,
    /// Whether the gateways tell each other of their requests.
    pub shared_store: bool,
    pub seed: u64,
}

impl Setup {
    /// One gateway with default settings, in front of reference engines.
    pub fn new(policy: Policy, pods: usize, seed: u64) -> Self {
        Self {
            picker: Config { policy, ..Config::default() },
            pods: vec![Hardware::default(); pods],
            non_streamed: 0.0,
            usage: true,
            replicas: 1,
            shared_store: true,
            seed,
        }
    }

    /// `epp` knows nothing but what it scrapes, so it gets the Go picker's own period.
    pub(super) fn scrape_period(&self) -> Duration {
        Duration::from_millis(if self.picker.policy == Policy::Epp { 50 } else { 500 })
    }
}
