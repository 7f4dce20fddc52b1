//! What is costing a gateway, as `usher doctor`, `usher status` and the page all show it.
//!
//! A finding is worked out when somebody asks. A healthy gateway has none, so a setting that merely could be better is
//! one only when the traffic shows its cost.

mod balance;
mod caches;
mod finding;
mod pods;

use std::{fmt, time::Instant};

use parking_lot::Mutex;

use self::balance::Balance;
pub use self::finding::{Finding, Severity};
use super::telemetry::{Pool, Telemetry};

/// Looks at a part of the gateway that the pool does not show.
pub type Check = Box<dyn Fn() -> Option<Finding> + Send + Sync>;

pub struct Findings {
    checks: Vec<Check>,
    balance: Mutex<Balance>,
}

impl Findings {
    pub fn new(checks: Vec<Check>) -> Self {
        Self { checks, balance: Mutex::default() }
    }

    /// Call this every few seconds: some things are findings only when they last.
    pub fn watch(&self, pool: &Pool) {
        self.balance.lock().watch(pool, Instant::now());
    }

    /// The worst come first.
    pub fn list(&self, pool: &Pool, telemetry: &Telemetry) -> Vec<Finding> {
        let mut findings: Vec<_> = self.checks.iter().filter_map(|check| check()).collect();
        findings.extend(pods::find(pool));
        findings.extend(caches::find(pool, &telemetry.surprises(), &telemetry.divergence()));
        findings.extend(self.balance.lock().find(pool, telemetry.sharing()));
        findings.extend(telemetry.config_error().map(|cause| {
            let problem = format!("The config file has a mistake, so the last good one is in use: {cause}");
            Finding::warning("config_mistake", problem, "Correct the file. A gateway that restarts will not accept it.")
        }));
        findings.sort_by_key(|finding| finding.severity);
        findings
    }
}

impl fmt::Debug for Findings {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.debug_struct("Findings").field("balance", &self.balance).finish_non_exhaustive()
    }
}
