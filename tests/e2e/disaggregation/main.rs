//! Prefill pods and decode pods behind real Envoy.

#![allow(clippy::expect_used, clippy::panic, clippy::unwrap_used)]

mod forgery;
mod llm_d;
mod roles;
mod sglang;
mod vllm;

use std::collections::BTreeMap;

use serde_json::{Value, json};
use usher_harness::{Gateway, MockPod, gateway::Builder};

/// What a prefill pod of vLLM's answers.
const PARAMETERS: &str = r#"{"do_remote_prefill":true,"remote_block_ids":[[5,6,7]],"remote_host":"10.0.0.9"}"#;

struct Pair {
    prefiller: MockPod,
    decoder: MockPod,
    gateway: Gateway,
}

impl Pair {
    async fn start(protocol: &str) -> Self {
        Self::of(Gateway::builder().serve(["--disaggregation", protocol, "--remote-prefill=always"])).await
    }

    async fn of(builder: Builder) -> Self {
        let [prefiller, decoder] = [(); 2].map(|()| MockPod::serving("mock"));
        prefiller.state().reply = Some(format!(r#"{{"choices":[],"kv_transfer_params":{PARAMETERS}}}"#));
        let builder =
            builder.endpoints([decoder.address]).serve([format!("--prefill-endpoints={}", prefiller.address)]);
        Self { gateway: builder.start().await.knows_models().await, prefiller, decoder }
    }

    async fn last_pick(&self) -> Value {
        self.gateway.settled().await;
        self.gateway.picks().await.swap_remove(0)
    }
}

/// The body and the headers of the last request that a pod got. Of two equal names the last counts, as in the engines.
/// The members that usher adds to any request are left out.
fn last(pod: &MockPod) -> (Value, BTreeMap<String, String>) {
    let state = pod.state();
    let request = state.requests.last().expect("the pod got no request");
    let headers = request.headers().iter().map(|(name, value)| (name.to_string(), value.to_str().unwrap().into()));
    let mut body: Value = serde_json::from_slice(request.body()).unwrap();
    body.as_object_mut().unwrap().retain(|name, value| name != "request_id" && value["continuous_usage_stats"] != true);
    (body, headers.collect())
}

/// A path, a request, and the fields that ask that API for one token.
fn apis() -> [(&'static str, Value, Value); 4] {
    let messages = json!([{"role": "user", "content": "Hello"}]);
    [
        (
            "/v1/chat/completions",
            json!({"messages": messages, "max_completion_tokens": 9}),
            json!({"max_completion_tokens": 1}),
        ),
        ("/v1/completions", json!({"prompt": "Hello", "min_tokens": 5}), json!({"max_tokens": 1, "min_tokens": 0})),
        ("/v1/responses", json!({"input": "Hello"}), json!({"max_output_tokens": 1, "store": false})),
        ("/v1/messages", json!({"messages": messages, "max_tokens": 9}), json!({"max_tokens": 1})),
    ]
}

fn with(mut body: Value, more: Value) -> Value {
    body.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    body
}
