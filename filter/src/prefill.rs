//! The call to a request's prefiller, and what is read of its response.

use std::time::Duration;

use serde::Deserialize;
use serde_json::{Value, value::RawValue};
use usher_api::{
    Refusal,
    pairing::{Handover, Prefill},
    request::append,
    response::{End, Tracker},
};
use usher_wire::DESTINATION_HEADER;

use crate::{ContextId, Host};

/// A call inherits no header.
const COPIED_HEADERS: [&str; 12] = [
    ":path",
    ":authority",
    "content-type",
    "authorization",
    "x-api-key",
    "anthropic-version",
    "anthropic-beta",
    "x-request-id",
    "x-session-id",
    "traceparent",
    "tracestate",
    "baggage",
];

#[derive(Debug)]
pub struct PrefillCall {
    pub token: u32,
    pub handover: Handover,
    sent_us: u64,
}

impl PrefillCall {
    pub fn make(
        host: &mut impl Host,
        cluster: &str,
        context: ContextId,
        prefill: Prefill,
        mut body: Vec<u8>,
    ) -> Option<Self> {
        let Prefill { endpoint, mut headers, members, timeout_ms, handover } = prefill;
        headers.extend([(":method".into(), "POST".into()), (DESTINATION_HEADER.into(), endpoint)]);
        for name in COPIED_HEADERS {
            let is_set = headers.iter().any(|(own, _)| own == name);
            headers.extend(host.request_header(context, name).filter(|_| !is_set).map(|value| (name.into(), value)));
        }
        // Pseudo-headers come first.
        headers.sort();
        append(&mut body, &members).then_some(())?;
        let token = host.call_with(cluster, &headers, &body, Duration::from_millis(timeout_ms.into()))?;
        Some(Self { token, handover, sent_us: host.now_us() })
    }

    /// Whether the request waits for this call.
    pub fn holds(&self) -> bool {
        !matches!(self.handover, Handover::AtOnce(_))
    }

    pub fn end(&self, host: &mut impl Host, model: Option<&str>, body: &[u8]) -> End {
        let mut response = Tracker::default();
        response.begin(Some(host.call_status()).filter(|&status| status > 0).unwrap_or(502));
        response.chunk(body.len(), true, || body);
        response.end(model, Duration::from_micros(host.now_us().saturating_sub(self.sent_us)), || 0)
    }

    /// The members for the decoder, after a prefill that gave this `body`.
    pub fn into_members(self, body: &[u8]) -> Option<String> {
        #[derive(Deserialize)]
        struct Response<'a> {
            #[serde(borrow)]
            kv_transfer_params: &'a RawValue,
        }
        match self.handover {
            Handover::Afterwards(members) => Some(members),
            _ => Some(format!(
                r#""kv_transfer_params":{}"#,
                serde_json::from_slice::<Response>(body).ok()?.kv_transfer_params
            )),
        }
    }
}

/// What a client is told when its decoder cannot go on without the prefill. Its own mistake keeps its status and its words.
pub fn failure(status: u16, body: &[u8]) -> Refusal {
    let is_own = (400..500).contains(&status);
    let error: Value = serde_json::from_slice(body).ok().filter(|_| is_own).unwrap_or_default();
    let message = ["/error/message", "/message"].into_iter().find_map(|path| error.pointer(path)?.as_str());
    let message = message.unwrap_or("The model server that reads the prompt failed.");
    Refusal::new(if is_own { status } else { 502 }, "prefill_failed", message)
}
