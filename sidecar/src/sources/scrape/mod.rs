//! Keeps reading each model server's metrics and list of models.

mod args;
mod engines;
mod models;
pub mod parser;
mod server;
mod spec;

use std::{collections::BTreeMap, fmt, net::SocketAddr, path::PathBuf, sync::Arc, time::Duration};

use anyhow::Context as _;
pub(crate) use args::path;
pub use args::{Args, Location, Scheme};
use bytes::Bytes;
use parking_lot::Mutex;
use server::Server;
pub(crate) use server::{explain, jittered};
pub use spec::{Config, Spec};
use tokio::{runtime, sync::watch, task::AbortHandle};
use usher_picker::{Endpoint, Event};

use crate::base::{client::Client, outages::Outages, token::Token};

#[derive(Clone, Debug)]
pub enum Observation {
    /// [`Event::Scraped`], [`Event::Models`] or [`Event::Refusing`].
    Event(Event),
    /// A scrape failed.
    Failed,
}

pub type Sink = Arc<dyn Fn(Observation) + Send + Sync>;

/// A task for each endpoint of the pool. Dropping this ends them.
pub struct Scrapers {
    shared: Arc<Shared>,
    runtime: runtime::Handle,
    tasks: Mutex<BTreeMap<SocketAddr, Task>>,
}

struct Shared {
    interval: Duration,
    location: Location,
    client: Client,
    parser: parser::Parser,
    token: Option<Token>,
    api_key: Option<Token>,
    sink: Sink,
    refresh: watch::Sender<()>,
    scrapes: Mutex<Outages<SocketAddr>>,
    /// Servers that will not list their models without the right key.
    keys: Mutex<Outages<SocketAddr>>,
}

struct Task {
    server: Arc<Server>,
    handle: AbortHandle,
}

impl Scrapers {
    /// The tasks will run on the current runtime. `sink` is called with no lock held.
    pub fn new(args: &Args, config: &Config, sink: Sink) -> anyhow::Result<Self> {
        let open =
            |path: &Option<PathBuf>, flag: &'static str| path.as_deref().map(Token::open).transpose().context(flag);
        let shared = Shared {
            interval: args.refresh_metrics_interval,
            location: args.location.clone(),
            client: args.location.client()?,
            parser: parser::Parser::new(config),
            token: open(&args.model_server_metrics_token_file, "--model-server-metrics-token-file")?,
            api_key: open(&args.model_server_api_key_file, "--model-server-api-key-file")?,
            sink,
            refresh: watch::Sender::new(()),
            scrapes: Mutex::new(Outages::new("metrics scrape", 3, "more pods: see /debug/endpoints")),
            keys: Mutex::new(Outages::new("listing models", 0, "the pool")),
        };
        Ok(Self { shared: Arc::new(shared), runtime: runtime::Handle::try_current()?, tasks: Mutex::default() })
    }

    /// Scrapes these endpoints from now on, new ones at once. Tell the picker of them first: some events come only once.
    pub fn set(&self, endpoints: &[Endpoint]) {
        let wanted: BTreeMap<_, _> = endpoints.iter().map(|endpoint| (endpoint.address, endpoint)).collect();
        let mut tasks = self.tasks.lock();
        // A new name alone must not start afresh, since the picker keeps what it was told of that server.
        tasks.retain(|address, task| {
            wanted.get(address).is_some_and(|endpoint| endpoint.incarnation == task.server.endpoint.incarnation)
        });
        for (address, endpoint) in wanted {
            tasks.entry(address).or_insert_with(|| {
                let server = Arc::new(Server::new(endpoint.clone(), self.shared.clone()));
                Task { handle: self.runtime.spawn(server.clone().run()).abort_handle(), server }
            });
        }
    }

    /// Has every server's list of models read again within a second. Calls that come close together count as one.
    pub fn refresh_models(&self) {
        self.shared.refresh.send_replace(());
    }

    /// The body of a response to `GET /v1/models` for the whole pool, if any server has given its list.
    pub fn models_union(&self) -> Option<Bytes> {
        let catalogues: Vec<_> = self.tasks.lock().values().filter_map(|task| task.server.catalogue()).collect();
        models::union(&catalogues)
    }

    /// Why this endpoint's last scrape failed, if it did.
    pub fn error(&self, address: SocketAddr) -> Option<String> {
        self.shared.scrapes.lock().cause(&address)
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
