//! A server as people and gauges see it.

use std::{net::SocketAddr, sync::Arc, time::Duration};

use serde::{Deserialize, Serialize};

use super::{estimates::Estimates, rank::Rank, state::Server};
use crate::{
    base::{Abilities, Millis, Moment, Role, Tokens, mean},
    latency::{Timing, Work},
    models::ServedModels,
};

/// Speeds are given for prompts of this size.
const TYPICAL_PROMPT: Tokens = Tokens(4096.0);

#[derive(Clone, Debug)]
pub struct EndpointView {
    pub name: Arc<str>,
    pub address: SocketAddr,
    pub role: Role,
    pub revision: Option<Arc<str>>,
    pub abilities: Abilities,
    pub models: ServedModels,
    /// Why the server is ejected, if it is.
    pub ejected: Option<String>,
    /// Why it is failing, if it fails its requests or seems to hang, and yet is not ejected.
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

impl Server {
    pub fn view(&self, estimates: &Estimates, now: Moment) -> EndpointView {
        if let [only] = &self.ranks[..] {
            return self.view_of(only, estimates, now);
        }
        let ranks: Vec<_> = self.ranks.iter().map(|rank| self.view_of(rank, estimates, now)).collect();
        let each = || ranks.iter();
        EndpointView {
            in_flight: self.requests(),
            waiting: each().map(|rank| rank.waiting).sum(),
            running: each().map(|rank| rank.running).sum(),
            kv_usage: mean(each().filter_map(|rank| rank.kv_usage)),
            saturation: mean(each().filter_map(|rank| rank.saturation)),
            queued_prefill: each().map(|rank| rank.queued_prefill).max().unwrap_or_default(),
            prefill_tokens_per_second: mean(each().filter_map(|rank| rank.prefill_tokens_per_second)),
            cache_hit_ratio: mean(each().filter_map(|rank| rank.cache_hit_ratio)),
            indexed_tokens: each().map(|rank| rank.indexed_tokens).sum(),
            cache: CacheView {
                known: each().all(|rank| rank.cache.known),
                reason: each().find_map(|rank| rank.cache.reason.clone()),
                prediction_error: mean(each().filter_map(|rank| rank.cache.prediction_error)),
            },
            ranks,
            ..self.view_of(&self.ranks[0], estimates, now)
        }
    }

    fn view_of(&self, rank: &Rank, estimates: &Estimates, now: Moment) -> EndpointView {
        let page = rank.gauges.page(now);
        let timing = rank.timing(estimates);
        let known = |work| estimates.fit.knows(work).then(|| timing.of(work));
        let speed = |work| known(work).map(|time| Timing::default().of(work) / time);
        let prefill = Work::prefill(TYPICAL_PROMPT, Tokens::ZERO);
        EndpointView {
            name: self.endpoint.name.clone(),
            address: self.endpoint.address,
            role: self.endpoint.role,
            revision: self.endpoint.revision.clone(),
            abilities: self.abilities,
            models: self.models.clone(),
            ejected: self.health.ejection_reason().map(str::to_owned),
            failing: self.health.failing_reason().map(str::to_owned).or_else(|| {
                let silence = self.ranks.iter().filter_map(|rank| rank.silence(now)).max()?;
                Some(format!("it has requests, and has written no token for {} s", silence.as_secs()))
            }),
            in_flight: rank.load.requests,
            waiting: page.and_then(|page| page.waiting),
            running: page.and_then(|page| page.running),
            kv_usage: page.and_then(|page| page.kv_usage),
            metrics_age: rank.gauges.scraped_at.map(|then| now.since(then)),
            saturation: rank.saturation(now),
            queued_prefill: rank.backlog.remaining(now).into(),
            prefill_tokens_per_second: known(prefill).map(|time| TYPICAL_PROMPT.0 * (Millis(1e3) / time)),
            cache_hit_ratio: rank.cache.hit_ratio.known(),
            indexed_tokens: rank.cache.tokens(rank.cache.index.bytes(), &estimates.reuse).0 as u64,
            cache: CacheView {
                known: rank.cache.feed.is_believed(),
                reason: rank.cache.feed.doubt().map(str::to_owned),
                prediction_error: rank.cache.error.known(),
            },
            engine: EngineView {
                prefill_speed: speed(prefill),
                decode_speed: speed(Work::step(4.0, TYPICAL_PROMPT * 4.0)),
                delay_ms: timing.of(Work::intake(Tokens::ZERO)).0 as u32,
                kv_tokens: rank.cache.known_capacity.map(|tokens| tokens.0 as u64),
                slots: rank.gauges.slots.fixed(),
            },
            ranks: Vec::new(),
        }
    }
}
