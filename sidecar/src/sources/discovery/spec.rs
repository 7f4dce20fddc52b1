//! A source of endpoints in the config file.

use std::num::NonZeroU16;

use anyhow::{Context as _, anyhow, ensure};
use clap::ValueEnum as _;
use serde::{Deserialize, Serialize};

use super::{
    args::{self, Args},
    pool::Group,
};
use crate::sources::scrape;

#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct PoolSpec {
    /// An InferencePool, and its API group.
    name: Option<String>,
    group: Option<String>,
    selector: Option<String>,
    ports: Vec<NonZeroU16>,
    namespace: Option<String>,
    endpoints: Vec<String>,
    prefill_endpoints: Vec<String>,
    pub scrape: scrape::Overrides,
}

impl PoolSpec {
    /// The namespace is that of the `flags` unless the pool names its own.
    pub fn source(&self, flags: &Args) -> anyhow::Result<Args> {
        let kinds = [self.name.is_some(), self.selector.is_some(), !self.endpoints.is_empty()];
        ensure!(kinds.into_iter().filter(|&given| given).count() == 1, "give one of name, selector and endpoints");
        ensure!(self.selector.is_some() != self.ports.is_empty(), "give ports with a selector, and only with one");
        ensure!(self.prefill_endpoints.is_empty() || !self.endpoints.is_empty(), "prefillEndpoints needs endpoints");
        let entries = |list: &[String]| list.iter().map(|entry| entry.parse()).collect::<Result<_, _>>();
        let check = |field: &str, value: &Option<String>, parse: fn(&str) -> Result<String, &'static str>| {
            value.as_deref().map(parse).transpose().map_err(|cause| anyhow!("{field}: {cause}"))
        };
        let group = self.group.as_deref().map(|group| Group::from_str(group, false)).transpose();
        Ok(Args {
            endpoints: entries(&self.endpoints).context("endpoints")?,
            prefill_endpoints: entries(&self.prefill_endpoints).context("prefillEndpoints")?,
            roles: flags.roles.clone(),
            endpoints_file: None,
            endpoint_selector: check("selector", &self.selector, args::selector)?,
            endpoint_target_ports: self.ports.iter().map(|port| port.get()).collect(),
            pool_name: check("name", &self.name, args::object_name)?,
            pool_namespace: check("namespace", &self.namespace, args::object_name)?.or(flags.pool_namespace.clone()),
            pool_group: group.map_err(|_| anyhow!("group: that is not a group of InferencePools"))?.unwrap_or_default(),
        })
    }
}
