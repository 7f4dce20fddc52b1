//! The gauges by which prefill pods and decode pods are scaled apart.

use std::collections::{BTreeMap, BTreeSet};

use usher_picker::Role;

use super::{
    endpoint::{Endpoint, State},
    exposition::Exposition,
    pool::Pool,
};

/// A pod that does both counts in each role.
pub fn write(out: &mut Exposition, pool: &Pool) {
    let mut by_model: BTreeMap<&str, Vec<&Endpoint>> =
        pool.models.iter().map(|model| (&*model.name, Vec::new())).collect();
    for endpoint in pool.endpoints.iter().filter(|endpoint| endpoint.state == State::Ready) {
        by_model.entry(endpoint.base_models.first().map_or("", |name| name)).or_default().push(endpoint);
    }
    for (model, endpoints) in by_model {
        for (role, has) in [("decode", Role::decodes as fn(Role) -> bool), ("prefill", Role::prefills_for_others)] {
            let own = || endpoints.iter().filter(|endpoint| has(endpoint.role));
            let mean = |value: fn(&Endpoint) -> Option<f64>| {
                let values: Vec<_> = own().filter_map(|endpoint| value(endpoint)).collect();
                (!values.is_empty()).then(|| values.iter().sum::<f64>() / values.len() as f64)
            };
            let pods = own().map(|endpoint| &endpoint.name).collect::<BTreeSet<_>>().len() as f64;
            let in_flight = own().filter_map(|endpoint| endpoint.in_flight).sum::<u32>().into();
            let queued = mean(|endpoint| Some(endpoint.queued_prefill_ms? as f64 / 1e3));
            for (name, value, help) in [
                ("usher_role_ready_pods", Some(pods), "Pods of a role with a ready endpoint."),
                ("usher_role_in_flight_requests", Some(in_flight), "The requests or prefills that are on them."),
                ("usher_role_queued_prefill_seconds", queued, "The mean of the prefill that each has yet to do."),
                ("usher_role_kv_usage_ratio", mean(|endpoint| endpoint.kv_usage), "The mean of their KV cache usage."),
            ] {
                out.gauge(name, &[("model", model), ("role", role)], value, help);
            }
        }
    }
}
