//! A model server that does as a test says, and remembers what it was sent.

use std::{
    collections::BTreeMap,
    net::SocketAddr,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
    time::Duration,
};

use bytes::Bytes;
use futures::{StreamExt as _, stream};
use http::{Request, Response};
use http_body_util::{BodyExt as _, Full, StreamBody, combinators::UnsyncBoxBody};
use hyper::{
    body::{Frame, Incoming},
    server::conn::http1,
    service::service_fn,
};
use hyper_util::rt::TokioIo;
use parking_lot::{Mutex, MutexGuard};
use tokio::{io::AsyncWriteExt as _, net::TcpSocket, sync::watch, task::JoinSet};

use crate::{client::Error, free_address, publisher::Publisher};

/// On each reply: the address of the pod that gave it.
pub const POD_HEADER: &str = "x-mock-pod";
/// On a request: `headers` waits for [`MockPod::release`] before any reply, `stream` sends [`FIRST_CHUNK`] and waits
/// before [`LAST_CHUNK`], and `reset` breaks the connection in place of that. `opens` sends the headers of a stream
/// and then waits, `pings` sends [`FIRST_CHUNK`] and then comments for ever, and `error` a stream that has only an error. `lines` is like `stream`, with [`LINES`]. A number is the status to answer.
pub const SCRIPT_HEADER: &str = "x-mock";

pub const FIRST_CHUNK: &str = "data: {\"choices\":[{\"delta\":{\"content\":\"Hello there\"}}]}\n\n";
const ERROR_CHUNK: &str = "data: {\"error\":{\"message\":\"The engine died.\",\"code\":500}}\n\n";
pub const LAST_CHUNK: &str = "data: [DONE]\n\n";
/// A stream of Ollama's.
pub const LINES: [&str; 2] = [
    "{\"message\":{\"content\":\"Hello\"},\"done\":false}\n",
    "{\"message\":{\"content\":\"\"},\"done\":true,\"prompt_eval_count\":700,\"eval_count\":12}\n",
];
/// What a WebSocket is sent when it is released.
pub const CLOSE_FRAME: &[u8] = b"\x88\x02\x03\xe8";
pub const REPLY: &str = r#"{"choices":[{"message":{"role":"assistant","content":"Hello"}}]}"#;

/// The address stays the pod's, but nothing listens there once it is dropped.
pub struct MockPod {
    pub address: SocketAddr,
    shared: Arc<Shared>,
    _server: JoinSet<()>,
}

pub type Responder = Box<dyn FnMut(&Request<Bytes>) -> (u16, String) + Send>;

#[derive(Default)]
pub struct State {
    /// The page at /metrics; 404 if `None`.
    pub metrics: Option<String>,
    /// Shows the moving queue of an engine that other senders keep full, in place of `metrics`.
    pub is_overloaded: bool,
    /// The `authorization` header that the page needs.
    pub metrics_key: Option<&'static str>,
    pub metrics_hang: bool,
    /// The names at /v1/models; 404 if `None`.
    pub models: Option<Vec<String>>,
    /// The engine that the list of models names as their owner.
    pub owner: Option<&'static str>,
    pub context_length: Option<u32>,
    /// If set, a request for another `Host` gets 404.
    pub host: Option<String>,
    /// Other pages that the sidecar may ask for, by path.
    pub pages: BTreeMap<&'static str, String>,
    /// The status of every inference reply, if not 200.
    pub status: Option<u16>,
    /// The script of every inference request that has none.
    pub script: Option<&'static str>,
    /// The body of a reply that is not streamed, if not [`REPLY`].
    pub reply: Option<String>,
    /// Gives the status and the body of a reply to a client, in place of those two.
    pub responder: Option<Responder>,
    /// The `server` header of its replies.
    pub server: Option<&'static str>,
    /// All but the sidecar's own requests.
    pub requests: Vec<Request<Bytes>>,
    pub scrapes: usize,
    /// How often it was asked for /v1/models.
    pub listings: usize,
}

struct Shared {
    address: SocketAddr,
    state: Mutex<State>,
    releases: watch::Sender<()>,
    connections: AtomicUsize,
}

