//! The config file: the settings that have too much structure to be flags.

use std::collections::BTreeMap;

use anyhow::{Context as _, anyhow, ensure};
use serde::{Deserialize, Deserializer, Serialize};
use usher_api::request::{ModelRule, Rewrite, WhenLate};

use super::{objective, tenants};
use crate::{
    base::{flags::Period, text},
    scheduler::overflow::{self, Service, Services},
    sources::{
        discovery::{self, PoolSpec},
        node_metrics, scrape,
    },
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
    #[serde(deserialize_with = "or_default")]
    pub objectives: BTreeMap<String, objective::Spec>,
    pub default_objective: Option<String>,
    #[serde(deserialize_with = "or_default")]
    pub model_rewrites: Vec<Rewrite>,
    #[serde(deserialize_with = "or_default")]
    models: Vec<Model>,
    /// Sources of endpoints, beside that of the flags.
    #[serde(deserialize_with = "or_default")]
    pub pools: Vec<PoolSpec>,
    #[serde(deserialize_with = "tenants::present", skip_serializing_if = "Option::is_none")]
    tenants: Option<BTreeMap<String, Option<tenants::Spec>>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    tenant_defaults: Option<tenants::Spec>,
    #[serde(skip)]
    pub compiled: tenants::Compiled,
}

/// A model that exists even while it has no pod.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
struct Model {
    name: String,
    fallback: Option<String>,
    fallback_after: Option<Period>,
    overflow: Option<overflow::Spec>,
}

impl Config {
    pub fn usage_sources(&self) -> Vec<node_metrics::Source> {
        node_metrics::Config { custom_usage_metrics: self.custom_usage_metrics.clone(), metric: self.metric.clone() }
            .sources()
    }

    /// To take away the last key does not let everybody in: if they `needed` one, they do while there is a section for tenants.
    pub fn needs_key(&self, needed: bool) -> bool {
        self.compiled.has_keys || (needed && self.tenants.is_some())
    }

    pub fn model_rules(&self) -> Vec<ModelRule> {
        let rule = |Model { name, fallback, fallback_after, .. }: &Model| ModelRule {
            name: name.clone(),
            fallback: fallback.clone(),
            fallback_after: fallback_after.map(|after| after.0),
        };
        self.models.iter().map(rule).collect()
    }

    /// Each with the name of its model.
    pub fn overflows(&self) -> impl Iterator<Item = (&String, &overflow::Spec)> {
        self.models.iter().filter_map(|model| Some((&model.name, model.overflow.as_ref()?)))
    }

    /// This reads the files that they name.
    pub fn open_overflows(&self) -> anyhow::Result<Services> {
        let open = |(name, spec): (&String, _)| {
            Ok((name.clone(), Service::open(spec).with_context(|| format!("the overflow of {name}"))?.into()))
        };
        self.overflows().map(open).collect()
    }

    /// Every source of endpoints, with how its servers are read.
    pub fn sources(
        &self,
        source: &discovery::Args,
        scrape: &scrape::Args,
    ) -> anyhow::Result<(Vec<discovery::Args>, Vec<scrape::Args>)> {
        let own = |(index, pool): (usize, &PoolSpec)| {
            let source = pool.source(source).with_context(|| format!("pools[{index}] of the config file"))?;
            Ok((source, pool.scrape.over(scrape).with_context(|| format!("pools[{index}].scrape of the config file"))?))
        };
        let of_flags = source.is_given().then(|| anyhow::Ok((source.clone(), scrape.clone())));
        ensure!(
            of_flags.is_some() || !self.pools.is_empty(),
            "name the model servers: give --endpoints, --endpoints-file, --endpoint-selector or --pool-name, or pools in --config"
        );
        of_flags.into_iter().chain(self.pools.iter().enumerate().map(own)).collect()
    }

