//! The config file: the settings that have too much structure to be flags.

use std::{collections::BTreeMap, path::Path};

use anyhow::{Context as _, anyhow};
use serde::{Deserialize, Deserializer, Serialize};
use usher_picker::intake::Rewrite;

use crate::{
    base::text,
    sources::{node_metrics, scrape},
};

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Config {
    #[serde(deserialize_with = "or_default")]
    pub model_server_metrics: scrape::Config,
    #[serde(deserialize_with = "or_default")]
    pub custom_usage_metrics: Vec<node_metrics::Source>,
    /// The section in which Armada's configuration has its usage metrics.
    #[serde(deserialize_with = "or_default")]
    pub metric: node_metrics::ArmadaMetric,
    /// Priorities by name.
    #[serde(deserialize_with = "or_default")]
    pub objectives: BTreeMap<String, i32>,
    #[serde(deserialize_with = "or_default")]
    pub model_rewrites: Vec<Rewrite>,
}

impl Config {
    pub fn load(path: &Path) -> anyhow::Result<Self> {
        Self::parse(&text::read(path)?).with_context(|| format!("bad config file {}", path.display()))
    }

    pub fn usage_sources(&self) -> Vec<node_metrics::Source> {
        node_metrics::Config { custom_usage_metrics: self.custom_usage_metrics.clone(), metric: self.metric.clone() }
            .sources()
    }

    fn parse(yaml: &str) -> anyhow::Result<Self> {
        let config = text::yaml::<Option<Self>>(yaml)?.unwrap_or_default();
        for (index, rewrite) in config.model_rewrites.iter().enumerate() {
            rewrite.check().map_err(|error| anyhow!("modelRewrites[{index}].{error}"))?;
        }
        Ok(config)
    }
}

/// A section whose entries are all commented out is null.
fn or_default<'de, D: Deserializer<'de>, T: Deserialize<'de> + Default>(section: D) -> Result<T, D::Error> {
    Ok(Option::deserialize(section)?.unwrap_or_default())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_file_or_a_section_with_nothing_in_it_is_the_default() {
        let sections = "modelServerMetrics:\n  # a: b\ncustomUsageMetrics:\nmetric:\nobjectives:\nmodelRewrites:\n";
        for yaml in ["", "# nothing\n", "---\n", "{}", sections] {
            assert_eq!(json!(Config::parse(yaml).unwrap()), json!(Config::default()), "{yaml}");
        }
    }

    #[test]
    fn the_documented_example_loads() {
        let example = include_str!("../../../docs/configuration.md").split("```yaml\n").nth(1).unwrap();
        let config = Config::parse(example.split("```").next().unwrap()).unwrap();
        assert_eq!((config.objectives["batch"], config.model_rewrites[0].rules[0].targets.len()), (-1, 2));
    }

    #[test]
    fn a_rule_that_cannot_be_meant_is_named() {
        let error = Config::parse("modelRewrites: [{rules: [{targets: []}]}]").unwrap_err().to_string();
        assert!(error.starts_with("modelRewrites[0].rules[0].targets"), "{error}");
    }
}
