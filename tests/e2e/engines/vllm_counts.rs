//! Tenants' tokens beside vLLM's own counters.

use std::{net::SocketAddr, time::Duration};

use serde_json::{Value, json};
use usher_harness::{
    Gateway,
    client::{self, post_to},
    extproc::{Host, Picker},
    get, until,
    vllm::Vllm,
};

use crate::MODEL;

const PATHS: [&str; 4] = ["/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages"];
const REQUESTS: usize = 6;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Client {
    Whole,
    Streams,
    LeavesStream,
    LeavesWhole,
}

fn body(path: &str, client: Client) -> Value {
    let text = format!("{} {}", fastrand::u64(..), "Why are there two tides a day, and not one? ".repeat(20));
    let (input, limit) = match path {
        "/v1/completions" => (("prompt", json!(text)), "max_tokens"),
        "/v1/responses" => (("input", json!(text)), "max_output_tokens"),
        _ => (("messages", json!([{"role": "user", "content": text}])), "max_tokens"),
    };
    let tokens = if matches!(client, Client::Whole | Client::Streams) { 100 } else { 4000 };
    json!({"model": MODEL, input.0: input.1, limit: tokens, "stream": matches!(client, Client::Streams | Client::LeavesStream)})
}

async fn play(listen: SocketAddr, path: &str, client: Client, tenant: &str) {
    let request = post_to(path, &body(path, client), &[("x-usher-tenant", tenant), ("accept-encoding", "gzip")]);
    let patience = if matches!(client, Client::Whole | Client::Streams) { 600 } else { 3 };
    match tokio::time::timeout(Duration::from_secs(patience), client::send(listen, request)).await {
        Ok(reply) => assert!(reply.status == 200 && patience == 600, "{reply:?}"),
        Err(_) => assert_eq!(patience, 3),
    }
}

/// Its prompt and output tokens, once it is idle.
async fn counters(server: &Vllm) -> [f64; 2] {
    until("the engine to be idle", async || server.metric("vllm:num_requests_running").await == 0.0).await;
    [server.metric("vllm:prompt_tokens_total").await, server.metric("vllm:generation_tokens_total").await]
}

#[tokio::test]
#[ignore = "downloads vLLM, torch and a model: 3.5 GB on disk"]
async fn tenants_are_charged_what_vllm_counts_on_each_api_and_front_end() {
    let server = Vllm::with(&[], &[]).await;
    let flags = ["--trust-headers=tenant".to_owned(), format!("--endpoints={}", server.address)];
    let gateway = Gateway::builder().serve(&flags).start().await;
    let picker = Picker::start(flags.into_iter().chain(["--secure-serving=false".into()])).await;
    let proxy = Host::default().start(picker.grpc).await;

    let mut misses = Vec::new();
    for (front, listen, metrics) in
        [("filter", gateway.listen, gateway.metrics), ("ext_proc", proxy.listen, picker.metrics)]
    {
        for client in [Client::Whole, Client::Streams, Client::LeavesStream, Client::LeavesWhole] {
            for (number, path) in PATHS.into_iter().enumerate() {
                let (tenant, before) = (format!("{client:?}-{number}"), counters(&server).await);
                futures::future::join_all((0..REQUESTS).map(|_| play(listen, path, client, &tenant))).await;
                let label = format!("tenant=\"{tenant}\"");
                let ended = async || get(metrics, "/metrics").await.metric_of("usher_tenant_requests_total", &[&label]);
                until("all to be counted", async || ended().await == REQUESTS as f64).await;
                let (after, page) = (counters(&server).await, get(metrics, "/metrics").await);
                let ratios = [(0, "input"), (1, "output")].map(|(at, kind)| {
                    page.metric_of("usher_tenant_tokens_total", &[&label, kind]) / (after[at] - before[at])
                });
                let tolerance = match client {
                    Client::Whole | Client::Streams => 0.0,
                    Client::LeavesStream if number < 2 => 0.05,
                    Client::LeavesStream | Client::LeavesWhole => 0.25,
                };
                let line = format!("{front} {client:?} {path}: input and output are {ratios:.3?} of vLLM's");
                println!("{line}");
                misses.extend(ratios.iter().any(|ratio| (ratio - 1.0).abs() > tolerance).then_some(line));
            }
        }
    }
    assert_eq!(misses, [""; 0]);
}
