//! Keeps tenants within their limits. A request reserves an estimate on its arrival, and is settled on the engine's count.
//!
//! Replicas announce what they have spent on a stream that all of them read in the same order. A request that is a small part
//! of what is left goes at once. Any other is announced as a claim, and judged when that announcement comes back: every
//! earlier claim has been seen by then, and every later one will see it.

mod account;
mod estimate;
mod limits;
mod link;
mod sharing;
mod spending;
#[cfg(test)]
mod tests;

use std::{
    collections::VecDeque,
    sync::Arc,
    time::{Duration, Instant},
};

use foldhash::{HashMap, HashSet};
use usher_api::{Counts, Refusal};
use usher_picker::RequestId;

pub(crate) use self::account::REFUSAL_CODE;
use self::{
    account::{Account, Claim, View},
    link::Link,
};
pub use self::{
    estimate::Size,
    limits::{Limit, LimitTable, Limits},
    sharing::Announcement,
    spending::DAY_S,
};

/// A claim waits this long for the store, or for the report that another request has ended. A client that sends its next
/// request at once may be quicker than that report.
const PATIENCE: Duration = Duration::from_millis(250);
/// The replicas together may admit one part in so many of what is left before they have told each other.
const UNTOLD_PARTS: u64 = 20;

type Tenant = Option<Arc<str>>;
pub(crate) type Ruling = Result<Option<Reservation>, Refusal>;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Reservation {
    size: Size,
    tokens: u64,
    at: u64,
    /// Whether those tokens have been spent already, as for a response whose count comes much later.
    is_paid: bool,
}

/// How much of one limit a tenant has used.
#[derive(Clone, Debug, PartialEq)]
pub struct Standing {
    pub tenant: Tenant,
    pub limit: Limit,
    pub size: u64,
    pub used: u64,
}

#[derive(Debug)]
pub struct Budgets {
    table: Arc<LimitTable>,
    accounts: HashMap<Tenant, Account>,
    /// No other sidecar has had this number.
    sidecar: u64,
    /// `None` without a store.
    link: Option<Link>,
    /// A moment, and its time since 1970.
    clock: (Instant, Duration),
    deadlines: VecDeque<(Instant, Tenant)>,
    rulings: VecDeque<(RequestId, Ruling)>,
    /// The tenants whose claims may now fit.
    unreviewed: Vec<Tenant>,
    unannounced: HashSet<Tenant>,
    is_announcement_urgent: bool,
    /// The tenants that may be at a limit.
    suspects: HashSet<Tenant>,
}

impl Budgets {
    pub fn new(sidecar: u64, is_shared: bool, now: Instant) -> Self {
        Self {
            table: Arc::default(),
            accounts: HashMap::default(),
            sidecar,
            link: is_shared.then(Link::default),
            clock: (now, Duration::ZERO),
            deadlines: VecDeque::new(),
            rulings: VecDeque::new(),
            unreviewed: Vec::new(),
            unannounced: HashSet::default(),
            is_announcement_urgent: false,
            suspects: HashSet::default(),
        }
    }

    pub fn table(&self) -> &Arc<LimitTable> {
        &self.table
    }

    /// What has been spent still counts.
    pub fn set_table(&mut self, table: Arc<LimitTable>) {
        self.table = table;
    }

    /// Call this now and then, since the wall clock may be set.
    pub fn set_clock(&mut self, now: Instant, since_1970: Duration) {
        let (_, before) = std::mem::replace(&mut self.clock, (now, since_1970));
        let second = since_1970.as_secs();
        if before.as_secs() / DAY_S != second / DAY_S {
            self.accounts.retain(|_, account| {
                account.others.retain(|_, other| !other.is_void(second));
                !(account.own.is_void(second) && account.others.is_empty() && account.claims.is_empty())
            });
        }
    }

    /// A tenant has used at least so many tokens today through this `sidecar`, which may be gone. `cached` are among them.
    pub fn recall(&mut self, tenant: Tenant, sidecar: u64, (tokens, cached): (u64, u64), now: Instant) {
        let Some(view) = self.view(&tenant, now) else { return };
        let account = self.accounts.entry(tenant.clone()).or_default();
        let spending =
            if sidecar == self.sidecar { &mut account.own } else { account.others.entry(sidecar).or_default() };
        spending.recall(view.limits.weigh(tokens, cached), view.now);
        self.changed(&tenant);
    }

