//! One tenant at one moment.

use std::{cmp::Reverse, sync::Arc};

use foldhash::HashMap;
use serde::{Deserialize, Serialize};

use super::{
    endings::{Ending, Outcomes},
    limits::{self, Uses},
    record::is_unplaced,
};
use crate::scheduler::Scheduler;

/// So many tenants are listed for their requests, and so many for their limits.
const LISTED: usize = 20;

/// The requests without a tenant have an empty name.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Tenant {
    pub name: Arc<str>,
    pub in_flight: usize,
    pub queued: usize,
    longest_wait_ms: u64,
    #[serde(skip_deserializing)]
    limits: Uses,
    #[serde(default)]
    pub outcomes: Outcomes,
}

impl Tenant {
    /// Those that have fared worst or are busiest, in order, and then those that are nearest to a limit.
    pub fn list(scheduler: &Scheduler, endings: &[&Ending]) -> Vec<Self> {
        let mut all = HashMap::<Arc<str>, Self>::default();
        for (name, endings) in by_tenant(endings) {
            all.entry(name).or_default().outcomes = Outcomes::of(&endings);
        }
        for (_, tracked) in scheduler.requests() {
            let tenant = all.entry(tracked.tenant.clone().unwrap_or_default()).or_default();
            if is_unplaced(&tracked) {
                tenant.queued += 1;
                tenant.longest_wait_ms = tenant.longest_wait_ms.max(tracked.arrived.elapsed().as_millis() as u64);
            } else {
                tenant.in_flight += 1;
            }
        }
        if all.keys().all(|name| name.is_empty()) {
            all.clear();
        }
        let mut near_limit = Vec::new();
        for (name, limits) in limits::by_tenant(scheduler) {
            near_limit.extend((near_limit.len() < LISTED).then(|| name.clone()));
            all.entry(name).or_default().limits = limits;
        }
        let mut tenants: Vec<_> = all.into_iter().map(|(name, tenant)| Self { name, ..tenant }).collect();
        tenants.sort_by_cached_key(|Self { name, in_flight, queued, outcomes: it, .. }| {
            (Reverse((it.requests - it.on_time + it.limited, in_flight + queued, it.requests)), name.clone())
        });
        let is_listed = |(place, tenant): &(usize, Self)| *place < LISTED || near_limit.contains(&tenant.name);
        tenants.into_iter().enumerate().filter(is_listed).map(|(_, tenant)| tenant).collect()
    }
}

pub fn by_tenant<'a>(endings: &[&'a Ending]) -> HashMap<Arc<str>, Vec<&'a Ending>> {
    let mut groups = HashMap::<_, Vec<_>>::default();
    endings
        .iter()
        .for_each(|&ending| groups.entry(ending.tenant.clone().unwrap_or_default()).or_default().push(ending));
    groups
}
