//! `usher init`: writes all that a stock Envoy needs.

use std::{
    fs,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    path::PathBuf,
    time::Duration,
};

use anyhow::{Context as _, ensure};
use minijinja::{Environment, UndefinedBehavior, syntax::SyntaxConfig};
use serde_json::{Value, json};

use super::{
    Dir, GATE_VERSION, MIN_VERSION, Options, ROUTE_BUFFER_VERSION, Setup, Version,
    dir::replace,
    endpoints,
    extensions::Extensions,
    filter_config, health, paths,
    process::{self, Program},
    tls,
};

/// A response that is not streamed is silent until it is whole.
const LONGEST_SILENCE: Duration = Duration::from_secs(3600);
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

pub async fn run(args: &Args) -> anyhow::Result<()> {
    let dir = Dir::open(&args.dir)?;
    let version = match args.envoy_version {
        Some(version) => version,
        None => Program::find().await.ok().flatten().map_or(ROUTE_BUFFER_VERSION, |envoy| envoy.version),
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
    let dotted = |(major, minor): Version| format!("{major}.{minor}");
    ensure!(
        !options.retry_failed || envoy >= GATE_VERSION,
        "--retry-failed needs Envoy {} or later, and this is {}",
        dotted(GATE_VERSION),
        dotted(envoy)
    );
    let setup = Setup {
        retry_failed: options.retry_failed,
        headers_only: options.headers_only,
        memory_limit: Some(options.envoy_memory_limit),
        model_server_tls_name: options.model_server_tls_name.clone(),
        model_server_ca_file: tls::authorities(options.model_server_ca_file.as_deref(), "--model-server-ca-file")?,
    };
    let timeouts = [options.request_timeout, options.first_token_timeout, options.stream_idle_timeout];
    let [request_ms, first_token_ms, stream_idle_ms] = timeouts.map(milliseconds);
    let longest_ms = [request_ms, first_token_ms, stream_idle_ms].into_iter().flatten().max().unwrap_or(0);
    let values = json!({
        "files": dir,
        // A running Envoy then loads the filter afresh, even if only the module has changed.
        "generation": filter_config::generation(dir).map_or(0, |last| last.wrapping_add(1)),
        "min_envoy": dotted(MIN_VERSION),
        "old_envoy": envoy < ROUTE_BUFFER_VERSION,
        "retries": if options.retry_failed { 1 } else { usher_wire::ATTEMPTS - 1 },
        "setup": setup,
        "timeouts": {"request": request_ms, "first_token": first_token_ms, "stream_idle": stream_idle_ms},
        "silence_s": LONGEST_SILENCE.as_secs().max(2 * longest_ms.div_ceil(1000)),
        "collector": options.otlp_endpoint,
        "sampling": options.trace_sampling,
        "client_ca": tls::authorities(options.tls_client_ca.as_deref(), "--tls-client-ca")?,
        "system_ca": tls::system_authorities(),
        "gateway": rustix::system::uname().nodename().to_string_lossy().replace('%', "%%"),
        "listen": socket(options.listen),
        "admin": socket(options.envoy_admin),
        "admin_target": socket(reachable(options.envoy_admin)),
        "health": options.health_listen.map(socket),
        "fail_closed": options.fail_closed,
        "headers_only": options.headers_only,
        "timeout_ms": u32::try_from(options.pick_timeout.as_millis().max(1)).unwrap_or(u32::MAX),
        "paths": paths::matchers(&options.paths),
        "has_default_paths": paths::are_default(&options.paths),
        "removed_headers": usher_api::REMOVED_HEADERS,
        "tls": options.tls_cert.is_some(),
        "access_log": options.access_log,
        "extensions": Extensions::read(&options.http_filters, &options.envoy_clusters)?,
        "memory_limit": options.envoy_memory_limit,
    });

    if let Some((cert, key)) = options.tls_cert.as_deref().zip(options.tls_key.as_deref()) {
        replace(&dir.tls, format!("{:#}\n", tls::secret(cert, key)?))?;
    }
    // Envoy exits if these are missing. Ones that are there may be all that a running Envoy has.
    if !dir.endpoints.exists() {
        endpoints::write(dir, &[])?;
    }
    if !dir.health.exists() {
        health::hold_back(dir, "waiting for the first list of endpoints")?;
    }
    setup.write(dir)?;
    replace(&dir.module, MODULE)?;
    replace(&dir.admin, reachable(options.envoy_admin).to_string())?;
    filter_config::write(dir, &render(FILTER, &values)?)?;
    replace(&dir.bootstrap, render(BOOTSTRAP, &values)?)
}

/// Zero is no limit.
fn milliseconds(limit: Option<Duration>) -> Option<u64> {
    limit.filter(|limit| !limit.is_zero()).map(|limit| limit.as_millis().clamp(1, u32::MAX.into()) as u64)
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

fn render(template: &str, values: &Value) -> anyhow::Result<String> {
    let mut templates = Environment::new();
    templates.set_undefined_behavior(UndefinedBehavior::Strict);
    templates.set_syntax(SyntaxConfig::builder().trim_blocks(true).keep_trailing_newline(true).build()?);
    Ok(templates.render_str(template, minijinja::value::Serde(values))?)
}
