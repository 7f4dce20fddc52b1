//! The two layouts of a snapshot.

use std::{
    borrow::Cow,
    collections::BTreeMap,
    io::Write,
    time::{SystemTime, UNIX_EPOCH},
};

use serde::{Serialize, Serializer};
use serde_json::Number;

use super::{cluster::Kind, grab::Component};

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
pub enum Format {
    /// Every component by name, with its URL, error and metrics
    Usher,
    /// The layout of clusterloader2's MetricsForE2E
    #[value(name = "metrics-for-e2e", alias = "MetricsForE2E")]
    MetricsForE2e,
}

impl Format {
    pub fn file_prefix(self) -> &'static str {
        match self {
            Self::Usher => "usher-snapshot",
            Self::MetricsForE2e => "MetricsForE2E_usher",
        }
    }
}

#[derive(Debug)]
pub struct Report {
    taken_at: SystemTime,
    components: BTreeMap<String, Component>,
}

#[derive(Serialize)]
struct Own<'a> {
    components: BTreeMap<&'a str, Entry<'a>>,
    taken_at: String,
    unmatched_patterns: Vec<&'a str>,
}

#[derive(Serialize)]
struct Entry<'a> {
    error: Option<&'a String>,
    metrics: Option<Metrics<'a>>,
    url: Option<&'a str>,
}

/// The first five keys are clusterloader2's, in its order. Its readers ignore the others.
#[derive(Serialize)]
#[serde(rename_all = "PascalCase")]
struct ForE2e<'a> {
    #[serde(rename = "APIServerMetrics")]
    api_server_metrics: Option<Metrics<'a>>,
    controller_manager_metrics: Option<Metrics<'a>>,
    kubelet_metrics: BTreeMap<&'a str, Option<Metrics<'a>>>,
    scheduler_metrics: Option<Metrics<'a>>,
    cluster_autoscaler_metrics: Option<Metrics<'a>>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    other_metrics: BTreeMap<&'a str, Option<Metrics<'a>>>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    errors: BTreeMap<&'a str, &'a String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    unmatched_patterns: Vec<&'a str>,
}

impl Report {
    pub fn new(taken_at: SystemTime, grabbed: Vec<Component>) -> Self {
        let mut components = BTreeMap::new();
        for component in grabbed {
            // A target may have been given the name of something else in the snapshot.
            let mut name = component.name.clone();
            while components.contains_key(&name) {
                name.push('+');
            }
            components.insert(name, component);
        }
        Self { taken_at, components }
    }

    pub fn components(&self) -> usize {
        self.components.len()
    }

    pub fn errors(&self) -> impl Iterator<Item = (&str, &String)> {
        self.components.iter().filter_map(|(name, component)| Some((&**name, component.page.as_ref().err()?)))
    }

    /// The patterns that were tried on some page, and matched on none.
    pub fn unmatched(&self) -> Vec<&str> {
        let mut matched = BTreeMap::new();
        for (pattern, here) in
            self.components.values().flat_map(|component| &component.page).flat_map(|page| &page.matched)
        {
            *matched.entry(&**pattern).or_insert(false) |= here;
        }
        matched.into_iter().filter(|(_, anywhere)| !anywhere).map(|(pattern, _)| pattern).collect()
    }

    pub fn write(&self, format: Format, out: impl Write) -> serde_json::Result<()> {
        match format {
            Format::Usher => serde_json::to_writer_pretty(out, &self.own()),
            Format::MetricsForE2e => serde_json::to_writer_pretty(out, &self.for_e2e()),
        }
    }

    fn own(&self) -> Own<'_> {
        let entries = self.components.iter().map(|(name, component)| {
            let metrics = Metrics::of(component, component.at);
            (&**name, Entry { error: component.page.as_ref().err(), metrics, url: component.url.as_deref() })
        });
        let taken_at = humantime::format_rfc3339_seconds(self.taken_at).to_string();
        Own { components: entries.collect(), taken_at, unmatched_patterns: self.unmatched() }
    }

    fn for_e2e(&self) -> ForE2e<'_> {
        let mut rest: BTreeMap<_, _> =
            self.components.iter().map(|(name, component)| (&**name, Metrics::of(component, UNIX_EPOCH))).collect();
        let node = |name| str::strip_prefix(name, Kind::Kubelets.name())?.strip_prefix('/');
        let kubelets = rest.extract_if(.., |name, _| node(name).is_some());
        let kubelet_metrics = kubelets.filter_map(|(name, metrics)| Some((node(name)?, metrics))).collect();
        // The layout has room for one replica of each. Any more stay with the rest.
        let mut take = |program: &str| {
            let is_one = |name: &str| name.split('/').next() == Some(program);
            rest.retain(|name, metrics| metrics.is_some() || !is_one(name));
            rest.extract_if(.., |name, _| is_one(name)).next()?.1
        };
        ForE2e {
            api_server_metrics: take(Kind::ApiServer.name()),
            controller_manager_metrics: take(Kind::ControllerManager.name()),
            kubelet_metrics,
            scheduler_metrics: take(Kind::Scheduler.name()),
            cluster_autoscaler_metrics: take("cluster-autoscaler"),
            other_metrics: rest,
            errors: self.errors().collect(),
            unmatched_patterns: self.unmatched(),
        }
    }
}

/// A page, written as lists of samples by name.
struct Metrics<'a> {
    lines: &'a [u8],
    /// For the samples that have no time of their own.
    time_ms: i64,
}

/// As in Prometheus's HTTP API: every label with the name among them, then the time in seconds and the value as text.
#[derive(Serialize)]
struct Sample<'a> {
    metric: BTreeMap<&'a str, Cow<'a, str>>,
    value: (Number, String),
}

impl<'a> Metrics<'a> {
    fn of(component: &'a Component, time: SystemTime) -> Option<Self> {
        let time_ms = time.duration_since(UNIX_EPOCH).unwrap_or_default().as_millis() as i64;
        Some(Self { lines: &component.page.as_ref().ok()?.lines, time_ms })
    }
}

impl Serialize for Metrics<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut by_name = BTreeMap::<_, Vec<_>>::new();
        for sample in usher_promtext::samples(self.lines) {
            let metric = sample.labels.iter().chain([("__name__", sample.name.into())]).collect();
            let value = (seconds(sample.timestamp_ms.unwrap_or(self.time_ms)), number(sample.value));
            by_name.entry(sample.name).or_default().push(Sample { metric, value });
        }
        // Buckets and quantiles keep the page's order, which is by number and not by text.
        let is_series = |(label, _): &(&&str, &Cow<'_, str>)| !matches!(**label, "le" | "quantile");
        for samples in by_name.values_mut() {
            samples.sort_by(|a, b| a.metric.iter().filter(is_series).cmp(b.metric.iter().filter(is_series)));
        }
        by_name.serialize(serializer)
    }
}

fn seconds(ms: i64) -> Number {
    Number::from_f64(ms as f64 / 1000.0).filter(|_| ms % 1000 != 0).unwrap_or_else(|| (ms / 1000).into())
}

fn number(value: f64) -> String {
    match value {
        f64::INFINITY => "+Inf".into(),
        f64::NEG_INFINITY => "-Inf".into(),
        _ => value.to_string(),
    }
}
