//! Fetches one component's page, under the deadline that all of them share.

use std::time::{Duration, SystemTime};

use anyhow::{Context as _, anyhow};
use bytes::Bytes;
use http::{HeaderValue, Uri};
use tokio::time::{Instant, timeout_at};

use super::keep::{Keep, Kept};
use crate::base::client::{self, Client};

/// The API server of a large cluster has a page of tens of megabytes.
pub const PAGE_MIB: usize = 128;

#[derive(Debug)]
pub struct Component {
    pub name: String,
    /// A path alone is on the Kubernetes API server.
    pub url: Option<String>,
    pub at: SystemTime,
    pub page: Result<Kept, String>,
}

impl Component {
    /// A component that could not even be found.
    pub fn missing(name: &str, error: &anyhow::Error) -> Self {
        Self { name: name.into(), url: None, at: SystemTime::now(), page: Err(format!("{error:#}")) }
    }
}

#[derive(Clone, Debug)]
pub struct Grabber {
    timeout: Duration,
    deadline: Instant,
    keep: Keep,
}

impl Grabber {
    pub fn new(timeout: Duration, keep: Keep) -> Self {
        Self { timeout, deadline: Instant::now() + timeout, keep }
    }

    /// A copy of this grabber, with patterns for when the user gave none.
    pub fn keeping(&self, defaults: &[&str]) -> Self {
        Self { keep: self.keep.or(defaults), ..*self }
    }

    pub async fn in_time<T>(&self, work: impl Future<Output = anyhow::Result<T>>) -> anyhow::Result<T> {
        let late = |_| anyhow!("no complete response within {} (--timeout)", humantime::format_duration(self.timeout));
        timeout_at(self.deadline, work).await.map_err(late)?
    }

    pub async fn page(
        &self,
        name: String,
        url: String,
        page: impl Future<Output = anyhow::Result<Bytes>>,
    ) -> Component {
        let page = self.in_time(page).await;
        let at = SystemTime::now();
        let page =
            page.and_then(|page| self.keep.filter(&page).context("the response is not in Prometheus's text format"));
        Component { name, url: Some(url), at, page: page.map_err(|error| format!("{error:#}")) }
    }

    pub async fn url(&self, name: String, client: &Client, url: &Uri, token: Option<HeaderValue>) -> Component {
        self.page(name, shown(url), async { Ok(self.fetch(client, url, token).await?) }).await
    }

    /// Call this under [`Self::in_time`]: the client's own deadline is put out of the way.
    pub async fn fetch(&self, client: &Client, url: &Uri, token: Option<HeaderValue>) -> Result<Bytes, client::Error> {
        client
            .clone()
            .with_deadline(2 * self.timeout)
            .with_limit_mib(PAGE_MIB)
            .fetch(url, token.map(|token| (http::header::AUTHORIZATION, token)))
            .await
    }
}

/// Snapshots get attached to bug reports, and a query may hold a secret.
pub fn shown(url: &Uri) -> String {
    url.to_string().split('?').take(1).collect()
}
