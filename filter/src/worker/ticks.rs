//! The calls that belong to no request: reports, heartbeats and polls.
//!
//! They are made from the timer, or from the answer to one of them. The answer to a call made from a request's own
//! callback is dropped if that request ends.

use std::{mem, time::Duration};

use usher_wire::{CallKind, Fallback, HEARTBEAT_PERIOD, Heartbeat, Phase};

use super::{Worker, clock::REPORT_TICK};
use crate::{
    Host,
    link::{Link, Purpose},
};

/// How often a bypassed sidecar is tried.
const PROBE_PERIOD: Duration = Duration::from_millis(100);
const IDLE_TICK: Duration = Duration::from_millis(250);

impl Worker {
    pub fn tick(&mut self, host: &mut impl Host) {
        self.enrol(host);
        let now = host.now_us();
        self.time_stream_out(host, now);
        self.keep_deadlines(host, now);
        let bypassed = self.link.is_bypassed();
        let period = if bypassed { PROBE_PERIOD } else { HEARTBEAT_PERIOD };
        // Early by half a tick rather than late by a whole one; and a clock that steps back must not silence the VM.
        let due = |last: u64| Duration::from_micros(now.abs_diff(last)) + self.clock.period / 2 >= period;
        if self.clock.last_heartbeat_us.is_none_or(due) && !self.link.awaits(Purpose::Heartbeat) {
            self.clock.last_heartbeat_us = Some(now);
            self.shed_stalled_uploads(host, now);
            self.heartbeat(host);
        }
        self.poll(host);

        if self.has_reports() && mem::replace(&mut self.clock.reports_due, true) {
            let reports = self.take_reports();
            // A sidecar that is down learns what it needs from the first heartbeat that reaches it.
            if !bypassed {
                self.link.call(host, &self.config, Purpose::Report, (CallKind::Report, reports, Vec::new()));
            }
        }
        let idle = if bypassed { PROBE_PERIOD } else { IDLE_TICK };
        self.clock.set(host, if self.has_reports() { REPORT_TICK } else { idle });
    }

    /// Names this VM on its first use. Envoy also configures a VM that it only tries out, which must not be counted.
    pub(super) fn enrol(&mut self, host: &mut impl Host) {
        if !mem::replace(&mut self.clock.enrolled, true) {
            // The time tells reloads apart, and the count tells apart workers that start in the same microsecond.
            self.link = Link::new(host.now_us() << 12 | u64::from(host.add_vms(1)) & 0xfff);
        }
    }

    /// Keeps one poll open while any request waits.
    pub(super) fn poll(&mut self, host: &mut impl Host) {
        if self.waiting > 0 && !self.link.awaits(Purpose::Poll) {
            let kind = CallKind::Poll { received: mem::take(&mut self.outbox.verdicts_received) };
            let message = (kind, self.take_reports(), Vec::new());
            if self.link.call(host, &self.config, Purpose::Poll, message).is_none() {
                self.release_waiters(host, Fallback::SidecarFailed);
            }
        }
        self.clock.polling = self.waiting > 0;
    }

    fn heartbeat(&mut self, host: &mut impl Host) {
        let mut reports = self.take_reports();
        reports.retain(|report| report.end.is_some());
        for request in self.requests.values_mut().filter(|request| request.report.phase != Phase::Receiving) {
            request.locate(host);
            reports.push(request.report.clone());
        }
        let heartbeat = Heartbeat { generation: self.config.generation, siblings: host.add_vms(0) };
        self.link.call(host, &self.config, Purpose::Heartbeat, (CallKind::Heartbeat(heartbeat), reports, Vec::new()));
    }

    /// Uploads that have stopped must not use up the budget of those that move.
    fn shed_stalled_uploads(&mut self, host: &mut impl Host, now: u64) {
        if self.budget_used > self.config.buffer_budget_bytes.get() / 2 {
            let stalled: Vec<_> = self
                .requests
                .iter_mut()
                .filter_map(|(&context, request)| request.is_stalled(now).then_some(context))
                .collect();
            for context in stalled {
                self.release(host, context, |worker, host| worker.fall_back(host, context, Fallback::BufferFull));
            }
        }
    }

    fn has_reports(&self) -> bool {
        !(self.outbox.changed.is_empty() && self.outbox.finished.is_empty())
    }
}
