//! The pool at one moment, as the gauges, `/debug/endpoints` and `usher status` show it. `None` is unknown.

use std::{collections::BTreeMap, net::SocketAddr, sync::Arc};

use foldhash::{HashMap, HashSet};
use serde::{Deserialize, Serialize};
use usher_picker::{EndpointDetails, EndpointView};

use crate::{
    scheduler::Scheduler,
    sources::{
        discovery::{Listing, Member},
        node_metrics,
        scrape::Scrapers,
    },
};

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Pool {
    /// How many endpoints are ready, of how many. Unknown until the first complete list.
    pub ready: Option<usize>,
    pub total: Option<usize>,
    pub problem: Option<String>,
    pub queue: Queue,
    pub endpoints: Vec<Endpoint>,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Queue {
    pub requests: usize,
    pub bytes: u64,
    pub longest_wait_ms: u64,
    /// This gateway's requests that have left the queue and not ended.
    pub in_flight: usize,
    pub saturation: Option<f64>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Endpoint {
    pub name: Arc<str>,
    pub address: Option<SocketAddr>,
    pub node: Option<Arc<str>>,
    pub state: State,
    pub reason: Option<String>,
    pub in_flight: Option<u32>,
    pub waiting: Option<u32>,
    pub running: Option<u32>,
    pub kv_usage: Option<f64>,
    pub cache_hit_ratio: Option<f64>,
    pub prefill_tokens_per_second: Option<f64>,
    pub indexed_tokens: Option<u64>,
    pub metrics_age_ms: Option<u64>,
    pub metrics_error: Option<String>,
    pub models: Option<Vec<Arc<str>>>,
    pub custom: BTreeMap<String, Option<f64>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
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

impl Pool {
    pub fn read(scheduler: &Scheduler, listing: &Listing, scrapers: &Scrapers, usage: &node_metrics::Values) -> Self {
        let (views, queue) = (scheduler.pool().detailed_endpoints(), Queue::read(scheduler));
        let mut views: HashMap<_, _> = views.map(|view| (view.0.address, view)).collect();
        let endpoint = |member: &Member| Endpoint {
            metrics_error: member.eligible().and_then(|address| scrapers.error(address)),
            custom: usage.by_member.get(&member.name).cloned().unwrap_or_default(),
            ..Endpoint::new(member, member.eligible().and_then(|address| views.remove(&address)).as_ref())
        };
        let endpoints = listing.members.iter().flatten().map(endpoint).collect();
        let total = listing.members.as_ref().map(Vec::len);
        let pool = Self { ready: None, total, problem: listing.problem.clone(), queue, endpoints };
        Self { ready: total.map(|_| pool.count(State::Ready)), ..pool }
    }

    pub fn count(&self, state: State) -> usize {
        self.endpoints.iter().filter(|endpoint| endpoint.state == state).count()
    }

    /// A pod counts once, however many ports it serves on.
    pub fn ready_pods(&self) -> Option<usize> {
        self.total.map(|_| self.serving().map(|endpoint| &endpoint.name).collect::<HashSet<_>>().len())
    }

    /// Over the ready endpoints that have the value.
    pub fn mean<T: Into<f64>>(&self, value: impl Fn(&Endpoint) -> Option<T>) -> Option<f64> {
        let values: Vec<f64> = self.serving().filter_map(value).map(Into::into).collect();
        (!values.is_empty()).then(|| values.iter().sum::<f64>() / values.len() as f64)
    }

    pub(super) fn models(&self) -> HashSet<Arc<str>> {
        self.endpoints.iter().flat_map(|endpoint| endpoint.models.iter().flatten()).cloned().collect()
    }

    fn serving(&self) -> impl Iterator<Item = &Endpoint> {
        self.endpoints.iter().filter(|endpoint| endpoint.state == State::Ready)
    }
}

impl Queue {
    pub(super) fn read(scheduler: &Scheduler) -> Self {
        let (queue, open_requests) = scheduler.queue();
        Self {
            requests: queue.requests,
            bytes: queue.bytes,
            longest_wait_ms: queue.longest_wait.as_millis() as u64,
            in_flight: open_requests.saturating_sub(queue.requests),
            saturation: queue.saturation,
        }
    }
}

impl Endpoint {
    fn new(member: &Member, view: Option<&(EndpointView, EndpointDetails)>) -> Self {
        let (view, details) = view.map(|(view, details)| (view, details)).unzip();
        let metrics = view.and_then(|view| view.metrics.as_ref());
        let reasons = [
            (State::Excluded, member.excluded.as_ref()),
            (State::Ejected, view.and_then(|view| view.ejected.as_ref())),
            (State::Failing, details.and_then(|details| details.failing.as_ref())),
        ];
        let (state, reason) = reasons.into_iter().find(|(_, reason)| reason.is_some()).unwrap_or((State::Ready, None));
        Self {
            name: member.name.clone(),
            address: member.address,
            node: member.node.clone(),
            state,
            reason: reason.cloned(),
            in_flight: view.map(|view| view.in_flight),
            waiting: metrics.and_then(|metrics| metrics.waiting),
            running: metrics.and_then(|metrics| metrics.running),
            kv_usage: metrics.and_then(|metrics| metrics.kv_usage),
            cache_hit_ratio: view.and_then(|view| view.cache_hit_ratio),
            prefill_tokens_per_second: view.and_then(|view| view.prefill_tokens_per_second).map(f64::round),
            indexed_tokens: view.map(|view| view.indexed_tokens),
            metrics_age_ms: view.and_then(|view| view.metrics_age).map(|age| age.as_millis() as u64),
            metrics_error: None,
            models: view.and_then(|view| view.models.clone()),
            custom: BTreeMap::new(),
        }
    }
}
