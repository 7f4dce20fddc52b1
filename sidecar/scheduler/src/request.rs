//! One request's way through the gateway. It holds no text of the prompt.

use std::{
    net::SocketAddr,
    sync::Arc,
    time::{Duration, Instant},
};

use usher_api::{
    Account, Refusal,
    response::{Cause, End},
    stored::{Reference, ResponseKey},
};
use usher_picker::{Candidate, Ending, Outcome, Pick, RefusalReason, Request, WaitReason, intake::Outline};
use usher_wire::Unpicked;

use crate::budgets::{self, Reservation, Size};

/// For a text that no engine has counted.
pub(crate) const BYTES_PER_TOKEN: u32 = 4;

#[derive(Clone, Debug)]
pub struct RequestState {
    /// The client's `x-request-id`, or the one that Envoy made up. Not unique. Empty, like the path, if the sidecar was
    /// never asked.
    pub request_id: String,
    /// Without the id of any stored response.
    pub path: String,
    pub arrived: Instant,
    /// The model as the client named it. `request` has the name after any rewrite.
    pub asked_model: Option<Arc<str>>,
    pub request: Request,
    pub tenant: Option<Arc<str>>,
    pub objective: Option<Arc<str>>,
    /// What it holds of its tenant's limits.
    pub reservation: Option<Reservation>,
    /// Whether Envoy gives the request a second attempt if an endpoint fails it.
    pub retries_failures: bool,
    pub outline: Outline,
    pub is_compressed: bool,
    pub reference: Option<Reference>,
    /// Whether the request is for a stored response that may be on any endpoint.
    pub searches: bool,
    /// The id under which the endpoint stores its response.
    pub stored_as: Option<ResponseKey>,
    /// What it waits for in the queue, or last waited for.
    pub wait_reason: Option<WaitReason>,
    /// Whether it has waited for a cache with room for its conversation.
    pub was_deferred: bool,
    pub pick: Option<Pick>,
    /// If a service outside the pool has taken the request: how long after its arrival that began to answer.
    pub overflowed_after: Option<Duration>,
    /// Why the request went on without a verdict.
    pub unpicked: Option<Unpicked>,
    /// The endpoint that the request is assigned to, which in the end is the one that served it.
    pub endpoint: Option<SocketAddr>,
    /// The data-parallel rank that it is pinned to.
    pub rank: Option<u16>,
    /// From leaving the gateway to the first byte of the response's body.
    pub first_byte: Option<Duration>,
    pub prefill: Option<Box<Prefill>>,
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
            objective: None,
            reservation: None,
            retries_failures: false,
            outline: Outline::default(),
            is_compressed: false,
            reference: None,
            searches: false,
            stored_as: None,
            wait_reason: None,
            was_deferred: false,
            pick: None,
            overflowed_after: None,
            unpicked: None,
            endpoint: None,
            rank: None,
            first_byte: None,
            prefill: None,
        }
    }

    /// Takes the front end's word for whose the request is and what it asks for, since it may have seen more.
    pub(crate) fn adopt(&mut self, account: &Account) {
        for (name, told) in [(&mut self.tenant, &account.tenant), (&mut self.request.model, &account.model)] {
            if name.as_deref() != told.as_deref() {
                *name = told.as_deref().map(Arc::from);
            }
        }
        self.request.streamed = account.streams;
    }

    /// Where the prompt was not read, the `account` has an estimate of it.
    pub(crate) fn size(&self, account: &Account, choices: u32) -> Size {
        let read = Some(self.request.prompt.bytes()).filter(|&bytes| bytes > 0);
        let prompt_bytes = read.unwrap_or(account.prompt_tokens.saturating_mul(BYTES_PER_TOKEN));
        Size { prompt_bytes, choices, max_output_tokens: self.request.max_output_tokens }
    }

    /// On the endpoint that is to compute the prompt.
    pub(crate) fn predicted_cached_tokens(&self, pick: &Pick) -> u32 {
        let reader = self.prefill.as_ref().map(|prefill| &prefill.on).or(pick.candidates.first());
        reader.map_or(0, |reader| reader.cached_tokens)
    }

    /// How long the request waited for its pick.
    pub fn waited(&self) -> Duration {
        self.pick.as_ref().map(|pick| pick.waited).or(self.overflowed_after).unwrap_or_default()
    }

    /// Only a stream that its first choice has served shows how good its prediction was.
    pub fn prediction_error(&self, Finish { outcome, .. }: &Finish) -> Option<PredictionError> {
        let is_shown = self.request.streamed && self.unpicked.is_none() && outcome.ending == Ending::Served;
        let was_followed = |pick: &&Pick| is_shown && pick.candidates.first().map(|best| best.address) == self.endpoint;
        let (pace, first_token) = self.pick.as_ref().filter(was_followed)?.pace.zip(self.first_byte)?;
        let tokens = outcome.usage.output_tokens.unwrap_or(outcome.estimated_output_tokens);
        let per_token = outcome.duration?.saturating_sub(first_token).checked_div(tokens.saturating_sub(1));
        let error =
            |predicted: Duration, taken: Duration| (!taken.is_zero()).then(|| predicted.div_duration_f64(taken) - 1.0);
        Some(PredictionError {
            first_token: error(pace.first_token, first_token)?,
            per_token: per_token.and_then(|taken| error(pace.per_token, taken)),
        })
    }
}

