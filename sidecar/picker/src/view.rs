//! Copies of the picker's state, for people and gauges.

use std::{net::SocketAddr, sync::Arc, time::Duration};

use serde::{Deserialize, Serialize};

use crate::{Candidate, Refusal, Role, endpoint::ServedModels};

#[derive(Clone, Debug)]
pub struct EndpointView {
    pub name: Arc<str>,
    pub address: SocketAddr,
    pub role: Role,
    pub models: ServedModels,
    /// Why the server is ejected, if it is.
    pub ejected: Option<String>,
    /// Why it is failing, if it fails its requests and yet is not ejected.
    pub failing: Option<String>,
    /// Tracked requests, other replicas' included.
    pub in_flight: u32,
    /// These three are from the last scrape, unless that is stale.
    pub waiting: Option<u32>,
    pub running: Option<u32>,
    pub kv_usage: Option<f64>,
    pub metrics_age: Option<Duration>,
    /// How full the server is, where 1 is saturated.
    pub saturation: Option<f64>,
    /// How long the prefills that it has been sent will still take.
    pub queued_prefill: Duration,
    pub prefill_tokens_per_second: Option<f64>,
    /// The share of recent prompt tokens that were expected in its cache.
    pub cache_hit_ratio: Option<f64>,
    /// How much the prefix index holds for it.
    pub indexed_tokens: u64,
    pub cache: CacheView,
    pub engine: EngineView,
    /// The same for each data-parallel rank, if there are several.
    pub ranks: Vec<Self>,
}

/// What has been learnt of a server's engine, or of its first if it has several.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct EngineView {
    /// As multiples of the speeds of an 8B model on an H100.
    pub prefill_speed: Option<f64>,
    pub decode_speed: Option<f64>,
    /// What a first token takes whatever the prompt and the load.
    pub delay_ms: u32,
    pub kv_tokens: Option<u64>,
    /// How many requests it runs at once, if it has shown a limit.
    pub slots: Option<u32>,
}

/// How the contents of a cache are known.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct CacheView {
    /// From the engine's events. Otherwise they are inferred from the requests that it was sent, for this `reason`.
    pub known: bool,
    pub reason: Option<String>,
    /// The gap between the predicted cached tokens and those in responses, as a share of the recent prompts.
    pub prediction_error: Option<f64>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct QueueView {
    pub requests: usize,
    /// The size of their bodies.
    pub bytes: u64,
    pub longest_wait: Duration,
    /// How full the servers are, where 1 is saturated. Unknown without metrics.
    pub saturation: Option<f64>,
}

/// What would become of a request if it arrived now.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Explanation {
    /// Every endpoint that could serve it, best first.
    pub candidates: Vec<Candidate>,
    pub would_wait: bool,
    pub refusal: Option<Refusal>,
    /// The estimated size of the prompt.
    pub prompt_tokens: u32,
}
