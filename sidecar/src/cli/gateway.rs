//! `usher gateway`: `init`, `serve` and Envoy as one foreground program.

use std::{fs::Permissions, os::unix::fs::PermissionsExt as _, path::PathBuf, time::Duration};

use anyhow::{Context as _, anyhow, bail};
use clap::value_parser;
use tempfile::TempDir;
use tokio::process::Child;

use crate::{
    base::{
        child,
        client::Client,
        flags, listener, log,
        signals::{self, Signals, Stop},
    },
    cli::drain,
    envoy::{self, Dir, init, process::Program},
    serve::{self, Sidecar},
    sources::discovery,
};

const ENVOY_STARTS_WITHIN: Duration = Duration::from_secs(60);
const ENVOY_STOPS_WITHIN: Duration = Duration::from_secs(5);

#[derive(Debug, clap::Args)]
#[group(skip)]
pub struct Args {
    /// After SIGTERM, how long to keep accepting connections
    #[arg(long, value_name = "DURATION", default_value = "2s", value_parser = flags::duration)]
    drain_grace: Duration,
    /// How long open requests get to finish when the gateway is stopped
    #[arg(long, value_name = "DURATION", default_value = "600s", value_parser = flags::duration)]
    drain_timeout: Duration,
    #[command(flatten)]
    options: Options,
    #[command(flatten)]
    source: discovery::Args,
}

#[derive(Debug, clap::Args)]
#[group(skip)]
pub struct Options {
    /// Where to keep Envoy's files [default: a temporary folder]
    #[arg(long)]
    dir: Option<PathBuf>,
    /// Envoy's worker threads [default: one for each core]
    #[arg(long, value_name = "COUNT", value_parser = value_parser!(u16).range(1..))]
    concurrency: Option<u16>,
    #[command(flatten)]
    pub envoy: envoy::Options,
    #[command(flatten)]
    pub sidecar: serve::Options,
}

pub async fn run(args: Args, format: log::Format) -> anyhow::Result<()> {
    let mut signals = Signals::catch()?;
    let _hangups = signals::hangups()?;
    let mut gateway = tokio::select! {
        gateway = Gateway::start(&args.source, &args.options, format) => gateway?,
        _ = signals.next() => return Ok(()),
    };
    let grace = tokio::select! {
        stop = signals.next() => if stop == Stop::Terminate { args.drain_grace } else { Duration::ZERO },
        error = gateway.failure() => return Err(error),
    };
    gateway.sidecar.leave();
    let drained = tokio::select! {
        drained = drain::envoy(init::reachable(args.options.envoy.envoy_admin), grace, args.drain_timeout) => drained,
        // A second signal means to stop at once.
        _ = signals.next() => Ok(()),
    };
    gateway.stop().await;
    drained
}

fn private_folder() -> anyhow::Result<TempDir> {
    let folder = tempfile::Builder::new().prefix("usher-").permissions(Permissions::from_mode(0o700)).tempdir();
    folder.context("cannot make a temporary folder")
}

/// Dropping it kills Envoy.
#[derive(Debug)]
pub struct Gateway {
    pub sidecar: Sidecar,
    envoy: Child,
    _scratch: Option<TempDir>,
}

impl Gateway {
    /// Returns when Envoy takes requests.
    pub async fn start(source: &discovery::Args, options: &Options, format: log::Format) -> anyhow::Result<Self> {
        let program = Program::get().await?;
        // Held until the sidecar has its own ports, so that any clash is reported here and not in Envoy's words.
        let ports = (
            listener::bind(options.envoy.listen, "--listen")?,
            listener::bind(options.envoy.envoy_admin, "--envoy-admin")?,
            options.envoy.health_listen.map(|address| listener::bind(address, "--health-listen")).transpose()?,
        );
        let mut scratch = None;
        let dir = Dir::open(match &options.dir {
            Some(dir) => dir,
            None => scratch.insert(private_folder()?).path(),
        })?;
        // Before any file is written, in case the folder is another gateway's.
        drop(dir.claim()?);
        init::write(&dir, &options.envoy, program.version)?;
        let usage = options.sidecar.usage_place(options.dir.as_deref());
        let sidecar = Sidecar::start(Some(dir.clone()), None, source, &options.sidecar, usage).await?;
        drop(ports);

        let mut gateway = Self { envoy: program.start(&dir, options.concurrency, format)?, sidecar, _scratch: scratch };
        let ready = format!("http://{}/ready", init::reachable(options.envoy.envoy_admin));
        let listening = async {
            while Client::plain().get(&ready).await.is_err() {
                tokio::time::sleep(Duration::from_millis(10)).await;
            }
        };
        tokio::select! {
            () = listening => {}
            error = gateway.failure() => return Err(error),
            () = tokio::time::sleep(ENVOY_STARTS_WITHIN) => bail!("Envoy did not become ready; its log is above"),
        }
        gateway.sidecar.expect_filter().await?;
        gateway.sidecar.open();
        tracing::info!(listen = %options.envoy.listen, "gateway started");
        Ok(gateway)
    }

    pub async fn failure(&mut self) -> anyhow::Error {
        tokio::select! {
            error = self.sidecar.failure() => error,
            ended = self.envoy.wait() => match ended {
                Ok(status) => anyhow!("Envoy ended with {status}; its log is above"),
                Err(error) => anyhow!(error).context("cannot wait for Envoy"),
            },
        }
    }

    pub async fn stop(mut self) {
        child::terminate(&self.envoy);
        if tokio::time::timeout(ENVOY_STOPS_WITHIN, self.envoy.wait()).await.is_err() {
            let _ = self.envoy.kill().await;
        }
        self.sidecar.close().await;
    }
}