/// How much longer a predicted time was than the real one, as a share of that. Both count from leaving the gateway.
#[derive(Clone, Copy, Debug)]
pub struct PredictionError {
    pub first_token: f64,
    /// Of the mean over the later tokens, if there were any.
    pub per_token: Option<f64>,
}

/// How a request ended.
#[derive(Clone, Copy, Debug, Default)]
pub struct Finish {
    pub outcome: Outcome,
    /// What the client got, if a response began.
    pub status: Option<u16>,
    pub response_bytes: u64,
    pub cause: Option<Cause>,
    /// Set if the picker turned the request away.
    pub refusal: Option<RefusalReason>,
}

impl From<End> for Finish {
    fn from(end: End) -> Self {
        let ending = match (end.status, end.cause) {
            _ if end.is_unreachable() => Ending::Unreachable,
            (_, Some(Cause::TooLong)) => Ending::Rejected,
            (_, Some(Cause::ModelNotFound)) => Ending::ModelNotFound,
            (500.., _) => Ending::Failed,
            (400.., _) => Ending::Rejected,
            _ if end.complete => Ending::Served,
            _ if end.is_broken() => Ending::Failed,
            _ => Ending::Abandoned,
        };
        Self {
            outcome: Outcome {
                ending,
                duration: Some(end.duration).filter(|duration| !duration.is_zero()),
                status: Some(end.status).filter(|&status| status > 0),
                usage: end.usage,
                estimated_output_tokens: end.estimated_output_tokens,
                called_tool: end.called_tool,
                lacks_rank: end.cause == Some(Cause::NoSuchRank),
            },
            status: Some(end.status).filter(|&status| status > 0),
            response_bytes: end.reply_bytes,
            cause: end.cause,
            refusal: None,
        }
    }
}

impl From<&Refusal> for Finish {
    fn from(refusal: &Refusal) -> Self {
        // A tenant that is past its limit is no fault of the gateway's.
        let is_clients_doing = refusal.retry_after_s.is_none() || refusal.code == budgets::REFUSAL_CODE;
        let ending = if is_clients_doing { Ending::Rejected } else { Ending::Abandoned };
        Self { outcome: ending.into(), status: Some(refusal.status), ..Self::default() }
    }
}

impl Finish {
    /// What may count for or against the endpoint.
    pub(crate) fn evidence(&self) -> Outcome {
        match self.cause {
            Some(Cause::TooLong | Cause::NoSuchRank) => Outcome { status: None, ..self.outcome },
            // To the endpoint this is a client that has left.
            Some(Cause::RequestTimeout) => Outcome { ending: Ending::Abandoned, status: None, ..self.outcome },
            Some(Cause::ModelNotFound) | None => self.outcome,
        }
    }
}
