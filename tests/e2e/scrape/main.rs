//! What a running gateway makes of its model servers' pages.

#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic)]

mod access;
mod failures;
mod models;
mod values;

use std::{net::SocketAddr, path::Path};

use serde_json::Value;
use usher_harness::{Gateway, eventually};

/// A gateway that scrapes often, and that a busy machine cannot make take a value for stale. `flags` are split at blanks.
async fn gateway(endpoints: impl IntoIterator<Item = SocketAddr>, flags: &str) -> Gateway {
    let pace = (!flags.contains("--refresh-metrics-interval")).then_some("--refresh-metrics-interval=20ms");
    let builder = Gateway::builder().endpoints(endpoints).serve(["--metrics-staleness-threshold=1h"]);
    builder.serve(pace).serve(flags.split_whitespace()).start().await
}

/// Waits until an endpoint's row of `/debug/endpoints` passes `test`, and returns it.
async fn row(gateway: &Gateway, address: SocketAddr, what: &str, test: impl Fn(&Value) -> bool) -> Value {
    eventually(what, async || Some(gateway.endpoint(address).await).filter(&test)).await
}

async fn waiting(gateway: &Gateway, address: SocketAddr, count: u32) -> Value {
    row(gateway, address, &format!("{count} to be waiting"), |row| row["waiting"] == count).await
}

async fn failing(gateway: &Gateway, address: SocketAddr, cause: &str) -> Value {
    let has_cause = |row: &Value| row["metrics_error"].as_str().is_some_and(|error| error.contains(cause));
    row(gateway, address, &format!("a scrape to fail with {cause:?}"), has_cause).await
}

/// The sidecar's log lines that have `text` in them.
fn lines(gateway: &Gateway, text: &str) -> Vec<Value> {
    let log = gateway.sidecar.log();
    log.lines().filter(|line| line.contains(text)).map(|line| serde_json::from_str(line).unwrap()).collect()
}

/// Replaces a file in one step, as the kubelet does.
fn save(path: &Path, text: &str) {
    std::fs::write(path.with_extension("new"), text).unwrap();
    std::fs::rename(path.with_extension("new"), path).unwrap();
}
