//! The time limits on one request, and how its client is told of one that has passed.
//!
//! A filter can add to a response only if it held the last chunk. So under a time limit each chunk of a stream is held,
//! until the next tick, a millisecond later.

use std::num::NonZeroU64;

use usher_api::{Api, Refusal};

use crate::Config;

pub const TIMEOUT_STATUS: u16 = 504;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Timeout {
    Request,
    FirstToken,
    StreamIdle,
}

/// How far a response has gone to the client.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Relay {
    /// The client has nothing, and can still be given a status.
    #[default]
    NotBegun,
    /// The same, though the headers of a stream have come.
    HeadersHeld,
    /// A stream, of which so many bytes are held.
    Stream(usize),
    /// Any other response, to which nothing can be added.
    Passing,
    /// A WebSocket, or a response that has ended. It has no time limit.
    Exempt,
    /// The client has its error event, and the stream is to be cut.
    Closing,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Deadline {
    pub arrived_us: u64,
    /// When a streamed request was sent to its endpoint.
    pub stream_sent_us: Option<u64>,
    /// When its last event came, from the first token on. What only keeps the connection alive does not count.
    pub last_output_us: Option<u64>,
    pub relay: Relay,
    pub passed: Option<Timeout>,
}

impl Deadline {
    pub fn due(&self, config: &Config, now_us: u64) -> Option<Timeout> {
        let is_over = |since: Option<u64>, limit: Option<NonZeroU64>| {
            since.zip(limit).is_some_and(|(since, limit)| now_us.saturating_sub(since) / 1000 >= limit.get())
        };
        // Envoy times each of two attempts itself.
        let attempts = NonZeroU64::MIN.saturating_add(config.retry_failed.into());
        let first_token = config.first_token_timeout_ms.map(|limit| limit.saturating_mul(attempts));
        if self.passed.is_some() || self.relay == Relay::Exempt {
            None
        } else if is_over(Some(self.arrived_us), config.request_timeout_ms) {
            Some(Timeout::Request)
        } else if self.last_output_us.is_none() {
            is_over(self.stream_sent_us, first_token).then_some(Timeout::FirstToken)
        } else {
            is_over(self.last_output_us, config.stream_idle_timeout_ms).then_some(Timeout::StreamIdle)
        }
    }

    pub fn held_bytes(&self) -> usize {
        if let Relay::Stream(bytes) = self.relay { bytes } else { 0 }
    }
}

impl Timeout {
    pub fn refusal(self) -> Refusal {
        let (code, message) = match self {
            Self::Request => ("request_timeout", "The request took longer than the gateway allows."),
            Self::FirstToken => ("first_token_timeout", "The model server did not begin its response in time."),
            Self::StreamIdle => ("stream_idle_timeout", "The model server fell silent during its response."),
        };
        Refusal::new(TIMEOUT_STATUS, code, message)
    }

    pub fn event(self, api: Api) -> String {
        let Refusal { code, message, .. } = self.refusal();
        api.error_event("timeout_error", &code, &message)
    }
}
