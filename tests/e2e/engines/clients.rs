//! Conversations through the official `openai` and `anthropic` clients.

use std::process::Command;

use serde::Deserialize;
use serde_json::Value;
use usher_harness::Gateway;

use crate::{MODEL, here, installed, output_of};

/// A line from `apis.py`.
#[derive(Debug, Deserialize)]
pub struct Turn {
    pub api: String,
    pub turn: u32,
    pub request_id: String,
    pub ttft_ms: f64,
    pub prompt_tokens: u32,
    pub cached_tokens: u32,
    pub output_tokens: u32,
}

/// Three of four turns on each API.
pub fn hold_conversations(apis: &[&str], gateways: &[&Gateway]) -> Vec<Turn> {
    let mut clients = Command::new(installed("client").join("bin/python"));
    clients.env_clear().arg(here().join("apis.py")).args([MODEL, &apis.join(",")]);
    let lines = output_of(clients.args(gateways.iter().map(|gateway| format!("http://{}", gateway.listen))));
    let turns: Vec<Turn> = lines.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    assert_eq!(turns.len(), 12 * apis.len());
    turns
}

pub fn pick_of<'a>(picks: &'a [Value], turn: &Turn) -> &'a Value {
    picks.iter().find(|pick| pick["request_id"] == turn.request_id).unwrap()
}
