//! An endpoint as people and gauges see it.

use std::time::Duration;

use super::EndpointState;
use crate::{
    CacheView, EndpointView, EngineView,
    clock::Moment,
    engine,
    estimates::PoolEstimates,
    units::{Millis, Tokens},
};

impl EndpointState {
    pub fn view(&self, estimates: &PoolEstimates, now: Moment) -> EndpointView {
        let per_second = |slowness| Millis(1e3) / engine::short_prefill(Tokens(1.0)).at(slowness);
        let page = self.gauges.scrape(now);
        let speed = self.speed.fitted_within(estimates);
        EndpointView {
            name: self.identity().name.clone(),
            address: self.identity().address,
            role: self.role(),
            models: self.models().clone(),
            ejected: self.health.ejection_reason().map(str::to_owned),
            failing: self.health.failing_reason().map(str::to_owned),
            in_flight: self.load.requests,
            waiting: page.and_then(|page| page.waiting),
            running: page.and_then(|page| page.running),
            kv_usage: page.and_then(|page| page.kv_usage),
            metrics_age: self.gauges.age(now),
            saturation: self.saturation(now),
            queued_prefill: Duration::from_nanos(self.backlog.remaining(now).nanos()),
            prefill_tokens_per_second: self.speed.fit().prefill.map(per_second),
            cache_hit_ratio: self.cache.hit_ratio(),
            indexed_tokens: self.cache.indexed(estimates).0 as u64,
            cache: CacheView {
                known: self.cache.feed.is_believed(),
                reason: self.cache.feed.doubt().map(str::to_owned),
                prediction_error: self.cache.error.known(),
            },
            engine: EngineView {
                prefill_speed: estimates.speed.prefill.map(|_| speed.prefill.recip()),
                decode_speed: estimates.speed.decode.map(|_| speed.decode.recip()),
                delay_ms: speed.delay.0 as u32,
                kv_tokens: self.cache.known_capacity().map(|tokens| tokens.0 as u64),
                slots: self.gauges.slots.fixed(),
            },
            ranks: Vec::new(),
        }
    }
}
