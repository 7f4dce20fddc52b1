//! One request: the changes that a verdict makes to it, and what is seen of its response.

use std::{ops::Range, time::Duration};

use usher_wire::{DESTINATION_HEADER, Edit, Head, HostFields, Phase, Report, ResponseTracker, Route, Steps, pairing};

use crate::{
    Config, ContextId, Host,
    annotations::Annotator,
    deadline::{Deadline, TIMEOUT_STATUS},
    link::Token,
    prefill::PrefillCall,
};

const STALL_US: u64 = 3_000_000;

#[derive(Debug, Default)]
pub struct Request {
    context: ContextId,
    /// What the sidecar is told.
    pub report: Report,
    /// How much of the body Envoy holds.
    pub buffered: usize,
    /// The value of `buffered`, and when [`Request::is_stalled`] first saw that value.
    progress: (usize, u64),
    /// The call that asks for this request's verdict, while that call is open.
    pub call: Option<Token>,
    /// Whether the report has changed since it was last sent.
    pub dirty: bool,
    pub head: Head,
    sent_us: Option<u64>,
    /// What is left to send of a body that replaces the endpoint's.
    replacement: Option<String>,
    annotator: Option<Box<Annotator>>,
    pub deadline: Deadline,
    response: ResponseTracker,
    reports_id: bool,
    pub prefill: Option<Box<PrefillCall>>,
    /// Watches the rest of a body that has gone on unread.
    pub host_fields: Option<Box<HostFields>>,
}

impl Request {
    pub fn new(host: &mut impl Host, context: ContextId, id: u64, wanted_headers: &[String], config: &Config) -> Self {
        let until_settings = if wanted_headers.is_empty() { Head::KNOWN_HEADERS } else { &[] };
        let names = wanted_headers.iter().map(String::as_str).chain(until_settings.iter().copied());
        let head = Head::read(|name| host.request_header(context, name), names);
        pairing::HOST_HEADERS.into_iter().for_each(|name| host.set_request_header(context, name, None));
        let annotator = config.annotate.then(|| Annotator::new(host, context, &head, wanted_headers).into());
        let deadline =
            Deadline { arrived_us: if config.has_deadlines() { host.now_us() } else { 0 }, ..Deadline::default() };
        Self { context, head, annotator, deadline, report: Report { id, ..Report::default() }, ..Self::default() }
    }

    pub fn is_held(&self) -> bool {
        matches!(self.report.phase, Phase::Receiving | Phase::Asking | Phase::Waiting) || self.awaits_prefill()
    }

    pub fn awaits_prefill(&self) -> bool {
        self.report.phase == Phase::Routed && self.prefill.as_ref().is_some_and(|call| call.holds())
    }

    pub fn response_has_begun(&self) -> bool {
        self.response.has_begun()
    }

    /// Whether the request still needs an answer from this call.
    pub fn asks_by(&self, token: Token) -> bool {
        self.report.phase == Phase::Asking && self.call == Some(token)
    }

    /// How much of the worker's buffer budget the request takes. The sidecar's queue has its own bound for those that
    /// wait.
    pub fn budget_bytes(&self) -> u64 {
        if matches!(self.report.phase, Phase::Receiving | Phase::Asking) { self.buffered as u64 } else { 0 }
    }

    /// Whether the upload has not moved between looks that are some seconds apart.
    pub fn is_stalled(&mut self, now_us: u64) -> bool {
        if self.progress.0 != self.buffered {
            self.progress = (self.buffered, now_us);
        }
        self.report.phase == Phase::Receiving && self.buffered > 0 && now_us.abs_diff(self.progress.1) >= STALL_US
    }

    pub fn body(&self, host: &mut impl Host) -> Vec<u8> {
        if self.buffered == 0 { Vec::new() } else { host.request_body(self.context, self.buffered) }
    }

    pub fn follow(&mut self, host: &mut impl Host, route: Route, steps: &Steps) {
        if let Some(edit) = &route.edit {
            self.edit(host, edit);
        }
        self.append(host, &steps.members);
        steps.headers.iter().for_each(|(name, value)| host.set_request_header(self.context, name, value.as_deref()));
        self.reports_id = steps.reports_id;
        if let Some((annotator, pick)) = self.annotator.as_mut().zip(route.note) {
            annotator.picked(host, pick, route.destinations.clone(), steps);
        }
        self.address(host, Some(&route.destinations));
        self.response = ResponseTracker::new(route.read_usage);
        self.replacement = route.reply;
    }

    pub fn read_usage(&mut self) {
        self.response = ResponseTracker::new(true);
    }

