//! How many requests an engine runs at once. No server says, but it shows when others have to wait.

use std::time::Duration;

use crate::clock::Moment;

/// After so many scrapes with no queue, the limit no longer holds anything back.
const CALM_SCRAPES: u32 = 4;
const LARGE_BATCH: u32 = 32;
/// How long a fixed limit is trusted without being seen again.
const FIXED_LIFE: Duration = Duration::from_secs(600);

#[derive(Debug, Default)]
pub(crate) struct Slots {
    last_running: u32,
    /// Whether the last scrape had a queue that prefill does not explain.
    stuck: bool,
    /// Scrapes with a queue on which the number running has stayed the same although a request had ended.
    level_scrapes: u32,
    request_ended: bool,
    calm_scrapes: u32,
    current: Option<u32>,
    fixed: Option<(u32, Moment)>,
}

impl Slots {
    pub fn note_end(&mut self) {
        self.request_ended = true;
    }

    /// Of the `waiting` requests, so many as are `prefilling` may only be waiting for their turn at that.
    pub fn observe(&mut self, running: u32, waiting: u32, prefilling: u32, now: Moment) {
        let stuck = running > 0 && waiting > prefilling;

        // A large batch does not stay the same size by chance, so there any queue will do.
        let level = running == self.last_running && (stuck || (waiting > 0 && running >= LARGE_BATCH));
        let ended = std::mem::take(&mut self.request_ended);
        self.level_scrapes = if level { self.level_scrapes.saturating_add(ended.into()) } else { 0 };
        self.last_running = running;
        self.fixed.take_if(|&mut (slots, until)| running > slots || now >= until);
        if self.level_scrapes >= 2 {
            self.fixed = Some((running, now + FIXED_LIFE));
        }

        let was_stuck = std::mem::replace(&mut self.stuck, stuck);
        self.calm_scrapes = if stuck { 0 } else { self.calm_scrapes.saturating_add(1) };
        self.current = match self.current {
            Some(_) if stuck => Some(running),
            // Let go by steps, or one lucky scrape would empty the picker's queue into the engine's.
            Some(slots) => (self.calm_scrapes < CALM_SCRAPES).then(|| slots.saturating_add(slots.div_ceil(8))),
            None => (stuck && (was_stuck || self.fixed() == Some(running))).then_some(running),
        };
    }

    /// The limit that the engine's queue shows now, whatever its cause.
    pub fn current(&self) -> Option<u32> {
        self.current
    }

    /// The limit that the engine is configured with, which is known even while it has no queue.
    pub fn fixed(&self) -> Option<u32> {
        self.fixed.map(|(slots, _)| slots)
    }
}
