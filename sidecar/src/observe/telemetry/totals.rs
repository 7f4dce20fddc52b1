//! Sums over the requests that have ended: since the start, and over the last minute.

use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

use serde::{Deserialize, Serialize};

const PERIOD: Duration = Duration::from_secs(60);
const LEAST_GAP: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Totals {
    pub requests: u64,
    pub errors: u64,
    pub ttft_count: u64,
    pub ttft_sum_ms: f64,
    pub estimated_prompt_tokens: u64,
    pub predicted_cached_tokens: u64,
    /// Of the responses that give both counts.
    pub reported_prompt_tokens: u64,
    pub reported_cached_tokens: u64,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Recent {
    /// About a minute, or less in a sidecar that has just started.
    pub seconds: f64,
    #[serde(flatten)]
    pub sums: Totals,
}

/// Earlier totals, oldest first. The first is the newest one that is a whole period old.
#[derive(Debug)]
pub struct Window(VecDeque<(Instant, Totals)>);

impl Window {
    pub fn new(now: Instant) -> Self {
        Self([(now, Totals::default())].into())
    }

    pub fn note(&mut self, totals: Totals, now: Instant) {
        if self.0.back().is_none_or(|&(last, _)| now >= last + LEAST_GAP) {
            self.0.push_back((now, totals));
        }
        self.0.drain(..self.0.partition_point(|&(then, _)| now >= then + PERIOD).saturating_sub(1));
    }

    pub fn recent(&mut self, totals: Totals, now: Instant) -> Recent {
        self.note(totals, now);
        let (then, old) = self.0[0];
        let sums = Totals {
            requests: totals.requests - old.requests,
            errors: totals.errors - old.errors,
            ttft_count: totals.ttft_count - old.ttft_count,
            ttft_sum_ms: totals.ttft_sum_ms - old.ttft_sum_ms,
            estimated_prompt_tokens: totals.estimated_prompt_tokens - old.estimated_prompt_tokens,
            predicted_cached_tokens: totals.predicted_cached_tokens - old.predicted_cached_tokens,
            reported_prompt_tokens: totals.reported_prompt_tokens - old.reported_prompt_tokens,
            reported_cached_tokens: totals.reported_cached_tokens - old.reported_cached_tokens,
        };
        Recent { seconds: now.saturating_duration_since(then).as_millis() as f64 / 1e3, sums }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_request_counts_for_a_minute() {
        let start = Instant::now();
        let (mut window, six) = (Window::new(start), Totals { requests: 6, ..Totals::default() });
        let mut after = |seconds| {
            let recent = window.recent(six, start + Duration::from_secs(seconds));
            (recent.seconds, recent.sums.requests)
        };
        assert_eq!([5, 12, 64, 65].map(&mut after), [(5.0, 6), (12.0, 6), (64.0, 6), (60.0, 0)]);
    }
}
