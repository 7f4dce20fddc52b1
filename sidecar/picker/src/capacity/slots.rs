//! How many requests an engine runs at once. No server says, but it shows when others have to wait.
//!
//! A limit lasts only while the engine's page keeps showing a queue. Each scrape that does not widens it by twice as
//! much as the one before, and after a few it is gone.

use std::time::Duration;

use crate::base::{Millis, Moment};

const CALM_SCRAPES: u32 = 4;
const LARGE_BATCH: u32 = 32;
/// How long a fixed limit is trusted without being seen again.
const FIXED_LIFE: Duration = Duration::from_secs(600);
/// The share of its slots that may wait in an engine, so that they are refilled at once and the limit stays in sight.
const SPARE_SHARE: f64 = 1.0 / 16.0;
/// From the end of a request until the next one is in the engine. Enough must wait there to bridge this.
const REFILL: Millis = Millis(40.0);
/// An engine that runs dry while it is held to its limit gets a margin, as a share of its slots. The margin doubles each
/// time, and shrinks with every other scrape.
const FIRST_MARGIN: f64 = 0.5;
const MAX_MARGIN: f64 = 8.0;
const MARGIN_KEPT: f64 = 0.95;
/// An engine that runs more than its peers can is taken to have room for this many times more.
const HEADROOM: u32 = 4;

/// One scrape, as it bears on the limit.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Sighting {
    pub running: u32,
    pub waiting: u32,
    /// Of those that wait, so many may only be waiting for their turn at prefill.
    pub prefilling: u32,
    /// The picker's own count, which includes requests that have not reached the engine yet.
    pub tracked: u32,
    pub engines: u32,
    /// False if the page may only be repeating itself.
    pub is_news: bool,
}

#[derive(Debug, Default)]
pub(crate) struct Slots {
    last_running: u32,
    last_seen: Moment,
    /// Whether the last scrape had a queue that prefill does not explain.
    had_queue: bool,
    /// Scrapes with a queue on which the number running has stayed the same although a request had ended.
    level_scrapes: u32,
    /// Since the last scrape.
    ends: u32,
    /// Between the last two.
    ends_per_ms: f64,
    calm_scrapes: u32,
    seen: Option<u32>,
    /// The limit that the engine's queue shows now, whatever its cause.
    pub current: Option<u32>,
    /// How many requests should wait in the engine beyond that limit.
    pub spare: u32,
    /// Spare requests that the engine has turned out to need, since it ran dry without them.
    margin: f64,
    most_running: u32,
    /// The tracked requests that the last scrape did not show, since they were on their way.
    pub in_transit: u32,
    fixed: Option<(u32, Moment)>,
}

impl Slots {
    pub fn note_end(&mut self) {
        self.ends = self.ends.saturating_add(1);
    }

    pub fn observe(&mut self, sighting: Sighting, now: Moment) {
        let Sighting { running, waiting, prefilling, tracked, engines, is_news } = sighting;
        let has_queue = is_news && running > 0 && waiting > prefilling;
        let ends = std::mem::take(&mut self.ends);
        let period = now.ms_since(std::mem::replace(&mut self.last_seen, now)).max(REFILL);

        // A large batch does not stay the same size by chance, so there any queue will do. Below a known limit it may be
        // the picker that keeps it so.
        let is_large = running >= self.fixed().unwrap_or(0).max(LARGE_BATCH);
        let is_steady = running == self.last_running;
        let level = is_steady && (has_queue || (waiting > 0 && is_large));
        self.level_scrapes = if level { self.level_scrapes.saturating_add(ends.min(1)) } else { 0 };
        let growth = running.saturating_sub(std::mem::replace(&mut self.last_running, running));
        self.fixed.take_if(|&mut (slots, until)| running > slots || now >= until);
        if self.level_scrapes >= 2 {
            self.fixed = Some((running, now + FIXED_LIFE));
        }

        let had_queue = std::mem::replace(&mut self.had_queue, has_queue);
        let shown = running.max(tracked.saturating_sub(waiting));
        self.in_transit = shown - running;
        self.seen = has_queue.then_some(shown);
        self.calm_scrapes = if has_queue { 0 } else { self.calm_scrapes.saturating_add(1) };
        self.most_running = self.most_running.max(running);
        self.margin = match self.current {
            Some(slots) if waiting == 0 && tracked >= slots => {
                (self.margin * 2.0).max(f64::from(slots) * FIRST_MARGIN).min(f64::from(slots) * MAX_MARGIN)
            }
            _ => self.margin * MARGIN_KEPT,
        };
        self.current = match self.current {
            Some(_) if has_queue => Some(shown),
            // Let go by steps, or one lucky scrape would empty the picker's queue into the engine's.
            Some(slots) if self.calm_scrapes < CALM_SCRAPES => {
                Some(slots.saturating_add(slots.div_ceil(8) << (self.calm_scrapes - 1)))
            }
            Some(_) => None,
            // An engine with long steps has a queue without any limit, but then its batches vary.
            None => (has_queue && ((had_queue && is_steady) || self.fixed() == Some(running))).then_some(shown),
        };
        self.ends_per_ms = f64::from(ends) / period.0;
        let refills = self.freed_in(REFILL);
        self.spare = ((f64::from(shown) * SPARE_SHARE).max(refills).max(self.margin.floor()).ceil() as u32)
            .max(engines)
            .max(growth)
            .max(1);
    }

    /// At the pace at which requests have just ended.
    pub fn freed_in(&self, time: Millis) -> f64 {
        self.ends_per_ms * time.0
    }

    /// The current limit, or else what a single scrape has shown, or the fixed limit. This is enough to rank by.
    pub fn likely(&self) -> Option<u32> {
        self.current.or(self.seen).or(self.fixed())
    }

    /// A limit that more than one scrape has shown. It may stand in for that of a peer.
    pub fn confirmed(&self) -> Option<u32> {
        self.current.or(self.fixed())
    }

    /// The limit of an engine that has shown none, if its peers have the `usual` one.
    pub fn assuming(&self, usual: u32) -> u32 {
        if self.most_running > usual { self.most_running.saturating_mul(HEADROOM) } else { usual }
    }

    /// The limit that the engine is configured with, which is known even while it has no queue.
    pub fn fixed(&self) -> Option<u32> {
        self.fixed.map(|(slots, _)| slots)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_batch_that_the_picker_keeps_level_does_not_lower_the_known_limit() {
        let (mut slots, mut now) = (Slots::default(), Moment::default());
        for running in [[256; 4], [230; 4]].concat() {
            now = now + Duration::from_millis(500);
            slots.note_end();
            let tracked = running + 1;
            slots.observe(Sighting { running, waiting: 1, prefilling: 1, tracked, engines: 1, is_news: true }, now);
        }
        assert_eq!(slots.fixed(), Some(256));
    }
}
