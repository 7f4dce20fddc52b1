//! What llm-d's routing sidecar and its gateways are told, on both front ends.

use serde_json::json;
use usher_harness::{
    MockPod, chat, client,
    extproc::{Host, Picker},
};

use crate::{Pair, last, with};

const HEADER: &str = "x-prefiller-host-port";

#[tokio::test]
async fn the_filter_names_the_prefiller_and_calls_nobody() {
    let pair = Pair::start("llm-d").await;
    pair.gateway.send(client::post(&chat(["Hello"]), &[(HEADER, "evil:1")])).await;
    let (body, headers) = last(&pair.decoder);
    assert_eq!((body, &headers[HEADER]), (chat(["Hello"]), &pair.prefiller.address.to_string()));
    assert_eq!((&pair.last_pick().await["prefill"]["state"], pair.prefiller.received()), (&json!("served"), 0));
}

#[tokio::test]
async fn so_does_ext_proc_which_also_blanks_a_client_s_own_fields() {
    let (prefiller, decoders) = (MockPod::start(), MockPod::pool(1));
    let flags =
        ["--disaggregation=llm-d", "--remote-prefill=always", "--prefill-endpoints", &prefiller.address.to_string()];
    let picker = Picker::over(&decoders, &flags).await;
    let forged = with(chat(["Hello"]), json!({"kv_transfer_params": {"remote_host": "evil"}}));
    for mode in ["FULL_DUPLEX_STREAMED", "BUFFERED"] {
        let proxy = Host::modes(mode, "FULL_DUPLEX_STREAMED").start(picker.grpc).await;
        assert_eq!(proxy.send(client::post(&forged, &[(HEADER, "evil:1")])).await.status, 200);
        let (body, headers) = last(&decoders[0]);
        assert_eq!((&body["kv_transfer_params"], &headers[HEADER]), (&json!(null), &prefiller.address.to_string()));
    }
    let unread = Host::modes("STREAMED", "STREAMED").start(picker.grpc).await;
    unread.post(&forged).await.pod();
    assert_eq!(last(&decoders[0]).0["kv_transfer_params"], json!(null));
    picker.settled().await;
    assert_eq!(prefiller.received(), 0);
}

#[tokio::test]
async fn a_rank_s_port_is_named_to_the_primary_port() {
    let (primary, ranks) = (MockPod::start(), MockPod::pool(1));
    let picker = Picker::over(&ranks, &[&format!("--grpc-primary-port={}", primary.address.port())]).await;
    let proxy = Host::default().start(picker.grpc).await;
    assert_eq!(proxy.post(&chat(["Hello"])).await.pod(), primary.address);
    assert_eq!(last(&primary).1["x-data-parallel-host-port"], ranks[0].address.to_string());
}

#[tokio::test]
async fn an_attribute_of_the_response_reaches_the_gateway_s_metadata() {
    let pods = MockPod::pool(1);
    pods[0].state().reply = Some(r#"{"choices":[],"usage":{"prompt_tokens":10,"completion_tokens":3}}"#.into());
    let picker =
        Picker::over(&pods, &["--grpc-attribute=cost=usage.prompt_tokens + 4 * usage.completion_tokens"]).await;
    let proxy = Host { access_log: Some("cost %DYNAMIC_METADATA(envoy.lb:cost)%\n"), ..Host::default() }
        .start(picker.grpc)
        .await;
    proxy.post(&chat(["Hello"])).await;
    proxy.envoy.logs("cost 22").await;
}
