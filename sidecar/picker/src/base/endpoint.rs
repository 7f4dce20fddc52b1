//! A model server as discovery and scrapes describe it.

use std::{net::SocketAddr, sync::Arc, time::Duration};

use super::disaggregation::Role;

/// Names one rank of one incarnation of a server, so that a late report cannot touch its successor. No rank has the default.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct RankId {
    pub serial: u64,
    /// Among the server's data-parallel ranks.
    pub index: u16,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Endpoint {
    /// `namespace/name` for a pod. Not unique: a pod may serve on several ports.
    pub name: Arc<str>,
    pub address: SocketAddr,
    /// Changes when the server behind the address does, so that its cache is gone.
    pub incarnation: u64,
    pub role: Role,
    /// Servers of different revisions cannot exchange caches. One that has none suits all.
    pub revision: Option<Arc<str>>,
}

impl Endpoint {
    pub fn new(name: impl Into<Arc<str>>, address: SocketAddr) -> Self {
        Self { name: name.into(), address, incarnation: 0, role: Role::default(), revision: None }
    }
}

/// What a server's engine and its settings allow a request to say.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Abilities {
    /// Set if it schedules by the `priority` of a request's body.
    pub priority_order: Option<PriorityOrder>,
    /// The member of a body that names a rank on its own route for generating.
    pub rank_member: Option<&'static str>,
    /// Where decoders meet it, if it prefills for them.
    pub bootstrap_port: Option<u16>,
    /// Whether it refuses a model that it lacks and cannot load.
    pub checks_model: bool,
}

/// One scrape of a rank's metrics. `None` is unknown: neither idle nor full.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Metrics {
    pub waiting: Option<u32>,
    pub running: Option<u32>,
    /// The share of the KV cache that running requests hold, from 0 to 1.
    pub kv_usage: Option<f64>,
    /// The size of the KV cache, over all the `engines`.
    pub kv_tokens: Option<u64>,
    /// The model names on the scrape's labels. A server may answer to more names than these.
    pub models: Vec<Arc<str>>,
    pub adapters: Option<Adapters>,
    /// How many engines the page counts, or 0 if that is unknown. It is above 1 where a request cannot choose a rank.
    pub engines: u32,
    /// The number by which the page knows the rank.
    pub rank: u16,
    /// The engine has put its weights away, and would park requests until it is woken.
    pub asleep: bool,
    /// When the server's process started, in seconds since 1970.
    pub started: Option<f64>,
    /// The tokens that the engine has generated since it started.
    pub generated_tokens: Option<f64>,
    /// The prompt tokens that the engine has computed since it started, and the time that those took.
    pub prefilled: Option<(f64, Duration)>,
    pub prefix_caching: Option<bool>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Adapters {
    /// How many LoRA adapters can run at once.
    pub slots: u32,
    pub active: Vec<Arc<str>>,
}

/// An entry of `/v1/models`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Model {
    pub name: Arc<str>,
    /// Set for an adapter: the model that it adapts.
    pub parent: Option<Arc<str>>,
    /// The most tokens that a prompt and its response may have together.
    pub context_length: Option<u32>,
}

impl Model {
    pub fn named(name: impl Into<Arc<str>>) -> Self {
        Self { name: name.into(), parent: None, context_length: None }
    }
}

/// Which values of a body's `priority` an engine serves first.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PriorityOrder {
    HighFirst,
    LowFirst,
}
