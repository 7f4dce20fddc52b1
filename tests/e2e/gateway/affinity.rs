//! Conversations return to the pod that has their cache, and load is shared all the same.

use futures::future::join_all;
use serde_json::{Value, json};
use usher_harness::{Gateway, MockPod, chat, client::Stream};

use crate::{prose, tally};

/// Starts the chats together, so that they spread over the pool, and then continues each alone.
async fn each_next_turn_returns(gateway: &Gateway, chats: Vec<Value>) {
    let streams = join_all(chats.iter().map(|body| gateway.stream(body))).await;
    let homes: Vec<_> = streams.iter().map(Stream::pod).collect();
    assert!(tally(homes.clone()).len() > 1, "on one pod they would prove nothing");
    drop(streams);
    for (mut body, home) in chats.into_iter().zip(homes) {
        gateway.settled().await;
        let more = [json!({"role": "assistant", "content": "Hello"}), json!({"role": "user", "content": "Go on."})];
        body["messages"].as_array_mut().unwrap().extend(more);
        assert_eq!(gateway.stream(&body).await.pod(), home, "{}", gateway.picks().await[0]);
    }
}

#[tokio::test]
async fn chats_that_differ_only_in_text_tools_or_an_image_keep_their_own_pods() {
    let pods = MockPod::pool(4);
    let gateway = Gateway::over(&pods).await;
    let in_text = |n| chat([prose("text", 800), format!("A short question, number {n}.")]);
    let in_tools = |n| {
        let mut body = chat([prose("tools", 800), "Hello".into()]);
        body["tools"] = json!([{"type": "function", "function": {"name": format!("tool_{n}")}}]);
        body
    };
    let in_image = |n| {
        let mut body = chat([prose("image", 800), String::new()]);
        let url = format!("data:image/png;base64,{}{n}", "A".repeat(50_000));
        body["messages"][1]["content"] = json!([{"type": "image_url", "image_url": {"url": url}}]);
        body
    };
    each_next_turn_returns(&gateway, (0..20).map(in_text).collect()).await;
    each_next_turn_returns(&gateway, (0..20).map(in_tools).collect()).await;
    each_next_turn_returns(&gateway, (0..20).map(in_image).collect()).await;
}

#[tokio::test]
async fn chats_that_differ_only_after_20000_tokens_keep_their_own_pods() {
    let pods = MockPod::pool(4);
    let gateway = Gateway::over(&pods).await;
    let chats = (0..40).map(|n| chat([prose("shared", 90_000), prose(n, 4000)]));
    each_next_turn_returns(&gateway, chats.collect()).await;
}

async fn shares_when_held_at_once(bodies: Vec<Value>) -> Vec<usize> {
    let pods = MockPod::pool(4);
    let gateway = Gateway::over(&pods).await;
    let _streams = join_all(bodies.iter().map(|body| gateway.stream(body))).await;
    pods.iter().map(MockPod::received).collect()
}

#[tokio::test]
async fn frozen_metrics_cause_no_herding() {
    let shares = shares_when_held_at_once((0..100).map(|n| chat([prose(n, 600)])).collect()).await;
    assert!(shares.iter().all(|share| (20..=30).contains(share)), "{shares:?}");
}

#[tokio::test]
async fn all_pods_share_a_hot_prefix() {
    let bodies = (0..200).map(|n| chat([prose("hot", 24_000), prose(n, 200)]));
    let shares = shares_when_held_at_once(bodies.collect()).await;
    assert!(shares.iter().all(|share| (20..=100).contains(share)), "{shares:?}");
}

#[tokio::test]
async fn a_chat_keeps_its_cache_when_it_grows_large_enough_to_be_hashed_in_the_filter() {
    let pods = MockPod::pool(4);
    let gateway = Gateway::over(&pods).await;
    gateway.hear_heartbeats(1).await;
    let opening = prose("Übung\n\"quoted\"", 40_000);
    gateway.post(&chat([opening.clone()])).await;
    gateway.settled().await;
    let sent = async || gateway.envoy_stat("cluster.usher_sidecar.upstream_cx_tx_bytes_total").await;
    let before = sent().await;
    gateway.post(&chat([opening, prose("more", 1 << 20)])).await;
    assert!(sent().await - before < 100_000);

    gateway.settled().await;
    let picks = gateway.picks().await;
    assert_eq!(picks[0]["endpoint"], picks[1]["endpoint"]);
    assert!(picks[0]["predicted_cached_tokens"].as_u64().unwrap() > 9_000, "{}", picks[0]);
}
