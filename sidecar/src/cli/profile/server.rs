//! The model server that is being timed.

use std::time::{Duration, Instant};

use anyhow::{Context as _, bail};
use http::{HeaderMap, HeaderValue, Request, StatusCode, header};
use http_body_util::{BodyExt as _, Full};
use serde_json::{Value, json};
use usher_api::RANK_HEADER;
use usher_picker::Metrics;

use crate::{
    base::{
        client::{self, Client},
        token,
    },
    cli::base_url::BaseUrl,
    observe::telemetry::clip,
    sources::scrape::{ModelList, parser::Parser},
};

/// A whole cache may have to be computed before one of the requests is answered.
const DEADLINE: Duration = Duration::from_secs(1800);

pub struct Server {
    pub model: String,
    base: String,
    client: Client,
    headers: HeaderMap,
}

pub struct Stream {
    pub first_token: Instant,
    pub end: Instant,
    pub tokens: u32,
}

impl Server {
    pub async fn open(url: &BaseUrl, key: Option<&str>, model: Option<String>) -> anyhow::Result<Self> {
        let mut headers = HeaderMap::from_iter([(header::CONTENT_TYPE, HeaderValue::from_static("application/json"))]);
        if let Some(key) = key {
            let value = token::bearer(key).context("--api-key cannot be sent in a header")?;
            headers.insert(header::AUTHORIZATION, value);
        }
        let base = url.base().trim_end_matches("/v1").to_owned();
        let mut server = Self { model: String::new(), base, client: url.client()?, headers };
        let list = server.get("/v1/models").await;
        let list = list.with_context(|| format!("cannot list the models at {} (--url, --api-key)", server.base))?;
        let first = || Some(ModelList::parse(&list)?.models().first()?.name.to_string());
        server.model = model.or_else(first).context("the server lists no model: give --model")?;
        if server.pages().await.len() > 1 {
            server.headers.insert(RANK_HEADER, HeaderValue::from(0));
        }
        Ok(server)
    }

    /// The metrics of each rank. Only the first rank is timed.
    pub async fn pages(&self) -> Vec<Metrics> {
        self.get("/metrics").await.ok().and_then(|page| Parser::default().parse_ranks(&page)).unwrap_or_default()
    }

    /// How long the engine takes over a prompt, or None if the prompt is too long. An engine's own count leaves out
    /// the time to send and read the request, which holds up no other.
    pub async fn prefill(&self, prompt: &[u32]) -> anyhow::Result<Option<Duration>> {
        let counted = async || Some(self.pages().await.first()?.prefilled?.1);
        let before = counted().await;
        let sent = Instant::now();
        let Some(stream) = self.stream(prompt, 1).await? else { return Ok(None) };
        let own = counted().await.zip(before).filter(|(after, before)| after > before);
        Ok(Some(own.map_or(stream.first_token - sent, |(after, before)| after - before)))
    }

    /// None if the prompt is too long.
    pub async fn stream(&self, prompt: &[u32], tokens: u32) -> anyhow::Result<Option<Stream>> {
        let body = json!({
            "model": self.model, "prompt": prompt, "max_tokens": tokens, "ignore_eos": true, "temperature": 0,
            "stream": true, "stream_options": {"include_usage": true},
        });
        let mut request = Request::post(format!("{}/v1/completions", self.base)).body(Full::from(body.to_string()))?;
        request.headers_mut().clone_from(&self.headers);
        let stream = tokio::time::timeout(DEADLINE, self.read(request)).await;
        stream.unwrap_or(Err(client::Error::Deadline(DEADLINE).into())).context("a request for a completion failed")
    }

    async fn read(&self, request: Request<Full<bytes::Bytes>>) -> anyhow::Result<Option<Stream>> {
        let (head, mut body) = self.client.open(request).await?.into_parts();
        let mut text = String::new();
        let mut first_token = None;
        while let Some(frame) = body.frame().await {
            text += &String::from_utf8_lossy(&frame?.into_data().unwrap_or_default());
            first_token = first_token.or_else(|| text.contains("data:").then(Instant::now));
        }
        let end = Instant::now();
        let mut events = text.lines().rev().filter_map(|line| serde_json::from_str(line.strip_prefix("data:")?).ok());
        let tokens = events.find_map(|event: Value| event["usage"]["completion_tokens"].as_u64());
        match (head.status, first_token.zip(tokens)) {
            (StatusCode::BAD_REQUEST | StatusCode::PAYLOAD_TOO_LARGE, _) => Ok(None),
            (StatusCode::OK, Some((first_token, tokens))) => {
                Ok(Some(Stream { first_token, end, tokens: tokens as u32 }))
            }
            (StatusCode::OK, None) => {
                bail!("the response is not a stream with a count of its tokens: {:?}", clip(&text))
            }
            (status, _) => bail!("the server answered {status}: {:?}", clip(&text)),
        }
    }

    async fn get(&self, route: &str) -> anyhow::Result<bytes::Bytes> {
        let authorization = self.headers.get(header::AUTHORIZATION).cloned();
        Ok(self
            .client
            .fetch(
                &format!("{}{route}", self.base).parse()?,
                authorization.map(|key| (http::header::AUTHORIZATION, key)),
            )
            .await?)
    }
}
