//! The part of a request's headers that usher reads, and the headers that it sets and removes.

use std::{borrow::Cow, net::SocketAddr};

use percent_encoding::percent_decode_str;
use serde::{Deserialize, Serialize};

use crate::{Api, apis, engines::OLLAMA_LIST, tenants::KeyHash};

/// Longer values are cut, so that a client cannot make usher keep much.
pub const HEADER_BYTES: usize = 256;

// In each list the first header that is present wins. The longer names are the Go endpoint picker's, new and old.
pub(crate) const PRIORITY_HEADERS: &[&str] = &["x-usher-priority"];
pub(crate) const OBJECTIVE_HEADERS: &[&str] = &["x-llm-d-inference-objective", "x-gateway-inference-objective"];
pub(crate) const TTFT_HEADERS: &[&str] = &["x-llm-d-slo-ttft-ms", "x-slo-ttft-ms"];
pub(crate) const TPOT_HEADERS: &[&str] = &["x-llm-d-slo-tpot-ms", "x-slo-tpot-ms"];
pub(crate) const TTL_HEADERS: &[&str] = &["x-llm-d-inference-ttl"];
pub(crate) const TENANT_HEADERS: &[&str] =
    &["x-usher-tenant", "x-llm-d-inference-fairness-id", "x-gateway-inference-fairness-id"];
pub(crate) const REWRITE_HEADERS: &[&str] = &["x-llm-d-model-name-rewrite", "x-gateway-model-name-rewrite"];

/// A browser sends this in a preflight, to ask whether a page may make its request.
pub(crate) const PREFLIGHT_HEADER: &str = "access-control-request-method";

/// The SDKs of OpenAI and Anthropic count their retries in this.
const RETRY_HEADER: &str = "x-stainless-retry-count";
/// Lower goes first. vLLM ignores it unless it schedules by priority.
pub(crate) const VLLM_PRIORITY_HEADER: &str = "x-vllm-priority";
/// On a request it has Envoy fetch the response from the sidecar, and on a response it says that it came from an overflow.
pub const OVERFLOW_HEADER: &str = "x-usher-overflow";

pub const RANK_HEADER: &str = "x-data-parallel-rank";
pub const SESSION_HEADER: &str = "x-session-id";
/// The headers in which clients name a conversation. The last two are Claude Code's and Codex's.
const CONVERSATION_HEADERS: [&str; 3] = [SESSION_HEADER, "x-claude-code-session-id", "session-id"];
/// The headers that say that a body is compressed. The second is SGLang's own.
pub const ENCODING_HEADERS: [&str; 2] = ["content-encoding", "x-body-compressed"];

/// With these a filter tells Envoy's router how to retry one request.
pub const MAX_RETRIES_HEADER: &str = "x-envoy-max-retries";
pub const PER_TRY_TIMEOUT_HEADER: &str = "x-envoy-upstream-rq-per-try-timeout-ms";

/// The header in which llm-d's routing sidecar takes a prefiller.
pub const PREFILLER_HEADER: &str = "x-prefiller-host-port";
/// The same for a data-parallel rank with a port of its own.
pub const RANK_PORT_HEADER: &str = "x-data-parallel-host-port";

/// The headers of a client that no model server gets.
pub const REMOVED_HEADERS: [&str; 11] = [
    OVERFLOW_HEADER,
    // llm-d's routing sidecar connects wherever these point.
    PREFILLER_HEADER,
    RANK_PORT_HEADER,
    "x-encoder-hosts-ports",
    "x-kv-cache-source-host-port",
    // SGLang may let these overwrite the fields of a KV transfer.
    "x-override-bootstrap-host",
    "x-override-bootstrap-port",
    "x-override-bootstrap-room",
    "x-override-disagg-prefill-dp-rank",
    // Token counts cannot be read in a compressed response.
    "accept-encoding",
    "sec-websocket-extensions",
];

/// It has only the hashes of credentials, and lacks the query, which may hold one.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Head {
    pub method: String,
    pub path: String,
    /// The `model` of the query.
    pub query_model: Option<String>,
    pub request_id: String,
    /// The headers that usher may read, trusted or not.
    pub headers: Vec<(String, String)>,
    /// A client may fill both of the headers for a key, and one of them with a placeholder.
    pub keys: [Option<KeyHash>; 2],
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Listing {
    All,
    /// The entry with this id.
    One(String),
    /// All, in Ollama's form.
    Ollama,
}

