//! Ranks and KV events, from discovery to the header or the field that an engine is sent.

use futures::future::join_all;
use serde_json::{Value, json};
use usher_harness::{Gateway, MockPod, SimServer, chat, client, eventually, publisher::Publisher, until};

use crate::prose;

const FAST: [&str; 2] = ["--prefill-speed=20", "--decode-speed=20"];

fn document(seed: u32) -> Value {
    let mut body = chat([prose(seed, 8000), "Sum it up.".into()]);
    body["max_tokens"] = 2.into();
    body
}

async fn cache_becomes(gateway: &Gateway, reason: &str) {
    let has_reason = |row: &Value| row["cache"]["reason"].as_str().is_some_and(|text| text.contains(reason));
    until(reason, async || gateway.endpoints().await.iter().all(has_reason)).await;
}

async fn predicted(gateway: &Gateway, body: &Value) -> u64 {
    let explained = client::send(gateway.debug, client::post_to("/debug/explain", body, &[])).await.json();
    explained["candidates"][0]["cached_tokens"].as_u64().unwrap()
}

fn last_header(pod: &MockPod, name: &str) -> Option<String> {
    pod.state().requests.last()?.headers().get(name).map(|value| value.to_str().unwrap().into())
}

#[tokio::test]
async fn a_cache_is_known_across_a_restart_of_the_sidecar_until_other_traffic_evicts_it() {
    let server = SimServer::start(&[&FAST[..], &["--kv-events", "--kv-tokens=8192"]].concat()).await;
    let mut gateway = Gateway::builder().endpoints([server.address]).serve(["--log-level=trace"]).start().await;
    cache_becomes(&gateway, "have not named a request yet").await;
    let tokens = gateway.post(&document(0)).await.json()["usage"]["prompt_tokens"].as_u64().unwrap();
    until("the cache to be known", async || gateway.metric("usher_endpoint_cache_known").await == 1.0).await;
    assert!(!gateway.sidecar.log().contains("token_ids") && !gateway.sidecar.log().contains("hashes"));

    gateway.restart_sidecar().await;
    until("the replay", async || predicted(&gateway, &document(0)).await.abs_diff(tokens) <= 16).await;
    for seed in 1..6 {
        assert_eq!(client::send(server.address, client::post(&document(seed), &[])).await.status, 200);
    }
    until("the eviction to be seen", async || predicted(&gateway, &document(0)).await == 0).await;
}

#[tokio::test]
async fn follow_ups_find_their_rank() {
    let server = SimServer::start(&[&FAST[..], &["--ranks=4"]].concat()).await;
    let gateway = Gateway::builder().endpoints([server.address]).start().await;
    until("the ranks to be seen", async || gateway.endpoints().await[0]["ranks"][3]["rank"] == 3).await;
    let bodies: Vec<_> = (0..11).map(document).collect();
    join_all(bodies.iter().map(|body| gateway.post(body))).await;
    for body in &bodies {
        gateway.settled().await;
        let usage = gateway.post(body).await.json()["usage"].take();
        assert!(usage["prompt_tokens_details"]["cached_tokens"].as_u64() > Some(1500), "{usage}");
    }
    assert!(gateway.picks().await.iter().any(|pick| pick["rank"].as_u64() > Some(0)));
}

#[tokio::test]
async fn a_clients_own_rank_is_kept_and_a_request_that_fails_open_has_none() {
    let pod = MockPod::start();
    let rank =
        |rank| ["waiting", "running"].map(|it| format!("vllm:num_requests_{it}{{engine=\"{rank}\"}} 0\n")).concat();
    pod.state().metrics = Some(rank(0) + &rank(1));
    let mut gateway = Gateway::builder().endpoints([pod.address]).start().await;
    until("the ranks to be seen", async || gateway.endpoints().await[0]["ranks"][1].is_object()).await;
    for own in ["0", "1", "7"] {
        gateway.send(client::post(&document(0), &[("x-data-parallel-rank", own)])).await.pod();
        assert_eq!(last_header(&pod, "x-data-parallel-rank").unwrap(), own);
    }
    gateway.sidecar.kill();
    gateway.post(&document(0)).await.pod();
    assert_eq!(last_header(&pod, "x-data-parallel-rank"), None);
}

#[tokio::test]
async fn vllm_is_sent_a_tag_unless_the_client_has_a_session_or_events_are_off() {
    let mut publisher = Publisher::bind().await;
    let pods = [MockPod::publishing(&publisher)];
    let (gateway, ()) = tokio::join!(Gateway::over(&pods), publisher.await_subscriber());
    cache_becomes(&gateway, "have not named a request yet").await;
    gateway.post(&document(0)).await.pod();
    assert!(last_header(&pods[0], "x-session-id").unwrap().starts_with("usher1-"));
    gateway.send(client::post(&document(0), &[("x-session-id", "mine")])).await.pod();
    assert_eq!(last_header(&pods[0], "x-session-id").unwrap(), "mine");

    let off = Gateway::builder().pods(&pods).serve(["--no-kv-events"]).start().await.knows_models().await;
    off.post(&document(0)).await.pod();
    assert_eq!(last_header(&pods[0], "x-session-id"), None);
}

#[tokio::test]
async fn sglang_is_sent_its_tag_in_the_body_unless_that_would_mean_something() {
    for (has_meaning, reason) in [(false, "have not named a request yet"), (true, "gives session ids a meaning")] {
        let (mut publisher, pods) = (Publisher::bind().await, [MockPod::serving("mock")]);
        let info = json!({"kv_events": {"endpoint_port_base": publisher.live.port()}, "enable_session_radix_cache": has_meaning});
        pods[0].state().owner = Some("sglang");
        pods[0].state().pages.insert("/server_info", info.to_string());
        let gateway = Gateway::over(&pods).await;
        if !has_meaning {
            publisher.await_subscriber().await;
        }
        cache_becomes(&gateway, reason).await;
        let sent = async |body: &Value| {
            gateway.post(body).await.pod();
            serde_json::from_slice::<Value>(pods[0].state().requests.last().unwrap().body()).unwrap()
        };
        let mut body = sent(&document(0)).await;
        let tag = body.as_object_mut().unwrap().remove("session_id");
        assert_eq!((tag.is_some_and(|tag| tag.to_string().contains("usher1-")), &body), (!has_meaning, &document(0)));
        body["session_id"] = "mine".into();
        assert_eq!(sent(&body).await, body);
    }
}

#[tokio::test]
async fn sglang_s_sessions_keep_their_meaning_with_a_port_from_the_flag() {
    let (publisher, pods) = (Publisher::bind().await, [MockPod::serving("mock")]);
    pods[0].state().owner = Some("sglang");
    pods[0].state().pages.insert("/server_info", r#"{"enable_session_radix_cache":true}"#.into());
    let flag = format!("--kv-events-port={}", publisher.live.port());
    cache_becomes(&Gateway::builder().pods(&pods).serve([flag]).start().await, "gives session ids a meaning").await;
}

#[tokio::test]
async fn an_engine_that_does_not_listen_is_served_and_the_log_says_once_what_to_change() {
    let pods = [MockPod::publishing(&Publisher::bind().await)];
    let gateway = Gateway::over(&pods).await;
    cache_becomes(&gateway, "only if its endpoint is tcp://*:PORT").await;
    gateway.post(&document(0)).await.pod();
    let lines = eventually("a warning", async || {
        Some(gateway.sidecar.log().matches("tcp://*:PORT").count()).filter(|&n| n > 0)
    });
    assert_eq!((lines.await, last_header(&pods[0], "x-session-id")), (1, None));
}
