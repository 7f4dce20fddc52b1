//! Each tenant's use of its limits.

use std::{collections::BTreeMap, sync::Arc, time::Instant};

use serde::Serialize;
use usher_scheduler::budgets::Standing;

use super::exposition::Exposition;
use crate::scheduler::Scheduler;

/// Only so many tenants have series: those that are nearest to a limit.
const MAX_TENANTS: usize = 1000;

#[derive(Clone, Copy, Debug, Serialize)]
pub struct Use {
    used: u64,
    limit: u64,
}

/// By the limit's name in the config.
pub type Uses = BTreeMap<&'static str, Use>;

/// The tenants that have used some of a limit, those that are nearest to one first.
pub fn by_tenant(scheduler: &Scheduler) -> Vec<(Arc<str>, Uses)> {
    let mut tenants = BTreeMap::<_, Uses>::new();
    for Standing { tenant, limit, size, used } in scheduler.update(|state| state.budgets().standings(Instant::now())) {
        tenants.entry(tenant.unwrap_or_default()).or_default().insert(limit.name(), Use { used, limit: size });
    }
    let mut tenants = Vec::from_iter(tenants);
    tenants.sort_by_cached_key(|(_, uses)| {
        std::cmp::Reverse(uses.values().map(|it| it.used.saturating_mul(1000) / it.limit.max(1)).max())
    });
    tenants
}

pub fn write(out: &mut Exposition, scheduler: &Scheduler) {
    for (tenant, uses) in
        by_tenant(scheduler).iter().filter(|(name, _)| !name.contains(char::is_control)).take(MAX_TENANTS)
    {
        for (name, Use { used, limit }) in uses {
            let labels = [("limit", *name), ("tenant", tenant)];
            out.gauge("usher_tenant_limit", &labels, *limit as f64, "The size of one of a tenant's limits.");
            out.gauge(
                "usher_tenant_limit_used",
                &labels,
                *used as f64,
                "How much of it is used, through all replicas.",
            );
        }
    }
}
