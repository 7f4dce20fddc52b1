//! Relaying streams under a time limit, and ending the requests that pass theirs.

use std::{mem, time::Duration};

use usher_api::{Api, PER_TRY_TIMEOUT_HEADER};
use usher_wire::Phase;

use super::Worker;
use crate::{
    ContextId, Flow, Host,
    deadline::{Relay, Timeout},
    gate::{has_type, is_event_stream},
};

const RELAY_TICK: Duration = Duration::from_millis(1);
const CHECK_PERIOD_US: u64 = 100_000;
const SWITCHING_PROTOCOLS: u16 = 101;

impl Worker {
    /// A request for a stream is about to leave.
    pub(super) fn await_first_token(&mut self, host: &mut impl Host, context: ContextId) {
        let Some((request, limit)) = self.requests.get_mut(&context).zip(self.config.first_token_timeout_ms) else {
            return;
        };
        request.deadline.stream_sent_us = Some(host.now_us());
        if self.config.retry_failed {
            host.set_request_header(context, PER_TRY_TIMEOUT_HEADER, Some(&limit.to_string()));
        }
    }

    pub(super) fn relay_headers(&mut self, host: &mut impl Host, context: ContextId, end_of_stream: bool) -> Flow {
        let Some(request) = self.requests.get_mut(&context).filter(|_| self.config.has_deadlines()) else {
            return Flow::Continue;
        };
        if end_of_stream || host.status(context) == SWITCHING_PROTOCOLS {
            request.deadline.relay = Relay::Exempt;
        } else if is_event_stream(host, context) || has_type(host, context, "application/x-ndjson") {
            // If the body was not read, only now is it known that the request is for a stream.
            request.deadline.stream_sent_us.get_or_insert(host.now_us());
            let takes_error_event = is_event_stream(host, context) && !self.config.headers_only;
            request.deadline.relay = if takes_error_event { Relay::HeadersHeld } else { Relay::Passing };
        } else {
            request.deadline.relay = Relay::Passing;
            request.deadline.stream_sent_us = None;
        }
        if request.deadline.relay == Relay::HeadersHeld { Flow::Hold } else { Flow::Continue }
    }

    pub(super) fn relay_chunk(&mut self, host: &mut impl Host, context: ContextId, size: usize, is_last: bool) -> Flow {
        let Some(request) = self.requests.get_mut(&context).filter(|_| self.config.has_deadlines()) else {
            return Flow::Continue;
        };
        let deadline = &mut request.deadline;
        match deadline.relay {
            Relay::HeadersHeld | Relay::Stream(_) => {
                if deadline.held_bytes() == 0 {
                    self.deadlines.held.push(context);
                }
                deadline.relay = if is_last { Relay::Exempt } else { Relay::Stream(size) };
                self.clock.tick_within(host, RELAY_TICK);
                Flow::Hold
            }
            Relay::Closing => Flow::Hold,
            Relay::NotBegun | Relay::Passing | Relay::Exempt => Flow::Continue,
        }
    }

    /// Trailers take what is held along with them.
    pub(super) fn relay_trailers(&mut self, context: ContextId) {
        if let Some(request) = self.requests.get_mut(&context) {
            request.deadline.relay = Relay::Exempt;
            self.deadlines.held.retain(|&held| held != context);
        }
    }

    pub(super) fn keep_deadlines(&mut self, host: &mut impl Host, now_us: u64) {
        let mut held = mem::take(&mut self.deadlines.held);
        held.sort_unstable();
        held.dedup();
        let is_time = self.config.has_deadlines() && now_us.abs_diff(self.deadlines.checked_us) >= CHECK_PERIOD_US;
        if is_time {
            self.deadlines.checked_us = now_us;
            self.end_overdue(host, now_us, &mut held);
        }
        for context in held {
            let Some(request) = self.requests.get_mut(&context) else { continue };
            if let Relay::Stream(bytes) = &mut request.deadline.relay {
                *bytes = 0;
            }
            host.resume_response(context);
        }
    }

    fn end_overdue(&mut self, host: &mut impl Host, now_us: u64, held: &mut Vec<ContextId>) {
        let mut overdue = Vec::new();
        for (&context, request) in &mut self.requests {
            if request.deadline.relay == Relay::Closing {
                request.deadline.relay = Relay::Exempt;
                host.cut_response(context);
            } else if request.report.phase != Phase::Refused {
                // The call to a prefiller has that limit of its own, and then the decoder gets its turn.
                let counts = |timeout: &Timeout| *timeout != Timeout::FirstToken || !request.awaits_prefill();
                let due = request.deadline.due(&self.config, now_us).filter(counts);
                overdue.extend(due.map(|timeout| (context, timeout)));
            }
        }
        for (context, timeout) in overdue {
            if self.time_out(host, context, timeout) && !held.contains(&context) {
                held.push(context);
            }
        }
    }

    /// Returns whether an error event is now held.
    fn time_out(&mut self, host: &mut impl Host, context: ContextId, timeout: Timeout) -> bool {
        let Some(request) = self.requests.get_mut(&context) else { return false };
        request.deadline.passed = Some(timeout);
        match request.deadline.relay {
            _ if request.is_held() => self.refuse(host, context, &timeout.refusal()),
            Relay::NotBegun | Relay::HeadersHeld => request.refuse(host, &timeout.refusal()),
            Relay::Stream(bytes) => {
                let mut rest = if bytes == 0 { Vec::new() } else { host.response_chunk(context, 0..bytes) };
                rest.extend_from_slice(timeout.event(Api::of(&request.head.method, &request.head.path)).as_bytes());
                host.replace_response_chunk(context, bytes, &rest);
                request.deadline.relay = Relay::Closing;
                return true;
            }
            Relay::Passing | Relay::Exempt | Relay::Closing => host.cut_response(context),
        }
        false
    }
}
