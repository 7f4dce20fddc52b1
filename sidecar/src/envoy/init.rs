//! `usher init`: writes all that a stock Envoy needs.

use std::{
    fs,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context as _, ensure};
use minijinja::{Environment, UndefinedBehavior, syntax::SyntaxConfig};
use serde_json::{Value, json};

use super::{
    Dir, MIN_VERSION, ROUTE_BUFFER_VERSION, Version,
    dir::replace,
    endpoints, health,
    process::{self, Program},
};
use crate::base::{flags, text};

const MODULE: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/usher.wasm"));
const BOOTSTRAP: &str = include_str!("../../../envoy/bootstrap.yaml.j2");
const FILTER: &str = include_str!("../../../envoy/filter.yaml.j2");

#[derive(Debug, clap::Args)]
#[group(id = "init")]
pub struct Args {
    /// The folder that Envoy and the sidecar share
    #[arg(long)]
    dir: PathBuf,
    /// Also put this program in the folder, for a preStop hook in Envoy's container
    #[arg(long)]
    copy_binary: bool,
    /// The Envoy that will run; before 1.40 it needs larger buffers [default: that of $ENVOY_BIN or the PATH, else 1.40]
    #[arg(long, value_name = "VERSION", value_parser = process::parse_version)]
    envoy_version: Option<Version>,
    #[command(flatten)]
    options: Options,
}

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
    /// Answer 503 when the sidecar is down, rather than route by least request
    #[arg(long)]
    fail_closed: bool,
    /// Pick on load alone, without holding requests for their bodies
    #[arg(long)]
    headers_only: bool,
    /// How long the filter waits for the sidecar to answer a call
    #[arg(long, value_name = "DURATION", default_value = "1s", value_parser = flags::period)]
    pick_timeout: Duration,
    /// Forward only these paths; one that ends in * is a prefix [default: all]
    #[arg(long = "path", value_name = "PATH", value_delimiter = ',', value_parser = allowed_path)]
    paths: Vec<String>,
    /// Serve TLS with this PEM certificate chain
    #[arg(long, value_name = "FILE", requires = "tls_key")]
    pub tls_cert: Option<PathBuf>,
    /// The certificate's PEM key
    #[arg(long, value_name = "FILE", requires = "tls_cert")]
    tls_key: Option<PathBuf>,
    /// Have Envoy write a line of JSON for each request to its standard output
    #[arg(long)]
    access_log: bool,
    /// A YAML list of Envoy HTTP filters to run ahead of usher's
    #[arg(long, value_name = "FILE")]
    http_filters: Option<PathBuf>,
    /// The memory that Envoy may use; near it, Envoy refuses new requests
    #[arg(long, value_name = "BYTES", default_value = "4Gi", value_parser = flags::bytes)]
    envoy_memory_limit: u64,
}

pub async fn run(args: &Args) -> anyhow::Result<()> {
    let dir = Dir::open(&args.dir)?;
    let version = match args.envoy_version {
        Some(version) => version,
        None => Program::find().await.map_or(ROUTE_BUFFER_VERSION, |envoy| envoy.version),
    };
    write(&dir, &args.options, version)?;
    if args.copy_binary {
        // By rename, since a running program cannot be written over.
        let staged = dir.root.join("usher.new");
        std::env::current_exe()
            .and_then(|this| fs::copy(this, &staged))
            .and_then(|_| fs::rename(&staged, dir.root.join("usher")))
            .with_context(|| format!("cannot copy this program to {}", dir.root.display()))?;
    }
    tracing::info!(config = %dir.bootstrap.display(), "wrote Envoy's configuration");
    Ok(())
}

