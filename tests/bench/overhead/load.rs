//! Sends requests, checks each reply, and times it.

use std::{
    cell::RefCell,
    net::SocketAddr,
    time::{Duration, Instant},
};

use bytes::Bytes;
use futures::{StreamExt as _, future::join_all, stream};
use http::Request;
use http_body_util::{BodyExt as _, Full};
use hyper_util::{
    client::legacy::{Client, connect::HttpConnector},
    rt::TokioExecutor,
};
use usher_harness::{bodies::Chats, client::CHAT};

use crate::backend::{CHUNKS, DONE, TEXT, WORD};

/// Every request has it, whether or not its router checks it.
pub const KEY: &str = "sk-usher-0123456789abcdef0123456789abcdef01234567";

/// One kind of request to one router, on connections that are kept.
pub struct Load {
    url: http::Uri,
    client: Client<HttpConnector, Full<Bytes>>,
    chats: RefCell<Chats>,
    stream: bool,
    api: &'static Api,
}

/// How a body of the chat API is turned into that of another.
pub struct Api {
    pub path: &'static str,
    pub convert: fn(Bytes) -> Bytes,
}

pub const CHAT_API: Api = Api { path: CHAT, convert: std::convert::identity };

impl Load {
    pub fn new(address: SocketAddr, bytes: usize, stream: bool) -> Self {
        Self::of_api(&CHAT_API, address, bytes, stream)
    }

    pub fn of_api(api: &'static Api, address: SocketAddr, bytes: usize, stream: bool) -> Self {
        let mut connector = HttpConnector::new();
        connector.set_nodelay(true);
        let client = Client::builder(TokioExecutor::new()).build(connector);
        Self {
            url: format!("http://{address}{}", api.path).parse().unwrap(),
            client,
            chats: Chats::new(bytes, stream).into(),
            stream,
            api,
        }
    }

    /// Each of `clients` sends its next request when the last is answered.
    pub async fn flat_out(&self, clients: usize, time: Duration) -> Vec<Duration> {
        let end = Instant::now() + time;
        let client = async |_| {
            let mut latencies = Vec::new();
            while Instant::now() < end {
                latencies.push(self.request().await);
            }
            latencies
        };
        join_all((0..clients).map(client)).await.concat()
    }

    /// Sends on schedule, whether or not earlier requests have been answered.
    pub async fn at_rate(&self, per_second: u32, time: Duration) -> Vec<Duration> {
        let ticks = tokio::time::interval(Duration::from_secs(1) / per_second);
        let ticks = stream::unfold(ticks, async |mut ticks| Some((ticks.tick().await, ticks)));
        let count = (time.as_secs_f64() * f64::from(per_second)) as usize;
        ticks.take(count).map(|_| self.request()).buffer_unordered(count).collect().await
    }

    async fn request(&self) -> Duration {
        let body = Full::new((self.api.convert)(self.chats.borrow_mut().make()));
        let request = Request::post(self.url.clone()).header("content-type", "application/json");
        let request = request.header("authorization", format!("Bearer {KEY}")).body(body).unwrap();
        let sent = Instant::now();
        let (head, body) = self.client.request(request).await.unwrap().into_parts();
        let body = body.collect().await.unwrap().to_bytes();
        let took = sent.elapsed();

        let text = str::from_utf8(&body).unwrap();
        let whole = match self.stream {
            true => text.matches(WORD).count() == CHUNKS - 1 && text.ends_with(DONE),
            false => text.contains(TEXT) && text.ends_with('}'),
        };
        assert!(head.status == 200 && whole, "{} answered {}: {text:.300}", self.url, head.status);
        took
    }
}
