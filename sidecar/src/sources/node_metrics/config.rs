//! The `customUsageMetrics` section. Armada's executor has the same one, and its files load unchanged.

use std::time::Duration;

use anyhow::{bail, ensure};
use serde::{Deserialize, Deserializer, Serialize, de::Error as _};
use serde_json::Value;

use crate::{
    base::flags,
    sources::scrape::{self, Spec},
};

/// The two places in a config file where sources may stand.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
pub struct Config {
    pub custom_usage_metrics: Vec<Source>,
    pub metric: ArmadaMetric,
}

impl Config {
    /// The sources that are turned on.
    pub fn sources(self) -> Vec<Source> {
        self.custom_usage_metrics.into_iter().chain(self.metric.sources().iter().cloned()).collect()
    }
}

/// Armada's `metric` section.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
pub struct ArmadaMetric {
    pub custom_usage_metrics: Vec<Source>,
    /// `false` turns these sources off.
    pub expose_queue_usage_metrics: Option<bool>,
    /// Where Armada serves its own metrics. It means nothing here.
    #[serde(rename = "port", skip_serializing)]
    _port: Option<u16>,
}

impl ArmadaMetric {
    pub fn sources(&self) -> &[Source] {
        if self.expose_queue_usage_metrics == Some(false) { &[] } else { &self.custom_usage_metrics }
    }
}

/// A per-node exporter, found by its EndpointSlices, and what to take from its pages.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(try_from = "WrittenSource", rename_all = "camelCase")]
pub struct Source {
    pub(super) namespace: String,
    pub(super) endpoint_selector: String,
    pub(super) port_name: Option<String>,
    pub(super) path: String,
    #[serde(serialize_with = "flags::show")]
    pub(super) interval: Duration,
    pub(super) metrics: Vec<Rule>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct WrittenSource {
    namespace: String,
    endpoint_selector: Option<String>,
    endpoint_selector_label_name: Option<String>,
    endpoint_selector_label_value: Option<String>,
    port_name: Option<String>,
    path: Option<String>,
    interval: Option<String>,
    metrics: Vec<Rule>,
}

/// Makes one named value for each pod out of a metric's samples.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Rule {
    pub name: String,
    pub prometheus_metric_name: Spec,
    #[serde(default = "pod")]
    pub prometheus_pod_name_label: String,
    pub prometheus_namespace_label: Option<String>,
    pub aggregate_type: Aggregate,
    #[serde(default, deserialize_with = "multiplier")]
    pub multiplier: Option<f64>,
    /// A pod whose value is above this is avoided while others are not.
    #[serde(default, deserialize_with = "number")]
    pub ceiling: Option<f64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub enum Aggregate {
    #[serde(alias = "sum")]
    Sum,
    #[serde(alias = "mean")]
    Mean,
    #[serde(alias = "max")]
    Max,
}

impl TryFrom<WrittenSource> for Source {
    type Error = anyhow::Error;

