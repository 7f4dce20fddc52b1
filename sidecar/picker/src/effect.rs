//! What the picker decides.

use std::{net::SocketAddr, sync::Arc, time::Duration};

use usher_api::Pace;

use crate::{Fallback, RequestId, Term, kv::Tagging};

/// How many endpoints a pick ranks at most. Envoy retries down the list.
pub const RANKED: usize = 4;

/// How many candidates a pick keeps as its reason.
pub const CANDIDATES_KEPT: usize = 8;

#[derive(Clone, Debug, PartialEq)]
pub enum Effect {
    /// The request is assigned to the first endpoint of the pick.
    Route { id: RequestId, pick: Pick },
    /// The request is turned away and forgotten.
    Refuse { id: RequestId, refusal: Refusal },
    /// The request has begun to wait in the queue, or waits for something else than it did.
    Waiting { id: RequestId, reason: WaitReason },
    /// The request is for its fallback from now on. This comes before its verdict.
    FellBack { id: RequestId, to: Fallback },
    /// An operator should know of this.
    Changed { name: Arc<str>, address: SocketAddr, change: ServerChange },
    /// A request names a model that no server lists: ask them all again now.
    RefreshModels,
    /// [`Snapshot::model_map`](crate::Snapshot::model_map) may have a new value.
    ModelMapChanged,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ServerChange {
    /// For this reason the server gets only probes, until it is restored after so long.
    Ejected(String),
    Restored(Duration),
    /// The server fails its requests, but its peers do no better or too many are out already. It may recover.
    Failing(String),
    Recovered(Duration),
    /// The server does not have a model that it lists, and gets no requests for that model for a while.
    LacksModel(Arc<str>),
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
    /// No server has its model.
    Endpoint,
    /// Every server that has its model is asleep.
    Waking,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Pick {
    /// Best first, and never empty. The first [`RANKED`] are the request's destinations.
    pub candidates: Vec<Candidate>,
    pub directions: Directions,
    /// The endpoint that is to compute the prompt, if that is another.
    pub prefiller: Option<Box<Prefiller>>,
    /// How long the request waited in the picker.
    pub waited: Duration,
    /// The estimated size of the prompt.
    pub prompt_tokens: u32,
    /// `None` until the speed of decoding has been learnt.
    pub pace: Option<Pace>,
}

/// What a request must carry to its endpoint.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Directions {
    /// The data-parallel rank that is to serve it. Every candidate of its pick has that rank.
    pub rank: Option<u16>,
    /// Where to put its [`Tag`](crate::kv::Tag).
    pub tagging: Option<Tagging>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Prefiller {
    pub candidate: Candidate,
    pub directions: Directions,
    /// How many ranks the prefiller has.
    pub ranks: u16,
    /// How long the call to it should take.
    pub expected: Duration,
}

/// An endpoint that could have served a request, and what the policy made of it.
#[derive(Clone, Debug, PartialEq)]
pub struct Candidate {
    pub name: Arc<str>,
    pub address: SocketAddr,
    /// The part of the prompt that is believed to be in its cache.
    pub cached_tokens: u32,
    /// Lower is better. Milliseconds for the default policy.
    pub cost: f64,
    pub terms: Vec<(Term, f64)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Refusal {
    pub reason: RefusalReason,
    pub retry_after: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RefusalReason {
    /// The pool, or the request's subset of it, is empty.
    NoEndpoints,
    QueueFull,
    QueueTimeout,
    /// The pool is saturated and the request has a negative priority, or a higher one took its place.
    Shed,
}

impl RefusalReason {
    pub fn status(self) -> u16 {
        if self == Self::NoEndpoints { 503 } else { 429 }
    }

    /// A stable name, for error responses and metric labels.
    pub fn code(self) -> &'static str {
        match self {
            Self::NoEndpoints => "no_endpoints",
            Self::QueueFull => "queue_full",
            Self::QueueTimeout => "queue_timeout",
            Self::Shed => "shed",
        }
    }

    pub fn message(self) -> &'static str {
        match self {
            Self::NoEndpoints => "No model server is ready.",
            Self::QueueFull => "The model servers are saturated and the queue is full.",
            Self::QueueTimeout => "The model servers stayed saturated for as long as a request may wait.",
            Self::Shed => "The model servers are saturated, and this request has a low priority.",
        }
    }
}

impl From<Refusal> for usher_api::Refusal {
    fn from(Refusal { reason, retry_after }: Refusal) -> Self {
        let retry_after_s = Some((retry_after.as_secs_f64().ceil() as u32).max(1));
        Self { retry_after_s, ..Self::new(reason.status(), reason.code(), reason.message()) }
    }
}
