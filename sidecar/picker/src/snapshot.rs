//! A copy of the pool that is quick to take, so that a caller can let go of its lock before it reads the copy.

use std::{collections::BTreeMap, net::SocketAddr, sync::Arc};

use crate::{
    EndpointDetails, EndpointView, Metrics,
    clock::Moment,
    endpoint::{EndpointState, ServedModels},
    pool::Pool,
};

/// The pool at one moment. Taking it costs the same however many models the endpoints list.
#[derive(Clone, Debug)]
pub struct PoolSnapshot {
    members: Vec<Member>,
    routes_by_model: bool,
    mixed: bool,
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
            view: endpoint.brief_view(&pool.estimates, now),
            details: endpoint.details(),
            metrics: endpoint.gauges().scrape(now).cloned(),
            models: endpoint.models().clone(),
        };
        let members = pool.members().iter().map(member).collect();
        Self { members, routes_by_model: pool.routes_by_model(), mixed: pool.is_mixed() }
    }

    /// In order of address.
    pub fn endpoints(self) -> Vec<EndpointView> {
        self.detailed_endpoints().map(|(view, _)| view).collect()
    }

    /// In order of address.
    pub fn detailed_endpoints(self) -> impl Iterator<Item = (EndpointView, EndpointDetails)> {
        self.members.into_iter().map(|Member { view, details, metrics, models }| {
            let models = models.is_known().then(|| models.names().cloned().collect());
            (EndpointView { metrics: metrics.map(Arc::unwrap_or_clone), models, ..view }, details)
        })
    }

    /// The endpoints for each model, in order of name. Empty when any endpoint will do for every model.
    pub fn model_map(&self) -> Vec<(Arc<str>, Vec<SocketAddr>)> {
        if !self.routes_by_model {
            return Vec::new();
        }
        let mut listing = BTreeMap::<_, Vec<_>>::new();
        for member in &self.members {
            member.models.names().for_each(|name| listing.entry(name).or_default().push(member));
        }
        let silent: Vec<_> =
            self.members.iter().filter(|member| member.models.may_serve_anything(self.mixed)).collect();
        let entry = |(name, listing): (&Arc<str>, Vec<&Member>)| {
            let serving = listing.iter().chain(&silent).filter(|member| !member.models.denies(name));
            let mut addresses: Vec<_> = serving.map(|member| member.view.address).collect();
            addresses.sort_unstable();
            addresses.dedup();
            (!addresses.is_empty()).then(|| (name.clone(), addresses))
        };
        listing.into_iter().filter_map(entry).collect()
    }
}