/// A page of vLLM's.
pub fn vllm_page(waiting: u32, running: u32, kv_usage: f64) -> String {
    format!(
        "vllm:num_requests_waiting {waiting}\nvllm:num_requests_running {running}\nvllm:kv_cache_usage_perc {kv_usage}\n\
         vllm:cache_config_info{{block_size=\"16\",num_gpu_blocks=\"29205\"}} 1\n"
    )
}

impl MockPod {
    /// An idle vLLM.
    pub fn start() -> Self {
        Self::at(free_address())
    }

    pub fn serving(model: &str) -> Self {
        let pod = Self::start();
        pod.state().models = Some(vec![model.into()]);
        pod
    }

    /// A vLLM that has these events. It names a host that is not its own, which must not be believed.
    pub fn publishing(publisher: &Publisher) -> Self {
        let [live, replays] = [publisher.live, publisher.replays].map(|it| format!("tcp://pod.invalid:{}", it.port()));
        let source = serde_json::json!({"enable_kv_cache_events": true, "publisher": "zmq", "endpoint": live, "replay_endpoint": replays});
        let pod = Self::serving("mock");
        pod.state().owner = Some("vllm");
        pod.state().pages.insert("/kv_event_sources", serde_json::json!({"0": source}).to_string());
        pod
    }

    /// An idle SGLang with these settings, whose page shows so many ranks.
    pub fn sglang(server_info: &serde_json::Value, ranks: u16) -> Self {
        let pod = Self::serving("mock");
        let mut state = pod.state();
        state.owner = Some("sglang");
        state.metrics =
            Some((0..ranks).map(|rank| format!("sglang:num_running_reqs{{dp_rank=\"{rank}\"}} 0\n")).collect());
        state.pages.insert("/server_info", server_info.to_string());
        drop(state);
        pod
    }

    pub fn pool(count: usize) -> Vec<Self> {
        (0..count).map(|_| Self::start()).collect()
    }

    pub fn at(address: SocketAddr) -> Self {
        let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }.unwrap();
        socket.set_reuseaddr(true).unwrap();
        socket.bind(address).unwrap();
        let listener = socket.listen(4096).unwrap();
        let address = listener.local_addr().unwrap();
        let state = Mutex::new(State { metrics: Some(vllm_page(0, 0, 0.0)), ..State::default() });
        let shared = Arc::new(Shared { address, state, releases: watch::Sender::new(()), connections: 0.into() });

        let (mut server, pod) = (JoinSet::new(), shared.clone());
        server.spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((stream, _)) = listener.accept().await {
                let _ = stream.set_nodelay(true);
                pod.connections.fetch_add(1, Ordering::Relaxed);
                let pod = pod.clone();
                let service = service_fn(move |request| pod.clone().answer(request));
                connections
                    .spawn(http1::Builder::new().serve_connection(TokioIo::new(stream), service).with_upgrades());
                while connections.try_join_next().is_some() {}
            }
        });
        Self { address, shared, _server: server }
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.shared.state.lock()
    }

    pub fn received(&self) -> usize {
        self.state().requests.len()
    }

    /// How many connections it has ever accepted.
    pub fn connections(&self) -> usize {
        self.shared.connections.load(Ordering::Relaxed)
    }

    /// How many of its replies wait for [`Self::release`], and have not been cancelled.
    pub fn holding(&self) -> usize {
        self.shared.releases.receiver_count()
    }

    /// Lets go all the requests that it has received.
    pub fn release(&self) {
        self.shared.releases.send_replace(());
    }
}

