//! Model servers that answer at once, so that all that is measured is the router.

use std::{
    convert::Infallible,
    net::SocketAddr,
    sync::atomic::{AtomicU64, Ordering},
    time::Duration,
};

use bytes::Bytes;
use futures::{StreamExt as _, stream};
use http::{Method, Request, Response};
use http_body_util::{BodyExt as _, StreamBody};
use hyper::{
    body::{Frame, Incoming},
    server::conn::http1,
    service::service_fn,
};
use hyper_util::rt::TokioIo;
use memchr::memmem;
use tokio::net::TcpListener;
use usher_harness::{
    client::{Body, full},
    free_address,
    mock::vllm_page,
};

pub const CHUNKS: usize = 300;
/// Far enough apart that a router handles each chunk by itself, as it does with a real model.
const CHUNK_GAP: Duration = Duration::from_millis(3);
pub const TEXT: &str = "THE-END";
pub const DONE: &str = "data: [DONE]\n\n";
/// The text of each chunk, in JSON.
pub const WORD: &str = r#"" word""#;
const CHUNK: &str = concat!(
    r#"data: {"id":"chatcmpl-0123456789abcdef","object":"chat.completion.chunk","created":1700000000,"model":"mock","#,
    r#""choices":[{"index":0,"delta":{"content":" word"},"logprobs":null,"finish_reason":null}]}"#,
    "\n\n"
);

/// How many requests came with a destination header, which is to say that usher picked.
pub static PICKED: AtomicU64 = AtomicU64::new(0);

pub async fn start() -> SocketAddr {
    let listener = TcpListener::bind(free_address()).await.unwrap();
    let address = listener.local_addr().unwrap();
    tokio::spawn(async move {
        while let Ok((stream, _)) = listener.accept().await {
            stream.set_nodelay(true).unwrap();
            tokio::spawn(http1::Builder::new().serve_connection(TokioIo::new(stream), service_fn(answer)));
        }
    });
    address
}

async fn answer(request: Request<Incoming>) -> hyper::Result<Response<Body>> {
    let reply = |kind, body| Ok(Response::builder().header("content-type", kind).body(body).unwrap());
    let (head, mut body) = request.into_parts();
    match head.uri.path() {
        path if head.method == Method::POST && path.starts_with("/v1/") => {}
        "/health" => return reply("text/plain", full("")),
        "/metrics" => return reply("text/plain", full(vllm_page(0, 0, 0.0))),
        "/v1/models" => {
            let list = r#"{"object":"list","data":[{"id":"mock","object":"model","owned_by":"vllm"}]}"#;
            return reply("application/json", full(list));
        }
        _ => return Ok(Response::builder().status(404).body(full("")).unwrap()),
    }

    // Routers that rebuild the body may move the field, but it stays near one end.
    let (mut size, mut streamed, mut counted, mut is_prefill) = (0, false, false, false);
    while let Some(frame) = body.frame().await {
        let data = frame?.into_data().unwrap_or_default();
        let edge = data.len().min(400);
        let has = |text: &str| {
            [&data[..edge], &data[data.len() - edge..]].iter().any(|end| memmem::find(end, text.as_bytes()).is_some())
        };
        streamed |= has(r#""stream":true"#);
        counted |= has(r#""continuous_usage_stats":true"#);
        is_prefill |= has(r#""do_remote_decode":true"#);
        size += data.len();
    }
    let was_picked = head.headers.contains_key(usher_wire::DESTINATION_HEADER) && !is_prefill;
    PICKED.fetch_add(was_picked.into(), Ordering::Relaxed);
    if streamed {
        let chunks = stream::iter(1..=CHUNKS).then(move |n| async move {
            tokio::time::sleep(CHUNK_GAP).await;
            let usage =
                || format!(r#""usage":{{"prompt_tokens":250,"total_tokens":{},"completion_tokens":{n}}}}}"#, 250 + n);
            let chunk = match (n, counted) {
                (CHUNKS, true) => format!("data: {{\"choices\":[],{}\n\n{DONE}", usage()).into(),
                (CHUNKS, false) => DONE.into(),
                (_, true) => format!("{},{}\n\n", &CHUNK[..CHUNK.len() - "}\n\n".len()], usage()).into(),
                (_, false) => Bytes::from(CHUNK),
            };
            Ok::<_, Infallible>(Frame::data(chunk))
        });
        return reply("text/event-stream", StreamBody::new(chunks).boxed_unsync());
    }
    let (prompt, total) = (size / 4, size / 4 + 1);
    let transfer =
        if is_prefill { r#","kv_transfer_params":{"do_remote_prefill":true,"remote_block_ids":[[5]]}"# } else { "" };
    let completion = format!(
        r#"{{"id":"chatcmpl-0123456789abcdef","object":"chat.completion","created":1700000000,"model":"mock","choices":[{{"index":0,"message":{{"role":"assistant","content":"{TEXT}"}},"finish_reason":"stop"}}],"usage":{{"prompt_tokens":{prompt},"completion_tokens":1,"total_tokens":{total}}}{transfer}}}"#
    );
    reply("application/json", full(completion))
}
