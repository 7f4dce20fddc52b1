//! One request's stream, from its headers to the end of its response.
//!
//! The pick rides on the answer to the last message before the gateway lets the headers go. In full duplex that is the
//! answer to the headers, which is held back until the body has come. With a buffered body it is the answer to the
//! body. In the other modes the headers go first, so the pick is made without the body.

use std::sync::Arc;

use bytes::Bytes;
use envoy_types::pb::envoy::{
    config::core::v3::Metadata,
    service::ext_proc::v3::{
        HttpBody, HttpHeaders, ProcessingRequest, ProcessingResponse, ProtocolConfiguration,
        processing_request::Request,
    },
};
use envoy_types::pb::google::protobuf::Struct;
use tokio::sync::oneshot;
use tonic::Status;
use usher_api::{Form, Head, Refusal, request::Remainder};
use usher_scheduler::{Arrival, Decision, Incoming};
use usher_wire::{Route, Verdict};

use super::{
    args::BodyMode,
    frontend::Frontend,
    grpc::{Inbox, Outbox, Stop},
    guard::RequestGuard,
    messages::{self, Part},
    outgoing::{self, Unread},
    overflow,
    upload::Upload,
};
use crate::base::offload;

/// Envoy asks for pieces of at most 64 KiB, with what surrounds them.
const PIECE_BYTES: usize = 62 << 10;

#[derive(Debug)]
pub struct Exchange {
    frontend: Arc<Frontend>,
    inbox: Inbox,
    outbox: Outbox,
    /// A message that came while the request waited.
    early: Option<ProcessingRequest>,
    request_mode: BodyMode,
    response_mode: BodyMode,
    request_ended: bool,
    form: Form,
    /// The body so far, until the pick.
    upload: Option<Upload>,
    /// Tracks the request from its pick to the end of its response.
    guard: Option<RequestGuard>,
    unread: Option<Box<Unread>>,
    /// For the answer to the last message of the response.
    attributes: Option<Struct>,
}

/// What the gateway has sent when the pick is made.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Seen {
    Headers { body_follows: bool },
    Body { end_of_stream: bool },
    Trailers,
}

impl Exchange {
    pub fn new(frontend: Arc<Frontend>, inbox: Inbox, outbox: Outbox) -> Self {
        let request_mode = frontend.args.grpc_body_mode;
        // Every mode but full duplex takes the same plain answers.
        let response_mode =
            if request_mode == BodyMode::FullDuplexStreamed { request_mode } else { BodyMode::Streamed };
        Self {
            frontend,
            inbox,
            outbox,
            early: None,
            request_mode,
            response_mode,
            request_ended: false,
            form: Form::default(),
            upload: None,
            guard: None,
            unread: None,
            attributes: None,
        }
    }

    pub async fn run(mut self) {
        let outbox = self.outbox.clone();
        let stop = tokio::select! {
            biased;
            stop = self.converse() => stop,
            () = outbox.closed() => Stop::Closed,
        };
        let status = match stop {
            Stop::Closed => Status::ok(""),
            Stop::Garbled(status) => {
                self.frontend.garbled.lock().fail(status.message());
                status
            }
        };
        drop(self);
        outbox.finish(status).await;
    }

    async fn converse(&mut self) -> Stop {
        let mut first = true;
        loop {
            if let Err(stop) = self.step(std::mem::take(&mut first)).await {
                return stop;
            }
        }
    }

