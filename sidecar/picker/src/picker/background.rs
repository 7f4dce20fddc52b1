//! Requests that an engine goes on with after it has answered them. Nothing reports their end.

use std::time::Duration;

use super::Picker;
use crate::{clock::Moment, in_flight::InFlight, units::Millis};

const MAX_DETACHED: usize = 4096;
/// By then a scrape would show the request if it still ran.
const SHOWS_WITHIN: Duration = Duration::from_secs(1);
/// Without metrics, such a request is load for so many times a request's usual time, and at least so long.
const UNSEEN_LIFE: (f64, Millis) = (4.0, Millis(30_000.0));
const LONGEST: Duration = Duration::from_secs(3600);

impl Picker {
    pub(super) fn detach(&mut self, mut in_flight: InFlight, now: Moment) {
        in_flight.answer(&mut self.pool, None, now);
        self.detached.push_back(in_flight);
        if self.detached.len() > MAX_DETACHED
            && let Some(mut oldest) = self.detached.pop_front()
        {
            oldest.release(&mut self.pool, true, now);
        }
    }

    /// Ends the oldest of those on an endpoint whose page shows fewer requests than are tracked.
    pub(super) fn end_detached(&mut self, now: Moment) {
        for mut in_flight in std::mem::take(&mut self.detached) {
            let sent = in_flight.sent;
            let still_runs = in_flight.endpoint(&mut self.pool).is_some_and(|(endpoint, estimates)| {
                let shown =
                    endpoint.gauges().scrape(now).and_then(|page| page.running?.checked_add(page.waiting.unwrap_or(0)));
                let life = (Millis(estimates.duration.get()) * UNSEEN_LIFE.0).max(UNSEEN_LIFE.1);
                match shown {
                    Some(shown) => {
                        now < sent + SHOWS_WITHIN || (shown >= endpoint.load().requests && now < sent + LONGEST)
                    }
                    None => now < sent + life,
                }
            });
            if still_runs {
                self.detached.push_back(in_flight);
            } else {
                in_flight.release(&mut self.pool, true, now);
                self.mark_dirty(in_flight.address, now);
            }
        }
    }
}
