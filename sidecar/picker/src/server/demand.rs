//! How many servers the present traffic needs. Every request counts, whether or not the pool has room for it.

use super::{Fleet, Size};
use crate::{
    base::{Fading, Millis, Moment, Role, Tokens},
    latency::Work,
};

/// Traffic comes in bursts, so an engine keeps its requests on time only up to this share of what it could do.
const BUSY_SHARE: f64 = 0.65;

/// The milliseconds of an engine that recent requests need.
#[derive(Debug, Default)]
pub(crate) struct Demand(Fading<20>);

impl Demand {
    /// A request needs the largest of its shares of an engine: of its time, of its slots, or of its KV cache.
    pub fn add(&mut self, size: Size, fleet: &Fleet, now: Moment) {
        let estimates = fleet.estimates(Role::Decode);
        let timing = &estimates.fit.timing;
        let prefill =
            timing.prefill(size.tokens, Tokens::ZERO) * (1.0 - estimates.reuse.hit_ratio.known().unwrap_or(0.0));
        let own_steps = timing.of(Work::step(0.0, size.tokens) - Work::step(0.0, Tokens::ZERO)) * size.output.0;
        let stay = prefill + timing.step(1.0, size.tokens) * size.output.0;
        let room = fleet.ranks().next().map_or(0.0, |rank| {
            let slot = rank.gauges.slots.fixed().map_or(0.0, |slots| f64::from(slots).recip());
            slot.max(size.total_tokens() / rank.cache.capacity()) * rank.engines()
        });
        self.0.add((prefill + own_steps).max(stay * room).0, now);
    }

    pub fn servers(&self, fleet: &Fleet, now: Moment) -> f64 {
        let engines_each =
            crate::base::mean(fleet.members().iter().map(|it| it.ranks.iter().map(|rank| rank.engines()).sum()));
        Millis(self.0.get(now)) / Fading::<20>::MEAN_LIFE / BUSY_SHARE / engines_each.unwrap_or(1.0)
    }
}
