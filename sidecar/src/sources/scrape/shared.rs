//! What the tasks of all servers have in common.

use std::{net::SocketAddr, sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::sync::{Notify, watch};
use usher_picker::Input;

use super::{args::Location, parser};
use crate::base::{client::Client, outages::Outages, token::Token};

#[derive(Clone, Debug)]
pub enum Observation {
    /// A page of metrics, a list of models, or a change in whether the port refuses connections.
    Input(Input),
    /// A scrape failed.
    Failed,
}

pub type Sink = Arc<dyn Fn(Observation) + Send + Sync>;

pub struct Shared {
    pub interval: Duration,
    pub location: Location,
    pub client: Client,
    pub parser: parser::Parser,
    pub token: Option<Token>,
    pub api_key: Option<Token>,
    pub sink: Sink,
    /// Changes when the lists of models are wanted afresh.
    pub refresh: watch::Receiver<()>,
    /// A server lists other models than it did, or has left.
    pub lists_changed: Notify,
    pub scrapes: Mutex<Outages<SocketAddr>>,
    /// Servers that will not list their models without the right key.
    pub keys: Mutex<Outages<SocketAddr>>,
}
