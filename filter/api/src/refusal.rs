//! The errors that usher itself sends to clients.

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Refusal {
    pub status: u16,
    /// `None` if the same request would only be refused again.
    pub retry_after_s: Option<u32>,
    pub code: String,
    pub message: String,
}

impl Refusal {
    /// A client is asked to try again in a second, unless the fault is in its request.
    pub fn new(status: u16, code: &str, message: &str) -> Self {
        let retry_after_s = (status == 429 || status >= 500).then_some(1);
        Self { status, retry_after_s, code: code.into(), message: message.into() }
    }

    pub fn too_large() -> Self {
        let message = "The gateway cannot read all of this body before it has to choose a model server. Make the body \
                       smaller, or put `model` and `previous_response_id` first in it.";
        Self::new(413, "body_too_large", message)
    }

    pub fn unreadable_encoding() -> Self {
        Self::new(415, "unreadable_encoding", "The gateway cannot inflate this body. Send it uncompressed.")
    }

    pub fn overloaded() -> Self {
        Self::new(503, "overloaded", "The gateway is short of memory.")
    }

    pub fn picker_unavailable() -> Self {
        Self::new(503, "picker_unavailable", "The endpoint picker is unavailable.")
    }

    pub fn headers(&self) -> Vec<(&'static str, String)> {
        let retry_after = self.retry_after_s.map(|seconds| ("retry-after", seconds.to_string()));
        let always = [("content-type", "application/json".into()), ("x-usher-reason", self.code.clone())];
        always.into_iter().chain(retry_after).collect()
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
