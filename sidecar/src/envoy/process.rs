//! Envoy as a child of `usher gateway`.

use std::{
    ffi::{OsStr, OsString},
    io,
    process::{Output, Stdio},
};

use anyhow::{Context as _, ensure};
use tokio::{
    process::{Child, Command},
    sync::oneshot,
};

use super::{Dir, MIN_VERSION, Version, download};
use crate::base::{child, log};

const JSON_LOG: &str = r#"{"timestamp":"%Y-%m-%dT%T.%e%z","level":"%l","target":"envoy","message":"%j"}"#;

/// An Envoy that is new enough.
#[derive(Debug)]
pub struct Program {
    path: OsString,
    pub version: Version,
}

impl Program {
    /// The user's own, else one that is fetched once.
    pub async fn get() -> anyhow::Result<Self> {
        if let Some(own) = Self::find().await? {
            return Ok(own);
        }
        // On a thread that nothing waits for, so that Ctrl-C ends a download.
        let (sender, fetched) = oneshot::channel();
        std::thread::spawn(move || sender.send(download::cached()));
        let path = fetched.await??;
        Self::check(path.clone().into(), ask_version(path.as_os_str()).await)
    }

    /// `$ENVOY_BIN`, else `envoy` on the `PATH`.
    pub async fn find() -> anyhow::Result<Option<Self>> {
        let named = std::env::var_os("ENVOY_BIN").filter(|path| !path.is_empty());
        let program = named.clone().unwrap_or_else(|| "envoy".into());
        match ask_version(&program).await {
            Err(error) if named.is_none() && error.kind() == io::ErrorKind::NotFound => Ok(None),
            output => Self::check(program, output).map(Some),
        }
    }

    fn check(program: OsString, output: io::Result<Output>) -> anyhow::Result<Self> {
        let (major, minor) = MIN_VERSION;
        let output =
            output.with_context(|| format!("cannot run Envoy at {}; ENVOY_BIN names another", program.display()))?;
        let found = version(&String::from_utf8_lossy(&output.stdout)).with_context(|| {
            let said = String::from_utf8_lossy(&output.stderr);
            format!("{} did not give an Envoy version for --version. {}", program.display(), said.trim())
        })?;
        ensure!(
            found >= MIN_VERSION,
            "{} is Envoy {}.{}, which is too old: usher needs {major}.{minor} or later",
            program.display(),
            found.0,
            found.1
        );
        Ok(Self { path: program, version: found })
    }

    pub fn start(&self, dir: &Dir, workers: Option<u16>, format: log::Format) -> anyhow::Result<Child> {
        let mut envoy = child::command(&self.path)?;
        envoy.arg("--config-path").arg(&dir.bootstrap).args(["--disable-hot-restart", "--skip-deprecated-logs"]);
        envoy.args(["--drain-time-s", "1", "--drain-strategy", "immediate", "--file-flush-interval-msec", "1000"]);
        envoy.args(["--log-level", "warn", "--component-log-level", "wasm:info"]);
        // Unlike Envoy's own default, this respects a container's CPU limit.
        let workers = workers.map_or_else(|| std::thread::available_parallelism().map_or(1, usize::from), usize::from);
        envoy.args(["--concurrency", &workers.to_string()]);
        if format.is_json() {
            envoy.args(["--log-format", JSON_LOG]);
        }
        envoy.spawn().context("cannot start Envoy")
    }
}

async fn ask_version(program: &OsStr) -> io::Result<Output> {
    Command::new(program).arg("--version").stdin(Stdio::null()).output().await
}

/// From `envoy  version: 0123abc/1.36.4/Clean/RELEASE/BoringSSL`.
fn version(said: &str) -> Option<Version> {
    parse_version(said.split_once("version:")?.1.split('/').nth(1)?).ok()
}

pub fn parse_version(text: &str) -> Result<Version, &'static str> {
    let mut numbers = text.trim_start_matches('v').split('.').map(|number| number.parse().ok());
    numbers.next().flatten().zip(numbers.next().flatten()).ok_or("expected a version such as 1.36")
}
