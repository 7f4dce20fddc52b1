//! The calls that belong to no request: reports, heartbeats and polls.
//!
//! They are made from the timer, or from the answer to one of them. The answer to a call made from a request's own
//! callback is dropped if that request ends.

use std::{mem, time::Duration};

use usher_wire::{CallKind, HEARTBEAT_PERIOD, Heartbeat, Phase, Unpicked};

use super::{Worker, clock::REPORT_TICK};
use crate::{Host, Sum, link::Purpose, request::Lingering};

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
            self.review_memory(host, now);
            self.shed_stalled_uploads(host, now);
            self.heartbeat(host);
        }
        self.poll(host);

        if self.has_reports() && mem::replace(&mut self.clock.reports_due, true) {
            let reports = self.take_reports();
            // A sidecar that is down learns of open requests from the first heartbeat that reaches it.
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
            let siblings = host.add_to(Sum::Vms, 1);
            self.link.vm = host.now_us() << 12 | siblings & 0xfff;
            self.memory.set_workers(siblings);
        }
    }

    /// Keeps one poll open while any request waits.
    pub(super) fn poll(&mut self, host: &mut impl Host) {
        if self.waiting > 0 && !self.link.awaits(Purpose::Poll) {
            let kind = CallKind::Poll { received: mem::take(&mut self.outbox.verdicts_received) };
            let message = (kind, self.take_reports(), Vec::new());
            if self.link.call(host, &self.config, Purpose::Poll, message).is_none() {
                self.release_waiters(host, Unpicked::SidecarFailed);
            }
        }
        self.clock.polling = self.waiting > 0;
    }

    fn heartbeat(&mut self, host: &mut impl Host) {
        self.take_reports();
        let mut reports: Vec<_> = self.link.finals.on_their_way().cloned().collect();
        for request in self.requests.values_mut().filter(|request| request.report.phase != Phase::Receiving) {
            request.locate(host);
            reports.push(request.report.clone());
        }
        let siblings = host.add_to(Sum::Vms, 0);
        self.memory.set_workers(siblings);
        let heartbeat = Heartbeat { generation: self.config.generation, siblings: siblings as u32 };
        self.link.call(host, &self.config, Purpose::Heartbeat, (CallKind::Heartbeat(heartbeat), reports, Vec::new()));
    }

    /// Stops counting the bodies that endpoints must have read by now, and learns what the other workers hold.
    fn review_memory(&mut self, host: &mut impl Host, now: u64) {
        let mut flushed = Vec::new();
        for (&context, request) in &mut self.requests {
            if matches!(request.lingers, Lingering::Until(time) if time <= now) {
                request.lingers = Lingering::No;
                flushed.push(context);
            }
        }
        flushed.into_iter().for_each(|context| self.recount(host, context));
        self.memory.share(host);
    }

    /// Uploads that have stopped must not use up the budget of those that move.
    fn shed_stalled_uploads(&mut self, host: &mut impl Host, now: u64) {
        if self.inspected_bytes > self.config.buffer_budget_bytes.get() / 2 || !self.memory.allows_retry(usize::MAX) {
            let stalled: Vec<_> = self
                .requests
                .iter_mut()
                .filter_map(|(&context, request)| request.is_stalled(now).then_some(context))
                .collect();
            for context in stalled {
                self.release(host, context, |worker, host| worker.fall_back(host, context, Unpicked::BufferFull));
            }
        }
    }

    fn has_reports(&self) -> bool {
        !self.outbox.changed.is_empty() || self.link.has_finals_to_send()
    }
}
