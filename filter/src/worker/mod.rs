//! The filter's state on one Envoy worker, and the life of a request on it.

mod answers;
mod clock;

use std::collections::BTreeMap;

use usher_wire::{Ask, Errand, Fallback, Phase, Refusal, Report};

use crate::{
    Config, Counter, Flow, Host, Stream,
    link::{Link, Purpose, Token},
    models,
    request::Request,
};

/// Selects the route without retries, on which Envoy keeps no copy of the body.
const UNBUFFERED_HEADER: &str = "x-usher-unbuffered";

/// A body up to this size is inspected even when larger ones have used up the budget.
const SMALL_BODY_BYTES: usize = 64 << 10;

#[derive(Debug)]
pub struct Worker {
    config: Config,
    link: Link,
    requests: BTreeMap<Stream, Request>,
    /// The requests that the sidecar has been asked about and has not decided, by id.
    undecided: BTreeMap<u64, Stream>,
    /// How many of them were told to wait.
    waiting: usize,
    /// The sum of their [`Request::budget_bytes`].
    budget_used: u64,
    last_id: u64,
    outbox: Outbox,
    clock: clock::Clock,
}

/// What the sidecar has not been told yet.
#[derive(Debug, Default)]
struct Outbox {
    changed: Vec<Stream>,
    finished: Vec<Report>,
    verdicts_received: Vec<u64>,
}

impl Worker {
    pub fn new(host: &mut impl Host, config: Config) -> Self {
        Self {
            config,
            link: Link::default(),
            requests: BTreeMap::new(),
            undecided: BTreeMap::new(),
            waiting: 0,
            budget_used: 0,
            last_id: 0,
            outbox: Outbox::default(),
            clock: clock::Clock::start(host),
        }
    }

    pub fn request_headers(&mut self, host: &mut impl Host, stream: Stream, end_of_stream: bool) -> Flow {
        self.enrol(host);
        self.last_id += 1;
        let mut request = Request::new(host, stream, self.last_id, &self.link.directions.headers);
        // Only a POST has a prompt, and the body of an upgrade would never end.
        let ask_now = end_of_stream || self.config.headers_only || request.head.method != "POST";
        if ask_now && !end_of_stream {
            let length = host.request_header(stream, "content-length");
            request.report.body_bytes = length.and_then(|length| length.parse().ok()).unwrap_or(0);
        }
        self.requests.insert(stream, request);
        if ask_now {
            self.ask(host, stream);
        }
        self.flow(stream)
    }

    /// While the request is held, `size` is that of all the body so far.
    pub fn request_body(&mut self, host: &mut impl Host, stream: Stream, size: usize, end_of_stream: bool) -> Flow {
        let Some(request) = self.requests.get_mut(&stream) else { return Flow::Continue };
        if !request.is_held() {
            return self.flow(stream);
        }
        self.budget_used -= request.budget_bytes();
        request.buffered = size;
        request.report.body_bytes = request.report.body_bytes.max(size as u64);
        self.budget_used += request.budget_bytes();

        let receiving = request.report.phase == Phase::Receiving;
        if size as u64 > self.config.inspect_limit_bytes.get() {
            self.fall_back(host, stream, Fallback::TooLarge);
        } else if size > SMALL_BODY_BYTES && self.budget_used > self.config.buffer_budget_bytes.get() {
            self.fall_back(host, stream, Fallback::BufferFull);
        } else if end_of_stream && receiving {
            self.ask(host, stream);
        }
        self.flow(stream)
    }

    /// A request with trailers never shows the end of its body.
    pub fn request_trailers(&mut self, host: &mut impl Host, stream: Stream) -> Flow {
        if self.phase(stream) == Some(Phase::Receiving) {
            self.ask(host, stream);
        }
        self.flow(stream)
    }

    pub fn reply_headers(&mut self, host: &mut impl Host, stream: Stream, end_of_stream: bool) {
        // Envoy answers by itself on a timeout, even while the request is held.
        if self.requests.get(&stream).is_some_and(Request::is_held) {
            self.set_phase(stream, Phase::Refused);
        }
        let Some(request) = self.requests.get_mut(&stream) else { return };
        let expected = request.report.endpoint.clone();
        request.reply_began(host, end_of_stream);
        if request.report.endpoint != expected {
            self.changed(host, stream);
        }
    }

    pub fn reply_body(&mut self, host: &mut impl Host, stream: Stream, size: usize, end_of_stream: bool) {
        if self.requests.get_mut(&stream).is_some_and(|request| request.reply_chunk(host, size, end_of_stream)) {
            self.changed(host, stream);
        }
    }

    pub fn reply_trailers(&mut self, stream: Stream) {
        if let Some(request) = self.requests.get_mut(&stream) {
            request.reply_trailers();
        }
    }

