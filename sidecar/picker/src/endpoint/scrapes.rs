//! What the sidecar's own requests to an endpoint teach of it.

use std::time::Duration;

use super::{gauges::Tracked, state::EndpointState};
use crate::{Metrics, clock::Moment, estimates::PoolEstimates, units::Tokens};

impl EndpointState {
    pub fn scraped(&mut self, scrape: Metrics, estimates: &mut PoolEstimates, now: Moment, staleness: Duration) {
        let progress = self.counters.update(&scrape);
        let has_woken = self.health.set_asleep(scrape.asleep) && !scrape.asleep;
        if progress.restarted || has_woken {
            self.start_afresh(now);
        }
        if progress.generated {
            self.alive_at = now;
        }
        if let Some(slowness) = progress.prefill_slowness {
            self.speed.add_counted(slowness, estimates);
        }
        self.lanes.set_engines(scrape.engines);

        if let Some(tokens @ 1..) = scrape.kv_tokens {
            self.cache.set_capacity(Tokens(tokens as f64));
        }
        self.trim_cache(estimates);
        let tracked = Tracked {
            requests: self.load.requests,
            kv_tokens: self.in_flight_kv_tokens(estimates),
            kv_capacity: self.cache.capacity(),
            prefilling: self.backlog.not_overdue(now),
            engines: scrape.engines,
        };
        self.gauges.update(scrape, tracked, now, staleness);
        self.speed.note_scrape(self.gauges.are_live(now) && self.gauges.external_requests() > 0);
    }

    /// A port that opens again belongs to a new process.
    pub fn set_refusing(&mut self, refusing: bool, now: Moment) {
        if self.health.set_refusing(refusing) && !refusing {
            self.start_afresh(now);
        }
    }

    /// Only the page says that an engine sleeps, so that is not believed once the page is stale. Returns whether it was.
    pub fn forget_stale_sleep(&mut self, now: Moment) -> bool {
        self.health.is_asleep() && now >= self.gauges.fresh_until() && self.health.set_asleep(false)
    }

    fn start_afresh(&mut self, now: Moment) {
        self.cache.forget(now);
        self.health.start_afresh();
    }
}
