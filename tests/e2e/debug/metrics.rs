//! usher's own metrics.

use serde_json::json;
use usher_harness::{
    Gateway, MockPod, client, get,
    mock::{SCRIPT_HEADER, vllm_page},
    until,
};

use crate::*;

#[tokio::test]
async fn requests_are_counted_by_outcome_with_their_tokens_and_times() {
    let pods = MockPod::pool(1);
    let usage = json!({"prompt_tokens": 2000, "completion_tokens": 7, "prompt_tokens_details": {"cached_tokens": 500}});
    pods[0].state().reply = Some(json!({"usage": usage}).to_string());
    let gateway = Gateway::over(&pods).await;
    gateway.post(&essay("tides")).await.pod();
    metrics_with(&gateway, r#"usher_requests_total{model="mock",outcome="served"} 1"#).await;
    stream_through(&gateway, &pods, &essay("tides")).await;
    pods[0].state().reply = None;
    for status in ["400", "500"] {
        gateway.send(client::post(&essay("winds"), &[(SCRIPT_HEADER, status)])).await;
    }
    drop(gateway.stream(&essay("rain")).await);
    gateway.send(client::request(Method::POST, client::CHAT, &[], client::full(vec![b' '; 17 << 20]))).await.pod();

    until("all to have ended", async || gateway.metric("usher_requests_total").await == 6.0).await;
    let page = get(gateway.metrics, "/metrics").await;
    assert_eq!(page.header("content-type"), "text/plain; version=0.0.4; charset=utf-8");
    assert_lines(
        &page,
        r#"usher_requests_total{model="mock",outcome="served"} 2
           usher_requests_total{model="mock",outcome="rejected"} 1
           usher_requests_total{model="mock",outcome="failed"} 1
           usher_requests_total{model="mock",outcome="abandoned"} 1
           usher_requests_total{model="",outcome="served"} 1
           usher_unpicked_requests_total{reason="too_large"} 1
           usher_request_duration_seconds_count{model="mock"} 2
           usher_time_to_first_token_seconds_count{model="mock"} 2
           usher_time_per_output_token_seconds_count{model="mock"} 1
           usher_request_input_tokens_sum{model="mock"} 2000
           usher_request_output_tokens_sum{model="mock"} 7
           usher_request_cached_tokens_sum{model="mock"} 500
           usher_cache_query_tokens_total{source="reported"} 2000
           usher_cache_hit_tokens_total{source="reported"} 500
           usher_cache_prediction_error_ratio_sum 0.25
           usher_pick_duration_seconds_count 5
           usher_in_flight_requests 0"#,
    );
    assert!(page.metric("usher_cache_hit_tokens_total").unwrap() > 1500.0, "the second essay was predicted to hit");
}

#[tokio::test]
async fn the_queue_is_exact_at_each_scrape_and_its_wait_is_part_of_the_time_to_first_token() {
    let slow_gauges = Gateway::builder().serve(["--refresh-prometheus-metrics-interval=1h"]);
    let ((gateway, endpoints), pods) = (empty_gateway(slow_gauges).await, MockPod::pool(1));
    let body = essay("tides");
    let (stream, ()) = tokio::join!(gateway.stream(&body), async {
        until("a wait that is long enough to tell", async || {
            gateway.metric("usher_queue_longest_wait_seconds").await >= 0.3
        })
        .await;
        assert_lines(&get(gateway.metrics, "/metrics").await, "usher_queue_requests 1\nusher_in_flight_requests 0");
        assert_eq!(picks(&gateway, "only=open").await[0]["state"], "waiting");
        list(&endpoints, &[pods[0].address]);
    });
    assert_lines(&get(gateway.metrics, "/metrics").await, "usher_queue_requests 0\nusher_in_flight_requests 1");
    pods[0].release();
    stream.finish().await.unwrap();

    let page = metrics_with(&gateway, "usher_queue_wait_seconds_count 1").await;
    let waited = page.metric("usher_queue_wait_seconds_sum").unwrap();
    assert!(waited >= 0.3 && page.metric("usher_time_to_first_token_seconds_sum").unwrap() >= waited);
}

#[tokio::test]
async fn the_pools_gauges_wait_for_their_interval() {
    let pods = MockPod::pool(1);
    let flags = ["--refresh-prometheus-metrics-interval=1h", "--metrics-staleness-threshold=10m"];
    let gateway = Gateway::builder().pods(&pods).serve(flags).start().await;
    metrics_with(&gateway, "usher_pool_ready_pods 1").await;
    pods[0].state().metrics = Some(vllm_page(9, 1, 0.5));
    until("the new page to be read", async || gateway.endpoint(pods[0].address).await["waiting"] == 9).await;
    assert_eq!(gateway.metric("usher_pool_mean_waiting_requests").await, 0.0);
}

#[tokio::test]
async fn unknown_has_no_series_and_neither_has_a_pod_that_left() {
    let pods = MockPod::pool(3);
    pods[0].state().metrics = Some(vllm_page(2, 1, 0.25));
    pods[1].state().metrics = Some(vllm_page(4, 3, 0.75));
    pods[2].state().metrics = None;
    let [leaving, staying, mute] = [0, 1, 2].map(|index| pods[index].address);
    let (gateway, endpoints) = empty_gateway(prompt_gateway()).await;
    list(&endpoints, &[leaving, staying, mute]);

    let page = metrics_with(&gateway, "usher_pool_mean_waiting_requests 3").await;
    let labels = |address| format!(r#"{{address="{address}",endpoint="{address}"}}"#);
    assert_lines(&page, "usher_pool_ready_pods 3\nusher_pool_mean_kv_usage_ratio 0.5");
    assert!(has(&page, &format!("usher_endpoint_kv_usage_ratio{} 0.25", labels(leaving))));
    assert!(has(&page, &format!("usher_endpoint_in_flight_requests{} 0", labels(mute))));
    assert!(!page.text().contains(&format!("usher_endpoint_waiting_requests{}", labels(mute))));
    until("a failed scrape", async || gateway.metric("usher_scrape_failures_total").await > 0.0).await;

    list(&endpoints, &[mute]);
    let page = metrics_with(&gateway, "usher_pool_ready_pods 1").await;
    assert!(!page.text().contains(&leaving.to_string()));
    assert_eq!(page.metric("usher_pool_mean_waiting_requests"), None);
}

#[tokio::test]
async fn a_refusal_is_counted_with_its_reason() {
    let endpoints = file("");
    let gateway = Gateway::builder().serve(["--endpoints-file"]).serve([endpoints.path()]).start().await;
    assert_eq!(post_as(&gateway, "unlucky", &essay("tides")).await.status, 503);
    let page = metrics_with(&gateway, r#"usher_refused_requests_total{reason="no_endpoints"} 1"#).await;
    assert_eq!(page.metric("usher_requests_total"), Some(1.0));
    assert_eq!(pick(&gateway, "unlucky", "refused").await["refusal"], "no_endpoints");

    let explained = debug(&gateway, Method::POST, "/debug/explain", &[], &essay("tides").to_string()).await.json();
    assert_eq!([&explained["verdict"], &explained["pod"]], [&json!("refuse"), &json!(null)]);
}
