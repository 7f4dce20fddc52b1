//! Copies of the picker's state. They are quick to take, so that a caller can let go of its lock before it reads one.

use std::{
    collections::BTreeMap,
    net::SocketAddr,
    sync::Arc,
    time::{Duration, Instant},
};

use foldhash::HashMap;

use super::{
    Picker,
    effect::Refusal,
    pool::{ModelPool, Pending, Verdict},
};
use crate::{
    base::{Request, mean},
    models::{Absent, Catalog},
    policy::{Candidate, Ranking},
    server::EndpointView,
};

/// The servers at one moment. Taking it costs the same however many models they list.
#[derive(Clone, Debug)]
pub struct Snapshot {
    /// In order of address.
    pub endpoints: Vec<EndpointView>,
    /// How many servers the present traffic needs, for each base model. One that no server has named has an empty name.
    pub needed: Vec<(Arc<str>, f64)>,
    routes_by_model: bool,
    is_mixed: bool,
    absent: Arc<Absent>,
}

impl Snapshot {
    /// Every model that exists, with or without a server, and the base model that it is or adapts.
    pub fn base_models(&self) -> BTreeMap<Arc<str>, Arc<str>> {
        let listed = self.endpoints.iter().flat_map(|endpoint| endpoint.models.with_bases());
        // A later entry wins, so a named adapter that is listed has its base.
        let all: HashMap<_, _> = self.absent.models().chain(listed).collect();
        all.into_iter().map(|(name, base)| (name.clone(), base.clone())).collect()
    }

    /// The endpoints that prefill for others and are not ejected.
    pub fn prefillers(&self) -> impl Iterator<Item = &EndpointView> {
        self.endpoints.iter().filter(|endpoint| endpoint.role.prefills_for_others() && endpoint.ejected.is_none())
    }

    /// The endpoints that take clients' requests.
    pub fn decoders(&self) -> impl Iterator<Item = &EndpointView> {
        self.endpoints.iter().filter(|endpoint| endpoint.role.decodes())
    }

    /// The endpoints for each model that exists, in order of name. Empty when any endpoint will do for every model.
    pub fn model_map(&self) -> Vec<(Arc<str>, Vec<SocketAddr>)> {
        if !self.routes_by_model {
            return Vec::new();
        }
        let mut listing: BTreeMap<_, Vec<_>> = self.absent.models().map(|(name, _)| (name, Vec::new())).collect();
        for endpoint in self.decoders() {
            endpoint.models.names().for_each(|name| listing.entry(name).or_default().push(endpoint));
        }
        let silent: Vec<_> = self.decoders().filter(|it| it.models.may_serve_anything(self.is_mixed)).collect();
        let entry = |(name, listing): (&Arc<str>, Vec<&EndpointView>)| {
            let serving = listing.iter().chain(&silent).filter(|endpoint| !endpoint.models.denies(name));
            let mut addresses: Vec<_> = serving.map(|endpoint| endpoint.address).collect();
            addresses.sort_unstable();
            addresses.dedup();
            let is_denied_by_all = !listing.is_empty() && listing.iter().all(|endpoint| endpoint.models.denies(name));
            (!is_denied_by_all).then(|| (name.clone(), addresses))
        };
        listing.into_iter().filter_map(entry).collect()
    }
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

impl Picker {
    pub fn snapshot(&self, now: Instant) -> Snapshot {
        let mut endpoints = Vec::new();
        for ModelPool { fleet, .. } in &self.pools.all {
            endpoints.extend(
                fleet.members().iter().map(|it| it.view(fleet.estimates(it.endpoint.role), self.clock.read(now))),
            );
        }
        endpoints.sort_by_key(|view| view.address);
        let Catalog { routes_by_model, is_mixed, ref absent, .. } = self.pools.catalog;
        let need = |pool: &ModelPool| {
            (pool.names.first().cloned().unwrap_or_default(), pool.demand.servers(&pool.fleet, self.clock.read(now)))
        };
        let needed = self
            .pools
            .all
            .iter()
            .filter(|pool| !pool.names.is_empty() || !pool.fleet.is_deserted())
            .map(need)
            .collect();
        Snapshot { endpoints, needed, routes_by_model, is_mixed, absent: absent.clone() }
    }

    pub fn queue(&self, now: Instant) -> QueueView {
        let now = self.clock.read(now);
        let queues = || self.pools.all.iter().map(|pool| &pool.queue);
        let parked = || self.lookup.parked.iter();
        let first = queues().filter_map(|queue| queue.first_arrival()).chain(parked().map(|it| it.arrived)).min();
        QueueView {
            requests: queues().map(|queue| queue.len()).sum::<usize>() + parked().len(),
            bytes: queues()
                .map(|queue| queue.bytes)
                .chain(parked().map(|it| it.request.body_bytes))
                .fold(0, u64::saturating_add),
            longest_wait: now.since(first.unwrap_or(now)),
            saturation: mean(
                self.pools.members().flat_map(|server| &server.ranks).filter_map(|rank| rank.saturation(now)),
            ),
        }
    }

    /// What would become of a request, were it first in its queue.
    pub fn explain(&self, request: &Request, now: Instant) -> Explanation {
        let now = self.clock.read(now);
        let model = self.pools.catalog.listed_name(request.model.as_deref(), request.adapter.as_ref());
        let request = &Request { model: model.or_else(|| request.model.clone()), ..request.clone() };
        let pending = Pending::new(request, now);
        let pool = &self.pools.all[self.pools.for_request(request)];
        let verdict = pool.decide(&self.config, &self.pools.catalog, pending, now);
        let context = pool.context(&self.config, &self.pools.catalog, pending, now);
        Explanation {
            candidates: Ranking::of_all(self.config.policy, context).candidates(usize::MAX),
            would_wait: matches!(verdict, Verdict::Wait { .. } | Verdict::Late { .. }),
            refusal: if let Verdict::Refuse(reason) = verdict { Some(pool.refusal(reason, now)) } else { None },
            prompt_tokens: context.size.tokens.whole(),
        }
    }

    /// The endpoints that take clients' requests for a model.
    pub fn addresses<'a>(&'a self, model: Option<&'a str>) -> impl Iterator<Item = SocketAddr> {
        self.pools.serving(model).map(|(_, server)| server.endpoint.address)
    }

    /// Whether the picker knows of a request on the server.
    pub fn is_in_use(&self, address: SocketAddr) -> bool {
        self.pools.all.iter().filter_map(|pool| pool.fleet.member(address)).any(|server| server.requests() > 0)
    }

    /// The models whose last server has left, each with its base model.
    pub fn departed_models(&self) -> BTreeMap<Arc<str>, Arc<str>> {
        self.pools.catalog.absent.departed().map(|(name, base)| (name.clone(), base.clone())).collect()
    }

    /// False when any endpoint will do for every model.
    pub fn routes_by_model(&self) -> bool {
        self.pools.catalog.routes_by_model
    }

    /// How many requests are tracked, other replicas' and those on departed servers included.
    pub fn in_flight(&self) -> usize {
        self.requests.len() + self.prefills.len()
    }
}
