//! The sidecar's flags.

use std::{
    env,
    net::SocketAddr,
    path::{Path, PathBuf},
    time::Duration,
};

use serde::{Serialize, Serializer};
use usher_api::request::Trusted;
use usher_picker::{Policy, QueueLimits};
use xxhash_rust::xxh3::xxh3_64;

use super::disaggregation;
use crate::{
    base::flags,
    frontend::extproc,
    observe::telemetry,
    sources::{accounting::Place, discovery, replicas, scrape},
};

#[derive(Debug, clap::Args)]
#[group(skip)]
pub struct Args {
    /// The folder that `usher init` wrote; not needed with --grpc-port
    #[arg(long, required_unless_present = "grpc_port")]
    pub dir: Option<PathBuf>,
    /// Start the sidecar again if it crashes, without ending this process
    #[arg(long)]
    pub supervise: bool,
    /// How long to go on picking after SIGTERM, while requests are open
    #[arg(long, value_name = "DURATION", default_value = "30s", value_parser = flags::duration)]
    pub drain_timeout: Duration,
    #[command(flatten)]
    pub source: discovery::Args,
    #[command(flatten)]
    pub options: Options,
    #[command(flatten)]
    pub extproc: extproc::Args,
}

/// All that `serve`, `gateway` and `demo` share. `/debug/config` shows it, so it may hold no secret in the open.
#[derive(Clone, Debug, clap::Args, Serialize)]
#[serde(rename_all = "camelCase")]
#[group(skip)]
#[command(next_help_heading = "Sidecar")]
pub struct Options {
    /// Where to serve /metrics, /healthz and /readyz
    #[arg(long, value_name = "ADDR", default_value = "0.0.0.0:9090", value_parser = flags::address)]
    pub metrics_listen: SocketAddr,
    /// Give /metrics only to a Kubernetes account that may get that URL
    #[arg(long, value_name = "BOOL", default_value_t = false, action = clap::ArgAction::Set)]
    #[arg(num_args = 0..=1, default_missing_value = "true")]
    pub metrics_endpoint_auth: bool,
    /// Where to serve the debug page and /debug/*, which have no authentication
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:9091", value_parser = flags::address)]
    pub debug_listen: SocketAddr,
    /// A YAML file of pools, models, rewrites, objectives, tenants and metrics. It is read again when it changes
    #[arg(long, value_name = "FILE")]
    pub config: Option<PathBuf>,
    /// Where to keep a copy of the last good config, for a restart beside a broken one [default: in --dir]
    #[arg(long, value_name = "FILE")]
    pub last_good_config: Option<PathBuf>,
    /// The database in which to keep tenants' usage [default: in --dir, or else in ~/.local/state/usher]
    #[arg(long, value_name = "FILE")]
    pub usage_file: Option<PathBuf>,
    /// Write the times, lengths and salted hashes of requests to a file that `usher simulate` can replay
    #[arg(long, value_name = "FILE")]
    pub record_trace: Option<PathBuf>,
    /// How often to refresh the pool's own gauges
    #[arg(long, value_name = "DURATION", default_value = "5s", value_parser = flags::period)]
    #[serde(serialize_with = "flags::show")]
    pub refresh_prometheus_metrics_interval: Duration,

    #[command(flatten)]
    #[serde(flatten)]
    pub telemetry: telemetry::Args,
    #[command(flatten)]
    #[serde(flatten)]
    pub routing: Routing,
    #[command(flatten)]
    #[serde(flatten)]
    pub pairs: disaggregation::Args,
    #[command(flatten)]
    pub scrape: scrape::Args,
    #[command(flatten)]
    #[serde(flatten)]
    pub replicas: replicas::Args,
}

