//! Requests through real Envoy, the built module and the sidecar, to mock and simulated model servers.

#![allow(clippy::expect_used, clippy::panic, clippy::unwrap_used)]

mod accounting;
mod affinity;
mod apis;
mod caches;
mod commands;
mod conversations;
mod envoy_config;
mod fail_open;
mod failing_pods;
mod logs;
mod models;
mod requests;
mod servers;
mod several_models;
mod stored;
mod uploads;

use std::{collections::BTreeMap, net::SocketAddr};

use usher_harness::{Gateway, MockPod, until};

/// Text that shares no prefix with that of another seed.
fn prose(seed: impl std::fmt::Display, bytes: usize) -> String {
    format!("{seed} and so on. ").chars().cycle().take(bytes).collect()
}

fn received(pods: &[MockPod]) -> usize {
    pods.iter().map(MockPod::received).sum()
}

fn release(pods: &[MockPod]) {
    pods.iter().for_each(MockPod::release);
}

fn tally(pods: impl IntoIterator<Item = SocketAddr>) -> BTreeMap<SocketAddr, usize> {
    let mut counts = BTreeMap::new();
    pods.into_iter().for_each(|pod| *counts.entry(pod).or_default() += 1);
    counts
}

async fn in_flight_becomes(gateway: &Gateway, count: u64) {
    until(&format!("{count} requests in flight"), async || gateway.in_flight().await == count).await;
}

/// Whether the filter gave the request a list of destinations.
fn was_picked<B>(request: &http::Request<B>) -> bool {
    request.headers().contains_key(usher_wire::DESTINATION_HEADER)
}
