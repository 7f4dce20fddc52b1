//! One request's way through the gateway. It holds no text of the prompt.

use std::{
    net::SocketAddr,
    sync::Arc,
    time::{Duration, Instant},
};

use usher_picker::{
    Candidate, Outcome, Pick, RefusalReason, Request, WaitReason,
    intake::{ResponseKey, Storage},
    prompt::Outline,
};
use usher_wire::{Fallback, Steps, Verdict};

/// What a front end is told of a request.
#[derive(Clone, Debug)]
pub struct Decision {
    pub verdict: Verdict,
    pub steps: Steps,
}

impl From<Verdict> for Decision {
    fn from(verdict: Verdict) -> Self {
        Self { verdict, steps: Steps::default() }
    }
}

#[derive(Clone, Debug)]
pub struct RequestState {
    /// The client's `x-request-id`, or the one that Envoy made up. Not unique. Empty, like the path, if the sidecar was
    /// never asked.
    pub request_id: String,
    pub path: String,
    pub arrived: Instant,
    /// The model as the client named it. `request` has the name after any rewrite.
    pub asked_model: Option<Arc<str>>,
    pub request: Request,
    pub tenant: Option<Arc<str>>,
    /// Whether Envoy gives the request a second attempt if an endpoint fails it.
    pub retries_failures: bool,
    pub outline: Outline,
    pub storage: Storage,
    /// Whether the request is for a stored response that may be on any endpoint.
    pub searches: bool,
    /// The id under which the endpoint stores its response.
    pub stored_as: Option<ResponseKey>,
    /// A hash of the session that its client names.
    pub conversation: Option<u64>,
    /// What it waits for in the queue, or last waited for.
    pub wait_reason: Option<WaitReason>,
    /// Whether it has waited for a cache with room for its conversation.
    pub was_deferred: bool,
    pub pick: Option<Pick>,
    /// Why the request went on without a verdict.
    pub fallback: Option<Fallback>,
    /// The endpoint that the request is assigned to, which in the end is the one that served it.
    pub endpoint: Option<SocketAddr>,
    /// The data-parallel rank that it is pinned to.
    pub rank: Option<u16>,
    /// From leaving the gateway to the first byte of the response's body.
    pub first_byte: Option<Duration>,
    pub prefill: Option<Box<Prefill>>,
    pub called_tool: bool,
}

/// A prefill on another endpoint than the request's own.
#[derive(Clone, Debug)]
pub struct Prefill {
    pub on: Candidate,
    pub rank: Option<u16>,
    /// Whether the filter makes the call, and so reports its end.
    pub is_reported: bool,
    pub outcome: Option<Outcome>,
}

impl RequestState {
    pub fn new(request: Request, arrived: Instant) -> Self {
        Self {
            request_id: String::new(),
            path: String::new(),
            arrived,
            asked_model: None,
            request,
            tenant: None,
            retries_failures: false,
            outline: Outline::default(),
            storage: Storage::default(),
            searches: false,
            stored_as: None,
            conversation: None,
            wait_reason: None,
            was_deferred: false,
            pick: None,
            fallback: None,
            endpoint: None,
            rank: None,
            first_byte: None,
            prefill: None,
            called_tool: false,
        }
    }

    /// How long the request waited for its pick.
    pub fn waited(&self) -> Duration {
        self.pick.as_ref().map_or(Duration::ZERO, |pick| pick.waited)
    }
}

/// How a request ended.
#[derive(Clone, Copy, Debug, Default)]
pub struct Finish {
    pub outcome: Outcome,
    /// What the client got, if a response began.
    pub status: Option<u16>,
    pub response_bytes: u64,
    /// Set if the picker turned the request away.
    pub refusal: Option<RefusalReason>,
}

impl From<usher_wire::End> for Finish {
    fn from(end: usher_wire::End) -> Self {
        use usher_picker::{Ending, Usage};
        // Bits of Envoy's `response.flags`.
        const NO_CONNECTION: u64 = 0x2 | 0x20; // UH, UF
        const UPSTREAM_BROKE: u64 = 0x4 | 0x10 | 0x40 | 0x80_0000; // UT, UR, UC, UPE

        let ending = match end.status {
            // A retry that succeeds may leave the flag of the attempt before it.
            503 if end.flags & NO_CONNECTION != 0 && end.flags & UPSTREAM_BROKE == 0 => Ending::Unreachable,
            500.. => Ending::Failed,
            400.. if end.model_not_found => Ending::ModelNotFound,
            400.. => Ending::Rejected,
            1.. if end.complete => Ending::Served,
            _ if end.flags & UPSTREAM_BROKE != 0 => Ending::Failed,
            _ => Ending::Abandoned,
        };
        let usher_wire::Usage { prompt_tokens, cached_tokens, output_tokens } = end.usage;
        let usage = Usage { prompt_tokens, cached_tokens, output_tokens };
        let duration = Some(Duration::from_micros(end.duration_us));
        Self {
            outcome: Outcome { ending, duration, chunks: end.chunks, usage },
            status: Some(end.status).filter(|&status| status > 0),
            response_bytes: end.reply_bytes,
            refusal: None,
        }
    }
}
