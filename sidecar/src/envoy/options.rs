//! The flags that configure Envoy.

use std::{net::SocketAddr, path::PathBuf, time::Duration};

use super::{
    paths,
    tracing::{self, Collector},
};
use crate::base::flags;

#[derive(Clone, Debug, clap::Args)]
#[group(id = "envoy")]
#[command(next_help_heading = "Envoy")]
pub struct Options {
    /// Where clients connect
    #[arg(long, value_name = "ADDR", default_value = "0.0.0.0:8080", value_parser = flags::address)]
    pub listen: SocketAddr,
    /// Envoy's admin port
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:9901", value_parser = flags::address)]
    pub envoy_admin: SocketAddr,
    /// Where Envoy serves /ready and /stats/prometheus
    #[arg(long, value_name = "ADDR", value_parser = flags::address)]
    pub health_listen: Option<SocketAddr>,
    /// Answer 503 when the sidecar is down, rather than let Envoy balance requests alone
    #[arg(long)]
    pub(super) fail_closed: bool,
    /// Pick on load alone, without holding requests for their bodies
    #[arg(long)]
    pub(super) headers_only: bool,
    /// How long the filter waits for the sidecar to answer a call
    #[arg(long, value_name = "DURATION", default_value = "1s", value_parser = flags::period)]
    pub(super) pick_timeout: Duration,
    /// Forward only these paths; a * stands for one part of a path, or at its end for any rest [default: the routes for inference, the list of models and /health]
    #[arg(long = "path", value_name = "PATH", value_delimiter = ',', value_parser = paths::parse)]
    pub(super) paths: Vec<String>,
    /// Serve TLS with this PEM certificate chain
    #[arg(long, value_name = "FILE", requires = "tls_key")]
    pub tls_cert: Option<PathBuf>,
    /// The certificate's PEM key
    #[arg(long, value_name = "FILE", requires = "tls_cert")]
    pub(super) tls_key: Option<PathBuf>,
    /// Accept only clients with a certificate from one of these PEM authorities
    #[arg(long, value_name = "FILE", requires = "tls_cert")]
    pub(super) tls_client_ca: Option<PathBuf>,
    /// Speak TLS to the model servers, whose certificates must have this name
    #[arg(long, value_name = "NAME", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    pub(super) model_server_tls_name: Option<String>,
    /// The PEM authorities that sign those certificates [default: the system's]
    #[arg(long, value_name = "FILE", requires = "model_server_tls_name")]
    pub(super) model_server_ca_file: Option<PathBuf>,
    /// The longest that a request may take, from its arrival to the end of its response [default: no limit]
    #[arg(long, value_name = "DURATION", value_parser = flags::duration)]
    pub(super) request_timeout: Option<Duration>,
    /// The longest that a model server may take over the first token of a stream [default: no limit]
    #[arg(long, value_name = "DURATION", value_parser = flags::duration)]
    pub(super) first_token_timeout: Option<Duration>,
    /// The longest silence in a stream after its first token [default: an hour]
    #[arg(long, value_name = "DURATION", value_parser = flags::duration)]
    pub(super) stream_idle_timeout: Option<Duration>,
    /// Send a request to a second model server if the first fails it before any output
    #[arg(long)]
    pub(super) retry_failed: bool,
    /// Send a span for each request to this OpenTelemetry collector: by gRPC, or by HTTP if the URL has a path
    #[arg(long, value_name = "URL")]
    pub(super) otlp_endpoint: Option<Collector>,
    /// The percentage of requests to trace, of those whose client has not decided
    #[arg(long, value_name = "PERCENT", default_value = "100", value_parser = tracing::percent)]
    pub(super) trace_sampling: f64,
    /// Have Envoy write a line of JSON for each request to its standard output
    #[arg(long)]
    pub(super) access_log: bool,
    /// A YAML list of Envoy HTTP filters to run ahead of usher's. Repeat it for more
    #[arg(long, value_name = "FILE")]
    pub(super) http_filters: Vec<PathBuf>,
    /// A YAML list of further Envoy clusters, such as those that the filters call
    #[arg(long, value_name = "FILE")]
    pub(super) envoy_clusters: Vec<PathBuf>,
    /// The memory that Envoy may use; the bodies of requests are kept within it
    #[arg(long, value_name = "BYTES", default_value = "4Gi", value_parser = flags::bytes)]
    pub(super) envoy_memory_limit: u64,
}
