//! A copy of the pool that is quick to take, so that a caller can let go of its lock before it reads the copy.

use std::{collections::BTreeMap, net::SocketAddr, sync::Arc};

use foldhash::HashMap;

use crate::{
    CacheView, EndpointDetails, EndpointView, Metrics,
    clock::Moment,
    endpoint::{EndpointState, ServedModels},
    pool::{Absent, Pool},
};

/// The pool at one moment. Taking it costs the same however many models the endpoints list.
#[derive(Clone, Debug)]
pub struct PoolSnapshot {
    members: Vec<Member>,
    routes_by_model: bool,
    mixed: bool,
    absent: Arc<Absent>,
}

#[derive(Clone, Debug)]
struct Member {
    view: EndpointView,
    details: EndpointDetails,
    metrics: Option<Arc<Metrics>>,
    models: ServedModels,
}

impl PoolSnapshot {
    pub(crate) fn new(pool: &Pool, now: Moment) -> Self {
        let member = |endpoint: &EndpointState| Member {
            view: endpoint.brief_view(pool.estimates(endpoint.family()), now),
            details: endpoint.details(pool.estimates(endpoint.family()), now),
            metrics: endpoint.gauges().scrape(now).cloned(),
            models: endpoint.models().clone(),
        };
        let pods = pool.members().chunk_by(|a, b| a.address() == b.address());
        let members = pods
            .map(|ranks| if let [only] = ranks { member(only) } else { joined(ranks.iter().map(member).collect()) })
            .collect();
        Self { members, routes_by_model: pool.routes_by_model(), mixed: pool.is_mixed(), absent: pool.absent().clone() }
    }

    /// In order of address.
    pub fn endpoints(self) -> Vec<EndpointView> {
        self.detailed_endpoints().map(|(view, _)| view).collect()
    }

    /// In order of address.
    pub fn detailed_endpoints(self) -> impl Iterator<Item = (EndpointView, EndpointDetails)> {
        self.members.into_iter().map(|Member { view, details, metrics, models }| {
            let details = EndpointDetails { base_models: models.bases().cloned().collect(), ..details };
            let models = models.is_known().then(|| models.names().cloned().collect());
            (EndpointView { metrics: metrics.map(Arc::unwrap_or_clone), models, ..view }, details)
        })
    }

    /// Every model that exists, with or without an endpoint, and the base model that it is or adapts.
    pub fn base_models(&self) -> BTreeMap<Arc<str>, Arc<str>> {
        let listed = self.members.iter().flat_map(|member| member.models.with_bases());
        // A later entry wins, so a named adapter that is listed has its base.
        let all: HashMap<_, _> = self.absent.models().chain(listed).collect();
        all.into_iter().map(|(name, base)| (name.clone(), base.clone())).collect()
    }

    /// The endpoints that prefill for others and are not ejected, each with the models that it lists.
    pub fn prefillers(&self) -> impl Iterator<Item = (SocketAddr, impl Iterator<Item = &Arc<str>>)> {
        let is_usable = |member: &&Member| member.details.role.prefills_for_others() && member.view.ejected.is_none();
        self.members.iter().filter(is_usable).map(|member| (member.view.address, member.models.names()))
    }

    /// The endpoints that take clients' requests, in order.
    pub fn decoders(&self) -> impl Iterator<Item = SocketAddr> {
        self.members.iter().filter(|member| member.details.role.decodes()).map(|member| member.view.address)
    }

    /// The endpoints for each model that exists, in order of name. Empty when any endpoint will do for every model.
    pub fn model_map(&self) -> Vec<(Arc<str>, Vec<SocketAddr>)> {
        if !self.routes_by_model {
            return Vec::new();
        }
        let mut listing: BTreeMap<_, Vec<_>> = self.absent.models().map(|(name, _)| (name, Vec::new())).collect();
        let decoders = || self.members.iter().filter(|member| member.details.role.decodes());
        for member in decoders() {
            member.models.names().for_each(|name| listing.entry(name).or_default().push(member));
        }
        let silent: Vec<_> = decoders().filter(|member| member.models.may_serve_anything(self.mixed)).collect();
        let entry = |(name, listing): (&Arc<str>, Vec<&Member>)| {
            let serving = listing.iter().chain(&silent).filter(|member| !member.models.denies(name));
            let mut addresses: Vec<_> = serving.map(|member| member.view.address).collect();
            addresses.sort_unstable();
            addresses.dedup();
            (!addresses.is_empty() || listing.is_empty()).then(|| (name.clone(), addresses))
        };
        listing.into_iter().filter_map(entry).collect()
    }
}

/// The ranks behind one address as one endpoint.
fn joined(ranks: Vec<Member>) -> Member {
    fn mean(values: impl Iterator<Item = Option<f64>>) -> Option<f64> {
        let (sum, count) = values.flatten().fold((0.0, 0.0), |(sum, count), value| (sum + value, count + 1.0));
        (count > 0.0).then(|| sum / count)
    }
    let (first, views, details) =
        (ranks[0].clone(), || ranks.iter().map(|rank| &rank.view), || ranks.iter().map(|rank| &rank.details));
    let pages = || ranks.iter().filter_map(|rank| rank.metrics.as_deref());
    let metrics = first.metrics.as_deref().map(|page| Metrics {
        waiting: pages().map(|page| page.waiting).sum(),
        running: pages().map(|page| page.running).sum(),
        kv_usage: mean(pages().map(|page| page.kv_usage)),
        kv_tokens: pages().map(|page| page.kv_tokens).sum(),
        ..page.clone()
    });
    let view = EndpointView {
        in_flight: views().map(|view| view.in_flight).sum(),
        cache_hit_ratio: mean(views().map(|view| view.cache_hit_ratio)),
        indexed_tokens: views().map(|view| view.indexed_tokens).sum(),
        prefill_tokens_per_second: mean(views().map(|view| view.prefill_tokens_per_second)),
        ..first.view
    };
    let cache = CacheView {
        is_known: details().all(|details| details.cache.is_known),
        doubt: details().find_map(|details| details.cache.doubt.clone()),
        prediction_error: mean(details().map(|details| details.cache.prediction_error)),
    };
    let own = |rank: &Member| {
        (EndpointView { metrics: rank.metrics.as_deref().cloned(), ..rank.view.clone() }, rank.details.cache.clone())
    };
    let (saturation, ranks) = (mean(details().map(|details| details.saturation)), ranks.iter().map(own).collect());
    let queued_prefill = details().map(|details| details.queued_prefill).max().unwrap_or_default();
    Member {
        view,
        details: EndpointDetails { queued_prefill, saturation, cache, ranks, ..first.details },
        metrics: metrics.map(Arc::new),
        models: first.models,
    }
}
