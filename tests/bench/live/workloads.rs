//! Chat and agent traffic for three pods, in the model's tokens and time.

use std::{fs, path::Path, time::Duration};

use fastrand::Rng;
use usher_sim::{Client, Trace, Turn, Workload};

pub const PODS: usize = 3;
/// The simulator's figures are for eight pods, and each pod here gets the same load as there.
const SHARE: f64 = PODS as f64 / 8.0;
const CHAT_TIME: Duration = Duration::from_secs(360);
const TURNS_PER_AGENT: usize = 30;
const AGENT_RAMP: Duration = Duration::from_secs(60);

pub const NAMES: [&str; 4] = ["chat-light", "chat-busy", "agents-light", "agents-busy"];

pub fn named(name: &str, traces: &Path, seed: u64) -> Workload {
    match name {
        "chat-light" => chat(traces, 1.6, CHAT_TIME, seed),
        "chat-busy" => chat(traces, 2.6, CHAT_TIME, seed),
        "agents-light" => agents(traces, 24.0, seed),
        "agents-busy" => agents(traces, 40.0, seed),
        _ => panic!("there is no workload {name:?}; the workloads are {NAMES:?}"),
    }
}

/// Some of the conversations, during a stretch of the trace. Fewer conversations keep their pauses, where a slower
/// trace would not.
pub fn chat(traces: &Path, load: f64, time: Duration, seed: u64) -> Workload {
    let mut rng = Rng::with_seed(seed);
    let Trace::Arrivals(turns) = open(traces, "mooncake_conversation_trace.jsonl") else {
        panic!("the chat trace has no times")
    };
    let (length, salt) = (time.mul_f64(load), rng.u64(..));
    let start = turns[turns.len() - 1].pause.saturating_sub(length).mul_f64(rng.f64());
    // Every prompt has the same first block.
    let is_kept = |turn: &&Turn| {
        turn.prompt.blocks().take(2).last().is_some_and(|(hash, _)| Rng::with_seed(hash ^ salt).f64() < SHARE)
    };
    let kept = turns.iter().filter(|turn| (start..start + length).contains(&turn.pause)).filter(is_kept);
    Workload::arrivals(kept.map(|turn| Turn { pause: (turn.pause - start).div_f64(load), ..turn.clone() }))
}

/// Each agent is joined at some point of its day, so that a short run has contexts of the usual size.
fn agents(traces: &Path, users: f64, seed: u64) -> Workload {
    let mut rng = Rng::with_seed(seed);
    let mut workload = Workload::new(&open(traces, "agents"), users * SHARE, PODS, rng.u64(..));
    for Client { turns, .. } in &mut workload.clients {
        turns.drain(..rng.usize(..=turns.len() - TURNS_PER_AGENT));
        turns.truncate(TURNS_PER_AGENT);
        turns[0].pause = AGENT_RAMP.mul_f64(rng.f64());
    }
    workload
}

fn open(traces: &Path, name: &str) -> Trace {
    Trace::open(&traces.join(name), &Default::default(), |path| fs::File::open(path)).unwrap().0
}