pub fn write(dir: &Dir, options: &Options, envoy: Version) -> anyhow::Result<()> {
    let values = json!({
        "files": dir,
        // A running Envoy then loads the filter afresh, even if only the module has changed.
        "generation": dir.generation().map_or(0, |last| last.wrapping_add(1)),
        "min_envoy": format!("{}.{}", MIN_VERSION.0, MIN_VERSION.1),
        "old_envoy": envoy < ROUTE_BUFFER_VERSION,
        "retries": usher_wire::ATTEMPTS - 1,
        "gateway": rustix::system::uname().nodename().to_string_lossy().replace('%', "%%"),
        "listen": socket(options.listen),
        "admin": socket(options.envoy_admin),
        "admin_target": socket(reachable(options.envoy_admin)),
        "health": options.health_listen.map(socket),
        "fail_closed": options.fail_closed,
        "headers_only": options.headers_only,
        "timeout_ms": u32::try_from(options.pick_timeout.as_millis().max(1)).unwrap_or(u32::MAX),
        "paths": options.paths.iter().flat_map(|path| matchers(path)).collect::<Vec<_>>(),
        "tls": options.tls_cert.is_some(),
        "access_log": options.access_log,
        "http_filters": options.http_filters.as_deref().map(http_filters).transpose()?.unwrap_or_default(),
        "memory_limit": options.envoy_memory_limit,
    });

    if let Some((cert, key)) = options.tls_cert.as_deref().zip(options.tls_key.as_deref()) {
        replace(&dir.tls, format!("{:#}\n", tls_secret(cert, key)?))?;
    }
    // Envoy exits if these are missing. Ones that are there may be all that a running Envoy has.
    if !dir.endpoints.exists() {
        endpoints::write(dir, &[])?;
    }
    if !dir.health.exists() {
        health::hold_back(dir, "waiting for the first list of endpoints")?;
    }
    replace(&dir.module, MODULE)?;
    replace(&dir.admin, reachable(options.envoy_admin).to_string())?;
    replace(&dir.filter, render(FILTER, &values)?)?;
    replace(&dir.bootstrap, render(BOOTSTRAP, &values)?)
}

/// Where to connect to a listener on `address`.
pub fn reachable(mut address: SocketAddr) -> SocketAddr {
    if address.ip().is_unspecified() {
        address.set_ip(if address.is_ipv4() { IpAddr::V4(Ipv4Addr::LOCALHOST) } else { Ipv6Addr::LOCALHOST.into() });
    }
    address
}

fn socket(address: SocketAddr) -> Value {
    let mut socket = json!({"address": address.ip(), "port_value": address.port()});
    if address.ip() == Ipv6Addr::UNSPECIFIED {
        socket["ipv4_compat"] = true.into();
    }
    socket
}

/// The matchers on `:path`, which includes the query, that together admit `path`.
fn matchers(path: &str) -> Vec<Value> {
    match path.strip_suffix('*') {
        Some(prefix) => vec![json!({"prefix": prefix})],
        None => vec![json!({"exact": path}), json!({"prefix": format!("{path}?")})],
    }
}

fn render(template: &str, values: &Value) -> anyhow::Result<String> {
    let mut templates = Environment::new();
    templates.set_undefined_behavior(UndefinedBehavior::Strict);
    templates.set_syntax(SyntaxConfig::builder().trim_blocks(true).keep_trailing_newline(true).build()?);
    Ok(templates.render_str(template, minijinja::value::Serde(values))?)
}

fn allowed_path(path: &str) -> Result<String, String> {
    let path = path.trim();
    let valid = path.starts_with('/') && !path.strip_suffix('*').unwrap_or(path).contains(['*', '?', ' ']);
    valid
        .then(|| path.into())
        .ok_or_else(|| "a path starts with /, has no query, and may have * only at its end".into())
}

fn http_filters(path: &Path) -> anyhow::Result<Vec<Value>> {
    let at_fault = || format!("--http-filters {}", path.display());
    let filters: Option<Vec<Value>> = text::yaml(&text::read(path)?).with_context(at_fault)?;
    let filters = filters.unwrap_or_default();
    ensure!(filters.iter().all(|filter| filter["name"].is_string()), "{}: each filter needs a name", at_fault());
    Ok(filters)
}

fn tls_secret(cert: &Path, key: &Path) -> anyhow::Result<Value> {
    // Not canonical: Kubernetes renews a Secret by moving a link.
    let file = |path: &Path, flag| {
        let absolute = fs::metadata(path).and_then(|_| std::path::absolute(path));
        absolute.with_context(|| format!("cannot find {} ({flag})", path.display()))
    };
    Ok(json!({"resources": [{
        "@type": "type.googleapis.com/envoy.extensions.transport_sockets.tls.v3.Secret",
        "name": "usher",
        "tls_certificate": {
            "certificate_chain": {"filename": file(cert, "--tls-cert")?},
            "private_key": {"filename": file(key, "--tls-key")?},
        },
    }]}))
}
