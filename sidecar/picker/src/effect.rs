//! What the picker decides.

use std::{net::SocketAddr, sync::Arc, time::Duration};

use crate::RequestId;

/// How many endpoints a pick ranks at most. Envoy retries down the list.
pub const RANKED: usize = 4;

/// How many candidates a pick keeps as its reason.
pub const CANDIDATES_KEPT: usize = 8;

#[derive(Clone, Debug, PartialEq)]
pub enum Effect {
    /// The request is assigned to the first endpoint of the pick.
    Route {
        id: RequestId,
        pick: Pick,
    },
    /// The request is turned away and forgotten.
    Refuse {
        id: RequestId,
        refusal: Refusal,
    },
    /// An endpoint fails its requests, and gets only probes until it is restored.
    Ejected {
        name: Arc<str>,
        address: SocketAddr,
        reason: String,
    },
    Restored {
        name: Arc<str>,
        address: SocketAddr,
        after: Duration,
    },
    /// A request names a model that no endpoint lists: ask them all again now.
    RefreshModels,
    /// [`Picker::model_map`](crate::Picker::model_map) may have a new value.
    ModelMapChanged,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Pick {
    /// Best first, and never empty. The first [`RANKED`] are the request's destinations.
    pub candidates: Vec<Candidate>,
    /// How long the request waited in the picker.
    pub waited: Duration,
    /// The estimated size of the prompt.
    pub prompt_tokens: u32,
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
    /// The parts of the cost, each with the name of its [`Term`](crate::Term).
    pub terms: Vec<(&'static str, f64)>,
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
