//! The filter's state on one Envoy worker, and the life of a request on it.

mod answers;
mod clock;
mod deadlines;
mod departure;
mod pairs;
mod ticks;

use std::{collections::BTreeMap, mem};

use usher_api::{Form, Head, Refusal, request::Omissions};
use usher_wire::{Ask, CallKind, Phase, Report, SMALL_BODY_BYTES, Unpicked};

use crate::{
    Config, ContextId, Counter, Flow, Host,
    closers::SilentClosers,
    excerpt::Excerpt,
    link::{Link, Purpose, Token},
    memory::Memory,
    request::{Request, Upload},
};

#[derive(Debug)]
pub struct Worker {
    config: Config,
    link: Link,
    requests: BTreeMap<ContextId, Box<Request>>,
    /// The requests that the sidecar has been asked about and has not decided, by id.
    undecided: BTreeMap<u64, ContextId>,
    /// The requests whose prefiller has been called, by the token of that call.
    prefills: BTreeMap<u32, ContextId>,
    /// The sums of all requests' [`Counted`](crate::request::Counted).
    waiting: usize,
    inspected_bytes: u64,
    memory: Memory,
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
            link: Link::new(&config),
            requests: BTreeMap::new(),
            undecided: BTreeMap::new(),
            prefills: BTreeMap::new(),
            waiting: 0,
            inspected_bytes: 0,
            memory: Memory::new(config.memory_limit_bytes.get()),
            last_id: 0,
            closers: SilentClosers::default(),
            outbox: Outbox::default(),
            deadlines: Default::default(),
            clock: clock::Clock::start(host),
            config,
        }
    }

    pub fn request_headers(&mut self, host: &mut impl Host, context: ContextId, end_of_stream: bool) -> Flow {
        self.enrol(host);
        self.last_id += 1;
        let classifier = &self.link.settings.rules.classifier;
        let mut request = Request::new(host, context, self.last_id, classifier, &self.config);
        if end_of_stream {
            request.upload = Upload::Ended;
        }
        let ask_now = request.upload != Upload::Open || self.config.headers_only;
        if ask_now {
            request.report.body_bytes = request.declared_bytes.unwrap_or(0);
        }
        let checked = self.check_key(host, &request.head);
        self.requests.insert(context, Box::new(request));
        if let Err(refusal) = checked {
            self.refuse(host, context, &refusal);
        } else if ask_now {
            self.ask(host, context);
        }
        self.flow(context)
    }

    /// While the request is held, `size` is that of all the body so far.
    pub fn request_body(&mut self, host: &mut impl Host, context: ContextId, size: usize, end_of_stream: bool) -> Flow {
        let Some(request) = self.requests.get_mut(&context) else { return Flow::Continue };
        if end_of_stream {
            request.upload = Upload::Ended;
        }
        if !request.is_held() {
            self.recount(host, context);
            self.watch(host, context, size);
            return self.flow(context);
        }
        request.buffered = size;
        request.report.body_bytes = request.report.body_bytes.max(size as u64);
        let receiving = request.report.phase == Phase::Receiving;
        self.recount(host, context);

        let has_room =
            self.inspected_bytes <= self.config.buffer_budget_bytes.get() && self.memory.holds_large_bodies();
        if size as u64 > self.config.inspect_limit_bytes.get().min(self.memory.largest_readable()) {
            self.fall_back(host, context, Unpicked::TooLarge);
        } else if size > SMALL_BODY_BYTES && !has_room {
            self.fall_back(host, context, Unpicked::BufferFull);
        } else if end_of_stream && receiving {
            self.ask(host, context);
        } else if let Some(request) = self.requests.get_mut(&context).filter(|_| receiving && self.link.abridges()) {
            request.excerpt.follow(host, context, size, false);
        }
        self.flow(context)
    }

    /// A request with trailers never shows the end of its body.
    pub fn request_trailers(&mut self, host: &mut impl Host, context: ContextId) -> Flow {
        self.requests.entry(context).and_modify(|request| request.upload = Upload::Ended);
        if self.phase(context) == Some(Phase::Receiving) {
            self.ask(host, context);
        }
        self.flow(context)
    }

    pub fn response_headers(&mut self, host: &mut impl Host, context: ContextId, end_of_stream: bool) -> Flow {
        // Envoy answers by itself on a timeout, even while the request is held.
        if self.requests.get(&context).is_some_and(|request| request.is_held()) {
            self.set_phase(host, context, Phase::Refused);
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
        self.recount(host, context);
        self.relay_headers(host, context, end_of_stream)
    }

    pub fn response_body(
        &mut self,
        host: &mut impl Host,
        context: ContextId,
        mut size: usize,
        end_of_stream: bool,
    ) -> Flow {
        let Some(request) = self.requests.get_mut(&context) else { return Flow::Continue };
        let sighting = request.response_chunk(host, &mut size, end_of_stream);
        if self.config.has_deadlines()
            && sighting.is_progress
            && request.report.first_byte_us.is_some()
            && request.deadline.stream_sent_us.is_some()
        {
            request.deadline.last_output_us = Some(host.now_us());
        }
        if sighting.is_news {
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
            self.set_phase(host, context, Phase::Refused);
        }
        let Some(request) = self.requests.remove(&context) else { return };
        self.memory.change(host, request.counted.memory_bytes, 0);
        // The answer to the request's own HTTP call will never be shown. An answer on the stream will, or will count as
        // a failure.
        if let Some(token @ Token::Http(_)) = request.call {
            self.link.abandon(token);
        }
        request.prefill.iter().for_each(|call| _ = self.prefills.remove(&call.token));
        // Of one that was refused unasked, the sidecar has nothing to learn.
        if phase != Phase::Receiving && (request.call.is_some() || request.report.account.is_some()) {
            self.link.finals.push(request.finish(host));
            self.clock.report_soon(host);
        }
    }

    /// So that a stranger cannot have Envoy hold a body. The sidecar checks again, by rules that may be newer.
    fn check_key(&self, host: &mut impl Host, head: &Head) -> Result<(), Refusal> {
        let checked = self.link.settings.rules.classifier.check_key(head);
        if checked.is_err() && Form::of(head) != Form::Preflight {
            host.count(Counter::InvalidKey);
        }
        checked
    }

    fn ask(&mut self, host: &mut impl Host, context: ContextId) {
        if self.link.is_bypassed() {
            return self.fall_back(host, context, Unpicked::SidecarBypassed);
        }
        let excerpt = self.requests.get_mut(&context).map(|request| mem::take(&mut request.excerpt));
        self.set_phase(host, context, Phase::Asking);
        let reports = self.take_reports();
        let Some(request) = self.requests.get_mut(&context) else { return };
        let Report { id, body_bytes, .. } = request.report;
        let abridged =
            excerpt.filter(|_| self.link.abridges()).and_then(|it| it.finish(host, context, request.buffered));
        let (body, omissions) = abridged.unwrap_or_else(|| (request.body(host), Omissions::default()));
        let ask = Ask { id, head: request.head.clone(), body_bytes, omissions, annotate: self.config.annotate };
        let message = (CallKind::Ask(ask), reports, body);
        request.call.into_iter().for_each(|token| self.link.abandon(token));
        request.call = self.link.call(host, &self.config, Purpose::Ask(context), message);
        if request.call.is_none() {
            self.fall_back(host, context, Unpicked::SidecarFailed);
        }
    }

    fn refuse(&mut self, host: &mut impl Host, context: ContextId, refusal: &Refusal) {
        self.set_phase(host, context, Phase::Refused);
        self.requests.get(&context).into_iter().for_each(|request| request.refuse(host, refusal));
    }

    /// The one place where a phase changes, so that what is counted by phase stays right.
    fn set_phase(&mut self, host: &mut impl Host, context: ContextId, phase: Phase) {
        let Some(request) = self.requests.get_mut(&context) else { return };
        request.report.phase = phase;
        request.excerpt = Excerpt::default();
        if matches!(phase, Phase::Asking | Phase::Waiting) {
            self.undecided.insert(request.report.id, context);
        } else {
            self.undecided.remove(&request.report.id);
        }
        self.recount(host, context);
    }

    /// Brings the worker's sums up to date with one request.
    fn recount(&mut self, host: &mut impl Host, context: ContextId) {
        let Some(request) = self.requests.get_mut(&context) else { return };
        let now = request.count();
        let before = mem::replace(&mut request.counted, now);
        self.waiting = self.waiting + now.waiting - before.waiting;
        self.inspected_bytes = self.inspected_bytes + now.inspected_bytes - before.inspected_bytes;
        self.memory.change(host, before.memory_bytes, now.memory_bytes);
    }

    fn phase(&self, context: ContextId) -> Option<Phase> {
        self.requests.get(&context).map(|request| request.report.phase)
    }

    fn flow(&self, context: ContextId) -> Flow {
        let stays = |request: &Request| request.is_held() || request.report.phase == Phase::Refused;
        if self.requests.get(&context).is_some_and(|request| stays(request)) { Flow::Hold } else { Flow::Continue }
    }

    fn changed(&mut self, host: &mut impl Host, context: ContextId) {
        if self.requests.get_mut(&context).is_some_and(|request| !mem::replace(&mut request.dirty, true)) {
            self.outbox.changed.push(context);
            self.clock.report_soon(host);
        }
    }

    /// The reports of open requests that have changed. The link adds those of requests that have ended.
    fn take_reports(&mut self) -> Vec<Report> {
        self.clock.reported();
        let take = |context| {
            let request = self.requests.get_mut(&context)?;
            request.dirty = false;
            Some(request.report.clone())
        };
        self.outbox.changed.drain(..).filter_map(take).collect()
    }
}
