//! A server's metrics page, true or not.

use std::{collections::VecDeque, time::Duration};

use usher_picker::{Metrics, Vitals};

use crate::{Page, engine::Engine};

/// No page is staler than this.
const MEMORY: Duration = Duration::from_secs(60);

/// The true page of a server with these ranks, as the sidecar's parser would combine them.
pub fn read<'a>(engines: impl ExactSizeIterator<Item = &'a Engine> + Clone) -> (Metrics, Vitals) {
    let totals = || engines.clone().map(Engine::totals);
    let metrics = Metrics {
        waiting: Some(engines.clone().map(Engine::waiting).sum()),
        running: Some(engines.clone().map(Engine::running).sum()),
        kv_usage: Some(engines.clone().map(Engine::kv_usage).sum::<f64>() / engines.len() as f64),
        kv_tokens: Some(engines.clone().map(|engine| engine.hardware().kv_tokens).sum()),
        ..Metrics::default()
    };
    let mut vitals = Vitals::default();
    vitals.engines = engines.len() as u32;
    vitals.generated_tokens = Some(totals().map(|totals| totals.generated_tokens as f64).sum());
    let prefilled = totals().map(|totals| totals.prefilled_tokens as f64).sum();
    vitals.prefilled = Some((prefilled, totals().map(|totals| totals.prefill_time).sum()));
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
