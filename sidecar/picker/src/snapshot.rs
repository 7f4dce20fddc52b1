//! A copy of the servers that is quick to take, so that a caller can let go of its lock before it reads the copy.

use std::{collections::BTreeMap, net::SocketAddr, sync::Arc};

use foldhash::HashMap;

use crate::{CacheView, EndpointView, pool::Absent, stats::mean};

/// The servers at one moment. Taking it costs the same however many models they list.
#[derive(Clone, Debug)]
pub struct Snapshot {
    /// In order of address.
    pub endpoints: Vec<EndpointView>,
    pub(crate) routes_by_model: bool,
    pub(crate) is_mixed: bool,
    pub(crate) absent: Arc<Absent>,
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
            (!addresses.is_empty() || listing.is_empty()).then(|| (name.clone(), addresses))
        };
        listing.into_iter().filter_map(entry).collect()
    }
}

impl EndpointView {
    /// A server from the views of its ranks, of which there is at least one.
    pub(crate) fn of_ranks(mut ranks: Vec<Self>) -> Self {
        if ranks.len() == 1 {
            return ranks.remove(0);
        }
        let each = || ranks.iter();
        let server = Self {
            in_flight: each().map(|rank| rank.in_flight).sum(),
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
            ..ranks[0].clone()
        };
        Self { ranks, ..server }
    }
}
