//! The filter's state on one Envoy worker, and the life of a request on it.

mod answers;
mod clock;
mod deadlines;
mod pairs;
mod ticks;

use std::collections::BTreeMap;

use usher_wire::{Ask, CallKind, Fallback, Finding, Phase, Refusal, Report, SMALL_BODY_BYTES};

use crate::{
    Config, ContextId, Counter, Flow, Host,
    closers::SilentClosers,
    link::{Link, Purpose, Token},
    models,
    request::Request,
};

/// Selects the route without retries, on which Envoy keeps no copy of the body.
const UNBUFFERED_HEADER: &str = "x-usher-unbuffered";

#[derive(Debug)]
pub struct Worker {
    config: Config,
    link: Link,
    requests: BTreeMap<ContextId, Request>,
    /// The requests that the sidecar has been asked about and has not decided, by id.
    undecided: BTreeMap<u64, ContextId>,
    /// The requests whose prefiller has been called, by the token of that call.
    prefills: BTreeMap<u32, ContextId>,
    /// How many requests were told to wait.
    waiting: usize,
    /// The sum of all requests' [`Request::budget_bytes`].
    budget_used: u64,
    last_id: u64,
    closers: SilentClosers,
    outbox: Outbox,
    deadlines: Deadlines,
    clock: clock::Clock,
}

/// What the sidecar has not been told yet.
#[derive(Debug, Default)]
struct Outbox {
    changed: Vec<ContextId>,
    finished: Vec<Report>,
    verdicts_received: Vec<u64>,
}

#[derive(Debug, Default)]
struct Deadlines {
    /// The streams that hold a chunk.
    held: Vec<ContextId>,
    checked_us: u64,
}

impl Worker {
    pub fn new(host: &mut impl Host, config: Config) -> Self {
        Self {
            config,
            link: Link::default(),
            requests: BTreeMap::new(),
            undecided: BTreeMap::new(),
            prefills: BTreeMap::new(),
            waiting: 0,
            budget_used: 0,
            last_id: 0,
            closers: SilentClosers::default(),
            outbox: Outbox::default(),
            deadlines: Default::default(),
            clock: clock::Clock::start(host),
        }
    }

    pub fn request_headers(&mut self, host: &mut impl Host, context: ContextId, end_of_stream: bool) -> Flow {
        self.enrol(host);
        self.last_id += 1;
        let mut request = Request::new(host, context, self.last_id, &self.link.settings.headers, &self.config);
        // Only a POST has a prompt, and the body of an upgrade would never end.
        let ask_now = end_of_stream || self.config.headers_only || request.head.method != "POST";
        if ask_now && !end_of_stream {
            let length = host.request_header(context, "content-length");
            request.report.body_bytes = length.and_then(|length| length.parse().ok()).unwrap_or(0);
        }
        self.requests.insert(context, request);
        if ask_now {
            self.ask(host, context);
        }
        self.flow(context)
    }

    /// While the request is held, `size` is that of all the body so far.
    pub fn request_body(&mut self, host: &mut impl Host, context: ContextId, size: usize, end_of_stream: bool) -> Flow {
        let Some(request) = self.requests.get_mut(&context) else { return Flow::Continue };
        if !request.is_held() {
            return self.watch_upload(host, context, size);
        }
        self.budget_used -= request.budget_bytes();
        request.buffered = size;
        request.report.body_bytes = request.report.body_bytes.max(size as u64);
        self.budget_used += request.budget_bytes();

        let receiving = request.report.phase == Phase::Receiving;
        if size as u64 > self.config.inspect_limit_bytes.get() {
            self.fall_back(host, context, Fallback::TooLarge);
        } else if size > SMALL_BODY_BYTES && self.budget_used > self.config.buffer_budget_bytes.get() {
            self.fall_back(host, context, Fallback::BufferFull);
        } else if end_of_stream && receiving {
            self.ask(host, context);
        }
        self.flow(context)
    }

    /// A request with trailers never shows the end of its body.
    pub fn request_trailers(&mut self, host: &mut impl Host, context: ContextId) -> Flow {
        if self.phase(context) == Some(Phase::Receiving) {
            self.ask(host, context);
        }
        self.flow(context)
    }

    pub fn response_headers(&mut self, host: &mut impl Host, context: ContextId, end_of_stream: bool) -> Flow {
        // Envoy answers by itself on a timeout, even while the request is held.
        if self.requests.get(&context).is_some_and(Request::is_held) {
            self.set_phase(context, Phase::Refused);
        }
        let Some(request) = self.requests.get_mut(&context) else { return Flow::Continue };
        let expected = request.report.endpoint.clone();
        request.response_began(host, end_of_stream);
        if let Some(endpoint) = &request.report.endpoint {
            self.closers.learn(host, context, endpoint);
        }
        if request.report.endpoint != expected {
            self.changed(host, context);
        }
        self.relay_headers(host, context, end_of_stream)
    }

    pub fn response_body(
        &mut self,
        host: &mut impl Host,
        context: ContextId,
        size: usize,
        end_of_stream: bool,
    ) -> Flow {
        let Some(request) = self.requests.get_mut(&context) else { return Flow::Continue };
        let is_first = request.response_chunk(host, size, end_of_stream);
        let finding = request.take_response_id().map(|id| (request.report.id, Finding::ResponseId(id)));
        if is_first || finding.is_some() {
            self.link.findings.extend(finding);
            self.changed(host, context);
        }
        self.relay_chunk(host, context, size, end_of_stream)
    }

