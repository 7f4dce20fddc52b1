//! Made-up traffic, for those who have no trace.

use std::time::Duration;

use fastrand::Rng;

use crate::{Content, Turn};

/// Poisson arrivals from groups that each share a long system prompt.
pub fn shared_prefix(per_second: f64, pods: usize, rng: &mut Rng) -> impl Iterator<Item = Turn> {
    const REQUESTS: u64 = 6000;
    const GROUPS_PER_POD: u64 = 28;
    const BLOCK_TOKENS: u32 = 512;
    const SHARED_TOKENS: u32 = 6144;
    const OWN_TOKENS: u32 = 1056;

    let mut at = Duration::ZERO;
    (0..REQUESTS).map(move |serial| {
        at += Duration::from_secs_f64(-(1.0 - rng.f64()).ln() / per_second);
        let group = rng.u64(..GROUPS_PER_POD * pods.max(1) as u64);
        let shared = std::iter::repeat_n(group, (SHARED_TOKENS / BLOCK_TOKENS) as usize);
        Turn {
            pause: at,
            prompt: Content::new(SHARED_TOKENS + OWN_TOKENS, BLOCK_TOKENS, shared, serial),
            output_tokens: 1000,
        }
    })
}

/// A chat about a document: one of a few system prompts, the document, and then questions that repeat all before them.
pub fn conversation(rng: &mut Rng) -> Vec<Turn> {
    const SYSTEM_PROMPTS: u64 = 4;
    const BLOCK_TOKENS: u32 = 64;
    const SYSTEM_TOKENS: u32 = 512;

    let system = rng.u64(..SYSTEM_PROMPTS);
    let name = rng.u64(..);
    // From 1,000 to 32,000 tokens, with as many below 5,700 as above.
    let mut tokens = SYSTEM_TOKENS + (1000.0 * 32f64.powf(rng.f64())) as u32;
    let turns = rng.u32(2..=12);
    let turn = |_| {
        tokens += rng.u32(20..500);
        let system = std::iter::repeat_n(system, (SYSTEM_TOKENS / BLOCK_TOKENS) as usize);
        let prompt = Content::new(tokens, BLOCK_TOKENS, system, name);
        let output_tokens = rng.u32(50..500);
        tokens += output_tokens;
        Turn { pause: Duration::from_millis(rng.u64(1000..10_000)), prompt, output_tokens }
    };
    (0..turns).map(turn).collect()
}
