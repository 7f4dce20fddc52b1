//! The requests that have missed their targets lately.
//!
//! Whatever is wrong with a prediction shows in their share, and so that sets how much is left to chance.

use std::time::Duration;

use super::{FlowId, Queue};
use crate::base::{Fading, Moment};

/// At this share of misses a pool is pressed.
const PRESSED: f64 = 0.015;
/// As if so many more requests had been on time, so that the pressure ends when the traffic does.
const CALM_REQUESTS: f64 = 40.0;
/// For this long after a miss in a pressed pool, those that can do without are kept out.
pub(crate) const ACUTE_FOR: Duration = Duration::from_secs(3);

#[derive(Debug, Default)]
pub(crate) struct Misses {
    missed: Fading<12>,
    all: Fading<12>,
    acute_until: Moment,
    /// The least served of the flows that have just missed, and when that lapses.
    deprived: Option<(FlowId, Moment)>,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Pressure {
    /// From 0 to 1. It stays low for the few misses that any pool has.
    pub caution: f64,
    pub is_acute: bool,
}

impl Misses {
    pub fn note_request(&mut self, now: Moment) {
        self.all.add(1.0, now);
    }

    pub fn note_miss(&mut self, flow: FlowId, queue: &Queue, now: Moment) {
        self.missed.add(1.0, now);
        self.acute_until = now + ACUTE_FOR;
        if !self.is_deprived_by(flow, queue, now) {
            self.deprived = Some((flow, self.acute_until));
        }
    }

    pub fn pressure(&self, now: Moment) -> Pressure {
        let level = self.missed.get(now) / (self.all.get(now) + CALM_REQUESTS) / PRESSED;
        Pressure { caution: level.min(1.0).powi(3), is_acute: level >= 1.0 && now < self.acute_until }
    }

    /// Whether one that is missing its targets has been served less than this `flow`, and has no lower level.
    pub fn is_deprived_by(&self, flow: FlowId, queue: &Queue, now: Moment) -> bool {
        self.deprived.is_some_and(|(other, until)| {
            now < until && other.level >= flow.level && queue.served(other) < queue.served(flow)
        })
    }
}
