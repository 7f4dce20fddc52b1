//! Reads and writes the protocol's messages.

use std::net::{IpAddr, SocketAddr};

use envoy_types::pb::{
    envoy::{
        config::core::v3::{HeaderValue, HeaderValueOption, Metadata, header_value_option::HeaderAppendAction},
        extensions::filters::http::ext_proc::v3::processing_mode::BodySendMode,
        service::ext_proc::v3::{
            BodyMutation, BodyResponse, CommonResponse, HeaderMutation, HeadersResponse, HttpHeaders,
            ImmediateResponse, ProcessingResponse, StreamedBodyResponse, TrailersResponse, body_mutation::Mutation,
            processing_response::Response,
        },
        r#type::v3::HttpStatus,
    },
    google::protobuf::{Struct, Value, value::Kind},
};
use usher_api::{Form, HEADER_BYTES, Head, REMOVED_HEADERS, Refusal, Reply, response::Usage, tenants::KEY_HEADERS};
use usher_wire::DESTINATION_HEADER;

use super::{args::BodyMode, attributes::Attribute};

const LB: &str = "envoy.lb";
const SERVED: &str = "x-gateway-destination-endpoint-served";
const SUBSET_HINT: &str = "envoy.lb.subset_hint";
const SUBSET: &str = "x-gateway-destination-endpoint-subset";

/// `None` for a mode that this front end does not speak.
pub fn body_mode(mode: i32) -> Option<BodyMode> {
    match BodySendMode::try_from(mode).ok()? {
        BodySendMode::None => Some(BodyMode::None),
        BodySendMode::Streamed => Some(BodyMode::Streamed),
        BodySendMode::Buffered | BodySendMode::BufferedPartial => Some(BodyMode::Buffered),
        BodySendMode::FullDuplexStreamed => Some(BodyMode::FullDuplexStreamed),
        BodySendMode::Grpc => None,
    }
}

/// Old gateways fill `value`, and new ones `raw_value`.
fn pairs(headers: &HttpHeaders) -> impl Iterator<Item = (&str, &[u8])> {
    let all = headers.headers.iter().flat_map(|map| &map.headers);
    all.map(|one| (one.key.as_str(), if one.raw_value.is_empty() { one.value.as_bytes() } else { &one.raw_value }))
}

pub fn header(headers: &HttpHeaders, name: &str) -> Option<String> {
    let (_, value) = pairs(headers).find(|(key, _)| key.eq_ignore_ascii_case(name))?;
    Some(String::from_utf8_lossy(&value[..value.len().min(HEADER_BYTES)]).into())
}

pub fn head(headers: &HttpHeaders) -> Head {
    Head::read(pairs(headers))
}

/// The addresses under a key, as a list or joined by commas. One without a port gets port 0.
fn addresses(metadata: Option<&Metadata>, namespace: &str, key: &str) -> Option<Vec<SocketAddr>> {
    let value = metadata?.filter_metadata.get(namespace)?.fields.get(key)?;
    let values = match &value.kind {
        Some(Kind::ListValue(list)) => list.values.as_slice(),
        _ => std::slice::from_ref(value),
    };
    let texts = values.iter().filter_map(|value| match &value.kind {
        Some(Kind::StringValue(text)) => Some(text.split(',').map(str::trim)),
        _ => None,
    });
    let parse = |text: &str| text.parse().or_else(|_| text.parse().map(|ip: IpAddr| (ip, 0).into())).ok();
    Some(texts.flatten().filter_map(parse).collect())
}

pub fn subset(metadata: Option<&Metadata>) -> Option<Vec<SocketAddr>> {
    addresses(metadata, SUBSET_HINT, SUBSET)
}

pub fn served(metadata: Option<&Metadata>) -> Option<SocketAddr> {
    addresses(metadata, LB, SERVED)?.pop().filter(|address| address.port() != 0)
}

/// The message that an answer is for.
#[derive(Clone, Copy, Debug)]
pub enum Part {
    RequestHeaders,
    RequestBody,
    RequestTrailers,
    ResponseHeaders,
    ResponseBody,
    ResponseTrailers,
}

impl Part {
    pub fn unchanged(self) -> ProcessingResponse {
        self.changed(CommonResponse::default())
    }

    /// Hands back a piece of a body in full duplex, where the gateway keeps no copy.
    pub fn piece(self, body: Vec<u8>, end_of_stream: bool) -> ProcessingResponse {
        let piece = StreamedBodyResponse { body, end_of_stream, ..StreamedBodyResponse::default() };
        let body_mutation = Some(BodyMutation { mutation: Some(Mutation::StreamedResponse(piece)) });
        self.changed(CommonResponse { body_mutation, ..CommonResponse::default() })
    }

    /// Replaces a chunk of a body in any other mode.
    pub fn replaced(self, body: Vec<u8>) -> ProcessingResponse {
        let body_mutation = Some(BodyMutation { mutation: Some(Mutation::Body(body)) });
        self.changed(CommonResponse { body_mutation, ..CommonResponse::default() })
    }

