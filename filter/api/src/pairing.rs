//! How a request is given to a prefiller and a decoder, in the words of each engine.

use serde::{Deserialize, Serialize};

use crate::Api;

/// SGLang's pods wait this long for each other.
pub const LONGEST_PREFILL_MS: u32 = 300_000;

/// The call that the filter makes to a prefiller, with the request's own body.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Prefill {
    pub endpoint: String,
    pub headers: Vec<(String, String)>,
    /// JSON members to append to the body.
    pub members: String,
    pub timeout_ms: u32,
    pub handover: Handover,
}

/// What the decoder is given, and when.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum Handover {
    /// The `kv_transfer_params` of the prefiller's response, if it has any.
    #[default]
    FromResponse,
    /// These members, once the prefiller has answered well.
    Afterwards(String),
    /// These members, at once. The request fails if its prefiller does.
    AtOnce(String),
}

impl Prefill {
    /// For SGLang, whose two pods find each other by a `room` that no other open request has.
    pub fn at_once(api: Api, endpoint: String, bootstrap_port: u16, room: u64) -> Self {
        let host = endpoint.rsplit_once(':').map_or("", |(host, _)| host);
        let both = format!(r#""bootstrap_host":"{host}","bootstrap_port":{bootstrap_port},"bootstrap_room":{room}"#);
        let members = format!("{both},{}", api.prefill_only());
        Self {
            endpoint,
            headers: Vec::new(),
            members,
            timeout_ms: LONGEST_PREFILL_MS,
            handover: Handover::AtOnce(both),
        }
    }
}
