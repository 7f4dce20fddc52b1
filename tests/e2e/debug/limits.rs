//! What clients send neither leaks out nor piles up.

use futures::{StreamExt as _, stream};
use usher_harness::{MockPod, client, get, until};

use crate::*;

const MARKER: &str = "zanzibar";

#[tokio::test]
async fn prompts_and_credentials_are_in_no_log_metric_or_debug_reply() {
    let pods = MockPod::pool(2);
    let flags = ["--log-level=trace", "--compat-metrics=both", "--trust-headers=priority,tenant"];
    let gateway = prompt_gateway().pods(&pods).init(["--access-log"]).serve(flags).start().await;
    let (key, path) = (format!("Bearer {MARKER}"), format!("{}?api_key={MARKER}", client::CHAT));
    let headers = [("authorization", key.as_str()), ("cookie", MARKER), ("x-request-id", "secretive")];
    let whole = essay(MARKER).to_string();
    let mut seen = Vec::new();
    for body in [&whole, &whole[..whole.len() / 2], &format!(r#"{{"model": ["{MARKER}"], "messages": "{MARKER}"}}"#)] {
        gateway.send(client::request(Method::POST, &path, &headers, client::full(body.to_owned()))).await.pod();
        seen.push(debug(&gateway, Method::POST, "/debug/explain", &headers, body).await.text());
        seen.push(debug(&gateway, Method::PUT, "/debug/log-level", &headers, &body[..40]).await.text());
    }
    until("all to have ended", async || gateway.metric("usher_requests_total").await == 3.0).await;
    until("the access log", async || gateway.envoy.log().matches("secretive").count() == 3).await;
    assert_eq!(picks(&gateway, "request_id=secretive").await.len(), 3);
    assert!(gateway.sidecar.log().contains("secretive"), "the log is at its most verbose");

    for path in ["/", "/debug/endpoints", "/debug/picks", "/debug/config"] {
        seen.push(get(gateway.debug, path).await.text());
    }
    seen.extend([get(gateway.metrics, "/metrics").await.text(), get(gateway.health, "/stats/prometheus").await.text()]);
    for text in seen.into_iter().chain([gateway.sidecar.log(), gateway.envoy.log()]) {
        assert!(!text.contains(MARKER), "{text}");
    }
}

#[tokio::test]
async fn series_and_memory_level_off_under_many_names() {
    levels_off(1400, 50 << 10).await;
}

#[tokio::test]
#[ignore = "sends 100,000 requests"]
async fn series_and_memory_level_off_under_a_hundred_thousand_names() {
    levels_off(100_000, 1 << 10).await;
}

/// Each request has a new model, tenant and long id, and is served. Every other model's name is too long for a label.
async fn levels_off(requests: usize, long_id: usize) {
    let pods = MockPod::pool(1);
    pods[0].state().metrics = Some("vllm:num_requests_waiting{model_name=\"real\"} 0\n".into());
    let gateway = prompt_gateway().pods(&pods).serve(["--compat-metrics=new", "--trust-headers=tenant"]).start().await;
    metrics_with(&gateway, "usher_pool_mean_waiting_requests 0").await;
    let flood = async |names: std::ops::Range<usize>| {
        let total = names.end as f64;
        let send = async |n: usize| {
            let name = format!("junk-{n}-{}", "x".repeat(n % 2 * 900));
            let (tenant, id) = (n.to_string(), format!("{n}{}", "x".repeat(long_id)));
            let headers = [("x-gateway-inference-fairness-id", &*tenant), ("x-request-id", &id)];
            gateway.send(client::post(&for_model(&name), &headers)).await.pod();
            pods[0].state().requests.clear();
        };
        stream::iter(names).for_each_concurrent(8, send).await;
        until("all to have ended", async || {
            get(gateway.debug, "/debug/endpoints").await.json()["totals"]["requests"] == total
        })
        .await;
        let page = get(gateway.metrics, "/metrics").await.text();
        let named =
            |family: &str| page.lines().filter(|line| line.starts_with(family) && line.contains("junk")).count();
        for family in ["usher_request_duration_seconds_count", "llm_d_epp_request_total"] {
            assert!((1..=100).contains(&named(family)), "{} series of {family}", named(family));
        }
        gateway.sidecar.resident_bytes()
    };
    let (early, late) = (flood(0..requests / 2).await, flood(requests / 2..requests).await);
    eprintln!("resident after half of the names: {} KiB; after all: {} KiB", early >> 10, late >> 10);
    // Writing a page of metrics moves the figure by a few megabytes either way.
    let if_kept = (requests / 2 * long_id) as u64;
    assert!(late.saturating_sub(early) < if_kept / 2, "from {early} to {late} bytes");

    gateway.post(&for_model("real")).await.pod();
    metrics_with(&gateway, r#"usher_requests_total{model="real",outcome="served"} 1"#).await;
    for pick in picks(&gateway, "limit=1000").await {
        assert!(["model", "request_id"].iter().all(|field| pick[field].as_str().unwrap().len() <= 256));
    }
}
