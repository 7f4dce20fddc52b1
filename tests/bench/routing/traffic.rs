//! The simulator's `multi-turn` workload, sent over HTTP.

use std::{net::SocketAddr, sync::LazyLock, time::Instant};

use fastrand::Rng;
use http::Method;
use serde_json::Value;
use tokio::task::JoinSet;
use usher_harness::client;
use usher_sim::{Fate, Response, Sample, Trace, Turn, Workload};

use crate::contender::PODS;

const USERS: f64 = 48.0;
const TURNS_PER_USER: usize = 24;
/// Replies and pauses are this many times shorter, so that a run takes about a minute and little CPU.
const BREVITY: u32 = 5;

const WORD_BYTES: usize = 4;
const CORPUS_WORDS: usize = 1 << 20;

/// Random words, each of which is one token to `sim-server`.
static CORPUS: LazyLock<String> = LazyLock::new(|| {
    let mut rng = Rng::with_seed(0);
    (0..CORPUS_WORDS * WORD_BYTES).map(|at| if at % WORD_BYTES == 0 { ' ' } else { rng.lowercase() }).collect()
});

pub fn workload(seed: u64) -> Workload {
    let mut workload = Workload::new(&Trace::MultiTurn, USERS, PODS, seed);
    for client in &mut workload.clients {
        client.turns.truncate(TURNS_PER_USER);
        for turn in &mut client.turns {
            turn.pause /= BREVITY;
            turn.output_tokens /= BREVITY;
        }
    }
    workload
}

/// Sends each turn to one of `entrances`, at random. A request that fails counts as refused.
pub async fn play(workload: &Workload, entrances: &[SocketAddr], seed: u64) -> Vec<Sample> {
    LazyLock::force(&CORPUS);
    let (mut rng, start, mut users) = (Rng::with_seed(seed), Instant::now(), JoinSet::new());
    for client in &workload.clients {
        let turns: Vec<_> = client.turns.iter().map(|turn| (turn.clone(), *rng.choice(entrances).unwrap())).collect();
        users.spawn(async move {
            let mut samples = vec![];
            for (turn, entrance) in turns {
                tokio::time::sleep(turn.pause).await;
                let (arrived, reply) = (start.elapsed(), send(&turn, entrance).await);
                let fate =
                    reply.inspect_err(|error| eprintln!("{entrance}: {error}")).map_or(Fate::Refused, Fate::Served);
                let (prompt_tokens, output_tokens) = (turn.prompt.tokens(), turn.output_tokens);
                samples.push(Sample {
                    arrived,
                    prompt_tokens,
                    output_tokens,
                    priority: 0,
                    tenant: 0,
                    was_refused: false,
                    fate,
                });
            }
            samples
        });
    }
    users.join_all().await.concat()
}

/// Each block of the prompt is the stretch of the corpus that its hash points at.
fn body(turn: &Turn) -> String {
    let blocks = turn.prompt.blocks().map(|(hash, tokens)| {
        let first_word = hash as usize % (CORPUS_WORDS - tokens as usize);
        &CORPUS[first_word * WORD_BYTES..][..tokens as usize * WORD_BYTES]
    });
    let messages = format!(r#"[{{"role":"user","content":"{}"}}]"#, blocks.collect::<String>());
    let options = r#""stream":true,"stream_options":{"include_usage":true}"#;
    format!(r#"{{"model":"sim","messages":{messages},"max_tokens":{},{options}}}"#, turn.output_tokens)
}

async fn send(turn: &Turn, entrance: SocketAddr) -> Result<Response, client::Error> {
    let headers = [("content-type", "application/json")];
    let request = client::request(Method::POST, client::CHAT, &headers, client::full(body(turn)));
    let sent = Instant::now();
    let mut stream = client::open(entrance, request).await?;
    stream.chunk().await?;
    let first_token = sent.elapsed();
    let text = stream.finish().await?.text();
    let end = sent.elapsed();

    let last_event = text.lines().rev().find_map(|line| line.strip_prefix("data: ").filter(|data| *data != "[DONE]"));
    let usage = serde_json::from_str::<Value>(last_event.ok_or(&*text)?)?["usage"].take();
    let cached_tokens = usage["prompt_tokens_details"]["cached_tokens"].as_u64().ok_or("the reply has no usage")?;
    assert_eq!(usage["completion_tokens"], turn.output_tokens);
    Ok(Response { first_token, end, cached_tokens: cached_tokens as u32 })
}
