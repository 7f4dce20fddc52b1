//! What an operator can see: metrics, the debug listener, its page, `usher status`, `usher doctor` and the access log.

#![allow(clippy::expect_used, clippy::panic, clippy::unwrap_used)]

mod compat;
mod doctor;
mod incidents;
mod limits;
mod metrics;
mod monitoring;
mod page;
mod picks;
mod routes;
mod status;
mod tracing;

use std::{io::Write as _, net::SocketAddr};

use http::Method;
use serde_json::{Value, json};
use tempfile::NamedTempFile;
use tokio::task::JoinSet;
use usher_harness::{
    Gateway, MockPod, Reply, chat, client, eventually, gateway::Builder, get, mock::SCRIPT_HEADER, until,
};

/// Gauges that follow the pool at once, and pages that a busy machine does not make stale.
fn prompt_gateway() -> Builder {
    Gateway::builder().serve(["--refresh-prometheus-metrics-interval=20ms", "--metrics-staleness-threshold=10m"])
}

/// A chat whose prompt shares nothing with that of another topic.
fn essay(topic: &str) -> Value {
    chat([format!("{topic} and so on. ").repeat(600)])
}

fn for_model(model: &str) -> Value {
    json!({"model": model, "messages": [{"role": "user", "content": "Hello"}]})
}

fn file(text: &str) -> NamedTempFile {
    let mut file = NamedTempFile::new().unwrap();
    file.write_all(text.as_bytes()).unwrap();
    file
}

/// Replaces a file of endpoints in one step.
fn list(file: &NamedTempFile, addresses: &[SocketAddr]) {
    let text: String = addresses.iter().map(|address| format!("{address}\n")).collect();
    self::file(&text).persist(file.path()).unwrap();
}

/// A gateway that holds requests in its queue until the file names a pod.
async fn empty_gateway(builder: Builder) -> (Gateway, NamedTempFile) {
    let endpoints = file("");
    let builder = builder.serve(["--empty-pool-wait=10m", "--endpoints-file"]).serve([endpoints.path()]);
    (builder.start().await, endpoints)
}

/// A gateway whose one pod is kept full by others, so that it is given one request at a time.
async fn saturated() -> (Vec<MockPod>, Gateway) {
    let pods = MockPod::pool(1);
    pods[0].state().is_overloaded = true;
    let gateway = prompt_gateway().pods(&pods).serve(["--queue-max-wait=1h"]).start().await;
    until("the queue to be seen to last", async || pods[0].state().scrapes > 3).await;
    (pods, gateway)
}

/// A request that stays open until its pod releases it, or this is dropped.
fn held(gateway: &Gateway, request_id: &str) -> JoinSet<bool> {
    let request = client::post(&essay(request_id), &[("x-request-id", request_id), (SCRIPT_HEADER, "headers")]);
    let address = gateway.listen;
    JoinSet::from_iter([async move { client::try_send(address, request).await.is_ok() }])
}

async fn post_as(gateway: &Gateway, request_id: &str, body: &Value) -> Reply {
    gateway.send(client::post(body, &[("x-request-id", request_id)])).await
}

/// A whole streamed reply, in two pieces.
async fn stream_through(gateway: &Gateway, pods: &[MockPod], body: &Value) {
    let stream = gateway.stream(body).await;
    pods.iter().for_each(MockPod::release);
    stream.finish().await.unwrap();
}

async fn debug(gateway: &Gateway, method: Method, path: &str, headers: &[(&str, &str)], body: &str) -> Reply {
    client::send(gateway.debug, client::request(method, path, headers, client::full(body.to_owned()))).await
}

async fn picks(gateway: &Gateway, query: &str) -> Vec<Value> {
    get(gateway.debug, &format!("/debug/picks?{query}")).await.json()["picks"].as_array().unwrap().clone()
}

/// Waits for the request to be in this state.
async fn pick(gateway: &Gateway, request_id: &str, state: &str) -> Value {
    eventually(&format!("{request_id} to be {state}"), async || {
        picks(gateway, &format!("request_id={request_id}")).await.into_iter().find(|pick| pick["state"] == state)
    })
    .await
}

/// The first page of metrics that has this line.
async fn metrics_with(gateway: &Gateway, line: &str) -> Reply {
    eventually(line, async || Some(get(gateway.metrics, "/metrics").await).filter(|page| has(page, line))).await
}

fn has(page: &Reply, line: &str) -> bool {
    page.text().lines().any(|written| written == line)
}

#[track_caller]
fn assert_lines(page: &Reply, lines: &str) {
    for line in lines.lines().map(str::trim) {
        assert!(has(page, line), "no {line} in\n{}", page.text());
    }
}
