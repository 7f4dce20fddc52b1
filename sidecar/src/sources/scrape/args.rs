//! Where the model servers' pages are, and how often to read them.

use std::{net::SocketAddr, path::PathBuf, time::Duration};

use anyhow::{Context as _, ensure};
use http::{Uri, uri::PathAndQuery};
use serde::{Deserialize, Serialize};

use crate::base::{
    client::{Client, Trust},
    flags,
};

#[derive(Clone, Debug, clap::Args, Serialize)]
#[serde(rename_all = "camelCase")]
#[group(skip)]
#[command(next_help_heading = "Model servers")]
pub struct Args {
    /// How often to read each model server's metrics
    #[arg(long, value_name = "DURATION", default_value = "500ms", value_parser = flags::period)]
    #[serde(serialize_with = "flags::show")]
    pub refresh_metrics_interval: Duration,

    #[command(flatten)]
    #[serde(flatten)]
    pub location: Location,

    /// A file with a bearer token for the metrics page. It may change while usher runs
    #[arg(long, value_name = "FILE")]
    pub model_server_metrics_token_file: Option<PathBuf>,

    /// A file with the servers' API key, for /v1/models and a metrics page that wants it. It may change while usher runs
    #[arg(long, value_name = "FILE")]
    pub model_server_api_key_file: Option<PathBuf>,

    /// Infer the servers' caches, even where they publish KV events
    #[arg(long)]
    pub no_kv_events: bool,

    /// The port of the KV events of a server that is too old to name it. Further ranks have the next ports
    #[arg(long, value_name = "PORT", conflicts_with = "no_kv_events")]
    pub kv_events_port: Option<u16>,

    /// How Envoy verifies the servers, if it speaks TLS to them.
    #[arg(skip)]
    #[serde(skip)]
    pub serving_tls: Option<Trust>,
}

// How to get from an endpoint to its page. `usher snapshot` reads this back from a running sidecar.
#[derive(Clone, Debug, clap::Args, Serialize, Deserialize)]
#[group(skip)]
pub struct Location {
    /// The path of the metrics page
    #[arg(long = "model-server-metrics-path", value_name = "PATH", default_value = "/metrics", value_parser = path)]
    #[serde(rename = "modelServerMetricsPath")]
    pub metrics_path: String,

    /// The port of the metrics page, if it is not the serving port
    #[arg(long = "model-server-metrics-port", value_name = "PORT")]
    #[serde(rename = "modelServerMetricsPort")]
    pub metrics_port: Option<u16>,

    /// The scheme of the metrics page
    #[arg(long = "model-server-metrics-scheme", value_name = "SCHEME", default_value = "http")]
    #[serde(rename = "modelServerMetricsScheme")]
    pub metrics_scheme: Scheme,

    /// A PEM file of the authorities that sign the servers' certificates [default: the system's]
    #[arg(long = "model-server-metrics-ca-file", value_name = "FILE")]
    #[serde(rename = "modelServerMetricsCaFile")]
    pub metrics_ca_file: Option<PathBuf>,

    /// The name on the servers' certificates [default: each server's IP address]
    #[arg(long = "model-server-metrics-tls-server-name", value_name = "NAME")]
    #[serde(rename = "modelServerMetricsTlsServerName")]
    pub metrics_server_name: Option<String>,

    /// Accept any certificate from a model server
    #[arg(long = "model-server-metrics-https-insecure-skip-verify", value_name = "BOOL", action = clap::ArgAction::Set)]
    #[arg(num_args = 0..=1, require_equals = true, default_value = "false", default_missing_value = "true")]
    #[serde(rename = "modelServerMetricsHttpsInsecureSkipVerify")]
    pub metrics_skip_verify: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Scheme {
    Http,
    Https,
}

impl Args {
    /// Takes note of whether Envoy speaks TLS to the servers. A page on the serving port is then read in the same way.
    pub fn behind(mut self, serving_tls: Option<Trust>) -> Self {
        let location = &mut self.location;
        let is_on_serving_port = location.metrics_port.unwrap_or(0) == 0;
        match (&serving_tls, location.metrics_scheme) {
            (Some(trust), Scheme::Http) if is_on_serving_port => {
                location.metrics_scheme = Scheme::Https;
                location.metrics_ca_file = trust.ca_file.clone();
                location.metrics_server_name = trust.server_name.clone();
            }
            (None, Scheme::Https) if is_on_serving_port => tracing::warn!(
                fix = "give `usher init` --model-server-tls-name, unless Envoy has a configuration of your own",
                "the model servers speak TLS, and Envoy was not told"
            ),
            _ => {}
        }
        Self { serving_tls, ..self }
    }
}

/// The scrape settings of a pool in the config file. What is left out is as the flags say.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Overrides {
    interval: Option<flags::Period>,
    path: Option<String>,
    port: Option<u16>,
    scheme: Option<Scheme>,
    ca_file: Option<PathBuf>,
    tls_server_name: Option<String>,
    insecure_skip_verify: Option<bool>,
    token_file: Option<PathBuf>,
    api_key_file: Option<PathBuf>,
}

