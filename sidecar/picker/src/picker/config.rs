//! What an operator can set.

use std::time::Duration;

use crate::{
    base::Disaggregation,
    policy::{Mechanism, Policy},
    server::Lessons,
};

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
    /// A part of the default policy to leave out. Only measurements set this.
    pub without: Option<Mechanism>,
}

impl Config {
    pub(super) fn uses(&self, mechanism: Mechanism) -> bool {
        self.without != Some(mechanism)
    }

    pub(super) fn lessons(&self) -> Lessons {
        let [usage, timing, own_timing] =
            [Mechanism::Usage, Mechanism::Timing, Mechanism::OwnTiming].map(|mechanism| self.uses(mechanism));
        Lessons { usage, timing, own_timing }
    }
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
            without: None,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct QueueLimits {
    pub max_requests: usize,
    /// The total size of the waiting requests' bodies.
    pub max_bytes: u64,
    /// After this long a request that waits for a saturated pool is refused. A negative priority gets a tenth.
    pub max_wait: Duration,
    /// How long a request may wait for an empty pool to get an endpoint.
    pub empty_pool_wait: Duration,
}

impl Default for QueueLimits {
    fn default() -> Self {
        Self {
            max_requests: 10_000,
            max_bytes: 1 << 30,
            max_wait: Duration::from_hours(1),
            empty_pool_wait: Duration::ZERO,
        }
    }
}
