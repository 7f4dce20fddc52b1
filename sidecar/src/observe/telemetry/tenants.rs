//! Requests and tokens by tenant and model.

use std::{
    cmp::Reverse,
    sync::Arc,
    time::{Duration, Instant},
};

use foldhash::HashMap;
use serde::Serialize;
use usher_wire::{
    Usage,
    bill::{self, Estimate},
};

use super::{
    cardinality::OTHER,
    exposition::Exposition,
    record::{Outcome, Record, is_unplaced},
};
use crate::scheduler::{Finish, RequestState, Scheduler};

/// So many pairs of a tenant and a model have series. Any more are counted as the tenant `other`.
const MAX_ACCOUNTS: usize = 2000;
/// An account that has not been used for this long makes room.
const IDLE_LIFE: Duration = Duration::from_secs(24 * 3600);

/// Only so many tenants have their open requests listed.
const BUSIEST: usize = 20;

type Name = Option<Arc<str>>;

#[derive(Clone, Debug, Default)]
pub struct Tenants {
    accounts: HashMap<(Name, Name), Account>,
}

#[derive(Clone, Debug)]
struct Account {
    last_used: Instant,
    requests: [u64; Outcome::ALL.len()],
    /// For each kind of token, the reported ones and the estimated.
    tokens: [[u64; 2]; bill::KINDS.len()],
}

impl Tenants {
    /// `model` is the label under which the request's model is counted.
    pub fn count(&mut self, model: Name, tracked: &RequestState, finish: &Finish, record: &Record) {
        let mut key = (tracked.tenant.clone(), model);
        let is_unprintable = key.0.as_ref().is_some_and(|tenant| tenant.contains(char::is_control));
        if is_unprintable || (self.accounts.len() >= MAX_ACCOUNTS && !self.accounts.contains_key(&key)) {
            key.0 = Some(OTHER.into());
        }
        let blank = || Account { last_used: record.arrived, requests: Default::default(), tokens: Default::default() };
        let account = self.accounts.entry(key).or_insert_with(blank);
        account.last_used = record.arrived;
        account.requests[record.outcome.unwrap_or(Outcome::Abandoned) as usize] += 1;

        // A response that began has used the engine, however it ended.
        let is_inference =
            tracked.request.prompt.bytes() > 0 || record.usage.prompt_tokens.is_some() || record.streamed;
        if tracked.first_byte.is_none() || !is_inference {
            return;
        }
        let usher_picker::Usage { prompt_tokens, cached_tokens, output_tokens } = record.usage;
        let estimate = Estimate {
            prompt_tokens: record.prompt_tokens.unwrap_or(0),
            cached_tokens: record.server().map_or(0, |server| server.cached_tokens),
            streamed: record.streamed,
            events: record.chunks,
            response_bytes: finish.response_bytes,
        };
        let counts = bill::counts(Usage { prompt_tokens, cached_tokens, output_tokens }, estimate);
        for (sums, count) in account.tokens.iter_mut().zip(counts) {
            sums[usize::from(count.is_estimate)] += u64::from(count.tokens);
        }
    }

    pub fn review(&mut self, now: Instant) {
        if self.accounts.len() >= MAX_ACCOUNTS {
            self.accounts.retain(|_, account| now.saturating_duration_since(account.last_used) < IDLE_LIFE);
        }
    }

    pub fn write(&self, out: &mut Exposition) {
        for ((tenant, model), account) in &self.accounts {
            let [tenant, model] = [("tenant", tenant), ("model", model)]
                .map(|(label, name)| (label, name.as_deref().unwrap_or_default()));
            for (outcome, count) in Outcome::ALL.into_iter().zip(account.requests).filter(|&(_, count)| count > 0) {
                let labels = [model, ("outcome", outcome.code()), tenant];
                out.counter("usher_tenant_requests_total", &labels, count, "A tenant's requests that have ended.");
            }
            for (kind, sums) in bill::KINDS.into_iter().zip(account.tokens) {
                for (source, sum) in ["reported", "estimated"].into_iter().zip(sums) {
                    let help = "A tenant's tokens. The cached ones are a part of the input.";
                    out.counter(
                        "usher_tenant_tokens_total",
                        &[model, ("source", source), tenant, ("type", kind)],
                        sum,
                        help,
                    );
                }
            }
        }
    }
}

/// What one tenant has open on this gateway.
#[derive(Debug, Default, Serialize)]
pub struct OpenRequests {
    name: Arc<str>,
    in_flight: usize,
    queued: usize,
    longest_wait_ms: u64,
}

impl OpenRequests {
    /// The tenants that have the most, in order.
    pub fn by_tenant(scheduler: &Scheduler) -> Vec<Self> {
        let mut tenants = HashMap::<_, Self>::default();
        for (_, tracked) in scheduler.requests() {
            let Some(name) = &tracked.tenant else { continue };
            let open = tenants.entry(name.clone()).or_insert_with(|| Self { name: name.clone(), ..Self::default() });
            if is_unplaced(&tracked) {
                open.queued += 1;
                open.longest_wait_ms = open.longest_wait_ms.max(tracked.arrived.elapsed().as_millis() as u64);
            } else {
                open.in_flight += 1;
            }
        }
        let mut tenants: Vec<_> = tenants.into_values().collect();
        tenants.sort_by_key(|open| (Reverse(open.in_flight + open.queued), open.name.clone()));
        tenants.truncate(BUSIEST);
        tenants
    }
}

#[cfg(test)]
mod tests {
    use usher_picker::Ending;

    use super::*;
    use crate::observe::telemetry::record::tests::{ID, candidate, finish, tracked};

    #[test]
    fn tenants_past_the_cap_are_counted_together_until_idle_ones_make_room() {
        let (mut tenants, end) = (Tenants::default(), finish(Ending::Served, 200));
        for serial in 0..3 * MAX_ACCOUNTS {
            let request =
                RequestState { tenant: Some(serial.to_string().into()), ..tracked(vec![candidate(1, 0, &[])], 0) };
            tenants.count(None, &request, &end, &Record::new(ID, &request, Some(&end)));
        }
        assert_eq!(tenants.accounts.len(), MAX_ACCOUNTS + 1);
        assert_eq!(tenants.accounts[&(Some(OTHER.into()), None)].requests[0], 2 * MAX_ACCOUNTS as u64);
        tenants.review(Instant::now() + IDLE_LIFE);
        assert!(tenants.accounts.is_empty());
    }
}
