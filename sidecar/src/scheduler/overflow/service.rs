//! An OpenAI-compatible service outside the pool.

use std::{
    path::PathBuf,
    time::{Duration, Instant},
};

use anyhow::{Context as _, anyhow, ensure};
use http::{Request, Response, StatusCode, header};
use http_body_util::Full;
use hyper::body::Incoming;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use usher_scheduler::Parcel;

use crate::base::{
    client::{Client, Error, Trust, parse_url},
    fault::Fault,
    token::Token,
};

/// How long the service may take to begin a stream, and to write any other response.
const STREAM_PATIENCE: Duration = Duration::from_secs(10);
const PATIENCE: Duration = Duration::from_secs(300);
/// After a failure the service gets no request for this long.
const REST: Duration = Duration::from_secs(5);

/// A model's `overflow` in the config file.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct Spec {
    url: String,
    /// The service's name for the model, if that differs.
    pub model: Option<String>,
    api_key_file: Option<PathBuf>,
    ca_file: Option<PathBuf>,
}

impl Spec {
    /// What the paths of the API are added to. The error does not repeat the URL, which may hold a credential.
    pub fn base_url(&self) -> anyhow::Result<String> {
        let url = parse_url(&self.url).map_err(|_| anyhow!("url must start with https:// or http://"))?;
        let has_user = url.authority().is_some_and(|authority| authority.as_str().contains('@'));
        ensure!(!has_user && url.query().is_none(), "url must have no user and no query: put the key in apiKeyFile");
        Ok(self.url.trim_end_matches('/').to_owned() + if url.path() == "/" { "/v1" } else { "" })
    }
}

#[derive(Debug)]
pub struct Service {
    base_url: String,
    client: Client,
    key: Option<Token>,
    health: Mutex<Health>,
}

#[derive(Debug)]
struct Health {
    fault: Fault,
    rests_until: Instant,
}

impl Service {
    pub fn open(spec: &Spec) -> anyhow::Result<Self> {
        let base_url = spec.base_url()?;
        Ok(Self {
            client: Client::secure(&Trust { ca_file: spec.ca_file.clone(), ..Trust::default() }).context("caFile")?,
            key: spec.api_key_file.as_deref().map(Token::open).transpose().context("apiKeyFile")?,
            health: Mutex::new(Health { fault: Fault::new("overflow", &base_url), rests_until: Instant::now() }),
            base_url,
        })
    }

    pub fn is_resting(&self) -> bool {
        Instant::now() < self.health.lock().rests_until
    }

    /// A response that has begun well. The client sees no other, since an error may quote the service's key.
    pub async fn call(&self, parcel: Parcel) -> Option<Response<Incoming>> {
        let result = self.send(parcel).await;
        // The pool may well serve a request that this service finds fault with, and the next may suit both.
        let is_own_fault = matches!(
            result,
            Err(Error::Status(
                StatusCode::BAD_REQUEST | StatusCode::PAYLOAD_TOO_LARGE | StatusCode::UNPROCESSABLE_ENTITY
            ))
        );
        let mut health = self.health.lock();
        if result.is_err() && !is_own_fault {
            health.rests_until = Instant::now() + REST;
        }
        health.fault.observe(result)
    }

    /// None of the client's headers go along.
    async fn send(&self, Parcel { path, body, streams, .. }: Parcel) -> Result<Response<Incoming>, Error> {
        let mut request = Request::post(format!("{}{path}", self.base_url))
            .header(header::CONTENT_TYPE, "application/json")
            .header(header::USER_AGENT, "usher")
            .body(Full::new(body))
            .map_err(Error::transport)?;
        request.headers_mut().extend(self.key.as_ref().map(|key| (header::AUTHORIZATION, key.header())));
        let patience = if streams { STREAM_PATIENCE } else { PATIENCE };
        let response =
            tokio::time::timeout(patience, self.client.open(request)).await.or(Err(Error::Deadline(patience)))??;
        if response.status().is_success() { Ok(response) } else { Err(Error::Status(response.status())) }
    }
}