    /// The tenants that have used some of a limit.
    pub fn standings(&self, now: Instant) -> Vec<Standing> {
        let mut standings = Vec::new();
        for (tenant, account) in &self.accounts {
            let Some(view) = self.view(tenant, now) else { continue };
            let used = |limit| account.used(limit, View { multiple: 1, ..view });
            standings.extend(view.limits.iter().map(|(limit, size)| Standing {
                tenant: tenant.clone(),
                limit,
                size,
                used: used(limit),
            }));
        }
        standings
    }

    /// The tenants that have no room for the smallest request, each with its refusal.
    pub fn barred(&mut self, now: Instant) -> Vec<(Option<String>, Refusal)> {
        let refusal = |tenant| {
            let (view, account) = self.view(tenant, now).zip(self.accounts.get(tenant))?;
            Some((tenant.clone(), account.refusal(account.obstacle(1, view)?, 1, view)))
        };
        let barred: Vec<_> = self.suspects.iter().filter_map(refusal).collect();
        self.suspects = barred.iter().map(|(tenant, _)| tenant.clone()).collect();
        barred.into_iter().map(|(tenant, refusal)| (tenant.as_deref().map(String::from), refusal)).collect()
    }
}

/// The life of a request.
impl Budgets {
    pub(crate) fn has_limits(&self, tenant: &Tenant) -> bool {
        self.table.of(tenant.as_deref()).is_some()
    }

    /// The ruling comes from [`Self::next_ruling`], as a rule at once.
    pub(crate) fn claim(&mut self, id: RequestId, tenant: &Tenant, size: Size, now: Instant) {
        let account = self.accounts.entry(tenant.clone()).or_default();
        let deadline = now + PATIENCE;
        account.claims.push_back(Claim {
            id,
            size,
            tokens: account.estimator.tokens(size),
            deadline,
            announced_in: None,
        });
        self.changed(tenant);
        self.review(tenant, now);
        if self.accounts.get(tenant).is_some_and(|account| !account.claims.is_empty()) {
            self.deadlines.push_back((deadline, tenant.clone()));
        }
    }

    /// A request that has no ruling yet does not need one any more.
    pub(crate) fn withdraw(&mut self, id: RequestId, tenant: &Tenant) {
        self.accounts.get_mut(tenant).into_iter().for_each(|account| account.claims.retain(|claim| claim.id != id));
    }

    /// For a request that has gone ahead without a ruling.
    pub(crate) fn reserve(&mut self, tenant: &Tenant, size: Size, now: Instant) -> Option<Reservation> {
        let at = self.view(tenant, now)?.now;
        let account = self.accounts.entry(tenant.clone()).or_default();
        let tokens = account.estimator.tokens(size);
        account.own.reserve(tokens, at);
        self.changed(tenant);
        Some(Reservation { size, tokens, at, is_paid: false })
    }

    /// The request has ended. No claim is judged by the room that this makes before [`Self::next_ruling`], so that there
    /// is time to call [`Self::spend`].
    pub(crate) fn release(&mut self, tenant: &Tenant, reservation: Reservation) {
        self.changed(tenant);
        self.accounts.get_mut(tenant).into_iter().for_each(|it| it.own.release(reservation.tokens, reservation.at));
    }

    /// Spends all of a reservation that has been released, since the engine goes on with its request.
    pub(crate) fn prepay(&mut self, tenant: &Tenant, reservation: &mut Reservation, now: Instant) {
        let second = self.second(now);
        let Reservation { tokens, at, .. } = *reservation;
        self.accounts.get_mut(tenant).into_iter().for_each(|it| it.own.spend(tokens, (tokens, at), second));
        reservation.is_paid = true;
    }

