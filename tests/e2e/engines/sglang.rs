//! Real SGLang: its ranks on one node and on two, its KV events, and a prefill server with ranks.

use futures::future::join_all;
use serde_json::json;
use usher_harness::{Gateway, client, sglang::Sglang, until};

use crate::{
    MODEL,
    clients::{Turn, hold_conversations, pick_of},
    isolated,
    traffic::{self, Client},
};

const NEEDS: [&str; 3] = ["sglang", "model", "client"];
const EVENTS: &str =
    r#"--kv-events-config={"publisher":"zmq","endpoint":"tcp://*:5557","replay_endpoint":"tcp://*:5657"}"#;

async fn sees_ranks(gateway: &Gateway, server: &Sglang) {
    until("both ranks to be seen", async || gateway.endpoint(server.address).await["ranks"][1].is_object()).await;
}

/// Checks that each follow-up found the turn before it, and that both ranks had some.
async fn follow_ups_hit_on_both_ranks(gateway: &Gateway, apis: &[&str]) -> Vec<Turn> {
    let turns = hold_conversations(apis, &[gateway]);
    gateway.settled().await;
    let picks = gateway.picks().await;
    let mut ranks = [0; 2];
    for (before, turn) in turns.iter().zip(&turns[1..]).filter(|(_, turn)| turn.turn > 0) {
        assert!(turn.cached_tokens + 8 >= before.prompt_tokens, "{turn:?}: {}", pick_of(&picks, turn));
        ranks[pick_of(&picks, turn)["rank"].as_u64().unwrap() as usize] += 1;
    }
    println!("follow-ups by rank, all of which hit: {ranks:?}");
    assert!(!ranks.contains(&0));
    turns
}

#[tokio::test]
#[ignore = "downloads SGLang, torch and a model: 4 GB on disk"]
async fn follow_ups_hit_on_each_rank_and_counts_and_predictions_agree_with_the_engine() {
    if !isolated(&NEEDS) {
        return;
    }
    let server =
        Sglang::start(&["--dp-size=2", "--tool-call-parser=qwen", "--enable-response-store", EVENTS], &[]).await;
    let gateway = Gateway::builder().endpoints([server.address]).serve(["--trust-headers=tenant"]).start().await;
    sees_ranks(&gateway, &server).await;
    let kinds = [("input", "prompt"), ("cached", "cached"), ("output", "generation")];
    let counter = async |(_, own)| server.metric(&format!("sglang:{own}_tokens_total"), &[]).await;
    let before = join_all(kinds.map(counter)).await;
    let turns = follow_ups_hit_on_both_ranks(&gateway, &["chat", "tools", "plain_messages", "responses"]).await;
    for (kind, before) in kinds.into_iter().zip(before) {
        let billed = gateway.metric_of("usher_tenant_tokens_total", &["search", "reported", kind.0]).await;
        println!("{}: {billed} tokens billed, and {} counted by SGLang", kind.0, counter(kind).await - before);
        assert_eq!(billed, counter(kind).await - before);
    }
    let picks = gateway.picks().await;
    let predicted = |turn| pick_of(&picks, turn)["candidates"][0]["cached_tokens"].as_u64().unwrap() as u32;
    let missed: u32 = turns.iter().map(|turn| predicted(turn).abs_diff(turn.cached_tokens)).sum();
    let of_clients = f64::from(missed) / turns.iter().map(|turn| f64::from(turn.prompt_tokens)).sum::<f64>();

    let mut clients = Vec::from_iter((0..24).map(Client::new));
    traffic::error(&gateway, server.address, &mut clients, 6, 0).await;
    let evicting = traffic::error(&gateway, server.address, &mut clients, 20, 0).await;
    let bypassed = traffic::error(&gateway, server.address, &mut clients, 20, 12).await;
    let percent = [of_clients, evicting, bypassed].map(|error| 100.0 * error);
    println!("errors of {percent:.2?} percent: with the official clients, with full caches, and when bypassed");
    // SGLang evicts a whole turn at once, and no event comes before the traffic that causes it.
    assert!(percent[0] < 3.0 && percent[1] < 3.0 && percent[2] < 6.0);
}

#[tokio::test]
#[ignore = "downloads SGLang, torch and a model: 4 GB on disk"]
async fn the_rank_on_a_second_node_takes_its_share() {
    if !isolated(&NEEDS) {
        return;
    }
    let meeting = "--dist-init-addr=127.0.0.1:21000";
    let node = async |rank| Sglang::start(&["--tp=2", "--attn-dp-size=2", "--nnodes=2", rank, meeting], &[]).await;
    let (first, _second) = tokio::join!(node("--node-rank=0"), node("--node-rank=1"));
    let gateway = Gateway::builder().endpoints([first.address]).start().await;
    sees_ranks(&gateway, &first).await;
    follow_ups_hit_on_both_ranks(&gateway, &["chat", "plain_messages"]).await;
}

#[tokio::test]
#[ignore = "downloads SGLang, torch and a model: 4 GB on disk"]
async fn no_request_fails_with_prefill_ranks_and_a_port_of_the_servers_own() {
    if !isolated(&NEEDS) {
        return;
    }
    let prefiller = ["--disaggregation-mode=prefill", "--dp-size=2", "--disaggregation-bootstrap-port=7001"];
    let (prefiller, decoder) =
        tokio::join!(Sglang::start(&prefiller, &[]), Sglang::start(&["--disaggregation-mode=decode"], &[]));
    let flags = ["--disaggregation=sglang".into(), format!("--prefill-endpoints={}", prefiller.address)];
    let mut gateway = Gateway::builder().endpoints([decoder.address]).serve(flags).start().await;
    sees_ranks(&gateway, &prefiller).await;
    until("its port to be known", async || gateway.endpoint(prefiller.address).await["prefix_caching"] == true).await;
    let turns = hold_conversations(&["chat", "plain_messages"], &[&gateway]);
    assert!(turns.iter().all(|turn| turn.output_tokens == 16), "{turns:?}");

    for has_sidecar in [true, false] {
        let generate = async |serial: u32| {
            let text = format!("{has_sidecar} {serial} {}", "and so on ".repeat(100));
            let body = json!({"model": MODEL, "text": text, "sampling_params": {"max_new_tokens": 4}});
            let reply = gateway.send(client::post_to("/generate", &body, &[])).await;
            assert_eq!(reply.json()["meta_info"]["completion_tokens"], 4, "{reply:?}");
        };
        join_all((0..20).map(generate)).await;
        if has_sidecar {
            gateway.lose_sidecar().await;
        }
    }
    for rank in ["dp_rank=\"0\"", "dp_rank=\"1\""] {
        let tokens = prefiller.metric("sglang:realtime_tokens_total", &[rank, "prefill_compute"]).await;
        println!("{rank} computed {tokens} tokens");
        assert!(tokens > 1000.0);
    }
}
