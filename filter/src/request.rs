//! One request: the changes that a verdict makes to it, and what is seen of its response.

use usher_wire::{Annotations, DESTINATION_HEADER, Edit, End, Head, Phase, Report, Route, Tail};

use crate::{ContextId, Host, link::Token};

/// Longer header values are cut, so that a client cannot make the sidecar keep much.
const HEADER_BYTES: usize = 256;

const STALL_US: u64 = 3_000_000;

#[derive(Debug, Default)]
pub struct Request {
    context: ContextId,
    /// What the sidecar is told.
    pub report: Report,
    /// How much of the body Envoy holds.
    pub buffered: usize,
    /// That size, and when it was first seen by [`Request::is_stalled`].
    progress: (usize, u64),
    /// The open ask.
    pub call: Option<Token>,
    /// Whether the report has changed since it was last sent.
    pub dirty: bool,
    pub head: Head,
    sent_us: Option<u64>,
    /// Kept only if the response is worth reading.
    tail: Option<Tail>,
    /// What is left to send of a body that replaces the endpoint's.
    replacement: Option<String>,
    /// The note, and the destinations that its pods belong to.
    note: Option<(Annotations, String)>,
    end: End,
}

impl Request {
    pub fn new(host: &mut impl Host, context: ContextId, id: u64, wanted_headers: &[String]) -> Self {
        let mut header = |name: &str| {
            let mut value = host.request_header(context, name)?;
            value.truncate(value.floor_char_boundary(HEADER_BYTES));
            Some(value)
        };
        let head = Head {
            method: header(":method").unwrap_or_default(),
            // A query may hold a credential.
            path: header(":path").and_then(|path| path.split('?').next().map(String::from)).unwrap_or_default(),
            request_id: header("x-request-id").unwrap_or_default(),
            headers: wanted_headers.iter().filter_map(|name| Some((name.clone(), header(name)?))).collect(),
        };
        Self { context, head, report: Report { id, ..Report::default() }, ..Self::default() }
    }

    pub fn is_held(&self) -> bool {
        matches!(self.report.phase, Phase::Receiving | Phase::Asking | Phase::Waiting)
    }

    /// Whether it still needs an answer from this call.
    pub fn asks_by(&self, token: Token) -> bool {
        self.report.phase == Phase::Asking && self.call == Some(token)
    }

    /// How much of the worker's buffer budget it takes. The sidecar's queue has its own bound for those that wait.
    pub fn budget_bytes(&self) -> u64 {
        if matches!(self.report.phase, Phase::Receiving | Phase::Asking) { self.buffered as u64 } else { 0 }
    }

    /// Whether its upload has not moved between looks that are some seconds apart.
    pub fn is_stalled(&mut self, now_us: u64) -> bool {
        if self.progress.0 != self.buffered {
            self.progress = (self.buffered, now_us);
        }
        self.report.phase == Phase::Receiving && self.buffered > 0 && now_us.abs_diff(self.progress.1) >= STALL_US
    }

    pub fn body(&self, host: &mut impl Host) -> Vec<u8> {
        if self.buffered == 0 { Vec::new() } else { host.request_body(self.context, self.buffered) }
    }

    pub fn follow(&mut self, host: &mut impl Host, route: Route) {
        if let Some(edit) = &route.edit {
            self.edit(host, edit);
        }
        self.address(host, Some(&route.destinations));
        self.tail = route.read_usage.then(Tail::default);
        self.replacement = route.reply;
        self.note = route.note.map(|note| (note, route.destinations));
    }

    /// Sets the destinations, or leaves the choice to Envoy. Either way a header that the client sent is gone.
    pub fn address(&mut self, host: &mut impl Host, destinations: Option<&str>) {
        host.set_request_header(self.context, DESTINATION_HEADER, destinations);
        self.report.endpoint = destinations.and_then(|list| list.split(',').next()).map(String::from);
        self.sent_us = Some(host.now_us());
    }

