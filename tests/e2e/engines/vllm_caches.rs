//! What usher predicts of real vLLM's caches, with its KV events and without, and whether follow-ups find their rank.

use futures::future::join_all;
use http::Method;
use serde_json::json;
use usher_harness::{Gateway, chat, client, until, vllm::Vllm};

use crate::{
    MODEL, isolated,
    traffic::{Client, cached, error, words},
};

/// Port 0 binds a free port on the server's own address alone.
const EVENTS: &str =
    r#"--kv-events-config={"enable_kv_cache_events":true,"endpoint":"tcp://*:0","replay_endpoint":"tcp://*:0"}"#;
const CLIENTS: u64 = 12;

#[tokio::test]
#[ignore = "downloads vLLM, torch and a model: 3.5 GB on disk"]
async fn events_predict_the_cached_tokens_when_warm_when_bypassed_and_after_a_cold_start() {
    let (server, mut errors) = (Vllm::with(&[EVENTS], &[]).await, Vec::new());
    for (has_events, seeds) in [(true, 0..CLIENTS), (false, 100..100 + CLIENTS)] {
        let builder = Gateway::builder().endpoints([server.address]).serve((!has_events).then_some("--no-kv-events"));
        let (mut gateway, mut clients) = (builder.start().await, Vec::from_iter(seeds.map(Client::new)));
        error(&gateway, server.address, &mut clients, 8, 0).await;
        let warm = error(&gateway, server.address, &mut clients, 25, 0).await;
        gateway.restart_sidecar().await;
        gateway.ready().await;
        until("the replay", async || gateway.metric("usher_endpoint_cache_known").await == f64::from(has_events)).await;
        let cold = error(&gateway, server.address, &mut clients, 4, 0).await;
        let bypassed = error(&gateway, server.address, &mut clients, 25, CLIENTS as usize / 2).await;
        let percent = [warm, bypassed, cold].map(|error| 100.0 * error);
        println!(
            "events {has_events}: errors of {percent:.2?} percent when warm, when bypassed and after a cold start"
        );
        errors.push(percent);
    }
    assert!(errors[0].iter().all(|&percent| percent < 2.0));
}

#[tokio::test]
#[ignore = "downloads vLLM, torch and a model: 3.5 GB on disk"]
async fn follow_ups_find_their_rank() {
    // With several ranks vLLM opens a port on every interface.
    if !isolated(&["vllm", "model"]) {
        return;
    }
    let server = Vllm::with(&["--data-parallel-size=2", "--api-server-count=1"], &[]).await;
    let gateway = Gateway::builder().endpoints([server.address]).start().await;
    until("the ranks to be seen", async || gateway.endpoints().await[0]["ranks"][1].is_object()).await;
    let mut shares = Vec::new();
    for (address, seeds) in [(gateway.listen, 0..6), (server.address, 100..106)] {
        let converse = async |seed| {
            let (mut client, mut hits) = (Client::new(seed), Vec::new());
            for _ in 0..20 {
                let (_, usage, follows) = client.ask(address).await;
                // More than the system prompt, which every rank has.
                hits.extend(follows.then(|| cached(&usage) > 700));
            }
            hits
        };
        let hits = join_all(seeds.map(converse)).await.concat();
        shares.push(hits.iter().filter(|&&hit| hit).count() as f64 / hits.len() as f64);
    }
    println!("follow-ups that hit, through usher and directly: {shares:.3?}");
    assert!(shares[0] >= 0.95);
}

#[tokio::test]
#[ignore = "downloads vLLM, torch and a model: 3.5 GB on disk"]
async fn an_eviction_by_other_traffic_is_seen_also_after_the_sidecar_restarts() {
    let server = Vllm::with(&[EVENTS, "--num-gpu-blocks-override=1024"], &[]).await;
    let mut gateway = Gateway::builder().endpoints([server.address]).start().await;
    let mut rng = fastrand::Rng::with_seed(1);
    let mut prompts = |count| {
        let prompt =
            |_| json!({"model": MODEL, "max_tokens": 1, "messages": chat([words(&mut rng, 1000)])["messages"]});
        Vec::from_iter((0..count).map(prompt))
    };
    for restarts in [false, true] {
        let ours = prompts(4);
        until("its events", async || {
            gateway.endpoints().await[0]["cache"]["reason"] != "no KV events are read from it"
        })
        .await;
        join_all(ours.iter().map(|body| gateway.post(body))).await;
        if restarts {
            gateway.restart_sidecar().await;
            gateway.ready().await;
        }
        let expected = async |body: &serde_json::Value| {
            let request = client::request(Method::POST, "/debug/explain", &[], client::full(body.to_string()));
            client::send(gateway.debug, request).await.json()["candidates"][0]["cached_tokens"].as_u64().unwrap()
        };
        let all_are = async |test: fn(&u64) -> bool| join_all(ours.iter().map(expected)).await.iter().all(test);
        until("them to be known", async || all_are(|&tokens| tokens > 900).await).await;
        // They are cached whole, so the engine stores nothing for them.
        join_all(ours.iter().map(|body| gateway.post(body))).await;
        join_all(prompts(24).iter().map(|body| client::send(server.address, client::post(body, &[])))).await;
        until("the eviction to be seen", async || all_are(|&tokens| tokens < 100).await).await;
    }
}
