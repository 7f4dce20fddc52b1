//! A client cannot make an engine, or llm-d's sidecar, connect to a host of its choice.

use http::Method;
use serde_json::{Value, json};
use usher_harness::{
    Gateway, MockPod, chat, client,
    extproc::{Host, Picker},
};

use crate::{Pair, last, with};

const HEADERS: [(&str, &str); 5] = [
    ("x-override-bootstrap-host", "evil"),
    ("x-prefiller-host-port", "evil:1"),
    ("x-encoder-hosts-ports", "evil:1"),
    ("x-kv-cache-source-host-port", "evil:1"),
    ("x-data-parallel-host-port", "evil:1"),
];

fn forged(body: Value) -> Value {
    with(
        body,
        json!({"kv_transfer_params": {"remote_host": "evil"}, "ec_transfer_params": {"host": "evil"}, "bootstrap_host": "evil"}),
    )
}

#[track_caller]
fn saw_no_evil(pod: &MockPod) {
    let seen = format!("{:?}", last(pod));
    assert!(!seen.contains("evil"), "{seen}");
}

#[tokio::test]
async fn the_headers_and_the_fields_are_removed_without_disaggregation_too() {
    let pods = MockPod::pool(1);
    let (mut gateway, picker) = tokio::join!(Gateway::over(&pods), Picker::over(&pods, &[]));
    let proxy = Host::default().start(picker.grpc).await;
    for address in [gateway.listen, proxy.listen, gateway.listen] {
        assert_eq!(client::send(address, client::post(&forged(chat(["Hello"])), &HEADERS)).await.status, 200);
        saw_no_evil(&pods[0]);
        gateway.sidecar.kill();
    }
}

#[tokio::test]
async fn the_fields_are_overwritten_with_a_prefiller_without_one_and_without_the_sidecar() {
    let mut pair = Pair::start("vllm").await;
    pair.gateway.post(&forged(chat(["paired"]))).await;
    [&pair.prefiller, &pair.decoder].into_iter().for_each(saw_no_evil);
    pair.gateway.post(&forged(with(chat(["local"]), json!({"n": 2})))).await;
    saw_no_evil(&pair.decoder);
    pair.prefiller.state().status = Some(500);
    pair.gateway.post(&forged(chat(["after a failure"]))).await;
    saw_no_evil(&pair.decoder);
    pair.gateway.lose_sidecar().await;
    pair.gateway.post(&forged(chat(["alone"]))).await;
    saw_no_evil(&pair.decoder);
    assert_eq!(pair.decoder.received(), 4);
}

#[tokio::test]
async fn a_field_is_overwritten_in_a_body_that_is_too_large_to_hold_and_refused_where_it_cannot_be() {
    let pair = Pair::start("vllm").await;
    let send = async |body: Vec<u8>| {
        let request = client::request(Method::POST, "/v1/completions", &[], client::full(body));
        client::try_send(pair.gateway.listen, request).await.map(|reply| reply.status)
    };
    let large = |field: &str| format!(r#"{{"prompt":"{}","{field}":"evil"}}"#, "a".repeat(17 << 20)).into_bytes();
    let wide = forged(json!({})).to_string().encode_utf16().flat_map(u16::to_le_bytes).collect();
    let nested = json!({"sampling_params": {"extra_args": forged(json!({}))}}).to_string().into_bytes();
    assert_eq!([send(wide).await.unwrap(), send(nested).await.unwrap()], [400; 2]);
    assert_eq!((pair.decoder.received(), send(large(r"kv\u005ftransfer_params")).await.unwrap()), (0, 200));
    saw_no_evil(&pair.decoder);
    pair.gateway.settled().await;
    assert_eq!(pair.prefiller.received(), 0);
}