    fn edit(&mut self, host: &mut impl Host, Edit { start, end, text }: &Edit) {
        if start >= end || *end > self.buffered {
            return;
        }
        let mut prefix = if *start == 0 { Vec::new() } else { host.request_body(self.context, *start) };
        prefix.extend_from_slice(text.as_bytes());
        host.replace_request_start(self.context, *end, &prefix);
        // With a stale length the endpoint would silently get a cut body.
        if host.request_header(self.context, "content-length").is_some() {
            let length = self.buffered - end + prefix.len();
            host.set_request_header(self.context, "content-length", Some(&length.to_string()));
        }
    }

    /// Asks Envoy where the request went, unless the response has already told.
    pub fn locate(&mut self, host: &mut impl Host) {
        if self.sent_us.is_some()
            && self.end.status == 0
            && let Some(upstream) = host.upstream(self.context)
        {
            self.report.endpoint = Some(upstream);
        }
    }

    pub fn response_began(&mut self, host: &mut impl Host, end_of_stream: bool) {
        self.locate(host);
        self.end.status = host.status(self.context);
        self.end.complete = end_of_stream;
        if self.end.status == 404 {
            self.tail = Some(Tail::default());
        }
        self.replacement.take_if(|_| self.end.status != 200 || end_of_stream);
        if let Some(body) = &self.replacement {
            host.set_response_header(self.context, "content-length", Some(&body.len().to_string()));
            host.set_response_header(self.context, "content-type", Some("application/json"));
            host.set_response_header(self.context, "content-encoding", None);
            host.set_response_header(self.context, "etag", None);
        }
    }

    /// Sees a chunk go by, and says whether it is the first.
    pub fn response_chunk(&mut self, host: &mut impl Host, size: usize, end_of_stream: bool) -> bool {
        self.end.complete = end_of_stream;
        if let Some(body) = &mut self.replacement {
            // With the last chunk, so that the client does not have its response before the endpoint has finished.
            let with = if end_of_stream { std::mem::take(body) } else { String::new() };
            host.replace_response_chunk(self.context, size, with.as_bytes());
        } else if let Some(tail) = self.tail.as_mut().filter(|_| size > 0) {
            tail.push(&host.response_chunk(self.context, size.saturating_sub(Tail::BYTES)..size));
        }
        if size == 0 {
            return false;
        }
        self.end.chunks = self.end.chunks.saturating_add(1);
        self.end.reply_bytes += size as u64;
        if self.end.chunks == 1 {
            self.report.first_byte_us = self.elapsed_us(host);
        }
        self.end.chunks == 1
    }

    pub fn response_trailers(&mut self) {
        self.end.complete = true;
    }

    /// Its last report.
    pub fn finish(mut self, host: &mut impl Host, annotate: bool) -> Report {
        self.locate(host);
        self.end.duration_us = self.elapsed_us(host).unwrap_or(0);
        if !self.end.complete || self.end.status >= 400 {
            self.end.flags = host.response_flags(self.context);
        }
        if let Some(tail) = &self.tail {
            self.end.usage = tail.usage();
            self.end.model_not_found = self.end.status == 404 && tail.mentions_model();
        }
        if annotate {
            self.annotate(host);
        }
        Report { end: Some(self.end), ..self.report }
    }

    fn annotate(&self, host: &mut impl Host) {
        if let Phase::Unrouted(why) = self.report.phase {
            host.annotate(self.context, "usher_fail_open", why.code());
        }
        if let Some(us) = self.report.first_byte_us {
            let waited = self.note.as_ref().map_or(0, |(note, _)| note.wait_ms);
            host.annotate(self.context, "usher_ttft_ms", &(waited + us / 1000).to_string());
        }
        let Some((note, destinations)) = &self.note else { return };
        host.annotate(self.context, "usher_wait_ms", &note.wait_ms.to_string());
        host.annotate(self.context, "usher_predicted_cached_tokens", &note.predicted_cached_tokens.to_string());
        let mut pods = destinations.split(',').zip(&note.pods);
        if let Some((_, pod)) = pods.find(|(address, _)| Some(*address) == self.report.endpoint.as_deref()) {
            host.annotate(self.context, "usher_pod", pod);
        }
    }

    fn elapsed_us(&self, host: &impl Host) -> Option<u64> {
        self.sent_us.map(|sent| host.now_us().saturating_sub(sent))
    }
}