impl Overrides {
    pub fn over(&self, args: &Args) -> anyhow::Result<Args> {
        let own = self.clone();
        let args = args.clone();
        // A plain pool has no use for the flags' authority.
        let inherits_tls = own.scheme != Some(Scheme::Http);
        let location = Location {
            metrics_path: own
                .path
                .as_deref()
                .map(path)
                .transpose()
                .context("path")?
                .unwrap_or(args.location.metrics_path),
            metrics_port: own.port.or(args.location.metrics_port),
            metrics_scheme: own.scheme.unwrap_or(args.location.metrics_scheme),
            metrics_ca_file: own.ca_file.or(args.location.metrics_ca_file.filter(|_| inherits_tls)),
            metrics_server_name: own.tls_server_name.or(args.location.metrics_server_name.filter(|_| inherits_tls)),
            metrics_skip_verify: own.insecure_skip_verify.unwrap_or(args.location.metrics_skip_verify),
        };
        Ok(Args {
            refresh_metrics_interval: own.interval.map_or(args.refresh_metrics_interval, |period| period.0),
            location,
            model_server_metrics_token_file: own.token_file.or(args.model_server_metrics_token_file),
            model_server_api_key_file: own.api_key_file.or(args.model_server_api_key_file),
            ..args
        })
    }
}

impl Location {
    pub fn client(&self) -> anyhow::Result<Client> {
        if self.metrics_scheme == Scheme::Http {
            // Carrying on would send a token in the clear, to an operator who believes otherwise.
            ensure!(
                self.metrics_ca_file.is_none() && self.metrics_server_name.is_none(),
                "a CA file or TLS server name for the model servers needs --model-server-metrics-scheme https"
            );
            return Ok(Client::plain());
        }
        let trust = Trust {
            ca_file: self.metrics_ca_file.clone(),
            server_name: self.metrics_server_name.clone(),
            skip_verify: self.metrics_skip_verify,
        };
        Client::secure(&trust).context("cannot set up TLS to the model servers")
    }

    pub fn metrics_url(&self, endpoint: SocketAddr) -> http::Result<Uri> {
        url(self.metrics_scheme, self.metrics_address(endpoint), &self.metrics_path)
    }

    pub(super) fn serving_url(&self, endpoint: SocketAddr, serves_tls: bool, path: &str) -> http::Result<Uri> {
        let scheme = match (serves_tls, self.is_on_serving_port(endpoint)) {
            (true, _) => Scheme::Https,
            (false, true) => self.metrics_scheme,
            (false, false) => Scheme::Http,
        };
        url(scheme, endpoint, path)
    }

    pub(super) fn is_on_serving_port(&self, endpoint: SocketAddr) -> bool {
        self.metrics_address(endpoint) == endpoint
    }

    /// A port of 0 is how the Go picker's flag says "the serving port".
    fn metrics_address(&self, endpoint: SocketAddr) -> SocketAddr {
        self.metrics_port.filter(|&port| port != 0).map_or(endpoint, |port| SocketAddr::new(endpoint.ip(), port))
    }
}

fn url(scheme: Scheme, address: SocketAddr, path: &str) -> http::Result<Uri> {
    let scheme = if scheme == Scheme::Https { "https" } else { "http" };
    Uri::builder().scheme(scheme).authority(address.to_string()).path_and_query(path).build()
}

pub fn path(text: &str) -> anyhow::Result<String> {
    ensure!(text.starts_with('/') && text.parse::<PathAndQuery>().is_ok(), "give a path such as /metrics");
    Ok(text.into())
}