    fn try_from(written: WrittenSource) -> anyhow::Result<Self> {
        let WrittenSource { namespace, port_name, metrics, .. } = written;
        let in_label = |byte: u8| byte.is_ascii_lowercase() || byte.is_ascii_digit() || byte == b'-';
        ensure!(
            !namespace.is_empty() && namespace.bytes().all(in_label),
            "namespace: {namespace:?} is not a valid name"
        );
        let selector =
            (written.endpoint_selector, written.endpoint_selector_label_name, written.endpoint_selector_label_value);
        let endpoint_selector = match selector {
            (Some(selector), None, None) if !selector.trim().is_empty() => selector,
            (None, Some(name), Some(value)) if !name.is_empty() => format!("{name}={value}"),
            _ => bail!("give either endpointSelector, or endpointSelectorLabelName and endpointSelectorLabelValue"),
        };
        ensure!(!metrics.is_empty(), "metrics: give at least one rule");
        metrics.iter().try_for_each(Rule::check)?;
        let path = written.path.as_deref();
        let interval = written.interval.as_deref();
        let path = scrape::path(path.unwrap_or("/metrics")).or_else(|error| bail!("path: {error}"))?;
        let interval = flags::period(interval.unwrap_or("5s")).or_else(|error| bail!("interval: {error}"))?;
        Ok(Self { namespace, endpoint_selector, port_name, path, interval, metrics })
    }
}

impl Rule {
    fn check(&self) -> anyhow::Result<()> {
        let name = &self.name;
        ensure!(!name.trim().is_empty(), "a rule's name is empty");
        ensure!(!self.prometheus_metric_name.name.is_empty(), "rule {name:?}: prometheusMetricName is empty");
        for label in self.prometheus_namespace_label.iter().chain([&self.prometheus_pod_name_label]) {
            ensure!(usher_promtext::is_name(label), "rule {name:?}: {label:?} cannot be the name of a label");
        }
        Ok(())
    }
}

fn pod() -> String {
    "pod".into()
}

/// The number may be in quotes, since `helm --set` makes text of every fraction.
fn number<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<f64>, D::Error> {
    let written = Value::deserialize(deserializer)?;
    match written.as_f64().or_else(|| written.as_str()?.trim().parse().ok()).filter(|number| number.is_finite()) {
        None if !written.is_null() => Err(D::Error::custom(format!("{written} is not a number such as 0.5"))),
        number => Ok(number),
    }
}

/// To Armada, a multiplier of 0 is none.
fn multiplier<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<f64>, D::Error> {
    match number(deserializer)?.filter(|&factor| factor != 0.0) {
        Some(factor) if factor < 0.0 => Err(D::Error::custom("multiplier must be above 0")),
        factor => Ok(factor),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const ARMADA: &str = "
        metric:
          port: 9001
          exposeQueueUsageMetrics: true
          customUsageMetrics:
            - namespace: gpu-operator
              endpointSelectorLabelName: app
              endpointSelectorLabelValue: dcgm
              metrics:
                - {name: gpu, prometheusMetricName: UTIL, prometheusPodNameLabel: pod, aggregateType: Sum, multiplier: 0}";

    fn load(text: &str) -> Result<Vec<Source>, String> {
        crate::base::text::yaml(text).map(Config::sources).map_err(|error| error.to_string())
    }

    #[test]
    fn armadas_section_loads_unchanged_and_obeys_its_switch() {
        let [source] = &load(ARMADA).unwrap()[..] else { panic!("not one source") };
        assert_eq!((&*source.endpoint_selector, source.interval), ("app=dcgm", Duration::from_secs(5)));
        assert_eq!((source.metrics[0].aggregate_type, source.metrics[0].multiplier), (Aggregate::Sum, None));
        assert!(load(&ARMADA.replace("true", "false")).unwrap().is_empty());
    }

    #[test]
    fn a_number_may_be_in_quotes() {
        let sources = load(&ARMADA.replace("multiplier: 0", "multiplier: '0.01', ceiling: \"85\"")).unwrap();
        assert_eq!((sources[0].metrics[0].multiplier, sources[0].metrics[0].ceiling), (Some(0.01), Some(85.0)));
    }

    #[test]
    fn a_mistake_is_refused_at_load_by_name() {
        for (right, wrong, message) in [
            ("Sum", "Median", "Median"),
            ("aggregateType: Sum,", "", "aggregateType"),
            ("multiplier: 0", "multiplier: -1", "multiplier must be above 0"),
            ("multiplier: 0", "ceiling: 85%", "\"85%\" is not a number"),
            ("multiplier: 0", "ceiling: .nan", "ceiling"),
            ("multiplier", "multiplyer", "multiplyer"),
            ("endpointSelectorLabelValue: dcgm", "", "give either endpointSelector"),
            ("gpu-operator", "a/b", "namespace: \"a/b\""),
            ("UTIL", "''", "prometheusMetricName is empty"),
            ("Label: pod", "Label: pod-name", "cannot be the name of a label"),
            ("Value: dcgm", "Value: dcgm\n              interval: 0s", "interval: must be more than zero"),
        ] {
            let error = load(&ARMADA.replace(right, wrong)).unwrap_err();
            assert!(error.contains(message), "{error}");
        }
    }
}
