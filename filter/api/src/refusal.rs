//! The errors that usher itself sends to clients.

use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::{Api, Head, head::PREFLIGHT_HEADER};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Refusal {
    pub status: u16,
    /// `None` if the same request would only be refused again.
    pub retry_after_s: Option<u32>,
    pub code: String,
    pub message: String,
    /// Beside those that every refusal has.
    pub headers: Vec<(String, String)>,
}

/// How a request's client expects to be refused.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Form {
    #[default]
    OpenAi,
    Anthropic,
    /// A page could not read the refusal of its preflight. So that is allowed, and the request itself is then judged.
    Preflight,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Reply {
    pub status: u16,
    pub headers: Vec<(String, String)>,
    pub body: String,
}

impl Form {
    pub fn of(head: &Head) -> Self {
        if head.method == "OPTIONS" && head.header(PREFLIGHT_HEADER).is_some() {
            Self::Preflight
        } else if Api::of("POST", head.path.trim_end_matches("/count_tokens")) == Api::Messages {
            Self::Anthropic
        } else {
            Self::OpenAi
        }
    }
}

impl Refusal {
    /// A client is asked to try again in a second, unless the fault is in its request.
    pub fn new(status: u16, code: &str, message: &str) -> Self {
        let retry_after_s = (status == 429 || status >= 500).then_some(1);
        Self { status, retry_after_s, code: code.into(), message: message.into(), headers: Vec::new() }
    }

    pub fn invalid_key() -> Self {
        let message = "The request has no valid API key. Send one as `Authorization: Bearer KEY`, or in `x-api-key`.";
        let headers = vec![("www-authenticate".into(), "Bearer".into())];
        Self { headers, ..Self::new(401, "invalid_api_key", message) }
    }

    pub fn model_not_found() -> Self {
        Self::new(404, "model_not_found", "This model does not exist, or you may not use it.")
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

    /// Any page may read it, since it says nothing that the request's own key did not entitle it to.
    pub fn reply(&self, form: Form) -> Reply {
        let header = |name: &str, value: &str| (name.to_owned(), value.to_owned());
        let mut headers = vec![header("access-control-allow-origin", "*")];
        if form == Form::Preflight {
            // The star does not stand for `authorization`.
            headers.push(header("access-control-allow-headers", "authorization, *"));
            headers.push(header("access-control-allow-methods", "*"));
            return Reply { status: 204, headers, body: String::new() };
        }
        headers.push(header("access-control-expose-headers", "*"));
        headers.extend([header("content-type", "application/json"), header("x-usher-reason", &self.code)]);
        headers.extend(self.retry_after_s.map(|seconds| header("retry-after", &seconds.to_string())));
        headers.extend(self.headers.iter().cloned());

        let error = json!({"message": self.message, "type": self.kind(form), "param": null, "code": self.code});
        let body =
            if form == Form::Anthropic { json!({"type": "error", "error": error}) } else { json!({"error": error}) };
        Reply { status: self.status, headers, body: body.to_string() }
    }

    fn kind(&self, form: Form) -> &'static str {
        match (self.status, form) {
            (429, _) => "rate_limit_error",
            (401, Form::Anthropic) => "authentication_error",
            (403, Form::Anthropic) => "permission_error",
            (404, Form::Anthropic) => "not_found_error",
            (413, Form::Anthropic) => "request_too_large",
            (..500, _) => "invalid_request_error",
            (_, Form::Anthropic) => "api_error",
            _ => "server_error",
        }
    }
}
