//! A request, and how it ends.

use std::{net::SocketAddr, sync::Arc, time::Duration};

pub(crate) use usher_api::{
    request::{Slo, WhenLate},
    response::Usage,
};

use super::{disaggregation::Generation, prompt::Prompt, units::Millis};

/// A client that leaves sooner than this has not run out of patience.
pub(crate) const MIN_PATIENCE: Millis = Millis(250.0);

/// Names a request. Whoever first sees the request makes it up.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, serde::Serialize)]
pub struct RequestId {
    /// The filter VM, or other source, that the request came through.
    pub origin: u64,
    pub serial: u64,
}

#[derive(Clone, Debug, Default)]
pub struct Request {
    /// Empty if the body is not a prompt, or was not inspected.
    pub prompt: Arc<Prompt>,
    /// The size of the whole body, which Envoy holds while the request waits.
    pub body_bytes: u64,
    pub model: Option<Arc<str>>,
    /// An adapter that the request names beside its model.
    pub adapter: Option<Arc<str>>,
    pub fallback: Option<Fallback>,
    pub generation: Generation,
    /// The server answers without its engine, as it does `/tokenize`.
    pub is_auxiliary: bool,
    /// The server answers at once, and its engine goes on with the request.
    pub is_background: bool,
    /// Whether the first byte of the response is its first token.
    pub streamed: bool,
    pub max_output_tokens: Option<u32>,
    /// Higher goes first. Below zero is shed first.
    pub priority: i32,
    pub slo: Option<Slo>,
    pub when_late: WhenLate,
    /// Whether it has missed its targets already, as a client's retry has.
    pub is_late: bool,
    /// Whether a service outside the pool can take it.
    pub may_overflow: bool,
    /// It waits no longer than this, if the queue's own limit is longer.
    pub max_wait: Option<Duration>,
    /// A hash of the tenant's name, or 0.
    pub tenant: u64,
    /// If set, only these endpoints may serve the request. A port of 0 stands for every port.
    pub subset: Option<Vec<SocketAddr>>,
    /// The data-parallel rank that the client has chosen. One that is no number is [`u16::MAX`].
    pub rank: Option<u16>,
    /// A hash of the session id that the client gives the engine, which leaves no place for a tag.
    pub session: Option<u64>,
    /// A hash of any name that the client has given to its conversation.
    pub conversation: Option<u64>,
}

impl Request {
    /// The targets that it can still meet.
    pub fn open_slo(&self) -> Option<&Slo> {
        self.slo.as_ref().filter(|_| !self.is_late)
    }

    /// Whether the endpoint at an address is within the request's subset.
    pub(crate) fn allows(&self, address: SocketAddr) -> bool {
        let covers = |given: &SocketAddr| given.ip() == address.ip() && [0, address.port()].contains(&given.port());
        self.subset.as_ref().is_none_or(|subset| subset.iter().any(covers))
    }
}

/// The model that takes a request if its own has no sound server, or once the request has waited `after` so long.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Fallback {
    pub model: Arc<str>,
    /// The request's prompt, if that model serves it.
    pub prompt: Arc<Prompt>,
    pub after: Option<Duration>,
}

/// What a request in the queue waits for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WaitReason {
    /// Its best rank is computing other prompts.
    Prefills,
    /// Its best rank has no free slot, or no free KV cache.
    Capacity,
    /// No cache has room for its conversation beside the live ones.
    CacheRoom,
    /// It would make other requests miss their targets.
    Targets,
    /// No server has its model.
    Endpoint,
    /// Every server that has its model is asleep.
    Waking,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Outcome {
    pub ending: Ending,
    /// A 4xx counts against a server only if this is set.
    pub status: Option<u16>,
    /// From leaving the gateway to the end of the response.
    pub duration: Option<Duration>,
    pub usage: Usage,
    /// From the response's text, for when `usage` does not say.
    pub estimated_output_tokens: u32,
    pub called_tool: bool,
    /// The server has said that it lacks the request's rank.
    pub lacks_rank: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Ending {
    /// The whole response was delivered, with a status below 400.
    Served,
    /// A 4xx, or a prompt that is too long.
    Rejected,
    /// A 404 that names the request's model.
    ModelNotFound,
    /// A 5xx or a reset.
    Failed,
    /// No endpoint on the list could be reached.
    Unreachable,
    /// The client left, or nobody reported how the request ended.
    #[default]
    Abandoned,
}

impl From<Ending> for Outcome {
    fn from(ending: Ending) -> Self {
        Self { ending, ..Self::default() }
    }
}
