//! The set of servers that are being scraped.

use std::{collections::BTreeMap, convert::Infallible, fmt, net::SocketAddr, sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::{runtime, sync::Notify, task::AbortHandle};
use usher_api::tenants::ServerKeys;
use usher_picker::Endpoint;
use usher_scheduler::model_list::ModelLists;

use super::{
    models, parser, profile,
    server::Server,
    shared::{Access, Shared},
    spec::Config,
};
use crate::{
    base::{offload, outages::Outages},
    scheduler::Scheduler,
};

/// How long the pool's list may lag behind a change in a model's details. A change of names shows at once.
const MODEL_DETAILS_PERIOD: Duration = Duration::from_secs(30);

/// A task for each endpoint of the pool. Dropping this ends them.
pub struct Scrapers {
    shared: Arc<Shared>,
    /// For each source of endpoints, in order.
    accesses: Mutex<Vec<Arc<Access>>>,
    runtime: runtime::Handle,
    tasks: Mutex<BTreeMap<SocketAddr, Task>>,
}

/// How the reading of one server goes.
#[derive(Debug, Default)]
pub struct Status {
    pub metrics_error: Option<String>,
    pub models_error: Option<String>,
    pub events_error: Option<String>,
    pub prefix_caching: Option<bool>,
}

struct Task {
    server: Arc<Server>,
    handle: AbortHandle,
}

impl Scrapers {
    /// The tasks will run on the current runtime. `count_failure` is called for each scrape that fails.
    pub fn new(
        accesses: Vec<Arc<Access>>,
        config: &Config,
        scheduler: Arc<Scheduler>,
        count_failure: impl Fn() + Send + Sync + 'static,
    ) -> anyhow::Result<Self> {
        let shared = Shared {
            parser: Arc::new(parser::Parser::new(config)).into(),
            scheduler,
            count_failure: Box::new(count_failure),
            lists_changed: Notify::new(),
            scrapes: Mutex::new(Outages::new("metrics scrape", 3, "more pods: see /debug/endpoints")),
            feeds: Mutex::new(Outages::new("following KV events", 3, "more pods: see /debug/endpoints")),
            keys: Mutex::new(Outages::new("listing models", 0, "the pool")),
        };
        Ok(Self {
            shared: Arc::new(shared),
            accesses: accesses.into(),
            runtime: runtime::Handle::try_current()?,
            tasks: Mutex::default(),
        })
    }

    /// Takes effect with the next [`Self::set`]. Returns whether they are new.
    pub fn set_accesses(&self, accesses: &[Arc<Access>]) -> bool {
        let old = std::mem::replace(&mut *self.accesses.lock(), accesses.into());
        !old.iter().map(Arc::as_ptr).eq(accesses.iter().map(Arc::as_ptr))
    }

    pub fn set_config(&self, config: &Config) {
        *self.shared.parser.write() = parser::Parser::new(config).into();
    }

    /// Scrapes these endpoints from now on, new ones at once. Tell the picker of them first: some events come only
    /// once.
    pub fn set(&self, endpoints: &[Endpoint], source_of: impl Fn(SocketAddr) -> usize) {
        let wanted: BTreeMap<_, _> = endpoints.iter().map(|endpoint| (endpoint.address, endpoint)).collect();
        let mut tasks = self.tasks.lock();
        let accesses = self.accesses.lock();
        let access_of = |address| accesses.get(source_of(address)).unwrap_or(&accesses[0]);
        // A new name alone must not start afresh, since the picker keeps what it was told of that server.
        tasks.retain(|address, task| {
            Arc::ptr_eq(&task.server.access, access_of(*address))
                && wanted.get(address).is_some_and(|endpoint| endpoint.incarnation == task.server.endpoint.incarnation)
        });
        for (address, endpoint) in wanted {
            tasks.entry(address).or_insert_with(|| {
                let server = Arc::new(Server::new(endpoint.clone(), access_of(address).clone(), self.shared.clone()));
                let watched = server.clone();
                let watch = async move { tokio::join!(watched.run(), profile::follow(&watched)) };
                Task { handle: self.runtime.spawn(watch).abort_handle(), server }
            });
        }
    }

    /// Passes `publish` the lists of models of the whole pool, and whether all the servers keep Claude Code's billing line.
    pub async fn keep_model_list(self: Arc<Self>, publish: impl Fn(ModelLists, bool)) -> Infallible {
        loop {
            let _ = tokio::time::timeout(MODEL_DETAILS_PERIOD, self.shared.lists_changed.notified()).await;
            let lists: Vec<_> = self.tasks.lock().values().filter_map(|task| task.server.model_list()).collect();
            let keep_billing_line =
                !lists.is_empty() && lists.iter().all(|list| list.engine.is_some_and(|it| it.keeps_billing_line));
            offload::paced(|| publish(models::union(&lists), keep_billing_line)).await;
        }
    }

    /// The key of the first source, and of each server that has another.
    pub fn api_keys(&self) -> ServerKeys {
        let key = |access: &Access| Some(access.api_key.as_ref()?.header().to_str().ok()?.to_owned());
        let usual = self.accesses.lock().first().and_then(|access| key(access));
        let tasks = self.tasks.lock();
        let all = tasks.iter().map(|(address, task)| (address, key(&task.server.access)));
        let exceptions =
            all.filter(|(_, own)| *own != usual).map(|(address, own)| (address.to_string(), own)).collect();
        ServerKeys { usual, exceptions }
    }

    pub fn status(&self, address: SocketAddr) -> Status {
        let cause = |outages: &Mutex<Outages<SocketAddr>>| outages.lock().cause(&address);
        let prefix_caching = self.tasks.lock().get(&address).and_then(|task| task.server.prefix_caching());
        let Shared { scrapes, keys, feeds, .. } = &*self.shared;
        Status { metrics_error: cause(scrapes), models_error: cause(keys), events_error: cause(feeds), prefix_caching }
    }
}

impl Drop for Task {
    fn drop(&mut self) {
        self.handle.abort();
        self.server.retire();
    }
}

impl fmt::Debug for Scrapers {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.debug_set().entries(self.tasks.lock().keys()).finish()
    }
}
