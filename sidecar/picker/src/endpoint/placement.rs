//! One request's stay on one endpoint.

use std::sync::Arc;

use super::{backlog::Ticket, exact::Match, id::EndpointId, load::Load};
use crate::{
    Prompt, Usage,
    clock::Moment,
    index::Hit,
    size::Size,
    units::{Millis, Tokens, Work},
};

/// A prompt of this size is a full sample.
const FULL_SAMPLE_BYTES: f64 = 8192.0;

/// The receipt for a request that an endpoint has admitted. Releasing it takes off exactly what admitting put on.
#[derive(Debug)]
pub(crate) struct Placement {
    pub(super) endpoint: EndpointId,
    pub(super) prompt: Arc<Prompt>,
    pub(super) load: Load,
    pub(super) hit: Hit,
    pub(super) found: Match,
    /// The cached tokens that were predicted.
    pub(super) predicted: u32,
    /// The key under which the engine's events will name the request.
    pub(super) session: Option<u64>,
    /// None if the engine is not expected to prefill the request.
    pub(super) ticket: Option<Ticket>,
    pub(super) forecast: Forecast,
    /// The prefill that the endpoint was given between this request and its first token.
    pub(super) followers: Work,
}

/// A request that is being admitted.
#[derive(Debug)]
pub(crate) struct Admission {
    pub prompt: Arc<Prompt>,
    pub size: Size,
    pub stage: Stage,
    pub found: Match,
    /// The key of the client's own session id, if it has one.
    pub session: Option<u64>,
}

/// What the engine has yet to do for a request that is being admitted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Stage {
    /// The prefill, whose end will show if the response is streamed.
    Prefill { streamed: bool },
    /// To receive the cache that another endpoint computes.
    Transfer,
    /// Nothing that holds up other prefills: that of the request is done, or the engine will do none.
    NoPrefill,
}

/// What a request found on its endpoint, and what the picker expected of it then.
#[derive(Clone, Copy, Debug)]
pub(super) struct Forecast {
    /// The request's own prefill, with the decoding steps that it shares the engine with.
    pub work: Work,
    pub uncached: Tokens,
    /// See [`Size::length_factor`].
    pub length_factor: f64,
    /// The tokens whose cache another endpoint sends, and those that are ahead of them on the link.
    pub received: Option<Tokens>,
    /// The time to its first token: for its own work and the fixed delay, and for the prefills ahead of it.
    pub own_time: Millis,
    pub wait: Millis,
    pub lanes: u32,
    /// Whether a lane was free.
    pub alone: bool,
    /// Whether the engine may have had no slot or cache for the request.
    pub crowded: bool,
    /// Whether the wait is long enough to be told from the error in `own_time`.
    pub is_test: bool,
    pub requests_before: u32,
    pub sent: Moment,
    /// See [`AverageLoad::context_seen`](super::load::AverageLoad::context_seen).
    pub context_seen: f64,
    /// The endpoint's count of all prefill that it was given, up to and with this request's.
    pub prefill_given: Work,
}

/// When a request's prefill ended.
#[derive(Clone, Copy, Debug)]
pub(crate) enum FirstToken {
    /// This long after it was sent.
    At(Moment, Millis),
    /// At this moment or before it.
    By(Moment),
}

/// How long a request that was served took.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Timing {
    /// Known if the response was streamed.
    pub first_token: Option<Millis>,
    pub whole: Millis,
    pub output: Option<Tokens>,
}

/// A measurement, and how much it counts, up to 1.
#[derive(Clone, Copy, Debug)]
pub(super) struct Sample {
    pub value: f64,
    pub weight: f64,
}

impl Placement {
    pub fn endpoint(&self) -> EndpointId {
        self.endpoint
    }

    pub fn ticket(&self) -> Option<Ticket> {
        self.ticket
    }

    /// Its transfer must `wait` for others. Returns how long it then takes on the link.
    pub fn queue_transfer(&mut self, wait: Millis, per_token: Millis) -> Millis {
        let own = self.forecast.received.unwrap_or(Tokens::ZERO);
        (self.forecast.received, self.forecast.own_time) =
            (Some(own + Tokens(wait / per_token)), self.forecast.own_time + wait);
        per_token * own.0
    }

    pub fn time_to_first_token(&self) -> Millis {
        self.forecast.wait + self.forecast.own_time
    }

    pub(super) fn tokens_per_byte(&self, usage: Usage) -> Option<Sample> {
        let bytes = f64::from(self.prompt.bytes()) + f64::from(self.prompt.unindexed_bytes());
        // A chat template adds tokens of its own, which would swamp a short prompt.
        let tokens = usage.prompt_tokens.filter(|&tokens| tokens > 0 && bytes >= FULL_SAMPLE_BYTES / 8.0)?;
        Some(Sample {
            value: (f64::from(tokens) / bytes).clamp(0.1, 1.0),
            weight: (bytes / FULL_SAMPLE_BYTES).min(1.0),
        })
    }
}
