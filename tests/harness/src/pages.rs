//! A server of pages that a test can change, stall and count. The usage and snapshot tests use it too.

#![allow(dead_code, reason = "each suite uses a part")]

use std::{collections::HashMap, convert::Infallible, net::SocketAddr, sync::Arc};

use bytes::Bytes;
use futures::{StreamExt as _, stream};
use http::{Request, Response, header};
use http_body_util::{BodyExt as _, Full, StreamBody, combinators::UnsyncBoxBody};
use hyper::{
    body::{Frame, Incoming},
    server::conn::http1,
    service::service_fn,
};
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use rustls::{ServerConfig, pki_types::PrivatePkcs8KeyDer};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::TcpListener,
    task::JoinSet,
};
use tokio_rustls::TlsAcceptor;

use crate::{free_address, until};

#[derive(Clone)]
pub enum Reply {
    Page(Bytes),
    Status(u16),
    Hang,
    Endless,
}

impl<T: AsRef<str>> From<T> for Reply {
    fn from(text: T) -> Self {
        Self::Page(text.as_ref().to_owned().into())
    }
}

/// What has been asked of one path.
#[derive(Clone, Default)]
pub struct Seen {
    pub requests: usize,
    pub authorization: Option<String>,
}

#[derive(Default)]
struct State {
    replies: HashMap<String, Reply>,
    tokens: HashMap<String, String>,
    seen: HashMap<String, Seen>,
    connections: usize,
}

/// A path that has not been set gives 404. Dropping the server closes its port and its connections.
pub struct Pages {
    pub address: SocketAddr,
    state: Arc<Mutex<State>>,
    task: JoinSet<()>,
}

impl Pages {
    pub async fn serving(metrics: impl Into<Reply>) -> Self {
        Self::at(free_address(), None, metrics).await
    }

    pub async fn at(address: SocketAddr, tls: Option<TlsAcceptor>, metrics: impl Into<Reply>) -> Self {
        let listener = TcpListener::bind(address).await.unwrap();
        let state = Arc::new(Mutex::new(State::default()));
        state.lock().replies.insert("/metrics".into(), metrics.into());
        let mut task = JoinSet::new();
        task.spawn(accept(listener, tls, state.clone()));
        Self { address, state, task }
    }

    /// Returns once the port is free.
    pub async fn stop(mut self) {
        self.task.shutdown().await;
    }

    pub fn set(&self, path: &str, reply: impl Into<Reply>) {
        self.state.lock().replies.insert(path.into(), reply.into());
    }

    /// Answers 401 to a request for `path` without this bearer token.
    pub fn require(&self, path: &str, token: &str) {
        self.state.lock().tokens.insert(path.into(), format!("Bearer {token}"));
    }

    pub fn seen(&self, path: &str) -> Seen {
        self.state.lock().seen.get(path).cloned().unwrap_or_default()
    }

    pub fn connections(&self) -> usize {
        self.state.lock().connections
    }

    /// Waits for `count` more requests for `path`.
    pub async fn asked(&self, path: &str, count: usize) {
        let goal = self.seen(path).requests + count;
        until(&format!("{count} more requests for {path}"), async || self.seen(path).requests >= goal).await;
    }
}

/// A new authority's certificate in PEM, and the server's side of TLS with a certificate from it for `name`.
pub fn certify(name: &str) -> (String, TlsAcceptor) {
    let mut params = CertificateParams::default();
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    params.distinguished_name.push(DnType::CommonName, format!("authority for {name}"));
    let issuer = CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap();
    let key = KeyPair::generate().unwrap();
    let chain = vec![CertificateParams::new([name.to_owned()]).unwrap().signed_by(&key, &issuer).unwrap().into()];
    #[allow(deprecated, reason = "it takes ring, the only provider that is compiled in")]
    let config = ServerConfig::builder().with_no_client_auth();
    let config = config.with_single_cert(chain, PrivatePkcs8KeyDer::from(key.serialize_der()).into()).unwrap();
    (issuer.pem(), Arc::new(config).into())
}

async fn accept(listener: TcpListener, tls: Option<TlsAcceptor>, state: Arc<Mutex<State>>) {
    let mut connections = JoinSet::new();
    while let Ok((tcp, _)) = listener.accept().await {
        state.lock().connections += 1;
        let (tls, state) = (tls.clone(), state.clone());
        connections.spawn(async move {
            match tls {
                Some(tls) => serve(tls.accept(tcp).await.ok()?, &state).await,
                None => serve(tcp, &state).await,
            }
        });
    }
}

async fn serve(io: impl AsyncRead + AsyncWrite + Unpin, state: &Mutex<State>) -> Option<()> {
    let service = service_fn(|request| respond(look_up(&request, &mut state.lock())));
    http1::Builder::new().serve_connection(TokioIo::new(io), service).await.ok()
}

fn look_up(request: &Request<Incoming>, state: &mut State) -> Reply {
    let path = request.uri().path();
    let seen = state.seen.entry(path.into()).or_default();
    seen.requests += 1;
    seen.authorization = request.headers().get(header::AUTHORIZATION).map(|value| value.to_str().unwrap().into());
    if state.tokens.get(path).is_some_and(|token| seen.authorization.as_ref() != Some(token)) {
        return Reply::Status(401);
    }
    state.replies.get(path).cloned().unwrap_or(Reply::Status(404))
}

async fn respond(reply: Reply) -> http::Result<Response<UnsyncBoxBody<Bytes, Infallible>>> {
    let (status, body) = match reply {
        Reply::Page(page) => (200, Full::new(page).boxed_unsync()),
        Reply::Status(status) => (status, Full::from("no").boxed_unsync()),
        Reply::Hang => std::future::pending().await,
        Reply::Endless => {
            let chunks = stream::repeat(Bytes::from("filler 1\n".repeat(10_000))).map(|chunk| Ok(Frame::data(chunk)));
            (200, StreamBody::new(chunks).boxed_unsync())
        }
    };
    Response::builder().status(status).body(body)
}
