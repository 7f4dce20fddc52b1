//! What the picker is told.

use std::{net::SocketAddr, sync::Arc, time::Duration};

use serde::{Deserialize, Serialize};

use crate::Prompt;

/// Names a request. Whoever first sees the request makes it up.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct RequestId {
    /// The filter VM, or other source, that the request came through.
    pub origin: u64,
    pub serial: u64,
}

/// Something that happened. Events about a request may be repeated, and are ignored if its id is unknown.
#[derive(Clone, Debug)]
pub enum Event {
    /// These are now all the endpoints that can be picked.
    Pool(Vec<Endpoint>),
    Scraped {
        address: SocketAddr,
        metrics: Metrics,
    },
    /// The endpoint's serving port began, or ceased, to refuse the sidecar's own connections.
    Refusing {
        address: SocketAddr,
        refusing: bool,
    },
    /// The endpoint's list of models and adapters, or `None` if it gives none.
    Models {
        address: SocketAddr,
        models: Option<Vec<Model>>,
    },
    /// These endpoints are now over an operator's ceiling: avoid them while others are not.
    Avoid(Vec<SocketAddr>),
    /// A request needs an endpoint. It gets exactly one verdict, now or later, unless it ends first.
    Arrive {
        id: RequestId,
        request: Request,
    },
    /// A request is on an endpoint without this picker's doing: it failed open, outlived a sidecar, or came through
    /// another replica. If it was waiting here, it leaves the queue; if it was assigned to another endpoint, it moves.
    Adopt {
        id: RequestId,
        address: SocketAddr,
        load: Adopted,
    },
    /// This endpoint took the request. Any that were ranked above it could not be reached.
    Served {
        id: RequestId,
        address: SocketAddr,
    },
    /// The response's body began, `after` the request left the gateway. Without a duration nothing is learnt from it.
    FirstByte {
        id: RequestId,
        after: Option<Duration>,
    },
    End {
        id: RequestId,
        outcome: Outcome,
    },
    /// The time from `next_deadline` has come.
    Tick,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Endpoint {
    /// `namespace/name` for a pod. Not unique: a pod may serve on several ports.
    pub name: Arc<str>,
    pub address: SocketAddr,
    /// Changes when the server behind the address does, so that its cache is gone.
    pub incarnation: u64,
}

/// One scrape of a model server's metrics. `None` is unknown: neither idle nor full.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Metrics {
    pub waiting: Option<u32>,
    pub running: Option<u32>,
    /// The share of the KV cache that running requests hold, from 0 to 1.
    pub kv_usage: Option<f64>,
    /// The size of the KV cache in tokens, over all the endpoint's engines.
    pub kv_tokens: Option<u64>,
    /// The model names on the scrape's labels. A server may answer to more names than these.
    pub models: Vec<Arc<str>>,
    pub adapters: Option<Adapters>,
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
}

#[derive(Clone, Debug, Default)]
pub struct Request {
    /// Empty if the body is not a prompt, or was not inspected.
    pub prompt: Arc<Prompt>,
    /// The size of the whole body, which Envoy holds while the request waits.
    pub body_bytes: u64,
    pub model: Option<Arc<str>>,
    /// Whether the first byte of the response is its first token.
    pub streamed: bool,
    pub max_output_tokens: Option<u32>,
    /// Higher goes first. Below zero is shed first.
    pub priority: i32,
    /// A hash of the tenant's name, or 0.
    pub tenant: u64,
    /// If set, only these endpoints may serve the request. A port of 0 stands for every port.
    pub subset: Option<Vec<SocketAddr>>,
}

/// What is known of a request that the picker did not place.
#[derive(Clone, Debug, Default)]
pub struct Adopted {
    /// Empty if unknown.
    pub prompt: Arc<Prompt>,
    pub body_bytes: u64,
    /// It came through another replica: it is load and cache, but says nothing of the endpoint's health.
    pub remote: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Outcome {
    pub ending: Ending,
    /// From leaving the gateway to the end of the response.
    pub duration: Option<Duration>,
    /// How many pieces the response's body came in.
    pub chunks: u32,
    pub usage: Usage,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Ending {
    /// The whole response was delivered, with a status below 400.
    Served,
    /// A 4xx: the request's fault.
    Rejected,
    /// A 404 that names the model.
    ModelNotFound,
    /// A 5xx or a reset: the endpoint's fault.
    Failed,
    /// No endpoint on the list could be reached.
    Unreachable,
    /// The client left, or nobody reported how the request ended.
    #[default]
    Abandoned,
}

/// The token counts that the server put in its response, if any.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Usage {
    /// The whole prompt, cached tokens included.
    pub prompt_tokens: Option<u32>,
    pub cached_tokens: Option<u32>,
    pub output_tokens: Option<u32>,
}
