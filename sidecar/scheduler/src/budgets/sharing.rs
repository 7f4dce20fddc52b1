//! What replicas tell each other of their tenants' spending.

use std::time::Instant;

use serde::{Deserialize, Serialize};

use super::{Budgets, Tenant, spending::Spending};

/// Each spending is whole, and replaces the one before it. So one that is lost is made good by the next.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Announcement {
    sidecar: u64,
    number: u64,
    spendings: Vec<(Tenant, Spending)>,
}

impl Budgets {
    /// Whether a claim waits for an announcement that has not been asked for.
    pub(crate) fn take_urgency(&mut self) -> bool {
        std::mem::take(&mut self.is_announcement_urgent)
    }

    /// The next announcement will have every tenant.
    pub fn announce_all(&mut self) {
        self.unannounced.extend(self.accounts.keys().cloned());
        self.is_announcement_urgent = true;
    }

    /// `None` if there is nothing to say.
    pub fn announce(&mut self, now: Instant) -> Option<Announcement> {
        let link = self.link.as_mut().filter(|link| !self.unannounced.is_empty() || link.is_heartbeat_due(now))?;
        let number = link.next_number(now);
        let tenants: Vec<_> = self.unannounced.drain().collect();
        let spendings =
            tenants.into_iter().filter_map(|tenant| Some((self.with_claims(&tenant, number, now)?, tenant)));
        let spendings = spendings.map(|(spending, tenant)| (tenant, spending)).collect();
        Some(Announcement { sidecar: self.sidecar, number, spendings })
    }

    /// A tenant's spending as it will be if its claims are granted, as many as there seems to be room for.
    fn with_claims(&mut self, tenant: &Tenant, number: u64, now: Instant) -> Option<Spending> {
        let view = self.view(tenant, now)?;
        let account = self.accounts.get_mut(tenant)?;
        let granted = account.own.clone();
        let mut claims = std::mem::take(&mut account.claims);
        for claim in &mut claims {
            let fits = account.obstacle(account.needs(claim, view), view).is_none();
            claim.announced_in = fits.then(|| claim.announced_in.unwrap_or(number));
            fits.then(|| account.own.reserve(claim.tokens, view.now));
        }
        account.claims = claims;
        Some(std::mem::replace(&mut account.own, granted))
    }

    /// Takes the announcements of all replicas, this one's too, in the stream's order. One that `is_past` was made before this
    /// sidecar connected, perhaps by one that is gone.
    pub fn receive(&mut self, Announcement { sidecar, number, spendings }: Announcement, is_past: bool, now: Instant) {
        let second = self.second(now);
        let Some(link) = &mut self.link else { return };
        let is_own = sidecar == self.sidecar;
        if is_own {
            let was_up = link.is_up(now);
            if is_past || !link.echo(number, now) {
                return;
            }
            if link.drop_silent(now) {
                let others = self.accounts.values_mut().flat_map(|account| &mut account.others);
                others.filter(|(peer, _)| !link.knows(**peer)).for_each(|(_, spending)| spending.abandon());
            }
            (!was_up).then(|| self.announce_all());
        } else if !is_past && link.hear(sidecar, now) {
            self.announce_all();
        }

        for (tenant, mut spending) in spendings {
            let account = self.accounts.entry(tenant.clone()).or_default();
            if is_own {
                account.announced = spending;
            } else {
                let known = account.others.entry(sidecar).or_default();
                spending.recall(known.today(second), second);
                is_past.then(|| spending.abandon());
                *known = spending;
            }
            // Room that another replica has made is for a claim that this one has yet to announce.
            self.unannounced.extend((!is_own && !account.claims.is_empty()).then(|| tenant.clone()));
            self.review(&tenant, now);
            self.suspects.insert(tenant);
        }
    }
}
