//! One endpoint at one moment. `None` is unknown.

use std::{collections::BTreeMap, net::SocketAddr, sync::Arc};

use serde::{Deserialize, Serialize};
use usher_picker::{CacheView, EndpointView, EngineView, Role};

use crate::sources::{
    discovery::Member,
    scrape::{NO_EVENTS, Status},
};

/// So many requests in an engine's own queue are worth a look, and so is a KV cache this full.
const MANY_WAITING: u32 = 5;
const FULL_CACHE: f64 = 0.95;

#[derive(Debug, Serialize, Deserialize)]
pub struct Endpoint {
    pub name: Arc<str>,
    pub address: Option<SocketAddr>,
    pub node: Option<Arc<str>>,
    pub state: State,
    pub reason: Option<String>,
    /// What is wrong with it, though it is ready.
    pub warning: Option<String>,
    #[serde(default)]
    pub role: Role,
    pub queued_prefill_ms: Option<u64>,
    pub in_flight: Option<u32>,
    pub waiting: Option<u32>,
    pub running: Option<u32>,
    pub kv_usage: Option<f64>,
    pub cache_hit_ratio: Option<f64>,
    pub prefill_tokens_per_second: Option<f64>,
    pub indexed_tokens: Option<u64>,
    pub metrics_age_ms: Option<u64>,
    pub metrics_error: Option<String>,
    pub models_error: Option<String>,
    pub events_error: Option<String>,
    pub prefix_caching: Option<bool>,
    pub models: Option<Vec<Arc<str>>>,
    #[serde(default)]
    pub base_models: Vec<Arc<str>>,
    pub saturation: Option<f64>,
    pub cache: Option<CacheView>,
    pub engine: Option<EngineView>,
    /// Its data-parallel engines, if it has several.
    #[serde(default)]
    pub ranks: Vec<Rank>,
    pub custom: BTreeMap<String, Option<f64>>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Rank {
    pub rank: usize,
    pub in_flight: u32,
    pub waiting: Option<u32>,
    pub running: Option<u32>,
    pub kv_usage: Option<f64>,
    pub cache_hit_ratio: Option<f64>,
    pub cache: CacheView,
}

impl Rank {
    fn new((rank, view): (usize, &EndpointView)) -> Self {
        let EndpointView { in_flight, waiting, running, kv_usage, cache_hit_ratio, .. } = *view;
        Self { rank, in_flight, waiting, running, kv_usage, cache_hit_ratio, cache: view.cache.clone() }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum State {
    Ready,
    /// It fails its requests, and gets more since no other endpoint does better.
    Failing,
    Ejected,
    Excluded,
}

impl State {
    pub const ALL: [Self; 4] = [Self::Ready, Self::Failing, Self::Ejected, Self::Excluded];

    pub fn code(self) -> &'static str {
        match self {
            Self::Ready => "ready",
            Self::Failing => "failing",
            Self::Ejected => "ejected",
            Self::Excluded => "excluded",
        }
    }
}

impl Endpoint {
    pub(super) fn new(member: &Member, view: Option<&EndpointView>, status: Status) -> Self {
        let reasons = [
            (State::Excluded, member.excluded.as_ref()),
            (State::Ejected, view.and_then(|view| view.ejected.as_ref())),
            (State::Failing, view.and_then(|view| view.failing.as_ref())),
        ];
        let (state, reason) = reasons.into_iter().find(|(_, reason)| reason.is_some()).unwrap_or((State::Ready, None));
        Self {
            name: member.name.clone(),
            address: member.address,
            node: member.node.clone(),
            state,
            reason: reason.cloned(),
            warning: warning(view, &status).filter(|_| state == State::Ready),
            role: member.role,
            queued_prefill_ms: view.map(|view| view.queued_prefill.as_millis() as u64),
            in_flight: view.map(|view| view.in_flight),
            waiting: view.and_then(|view| view.waiting),
            running: view.and_then(|view| view.running),
            kv_usage: view.and_then(|view| view.kv_usage),
            cache_hit_ratio: view.and_then(|view| view.cache_hit_ratio),
            prefill_tokens_per_second: view.and_then(|view| view.prefill_tokens_per_second).map(f64::round),
            indexed_tokens: view.map(|view| view.indexed_tokens),
            metrics_age_ms: view.and_then(|view| view.metrics_age).map(|age| age.as_millis() as u64),
            metrics_error: status.metrics_error,
            models_error: status.models_error,
            events_error: status.events_error,
            prefix_caching: status.prefix_caching,
            models: view.filter(|view| view.models.is_known()).map(|view| view.models.names().cloned().collect()),
            base_models: view.map(|view| view.models.bases().cloned().collect()).unwrap_or_default(),
            saturation: view.and_then(|view| view.saturation),
            cache: view.map(|view| view.cache.clone()),
            engine: view.map(|view| view.engine),
            ranks: view.iter().flat_map(|view| &view.ranks).enumerate().map(Rank::new).collect(),
            custom: BTreeMap::new(),
        }
    }

    /// Its requests, by its engine's count.
    pub fn reported_requests(&self) -> Option<u32> {
        self.waiting.into_iter().chain(self.running).reduce(u32::saturating_add)
    }

    /// Adds to what is wrong with it, if it is ready.
    pub fn warn(&mut self, reason: &str) {
        match &mut self.warning {
            _ if self.state != State::Ready => {}
            Some(known) if known.contains(reason) => {}
            Some(known) => *known += &format!("; {reason}"),
            None => self.warning = Some(reason.into()),
        }
    }

    pub fn publishes_no_events(&self) -> bool {
        self.cache.as_ref().is_some_and(|cache| cache.reason.as_deref() == Some(NO_EVENTS))
    }
}

fn warning(view: Option<&EndpointView>, status: &Status) -> Option<String> {
    let waiting = view.and_then(|view| view.waiting);
    let kv_usage = view.and_then(|view| view.kv_usage);
    let faults = [
        status.metrics_error.as_ref().map(|error| format!("no metrics: {error}")),
        waiting.filter(|&count| count >= MANY_WAITING).map(|count| format!("{count} requests wait in its engine")),
        kv_usage.filter(|&usage| usage >= FULL_CACHE).map(|_| "its KV cache is full".into()),
        status.events_error.clone(),
    ];
    faults.into_iter().flatten().reduce(|all, fault| format!("{all}; {fault}"))
}