    /// Envoy calls this once for every request, however it ends.
    pub fn finished(&mut self, host: &mut impl Host, stream: Stream) {
        let Some(phase) = self.phase(stream) else { return };
        if self.flow(stream) == Flow::Hold {
            self.set_phase(stream, Phase::Refused);
        }
        let Some(request) = self.requests.remove(&stream) else { return };
        // The answer to its own HTTP call will never be shown. One on the line will, or will count as a failure.
        if let Some(token @ Token::Http(_)) = request.call {
            self.link.hang_up(token);
        }
        if phase != Phase::Receiving {
            self.outbox.finished.push(request.finish(host, self.config.annotate));
            self.clock.report_soon(host);
        }
    }

    fn ask(&mut self, host: &mut impl Host, stream: Stream) {
        if self.link.is_bypassed() {
            return self.fall_back(host, stream, Fallback::SidecarBypassed);
        }
        self.set_phase(stream, Phase::Asking);
        let reports = self.take_reports();
        let Some(request) = self.requests.get_mut(&stream) else { return };
        let Report { id, body_bytes, .. } = request.report;
        let ask = Ask { id, head: request.head.clone(), body_bytes, annotate: self.config.annotate };
        let message = (Errand::Ask(ask), reports, request.body(host));
        request.call.and_then(|token| self.link.hang_up(token));
        request.call = self.link.call(host, &self.config, Purpose::Ask(stream), message);
        if request.call.is_none() {
            self.fall_back(host, stream, Fallback::SidecarFailed);
        }
    }

    /// Lets a request go on without a verdict, or refuses it if the operator prefers that to a missing sidecar.
    fn fall_back(&mut self, host: &mut impl Host, stream: Stream, why: Fallback) {
        let unread = matches!(why, Fallback::TooLarge | Fallback::BufferFull);
        if unread {
            host.count(Counter::Uninspected);
        } else {
            self.link.missed(host, &self.config, why);
            if self.config.fail_closed {
                host.count(Counter::FailClosed);
                let (code, message) = ("picker_unavailable".into(), "The endpoint picker is unavailable.".into());
                return self.refuse(host, stream, &Refusal { status: 503, retry_after_s: 1, code, message });
            }
            host.count(Counter::FailOpen);
        }
        self.set_phase(stream, Phase::Unrouted(why));
        let Some(request) = self.requests.get_mut(&stream) else { return };
        let destinations = match self.link.directions.models.as_slice() {
            [] => None,
            known => models::destinations(known, &request.body(host), request.report.id),
        };
        request.address(host, destinations.as_deref());
        if unread {
            host.set_request_header(stream, UNBUFFERED_HEADER, Some("1"));
        }
        self.changed(host, stream);
    }

    fn refuse(&mut self, host: &mut impl Host, stream: Stream, refusal: &Refusal) {
        self.set_phase(stream, Phase::Refused);
        host.refuse(stream, refusal);
    }

    /// The one place where a phase changes, so that what is counted by phase stays right.
    fn set_phase(&mut self, stream: Stream, phase: Phase) {
        let Some(request) = self.requests.get_mut(&stream) else { return };
        self.budget_used -= request.budget_bytes();
        self.waiting -= usize::from(request.report.phase == Phase::Waiting);
        request.report.phase = phase;
        self.budget_used += request.budget_bytes();
        self.waiting += usize::from(phase == Phase::Waiting);
        if matches!(phase, Phase::Asking | Phase::Waiting) {
            self.undecided.insert(request.report.id, stream);
        } else {
            self.undecided.remove(&request.report.id);
        }
    }

    fn phase(&self, stream: Stream) -> Option<Phase> {
        self.requests.get(&stream).map(|request| request.report.phase)
    }

    fn flow(&self, stream: Stream) -> Flow {
        match self.phase(stream) {
            None | Some(Phase::Routed | Phase::Unrouted(_)) => Flow::Continue,
            Some(_) => Flow::Hold,
        }
    }

    fn changed(&mut self, host: &mut impl Host, stream: Stream) {
        if self.requests.get_mut(&stream).is_some_and(|request| !std::mem::replace(&mut request.dirty, true)) {
            self.outbox.changed.push(stream);
            self.clock.report_soon(host);
        }
    }

    fn take_reports(&mut self) -> Vec<Report> {
        let mut reports = std::mem::take(&mut self.outbox.finished);
        reports.extend(self.outbox.changed.drain(..).filter_map(|stream| {
            let request = self.requests.get_mut(&stream)?;
            request.dirty = false;
            Some(request.report.clone())
        }));
        self.clock.reported();
        reports
    }
}
