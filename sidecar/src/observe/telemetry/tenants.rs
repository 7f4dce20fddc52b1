//! Requests and tokens by tenant and model.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use foldhash::HashMap;
use usher_api::Counts;
use usher_scheduler::Charge;

use super::{
    cardinality::OTHER,
    exposition::Exposition,
    record::{Outcome, Record},
};

/// So many pairs of a tenant and a model have series. Any more are counted as the tenant `other`.
pub const MAX_ACCOUNTS: usize = 2000;
/// An account that has not been used for this long makes room.
const IDLE_LIFE: Duration = Duration::from_secs(24 * 3600);

type Name = Option<Arc<str>>;

#[derive(Clone, Debug, Default)]
pub struct Tenants {
    accounts: HashMap<(Name, Name), Account>,
    has_overflowed: bool,
    has_said_so: bool,
}

#[derive(Clone, Debug)]
struct Account {
    last_used: Instant,
    requests: [u64; Outcome::ALL.len()],
    tokens: Tokens,
    /// Those that a service outside the pool has counted.
    overflowed: Option<Tokens>,
}

/// For each kind of token, the reported ones and the estimated.
type Tokens = [[u64; 2]; 3];

impl Tenants {
    /// `model` is the label under which the request's model is counted.
    pub fn count(&mut self, model: Name, record: &Record) {
        let account = self.account(record.tenant.clone(), model, record.arrived);
        account.last_used = record.arrived;
        account.requests[record.outcome.unwrap_or(Outcome::Abandoned) as usize] += 1;
    }

    pub fn charge(&mut self, model: Name, charge: &Charge, now: Instant) {
        let account = self.account(charge.tenant.clone(), model, now);
        let tokens =
            if charge.has_overflowed { account.overflowed.get_or_insert_default() } else { &mut account.tokens };
        for (sums, (_, count)) in tokens.iter_mut().zip(charge.counts.by_kind()) {
            sums[usize::from(count.is_estimate)] += u64::from(count.tokens);
        }
    }

    fn account(&mut self, tenant: Name, model: Name, now: Instant) -> &mut Account {
        let mut key = (tenant, model);
        let lacks_room = self.accounts.len() >= MAX_ACCOUNTS && !self.accounts.contains_key(&key);
        self.has_overflowed |= lacks_room;
        if lacks_room || key.0.as_ref().is_some_and(|tenant| tenant.contains(char::is_control)) {
            key.0 = Some(OTHER.into());
        }
        self.accounts.entry(key).or_insert(Account {
            last_used: now,
            requests: Default::default(),
            tokens: Default::default(),
            overflowed: None,
        })
    }

    /// Makes room. Returns whether it is news that there has been none.
    pub fn review(&mut self, now: Instant) -> bool {
        if self.accounts.len() >= MAX_ACCOUNTS {
            self.accounts.retain(|_, account| now.saturating_duration_since(account.last_used) < IDLE_LIFE);
        }
        self.has_overflowed && !std::mem::replace(&mut self.has_said_so, true)
    }

    pub fn write(&self, out: &mut Exposition) {
        for ((tenant, model), account) in &self.accounts {
            let [tenant, model] = [("tenant", tenant), ("model", model)]
                .map(|(label, name)| (label, name.as_deref().unwrap_or_default()));
            for (outcome, count) in Outcome::ALL.into_iter().zip(account.requests).filter(|&(_, count)| count > 0) {
                let labels = [model, ("outcome", outcome.code()), tenant];
                out.counter("usher_tenant_requests_total", &labels, count, "A tenant's requests that have ended.");
            }
            let mut write = |name, tokens: Tokens, help| {
                for ((kind, _), sums) in Counts::default().by_kind().into_iter().zip(tokens) {
                    for (source, sum) in ["reported", "estimated"].into_iter().zip(sums) {
                        out.counter(name, &[model, ("source", source), tenant, ("type", kind)], sum, help);
                    }
                }
            };
            write(
                "usher_tenant_tokens_total",
                account.tokens,
                "A tenant's tokens. The cached ones are a part of the input.",
            );
            if let Some(tokens) = account.overflowed {
                write("usher_tenant_overflow_tokens_total", tokens, "A tenant's tokens on services outside the pool.");
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use usher_picker::Ending;
    use usher_scheduler::RequestState;

    use super::*;
    use crate::observe::telemetry::record::tests::{ID, candidate, finish, tracked};

    #[test]
    fn tenants_past_the_cap_are_counted_together_until_idle_ones_make_room() {
        let (mut tenants, end) = (Tenants::default(), finish(Ending::Served, 200));
        for serial in 0..3 * MAX_ACCOUNTS {
            let request =
                RequestState { tenant: Some(serial.to_string().into()), ..tracked(vec![candidate(1, 0, &[])], 0) };
            tenants.count(None, &Record::new(ID, &request, Some(&end)));
        }
        assert_eq!(tenants.accounts.len(), MAX_ACCOUNTS + 1);
        assert_eq!(tenants.accounts[&(Some(OTHER.into()), None)].requests[0], 2 * MAX_ACCOUNTS as u64);
        assert_eq!([Instant::now(), Instant::now() + IDLE_LIFE].map(|now| tenants.review(now)), [true, false]);
        assert!(tenants.accounts.is_empty());
    }
}
