//! An HTTP client for tests. Each request has its own connection, so dropping a reply is a client that leaves.

use std::{convert::Infallible, net::SocketAddr};

use bytes::Bytes;
use http::{HeaderMap, Method, Request, Version};
use http_body_util::{BodyExt as _, Full, combinators::UnsyncBoxBody};
use hyper::{
    body::Incoming,
    client::conn::{http1, http2},
};
use hyper_util::rt::{TokioExecutor, TokioIo};
use serde_json::{Value, json};
use tokio::{net::TcpStream, task::JoinSet, time::timeout};

use crate::wait::PATIENCE;

pub type Body = UnsyncBoxBody<Bytes, Infallible>;
pub type Error = Box<dyn std::error::Error + Send + Sync>;

pub const CHAT: &str = "/v1/chat/completions";

/// The body of a chat: a system prompt, then user and assistant in turn.
pub fn chat<T: AsRef<str>>(turns: impl IntoIterator<Item = T>) -> Value {
    let roles = ["system"].into_iter().chain(["user", "assistant"].into_iter().cycle());
    let messages: Vec<_> =
        roles.zip(turns).map(|(role, text)| json!({"role": role, "content": text.as_ref()})).collect();
    json!({"model": "mock", "messages": messages})
}

pub fn full(bytes: impl Into<Bytes>) -> Body {
    Full::new(bytes.into()).boxed_unsync()
}

pub fn request(method: Method, path: &str, headers: &[(&str, &str)], body: Body) -> Request<Body> {
    let builder = Request::builder().method(method).uri(path);
    headers.iter().fold(builder, |builder, (name, value)| builder.header(*name, *value)).body(body).unwrap()
}

/// A POST of JSON to the chat path.
pub fn post(body: &Value, headers: &[(&str, &str)]) -> Request<Body> {
    post_to(CHAT, body, headers)
}

pub fn post_to(path: &str, body: &Value, headers: &[(&str, &str)]) -> Request<Body> {
    let headers = [&[("content-type", "application/json")], headers].concat();
    request(Method::POST, path, &headers, full(body.to_string()))
}

pub async fn get(address: SocketAddr, path: &str) -> Reply {
    send(address, request(Method::GET, path, &[], full(""))).await
}

/// Panics unless a whole reply comes.
pub async fn send(address: SocketAddr, request: Request<Body>) -> Reply {
    try_send(address, request).await.unwrap_or_else(|error| panic!("no whole reply from {address}: {error}"))
}

pub async fn try_send(address: SocketAddr, request: Request<Body>) -> Result<Reply, Error> {
    open(address, request).await?.finish().await
}

/// Returns when the reply's headers have come. Speaks HTTP/2 if the request's version says so.
pub async fn open(address: SocketAddr, mut request: Request<Body>) -> Result<Stream, Error> {
    let socket = TcpStream::connect(address).await?;
    socket.set_nodelay(true)?;
    let mut connection = JoinSet::new();
    let reply = if request.version() == Version::HTTP_2 {
        *request.uri_mut() = format!("http://{address}{}", request.uri()).parse()?;
        let (mut sender, driver) = http2::handshake(TokioExecutor::new(), TokioIo::new(socket)).await?;
        connection.spawn(driver);
        timeout(*PATIENCE, sender.send_request(request)).await??
    } else {
        request.headers_mut().entry("host").or_insert(address.to_string().parse()?);
        let (mut sender, driver) = http1::handshake(TokioIo::new(socket)).await?;
        connection.spawn(driver);
        timeout(*PATIENCE, sender.send_request(request)).await??
    };
    let (head, body) = reply.into_parts();
    Ok(Stream { status: head.status.as_u16(), headers: head.headers, body, read: Vec::new(), _connection: connection })
}

/// A streamed request that its mock pod keeps open after the first chunk.
///
/// Test affinity with this. A mock's whole reply takes no time, which teaches the picker that a cache saves nothing.
pub async fn stream(address: SocketAddr, path: &str, body: &Value) -> Stream {
    let mut body = body.clone();
    body["stream"] = true.into();
    let mut stream = open(address, post_to(path, &body, &[(crate::mock::SCRIPT_HEADER, "stream")])).await.unwrap();
    assert_eq!(stream.status, 200);
    stream.chunk().await.unwrap();
    stream
}

/// A reply whose body is still coming.
pub struct Stream {
    pub status: u16,
    pub headers: HeaderMap,
    body: Incoming,
    read: Vec<u8>,
    _connection: JoinSet<hyper::Result<()>>,
}

impl Stream {
    /// The mock pod that is answering.
    pub fn pod(&self) -> SocketAddr {
        self.headers[crate::mock::POD_HEADER].to_str().unwrap().parse().unwrap()
    }

    pub async fn chunk(&mut self) -> Result<Option<Bytes>, Error> {
        let frame = timeout(*PATIENCE, self.body.frame()).await?.transpose()?;
        Ok(frame.and_then(|frame| frame.into_data().ok()).inspect(|chunk| self.read.extend_from_slice(chunk)))
    }

    /// The whole reply, with the chunks that were already read.
    pub async fn finish(mut self) -> Result<Reply, Error> {
        while self.chunk().await?.is_some() {}
        Ok(Reply { status: self.status, headers: self.headers, body: self.read.into() })
    }
}

#[derive(Clone, Debug)]
pub struct Reply {
    pub status: u16,
    pub headers: HeaderMap,
    pub body: Bytes,
}

impl Reply {
    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.body).into()
    }

    pub fn json(&self) -> Value {
        serde_json::from_slice(&self.body).unwrap_or_else(|_| panic!("not JSON: {self:?}"))
    }

    pub fn header(&self, name: &str) -> &str {
        self.headers.get(name).unwrap_or_else(|| panic!("no {name}: {self:?}")).to_str().unwrap()
    }

    /// The mock pod that answered, which must have answered 200.
    pub fn pod(&self) -> SocketAddr {
        assert_eq!(self.status, 200, "{self:?}");
        self.header(crate::mock::POD_HEADER).parse().unwrap()
    }

    /// The sum of a metric's series that have these labels, such as `model="big"`.
    pub fn metric_of(&self, name: &str, labels: &[&str]) -> f64 {
        let page = self.text();
        let series = page.lines().filter_map(|line| line.strip_prefix(name)?.strip_prefix('{')?.rsplit_once(' '));
        let matching = series.filter(|(own, _)| labels.iter().all(|label| own.contains(label)));
        matching.map(|(_, value)| value.parse::<f64>().unwrap()).sum()
    }

    /// The sum of a Prometheus page's samples of one name, if it has any.
    pub fn metric(&self, name: &str) -> Option<f64> {
        let samples = usher_promtext::samples(&self.body).filter(|sample| sample.name == name);
        samples.map(|sample| sample.value).reduce(|sum, value| sum + value)
    }
}
