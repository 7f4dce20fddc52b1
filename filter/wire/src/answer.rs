//! What the sidecar says.

use serde::{Deserialize, Serialize};
use usher_api::{
    Account, ENCODING_HEADERS, OVERFLOW_HEADER, Refusal,
    pairing::{Prefill, Prefiller},
    request::{Edit, Rules, apply},
    response::Reading,
    stored::Search,
};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Answer {
    /// The call's sequence number.
    pub seq: u64,
    /// By the id of their request.
    pub verdicts: Vec<(u64, Verdict)>,
    /// For a heartbeat: the tenants that are at a limit, each with the refusal for its requests that get no verdict.
    pub barred: Vec<(Option<String>, Refusal)>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Verdict {
    Route(Box<Route>),
    Refuse(Refusal),
    /// The verdict will come in the answer to a poll.
    Wait,
    /// The sidecar does not know this waiting request: ask again.
    Unknown,
}

/// What a front end is to do with a request that goes on.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Route {
    /// The value for the destination header. If it is empty, Envoy chooses.
    pub destinations: String,
    /// In order.
    pub edits: Vec<Edit>,
    /// Request headers to set, or without a value to remove.
    pub headers: Vec<(String, Option<String>)>,
    pub prefill: Option<Prefill>,
    pub account: Account,
    pub reading: Reading,
    /// A body to give the client in place of the endpoint's, if the endpoint answers 200.
    pub reply: Option<String>,
    /// Only if the filter asked for them.
    pub annotations: Option<Annotations>,
}

impl Route {
    pub fn first_destination(&self) -> &str {
        self.destinations.split(',').next().unwrap_or_default()
    }

    /// With this the sidecar gives the response, which it has from a service outside the pool.
    pub fn overflow_ticket(&self) -> Option<&str> {
        self.headers.iter().find(|(name, _)| name == OVERFLOW_HEADER)?.1.as_deref()
    }

    pub fn set_header(&mut self, name: &str, value: impl ToString) {
        self.headers.push((name.into(), Some(value.to_string())));
    }

    /// Has Envoy look for a stored response.
    pub fn search(&mut self, Search { destinations, headers }: Search) {
        self.destinations = destinations;
        headers.into_iter().for_each(|(name, value)| self.set_header(name, value));
    }

    /// Turns the edits, which are of `plain`, into one that replaces the compressed body of so many bytes.
    pub fn send_inflated(&mut self, mut plain: Vec<u8>, compressed_bytes: usize) {
        apply(&mut plain, &self.edits);
        self.edits = vec![Edit { start: 0, end: compressed_bytes, text: String::from_utf8(plain).unwrap_or_default() }];
        self.headers.extend(ENCODING_HEADERS.map(|name| (name.into(), None)));
    }
}

/// What the access log and the span say about a pick.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Annotations {
    /// The name of each destination.
    pub pods: Vec<String>,
    pub wait_ms: u64,
    /// The rest, by name.
    pub facts: Vec<(String, String)>,
}

/// What a filter needs to route a request without the sidecar.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Settings {
    pub rules: Rules,
    /// The endpoints that take clients' requests.
    pub endpoints: Vec<String>,
    /// For each model, the places of its endpoints in that list. Empty if any endpoint will do.
    pub models: Vec<(String, Vec<u32>)>,
    /// Empty unless [`Rules::always_splits`].
    pub pairs: Vec<Pair>,
    /// Whether no body may be abridged.
    pub needs_text: bool,
}

/// A prefiller, and what it can be paired for.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Pair {
    pub prefiller: Prefiller,
    pub models: Vec<String>,
    /// The places of the endpoints that it can exchange a cache with, unless any will do.
    pub decoders: Option<Vec<u32>>,
}
