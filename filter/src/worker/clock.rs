//! The VM's one timer.

use std::{mem, time::Duration};

use crate::Host;

/// A report rides on the next ask if one comes within a tick or two. A call of its own costs as much as a request.
pub const REPORT_TICK: Duration = Duration::from_millis(5);

#[derive(Debug, Default)]
pub struct Clock {
    pub period: Duration,
    pub enrolled: bool,
    pub polling: bool,
    /// Whether the reports in the outbox were already there at the last tick, or started the timer.
    pub reports_due: bool,
    pub last_heartbeat_us: Option<u64>,
}

impl Clock {
    pub fn start(host: &mut impl Host) -> Self {
        let mut clock = Self::default();
        clock.set(host, REPORT_TICK);
        clock
    }

    pub fn tick_within(&mut self, host: &mut impl Host, period: Duration) {
        self.set(host, self.period.min(period));
    }

    pub fn report_soon(&mut self, host: &mut impl Host) {
        self.reports_due |= self.period > REPORT_TICK;
        self.tick_within(host, REPORT_TICK);
    }

    pub fn reported(&mut self) {
        self.reports_due = false;
    }

    /// Setting a period restarts the timer, so the same one is not set twice.
    pub fn set(&mut self, host: &mut impl Host, period: Duration) {
        if mem::replace(&mut self.period, period) != period {
            host.tick_every(period);
        }
    }
}
