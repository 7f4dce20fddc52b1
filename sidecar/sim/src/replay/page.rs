//! A server's metrics page, true or not.

use std::{collections::VecDeque, time::Duration};

use usher_picker::{Metrics, Vitals};

use crate::{Page, engine::Engine};

/// No page is staler than this.
const MEMORY: Duration = Duration::from_secs(60);

/// The true page of one engine.
pub fn read(engine: &Engine) -> (Metrics, Vitals) {
    let metrics = Metrics {
        waiting: Some(engine.waiting()),
        running: Some(engine.running()),
        kv_usage: Some(engine.kv_usage()),
        kv_tokens: Some(engine.hardware().kv_tokens),
        ..Metrics::default()
    };
    let (totals, mut vitals) = (engine.totals(), Vitals::default());
    (vitals.engines, vitals.generated_tokens) = (1, Some(totals.generated_tokens as f64));
    vitals.prefilled = Some((totals.prefilled_tokens as f64, totals.prefill_time));
    (metrics, vitals)
}

/// The true pages of the recent past, oldest first.
#[derive(Default)]
pub struct History(VecDeque<(Duration, Metrics, Vitals)>);

impl History {
    pub fn record(&mut self, now: Duration, metrics: Metrics, vitals: Vitals) {
        while self.0.pop_front_if(|(at, ..)| *at + MEMORY < now).is_some() {}
        self.0.push_back((now, metrics, vitals));
    }

    pub fn show(&self, page: Page, now: Duration) -> Option<(Metrics, Vitals)> {
        let age = if let Page::Stale(age) = page { age } else { Duration::ZERO };
        let (_, metrics, vitals) = self.0.get(self.0.partition_point(|(at, ..)| *at + age <= now).saturating_sub(1))?;
        let Metrics { waiting, running, .. } = *metrics;
        match page {
            Page::Full | Page::Stale(_) => Some((metrics.clone(), *vitals)),
            Page::Counts => Some((Metrics { waiting, running, ..Metrics::default() }, Vitals::default())),
            Page::Absent => None,
            Page::Stuck => {
                let stuck = Metrics { waiting: Some(5), running: Some(2), kv_usage: Some(0.1), ..metrics.clone() };
                Some((stuck, Vitals::default()))
            }
            Page::StuckKv => Some((Metrics { kv_usage: Some(1.0), ..metrics.clone() }, *vitals)),
        }
    }
}