    pub(crate) fn spend(
        &mut self,
        tenant: &Tenant,
        reservation: Option<Reservation>,
        counts: Counts,
        is_whole: bool,
        now: Instant,
    ) {
        let Some(view) = self.view(tenant, now) else { return };
        let account = self.accounts.entry(tenant.clone()).or_default();
        let input = view.limits.weigh(counts.input.tokens.into(), counts.cached.tokens.into());
        let output = u64::from(counts.output.tokens);
        match reservation {
            Some(Reservation { tokens, is_paid: true, .. }) => {
                account.own.spend((input + output).saturating_sub(tokens), (0, view.now), view.now);
            }
            Some(Reservation { tokens, at, .. }) => account.own.spend(input + output, (tokens, at), view.now),
            None => account.own.spend(input + output, (0, view.now), view.now),
        }
        if let Some(reservation) = reservation.filter(|_| is_whole && !counts.input.is_estimate) {
            account.estimator.learn(reservation.size, input, output);
        }
        self.changed(tenant);
    }

    /// What a tenant has spent or claimed through this sidecar is not what it was.
    fn changed(&mut self, tenant: &Tenant) {
        self.unannounced.extend(self.link.as_ref().map(|_| tenant.clone()));
        self.suspects.insert(tenant.clone());
        self.unreviewed.push(tenant.clone());
    }

    pub(crate) fn next_ruling(&mut self, now: Instant) -> Option<(RequestId, Ruling)> {
        while let Some((_, tenant)) = self.deadlines.pop_front_if(|(deadline, _)| *deadline <= now) {
            self.unreviewed.push(tenant);
        }
        while let Some(tenant) = self.unreviewed.pop() {
            self.review(&tenant, now);
        }
        self.rulings.pop_front()
    }

    pub(crate) fn next_deadline(&self) -> Option<Instant> {
        self.deadlines.front().map(|&(deadline, _)| deadline)
    }

    /// Rules on a tenant's claims, in order, up to the first that must wait.
    fn review(&mut self, tenant: &Tenant, now: Instant) {
        let view = self.view(tenant, now);
        let Some(account) = self.accounts.get_mut(tenant) else { return };
        while let Some(&claim) = account.claims.front() {
            let Some(ruling) = view.map_or(Some(Ok(None)), |view| judge(account, claim, view, self.link.as_ref(), now))
            else {
                self.is_announcement_urgent |=
                    self.link.is_some() && account.claims.iter().any(|it| it.announced_in.is_none());
                break;
            };
            account.claims.pop_front();
            ruling.iter().flatten().for_each(|reservation| account.own.reserve(reservation.tokens, reservation.at));
            self.rulings.push_back((claim.id, ruling));
            self.unannounced.extend(self.link.as_ref().map(|_| tenant.clone()));
        }
    }

    /// While the store is down, each replica has an equal share of what was left. `None` for a tenant without limits.
    fn view(&self, tenant: &Tenant, now: Instant) -> Option<View> {
        let cut = self.link.as_ref().filter(|link| !link.is_up(now));
        let limits = self.table.of(tenant.as_deref())?;
        Some(View { limits, now: self.second(now), multiple: cut.map_or(1, Link::replicas), is_cut_off: cut.is_some() })
    }

    fn second(&self, now: Instant) -> u64 {
        (self.clock.1 + now.saturating_duration_since(self.clock.0)).as_secs()
    }
}

/// `None` while the claim must wait.
fn judge(account: &Account, claim: Claim, mut view: View, link: Option<&Link>, now: Instant) -> Option<Ruling> {
    let is_overdue = claim.deadline <= now;
    let is_unconfirmed =
        |link: &&Link| !view.is_cut_off && !claim.announced_in.is_some_and(|it| link.has_confirmed(it));
    let mut must_ask = false;
    match link.filter(is_unconfirmed).map(Link::replicas) {
        Some(replicas) if is_overdue => view.multiple = replicas,
        Some(replicas) => {
            must_ask = !account.has_room_to_spare(claim.tokens, View { multiple: replicas * UNTOLD_PARTS, ..view })
        }
        None => {}
    }
    let needed = account.needs(&claim, view);
    match account.obstacle(needed, view) {
        Some((Limit::Concurrent, 1..)) if !is_overdue => None,
        Some(obstacle) => Some(Err(account.refusal(obstacle, needed, view))),
        None if must_ask => None,
        None => Some(Ok(Some(Reservation { size: claim.size, tokens: claim.tokens, at: view.now, is_paid: false }))),
    }
}
