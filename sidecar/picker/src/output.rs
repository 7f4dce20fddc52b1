//! Effects, and those that [`Effect`] has no place for. This type may grow, which that one may not.

use std::{net::SocketAddr, sync::Arc, time::Duration};

use crate::{Candidate, Effect, Fallback, RequestId, kv::Tagging};

#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Output {
    Effect(Effect),
    /// An endpoint fails its requests, but is not ejected: its peers do no better, or too many are out already.
    Failing {
        name: Arc<str>,
        address: SocketAddr,
        reason: String,
    },
    /// An endpoint that was failing serves again.
    Recovered {
        name: Arc<str>,
        address: SocketAddr,
        after: Duration,
    },
    /// An endpoint does not have a model that it lists, and gets no requests for that model for a while.
    ModelDenied {
        name: Arc<str>,
        address: SocketAddr,
        model: Arc<str>,
    },
    /// This comes before the request's route, if there is anything to add to it.
    Directions {
        id: RequestId,
        directions: Directions,
    },
    /// Another endpoint is to compute the request's prompt. This comes before its route.
    Prefiller {
        id: RequestId,
        prefiller: Prefiller,
    },
    /// The request has begun to wait in the queue, or waits for something else than it did.
    Waiting {
        id: RequestId,
        reason: WaitReason,
    },
    /// The request is for its fallback from now on. This comes before its verdict.
    FellBack {
        id: RequestId,
        to: Fallback,
    },
}

impl From<Effect> for Output {
    fn from(effect: Effect) -> Self {
        Self::Effect(effect)
    }
}

/// What a request in the queue waits for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum WaitReason {
    /// Its best endpoint is computing other prompts.
    Prefills,
    /// Its best endpoint has no free slot, or no free KV cache.
    Capacity,
    /// No cache has room for its conversation beside the live ones.
    CacheRoom,
    /// No endpoint serves its model.
    Endpoint,
    /// Every endpoint that does is asleep.
    Waking,
}

/// What a request must carry to its endpoint.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Directions {
    /// The data-parallel rank that is to serve it. Every candidate of its pick has that rank.
    pub rank: Option<u16>,
    /// Where to put its [`Tag`](crate::kv::Tag).
    pub tagging: Option<Tagging>,
}

#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Prefiller {
    pub candidate: Candidate,
    /// What the call to it must carry, and how many ranks it has.
    pub directions: Directions,
    pub ranks: u16,
    /// How long that call should take.
    pub expected: Duration,
}
