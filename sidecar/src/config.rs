//! The config file: the settings that have too much structure to be flags.

use std::{collections::BTreeMap, path::Path};

use anyhow::{Context as _, anyhow};
use serde::{Deserialize, Serialize};
use usher_picker::intake::Rewrite;

use crate::{scrape, text, usage};

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Config {
    pub model_server_metrics: scrape::Config,
    pub custom_usage_metrics: Vec<usage::Source>,
    /// Where Armada's configuration has them.
    pub metric: usage::ArmadaMetric,
    /// Priorities by name.
    pub objectives: BTreeMap<String, i32>,
    pub model_rewrites: Vec<Rewrite>,
}

impl Config {
    pub fn load(path: &Path) -> anyhow::Result<Self> {
        Self::parse(&text::read(path)?).with_context(|| format!("bad config file {}", path.display()))
    }

    pub fn usage_sources(&self) -> Vec<usage::Source> {
        usage::Config { custom_usage_metrics: self.custom_usage_metrics.clone(), metric: self.metric.clone() }.sources()
    }

    fn parse(yaml: &str) -> anyhow::Result<Self> {
        let config = text::yaml::<Option<Self>>(yaml)?.unwrap_or_default();
        for (index, rewrite) in config.model_rewrites.iter().enumerate() {
            rewrite.check().map_err(|error| anyhow!("modelRewrites[{index}].{error}"))?;
        }
        Ok(config)
    }
}
