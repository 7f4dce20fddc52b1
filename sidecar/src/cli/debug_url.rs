//! The debug listener of a running gateway, as the commands that look at one reach it.

use anyhow::Context as _;
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::Value;

use super::base_url::BaseUrl;
use crate::{
    base::client::Client,
    observe::{
        findings::Finding,
        telemetry::{Outcomes, Pool, Recent, Tenant},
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
    #[serde(default)]
    pub outcomes: Outcomes,
    #[serde(default)]
    pub tenants: Vec<Tenant>,
}

impl BaseUrl {
    /// Reads a route of a debug listener, and also gives its JSON as it came. An error names the `flag` that gave the URL.
    pub async fn get<T: DeserializeOwned>(
        &self,
        client: &Client,
        route: &str,
        flag: &str,
    ) -> anyhow::Result<(T, Value)> {
        let base = self.base();
        let failure = || format!("found no gateway's debug listener at {base} ({flag})");

        let response = client.fetch(&format!("{base}{route}").parse()?, None).await.with_context(failure)?;
        let parsed =
            serde_json::from_slice(&response).ok().and_then(|json: Value| Some((T::deserialize(&json).ok()?, json)));
        parsed.context("the response is not usher's").with_context(failure)
    }
}
