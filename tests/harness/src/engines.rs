//! What real model servers need, from `tests/e2e/engines`.

use std::{
    fs,
    net::SocketAddr,
    path::{Path, PathBuf},
    process::{Command, Stdio},
    time::{Duration, Instant},
};

use http::Method;

use crate::{Process, client, root};

pub const MODEL: &str = "smol";
/// vLLM takes a minute to start on an idle machine.
const STARTUP: Duration = Duration::from_secs(600);

pub fn here() -> PathBuf {
    root().join("tests/e2e/engines")
}

pub fn output_of(command: &mut Command) -> String {
    let output = command.stderr(Stdio::inherit()).output().unwrap();
    assert!(output.status.success(), "{command:?} failed");
    String::from_utf8(output.stdout).unwrap()
}

pub fn installed(name: &str) -> PathBuf {
    output_of(Command::new(here().join("install.sh")).arg(name)).trim().into()
}

/// A program of an engine's `environment`, which finds the package `no_gpu` by these entry points, and any `more` packages.
pub fn python_command(
    environment: &Path,
    program: &str,
    home: &Path,
    entry_points: &str,
    more: Option<PathBuf>,
) -> Command {
    // Engines find plugins among installed packages, and this is the least that counts as one.
    let package = home.join("no_gpu-0.dist-info");
    fs::create_dir(&package).unwrap();
    fs::write(package.join("METADATA"), "Name: no_gpu\nVersion: 0\n").unwrap();
    fs::write(package.join("entry_points.txt"), entry_points).unwrap();

    let mut command = Command::new(environment.join("bin").join(program));
    command.env_clear().env("PATH", "/usr/bin:/bin").env("HOME", home);
    command.env("PYTHONPATH", std::env::join_paths([home.into(), here()].into_iter().chain(more)).unwrap());
    command.env("PYTHONPYCACHEPREFIX", environment.join("pycache"));
    command.envs([("OMP_NUM_THREADS", "1"), ("HF_HUB_OFFLINE", "1")]);
    command
}

pub async fn healthy(server: &mut Process, address: SocketAddr) {
    let start = Instant::now();
    let ask = || client::try_send(address, client::request(Method::GET, "/health", &[], client::full("")));
    while !ask().await.is_ok_and(|reply| reply.status == 200) {
        assert!(server.is_running() && start.elapsed() < STARTUP, "the model server did not start");
        tokio::time::sleep(Duration::from_millis(200)).await;
    }
}
