//! The requests that make up a profile.

use std::time::Duration;

use anyhow::{Context as _, ensure};
use futures::future::try_join_all;
use usher_sim::engine::{DecodeTimes, PrefillTimes, ProfileFile};

use super::server::Server;
use crate::{cli::simulate::notes::say, observe::telemetry::milliseconds};

const NEW_TOKENS: [u32; 7] = [16, 128, 512, 1024, 2048, 4096, 8192];
const CACHED_TOKENS: [u32; 4] = [0, 8192, 32_768, 131_072];
const REQUESTS: [u32; 7] = [1, 4, 16, 32, 64, 128, 256];
const CONTEXT_TOKENS: [u32; 5] = [128, 1024, 8192, 32_768, 131_072];
/// A prefill's time is the median of so many.
const PREFILL_REPEATS: usize = 3;
/// Enough steps that those in which a batch forms and dissolves hardly count.
const DECODED_TOKENS: u32 = 128;
/// A batch is timed only if it takes no more than this share of the cache.
const MAX_CACHE_SHARE: f64 = 0.9;

/// A cell is left empty if it does not fit in the server's cache, context or slots.
pub async fn measure(server: &Server, kv_tokens: u64, max_context: u32) -> anyhow::Result<ProfileFile> {
    let fits = |tokens: u32| f64::from(tokens) <= kv_tokens as f64 * MAX_CACHE_SHARE;
    let wanted = |all: &[u32]| all.iter().copied().filter(|&tokens| tokens <= max_context && fits(tokens)).collect();
    // An engine compiles its kernels and fills its pools on its first requests.
    server.prefill(&prompt(NEW_TOKENS[2])).await?.context("the server rejects a prompt of 512 token ids")?;

    let mut prefill = PrefillTimes { new_tokens: NEW_TOKENS.into(), cached_tokens: wanted(&CACHED_TOKENS), ms: vec![] };
    for &cached in &prefill.cached_tokens {
        let row = prefill_row(server, cached).await?;
        report(format_args!("Prefill after {cached} tokens"), &row);
        prefill.ms.push(row);
    }
    let mut decode = DecodeTimes { requests: REQUESTS.into(), context_tokens: wanted(&CONTEXT_TOKENS), ms: vec![] };
    for &context in &decode.context_tokens {
        let row = decode_row(server, context, |requests| fits(requests * (context + DECODED_TOKENS))).await?;
        report(format_args!("Decoding with {context} tokens each"), &row);
        decode.ms.push(row);
    }
    let has_decoded = decode.ms.first().is_some_and(|row| row[0].is_some());
    ensure!(has_decoded, "the server's context or its KV cache is too small for a request of 200 tokens");
    Ok(ProfileFile { kv_tokens, prefill, decode })
}

async fn prefill_row(server: &Server, cached: u32) -> anyhow::Result<Vec<Option<f64>>> {
    let mut row = vec![None; NEW_TOKENS.len()];
    let prefix = prompt(cached);
    let cold = if cached > 0 { server.prefill(&prefix).await? } else { Some(Duration::MAX) };
    let Some(cold) = cold else { return Ok(row) };
    for (cell, new) in row.iter_mut().zip(NEW_TOKENS) {
        let mut times = Vec::new();
        for _ in 0..PREFILL_REPEATS {
            times.extend(server.prefill(&[&prefix[..], &prompt(new)].concat()).await?);
        }
        *cell = median(times);
    }
    let is_cached = row[0].is_none_or(|warm| warm < 0.75 * milliseconds(cold));
    ensure!(
        is_cached,
        "a prompt is no quicker the second time: the server must have prefix caching on while it is timed"
    );
    Ok(row)
}

/// The prompts are computed first, so that their streams begin together.
async fn decode_row(server: &Server, context: u32, fits: impl Fn(u32) -> bool) -> anyhow::Result<Vec<Option<f64>>> {
    let mut row = vec![None; REQUESTS.len()];
    let mut prompts = Vec::new();
    for (cell, requests) in row.iter_mut().zip(REQUESTS).filter(|&(_, requests)| fits(requests)) {
        let known = prompts.len();
        prompts.resize_with(requests as usize, || prompt(context - DECODED_TOKENS / 2));
        try_join_all(prompts[known..].iter().map(|prompt| server.stream(prompt, 1))).await?;
        let streams = try_join_all(prompts.iter().map(|prompt| server.stream(prompt, DECODED_TOKENS))).await?;
        let Some(streams) = streams.into_iter().collect::<Option<Vec<_>>>() else { break };
        if streams.iter().map(|it| it.first_token).max() > streams.iter().map(|it| it.end).min() {
            break;
        }
        ensure!(streams.iter().all(|it| it.tokens > 1), "the server ends its responses at once, despite ignore_eos");
        *cell = median(streams.iter().map(|it| (it.end - it.first_token) / (it.tokens - 1)).collect());
    }
    Ok(row)
}

/// Token ids that any model has, and that no other prompt begins with.
fn prompt(tokens: u32) -> Vec<u32> {
    (0..tokens).map(|_| fastrand::u32(500..10_000)).collect()
}

/// In milliseconds.
fn median(mut times: Vec<Duration>) -> Option<f64> {
    times.sort_unstable();
    times.get(times.len() / 2).map(|&time| milliseconds(time).max(0.001))
}

fn report(what: std::fmt::Arguments, row: &[Option<f64>]) {
    let cells: Vec<_> = row.iter().map(|ms| ms.map_or("-".into(), |ms| format!("{ms:.1}"))).collect();
    say(format_args!("{what}: {} ms", cells.join(", ")));
}