    pub fn response_trailers(&mut self, context: ContextId) {
        if let Some(request) = self.requests.get_mut(&context) {
            request.response_trailers();
        }
        self.relay_trailers(context);
    }

    /// Envoy calls this once for every request, however it ends.
    pub fn finished(&mut self, host: &mut impl Host, context: ContextId) {
        let Some(phase) = self.phase(context) else { return };
        if self.flow(context) == Flow::Hold {
            self.set_phase(context, Phase::Refused);
        }
        let Some(request) = self.requests.remove(&context) else { return };
        // The answer to the request's own HTTP call will never be shown. An answer on the stream will, or will count as
        // a failure.
        if let Some(token @ Token::Http(_)) = request.call {
            self.link.close(token);
        }
        request.prefill.iter().for_each(|call| _ = self.prefills.remove(&call.token));
        if phase != Phase::Receiving {
            self.link.findings.extend(request.calls_tool().then_some((request.report.id, Finding::CalledTool)));
            self.outbox.finished.push(request.finish(host));
            self.clock.report_soon(host);
        }
    }

    fn ask(&mut self, host: &mut impl Host, context: ContextId) {
        if self.link.is_bypassed() {
            return self.fall_back(host, context, Fallback::SidecarBypassed);
        }
        self.set_phase(context, Phase::Asking);
        let reports = self.take_reports();
        let Some(request) = self.requests.get_mut(&context) else { return };
        let Report { id, body_bytes, .. } = request.report;
        let ask = Ask { id, head: request.head.clone(), body_bytes, annotate: self.config.annotate };
        let message = (CallKind::Ask(ask), reports, request.body(host));
        request.call.and_then(|token| self.link.close(token));
        request.call = self.link.call(host, &self.config, Purpose::Ask(context), message);
        if request.call.is_none() {
            self.fall_back(host, context, Fallback::SidecarFailed);
        }
    }

    /// Lets a request go on without a verdict, or refuses it if the operator prefers that to a missing sidecar.
    fn fall_back(&mut self, host: &mut impl Host, context: ContextId, why: Fallback) {
        let unread = matches!(why, Fallback::TooLarge | Fallback::BufferFull);
        if unread {
            host.count(Counter::Uninspected);
        } else {
            self.link.missed(host, &self.config, why);
            if self.config.fail_closed {
                host.count(Counter::FailClosed);
                let (code, message) = ("picker_unavailable".into(), "The endpoint picker is unavailable.".into());
                return self.refuse(host, context, &Refusal { status: 503, retry_after_s: 1, code, message });
            }
            host.count(Counter::FailOpen);
        }
        self.set_phase(context, Phase::Unrouted(why));
        let Some(request) = self.requests.get_mut(&context) else { return };
        let destinations = match self.link.settings.models.as_slice() {
            [] => None,
            known => models::destinations(known, &request.body(host), request.report.id),
        };
        request.address(host, destinations.as_deref());
        self.closers.ask_to_close(host, context, request.report.endpoint.as_deref());
        if unread {
            host.set_request_header(context, UNBUFFERED_HEADER, Some("1"));
            request.read_usage();
            self.link.findings.push((request.report.id, Finding::Unread(request.head.clone())));
        }
        let streams = self.config.first_token_timeout_ms.is_some() && models::streams(&request.body(host));
        let is_whole = !unread && !self.config.headers_only && request.head.method == "POST";
        if streams {
            self.await_first_token(host, context);
        }
        self.pair_without_verdict(host, context, is_whole);
        self.changed(host, context);
    }

    fn refuse(&mut self, host: &mut impl Host, context: ContextId, refusal: &Refusal) {
        self.set_phase(context, Phase::Refused);
        host.refuse(context, refusal);
    }

    /// The one place where a phase changes, so that what is counted by phase stays right.
    fn set_phase(&mut self, context: ContextId, phase: Phase) {
        let Some(request) = self.requests.get_mut(&context) else { return };
        self.budget_used -= request.budget_bytes();
        self.waiting -= usize::from(request.report.phase == Phase::Waiting);
        request.report.phase = phase;
        self.budget_used += request.budget_bytes();
        self.waiting += usize::from(phase == Phase::Waiting);
        if matches!(phase, Phase::Asking | Phase::Waiting) {
            self.undecided.insert(request.report.id, context);
        } else {
            self.undecided.remove(&request.report.id);
        }
    }

    fn phase(&self, context: ContextId) -> Option<Phase> {
        self.requests.get(&context).map(|request| request.report.phase)
    }

    fn flow(&self, context: ContextId) -> Flow {
        let stays = |request: &Request| request.is_held() || request.report.phase == Phase::Refused;
        if self.requests.get(&context).is_some_and(stays) { Flow::Hold } else { Flow::Continue }
    }

    fn changed(&mut self, host: &mut impl Host, context: ContextId) {
        if self.requests.get_mut(&context).is_some_and(|request| !std::mem::replace(&mut request.dirty, true)) {
            self.outbox.changed.push(context);
            self.clock.report_soon(host);
        }
    }

    fn take_reports(&mut self) -> Vec<Report> {
        let mut reports = std::mem::take(&mut self.outbox.finished);
        reports.extend(self.outbox.changed.drain(..).filter_map(|context| {
            let request = self.requests.get_mut(&context)?;
            request.dirty = false;
            Some(request.report.clone())
        }));
        self.clock.reported();
        reports
    }
}
