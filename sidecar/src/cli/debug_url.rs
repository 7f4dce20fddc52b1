//! The debug listener of a running gateway, as the commands that look at one reach it.

use std::str::FromStr;

use anyhow::Context as _;
use http::Uri;
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::Value;

use crate::{
    base::client::{self, Client, Trust},
    observe::{
        findings::Finding,
        telemetry::{Pool, Recent},
    },
};

/// What commands read of `/debug/endpoints`. An older gateway gives only the pool.
#[derive(Debug, Deserialize)]
pub struct Overview {
    #[serde(flatten)]
    pub pool: Pool,
    pub findings: Option<Vec<Finding>>,
    #[serde(default)]
    pub recent: Recent,
}

#[derive(Clone, Debug)]
pub struct DebugUrl(Uri);

/// `HOST:PORT` will do, as `--debug-listen` has it.
impl FromStr for DebugUrl {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> anyhow::Result<Self> {
        if text.contains("://") { client::parse_url(text) } else { client::parse_url(&format!("http://{text}")) }
            .map(Self)
    }
}

impl DebugUrl {
    pub fn client(&self) -> anyhow::Result<Client> {
        Ok(if self.0.scheme_str() == Some("https") { Client::secure(&Trust::default())? } else { Client::plain() })
    }

    /// Reads a route, and also gives its JSON as it came. An error names the `flag` that gave the URL.
    pub async fn get<T: DeserializeOwned>(
        &self,
        client: &Client,
        route: &str,
        flag: &str,
    ) -> anyhow::Result<(T, Value)> {
        let scheme = self.0.scheme_str().unwrap_or_default();
        let url = &self.0;
        // Without any user and password, which the client would not send.
        let host = url.authority().and_then(|authority| authority.as_str().rsplit('@').next()).unwrap_or_default();
        let base = format!("{scheme}://{host}{}", url.path().trim_end_matches('/'));
        let failure = || format!("found no gateway's debug listener at {base} ({flag})");

        let response = client.fetch(&format!("{base}{route}").parse()?, None).await.with_context(failure)?;
        let parsed =
            serde_json::from_slice(&response).ok().and_then(|json: Value| Some((T::deserialize(&json).ok()?, json)));
        parsed.context("the response is not usher's").with_context(failure)
    }
}