    pub fn without_headers<'a>(self, names: impl IntoIterator<Item = &'a str>) -> ProcessingResponse {
        let remove_headers: Vec<_> = names.into_iter().map(String::from).collect();
        let header_mutation =
            (!remove_headers.is_empty()).then(|| HeaderMutation { set_headers: Vec::new(), remove_headers });
        self.changed(CommonResponse { header_mutation, ..CommonResponse::default() })
    }

    /// Names the endpoints in both places, since a gateway may read either. `body` replaces a buffered one.
    pub fn route(
        self,
        destinations: &str,
        headers: &[(String, Option<String>)],
        body: Option<Vec<u8>>,
    ) -> ProcessingResponse {
        let mut set_headers = vec![set(DESTINATION_HEADER, destinations)];
        // A gateway removes headers before it sets any.
        let mut remove_headers = Vec::from(REMOVED_HEADERS.map(String::from));
        for (name, value) in headers {
            match value {
                Some(value) => set_headers.push(set(name, value.as_str())),
                None => remove_headers.push(name.clone()),
            }
        }
        let changes = CommonResponse {
            header_mutation: Some(HeaderMutation { set_headers, remove_headers }),
            body_mutation: body.map(|body| BodyMutation { mutation: Some(Mutation::Body(body)) }),
            // A route may match on the header.
            clear_route_cache: true,
            ..CommonResponse::default()
        };
        let field = |key: &str, kind| Struct { fields: [(key.into(), Value { kind: Some(kind) })].into() };
        let lb = field(DESTINATION_HEADER, Kind::StringValue(destinations.into()));
        ProcessingResponse { dynamic_metadata: Some(field(LB, Kind::StructValue(lb))), ..self.changed(changes) }
    }

    fn changed(self, changes: CommonResponse) -> ProcessingResponse {
        let response = Some(changes);
        answer(match self {
            Self::RequestHeaders => Response::RequestHeaders(HeadersResponse { response }),
            Self::RequestBody => Response::RequestBody(BodyResponse { response }),
            Self::RequestTrailers => Response::RequestTrailers(TrailersResponse::default()),
            Self::ResponseHeaders => Response::ResponseHeaders(HeadersResponse { response }),
            Self::ResponseBody => Response::ResponseBody(BodyResponse { response }),
            Self::ResponseTrailers => Response::ResponseTrailers(TrailersResponse::default()),
        })
    }
}

/// Asks for a buffered body. The client's own destination and a tenant's key go now, in case the gateway fails open
/// before the pick.
pub fn go_on(has_key: bool) -> ProcessingResponse {
    let keys = KEY_HEADERS.into_iter().filter(|_| has_key);
    Part::RequestHeaders.without_headers(REMOVED_HEADERS.into_iter().chain([DESTINATION_HEADER]).chain(keys))
}

pub fn attributes(attributes: &[Attribute], usage: Usage) -> Option<Struct> {
    let mut metadata = Struct::default();
    for (attribute, figure) in attributes.iter().filter_map(|attribute| Some((attribute, attribute.of(usage)?))) {
        let namespace = metadata.fields.entry(attribute.namespace.clone()).or_default();
        if let Kind::StructValue(values) = namespace.kind.get_or_insert_with(|| Kind::StructValue(Struct::default())) {
            values.fields.insert(attribute.name.clone(), Value { kind: Some(Kind::NumberValue(figure)) });
        }
    }
    Some(metadata).filter(|metadata| !metadata.fields.is_empty())
}

pub fn refusal(refusal: &Refusal, form: Form) -> ProcessingResponse {
    let Reply { status, headers, body } = refusal.reply(form);
    immediate(status, headers.into_iter().map(|(name, value)| set(&name, value)).collect(), body, &refusal.code)
}

/// Replaces the JSON body of a response, and keeps those of its headers that are not about the old one.
pub fn replacement(response: &HttpHeaders, body: String) -> ProcessingResponse {
    const STALE: [&str; 5] = [":", "content-", "etag", "transfer-encoding", "x-envoy-"];
    let kept = pairs(response).filter(|(name, _)| !STALE.iter().any(|start| name.starts_with(start)));
    let headers = kept.chain([("content-type", &b"application/json"[..])]).map(|(name, value)| set(name, value));
    immediate(200, headers.collect(), body, "models")
}

pub fn response(head: &http::response::Parts, body: Vec<u8>) -> ProcessingResponse {
    let headers = head.headers.iter().map(|(name, value)| set(name.as_str(), value.as_bytes()));
    immediate(head.status.as_u16(), headers.collect(), body, "overflow")
}

fn immediate(
    status: u16,
    set_headers: Vec<HeaderValueOption>,
    body: impl Into<Vec<u8>>,
    why: &str,
) -> ProcessingResponse {
    answer(Response::ImmediateResponse(ImmediateResponse {
        status: Some(HttpStatus { code: status.into() }),
        headers: Some(HeaderMutation { set_headers, remove_headers: Vec::new() }),
        body: body.into(),
        grpc_status: None,
        details: format!("usher_{why}"),
    }))
}

fn answer(response: Response) -> ProcessingResponse {
    ProcessingResponse { response: Some(response), ..ProcessingResponse::default() }
}

/// Replaces every value that the header had.
fn set(name: &str, value: impl Into<Vec<u8>>) -> HeaderValueOption {
    HeaderValueOption {
        header: Some(HeaderValue { key: name.into(), value: String::new(), raw_value: value.into() }),
        append_action: HeaderAppendAction::OverwriteIfExistsOrAdd.into(),
        ..HeaderValueOption::default()
    }
}
