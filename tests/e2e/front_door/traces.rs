//! Envoy's spans, at a receiver that is generated from OpenTelemetry's own definitions.

use std::collections::BTreeMap;

use opentelemetry_proto::tonic::{
    collector::trace::v1::{
        ExportTraceServiceRequest as Export, ExportTraceServiceResponse,
        trace_service_server::{TraceService, TraceServiceServer},
    },
    common::v1::any_value::Value,
    trace::v1::Span,
};
use prost::Message as _;
use tokio::{net::TcpListener, sync::mpsc};
use tonic::{Request, Response, Status};
use usher_harness::{Gateway, MockPod, client, eventually, free_address};

use crate::{refusal, streamed};

const TRACE: &str = "0af7651916cd43dd8448eb211c80319c";
const CLIENT_SPAN: &str = "b7ad6b7169203331";
const REQUEST_ID: &str = "5f0c1f0e-7b1a-4c56-9d0e-3a1b2c3d4e5f";

struct Receiver(mpsc::UnboundedSender<Export>);

#[tonic::async_trait]
impl TraceService for Receiver {
    async fn export(&self, request: Request<Export>) -> Result<Response<ExportTraceServiceResponse>, Status> {
        self.0.send(request.into_inner()).unwrap();
        Ok(Response::new(Default::default()))
    }
}

fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

/// Sends a request, and checks the span that `export` then gives.
async fn check(endpoint: String, mut export: impl FnMut() -> Option<Export>) {
    let pods = MockPod::pool(1);
    let gateway = Gateway::builder()
        .pods(&pods)
        .init([format!("--otlp-endpoint={endpoint}"), "--access-log".into()])
        .start()
        .await;
    let headers = [("traceparent", &*format!("00-{TRACE}-{CLIENT_SPAN}-01")), ("x-request-id", REQUEST_ID)];
    let reply = gateway.send(client::post_to("/v1/chat/completions?key=secret", &streamed("A secret"), &headers)).await;
    assert_eq!(reply.header("x-request-id"), REQUEST_ID);

    let export = eventually("the span", async || export()).await;
    assert!(!format!("{export:?}").contains("secret"), "{export:?}");
    let [span]: &[Span; 1] = export.resource_spans[0].scope_spans[0].spans[..].try_into().unwrap();
    assert_eq!([hex(&span.trace_id), hex(&span.parent_span_id)], [TRACE, CLIENT_SPAN]);
    assert_eq!(pods[0].state().requests[0].headers()["traceparent"], format!("00-{TRACE}-{}-01", hex(&span.span_id)));
    assert_eq!(gateway.access_log(REQUEST_ID).await["trace_id"], TRACE);

    let texts = span.attributes.iter().filter_map(|it| match it.value.as_ref()?.value.as_ref()? {
        Value::StringValue(text) => Some((it.key.strip_prefix("usher.")?, text.as_str())),
        _ => None,
    });
    let tags: BTreeMap<_, _> = texts.collect();
    let expected = [&*pods[0].address.to_string(), "no other pod was a candidate", "mock", "0"];
    assert_eq!(["pod", "reason", "model", "predicted_cached_tokens"].map(|key| tags[key]), expected);
    assert!(tags["wait_ms"].parse::<u32>().unwrap() <= tags["ttft_ms"].parse().unwrap());
}

#[tokio::test]
async fn a_span_goes_by_grpc_between_the_clients_and_the_model_servers() {
    let (address, (sender, mut exports)) = (free_address(), mpsc::unbounded_channel());
    let incoming = tokio_stream::wrappers::TcpListenerStream::new(TcpListener::bind(address).await.unwrap());
    let server = tonic::transport::Server::builder().add_service(TraceServiceServer::new(Receiver(sender)));
    tokio::spawn(server.serve_with_incoming(incoming));
    check(format!("http://{address}"), || exports.try_recv().ok()).await;
}

#[tokio::test]
async fn or_by_http() {
    let collector = MockPod::start();
    let export = || collector.state().requests.pop().map(|request| Export::decode(request.into_body()).unwrap());
    check(format!("http://{}/v1/traces", collector.address), export).await;
    assert!(refusal(&["--otlp-endpoint=collector:4317"], "").contains("expected a URL"));
}

#[tokio::test]
async fn the_query_stays_out_of_the_spans_of_an_old_envoy_too() {
    let (collector, pods) = (MockPod::start(), MockPod::pool(1));
    let flags = [format!("--otlp-endpoint=http://{}/v1/traces", collector.address), "--envoy-version=1.36".into()];
    let gateway = Gateway::builder().pods(&pods).init(flags).start().await;
    gateway.send(client::post_to("/v1/chat/completions?key=secret", &streamed("Hello"), &[])).await;
    let request = eventually("the span", async || collector.state().requests.pop()).await;
    let export = format!("{:?}", Export::decode(request.into_body()).unwrap());
    assert!(export.contains("http.url") && !export.contains("secret"), "{export}");
}