    async fn step(&mut self, first: bool) -> Result<(), Stop> {
        let message = match self.early.take() {
            Some(message) => message,
            None => self.inbox.next().await?,
        };
        let metadata = message.metadata_context.as_ref();
        match message.request {
            _ if message.observability_mode => Err(misconfigured("a picker cannot work in observability_mode")),
            Some(Request::RequestHeaders(headers)) if first => {
                self.agree(message.protocol_config)?;
                self.request_headers(&headers, metadata).await
            }
            // A response that the gateway made up before the request got this far.
            Some(Request::ResponseHeaders(headers)) if first => {
                self.agree(message.protocol_config)?;
                self.response_headers(&headers, metadata).await
            }
            Some(Request::RequestHeaders(_)) => Err(misconfigured("a stream is for one request")),
            Some(_) if first => Err(misconfigured("the request's headers are needed: set request_header_mode to SEND")),
            Some(Request::RequestBody(chunk)) => self.request_body(chunk).await,
            Some(Request::RequestTrailers(_)) if self.upload.is_some() => self.pick(Seen::Trailers).await,
            Some(Request::RequestTrailers(_)) => self.outbox.send(Part::RequestTrailers.unchanged()).await,
            Some(Request::ResponseHeaders(headers)) => self.response_headers(&headers, metadata).await,
            Some(Request::ResponseBody(mut chunk)) => {
                let edited =
                    self.guard.as_mut().and_then(|guard| guard.response_chunk(&chunk.body, chunk.end_of_stream));
                let is_edited = edited.map(|edited| chunk.body = edited).is_some();
                self.complete_if(chunk.end_of_stream);
                self.pass(Part::ResponseBody, self.response_mode, chunk, is_edited).await
            }
            Some(Request::ResponseTrailers(_)) => {
                self.complete_if(true);
                self.send(Part::ResponseTrailers.unchanged()).await
            }
            None => Ok(()),
        }
    }

    /// Takes the gateway's word for its modes. Envoy gives it since 1.34.
    fn agree(&mut self, config: Option<ProtocolConfiguration>) -> Result<(), Stop> {
        if let Some(config) = config {
            let mode = |mode| messages::body_mode(mode).ok_or_else(|| misconfigured("this body mode is not supported"));
            self.request_mode = mode(config.request_body_mode)?;
            self.response_mode = mode(config.response_body_mode)?;
        }
        self.frontend.garbled.lock().clear();
        if matches!(self.request_mode, BodyMode::None | BodyMode::Streamed) || self.response_mode == BodyMode::None {
            self.frontend.said_blind.call_once(|| {
                tracing::warn!(
                    request_body_mode = ?self.request_mode,
                    response_body_mode = ?self.response_mode,
                    "the gateway hides prompts or the ends of responses, so picks are worse: use FULL_DUPLEX_STREAMED"
                );
            });
        }
        Ok(())
    }

    async fn request_headers(&mut self, headers: &HttpHeaders, metadata: Option<&Metadata>) -> Result<(), Stop> {
        let upload = self.upload.insert(Upload {
            head: messages::head(headers),
            subset: messages::subset(metadata).filter(|_| !self.frontend.args.disable_endpoint_subset_filter),
            declared: messages::header(headers, "content-length").and_then(|length| length.parse().ok()),
            body: Vec::new(),
            share: self.frontend.budget.take(0),
        });
        // The body of a tunnel begins only after the response has.
        let tunnel = upload.head.method == "CONNECT" || messages::header(headers, "upgrade").is_some();
        let has_body = !headers.end_of_stream && !tunnel && upload.declared != Some(0);
        self.form = Form::of(&upload.head);
        let rules = self.frontend.scheduler.rules();
        let classifier = &rules.intake.rules.classifier;
        // A stranger's body is not waited for.
        let has_body = has_body && classifier.check_key(&upload.head).is_ok();
        match self.request_mode {
            BodyMode::FullDuplexStreamed if has_body => Ok(()),
            BodyMode::Buffered if has_body => self.outbox.send(messages::go_on(classifier.needs_key)).await,
            mode => self.pick(Seen::Headers { body_follows: has_body && mode == BodyMode::Streamed }).await,
        }
    }

    async fn request_body(&mut self, chunk: HttpBody) -> Result<(), Stop> {
        // Some versions of Envoy repeat the last chunk of a large body.
        if self.request_ended {
            return Ok(());
        }
        self.request_ended = chunk.end_of_stream;
        let Some(upload) = &mut self.upload else { return self.watch(chunk).await };
        upload.push(chunk.body);
        if chunk.end_of_stream || self.request_mode == BodyMode::Buffered || !upload.has_room() {
            self.pick(Seen::Body { end_of_stream: chunk.end_of_stream }).await?;
        }
        Ok(())
    }

