//! What real model servers need, from `tests/e2e/engines`.

use std::{
    net::SocketAddr,
    path::PathBuf,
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

pub async fn healthy(server: &mut Process, address: SocketAddr) {
    let start = Instant::now();
    let ask = || client::try_send(address, client::request(Method::GET, "/health", &[], client::full("")));
    while !ask().await.is_ok_and(|reply| reply.status == 200) {
        assert!(server.is_running() && start.elapsed() < STARTUP, "the model server did not start");
        tokio::time::sleep(Duration::from_millis(200)).await;
    }
}
