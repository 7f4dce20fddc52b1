//! Envoy's outlier detection, as a careful operator sets it: the defaults, but up to half of the pods may be out.

use std::time::Duration;

const IN_A_ROW: u32 = 5;
/// Each further ejection lasts this much longer, up to a limit.
const EJECTION: Duration = Duration::from_secs(30);
const LONGEST_EJECTION: Duration = Duration::from_secs(300);

#[derive(Clone, Copy, Default)]
struct Host {
    failures: u32,
    ejections: u32,
    out_until: Duration,
}

pub struct Outliers(Vec<Host>);

impl Outliers {
    pub fn new(pods: usize) -> Self {
        Self(vec![Host::default(); pods])
    }

    pub fn is_out(&self, pod: usize, now: Duration) -> bool {
        now < self.0[pod].out_until
    }

    /// A failure is a 5xx, a reset or a failed connection.
    pub fn note(&mut self, pod: usize, has_failed: bool, now: Duration) {
        let can_spare = (0..self.0.len()).filter(|&other| self.is_out(other, now)).count() < self.0.len() / 2;
        let host = &mut self.0[pod];
        host.failures = if has_failed && now >= host.out_until { host.failures + 1 } else { 0 };
        if host.failures >= IN_A_ROW && can_spare {
            let ejections = host.ejections + 1;
            *host = Host { failures: 0, ejections, out_until: now + (EJECTION * ejections).min(LONGEST_EJECTION) };
        }
    }
}
