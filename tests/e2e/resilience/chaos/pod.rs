//! A model server whose reply proves what it was sent, and that can be made to fail, hang and crash.

use std::{convert::Infallible, net::SocketAddr, time::Duration};

use bytes::Bytes;
use futures::{StreamExt as _, stream};
use http::{Request, Response};
use http_body_util::{BodyExt as _, StreamBody};
use hyper::{
    body::{Frame, Incoming},
    server::conn::http1,
    service::service_fn,
};
use hyper_util::rt::TokioIo;
use tokio::{net::TcpListener, sync::watch, task::JoinSet, time::sleep};
use usher_harness::{
    client::{Body, CHAT, Error, full},
    mock::vllm_page,
};
use xxhash_rust::xxh3::xxh3_64;

/// On a request whose reply should come in pieces.
pub const STREAM_HEADER: &str = "x-stream";
const STEP: Duration = Duration::from_millis(10);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mood {
    Well,
    Failing,
    /// It answers nothing, not even a scrape, until its mood changes.
    Hung,
}

/// Dropping it is a crash.
pub struct Pod {
    pub address: SocketAddr,
    pub mood: watch::Sender<Mood>,
    server: JoinSet<()>,
}

/// The only right reply to `body`.
pub fn events(body: &[u8]) -> impl Iterator<Item = String> + use<> {
    let hash = xxh3_64(body);
    (0..2 + hash % 6).map(move |index| format!("data: {{\"index\":{index},\"echo\":\"{hash:x}\"}}\n\n"))
}

impl Pod {
    pub async fn start(address: SocketAddr) -> Self {
        let listener = TcpListener::bind(address).await.unwrap();
        let ((mood, moods), mut server) = (watch::channel(Mood::Well), JoinSet::new());
        server.spawn(async move {
            let mut connections = JoinSet::new();
            loop {
                let (socket, moods) = (listener.accept().await.unwrap().0, moods.clone());
                let _ = socket.set_nodelay(true);
                let service = service_fn(move |request| answer(request, moods.clone()));
                connections.spawn(http1::Builder::new().serve_connection(TokioIo::new(socket), service));
                while connections.try_join_next().is_some() {}
            }
        });
        Self { address, mood, server }
    }

    /// Returns once its port is free again.
    pub async fn crash(&mut self) {
        self.server.shutdown().await;
    }
}

async fn answer(request: Request<Incoming>, mut moods: watch::Receiver<Mood>) -> Result<Response<Body>, Error> {
    let (head, body) = request.into_parts();
    let events = events(&body.collect().await?.to_bytes());
    let mood = *moods.wait_for(|&mood| mood != Mood::Hung).await?;
    let (status, body) = match head.uri.path() {
        // A small cache, so that the sidecar's index is full early and its memory can be seen to level off.
        "/metrics" => (200, full(vllm_page(0, 0, 0.0).replace("29205", "8000"))),
        CHAT if mood == Mood::Failing => (503, full("made to fail")),
        CHAT if head.headers.contains_key(STREAM_HEADER) => {
            let frames = stream::iter(events).then(async |event| {
                sleep(STEP).await;
                Ok::<_, Infallible>(Frame::data(Bytes::from(event)))
            });
            (200, StreamBody::new(frames).boxed_unsync())
        }
        CHAT => {
            sleep(STEP).await;
            (200, full(events.collect::<String>()))
        }
        _ => (404, full("")),
    };
    Ok(Response::builder().status(status).body(body)?)
}
