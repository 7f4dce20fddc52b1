//! The one diagnosis of a gateway, which `usher doctor`, `usher status`, the page and the alerts all show.
//!
//! For each model it starts from what clients get, and then looks for the cause. A healthy gateway has no finding, so a
//! setting that merely could be better is one only when the traffic shows its cost.

mod balance;
mod caches;
mod capacity;
mod finding;
mod pods;
#[cfg(test)]
#[cfg(feature = "simulator")]
mod scenarios;
mod scope;

use std::{cmp::Reverse, fmt, time::Instant};

use parking_lot::Mutex;
use serde::Serialize;

use self::{
    balance::Balance,
    finding::names,
    scope::{Scope, has_share, is_lost},
};
pub use self::{
    capacity::advice,
    finding::{Finding, Severity},
};
use super::telemetry::{Ending, Exposition, Fate, Outcomes, Pool, Telemetry, Tenant, by_tenant};
use crate::{scheduler::Scheduler, sources::replicas::Sharing};

/// Looks at a part of the gateway that the pool does not show.
pub type Check = Box<dyn Fn() -> Option<Finding> + Send + Sync>;

pub struct Findings {
    checks: Vec<Check>,
    balance: Mutex<Balance>,
    /// Those of the last look.
    last: Mutex<Vec<Finding>>,
}

#[derive(Debug, Serialize)]
pub struct Diagnosis {
    findings: Vec<Finding>,
    outcomes: Outcomes,
    #[serde(flatten)]
    pool: Pool,
    tenants: Vec<Tenant>,
}

impl Findings {
    pub fn new(checks: Vec<Check>) -> Self {
        Self { checks, balance: Mutex::default(), last: Mutex::default() }
    }

    /// Call this every few seconds, for the metrics. Some things are findings only when they last.
    pub fn watch(&self, pool: &Pool, telemetry: &Telemetry, now: Instant) {
        let endings = telemetry.endings();
        let (endings, seconds) = endings.recent(now);
        let scopes = Scope::all(pool, &endings, seconds);
        self.balance.lock().watch(&scopes, now);
        *self.last.lock() = self.list(pool, &scopes, &endings, telemetry);
    }

    pub fn write(&self, out: &mut Exposition) {
        for Finding { code, severity, model, .. } in &*self.last.lock() {
            let labels =
                [("code", &**code), ("model", model.as_deref().unwrap_or_default()), ("severity", severity.code())];
            out.gauge("usher_finding", &labels, 1.0, "1 for each thing that usher doctor would report.");
        }
    }

    pub fn diagnose(&self, mut pool: Pool, telemetry: &Telemetry, scheduler: &Scheduler) -> Diagnosis {
        let endings = telemetry.endings();
        let (endings, seconds) = endings.recent(Instant::now());
        let scopes = Scope::all(&pool, &endings, seconds);
        let findings = self.list(&pool, &scopes, &endings, telemetry);
        let advised = |outcomes: Outcomes, scope: Option<&Scope>| Outcomes {
            advice: outcomes.slowest.map(|times| capacity::advice_for(&times, scope)).unwrap_or_default(),
            ..outcomes
        };

        let mut tenants = Tenant::list(scheduler, &endings);
        for Tenant { name, outcomes, .. } in &mut tenants {
            let most_used = scopes.iter().max_by_key(|scope| scope.requests_of(name));
            *outcomes = advised(std::mem::take(outcomes), most_used);
        }
        let outcomes = advised(Outcomes::of(&endings), scopes.first().filter(|scope| scope.is_whole_pool));
        let of_scope = |scope: &Scope| {
            let outcomes = advised(Outcomes::of(&scope.endings), Some(scope));
            Vec::from_iter(scope.names.iter().map(|&name| (name.clone(), outcomes.clone())))
        };
        let mut by_model: foldhash::HashMap<_, _> = scopes.iter().flat_map(of_scope).collect();
        pool.models.iter_mut().for_each(|model| model.outcomes = by_model.remove(&model.name).unwrap_or_default());
        for pod in &mut pool.endpoints {
            let reasons: Vec<_> = findings.iter().filter_map(|finding| finding.pods.0.get(&pod.name)).collect();
            reasons.into_iter().for_each(|reason| pod.warn(reason));
        }
        Diagnosis { findings, outcomes, pool, tenants }
    }

