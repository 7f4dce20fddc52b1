//! Copies of the picker's state, for people and gauges.

use std::{net::SocketAddr, sync::Arc, time::Duration};

use crate::{Candidate, Metrics, Refusal, Role};

#[derive(Clone, Debug, PartialEq)]
pub struct EndpointView {
    pub name: Arc<str>,
    pub address: SocketAddr,
    /// Why it is ejected, if it is.
    pub ejected: Option<String>,
    /// Tracked requests, other replicas' included.
    pub in_flight: u32,
    /// The last scrape, unless it is stale.
    pub metrics: Option<Metrics>,
    /// The age of the last scrape, stale or not.
    pub metrics_age: Option<Duration>,
    /// The models and adapters that it is known to serve.
    pub models: Option<Vec<Arc<str>>>,
    /// The share of recent prompt tokens that were expected in its cache.
    pub cache_hit_ratio: Option<f64>,
    /// How much the prefix index holds for it.
    pub indexed_tokens: u64,
    /// Unknown until it has been learnt.
    pub prefill_tokens_per_second: Option<f64>,
}

/// What [`EndpointView`] has no place for. This type may grow, which that one may not.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct EndpointDetails {
    /// Why it is failing, if it fails its requests and yet is not ejected.
    pub failing: Option<String>,
    /// How full it is, where 1 is saturated.
    pub saturation: Option<f64>,
    /// Those of its models that are not adapters.
    pub base_models: Vec<Arc<str>>,
    pub cache: CacheView,
    pub engine: EngineView,
    pub role: Role,
    /// How long the prefills that it has been sent will still take.
    pub queued_prefill: Duration,
    /// Each data-parallel engine, in order, if there are several.
    pub ranks: Vec<(EndpointView, CacheView)>,
}

/// What has been learnt of an endpoint's engine, or of its first if it has several.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct EngineView {
    /// As multiples of the speeds of an 8B model on an H100.
    pub prefill_speed: Option<f64>,
    pub decode_speed: Option<f64>,
    /// What a first token takes whatever the prompt and the load.
    pub delay: Duration,
    pub kv_tokens: Option<u64>,
    /// How many requests it runs at once, if it has shown a limit.
    pub slots: Option<u32>,
}

/// How the contents of a cache are known.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct CacheView {
    /// From the engine's events. Otherwise they are inferred from the requests that it was sent.
    pub is_known: bool,
    /// Why they are inferred, if the engine was asked for events.
    pub doubt: Option<String>,
    /// The gap between the predicted cached tokens and those in responses, as a share of the recent prompts.
    pub prediction_error: Option<f64>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct QueueView {
    pub requests: usize,
    /// The size of their bodies.
    pub bytes: u64,
    pub longest_wait: Duration,
    /// How full the pool is, where 1 is saturated. Unknown without metrics.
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
