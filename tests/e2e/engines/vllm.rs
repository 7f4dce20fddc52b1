//! Cache hits and adapters on two real vLLMs.

use std::collections::BTreeSet;

use futures::future::join_all;
use serde_json::{Value, json};
use usher_harness::{
    Gateway, chat, client, until,
    vllm::{ADAPTERS, BLOCK_TOKENS, Vllm},
};

use crate::converse;

fn unrelated_chat(adapter: &str, max_tokens: u32) -> Value {
    let mut body = chat([format!("Case {}.", fastrand::u64(..)), "Go on.".into()]);
    (body["model"], body["max_tokens"]) = (json!(adapter), json!(max_tokens));
    body
}

#[tokio::test]
#[ignore = "downloads vLLM, torch and a model: 3.5 GB on disk"]
async fn vllms_own_metrics_show_cache_hits_and_adapter_affinity() {
    let servers = join_all([Vllm::start(), Vllm::start()]).await;
    let gateway = Gateway::builder().endpoints(servers.iter().map(|server| server.address)).start().await;

    let turns = converse(&gateway, BLOCK_TOKENS);
    let cached: u32 = turns.iter().map(|turn| turn.cached_tokens).sum();
    let hits = async || join_all(servers.iter().map(|server| server.metric("vllm:prefix_cache_hits_total"))).await;
    until("vLLM to count the same hits", async || hits().await.iter().sum::<f64>() == f64::from(cached)).await;
    for (server, hits) in servers.iter().zip(hits().await) {
        let queries = server.metric("vllm:prefix_cache_queries_total").await;
        println!("{}: {hits} of {queries} prompt tokens were cached", server.address);
        assert!(hits > queries / 2.0);
    }

    // A long reply for each adapter keeps it in a slot.
    let mut streams = vec![];
    for adapter in ADAPTERS {
        gateway_sees_running(&gateway, streams.len()).await;
        streams.push(gateway.stream(&unrelated_chat(adapter, 8000)).await);
    }
    gateway_sees_running(&gateway, streams.len()).await;

    // These share no prefix, and three in four are for one adapter, so load alone would mix the two.
    let bodies = (0..24).map(|n| unrelated_chat(ADAPTERS[usize::from(n % 4 == 0)], 8));
    let replies = join_all(bodies.map(|body| client::send(gateway.listen, client::post(&body, &[])))).await;
    assert!(replies.iter().all(|reply| reply.status == 200), "{replies:?}");

    let seen = join_all(servers.iter().map(Vllm::adapters_seen)).await;
    println!("adapters that each server ever had: {seen:?}");
    assert_eq!(BTreeSet::from_iter(seen), ADAPTERS.map(|name| BTreeSet::from([name])).into());
    assert_eq!(gateway.failed_open().await, 0);
}

async fn gateway_sees_running(gateway: &Gateway, count: usize) {
    until("the sidecar to scrape the running requests", async || {
        let running: Option<u64> = gateway.endpoints().await.iter().map(|row| row["running"].as_u64()).sum();
        running == Some(count as u64)
    })
    .await;
}
