//! What the picker predicts from a real engine's events, against what that engine then reported.
//!
//! The files are excerpts of recordings from the official wheel of vLLM 0.35.0, with a pause for its forward pass, the
//! tokenizer of SmolLM2-135M-Instruct, blocks of 16 tokens and a small cache. A line is a request, a reply or a
//! published batch in hex, in the order in which one client saw them. Each request has its name as its session id.
//! `numbered.jsonl` is for the subscriber's tests: a replay from 0 that starts at 14, and the first batch after a restart.

#![allow(clippy::unwrap_used, clippy::panic)]

mod replay;

use serde_json::{Value, json};
use usher_picker::cache::{CacheEvent, Session, Tier};

use self::replay::{Naming, events, replay};

/// A prompt of a few hundred tokens is a few blocks of text, and its template is none.
const TOLERANCE: u32 = 32;

#[track_caller]
fn predicts(recording: &str, requests: &[(&str, u32)]) {
    for naming in [Naming::Client, Naming::Tag] {
        let outcomes = replay(recording, naming);
        for &(name, cached) in requests {
            let (predicted, reported) = outcomes[name];
            assert_eq!(reported, Some(cached), "{name}");
            assert!(predicted.abs_diff(cached) <= TOLERANCE, "{name}, {naming:?}: {predicted} for {cached}");
        }
    }
}

const CONVERSATION: &str = include_str!("conversation.jsonl");

#[test]
fn a_prefill_in_chunks_is_bound_without_its_response() {
    // The follow-up finds 48 tokens more, which are the response.
    let (predicted, _) = replay(CONVERSATION, Naming::Tag)["turn-2"];
    assert!((304..=320).contains(&predicted), "{predicted}");
    predicts(CONVERSATION, &[("turn-1", 0), ("repeat", 400), ("branch", 64), ("full-report", 400)]);
}

#[test]
fn tails_are_evicted_first_although_a_full_report_has_repeated_them() {
    predicts(CONVERSATION, &[("after-eviction", 224)]);
}

#[test]
fn an_adapter_and_a_salt_have_caches_of_their_own() {
    predicts(CONVERSATION, &[("lora", 0), ("salt", 0), ("lora-salt", 0), ("two-prompts", 0)]);
}

#[test]
fn a_block_that_is_stored_twice_and_removed_once_is_still_there() {
    predicts(include_str!("duplicates.jsonl"), &[("same-again", 64), ("probe", 80)]);
}

#[test]
fn the_cpu_tier_gives_hits_until_it_evicts_their_heads() {
    predicts(include_str!("offload.jsonl"), &[("from-cpu", 112), ("after-reset", 0)]);
}

#[test]
fn a_chunk_is_named_by_its_last_block_and_survives_a_clear() {
    predicts(include_str!("offload-chunks.jsonl"), &[("after-reset", 64)]);
}

#[test]
fn a_hybrid_model_hits_only_where_its_window_is_whole() {
    predicts(include_str!("hybrid.jsonl"), &[("repeat", 320), ("branch", 0), ("after-eviction", 144)]);
}

#[test]
fn each_rank_has_its_own_cache_and_hashes_may_be_bytes() {
    predicts(include_str!("ranks.jsonl"), &[("rank-1-again", 192), ("rank-0", 0), ("after-eviction", 192)]);
}

/// The `recording`, in which the blocks that were stored under these session ids are then removed, and these requests
/// are sent again. Gives the tokens that are predicted for them.
fn after_removing(recording: &str, sessions: &[&str], requests: &[&str], naming: Naming) -> Vec<u32> {
    let mut lines: Vec<Value> = recording.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    let removal = |event| match event {
        CacheEvent::Stored(store) if sessions.iter().any(|name| store.session == Some(Session::of(name))) => {
            // The first block may be shared.
            Some(CacheEvent::Removed {
                hashes: store.hashes[store.hashes.len() / 2..].into(),
                tier: Tier::Gpu,
                group: 0,
            })
        }
        _ => None,
    };
    let batch = usher_kv_events::encode(&Vec::from_iter(lines.iter().flat_map(events).filter_map(removal)), 0);
    lines.push(json!({"rank": 0, "batch": Vec::from_iter(batch.iter().map(|byte| format!("{byte:02x}"))).concat()}));
    let again = |&name: &&str| {
        let mut request = lines.iter().find(|line| line["request"] == name).unwrap().clone();
        request["request"] = "again".into();
        let recording = Vec::from_iter(lines.iter().chain([&request]).map(Value::to_string)).join("\n");
        replay(&recording, naming)["again"].0
    };
    requests.iter().map(again).collect()
}

#[test]
fn each_of_sixteen_requests_at_once_is_bound_to_its_own_blocks() {
    let (recording, names) = (include_str!("concurrent.jsonl"), Vec::from_iter((0..16).map(|n| format!("c0x{n}-0"))));
    let names = Vec::from_iter(names.iter().map(String::as_str));
    for naming in [Naming::Client, Naming::Tag] {
        let [whole, half] = [&[], &names[..8]].map(|removed| after_removing(recording, removed, &names, naming));
        let shrank = Vec::from_iter(whole.iter().zip(half).map(|(&whole, half)| half + 16 < whole));
        assert_eq!(shrank, [[true; 8], [false; 8]].concat(), "{naming:?}");
    }
}

#[test]
fn a_session_id_in_the_body_beats_the_header() {
    let recording = &CONVERSATION[..CONVERSATION.find(r#"{"reply":"header-loses""#).unwrap()];
    let recording = format!(r#"{recording}{{"reply":"header-loses","status":200}}"#);
    let [whole, half] =
        [&[][..], &["from-body"]].map(|removed| after_removing(&recording, removed, &["header-loses"], Naming::Client));
    assert!(half < whole, "{half:?} of {whole:?}");
}
