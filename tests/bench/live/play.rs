//! Sends a workload to a router, as text, and times the responses.

use std::{
    collections::BTreeMap,
    fs,
    net::SocketAddr,
    sync::LazyLock,
    time::{Duration, Instant, UNIX_EPOCH},
};

use fastrand::Rng;
use futures::future::join_all;
use serde_json::{Value, json};
use usher_harness::{
    client,
    engines::{MODEL, installed},
};
use usher_sim::{Client, Fate, Response, Sample, Turn, Workload};

use crate::scale::Scale;

/// Short words, each of which is one of the model's tokens.
static WORDS: LazyLock<Vec<String>> = LazyLock::new(|| {
    let vocabulary = fs::read(installed("model").join("vocab.json")).unwrap();
    let vocabulary: BTreeMap<String, u32> = serde_json::from_slice(&vocabulary).unwrap();
    let words = vocabulary.keys().filter_map(|token| token.strip_prefix('Ġ'));
    let is_short = |word: &&str| (2..=4).contains(&word.len()) && word.bytes().all(|byte| byte.is_ascii_lowercase());
    words.filter(is_short).map(|word| format!(" {word}")).collect()
});

/// The samples are in the model's tokens and time. A request that fails counts as refused.
pub async fn play(workload: &Workload, scale: Scale, router: SocketAddr) -> Vec<Sample> {
    play_and_log(workload, scale, router, &drop).await
}

/// Gives `log` a record of each request that is served, as a gateway would write it.
pub async fn play_and_log(workload: &Workload, scale: Scale, router: SocketAddr, log: &dyn Fn(Value)) -> Vec<Sample> {
    LazyLock::force(&WORDS);
    let start = Instant::now();
    let user = async |Client { turns, .. }: &Client| {
        let mut samples = vec![];
        for turn in turns {
            tokio::time::sleep(scale.real_time(turn.pause)).await;
            let (arrived, response) = (start.elapsed().mul_f64(scale.time), send(turn, scale, router, log).await);
            let is_news = |error: &&client::Error| !error.to_string().starts_with("429");
            response.as_ref().err().filter(is_news).into_iter().for_each(|error| eprintln!("  {error}"));
            let fate = response.map_or(Fate::Refused, Fate::Served);
            let (prompt_tokens, output_tokens) = (turn.prompt.tokens(), turn.output_tokens);
            samples.push(Sample {
                arrived,
                prompt_tokens,
                output_tokens,
                priority: 0,
                tenant: 0,
                fate,
                was_refused: false,
            });
        }
        samples
    };
    join_all(workload.clients.iter().map(user)).await.concat()
}

/// The words of each block are drawn from its hash.
fn text(turn: &Turn, scale: Scale) -> String {
    let mut text = String::new();
    for (hash, tokens) in turn.prompt.blocks() {
        let mut rng = Rng::with_seed(hash);
        (0..scale.real_tokens(tokens)).for_each(|_| text += &WORDS[rng.usize(..WORDS.len())]);
    }
    text
}

async fn send(turn: &Turn, scale: Scale, router: SocketAddr, log: &dyn Fn(Value)) -> Result<Response, client::Error> {
    let output_tokens = scale.real_tokens(turn.output_tokens);
    let body = json!({
        "model": MODEL,
        "messages": [{"role": "user", "content": text(turn, scale)}],
        "max_tokens": output_tokens,
        "stream": true,
        "stream_options": {"include_usage": true},
    });
    let (request, sent, time) = (client::post(&body, &[]), Instant::now(), UNIX_EPOCH.elapsed()?.as_secs_f64());
    let mut stream = client::open(router, request).await?;
    // The engines send nothing before they have the first token.
    stream.chunk().await?;
    let first_token = sent.elapsed();
    let (status, text) = stream.finish().await.map(|reply| (reply.status, reply.text()))?;
    let end = sent.elapsed();

    let last_event = text.lines().rev().find_map(|line| line.strip_prefix("data: ").filter(|data| *data != "[DONE]"));
    let usage = serde_json::from_str::<Value>(last_event.ok_or_else(|| format!("{status}: {text}"))?)?["usage"].take();
    let prompt_tokens = usage["prompt_tokens"].as_f64().ok_or("the response has no usage")?;
    if usage["completion_tokens"] != output_tokens {
        return Err("the response is not whole".into());
    }
    let hit = usage["prompt_tokens_details"]["cached_tokens"].as_f64().unwrap_or(0.0) / prompt_tokens;
    log(json!({"time": time, "request": body, "response": {"usage": usage}}));
    let [first_token, end] = [first_token, end].map(|time: Duration| time.mul_f64(scale.time));
    Ok(Response { first_token, end, cached_tokens: (hit * f64::from(turn.prompt.tokens())) as u32 })
}
