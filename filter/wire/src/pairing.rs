//! How a request is given to a prefiller and a decoder, in the words of each engine.

use serde::{Deserialize, Serialize};

/// The header in which llm-d's routing sidecar takes a prefiller.
pub const PREFILLER_HEADER: &str = "x-prefiller-host-port";
/// The same for a data-parallel rank with a port of its own.
pub const RANK_PORT_HEADER: &str = "x-data-parallel-host-port";
/// That sidecar connects wherever these point, so a client's own are removed.
pub const HOST_HEADERS: [&str; 4] =
    [PREFILLER_HEADER, RANK_PORT_HEADER, "x-encoder-hosts-ports", "x-kv-cache-source-host-port"];

/// Members that make a response come whole.
pub const UNSTREAMED: &str = r#""stream":false,"stream_options":null"#;
/// SGLang's pods wait this long for each other.
pub const LONGEST_PREFILL_MS: u32 = 300_000;

/// The call that the filter makes to a prefiller, with the request's own body.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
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
#[non_exhaustive]
pub enum Handover {
    /// The `kv_transfer_params` of the prefiller's response, if it has any.
    #[default]
    FromResponse,
    /// These members, once the prefiller has answered well.
    Afterwards(String),
    /// These members, at once. The request fails if its prefiller does.
    AtOnce(String),
}

/// What a filter must know of disaggregation for the requests that get no verdict.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Standby {
    /// Each prefiller with the models that it lists. Empty if decoders can do without.
    pub prefillers: Vec<(String, Vec<String>)>,
    pub bootstrap_port: u16,
}

impl Prefill {
    /// For SGLang, whose two pods find each other by a `room` that no other open request has.
    pub fn at_once(endpoint: String, bootstrap_port: u16, room: u64) -> Self {
        let host = endpoint.rsplit_once(':').map_or("", |(host, _)| host);
        let both = format!(r#""bootstrap_host":"{host}","bootstrap_port":{bootstrap_port},"bootstrap_room":{room}"#);
        let members = format!("{both},{UNSTREAMED}");
        Self {
            endpoint,
            headers: Vec::new(),
            members,
            timeout_ms: LONGEST_PREFILL_MS,
            handover: Handover::AtOnce(both),
        }
    }
}

/// Puts `members` at the end of a JSON object. Of two equal names engines take the last, so these overwrite the client's.
/// Returns false, and changes nothing, if the body does not end as an object does.
pub fn append(body: &mut Vec<u8>, members: &str) -> bool {
    let Some(rest) = body.trim_ascii_end().strip_suffix(b"}").map(<[u8]>::trim_ascii_end) else { return false };
    let comma = if rest.ends_with(b"{") { "" } else { "," };
    body.truncate(rest.len());
    [comma, members, "}"].into_iter().for_each(|text| body.extend_from_slice(text.as_bytes()));
    true
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn members_go_before_the_closing_brace() {
        for (body, expected) in
            [(r#"{"a":{}}"#, r#"{"a":{},"b":1}"#), ("{ }\r\n", r#"{"b":1}"#), ("[1]", "[1]"), ("", "")]
        {
            let mut bytes = body.as_bytes().to_vec();
            assert_eq!(append(&mut bytes, r#""b":1"#), body != expected);
            assert_eq!(bytes, expected.as_bytes());
        }
    }
}