    /// Gets the verdict and passes it on, unless that has been done.
    async fn pick(&mut self, seen: Seen) -> Result<(), Stop> {
        let Some(upload) = self.upload.take() else { return Ok(()) };
        let body_bytes = upload.size();
        let Upload { head, subset, declared, body, share } = upload;
        let body = Bytes::from(body);
        let frontend = self.frontend.clone();
        let hides_response = self.response_mode == BodyMode::None;
        let is_partial = matches!(seen, Seen::Body { end_of_stream: false } | Seen::Headers { body_follows: true });
        let kept_head = is_partial.then(|| head.clone());
        let incoming = Incoming { head, body: body.clone(), body_bytes, hides_response, ..Incoming::default() };
        let mut arrival = frontend.scheduler.read(incoming).await.ok_or(Stop::Closed)?;
        arrival.tracked.request.subset = subset;
        let unread = kept_head.and_then(|head| self.rest_of(&mut arrival, head, seen));

        let id = frontend.new_id();
        let (mut guard, decision) = RequestGuard::arrive(frontend.scheduler.clone(), id, arrival, self.response_mode);
        drop(share);
        let Some(decision) = self.wait(decision).await? else { return Ok(()) };
        match offload::if_large(decision.bytes(), || decision.into_verdict()).await {
            Some(Verdict::Route(mut route)) => {
                guard.depart(&mut route);
                if let Some(ticket) = route.overflow_ticket() {
                    self.outbox.send(overflow::answer(&frontend.scheduler, ticket, guard).await).await?;
                    return self.ignore_the_rest().await;
                }
                self.guard = Some(guard);
                self.unread = unread.map(|unread| unread.going_by(&mut route).into());
                let _share = frontend.budget.take(body.len());
                self.route(*route, body.into(), declared, seen).await
            }
            Some(Verdict::Refuse(refusal)) => {
                drop(body);
                self.refuse(&refusal).await
            }
            _ => Ok(()),
        }
    }

    /// What must watch the part of the body that is still to come. It may find that the request must be refused.
    fn rest_of(&self, arrival: &mut Arrival, head: Head, seen: Seen) -> Option<Unread> {
        let scheduler = &self.frontend.scheduler;
        let plan = &arrival.draft.as_ref().ok()?.plan;
        let remainder = match seen {
            Seen::Headers { .. } => {
                let occasion = scheduler.occasion(self.response_mode == BodyMode::None);
                Ok(Remainder::blind(&scheduler.rules().intake.rules, &head, occasion))
            }
            // A gateway that buffers will not show the rest.
            _ => Remainder::new(plan.clone(), !scheduler.routes_by_model())
                .map(|rest| rest.filter(|_| self.request_mode != BodyMode::Buffered)),
        };
        let remainder = remainder.map_err(|refusal| arrival.draft = Err(refusal)).ok()??;
        Some(Unread { remainder, head, endpoint: String::new() })
    }

    /// Passes on a chunk of a body whose endpoint has been chosen.
    async fn watch(&mut self, mut chunk: HttpBody) -> Result<(), Stop> {
        let size = chunk.body.len();
        match self.unread.as_mut().map(|unread| unread.pass(&self.frontend.scheduler, &mut chunk.body)) {
            Some(Err(refusal)) => {
                self.guard.take().into_iter().for_each(|guard| guard.refuse(refusal.status));
                return self.refuse(&refusal).await;
            }
            Some(Ok(Some(plan))) => {
                self.unread = None;
                self.guard.iter_mut().for_each(|guard| guard.settle(&plan));
            }
            Some(Ok(None)) | None => {}
        }
        let is_edited = chunk.body.len() != size;
        self.pass(Part::RequestBody, self.request_mode, chunk, is_edited).await
    }

    async fn refuse(&mut self, refusal: &Refusal) -> Result<(), Stop> {
        self.outbox.send(messages::refusal(refusal, self.form)).await?;
        self.ignore_the_rest().await
    }

    /// `None` if the gateway has given up and answered the client itself.
    async fn wait(&mut self, mut verdict: oneshot::Receiver<Decision>) -> Result<Option<Decision>, Stop> {
        loop {
            tokio::select! {
                biased;
                verdict = &mut verdict => return verdict.map(Some).map_err(|_| Stop::Closed),
                // Reading is what notices a close. After one message it stops, so that the gateway keeps the rest.
                message = self.inbox.next(), if self.early.is_none() => {
                    if matches!(self.early.insert(message?).request, Some(Request::ResponseHeaders(_))) {
                        return Ok(None);
                    }
                }
            }
        }
    }