impl Head {
    /// `headers` has names in lower case, and the pseudo-headers too.
    pub fn read<'a>(headers: impl IntoIterator<Item = (&'a str, &'a [u8])>) -> Self {
        let mut head = Self::default();
        for (name, value) in headers {
            let text = || String::from_utf8_lossy(value.get(..HEADER_BYTES).unwrap_or(value)).into_owned();
            match name {
                ":method" => head.method = text(),
                ":path" => head.set_target(&text()),
                "x-request-id" => head.request_id = text(),
                "authorization" => head.keys[0] = bearer(value).and_then(key),
                "x-api-key" => head.keys[1] = key(value),
                _ if is_read(name) => head.add(name, text()),
                _ => {}
            }
        }
        head
    }

    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.iter().find(|(own, _)| own == name).map(|(_, value)| value.trim())
    }

    /// The first of these headers that has a value.
    pub fn first(&self, names: &[&str]) -> Option<&str> {
        names.iter().filter_map(|name| self.header(name)).find(|value| !value.is_empty())
    }

    /// The name that the client has given to its conversation.
    pub fn conversation(&self) -> Option<&str> {
        self.first(&CONVERSATION_HEADERS)
    }

    pub fn is_retry(&self) -> bool {
        self.header(RETRY_HEADER).is_some_and(|count| count != "0")
    }

    /// The request's body has been inflated.
    pub fn forget_encoding(&mut self) {
        self.headers.retain(|(name, _)| !ENCODING_HEADERS.contains(&name.as_str()));
    }

    /// What the request asks to know of the models, and what its path has before that route.
    pub fn listing(&self) -> Option<(&str, Listing)> {
        let path = (self.method == "GET").then(|| self.path.trim_end_matches('/'))?;
        match path.split_once("/v1/models") {
            Some((base, "")) => Some((base, Listing::All)),
            Some((base, rest)) => Some((base, Listing::One(apis::decode(rest.strip_prefix('/')?).into()))),
            None => Some((path.strip_suffix(OLLAMA_LIST)?, Listing::Ollama)),
        }
    }

    /// Whether the request counts against its tenant's limits. A realtime session opens with a `GET`.
    pub fn uses_engine(&self) -> bool {
        Api::of(&self.method, &self.path) != Api::Auxiliary || apis::is_realtime(&self.path)
    }

    /// The path, without the id of any stored response.
    pub fn loggable_path(&self) -> Cow<'_, str> {
        apis::redacted(&self.path)
    }

    fn set_target(&mut self, target: &str) {
        let (path, query) = target.split_once('?').unwrap_or((target, ""));
        let model = query.split('&').find_map(|pair| pair.strip_prefix("model="));
        self.path = path.into();
        self.query_model = model.map(|model| percent_decode_str(model).decode_utf8_lossy().into());
    }

    /// Of a repeated header the last counts, so that a client's own cannot hide one that was added after it.
    fn add(&mut self, name: &str, value: String) {
        self.headers.retain(|(earlier, _)| earlier != name);
        self.headers.push((name.into(), value));
    }
}

/// The `Host` for an endpoint that was given as `NAME:PORT`, since a proxy in front of it may serve only that name.
pub fn host_of(endpoint_name: &str) -> Option<&str> {
    let (host, port) = endpoint_name.rsplit_once(':').filter(|_| endpoint_name.parse::<SocketAddr>().is_err())?;
    Some(if ["80", "443"].contains(&port) { host } else { endpoint_name })
}

fn bearer(authorization: &[u8]) -> Option<&[u8]> {
    authorization.split_at_checked(7).filter(|(scheme, _)| scheme.eq_ignore_ascii_case(b"bearer ")).map(|(_, key)| key)
}

fn key(text: &[u8]) -> Option<KeyHash> {
    Some(text.trim_ascii()).filter(|key| (1..=HEADER_BYTES).contains(&key.len())).map(KeyHash::of)
}

fn is_read(name: &str) -> bool {
    let claims = [PRIORITY_HEADERS, OBJECTIVE_HEADERS, TENANT_HEADERS, REWRITE_HEADERS, &CONVERSATION_HEADERS];
    let others =
        [TTFT_HEADERS, TPOT_HEADERS, TTL_HEADERS, &ENCODING_HEADERS, &[RANK_HEADER, RETRY_HEADER, PREFLIGHT_HEADER]];
    claims.iter().chain(&others).any(|names| names.contains(&name))
}
