//! The Go picker's flags, from gateway-api-inference-extension 0.3 to llm-d-router 0.9, and what becomes of each.

use std::time::Duration;

use super::values;

const GO_SCRAPE_FLOOR: Duration = Duration::from_millis(50);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Shape {
    Switch,
    Text,
    /// The flag may be repeated.
    List,
    Duration,
    /// A duration that the Go picker raises to [`GO_SCRAPE_FLOOR`].
    ScrapePeriod,
}

#[derive(Clone, Copy, Debug)]
pub enum Fate {
    /// usher has the flag too.
    Kept,
    /// usher has the flag by another name.
    Translated,
    /// The flag has no meaning here, for this reason.
    Idle(&'static str),
    /// To ignore the flag would be unsafe. The text says what to do.
    Refused(&'static str),
    /// To ignore any value but this would be unsafe.
    Fixed(&'static str),
}

const FLAGS: &[(&[&str], Shape, Fate)] = {
    use self::{Fate::*, Shape::*};
    &[
        (&["grpc-port", "grpc-health-port", "cert-path", "tls-min-version"], Text, Kept),
        (&["pool-name", "pool-namespace", "pool-group", "endpoint-selector"], Text, Kept),
        (&["model-server-metrics-port", "model-server-metrics-path", "model-server-metrics-scheme"], Text, Kept),
        (&["endpoint-target-ports", "tls-cipher-suites"], List, Kept),
        (&["secure-serving", "metrics-endpoint-auth", "disable-endpoint-subset-filter"], Switch, Kept),
        (&["model-server-metrics-https-insecure-skip-verify"], Switch, Kept),
        (&["refresh-prometheus-metrics-interval", "metrics-staleness-threshold", "drain-timeout"], Duration, Kept),
        (&["refresh-metrics-interval"], ScrapePeriod, Kept),
        (&["v", "zap-log-level", "zap-encoder", "metrics-port", "config-file", "config-text"], Text, Translated),
        (&["ha-enable-leader-election"], Switch, Idle("every replica is ready and picks")),
        (&["health-checking"], Switch, Idle("both gRPC ports always answer health checks")),
        (&["enable-cert-reload"], Switch, Idle("the certificate is always reloaded")),
        (&["enable-pprof"], Switch, Idle("usher has no profiler")),
        (&["tracing"], Switch, Idle("over ext_proc the gateway makes the spans")),
        (&["emit-endpoint-scores"], Switch, Idle("the scores are at /debug/picks")),
        (&["enable-grpc-stream-metrics"], Switch, Idle("usher has no metrics of gRPC streams")),
        (&["allow-experimental-plugins"], Switch, Idle("usher has no plugins")),
        (&["zap-devel"], Switch, Idle(LOG)),
        (&["zap-stacktrace-level", "zap-time-encoding"], Text, Idle(LOG)),
        (&["grpc-max-recv-msg-size", "grpc-max-send-msg-size"], Text, Idle("a message may have up to 64 MiB")),
        (&["total-queued-requests-metric", "total-running-requests-metric"], Text, Idle(METRIC)),
        (&["kv-cache-usage-percentage-metric", "lora-info-metric", "cache-info-metric"], Text, Idle(METRIC)),
        (
            &["metrics-cert-dir", "metrics-client-ca-file"],
            Text,
            Refused(
                "usher serves metrics without TLS; keep them private with a network policy or a proxy, then remove it",
            ),
        ),
        (&["kubeconfig"], Text, Refused("set the variable KUBECONFIG instead")),
        // The gateway would follow a header that usher does not overwrite, which a client could then set.
        (&["destination-endpoint-hint-key"], Text, Fixed(usher_wire::DESTINATION_HEADER)),
        (&["destination-endpoint-hint-metadata-namespace"], Text, Fixed("envoy.lb")),
    ]
};
const LOG: &str = "the log has only --log-level and --log-format";
const METRIC: &str = "usher knows the common servers' metrics, and takes others from modelServerMetrics in --config";

pub fn find(name: &str) -> Option<(&'static str, Shape, Fate)> {
    FLAGS.iter().find_map(|&(names, shape, fate)| Some((*names.iter().find(|&&known| known == name)?, shape, fate)))
}

/// The flags that usher has too.
pub fn kept() -> impl Iterator<Item = (&'static str, Shape)> {
    let kept = FLAGS.iter().filter(|(_, _, fate)| matches!(fate, Fate::Kept));
    kept.flat_map(|&(names, shape, _)| names.iter().map(move |&name| (name, shape)))
}

/// A long flag's name and any value after its `=`. Go takes one dash as well as two, and its old names are camel case.
pub fn split(word: &str) -> Option<(String, Option<&str>)> {
    let flag = word.strip_prefix("--").or_else(|| word.strip_prefix('-'))?;
    if let Some(level) = flag.strip_prefix('v').filter(|level| level.parse::<u8>().is_ok()) {
        return Some(("v".into(), Some(level)));
    }
    let (name, value) = flag.split_once('=').map_or((flag, None), |(name, value)| (name, Some(value)));
    let is_long = name.starts_with(|first: char| first.is_ascii_lowercase()) && (name.len() > 1 || name == "v");
    let kebab = |letter: char| letter.is_ascii_uppercase().then_some('-').into_iter().chain(letter.to_lowercase());
    is_long.then(|| (name.chars().flat_map(kebab).collect(), value))
}

impl Shape {
    /// The value as clap takes it. Only a command line that is `swapped` in from the Go picker keeps that picker's
    /// floor on the scrape period.
    pub fn read(self, value: &str, swapped: bool) -> anyhow::Result<String> {
        let in_words = |duration| humantime::format_duration(duration).to_string();
        Ok(match self {
            Self::Text | Self::List => value.into(),
            Self::Switch => values::switch(value)?.to_string(),
            Self::Duration => in_words(values::duration(value)?),
            Self::ScrapePeriod => in_words(match values::duration(value)? {
                period if swapped || period.is_zero() => period.max(GO_SCRAPE_FLOOR),
                period => period,
            }),
        })
    }
}
