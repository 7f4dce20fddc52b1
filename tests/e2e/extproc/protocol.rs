//! Gateways that behave as no current Envoy does, played by a gRPC client.

use std::net::SocketAddr;

use envoy_types::pb::envoy::{
    config::core::v3::{HeaderMap, HeaderValue},
    service::ext_proc::v3::{
        CommonResponse, HttpBody, HttpHeaders, HttpTrailers, ProcessingRequest, ProcessingResponse,
        body_mutation::Mutation, external_processor_client::ExternalProcessorClient, processing_request::Request,
        processing_response::Response,
    },
};
use tokio::{sync::mpsc, time::timeout};
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::{Code, Status, Streaming, transport::Channel};
use usher_harness::wait::PATIENCE;
use usher_wire::DESTINATION_HEADER;

use crate::{complaints, picker};

pub async fn channel(address: SocketAddr) -> Channel {
    Channel::from_shared(format!("http://{address}")).unwrap().connect().await.unwrap()
}

/// A stream that never says its modes.
struct Call(mpsc::UnboundedSender<ProcessingRequest>, Streaming<ProcessingResponse>);

impl Call {
    async fn open(address: SocketAddr, messages: impl IntoIterator<Item = Request>) -> Self {
        let (sender, receiver) = mpsc::unbounded_channel();
        let mut client = ExternalProcessorClient::new(channel(address).await);
        let call = Self(sender, client.process(UnboundedReceiverStream::new(receiver)).await.unwrap().into_inner());
        messages.into_iter().for_each(|message| call.send(message));
        call
    }

    fn send(&self, message: Request) {
        self.0.send(ProcessingRequest { request: Some(message), ..ProcessingRequest::default() }).unwrap();
    }

    async fn next(&mut self) -> Result<Response, Status> {
        Ok(timeout(*PATIENCE, self.1.message()).await.unwrap()?.unwrap().response.unwrap())
    }

    async fn changes(&mut self) -> CommonResponse {
        match self.next().await.unwrap() {
            Response::RequestHeaders(headers) | Response::ResponseHeaders(headers) => headers.response.unwrap(),
            Response::RequestBody(body) | Response::ResponseBody(body) => body.response.unwrap(),
            other => panic!("{other:?}"),
        }
    }
}

/// In the old field for values.
fn headers(pairs: &[(&str, &str)]) -> HttpHeaders {
    let header = |&(key, value): &(&str, &str)| HeaderValue { key: key.into(), value: value.into(), raw_value: vec![] };
    HttpHeaders { headers: Some(HeaderMap { headers: pairs.iter().map(header).collect() }), ..HttpHeaders::default() }
}

fn post() -> Request {
    Request::RequestHeaders(headers(&[(":method", "POST"), (":path", "/v1/completions"), ("content-length", "20")]))
}

fn chunk(text: &str, end_of_stream: bool) -> HttpBody {
    HttpBody { body: text.into(), end_of_stream, ..HttpBody::default() }
}

fn assert_routed(changes: &CommonResponse, pod: SocketAddr) {
    let set = changes.header_mutation.iter().flat_map(|mutation| &mutation.set_headers).flat_map(|one| &one.header);
    let set = Vec::from_iter(set.map(|header| format!("{}: {}", header.key, header.raw_value.escape_ascii())));
    assert_eq!(set, [format!("{DESTINATION_HEADER}: {pod}"), "content-length: 24".into()]);
}

fn piece(changes: CommonResponse) -> (String, bool) {
    let Some(Mutation::StreamedResponse(piece)) = changes.body_mutation.unwrap().mutation else { panic!("no piece") };
    (String::from_utf8(piece.body).unwrap(), piece.end_of_stream)
}

const BODY: &str = r#"{"model":"old-name"}"#;
const REWRITTEN: &str = r#"{"model":"the-new-name"}"#;

#[tokio::test]
async fn a_gateway_that_does_not_say_its_modes_is_taken_for_full_duplex() {
    let (pods, picker) = picker(1, &[]).await;
    let [start, rest] = [&BODY[..13], &BODY[13..]].map(|text| Request::RequestBody(chunk(text, false)));
    let mut call =
        Call::open(picker.grpc, [post(), start, rest, Request::RequestTrailers(HttpTrailers::default())]).await;
    assert_routed(&call.changes().await, pods[0].address);
    assert_eq!(piece(call.changes().await), (REWRITTEN.into(), false));
    assert!(matches!(call.next().await.unwrap(), Response::RequestTrailers(_)));

    call.send(Request::ResponseHeaders(headers(&[(":status", "200")])));
    call.send(Request::ResponseBody(chunk("Hello", false)));
    assert_eq!(call.changes().await, CommonResponse::default());
    assert_eq!(piece(call.changes().await), ("Hello".into(), false));
    assert_eq!(picker.bookings().await, [(pods[0].address, 1)]);
    call.send(Request::ResponseTrailers(HttpTrailers::default()));
    assert!(matches!(call.next().await.unwrap(), Response::ResponseTrailers(_)));
    assert_eq!(picker.bookings().await, []);
}

#[tokio::test]
async fn a_flag_says_that_it_buffers() {
    let (pods, picker) = picker(1, &["--grpc-body-mode=buffered"]).await;
    let mut call = Call::open(picker.grpc, [post()]).await;
    let removed = call.changes().await.header_mutation.unwrap().remove_headers;
    assert_eq!(removed, [&usher_api::REMOVED_HEADERS[..], &[DESTINATION_HEADER]].concat());
    call.send(Request::RequestBody(chunk(BODY, true)));
    let changes = call.changes().await;
    assert_routed(&changes, pods[0].address);
    assert_eq!(changes.body_mutation.unwrap().mutation, Some(Mutation::Body(REWRITTEN.into())));
    drop(call);
    picker.settled().await;
}

#[tokio::test]
async fn a_repeated_last_chunk_is_not_passed_on_twice() {
    let (_pods, picker) = picker(1, &[]).await;
    let last = Request::RequestBody(chunk(BODY, true));
    let reply = Request::ResponseHeaders(headers(&[(":status", "200")]));
    let mut call = Call::open(picker.grpc, [post(), last.clone(), last, reply]).await;
    call.changes().await;
    assert_eq!(piece(call.changes().await), (REWRITTEN.into(), true));
    assert!(matches!(call.next().await.unwrap(), Response::ResponseHeaders(_)));
}

#[tokio::test]
async fn a_gateway_that_skips_the_headers_is_told_the_setting_and_logged_once() {
    let (_pods, picker) = picker(1, &[]).await;
    for _ in 0..5 {
        let status = Call::open(picker.grpc, [Request::RequestBody(chunk(BODY, true))]).await.next().await.unwrap_err();
        assert_eq!(status.code(), Code::FailedPrecondition);
        assert!(status.message().contains("request_header_mode"));
    }
    let log = picker.process.log();
    assert_eq!(complaints(&log).iter().filter(|line| line.contains("request_header_mode")).count(), 1);
}
