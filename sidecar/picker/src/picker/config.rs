//! What an operator can set.

use std::time::Duration;

use crate::{base::Disaggregation, policy::Policy};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Config {
    pub policy: Policy,
    /// A scrape of metrics older than this is unknown.
    pub metrics_staleness: Duration,
    /// How long a request may wait for its best endpoint before it takes any with room. Zero turns late binding off.
    pub late_binding: Duration,
    pub queue: QueueLimits,
    /// Without it, no request gets a prefiller.
    pub disaggregation: Option<Disaggregation>,
    /// It only breaks ties.
    pub seed: u64,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            policy: Policy::default(),
            metrics_staleness: Duration::from_secs(2),
            late_binding: Duration::from_secs(30),
            queue: QueueLimits::default(),
            disaggregation: None,
            seed: 0,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct QueueLimits {
    pub max_requests: usize,
    /// The total size of the waiting requests' bodies.
    pub max_bytes: u64,
    /// How long a request may wait for a saturated pool. One with a negative priority gets a tenth of this.
    pub max_wait: Duration,
    /// How long a request may wait for an empty pool to get an endpoint.
    pub empty_pool_wait: Duration,
}

impl Default for QueueLimits {
    fn default() -> Self {
        Self {
            max_requests: 10_000,
            max_bytes: 1 << 30,
            max_wait: Duration::from_secs(300),
            empty_pool_wait: Duration::ZERO,
        }
    }
}
