//! The parts of a request's time.

use std::time::Duration;

use derive_more::{Add, Mul, Sum};
use serde::{Deserialize, Serialize, Serializer};

/// The two waits, the prefill and the decoding add up to the whole.
#[derive(Clone, Copy, Debug, Default, Add, Sum, Mul, Serialize, Deserialize)]
pub struct Times {
    #[serde(serialize_with = "rounded")]
    pub usher_wait_ms: f64,
    #[serde(serialize_with = "rounded")]
    pub engine_wait_ms: f64,
    #[serde(serialize_with = "rounded")]
    pub prefill_ms: f64,
    /// The part of the prefill that went on what the pool had computed before.
    #[serde(serialize_with = "rounded")]
    pub cache_miss_ms: f64,
    #[serde(serialize_with = "rounded")]
    pub decode_ms: f64,
    /// The part of the wait in usher that was for a cache with room for its conversation.
    #[serde(skip)]
    pub deferred_ms: f64,
    /// The parts of the miss that no cache had any more, and that usher had expected in the cache.
    #[serde(skip)]
    pub evicted_ms: f64,
    #[serde(skip)]
    pub unforeseen_ms: f64,
    /// The part of the decoding that it would not have taken alone on a usual pod.
    #[serde(skip)]
    pub crowding_ms: f64,
}

impl Times {
    pub fn total_ms(&self) -> f64 {
        self.usher_wait_ms + self.engine_wait_ms + self.prefill_ms + self.decode_ms
    }

    /// What other requests cost it.
    pub fn contention_ms(&self) -> f64 {
        self.usher_wait_ms - self.deferred_ms + self.engine_wait_ms + self.crowding_ms
    }

    /// What a larger cache would have saved it.
    pub fn cache_size_ms(&self) -> f64 {
        self.deferred_ms + self.evicted_ms
    }
}

/// How long some work took, and how long a usual pod would have taken with the same load.
#[derive(Clone, Copy, Debug, Add)]
pub struct Took {
    pub real: Duration,
    pub usual: Duration,
}

fn rounded<S: Serializer>(ms: &f64, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_f64((ms * 10.0).round() / 10.0)
}

/// As people read a time.
pub fn spoken(ms: f64) -> String {
    if ms < 1000.0 { format!("{ms:.0} ms") } else { format!("{:.1} s", ms / 1e3) }
}