    /// Sets the destinations, or leaves the choice to Envoy. Either way a header that the client sent is gone.
    pub fn address(&mut self, host: &mut impl Host, destinations: Option<&str>) {
        host.set_request_header(self.context, DESTINATION_HEADER, destinations);
        self.report.endpoint = destinations.and_then(|list| list.split(',').next()).map(String::from);
        self.sent_us = Some(host.now_us());
        self.annotate(host);
    }

    fn edit(&mut self, host: &mut impl Host, Edit { start, end, text }: &Edit) {
        if start >= end || *end > self.buffered {
            return;
        }
        let mut prefix = if *start == 0 { Vec::new() } else { host.request_body(self.context, *start) };
        prefix.extend_from_slice(text.as_bytes());
        self.replace_start(host, *end, &prefix);
    }

    /// Says whether the body, which must be whole, took these members.
    pub fn append(&mut self, host: &mut impl Host, members: &str) -> bool {
        if members.is_empty() {
            return true;
        }
        let mut body = self.body(host);
        pairing::append(&mut body, members).then(|| self.replace_start(host, self.buffered, &body)).is_some()
    }

    fn replace_start(&mut self, host: &mut impl Host, length: usize, with: &[u8]) {
        host.replace_request_start(self.context, length, with);
        self.buffered = self.buffered - length + with.len();
        // With a stale length the endpoint would silently get a cut body.
        if host.request_header(self.context, "content-length").is_some() {
            host.set_request_header(self.context, "content-length", Some(&self.buffered.to_string()));
        }
    }

    /// Asks Envoy where the request went, unless the response has already told.
    pub fn locate(&mut self, host: &mut impl Host) {
        if self.sent_us.is_some()
            && !self.response.has_begun()
            && let Some(upstream) = host.upstream(self.context)
        {
            self.report.endpoint = Some(upstream);
        }
    }

    pub fn response_began(&mut self, host: &mut impl Host, end_of_stream: bool) {
        self.locate(host);
        let status = host.status(self.context);
        self.response.begin(status);
        if end_of_stream {
            self.response.complete();
        }
        self.replacement.take_if(|_| status != 200 || end_of_stream);
        if let Some(body) = &self.replacement {
            host.set_response_header(self.context, "content-length", Some(&body.len().to_string()));
            host.set_response_header(self.context, "content-type", Some("application/json"));
            host.set_response_header(self.context, "content-encoding", None);
            host.set_response_header(self.context, "etag", None);
        }
    }

    /// Sees a chunk go by, and says whether it brings the first token. `size` includes any chunks that are held.
    pub fn response_chunk(&mut self, host: &mut impl Host, size: usize, end_of_stream: bool) -> bool {
        let seen = self.deadline.held_bytes();
        let read = |range: Range<usize>| host.response_chunk(self.context, seen + range.start..seen + range.end);
        let is_first = self.response.chunk(size.saturating_sub(seen), read);
        if is_first {
            self.report.first_byte_us = self.elapsed_us(host);
            self.annotate(host);
        }
        if end_of_stream {
            self.response.complete();
        }
        if let Some(body) = &mut self.replacement {
            // With the last chunk, so that the client does not have its response before the endpoint has finished.
            let with = if end_of_stream { std::mem::take(body) } else { String::new() };
            host.replace_response_chunk(self.context, size, with.as_bytes());
        }
        is_first
    }

    /// The id of a response that is stored, once, as soon as it has come.
    pub fn take_response_id(&mut self) -> Option<String> {
        let id = self.reports_id.then(|| self.response.response_id())??.into();
        self.reports_id = false;
        Some(id)
    }

    pub fn calls_tool(&self) -> bool {
        self.response.calls_tool()
    }

    pub fn response_trailers(&mut self) {
        self.response.complete();
    }

    /// The request's last report.
    pub fn finish(mut self, host: &mut impl Host) -> Report {
        self.locate(host);
        let duration = Duration::from_micros(self.elapsed_us(host).unwrap_or(0));
        let mut end = self.response.end(duration, || host.response_flags(self.context));
        if self.deadline.passed.is_some() {
            end.status = TIMEOUT_STATUS;
        }
        self.annotator.iter().for_each(|annotator| annotator.ended(host, &self.report, &end));
        Report { end: Some(end), ..self.report }
    }

    fn annotate(&self, host: &mut impl Host) {
        self.annotator.iter().for_each(|annotator| annotator.update(host, &self.report));
    }

    fn elapsed_us(&self, host: &impl Host) -> Option<u64> {
        self.sent_us.map(|sent| host.now_us().saturating_sub(sent))
    }
}