    async fn route(
        &mut self,
        mut route: Route,
        mut body: Vec<u8>,
        declared: Option<u64>,
        seen: Seen,
    ) -> Result<(), Stop> {
        let destinations = outgoing::destinations(&mut route, &self.frontend.args);
        let is_edited = outgoing::edit(&mut body, declared.filter(|_| self.unread.is_none()), &mut route);
        match (self.request_mode, seen) {
            (BodyMode::Buffered, Seen::Body { .. }) => {
                self.outbox
                    .send(Part::RequestBody.route(&destinations, &route.headers, is_edited.then_some(body)))
                    .await
            }
            // Trailers without a body: the headers have been answered, and only the metadata can still be set.
            (BodyMode::Buffered, Seen::Trailers) => {
                self.outbox.send(Part::RequestTrailers.route(&destinations, &[], None)).await
            }
            (mode, _) => {
                self.outbox.send(Part::RequestHeaders.route(&destinations, &route.headers, None)).await?;
                let end_of_stream = seen == Seen::Body { end_of_stream: true };
                if end_of_stream || !body.is_empty() {
                    self.pass(
                        Part::RequestBody,
                        mode,
                        HttpBody { body, end_of_stream, ..HttpBody::default() },
                        is_edited,
                    )
                    .await?;
                }
                if seen == Seen::Trailers {
                    self.outbox.send(Part::RequestTrailers.unchanged()).await?;
                }
                Ok(())
            }
        }
    }

    async fn response_headers(&mut self, headers: &HttpHeaders, metadata: Option<&Metadata>) -> Result<(), Stop> {
        self.upload = None;
        let status = messages::header(headers, ":status").and_then(|status| status.parse().ok()).unwrap_or(0);
        let served = messages::served(metadata).filter(|_| self.frontend.args.grpc_primary_port.is_none());
        let replacement = self.guard.as_mut().and_then(|guard| guard.response_began(status, served));
        self.complete_if(headers.end_of_stream || replacement.is_some());
        let Some(body) = replacement else {
            let may_edit = self.guard.as_ref().is_some_and(RequestGuard::may_edit_response);
            return self.outbox.send(Part::ResponseHeaders.without_headers(may_edit.then_some("content-length"))).await;
        };
        self.outbox.send(messages::replacement(headers, body)).await?;
        self.ignore_the_rest().await
    }

    /// Lets a chunk of a body go on.
    async fn pass(&mut self, part: Part, mode: BodyMode, chunk: HttpBody, is_edited: bool) -> Result<(), Stop> {
        if mode != BodyMode::FullDuplexStreamed {
            return self.send(if is_edited { part.replaced(chunk.body) } else { part.unchanged() }).await;
        }
        if chunk.body.len() <= PIECE_BYTES {
            return self.send(part.piece(chunk.body, chunk.end_of_stream)).await;
        }
        let mut pieces = chunk.body.chunks(PIECE_BYTES);
        while let Some(piece) = pieces.next() {
            self.send(part.piece(piece.into(), chunk.end_of_stream && pieces.len() == 0)).await?;
        }
        Ok(())
    }

    fn complete_if(&mut self, ended: bool) {
        if let Some(guard) = self.guard.take_if(|_| ended) {
            self.attributes = messages::attributes(&self.frontend.args.grpc_attributes, guard.complete());
        }
    }

    async fn send(&mut self, answer: ProcessingResponse) -> Result<(), Stop> {
        self.outbox.send(ProcessingResponse { dynamic_metadata: self.attributes.take(), ..answer }).await
    }

    /// After an immediate response. To close first would reset the stream under messages that are on their way.
    async fn ignore_the_rest(&mut self) -> Result<(), Stop> {
        loop {
            self.inbox.next().await?;
        }
    }
}

fn misconfigured(cause: &str) -> Stop {
    Stop::Garbled(Status::failed_precondition(cause))
}