    pub fn parse(yaml: &str) -> anyhow::Result<Self> {
        let mut config = text::yaml::<Option<Self>>(yaml)?.unwrap_or_default();
        for (index, rewrite) in config.model_rewrites.iter().enumerate() {
            rewrite.check().map_err(|error| anyhow!("modelRewrites[{index}].{error}"))?;
        }
        for (index, Model { name, fallback, fallback_after, overflow }) in config.models.iter().enumerate() {
            ensure!(!name.is_empty(), "models[{index}].name is empty");
            ensure!(
                config.models[..index].iter().all(|other| other.name != *name),
                "models[{index}]: {name} is named twice"
            );
            ensure!(
                fallback.as_ref().is_none_or(|other| !other.is_empty() && other != name),
                "models[{index}].fallback must name another model"
            );
            ensure!(fallback.is_some() || fallback_after.is_none(), "models[{index}].fallbackAfter needs a fallback");
            overflow
                .iter()
                .try_for_each(|spec| spec.base_url().map(drop))
                .map_err(|error| anyhow!("models[{index}].overflow.{error}"))?;
        }
        for (name, spec) in &config.objectives {
            spec.check().map_err(|error| anyhow!("objectives.{name}: {error}"))?;
            ensure!(
                spec.objective().when_late != WhenLate::Overflow || config.overflows().next().is_some(),
                "objectives.{name}: whenLate is overflow, but none of the models has an overflow"
            );
        }
        if let Some(name) = &config.default_objective {
            ensure!(config.objectives.contains_key(name), "defaultObjective: {name} is not one of the objectives");
        }
        let is_objective = |name: &str| config.objectives.contains_key(name);
        let listed = config.tenants.as_ref();
        config.compiled =
            tenants::Compiled::new(listed.unwrap_or(&BTreeMap::new()), config.tenant_defaults.as_ref(), is_objective)?;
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

    const KEY: &str = "sha256:9F86D081884C7D659A2FEAA0C55AD015A3BF4F1B2B0B822CD15D6C15B0F00A08";

    #[test]
    fn a_key_that_was_pasted_in_place_of_its_hash_is_not_repeated() {
        for keys in ["[sk-hunter2]", "sk-hunter2", "[sha256:hunter2]", "[{sha256: hunter2}]", "{hunter2: x}"] {
            let error = format!("{:#}", Config::parse(&format!("tenants: {{a: {{keys: {keys}}}}}")).unwrap_err());
            assert!(error.contains("tenants.a.keys") && !error.contains("hunter2"), "{error}");
        }
    }

    #[test]
    fn a_list_whose_entries_are_commented_out_lets_nothing_through() {
        let config = Config::parse("tenants:\n  a:\n    keys:\n    # - x\n    models:\n    # - m\n  b:\n").unwrap();
        let has_model = |tenant| config.compiled.tenants.grant(Some(tenant)).has("m");
        assert!(config.needs_key(false) && !has_model("a") && has_model("b"));
    }

    #[test]
    fn tens_of_thousands_of_tenants_may_share_their_limits_by_an_anchor() {
        let tenant = |n: u32| format!("  t{n}: {{keys: [sha256:{n:064}], models: [a, b], limits: *usual}}\n");
        let yaml = format!(
            "tenantDefaults: {{limits: &usual {{concurrent: 4}}}}\ntenants:\n{}",
            String::from_iter((0..30_000).map(tenant))
        );
        assert_eq!(Config::parse(&yaml).unwrap().compiled.tenants.keys.len(), 30_000);
    }

    #[test]
    fn the_documented_example_loads() {
        let example = include_str!("../../../docs/reference/configuration.md").split("```yaml\n").nth(1).unwrap();
        let config = Config::parse(example.split("```").next().unwrap()).unwrap();
        assert_eq!(
            (config.objectives["batch"].objective().priority, config.model_rewrites[0].rules[0].targets.len()),
            (-1, 2)
        );
    }

    #[test]
    fn a_rule_that_cannot_be_meant_is_named() {
        let error = Config::parse("modelRewrites: [{rules: [{targets: []}]}]").unwrap_err().to_string();
        assert!(error.starts_with("modelRewrites[0].rules[0].targets"), "{error}");
        for (yaml, cause) in [
            ("models: [{name: a, fallback: a}]", "models[0].fallback must name another"),
            ("models: [{name: a, fallbackAfter: 1s}]", "needs a fallback"),
            ("models: [{name: a}, {name: a}]", "named twice"),
            (
                "models: [{name: a, overflow: {url: 'api.example/v1'}}]",
                "models[0].overflow.url must start with https://",
            ),
            ("models: [{name: a, overflow: {url: 'https://me:pw@a/v1'}}]", "put the key in apiKeyFile"),
            ("objectives: {a: {ttft: soon}}", "expected a duration"),
            ("objectives: {a: {ttf: 1s}}", "unknown field `ttf`"),
            ("objectives: {a: high}", "expected a whole number, or a map"),
            ("objectives: {a: {ttftPer1k: 1s}}", "objectives.a: ttftPer1k adds to a ttft"),
            ("objectives: {a: {ttft: 1s, whenLate: drop}}", "wait"),
            ("objectives: {a: {ttft: 1s, whenLate: overflow}}", "none of the models has an overflow"),
            ("defaultObjective: a", "a is not one of the objectives"),
            ("tenants: {a: {objective: b}}", "tenants.a: b is not one of the objectives"),
            ("tenants: {'': {}}", "is no name"),
            ("tenants: {a: {}, a: {}}", "duplicate"),
            ("tenants: {a: {limits: {tokensPerHour: 1}}}", "tokensPerMinute"),
            ("tenants: {a: {limits: {concurrent: -1}}}", "tenants.a.limits.concurrent"),
            ("tenantDefaults: {limits: {cachedTokenWeight: 10}}", "from 0 to 1"),
            ("tenantDefaults: {keys: []}", "must belong to one of the tenants"),
            (&format!("tenants: {{a: {{keys: [{KEY}]}}, b: {{keys: [{KEY}]}}}}"), "also a key of a"),
        ] {
            let error = format!("{:#}", Config::parse(yaml).unwrap_err());
            assert!(error.contains(cause), "{yaml}: {error}");
        }
    }
}
