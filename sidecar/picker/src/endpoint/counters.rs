//! What the counters on an endpoint's page show from one scrape to the next.

use std::time::Duration;

use crate::{
    Metrics,
    stats::Ratio,
    units::{Millis, Tokens, Work},
};

/// A process's start time is reckoned from the time of boot, which moves a little when the clock is adjusted.
const START_TOLERANCE_SECONDS: f64 = 2.0;

#[derive(Debug, Default)]
pub(super) struct Counters {
    last: Metrics,
    /// The work of a token in the prefills that were served lately, which turns the engine's tokens into work.
    work_per_token: Ratio<16>,
}

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Progress {
    pub restarted: bool,
    pub generated: bool,
    pub prefill_slowness: Option<f64>,
}

impl Counters {
    pub fn engines(&self) -> u32 {
        self.last.engines.max(1)
    }

    pub fn counts_output(&self) -> bool {
        self.last.generated_tokens.is_some()
    }

    pub fn note_prefill(&mut self, work: Work, tokens: Tokens) {
        self.work_per_token.add(work.0, tokens.0);
    }

    pub fn update(&mut self, vitals: &Metrics) -> Progress {
        let last = std::mem::replace(&mut self.last, vitals.clone());
        let rise = |now: Option<f64>, then: Option<f64>| now.zip(then).map_or(0.0, |(now, then)| now - then);
        let generated = rise(vitals.generated_tokens, last.generated_tokens);
        let restarted = generated < 0.0 || rise(vitals.started, last.started) > START_TOLERANCE_SECONDS;
        let risen = vitals.prefilled.zip(last.prefilled).filter(|(now, then)| now.0 > then.0 && now.1 > then.1);
        let slowness = |(now, then): ((f64, Duration), (f64, Duration))| {
            Some(Millis::from(now.1 - then.1).0 / ((now.0 - then.0) * self.work_per_token.known()?))
        };
        Progress { restarted, generated: generated > 0.0, prefill_slowness: risen.and_then(slowness) }
    }
}
