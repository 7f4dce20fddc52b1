//! A conversation that would overflow a cache waits, and the gateway says why.

use std::time::{Duration, Instant};

use serde_json::Value;
use usher_harness::{Gateway, MockPod, chat, client, mock::SCRIPT_HEADER, until};

use crate::prose;

const DEFERRED: &str = "usher_deferred_requests_total";

/// Of 100,000 tokens, so that a mock's cache holds four agents and not five.
fn turn(agent: u32, number: usize) -> Value {
    chat([prose(agent, 400_000), prose("next", 1000 * number)])
}

/// Four agents begin. One miss takes far longer than any hit, however busy the machine is.
async fn show_that_a_miss_costs_time(gateway: &Gateway, pod: &MockPod) {
    let mut slowest_hit = Duration::ZERO;
    for agent in 1..=3 {
        gateway.post(&turn(agent, 0)).await.pod();
        gateway.settled().await;
        let sent = Instant::now();
        gateway.post(&turn(agent, 1)).await.pod();
        slowest_hit = slowest_hit.max(sent.elapsed());
    }
    let miss = gateway.send(client::post(&turn(4, 0), &[(SCRIPT_HEADER, "headers")]));
    let prefill = async {
        until("the miss to reach the pod", async || pod.received() == 7).await;
        tokio::time::sleep(slowest_hit * 10).await;
        pod.release();
    };
    tokio::join!(miss, prefill).0.pod();
    gateway.settled().await;
}

#[tokio::test]
async fn a_newcomer_to_a_full_cache_waits_with_its_reason_and_is_then_served() {
    let pods = MockPod::pool(1);
    let gateway = Gateway::over(&pods).await;
    until("the cache's size to be read", async || !gateway.endpoints().await[0]["engine"]["kv_tokens"].is_null()).await;
    show_that_a_miss_costs_time(&gateway, &pods[0]).await;

    // A conversation is live while a request of it runs, so no pause has to be learnt.
    let mut running = Vec::new();
    for (agent, number) in (2..10).flat_map(|number| (1..=4).map(move |agent| (agent, number))) {
        running.push(gateway.stream(&turn(agent, number)).await);
    }
    gateway.send(client::post(&turn(5, 0), &[("x-request-id", "newcomer")])).await.pod();

    until("the wait to be counted", async || gateway.metric(DEFERRED).await > 0.0).await;
    let picks = gateway.picks().await;
    let was_deferred =
        |pick: &&Value| pick["why"].as_str().unwrap().ends_with("a cache with room for its conversation");
    let deferred: Vec<_> = picks.iter().filter(was_deferred).map(|pick| &pick["request_id"]).collect();
    assert_eq!(deferred, ["newcomer"]);
    drop(running);
    gateway.settled().await;
    assert_eq!(gateway.metric(DEFERRED).await, 1.0);
}
