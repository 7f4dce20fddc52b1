//! Where the cached tokens in a pod's responses were not those that the picker expected.

use std::{
    net::SocketAddr,
    time::{Duration, Instant},
};

use foldhash::HashMap;

use super::record::Record;

/// Engines cache whole blocks only, so a smaller prompt or a smaller gap shows nothing.
const NOTABLE_TOKENS: u32 = 256;
/// So many surprises make a pattern.
const PATTERN: u32 = 8;
/// What a pod showed is forgotten once it has shown nothing more for this long.
const MEMORY: Duration = Duration::from_secs(600);

#[derive(Clone, Debug, Default)]
pub struct Surprises(HashMap<SocketAddr, Evidence>);

#[derive(Clone, Copy, Debug)]
struct Evidence {
    last_seen: Instant,
    /// The expected hits since its last real one.
    cold_streak: u32,
    /// A bit for each of its last prompts, which is set if the prediction was far off.
    mispredicted: u32,
}

impl Surprises {
    pub fn observe(&mut self, record: &Record) {
        let counts = record.usage.prompt_tokens.zip(record.usage.cached_tokens);
        let Some((prompt, cached)) = counts.filter(|&(prompt, _)| prompt >= NOTABLE_TOKENS) else { return };
        // The counts of a pair's response may be either pod's.
        let Some(server) = record.server().filter(|_| record.is_served() && record.prefill.is_none()) else { return };
        let share = f64::from(server.cached_tokens) / f64::from(record.prompt_tokens.unwrap_or(0).max(1));
        let expected = (share.min(1.0) * f64::from(prompt)) as u32;
        let is_far_off = expected.abs_diff(cached) >= NOTABLE_TOKENS.max(prompt / 4);

        let blank = Evidence { last_seen: record.arrived, cold_streak: 0, mispredicted: 0 };
        let evidence = self.0.entry(server.address).or_insert(blank);
        *evidence = Evidence {
            last_seen: record.arrived,
            cold_streak: if cached > 0 { 0 } else { evidence.cold_streak.saturating_add(is_far_off.into()) },
            mispredicted: evidence.mispredicted << 1 | u32::from(is_far_off),
        };
    }

    pub fn review(&mut self, now: Instant) {
        self.0.retain(|_, evidence| now < evidence.last_seen + MEMORY);
    }

    /// Whether it keeps reporting nothing cached of prompts that it has just seen.
    pub fn never_hits(&self, address: SocketAddr) -> bool {
        self.0.get(&address).is_some_and(|evidence| evidence.cold_streak >= PATTERN)
    }

    /// Whether it has hits, and yet the prediction was far off for a quarter of its last prompts.
    pub fn is_mispredicted(&self, address: SocketAddr) -> bool {
        !self.never_hits(address) && self.0.get(&address).is_some_and(|it| it.mispredicted.count_ones() >= PATTERN)
    }
}
