//! An endpoint as people and gauges see it.

use std::time::Duration;

use super::EndpointState;
use crate::{
    CacheView, EndpointDetails, EndpointView, EngineView,
    clock::Moment,
    engine,
    estimates::PoolEstimates,
    units::{Millis, Tokens},
};

impl EndpointState {
    pub fn details(&self, estimates: &PoolEstimates, now: Moment) -> EndpointDetails {
        EndpointDetails {
            failing: self.health.failing_reason().map(str::to_owned),
            saturation: self.saturation(now),
            role: self.role(),
            queued_prefill: Duration::from_nanos(self.backlog.remaining(now).nanos()),
            cache: CacheView {
                is_known: self.cache.feed.is_believed(),
                doubt: self.cache.feed.doubt().map(str::to_owned),
                prediction_error: self.cache.error.known(),
            },
            engine: self.engine_view(estimates),
            ..EndpointDetails::default()
        }
    }

    /// Leaves out the metrics and the models, which are slow to copy.
    pub fn brief_view(&self, estimates: &PoolEstimates, now: Moment) -> EndpointView {
        let per_second = |slowness| Millis(1e3) / engine::short_prefill(Tokens(1.0)).at(slowness);
        EndpointView {
            name: self.identity().name.clone(),
            address: self.identity().address,
            ejected: self.health.ejection_reason().map(str::to_owned),
            in_flight: self.load.requests,
            metrics: None,
            metrics_age: self.gauges.age(now),
            models: None,
            cache_hit_ratio: self.cache.hit_ratio(),
            indexed_tokens: self.cache.indexed(estimates).0 as u64,
            prefill_tokens_per_second: self.speed.fit().prefill.map(per_second),
        }
    }

    fn engine_view(&self, estimates: &PoolEstimates) -> EngineView {
        let speed = self.speed.fitted_within(estimates);
        EngineView {
            prefill_speed: estimates.speed.prefill.map(|_| speed.prefill.recip()),
            decode_speed: estimates.speed.decode.map(|_| speed.decode.recip()),
            delay: Duration::from_nanos(speed.delay.nanos()),
            kv_tokens: self.cache.known_capacity().map(|tokens| tokens.0 as u64),
            slots: self.gauges.slots.fixed(),
        }
    }
}
