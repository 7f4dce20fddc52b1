//! What the picker decides.

use std::{net::SocketAddr, sync::Arc, time::Duration};

use usher_api::Pace;

use crate::{
    base::{Fallback, RequestId, WaitReason},
    health::ServerChange,
    latency::Prediction,
    policy::{Candidate, Directions},
};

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
    /// The request is for the service outside the pool, and is forgotten.
    Overflow { id: RequestId },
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

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Pick {
    /// Best first, and never empty. The first [`RANKED`] are the request's destinations.
    pub candidates: Vec<Candidate>,
    pub directions: Directions,
    /// The best of the ranks that have another number than the chosen one, and so are not among the candidates.
    pub other_rank: Option<Box<(u16, Candidate)>>,
    /// The endpoint that is to compute the prompt, if that is another.
    pub prefiller: Option<Box<Prefiller>>,
    /// How long the request waited in the picker.
    pub waited: Duration,
    /// The estimated size of the prompt.
    pub prompt_tokens: u32,
    /// How long the response should take. `None` until the pool has been timed.
    pub pace: Option<Pace>,
    pub prediction: Box<Prediction>,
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
    /// The request cannot be on time, and its objective says to refuse it then.
    Late,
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
            Self::Late => "late",
        }
    }

    pub fn message(self) -> &'static str {
        match self {
            Self::NoEndpoints => "No model server is ready.",
            Self::QueueFull => "The model servers are saturated and the queue is full.",
            Self::QueueTimeout => "The model servers stayed saturated for as long as a request may wait.",
            Self::Shed => "The model servers are saturated, and this request has a low priority.",
            Self::Late => "The model servers are too busy to answer this request in time.",
        }
    }
}

impl From<Refusal> for usher_api::Refusal {
    fn from(Refusal { reason, retry_after }: Refusal) -> Self {
        let retry_after_s = Some((retry_after.as_secs_f64().ceil() as u32).max(1));
        Self { retry_after_s, ..Self::new(reason.status(), reason.code(), reason.message()) }
    }
}
