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
    let open = |file| {
        Trace::open(&traces.join(file), &Default::default(), |path| fs::read_to_string(path))
            .map(|(trace, _)| trace)
            .unwrap()
    };
    let rng = Rng::with_seed(seed);
    match name {
        "chat-light" => chat(&open("mooncake_conversation_trace.jsonl"), 1.6, rng),
        "chat-busy" => chat(&open("mooncake_conversation_trace.jsonl"), 2.6, rng),
        "agents-light" => agents(&open("agents"), 24.0, rng),
        "agents-busy" => agents(&open("agents"), 40.0, rng),
        _ => panic!("there is no workload {name:?}; the workloads are {NAMES:?}"),
    }
}

/// Some of the conversations, during a stretch of the trace. Fewer conversations keep their pauses, where a slower
/// trace would not.
fn chat(trace: &Trace, load: f64, mut rng: Rng) -> Workload {
    let Trace::Arrivals(turns) = trace else { panic!("the chat trace has no times") };
    let (length, salt) = (CHAT_TIME.mul_f64(load), rng.u64(..));
    let start = turns[turns.len() - 1].pause.saturating_sub(length).mul_f64(rng.f64());
    // Every prompt has the same first block.
    let is_kept = |turn: &&Turn| {
        turn.prompt.blocks().take(2).last().is_some_and(|(hash, _)| Rng::with_seed(hash ^ salt).f64() < SHARE)
    };
    let kept = turns.iter().filter(|turn| (start..start + length).contains(&turn.pause)).filter(is_kept);
    Workload::arrivals(kept.map(|turn| Turn { pause: (turn.pause - start).div_f64(load), ..turn.clone() }))
}

/// Each agent is joined at some point of its day, so that a short run has contexts of the usual size.
fn agents(trace: &Trace, users: f64, mut rng: Rng) -> Workload {
    let mut workload = Workload::new(trace, users * SHARE, PODS, rng.u64(..));
    for Client { turns, .. } in &mut workload.clients {
        turns.drain(..rng.usize(..=turns.len() - TURNS_PER_AGENT));
        turns.truncate(TURNS_PER_AGENT);
        turns[0].pause = AGENT_RAMP.mul_f64(rng.f64());
    }
    workload
}
