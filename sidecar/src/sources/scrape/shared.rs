//! What the tasks of all servers have in common.

use std::{net::SocketAddr, path::PathBuf, sync::Arc, time::Duration};

use anyhow::Context as _;
use parking_lot::{Mutex, RwLock};
use tokio::sync::Notify;

use super::{
    args::{Args, Location},
    parser,
};
use crate::{
    base::{client::Client, outages::Outages, token::Token},
    scheduler::Scheduler,
};

/// How the servers of one source are read.
#[derive(Debug)]
pub struct Access {
    pub interval: Duration,
    pub follows_events: bool,
    pub events_port: Option<u16>,
    pub location: Location,
    pub client: Client,
    /// For the serving port, if Envoy speaks TLS to it.
    pub serving_client: Option<Client>,
    pub token: Option<Token>,
    pub api_key: Option<Token>,
}

impl Access {
    pub fn new(args: &Args) -> anyhow::Result<Self> {
        let open =
            |path: &Option<PathBuf>, flag: &'static str| path.as_deref().map(Token::open).transpose().context(flag);
        Ok(Self {
            interval: args.refresh_metrics_interval,
            follows_events: !args.no_kv_events,
            events_port: args.kv_events_port,
            location: args.location.clone(),
            client: args.location.client()?,
            serving_client: args.serving_tls.as_ref().map(Client::secure).transpose()?,
            token: open(&args.model_server_metrics_token_file, "--model-server-metrics-token-file")?,
            api_key: open(&args.model_server_api_key_file, "--model-server-api-key-file")?,
        })
    }
}

pub struct Shared {
    pub parser: RwLock<Arc<parser::Parser>>,
    pub scheduler: Arc<Scheduler>,
    pub count_failure: Box<dyn Fn() + Send + Sync>,
    /// A server lists other models than it did, or has left.
    pub lists_changed: Notify,
    pub scrapes: Mutex<Outages<SocketAddr>>,
    pub feeds: Mutex<Outages<SocketAddr>>,
    /// Servers that will not list their models without the right key.
    pub keys: Mutex<Outages<SocketAddr>>,
}
