//! What the filter says.

use serde::{Deserialize, Serialize};

use crate::{HEADER_BYTES, Usage};

/// No header can have this name.
const QUERY_MODEL: &str = "?model";

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Call {
    /// The VM's id, unique across workers, reloads and restarts. Paired with this, a request's id is unique too.
    pub vm: u64,
    /// Counts this VM's calls, so that the sidecar can tell which of two is newer.
    pub seq: u64,
    /// The version of the [`FilterSettings`](crate::FilterSettings) that the VM holds.
    pub directions: u64,
    pub reports: Vec<Report>,
    pub errand: CallKind,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum CallKind {
    /// Only the reports.
    #[default]
    Report,
    /// A request needs a verdict. Its body travels with the call.
    Ask(Ask),
    /// Waits for verdicts on requests that were told to wait. A verdict is repeated until its id is in `received`.
    Poll { received: Vec<u64> },
    /// The reports list every live request of the VM: any other has ended.
    Heartbeat(Heartbeat),
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Ask {
    pub id: u64,
    pub head: Head,
    /// The body's size. Without the body itself, this is what the client declared.
    pub body_bytes: u64,
    /// Whether the verdict should carry [`Annotations`](crate::Annotations).
    pub annotate: bool,
}

/// The few headers that the sidecar needs. Credentials are not among them.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Head {
    pub method: String,
    pub path: String,
    pub request_id: String,
    /// The headers that the [`FilterSettings`](crate::FilterSettings) name.
    pub headers: Vec<(String, String)>,
}

impl Head {
    /// Every header that a sidecar may read. A filter sends them all until its settings say which are wanted, and the
    /// sidecar ignores those that it does not trust.
    pub const KNOWN_HEADERS: &[&str] = &[
        "x-usher-priority",
        "x-llm-d-inference-objective",
        "x-gateway-inference-objective",
        "x-usher-tenant",
        "x-llm-d-inference-fairness-id",
        "x-gateway-inference-fairness-id",
        "x-llm-d-model-name-rewrite",
        "x-gateway-model-name-rewrite",
        "x-data-parallel-rank",
        "x-session-id",
        "x-claude-code-session-id",
        "session-id",
    ];

    /// Takes a request's method, path and id from `header`, and the headers that are `wanted`.
    pub fn read<'a>(mut header: impl FnMut(&str) -> Option<String>, wanted: impl Iterator<Item = &'a str>) -> Self {
        let mut header = |name: &str| {
            let mut value = header(name)?;
            value.truncate(value.floor_char_boundary(HEADER_BYTES));
            Some(value)
        };
        let target = header(":path").unwrap_or_default();
        // A query may hold a credential, so only its model is kept.
        let (path, query) = target.split_once('?').unwrap_or((&target, ""));
        let model = query.split('&').find_map(|pair| pair.strip_prefix("model="));
        let model = model.map(|model| (QUERY_MODEL.into(), model.into()));
        Self {
            method: header(":method").unwrap_or_default(),
            path: path.into(),
            request_id: header("x-request-id").unwrap_or_default(),
            headers: wanted.filter_map(|name| Some((name.into(), header(name)?))).chain(model).collect(),
        }
    }

    /// The `model` of the query, still percent-encoded.
    pub fn query_model(&self) -> Option<&str> {
        self.headers.iter().find(|(name, _)| name == QUERY_MODEL).map(|(_, model)| model.as_str())
    }

    /// Whether the verdict will carry the pool's list of models.
    pub fn lists_models(&self) -> bool {
        self.method == "GET" && self.path.trim_end_matches('/').ends_with("/v1/models")
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Heartbeat {
    /// Which loading of the filter this VM belongs to.
    pub generation: u64,
    /// How many VMs of that generation have started. If fewer are heard from, one has died.
    pub siblings: u32,
}

/// All that the filter knows of one request. A later report replaces an earlier one.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Report {
    pub id: u64,
    pub body_bytes: u64,
    pub phase: Phase,
    /// Where the request is being served, as far as is known.
    pub endpoint: Option<String>,
    /// Microseconds from leaving the filter to the first token: the first event that carries output, or the first byte
    /// of a response that is not a stream of events. An error has none.
    pub first_byte_us: Option<u64>,
    pub end: Option<End>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Phase {
    /// The body is still arriving.
    #[default]
    Receiving,
    Asking,
    Waiting,
    /// The request went where the sidecar said.
    Routed,
    /// The request went on without a verdict.
    Unrouted(Fallback),
    /// The request was answered without reaching an endpoint.
    Refused,
}

/// Why a request went on without a verdict.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Fallback {
    /// The body is over the inspection limit.
    TooLarge,
    /// The worker already holds as many bytes of bodies as it may.
    BufferFull,
    /// The call failed or timed out.
    SidecarFailed,
    /// The sidecar has been failing, so it was not asked.
    SidecarBypassed,
    VersionMismatch,
}

impl Fallback {
    /// A stable name, for logs and labels.
    pub fn code(self) -> &'static str {
        match self {
            Self::TooLarge => "too_large",
            Self::BufferFull => "buffer_full",
            Self::SidecarFailed => "sidecar_failed",
            Self::SidecarBypassed => "sidecar_bypassed",
            Self::VersionMismatch => "version_mismatch",
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct End {
    /// 0 if no response began. If a 200 carried an error, this is the error's own status.
    pub status: u16,
    /// Envoy's `response.flags`. A response that is cut short keeps its status, and only these tell.
    pub flags: u64,
    /// Whether the response reached its end, or a stream its last event.
    pub complete: bool,
    /// Whether the response is a 404 that speaks of the model.
    pub model_not_found: bool,
    /// Microseconds from leaving the filter.
    pub duration_us: u64,
    pub chunks: u32,
    pub reply_bytes: u64,
    pub usage: Usage,
}