#[derive(Clone, Debug, clap::Args, Serialize)]
#[serde(rename_all = "camelCase")]
#[group(skip)]
#[command(next_help_heading = "Routing")]
pub struct Routing {
    /// usher, round-robin, least-request, epp, llm-d, sglang, lmetric or dynamo
    #[arg(long, value_name = "NAME", default_value_t)]
    #[serde(serialize_with = "name")]
    pub policy: Policy,
    /// The age at which a pod's metrics count as unknown
    #[arg(long, value_name = "DURATION", default_value = "2s", value_parser = flags::period)]
    #[serde(serialize_with = "flags::show")]
    pub metrics_staleness_threshold: Duration,
    /// How long a request may be held back for a busy pod; 0 turns late binding off
    #[arg(long, value_name = "DURATION", default_value = "30s", value_parser = flags::duration)]
    #[serde(serialize_with = "flags::show")]
    pub late_binding: Duration,
    /// How many requests may wait
    #[arg(long, value_name = "COUNT", default_value_t = QueueLimits::default().max_requests)]
    pub queue_max_requests: usize,
    /// How large their bodies may be, together; at most a quarter of --envoy-memory-limit
    #[arg(long, value_name = "BYTES", default_value = "1Gi", value_parser = flags::bytes)]
    pub queue_max_bytes: u64,
    /// Refuse a request that has waited this long for a saturated pool
    #[arg(long, value_name = "DURATION", default_value = "1h", value_parser = flags::duration)]
    #[serde(serialize_with = "flags::show")]
    pub queue_max_wait: Duration,
    /// How long a request may wait for an empty pool to get a pod
    #[arg(long, value_name = "DURATION", default_value = "0s", value_parser = flags::duration)]
    #[serde(serialize_with = "flags::show")]
    pub empty_pool_wait: Duration,
    /// The headers that clients cannot forge here: any of priority, objective, tenant and rewrite
    #[arg(long, value_name = "KIND,...", value_delimiter = ',')]
    pub trust_headers: Vec<Trusted>,
}

impl Options {
    /// `dir` is a folder that outlives the program. Without one, each config file has a database in the user's home.
    pub fn usage_place(&self, dir: Option<&Path>) -> Place {
        let at_home = || {
            let state = env::var_os("XDG_STATE_HOME").map(PathBuf::from).filter(|path| path.is_absolute());
            let state = state.or_else(|| Some(Path::new(&env::var_os("HOME")?).join(".local/state")))?;
            Some(state.join(format!("usher/usage-{:016x}.db", self.config_id().unwrap_or_default())))
        };
        let given = self.usage_file.clone().or_else(|| Some(dir?.join("usage.db")));
        given.map(Place::Given).or_else(|| at_home().map(Place::Default)).unwrap_or(Place::Nowhere)
    }

    /// A hash of the config file's path.
    pub(super) fn config_id(&self) -> Option<u64> {
        Some(xxh3_64(std::path::absolute(self.config.as_ref()?).ok()?.as_os_str().as_encoded_bytes()))
    }
}

impl Routing {
    pub fn picker(&self) -> usher_picker::Config {
        usher_picker::Config {
            disaggregation: None,
            seed: 0,
            without: None,
            policy: self.policy,
            metrics_staleness: self.metrics_staleness_threshold,
            late_binding: self.late_binding,
            queue: QueueLimits {
                max_requests: self.queue_max_requests,
                max_bytes: self.queue_max_bytes,
                max_wait: self.queue_max_wait,
                empty_pool_wait: self.empty_pool_wait,
            },
        }
    }
}

fn name<S: Serializer>(policy: &Policy, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_str(policy)
}

#[cfg(test)]
mod tests {
    use clap::{Args as _, FromArgMatches as _};

    use super::*;

    #[test]
    fn the_defaults_are_those_that_the_simulator_measures() {
        let matches = Routing::augment_args(clap::Command::new("usher")).get_matches_from(["usher"]);
        let live = Routing::from_arg_matches(&matches).unwrap().picker();
        assert_eq!(format!("{live:?}"), format!("{:?}", usher_picker::Config::default()));
    }
}
