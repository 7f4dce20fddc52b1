//! A server's metrics page, true or not.

use std::{collections::VecDeque, time::Duration};

use usher_picker::Metrics;

use crate::{Page, engine::Engine};

/// No page is staler than this.
const MEMORY: Duration = Duration::from_secs(60);

/// The true page of one engine.
pub fn read(engine: &Engine) -> Metrics {
    let totals = engine.totals();
    Metrics {
        waiting: Some(engine.waiting()),
        running: Some(engine.running()),
        kv_usage: Some(engine.kv_usage()),
        kv_tokens: Some(engine.hardware().kv_tokens),
        engines: 1,
        prefix_caching: Some(engine.limits().prefix_caching),
        generated_tokens: Some(totals.generated_tokens as f64),
        prefilled: Some((totals.prefilled_tokens as f64, totals.prefill_time)),
        ..Metrics::default()
    }
}

/// The true pages of the recent past, oldest first.
#[derive(Default)]
pub struct History(VecDeque<(Duration, Metrics)>);

impl History {
    pub fn record(&mut self, now: Duration, metrics: Metrics) {
        while self.0.pop_front_if(|(at, _)| *at + MEMORY < now).is_some() {}
        self.0.push_back((now, metrics));
    }

    pub fn show(&self, page: Page, now: Duration) -> Option<Metrics> {
        let age = if let Page::Stale(age) = page { age } else { Duration::ZERO };
        let (_, metrics) = self.0.get(self.0.partition_point(|(at, _)| *at + age <= now).saturating_sub(1))?;
        let Metrics { waiting, running, kv_tokens, .. } = *metrics;
        Some(match page {
            Page::Full | Page::Stale(_) => metrics.clone(),
            Page::Counts => Metrics { waiting, running, ..Metrics::default() },
            Page::Absent => return None,
            Page::Stuck => {
                Metrics { waiting: Some(5), running: Some(2), kv_usage: Some(0.1), kv_tokens, ..Metrics::default() }
            }
            Page::StuckKv => Metrics { kv_usage: Some(1.0), ..metrics.clone() },
        })
    }
}
