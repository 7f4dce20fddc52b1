//! The gateway in front of real model servers. These tests download gigabytes, so they run only when asked:
//! `cargo test --workspace --test engines -- --ignored --nocapture`

#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic)]

mod clients;
mod llama_cpp;
mod sglang;
mod traffic;
mod vllm;
mod vllm_apis;
mod vllm_caches;
mod vllm_counts;
mod vllm_faults;
mod vllm_pairs;
mod vllm_tenants;
mod vllm_times;

use std::process::Command;

use serde::Deserialize;
use usher_harness::{
    Gateway,
    engines::{MODEL, healthy, here, installed, output_of},
    isolation::isolate_test,
    tool,
};

/// See [`isolate_test`].
fn isolated(needs: &[&str]) -> bool {
    isolate_test(|| {
        needs.iter().for_each(|name| drop(installed(name)));
        tool("envoy");
    })
}

/// A line from `chat.py`.
#[derive(Debug, Deserialize)]
struct Turn {
    country: String,
    turn: u32,
    text: String,
    prompt_tokens: u32,
    cached_tokens: u32,
}

/// Holds four conversations at once with the official OpenAI client, and checks that every follow-up found the turn
/// before it in its server's cache, which holds whole blocks of `block_tokens`.
fn converse(gateway: &Gateway, block_tokens: u32) -> Vec<Turn> {
    let mut chat = Command::new(installed("client").join("bin/python"));
    chat.env_clear().arg(here().join("chat.py")).args([&format!("http://{}/v1", gateway.listen), MODEL]);
    let lines = output_of(&mut chat);
    print!("{lines}");

    let turns: Vec<Turn> = lines.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    assert_eq!(turns.len(), 12);
    for (before, turn) in turns.iter().zip(&turns[1..]).filter(|(_, turn)| turn.turn > 0) {
        assert!(turn.cached_tokens >= before.prompt_tokens / block_tokens * block_tokens, "{turn:?}");
    }
    turns
}
