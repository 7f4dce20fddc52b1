//! From an exporter's page to one value for a pod. No IO.

use usher_promtext::Sample;

use super::config::{Aggregate, Rule};

/// Far more than the pods and GPUs of one node give.
const MOST: usize = 10_000;
/// dcgm-exporter's name for the label, and the one in its legacy mode.
const NAMESPACE_LABELS: [&str; 2] = ["namespace", "pod_namespace"];

/// A sample that a rule wants, about some pod on the exporter's node.
#[derive(Clone, Debug, PartialEq)]
pub struct Reading {
    /// The rule's place among the source's rules.
    pub rule: usize,
    /// Without a namespace, the pod is known by its name and node alone.
    namespace: Option<String>,
    pod: String,
    pub value: f64,
}

impl Reading {
    /// `name` is `namespace/name`.
    pub fn is_about(&self, name: &str) -> bool {
        name.split_once('/').is_some_and(|(namespace, pod)| {
            self.pod == pod && self.namespace.as_ref().is_none_or(|own| own == namespace)
        })
    }
}

pub fn read(page: &[u8], rules: &[Rule]) -> Vec<Reading> {
    let wanted = |name: &[u8]| rules.iter().any(|rule| rule.prometheus_metric_name.name.as_bytes() == name);
    let samples = usher_promtext::samples_named(page, wanted).filter(|sample| is_real(*sample));
    let readings = samples.flat_map(|sample| rules.iter().enumerate().filter_map(move |rule| reading(sample, rule)));
    readings.take(MOST).collect()
}

fn reading(sample: Sample<'_>, (place, rule): (usize, &Rule)) -> Option<Reading> {
    let metric = &rule.prometheus_metric_name;
    if sample.name != metric.name || !metric.admits(sample.labels) {
        return None;
    }
    let label = |name: &str| sample.labels.get(name).filter(|value| !value.is_empty()).map(String::from);
    let namespace = match &rule.prometheus_namespace_label {
        Some(name) => Some(label(name)?),
        None => NAMESPACE_LABELS.into_iter().find_map(label),
    };
    Some(Reading { rule: place, namespace, pod: label(&rule.prometheus_pod_name_label)?, value: sample.value })
}

/// DCGM writes "blank", "not found", "not supported" and "not permitted" as four huge numbers of each type. Those of
/// the 32-bit type are matched exactly, since energy and PCIe readings really do pass them.
fn is_real(Sample { name, value, .. }: Sample<'_>) -> bool {
    const BLANK_INT32: f64 = 2_147_483_632.0;
    const BLANK_DOUBLE: f64 = (1u64 << 47) as f64;
    let is_blank = value >= BLANK_DOUBLE || [0.0, 1.0, 2.0, 3.0].contains(&(value - BLANK_INT32));
    value.is_finite() && !(is_blank && (name.starts_with("DCGM_") || name.starts_with("dcgm_")))
}

/// A pod with no samples has no value, which is not a value of 0.
pub fn aggregate(rule: &Rule, values: impl Iterator<Item = f64>) -> Option<f64> {
    let values: Vec<_> = values.collect();
    let max = values.iter().copied().reduce(f64::max)?;
    let sum = values.iter().sum::<f64>();
    let value = match rule.aggregate_type {
        Aggregate::Sum => sum,
        Aggregate::Mean => sum / values.len() as f64,
        Aggregate::Max => max,
    };
    // 57 × 0.01 is a hair above 0.57 in binary, which would be ugly, and over a ceiling of 0.57.
    let rounded = format!("{:.14e}", value * rule.multiplier.unwrap_or(1.0));
    rounded.parse().ok().filter(|value: &f64| value.is_finite())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn value(rule: &str, page: &str) -> Option<f64> {
        let rules: [Rule; 1] = [serde_saphyr::from_str(&format!("{{name: n, {rule}}}")).unwrap()];
        let readings = read(page.as_bytes(), &rules);
        aggregate(&rules[0], readings.iter().filter(|reading| reading.is_about("llm/a")).map(|reading| reading.value))
    }

    #[test]
    fn a_pods_samples_are_summed_averaged_or_compared() {
        let page = r#"u{gpu="0",pod="a",namespace="llm"} 17
                      u{gpu="1",pod="a",namespace="llm"} 40
                      u{gpu="2",pod="a",namespace="other"} 99
                      u{gpu="3",pod="a",pod_namespace="other"} 99
                      u{gpu="4",pod="",namespace=""} 99
                      u_max{pod="a",namespace="llm"} 99"#;
        for (aggregate, expected) in [("Sum, multiplier: 0.01", 0.57), ("Mean", 28.5), ("max", 40.0)] {
            assert_eq!(value(&format!("prometheusMetricName: u, aggregateType: {aggregate}"), page), Some(expected));
        }
        assert_eq!(value("prometheusMetricName: 'u{gpu=0}', aggregateType: Sum", page), Some(17.0));
    }

    #[test]
    fn a_namespace_label_is_required_only_if_the_rule_names_it() {
        let (rule, page) = ("prometheusMetricName: u, aggregateType: Sum", "u{pod=\"a\"} 1\nu{pod=\"a\",ns=\"llm\"} 2");
        assert_eq!(value(rule, page), Some(3.0));
        assert_eq!(value(&format!("{rule}, prometheusNamespaceLabel: ns"), page), Some(2.0));
    }

    #[test]
    fn blank_values_are_unknown_and_large_real_ones_are_kept() {
        let of = |name: &str, number: &str| {
            value(
                &format!("prometheusMetricName: {name}, aggregateType: Sum"),
                &format!("{name}{{pod=\"a\"}} {number}"),
            )
        };
        for blank in ["2147483632", "2147483635", "9223372036854775794", "140737488355328.000000", "NaN", "+Inf"] {
            assert_eq!(of("DCGM_FI_DEV_MEMORY_TEMP", blank), None, "{blank}");
        }
        assert_eq!(of("DCGM_FI_DEV_TOTAL_ENERGY_CONSUMPTION", "2147483636"), Some(2147483636.0));
        assert_eq!(of("bytes_total", "140737488355328"), Some(140737488355328.0));
    }
}