    /// Errors come first. Among equals the gateway's own do, and then those of the model that suffers most.
    fn list(&self, pool: &Pool, scopes: &[Scope], endings: &[&Ending], telemetry: &Telemetry) -> Vec<Finding> {
        let mut findings: Vec<_> = self.checks.iter().filter_map(|check| check()).collect();
        let mut scopes: Vec<_> = scopes.iter().filter(|_| pool.total.is_some()).collect();
        scopes.sort_by_cached_key(|it| Reverse((it.count(is_lost), it.count(scope::is_late), it.queue.requests)));
        let (surprises, divergence) = (telemetry.surprises(), telemetry.divergence());
        for scope in scopes {
            let caches = caches::find(scope, &surprises, &divergence);
            findings.extend(of_model(scope, self.balance.lock().find(scope, telemetry.sharing()), caches));
        }
        findings
            .extend([discovery(pool), limited(endings), sharing(telemetry), config(telemetry)].into_iter().flatten());
        findings.sort_by_key(|finding| finding.severity);
        findings
    }
}

/// In the order in which each would explain those after it. The first also says what clients get.
fn of_model(scope: &Scope, balance: Vec<Finding>, caches: Vec<Finding>) -> Vec<Finding> {
    let mut findings: Vec<_> = pods::faults(scope).chain(balance).chain(pods::slow(scope)).collect();
    let (before, after) = if caches::are_costly(scope, &caches) { (caches, Vec::new()) } else { (Vec::new(), caches) };
    findings.extend(before.into_iter().chain(capacity::find(scope)));
    if scope.loses(is_lost) && findings.iter().all(|finding| finding.severity != Severity::Error) {
        let fix = "/debug/picks?only=failed lists them, each with its reason.";
        findings.insert(0, Finding::error("requests_lost", "No pod that is in the pool now was the cause.", fix));
    }
    if let Some((first, harm)) = findings.first_mut().zip(scope.harm()) {
        *first =
            Finding { problem: format!("{harm} {}", first.problem), ..first.clone() }.error_if(scope.loses(is_lost));
    }
    let all = findings.into_iter().chain(after).chain(pods::blind_spots(scope));
    all.map(|finding| Finding { model: scope.model.cloned(), ..finding }).collect()
}

fn discovery(pool: &Pool) -> Option<Finding> {
    let problem = format!("The list of pods is incomplete, empty or old: {}", pool.problem.as_ref()?);
    let fix = "Check the selector, the file or the names that give the pods, and usher's right to read them.";
    Some(Finding::warning("discovery", problem, fix))
}

/// The operator has asked for these refusals, so they are no error.
fn limited(endings: &[&Ending]) -> Option<Finding> {
    let mut tenants = Vec::from_iter(by_tenant(endings));
    tenants.retain(|(_, endings)| has_share(endings, 0.1, |fate| fate == Fate::Limited));
    tenants.sort_by(|a, b| a.0.cmp(&b.0));
    let names = names(tenants.iter().map(|(name, _)| if name.is_empty() { "those without a tenant" } else { name }))?;
    let fix = "Raise the limit, or have the clients send less. The page shows which limit it is.";
    Some(Finding::warning("tenant_limited", format!("A limit refuses many requests of {names}."), fix))
}

fn sharing(telemetry: &Telemetry) -> Option<Finding> {
    let problem = "The state store does not work, so the replicas share nothing and miss each other's caches.";
    matches!(telemetry.sharing(), Some(Sharing { is_up: false, failures: 1.., .. }))
        .then(|| Finding::warning("sharing_down", problem, "Check --state-url. The log has the cause."))
}

fn config(telemetry: &Telemetry) -> Option<Finding> {
    let problem =
        format!("The config file has a mistake, so the last good one is in use: {}", telemetry.config_error()?);
    Some(Finding::warning("config_mistake", problem, "Correct the file. A new gateway will not start with it."))
}

impl fmt::Debug for Findings {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.debug_struct("Findings").field("balance", &self.balance).finish_non_exhaustive()
    }
}