impl Shared {
    async fn answer(
        self: Arc<Self>,
        mut request: Request<Incoming>,
    ) -> Result<Response<UnsyncBoxBody<Bytes, Error>>, Error> {
        let reply = Response::builder().header(POD_HEADER, self.address.to_string());
        let reply = self.state.lock().server.iter().fold(reply, |reply, &server| reply.header("server", server));
        let whole = |text: String| Full::from(text).map_err(Error::from).boxed_unsync();
        let upgrade = request.headers().contains_key("upgrade").then(|| hyper::upgrade::on(&mut request));
        let (head, body) = request.into_parts();
        let request = Request::from_parts(head, body.collect().await?.to_bytes());
        let path = request.uri().path().to_owned();
        let usual = self.state.lock().script.filter(|_| request.method() == "POST").unwrap_or_default();
        let script = request.headers().get(SCRIPT_HEADER).map_or(Ok(usual), |script| script.to_str())?.to_owned();

        // Subscribed under the lock, so that a test which has seen the request cannot release it too early.
        let (mut released, status, text, hang) = {
            let mut state = self.state.lock();
            let key = request.headers().get("authorization").and_then(|key| key.to_str().ok());
            let (status, text) = match path.as_str() {
                _ if state.host.as_ref().is_some_and(|host| request.headers()["host"] != host) => (Some(404), None),
                "/metrics" if state.metrics_key.is_some() && state.metrics_key != key => (Some(401), None),
                "/metrics" if state.is_overloaded => (None, Some(vllm_page(20 + state.scrapes as u32 % 2, 8, 0.5))),
                "/metrics" => (None, state.metrics.clone()),
                "/v1/models" => (None, state.models.as_deref().map(|names| model_list(names, &state))),
                path if state.pages.contains_key(path) => (None, state.pages.get(path).cloned()),
                _ => match state.responder.as_mut().map(|respond| respond(&request)) {
                    Some((status, text)) => (Some(status), Some(text)),
                    None => (state.status, state.reply.clone().or(Some(REPLY.into()))),
                },
            };
            state.scrapes += usize::from(path == "/metrics");
            state.listings += usize::from(path == "/v1/models");
            let is_page =
                ["/metrics", "/v1/models"].contains(&path.as_str()) || state.pages.contains_key(path.as_str());
            if request.headers().contains_key("x-request-id") || !is_page {
                state.requests.push(request);
            }
            (self.releases.subscribe(), script.parse().ok().or(status), text, path == "/metrics" && state.metrics_hang)
        };
        if let Some(upgrade) = upgrade {
            tokio::spawn(async move {
                let mut socket = TokioIo::new(upgrade.await?);
                released.changed().await?;
                Ok::<_, Error>(socket.write_all(CLOSE_FRAME).await?)
            });
            let reply = reply.status(101).header("connection", "upgrade").header("upgrade", "websocket");
            return Ok(reply.body(whole(String::new()))?);
        }
        if hang || script == "headers" {
            released.changed().await?;
        }
        if script == "error" {
            return Ok(reply.header("content-type", "text/event-stream").body(whole(ERROR_CHUNK.into()))?);
        }
        if script == "pings" {
            let pings = stream::repeat(": keep-alive\n\n").then(async |ping| {
                tokio::time::sleep(Duration::from_millis(50)).await;
                ping
            });
            let chunks = stream::iter([FIRST_CHUNK]).chain(pings).map(|text| Ok(Frame::data(Bytes::from(text))));
            return Ok(reply
                .header("content-type", "text/event-stream")
                .body(StreamBody::new(chunks).boxed_unsync())?);
        }
        if ["stream", "reset", "opens", "lines"].contains(&script.as_str()) {
            let ([first, last], media_type) = if script == "lines" {
                (LINES, "application/x-ndjson")
            } else {
                ([FIRST_CHUNK, LAST_CHUNK], "text/event-stream")
            };
            let first = (script != "opens").then_some(Ok(first));
            let last = async move {
                released.changed().await?;
                if script == "reset" { Err("reset".into()) } else { Ok(last) }
            };
            let chunks = stream::iter(first).chain(stream::once(last));
            let body = StreamBody::new(chunks.map(|chunk| chunk.map(|text| Frame::data(Bytes::from(text)))));
            return Ok(reply.header("content-type", media_type).body(body.boxed_unsync())?);
        }
        let status = status.unwrap_or(if text.is_some() { 200 } else { 404 });
        Ok(reply.status(status).body(whole(text.unwrap_or_default()))?)
    }
}

fn model_list(names: &[String], state: &State) -> String {
    let data: Vec<_> =
        names.iter().map(|name| serde_json::json!({"id": name, "object": "model", "owned_by": state.owner, "max_model_len": state.context_length})).collect();
    serde_json::json!({"object": "list", "data": data}).to_string()
}
