//! The pool at one moment, as the gauges, `/debug/endpoints` and `usher status` show it. `None` is unknown.

use std::{net::SocketAddr, sync::Arc, time::Instant};

use foldhash::{HashMap, HashSet};
use serde::{Deserialize, Serialize};
use usher_picker::{QueueView, RequestId, Snapshot};
use usher_scheduler::RequestState;

use super::{
    endpoint::{Endpoint, State},
    leaving,
    models::{self, Bases, Model},
    queue::Queue,
};
use crate::{
    scheduler::Scheduler,
    sources::{
        discovery::{Listing, Member},
        node_metrics,
        scrape::{Scrapers, Status},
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
    #[serde(default)]
    pub models: Vec<Model>,
    #[serde(skip)]
    pub bases: Bases,
    /// See [`Snapshot::needed`].
    #[serde(skip)]
    pub needed: Vec<(Arc<str>, f64)>,
}

impl Pool {
    pub fn read(scheduler: &Scheduler, listing: &Listing, scrapers: &Scrapers, usage: &node_metrics::Values) -> Self {
        let status = |address| scrapers.status(address);
        let mut pool =
            Self::new(scheduler.pool(), &scheduler.queue().0, &scheduler.requests(), listing, status, Instant::now());
        for endpoint in &mut pool.endpoints {
            endpoint.custom = usage.by_member.get(&endpoint.name).cloned().unwrap_or_default();
        }
        pool
    }

    /// `open` are this gateway's requests, and `status` says how each endpoint's pages are being read.
    pub fn new(
        snapshot: Snapshot,
        queue: &QueueView,
        open: &[(RequestId, Arc<RequestState>)],
        listing: &Listing,
        status: impl Fn(SocketAddr) -> Status,
        now: Instant,
    ) -> Self {
        let bases = snapshot.base_models();
        let mut views: HashMap<_, _> = snapshot.endpoints.into_iter().map(|view| (view.address, view)).collect();
        let endpoint = |member: &Member| {
            let view = member.eligible().and_then(|address| views.remove(&address));
            Endpoint::new(member, view.as_ref(), member.eligible().map(&status).unwrap_or_default())
        };
        let mut endpoints: Vec<_> = listing.members.iter().flatten().map(endpoint).collect();
        leaving::add(&mut endpoints, open);
        let total = listing.members.as_ref().map(Vec::len);
        let pool = Self {
            ready: None,
            total,
            problem: listing.problem.clone(),
            queue: Queue::new(queue, open.len()),
            models: models::with_requests(&models::of(&bases, &endpoints), &bases, open, now),
            endpoints,
            bases,
            needed: snapshot.needed,
        };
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

    pub(super) fn model_names(&self) -> HashSet<Arc<str>> {
        self.bases.keys().cloned().collect()
    }

    pub fn serving(&self) -> impl Iterator<Item = &Endpoint> {
        self.endpoints.iter().filter(|endpoint| endpoint.state == State::Ready)
    }
}
