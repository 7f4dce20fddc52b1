//! What the sidecar says.

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Answer {
    /// The call's sequence number.
    pub seq: u64,
    pub verdicts: Vec<(u64, Verdict)>,
    /// The filter's settings, if those that the caller holds are out of date.
    pub directions: Option<FilterSettings>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Verdict {
    Route(Route),
    Refuse(Refusal),
    /// The verdict will come in the answer to a poll.
    Wait,
    /// The sidecar does not know this waiting request: ask again.
    Unknown,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Route {
    /// The value for the destination header.
    pub destinations: String,
    pub edit: Option<Edit>,
    /// Whether the response should carry token counts. Reading a response costs a copy of each chunk.
    pub read_usage: bool,
    /// A body to give the client in place of the endpoint's, if the endpoint answers 200.
    pub reply: Option<String>,
    pub note: Option<Annotations>,
}

/// Replaces the bytes `start..end` of the request's body.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Edit {
    pub start: usize,
    pub end: usize,
    pub text: String,
}

/// What the access log says about a pick.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Annotations {
    /// The name of each destination.
    pub pods: Vec<String>,
    pub wait_ms: u64,
    pub predicted_cached_tokens: u32,
}

/// An error that usher itself sends to a client.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Refusal {
    pub status: u16,
    pub retry_after_s: u32,
    pub code: String,
    pub message: String,
}

impl Refusal {
    pub fn headers(&self) -> [(&'static str, String); 3] {
        [
            ("content-type", "application/json".into()),
            ("retry-after", self.retry_after_s.to_string()),
            ("x-usher-reason", self.code.clone()),
        ]
    }

    /// The error in OpenAI's shape, which client libraries know how to show.
    pub fn body(&self) -> String {
        let kind = match self.status {
            429 => "rate_limit_error",
            ..500 => "invalid_request_error",
            _ => "server_error",
        };
        serde_json::json!({"error": {"message": self.message, "type": kind, "param": null, "code": self.code}})
            .to_string()
    }
}

/// What the filter should know ahead of any request.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct FilterSettings {
    /// A hash of the other fields.
    pub version: u64,
    /// The request headers to send with each ask.
    pub headers: Vec<String>,
    /// The endpoints of each model, for when the sidecar is down. Empty if any endpoint will do.
    pub models: Vec<(String, Vec<String>)>,
}
