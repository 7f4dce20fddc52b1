//! One request: the changes that a verdict makes to it, and what is seen of its response.

use std::time::Duration;

use usher_api::{
    Form, Head, REMOVED_HEADERS, Refusal,
    request::{self as api, Classifier, Edit, Plan, Remainder},
    response::{Cause, Chunk, Tracker},
    stored::ResponseKey,
};
use usher_wire::{DESTINATION_HEADER, Phase, Report, Route, SMALL_BODY_BYTES};

use crate::{
    Config, ContextId, Host,
    annotations::Annotator,
    deadline::{Deadline, TIMEOUT_STATUS, Timeout},
    excerpt::Excerpt,
    link::Token,
    prefill::PrefillCall,
};

const STALL_US: u64 = 3_000_000;
/// What the buffers on both sides of a body that is passing through may hold.
const PASSING_BYTES: u64 = 1 << 20;

#[derive(Debug, Default)]
pub struct Request {
    context: ContextId,
    /// What the sidecar is told.
    pub report: Report,
    /// How much of the body Envoy holds, or held when the request left.
    pub buffered: usize,
    /// The value of `buffered`, and when [`Request::is_stalled`] first saw that value.
    progress: (usize, u64),
    pub upload: Upload,
    pub excerpt: Excerpt,
    /// The request's `content-length`.
    pub declared_bytes: Option<u64>,
    /// Whether Envoy may still have that much after the request has left.
    pub lingers: Lingering,
    /// What the worker has last counted for the request.
    pub counted: Counted,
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
    response: Tracker,
    pub prefill: Option<Box<PrefillCall>>,
    /// Watches the rest of a body that has gone on unread.
    pub remainder: Option<Box<Remainder>>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Upload {
    #[default]
    Open,
    /// The body of an upgrade never ends.
    Tunnel,
    Ended,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Lingering {
    #[default]
    No,
    /// For a retry, until the response begins.
    AsCopy,
    /// Until the endpoint has read it, which nothing shows. It is taken to have done so by this time.
    Until(u64),
}

/// A request's part of the worker's sums.
#[derive(Clone, Copy, Debug, Default)]
pub struct Counted {
    /// The body, while it is collected and read.
    pub inspected_bytes: u64,
    /// All that the body takes in Envoy, unless it waits in the sidecar's queue.
    pub memory_bytes: u64,
    pub waiting: usize,
}

impl Request {
    pub fn new(host: &mut impl Host, context: ContextId, id: u64, classifier: &Classifier, config: &Config) -> Self {
        let headers = host.request_headers(context);
        let header = |name: &str| headers.iter().find(|(own, _)| own == name).map(|(_, value)| value.as_slice());
        for name in REMOVED_HEADERS.into_iter().filter(|name| header(name).is_some()) {
            host.set_request_header(context, name, None);
        }
        let head = Head::read(headers.iter().map(|(name, value)| (name.as_str(), value.as_slice())));
        let is_tunnel = head.method == "CONNECT" || (head.method == "GET" && header("upgrade").is_some());
        let annotator = || Annotator::new(host, context, classifier.tenant(&head), header("traceparent")).into();
        let annotator = config.annotate.then(annotator);
        let arrived_us = if config.has_deadlines() { host.now_us() } else { 0 };
        Self {
            context,
            head,
            annotator,
            upload: if is_tunnel { Upload::Tunnel } else { Upload::Open },
            declared_bytes: header("content-length").and_then(|length| str::from_utf8(length).ok()?.parse().ok()),
            deadline: Deadline { arrived_us, ..Deadline::default() },
            report: Report { id, ..Report::default() },
            ..Self::default()
        }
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

    pub fn count(&self) -> Counted {
        let body = self.buffered as u64;
        let memory_bytes = match self.report.phase {
            Phase::Receiving => body + self.excerpt.bytes(),
            // The call to the sidecar has a copy.
            Phase::Asking => 2 * body,
            Phase::Waiting | Phase::Refused => 0,
            Phase::Routed | Phase::Unrouted(_) => {
                let copies = u64::from(self.lingers != Lingering::No || self.awaits_prefill());
                let is_passing = self.upload == Upload::Open && self.report.body_bytes > SMALL_BODY_BYTES as u64;
                (copies + u64::from(self.prefill.is_some())) * body + if is_passing { PASSING_BYTES } else { 0 }
            }
        };
        let is_inspected = matches!(self.report.phase, Phase::Receiving | Phase::Asking);
        Counted {
            inspected_bytes: if is_inspected { body } else { 0 },
            memory_bytes,
            waiting: usize::from(self.report.phase == Phase::Waiting),
        }
    }

    /// Whether the upload has not moved between looks that are some seconds apart.
    pub fn is_stalled(&mut self, now_us: u64) -> bool {
        if self.progress.0 != self.buffered {
            self.progress = (self.buffered, now_us);
        }
        self.report.phase == Phase::Receiving && self.buffered > 0 && now_us.abs_diff(self.progress.1) >= STALL_US
    }

    pub fn body(&self, host: &mut impl Host) -> Vec<u8> {
        if self.buffered == 0 { Vec::new() } else { host.request_body(self.context, 0..self.buffered) }
    }

    /// Does all that a route says, but for its prefill. A destination that the client sent is gone either way.
    pub fn follow(&mut self, host: &mut impl Host, route: Route) {
        let Route { destinations, edits, headers, account, reading, reply, annotations, .. } = route;
        self.edit(host, &edits);
        if self.remainder.is_some() {
            host.set_request_header(self.context, "content-length", None);
        }
        headers.iter().for_each(|(name, value)| host.set_request_header(self.context, name, value.as_deref()));
        let list = Some(destinations.as_str()).filter(|list| !list.is_empty());
        host.set_request_header(self.context, DESTINATION_HEADER, list);
        self.report.endpoint = list.and_then(|list| list.split(',').next()).map(String::from);
        self.report.account = Some(account);
        self.sent_us = Some(host.now_us());
        self.response = Tracker::new(reading);
        self.replacement = reply;
        if let Some((annotator, pick)) = self.annotator.as_mut().zip(annotations) {
            annotator.picked(host, pick, destinations);
        }
        self.annotate(host);
    }

    fn edit(&mut self, host: &mut impl Host, edits: &[Edit]) {
        match edits {
            [] => {}
            [.., last] if last.end > self.buffered || last.end == 0 => {}
            [Edit { start: 0, end, text }] => self.replace_start(host, *end, text.as_bytes()),
            [.., last] => {
                let mut start = host.request_body(self.context, 0..last.end);
                api::apply(&mut start, edits);
                self.replace_start(host, last.end, &start);
            }
        }
    }

    /// Adds members to the end of the body, which must be whole.
    pub fn append(&mut self, host: &mut impl Host, members: &str) {
        let mut body = self.body(host);
        if api::append(&mut body, members) {
            self.replace_start(host, self.buffered, &body);
        }
    }

    fn replace_start(&mut self, host: &mut impl Host, length: usize, with: &[u8]) {
        host.replace_request_start(self.context, length, with);
        self.buffered = self.buffered - length + with.len();
        // With a stale length the endpoint would silently get a cut body.
        if self.declared_bytes.is_some() {
            let length = (self.upload == Upload::Ended).then(|| self.buffered.to_string());
            host.set_request_header(self.context, "content-length", length.as_deref());
        }
    }

    pub fn refuse(&self, host: &mut impl Host, refusal: &Refusal) {
        host.refuse(self.context, &refusal.reply(Form::of(&self.head)));
    }

    /// All the fields of a body that went on unread have been seen.
    pub fn settle(&mut self, plan: &Plan) {
        self.remainder = None;
        self.report.account = Some(plan.account());
        if !self.response.has_begun() {
            self.response = Tracker::new(plan.reading());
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
        self.lingers = Lingering::No;
        let status = host.status(self.context);
        self.response.begin(status);
        if end_of_stream {
            self.response.complete();
        } else if self.response.may_edit() {
            host.set_response_header(self.context, "content-length", None);
        }
        self.replacement.take_if(|_| status != 200 || end_of_stream);
        if let Some(body) = &self.replacement {
            host.set_response_header(self.context, "content-length", Some(&body.len().to_string()));
            host.set_response_header(self.context, "content-type", Some("application/json"));
            host.set_response_header(self.context, "content-encoding", None);
            host.set_response_header(self.context, "etag", None);
        }
    }

    /// Sees a chunk go by. `size` includes any chunks that are held, and becomes what is there after any change.
    pub fn response_chunk(&mut self, host: &mut impl Host, size: &mut usize, end_of_stream: bool) -> Sighting {
        let seen = self.deadline.held_bytes().min(*size);
        let read = || host.response_chunk(self.context, seen..*size);
        let Chunk { has_first_token, is_progress, edited } = self.response.chunk(*size - seen, end_of_stream, read);
        // With the last chunk, so that the client does not have its response before the endpoint has finished.
        let replacement =
            self.replacement.as_mut().map(|body| if end_of_stream { std::mem::take(body) } else { String::new() });
        if let Some(mut edited) = replacement.map(Vec::from).or(edited) {
            if seen > 0 {
                edited.splice(..0, host.response_chunk(self.context, 0..seen));
            }
            host.replace_response_chunk(self.context, *size, &edited);
            *size = edited.len();
        }
        if has_first_token {
            self.report.first_byte_us = self.elapsed_us(host);
            self.annotate(host);
        }
        let tenant = self.report.account.as_ref().and_then(|account| account.tenant.as_deref());
        let stored_as = self.response.take_id().map(|id| ResponseKey::of(&id, tenant));
        self.report.stored_as = stored_as.or(self.report.stored_as);
        Sighting { is_news: has_first_token || stored_as.is_some(), is_progress }
    }

    pub fn response_trailers(&mut self) {
        self.response.complete();
    }

    /// The request's last report.
    pub fn finish(mut self, host: &mut impl Host) -> Report {
        self.locate(host);
        let duration = Duration::from_micros(self.elapsed_us(host).unwrap_or(0));
        let model = self.report.account.as_mut().and_then(|account| account.name_model(self.response.model()));
        let mut end = self.response.end(model, duration, || host.response_flags(self.context));
        if let Some(timeout) = self.deadline.passed {
            end.status = TIMEOUT_STATUS;
            end.cause = (timeout == Timeout::Request).then_some(Cause::RequestTimeout);
        }
        self.report.end = Some(end);
        self.annotator.iter().for_each(|annotator| annotator.ended(host, &self.report));
        self.report
    }

    fn annotate(&self, host: &mut impl Host) {
        self.annotator.iter().for_each(|annotator| annotator.update(host, &self.report));
    }

    fn elapsed_us(&self, host: &impl Host) -> Option<u64> {
        self.sent_us.map(|sent| host.now_us().saturating_sub(sent))
    }
}

/// What a chunk of a response has shown.
#[derive(Clone, Copy, Debug)]
pub struct Sighting {
    /// Whether the report has changed.
    pub is_news: bool,
    pub is_progress: bool,
}
