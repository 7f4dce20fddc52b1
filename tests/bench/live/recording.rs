//! Records a trace in front of real servers, and replays it in the simulator on the engine that the gateway has learnt.

use std::process::Command;

use futures::future::join_all;
use serde_json::Value;
use tempfile::TempDir;
use usher_harness::{Gateway, engines::output_of, usher};
use usher_sim::{Summary, Trace, Workload};

use crate::{play::play, scale::Scale, workloads::PODS};

/// The real tokens are the model's here, as the simulator will take them to be. The caches hold most live conversations.
const SCALE: Scale = Scale { tokens: 1, time: 0.25, kv_tokens: 40_000 };
const USERS: f64 = 20.0;
const TURNS_PER_USER: usize = 14;
const MAX_PROMPT_TOKENS: u32 = 12_000;
/// Responses and pauses are this many times shorter than `multi-turn`'s.
const BREVITY: u32 = 6;

pub async fn compare(seeds: &[u64]) {
    let servers = join_all((0..PODS).map(|_| SCALE.start_server())).await;
    println!(
        "| Seed | Requests | Hit ratio, live | Simulated | Mean TTFT, live | Simulated |\n|---|---|---|---|---|---|"
    );
    for &seed in seeds {
        let folder = TempDir::new().unwrap();
        let trace = folder.path().join("trace.jsonl");
        let gateway = Gateway::builder().endpoints(servers.iter().map(|server| server.address)).real_timeout();
        let gateway = gateway.serve([format!("--record-trace={}", trace.display())]).start().await;
        let live = Summary::of(&play(&workload(seed), SCALE, gateway.listen).await, &Default::default());
        let lines = || std::fs::read_to_string(&trace).unwrap().lines().count();
        usher_harness::until("the trace to be whole", async || lines() == live.requests - live.refused).await;

        let mut simulate: Command = usher();
        simulate.args(["simulate", "--load=1", "--policy=usher", "--json", "--trace"]).arg(&trace);
        let report: Value =
            serde_json::from_str(&output_of(simulate.arg(format!("--engine-from={}", gateway.debug)))).unwrap();
        let [hit_ratio, ttft] = ["hit_ratio", "ttft_mean_ms"].map(|name| report["results"][0][name].as_f64().unwrap());
        let live_ttft = live.ttft_mean_ms / SCALE.time;
        println!(
            "| {seed} | {} | {:.3} | {hit_ratio:.3} | {live_ttft:.0} ms | {ttft:.0} ms |",
            live.requests, live.hit_ratio
        );
        crate::empty_caches(&servers).await;
    }
}

fn workload(seed: u64) -> Workload {
    let mut workload = Workload::new(&Trace::MultiTurn, USERS, PODS, seed);
    for client in &mut workload.clients {
        client.turns.retain(|turn| turn.prompt.tokens() <= MAX_PROMPT_TOKENS);
        client.turns.truncate(TURNS_PER_USER);
        for turn in &mut client.turns {
            (turn.pause, turn.output_tokens) = (turn.pause / BREVITY, turn.output_tokens / BREVITY);
        }
    }
    workload
}
