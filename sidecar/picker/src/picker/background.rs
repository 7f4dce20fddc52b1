//! Requests that an engine goes on with after it has answered them. Nothing reports their end.

use std::time::Duration;

use super::Picker;
use crate::{
    base::{Millis, Moment},
    server::InFlight,
};

const MAX_DETACHED: usize = 4096;
/// By then a scrape would show the request if it still ran.
const SHOWS_WITHIN: Duration = Duration::from_secs(1);
/// Without metrics, such a request is load for so many times a request's usual time, and at least so long.
const UNSEEN_LIFE_FACTOR: f64 = 4.0;
const MIN_UNSEEN_LIFE: Millis = Millis(30_000.0);
const LONGEST: Duration = Duration::from_secs(3600);

impl Picker {
    pub(super) fn detach(&mut self, mut in_flight: InFlight, now: Moment) {
        in_flight.answer(self.pools.fleet(in_flight.address), None, now);
        self.detached.push_back(in_flight);
        if self.detached.len() > MAX_DETACHED
            && let Some(mut oldest) = self.detached.pop_front()
        {
            oldest.release(self.pools.fleet(oldest.address), true, now);
        }
    }

    /// Ends the oldest of those on a rank whose page shows fewer requests than are tracked.
    pub(super) fn end_detached(&mut self, now: Moment) {
        for mut in_flight in std::mem::take(&mut self.detached) {
            let sent = in_flight.sent;
            let still_runs = in_flight.rank(self.pools.fleet(in_flight.address)).is_some_and(|(rank, estimates)| {
                let shown = rank.gauges.page(now).and_then(|page| page.running?.checked_add(page.waiting.unwrap_or(0)));
                let life = (Millis(estimates.duration.get()) * UNSEEN_LIFE_FACTOR).max(MIN_UNSEEN_LIFE);
                match shown {
                    Some(shown) => now < sent + SHOWS_WITHIN || (shown >= rank.load.requests && now < sent + LONGEST),
                    None => now < sent + life,
                }
            });
            if still_runs {
                self.detached.push_back(in_flight);
            } else {
                in_flight.release(self.pools.fleet(in_flight.address), true, now);
                self.pools.at(in_flight.address).mark_dirty(in_flight.address, now);
            }
        }
    }
}
