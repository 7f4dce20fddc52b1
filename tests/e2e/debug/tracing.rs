//! Following one request afterwards: by its reply's headers, the access log, and the trace that it belongs to.

use usher_harness::{Gateway, MockPod, client, eventually, get};

use crate::*;

async fn logged(gateway: &Gateway, request_id: &str) -> Value {
    eventually("a line in the access log", async || {
        let log = gateway.envoy.log();
        log.lines()
            .filter_map(|line| serde_json::from_str(line).ok())
            .find(|line: &Value| line["request_id"] == request_id)
    })
    .await
}

#[tokio::test]
async fn a_reply_names_its_request_and_gateway_and_the_trace_goes_on_to_the_pod() {
    let pods = MockPod::pool(1);
    let gateway = Gateway::over(&pods).await;
    let trace = [("traceparent", "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01"), ("tracestate", "a=b")];
    let reply = gateway.send(client::post(&essay("tides"), &trace)).await;
    let sent = pods[0].state().requests[0].headers().clone();
    assert_eq!(trace.map(|(name, _)| (name, sent[name].to_str().unwrap())), trace);

    assert_eq!(sent["x-request-id"], reply.header("x-request-id"));
    pick(&gateway, reply.header("x-request-id"), "served").await;
    assert_eq!(get(gateway.debug, "/debug/endpoints").await.json()["gateway"], reply.header("x-usher-gateway"));
    assert_eq!(post_as(&gateway, "mine", &essay("tides")).await.header("x-request-id"), "mine");
}

#[tokio::test]
async fn the_access_log_has_the_pick_or_why_there_was_none() {
    let pods = MockPod::pool(2);
    let mut gateway = Gateway::builder().pods(&pods).init(["--access-log"]).start().await;
    post_as(&gateway, "first", &essay("tides")).await.pod();
    pick(&gateway, "first", "served").await;
    let pod = post_as(&gateway, "second", &essay("tides")).await.pod();

    let line = logged(&gateway, "second").await;
    let number = |field: &str| line[field].as_u64().or_else(|| line[field].as_str()?.parse().ok()).expect(field);
    assert_eq!([&line["pod"], &line["fail_open"]], [&json!(pod), &Value::Null]);
    assert!(number("wait_ms") <= number("ttft_ms"), "{line}");
    assert_eq!(number("predicted_cached_tokens"), pick(&gateway, "second", "served").await["predicted_cached_tokens"]);

    gateway.sidecar.kill();
    post_as(&gateway, "alone", &essay("tides")).await.pod();
    let line = logged(&gateway, "alone").await;
    assert!(line["fail_open"].as_str().unwrap().starts_with("sidecar_"), "{line}");
    assert_eq!(get(gateway.health, "/stats/prometheus").await.metric("usher_fail_open_total"), Some(1.0));
}
