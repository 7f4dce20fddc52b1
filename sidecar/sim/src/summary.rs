//! What became of each request, and the figures over many.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::{
    Slo,
    stats::{mean, quantile},
};

/// The least prompt size of each class that time to first token is reported for.
const SIZE_CLASSES: [u32; 4] = [0, 2_000, 8_000, 32_000];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Sample {
    /// Since the start of the run.
    pub arrived: Duration,
    pub prompt_tokens: u32,
    pub output_tokens: u32,
    pub priority: i32,
    pub tenant: u64,
    pub fate: Fate,
    /// Whether a gateway refused any of its attempts.
    pub was_refused: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fate {
    Served(Response),
    /// The picker turned the request away.
    Refused,
    /// The request was larger than the engine's whole KV cache.
    TooLong,
}

/// Times count from the request's arrival at the gateway, so waiting in the picker is part of them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Response {
    pub first_token: Duration,
    pub end: Duration,
    pub cached_tokens: u32,
}

impl Sample {
    pub fn response(&self) -> Option<Response> {
        match self.fate {
            Fate::Served(response) => Some(response),
            Fate::Refused | Fate::TooLong => None,
        }
    }

    pub fn meets(&self, slo: &Slo) -> bool {
        let is_met = |it: Response| slo.is_met(self.prompt_tokens, self.output_tokens, Some(it.first_token), it.end);
        !self.was_refused && self.response().is_some_and(is_met)
    }

    pub fn tokens(&self) -> f64 {
        f64::from(self.prompt_tokens) + f64::from(self.output_tokens)
    }
}

/// Latencies and the hit ratio are over the requests that were served, and are NaN if none was.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Summary {
    /// How many requests were sent, served or not.
    pub requests: usize,
    pub refused: usize,
    pub too_long: usize,
    pub ttft_mean_ms: f64,
    pub ttft_p99_ms: f64,
    pub e2e_mean_ms: f64,
    /// The share of prompt tokens that engines found in their caches.
    pub hit_ratio: f64,
    /// The share of all requests that were served in time.
    pub slo_ratio: f64,
    /// The same for all tokens, of prompts and of responses.
    #[serde(default)]
    pub slo_tokens: f64,
    pub ttft_by_prompt_size: Vec<SizeClass>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct SizeClass {
    pub min_tokens: u32,
    /// The last class has no limit.
    pub max_tokens: Option<u32>,
    pub requests: usize,
    pub ttft_mean_ms: f64,
    pub ttft_p99_ms: f64,
}

impl Summary {
    pub fn of(samples: &[Sample], slo: &Slo) -> Self {
        let served = || samples.iter().filter_map(|sample| Some((sample.prompt_tokens, sample.response()?)));
        let count = |fate| samples.iter().filter(|sample| sample.fate == fate).count();
        let class = |min_tokens, max_tokens: Option<u32>| {
            let sizes = min_tokens..=max_tokens.unwrap_or(u32::MAX);
            let members = served().filter(|(tokens, _)| sizes.contains(tokens));
            let mut ttft: Vec<_> = members.map(|(_, response)| ms(response.first_token)).collect();
            let ttft_p99_ms = quantile(&mut ttft, 0.99);
            let ttft_mean_ms = mean(ttft.iter().copied());
            SizeClass { min_tokens, max_tokens, requests: ttft.len(), ttft_mean_ms, ttft_p99_ms }
        };
        let limits = SIZE_CLASSES.iter().skip(1).map(|next| Some(next - 1)).chain([None]);
        let classes = SIZE_CLASSES.into_iter().zip(limits).map(|(min, max)| class(min, max));
        let all = class(0, None);
        Self {
            requests: samples.len(),
            refused: count(Fate::Refused),
            too_long: count(Fate::TooLong),
            ttft_mean_ms: all.ttft_mean_ms,
            ttft_p99_ms: all.ttft_p99_ms,
            e2e_mean_ms: mean(served().map(|(_, response)| ms(response.end))),
            hit_ratio: mean(served().map(|(_, response)| response.cached_tokens.into()))
                / mean(served().map(|(tokens, _)| tokens.into())),
            slo_ratio: mean(samples.iter().map(|sample| sample.meets(slo).into())),
            slo_tokens: mean(samples.iter().map(|sample| sample.tokens() * f64::from(sample.meets(slo))))
                / mean(samples.iter().map(Sample::tokens)),
            ttft_by_prompt_size: classes.filter(|class| class.requests > 0).collect(),
        }
    }
}

pub(crate) fn ms(duration: Duration) -> f64 {
    duration.as_nanos() as f64 / 1e6
}
